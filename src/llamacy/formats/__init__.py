"""Finding, reading and converting model files."""
