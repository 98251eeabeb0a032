"""Helpers that every layer uses: argument checks, settings, progress, files and the CPU."""
