"""The inside of a Tokenizer: finding added tokens in a text, and encoding what is between."""

import array
import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np

from llamacy._support.arguments import Ids
from llamacy._support.patterns import any_of
from llamacy._support.settings import Settings
from llamacy.tokenizer import pipelines
from llamacy.tokenizer.added_tokens import AddedTokens
from llamacy.tokenizer.offsets import Span, moved, without_spaces
from llamacy.tokenizer.pieces import piece_ranges
from llamacy.tokenizer.vocabulary import SPACE, Vocabulary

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

    @cached_property
    def _raw_and_mask_tokens(self) -> AddedTokens:
        special = self.vocabulary.special
        mask = {token: special[token] for token in special if token == self.vocabulary.mask}
        return AddedTokens(self._user_defined(normalized=False) | mask, self.vocabulary.flags)

    def _spaced(self, text: str, continuing: bool) -> str:
        """SentencePiece puts a space before each text that does not continue another."""
        return " " + text if self._space_prefix == "sentencepiece" and not continuing else text

    def _normalize(self, text: str) -> str:
        return self._pipeline.normalize(self._spaced(text, False))

    def _prefixed(self, text: str, first: bool) -> str:
        """Puts a space before a normalised text, by Hugging Face's newer schemes.

        They skip a text that has a space already, and "first" skips all that follow an added token.
        """
        wanted = self._space_prefix == "always" or (self._space_prefix == "first" and first)
        return SPACE + text if wanted and not text.startswith(SPACE) else text

    def _encode_piece(
        self,
        added: AddedTokens,
        unescape: Callable[[str], str],
        piece: str,
        continuing: bool,
        spans: list[Span] | None = None,
    ) -> list[int]:
        """Returns a piece's ids, and appends to any `spans` the range that each has in it."""
        ids: list[int] = []
        for start, end, token in added.cut(piece):
            if token is not None:
                ids.append(token)
                if spans is not None:
                    spans.append((start, end))
                continue
            text = self._spaced(unescape(piece[start:end]), continuing and not ids)
            own: list[Span] | None = None if spans is None else []
            self._encode_normalized(self._pipeline.normalize(text), continuing, ids, own)
            if spans is not None and own:
                origins = self._pipeline.origins(text)
                in_text = [(origins[first][0], origins[last - 1][1]) for first, last in own]
                spans += moved(in_text, len(text) - (end - start), start)
        return ids

    def _encode_normalized(
        self, normalized: str, continuing: bool, ids: list[int], spans: list[Span] | None
    ) -> None:
        for start, end, token in self._normalized_tokens.cut(normalized):
            text = normalized[start:end]
            if token is None and (ids or not continuing):
                text = self._prefixed(text, not ids)
            ids += self._pipeline.encode(text) if token is None else (token,)
            if spans is not None:
                own = self._pipeline.spans(text) if token is None else [(0, len(text))]
                spans += moved(own, len(text) - (end - start), start)

    def encode_with_offsets(
        self, text: str, parse_special: bool, add_special: bool
    ) -> tuple[Ids, Ids]:
        """Returns a text's ids, and the range of characters that each has, `[n, 2]`."""
        v, ids, offsets = self.vocabulary, array.array("i"), array.array("i")
        added = self._raw_and_special_tokens if parse_special else self._raw_tokens
        trimming = v.llamacy_settings.text("trim_offsets", "")
        for start, piece in self._pieces(text, partial(self._encode_piece, added, str)):
            spans: list[Span] = []
            own = self._encode_piece(added, str, piece, start > 0, spans)
            spans = moved(spans, 0, start)
            if trimming:
                spans = without_spaces(v, text, own, spans, keeps_first=trimming == "but first")
            ids.fromlist(own)
            offsets.fromlist([offset for span in spans for offset in span])
        before = [v.bos] if add_special and v.add_bos else []
        after = [v.eos] if add_special and v.add_eos else []
        ranges = np.frombuffer(offsets, np.int32).reshape(-1, 2)
        joined = np.concatenate([np.array(each, np.int32) for each in (before, ids, after)])
        return joined, np.pad(ranges, ((len(before), len(after)), (0, 0)))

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

    def _pieces(
        self, text: str, encode: Callable[[str, bool], list[int]]
    ) -> Iterator[tuple[int, str]]:
        """Yields the pieces that a text is encoded in, each with its start."""
        reach = _REACH + self.vocabulary.longest_added
        for start, end in piece_ranges(text, reach, partial(self._may_cut, encode)):
            _check_surrogates(piece := text[start:end], start)
            yield start, piece

    def encode_in_pieces(
        self,
        text: str,
        parse_special: bool,
        unescape: Callable[[str], str] = str,
        continuing: bool = False,
        parse_masks: bool = False,
    ) -> Iterator[list[int]]:
        """Yields the ids of a text, with no BOS or EOS, and reads no further than it is asked.

        Args:
            text: The text to encode.
            parse_special: Whether special tokens are found in it. User-defined ones always are.
            unescape: Applied to each piece of text between added tokens, before it is encoded.
            continuing: Whether the text continues another, and so does not get the space that
                SentencePiece puts before a new one.
            parse_masks: Whether the mask token is found, even if the other special ones are not.
        """
        added = self._raw_and_mask_tokens if parse_masks else self._raw_tokens
        added = self._raw_and_special_tokens if parse_special else added
        encode = partial(self._encode_piece, added, unescape)
        for start, piece in self._pieces(text, encode):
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
        parse_masks: bool = False,
    ) -> Ids:
        """Joins the ids of `encode_in_pieces`, within any BOS and EOS if `add_special`.

        With more than `enough` ids, the rest of the text may be left out.
        """
        v, ids = self.vocabulary, array.array("i")
        if add_special and v.add_bos and v.bos is not None:
            ids.append(v.bos)
        for piece in self.encode_in_pieces(text, parse_special, unescape, continuing, parse_masks):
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

        return str(WordPiece().decode(list(map(self.vocabulary.spelling, ids))))
