"""Seeded fuzzers, for a build with sanitizers. See `python -m fuzz --help`, run from tests/."""
