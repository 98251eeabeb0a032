"""Text to token ids and back, from a GGUF file's metadata."""

from llamacy.tokenizer.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
