"""The inside of a Tokenizer: finding added tokens in a text, and encoding what is between."""

import itertools
import re
from collections.abc import Callable
from functools import cached_property

from llamacy._support.patterns import any_of
from llamacy._support.settings import Settings
from llamacy.tokenizer import pipelines
from llamacy.tokenizer.vocabulary import SPACE, TokenType, Vocabulary


class Codec:
    """Encodes text in a vocabulary. Added tokens are the special and the user-defined ones."""

    def __init__(self, metadata: Settings) -> None:
        self.vocabulary = vocabulary = Vocabulary(metadata)
        self._added = vocabulary.user_defined | vocabulary.special
        self._space_prefix = "never"
        if vocabulary.family == "llama" and vocabulary.settings.flag("add_space_prefix", True):
            self._space_prefix = vocabulary.llamacy_settings.text("space_prefix", "sentencepiece")
        self.adds_space = self._space_prefix != "never" or vocabulary.family == "t5"

    @cached_property
    def _pipeline(self) -> pipelines.Pipeline:
        return pipelines.build_pipeline(self.vocabulary)

    @cached_property
    def _any_added(self) -> re.Pattern[str]:
        return any_of(self._added)

    @cached_property
    def _any_user_defined(self) -> re.Pattern[str]:
        return any_of(self.vocabulary.user_defined)

    @cached_property
    def any_special(self) -> re.Pattern[str]:
        return any_of(self.vocabulary.special)

    def _prefixed(self, text: str, first: bool) -> str:
        """Puts a space before a piece of text, if the vocabulary's scheme wants one.

        SentencePiece always does. Hugging Face's newer schemes skip a piece that has a space
        already, and "first" skips all that follow a special token.
        """
        scheme = self._space_prefix
        lacks_space = not text.startswith((" ", SPACE))
        wanted = scheme == "always" or (scheme == "first" and first)
        return " " + text if scheme == "sentencepiece" or (wanted and lacks_space) else text

    def encode(
        self,
        text: str,
        parse_special: bool,
        unescape: Callable[[str], str] = str,
        *,
        continuing: bool = False,
    ) -> list[int]:
        """Returns the ids of a text, with no BOS or EOS.

        Args:
            text: The text to encode.
            parse_special: Whether special tokens are found in it. User-defined ones always are.
            unescape: Applied to each piece of text between added tokens, before it is encoded.
            continuing: Whether the text continues another, and so does not get the space that
                SentencePiece puts before a new one.
        """
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text has a lone surrogate at index {error.start}") from None
        added = self._any_added if parse_special else self._any_user_defined
        parts = added.split(text)
        for index in range(1, len(parts), 2):
            if self._added[parts[index]] in self.vocabulary.strip_left:
                parts[index - 1] = parts[index - 1].rstrip()
            if self._added[parts[index]] in self.vocabulary.strip_right:
                parts[index + 1] = parts[index + 1].lstrip()
        texts = [unescape(part) for part in parts[::2]]
        for index, part in enumerate(texts):
            if part and (index or not continuing):
                texts[index] = self._prefixed(part, index == 0)
        ids: list[int] = []
        for part, token in itertools.zip_longest(texts, parts[1::2]):
            if part:
                ids += self._pipeline(part)
            if token is not None:
                ids.append(self._added[token])
        return ids

    @cached_property
    def _literal_pipeline(self) -> pipelines.Pipeline:
        unigram = self.vocabulary.family == "t5"
        return pipelines.build_literal_unigram(self.vocabulary) if unigram else self._pipeline

    def encode_literally(self, text: str) -> list[int]:
        """Returns tokens whose bytes join to the text, as in the middle of a reply."""
        return self._literal_pipeline(text)

    def reply_bytes(self, token: int, starts_text: bool) -> bytes:
        """Returns the bytes that a token adds to a reply.

        An id beyond the vocabulary, which only pads the model's head, adds none. A token that
        `starts_text` loses the leading space that encoding would have added.
        """
        data = self.vocabulary.token_bytes(token) if token < len(self.vocabulary.tokens) else b""
        return data.removeprefix(b" ") if starts_text and self.adds_space else data

    def join_words(self, ids: list[int]) -> str:
        """Decodes the ids of a WordPiece vocabulary to text."""
        from tokenizers.decoders import WordPiece

        def spelling(index: int) -> str:
            token = self.vocabulary.tokens[index]
            continues = self.vocabulary.kinds[index] == TokenType.NORMAL and token[:1] != SPACE
            return "##" + token if continues else token.removeprefix(SPACE)

        return str(WordPiece().decode([spelling(index) for index in ids]))
