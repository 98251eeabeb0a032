"""Checking and timing llamacy on one machine, with random models that it writes itself."""
