"""The inside of a Tokenizer: finding added tokens in a text, and encoding what is between."""

import array
import itertools
import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np

from llamacy._support.arguments import Ids
from llamacy._support.patterns import any_of
from llamacy._support.settings import Settings
from llamacy.tokenizer import pipelines
from llamacy.tokenizer.added_tokens import AddedTokens
from llamacy.tokenizer.pieces import piece_ranges
from llamacy.tokenizer.vocabulary import SPACE, TokenType, Vocabulary

# Whether a text may be cut is judged from this many characters each side, and an added token more.
_REACH = 128


def _check_surrogates(text: str, offset: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text has a lone surrogate at index {offset + error.start}") from None


class Codec:
    """Encodes text in a vocabulary. Added tokens are the special and the user-defined ones."""

    def __init__(self, metadata: Settings) -> None:
        self.vocabulary = vocabulary = Vocabulary(metadata)
        # A Unigram pipeline puts the spaces in by itself.
        self._space_prefix = vocabulary.space_prefix if vocabulary.family == "llama" else "never"
        self.adds_space = self._space_prefix != "never" or vocabulary.family == "t5"

    @cached_property
    def _pipeline(self) -> pipelines.Pipeline:
        return pipelines.build_pipeline(self.vocabulary)

    def _user_defined(self, *, normalized: bool) -> dict[str, int]:
        tokens, flags = self.vocabulary.user_defined, self.vocabulary.flags
        return {token: i for token, i in tokens.items() if (i in flags.normalized) == normalized}

    @cached_property
    def _raw_tokens(self) -> AddedTokens:
        return AddedTokens(self._user_defined(normalized=False), self.vocabulary.flags)

    @cached_property
    def _raw_and_special_tokens(self) -> AddedTokens:
        ids = self._user_defined(normalized=False) | self.vocabulary.special
        return AddedTokens(ids, self.vocabulary.flags)

    @cached_property
    def _normalized_tokens(self) -> AddedTokens:
        ids = {
            self._normalize(token): i for token, i in self._user_defined(normalized=True).items()
        }
        return AddedTokens(ids, self.vocabulary.flags)

    @cached_property
    def any_special(self) -> re.Pattern[str]:
        return any_of(self.vocabulary.special)

    def _normalize(self, text: str, continuing: bool = False) -> str:
        """SentencePiece puts a space before each text that does not continue another."""
        has_space = self._space_prefix == "sentencepiece" and not continuing
        return self._pipeline.normalize(" " + text if has_space else text)

    def _prefixed(self, text: str, first: bool) -> str:
        """Puts a space before a normalised text, by Hugging Face's newer schemes.

        They skip a text that has a space already, and "first" skips all that follow an added token.
        """
        wanted = self._space_prefix == "always" or (self._space_prefix == "first" and first)
        return SPACE + text if wanted and not text.startswith(SPACE) else text

    def _encode_piece(
        self, added: AddedTokens, unescape: Callable[[str], str], piece: str, continuing: bool
    ) -> list[int]:
        ids: list[int] = []
        for part, token in itertools.zip_longest(*added.split(piece)):
            if part:
                normalized = self._normalize(unescape(part), continuing and not ids)
                for text, inner in itertools.zip_longest(
                    *self._normalized_tokens.split(normalized)
                ):
                    if text and (ids or not continuing):
                        text = self._prefixed(text, not ids)
                    ids += self._pipeline.encode(text) if text else ()
                    ids += () if inner is None else (inner,)
            ids += () if token is None else (token,)
        return ids

    @cached_property
    def _all_tokens(self) -> str:
        return "\0".join(self.vocabulary.tokens).replace(SPACE, " ")

    def _may_cut(self, encode: Callable[[str, bool], list[int]], left: str, right: str) -> bool:
        # SentencePiece has no words, and merges across any place that some token spans.
        pair = (left[-1] + right[0]).replace(SPACE, " ")
        if self.vocabulary.family == "llama" and pair in self._all_tokens:
            return False
        # A lone surrogate is reported when its piece is encoded.
        left, right = (side.encode(errors="replace").decode() for side in (left, right))
        return encode(left + right, True) == encode(left, True) + encode(right, True)

    def encode_in_pieces(
        self,
        text: str,
        parse_special: bool,
        unescape: Callable[[str], str] = str,
        continuing: bool = False,
    ) -> Iterator[list[int]]:
        """Yields the ids of a text, with no BOS or EOS, and reads no further than it is asked.

        Args:
            text: The text to encode.
            parse_special: Whether special tokens are found in it. User-defined ones always are.
            unescape: Applied to each piece of text between added tokens, before it is encoded.
            continuing: Whether the text continues another, and so does not get the space that
                SentencePiece puts before a new one.
        """
        added = self._raw_and_special_tokens if parse_special else self._raw_tokens
        encode = partial(self._encode_piece, added, unescape)
        reach = _REACH + self.vocabulary.longest_added
        for start, end in piece_ranges(text, reach, partial(self._may_cut, encode)):
            _check_surrogates(piece := text[start:end], start)
            yield encode(piece, continuing or start > 0)

    def encode(
        self,
        text: str,
        parse_special: bool,
        unescape: Callable[[str], str] = str,
        *,
        continuing: bool = False,
        add_special: bool = False,
        enough: int | None = None,
    ) -> Ids:
        """Joins the ids of `encode_in_pieces`, within any BOS and EOS if `add_special`.

        With more than `enough` ids, the rest of the text may be left out.
        """
        v, ids = self.vocabulary, array.array("i")
        if add_special and v.add_bos and v.bos is not None:
            ids.append(v.bos)
        for piece in self.encode_in_pieces(text, parse_special, unescape, continuing):
            ids.fromlist(piece)
            if enough is not None and len(ids) > enough:
                break
        if add_special and v.add_eos and v.eos is not None:
            ids.append(v.eos)
        return np.frombuffer(ids, np.int32)

    @cached_property
    def _literal_pipeline(self) -> pipelines.Pipeline:
        unigram = self.vocabulary.family == "t5"
        return pipelines.build_literal_unigram(self.vocabulary) if unigram else self._pipeline

    def encode_literally(self, text: str) -> list[int]:
        """Returns tokens whose bytes join to the text, as in the middle of a reply."""
        pipeline = self._literal_pipeline
        return pipeline.encode(pipeline.normalize(text))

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
