"""The GGUF format: its tensor types, and reading and writing its files and shards."""
