"""Expected values and test files, made with NumPy and `gguf` and none of llamacy."""
