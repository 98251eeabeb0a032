"""Text to token ids and back, from a GGUF file's metadata."""

from llamacy.tokenizer.tokenizer import Tokenizer, codec_of, templates_of, vocabulary_of

__all__ = ["Tokenizer", "codec_of", "templates_of", "vocabulary_of"]
