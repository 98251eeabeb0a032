"""Plumbing that every layer uses: argument checks, progress, files, extras and the CPU."""
