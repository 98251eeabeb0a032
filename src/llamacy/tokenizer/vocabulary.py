"""A vocabulary as GGUF stores it: the tokens, their types, and the ids of BOS, EOS and others."""

import re
from collections.abc import Mapping
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from llamacy._support.settings import Settings
from llamacy._support.warn import listing, warn
from llamacy.errors import ModelFileError, UnsupportedError

# These limit the characters of one token, of all tokens, and of the special and user-defined ones.
MAX_TOKEN, MAX_VOCABULARY, MAX_ADDED = 1 << 12, 1 << 24, 1 << 21

SPACE = "▁"
FAMILIES = {
    "gpt2": "byte-level BPE",
    "llama": "SentencePiece",
    "bert": "WordPiece",
    "t5": "Unigram",
}

_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Files often list only one of the tokens that end a turn, so these are also known by spelling.
_END_SPELLINGS = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<end_of_turn>", "</s>", "<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
}
# Some old files mark these as ordinary text, though the chat template means the tokens.
_START_SPELLINGS = ("<start_of_turn>", "<|im_start|>")
# The ids that llama.cpp takes where an old file gives none.
_USUAL_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "bos": 101, "seperator": 102},
    "t5": {"eos": 1, "unknown": 2},
}
_PRE_WITH_BOS = (
    *("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1"),
    *("tekken", "pixtral", "lfm2"),
)


class AddedFlags(NamedTuple):
    """The ids of the added tokens that have each of tokenizer.json's flags."""

    lstrip: set[int]  # absorbs the spaces before it
    rstrip: set[int]
    single_word: set[int]  # is not found inside a word
    normalized: set[int]  # is found after the text has been normalised


class TokenType(IntEnum):
    """The values of GGUF's `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def _byte_alphabet() -> dict[str, bytes]:
    """Returns the byte that each character stands for in a byte-level vocabulary.

    A printable byte is spelled as itself, and the others as the characters from U+0100 on.
    """
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    letters = {chr(byte): bytes([byte]) for byte in printable}
    return letters | {chr(256 + rank): bytes([byte]) for rank, byte in enumerate(others)}


_BYTE_OF = _byte_alphabet()


def _check_length(what: str, length: int, most: int) -> None:
    if length > most:
        raise ModelFileError(f"{what} has {length} characters; the limit is {most}")


def within_embeddings(metadata: Mapping[str, Any], n_rows: int) -> Mapping[str, Any]:
    """Returns a model's metadata without any added tokens that have no row of embeddings."""
    settings = Settings(metadata).under("tokenizer.ggml")
    if "tokens" not in settings or len(tokens := settings.texts("tokens")) <= n_rows:
        return metadata
    extra = tokens[n_rows:]
    if not all(token.startswith(("<", "[")) for token in extra):
        Vocabulary(Settings(metadata))  # A fault of its own says more than the count does.
        raise ModelFileError(f"there are {len(tokens)} tokens, and embeddings for {n_rows}")
    # Gemma 3 lists an image token that its text models have no row for.
    if extra != ("<image_soft_token>",):
        warn(f"these tokens have no embeddings, so they stay text: {listing(list(extra))}")
    kept = {**metadata, "tokenizer.ggml.tokens": tokens[:n_rows]}
    for key in ("scores", "token_type"):
        if key in settings:
            kept[f"tokenizer.ggml.{key}"] = settings.numbers(key)[:n_rows]
    gone = range(n_rows, len(tokens))
    return {
        k: v for k, v in kept.items() if not (k.endswith("_id") and type(v) is int and v in gone)
    }


class Vocabulary:
    """The tokens and the tokenizer's settings of a GGUF file, checked."""

    def __init__(self, metadata: Settings) -> None:
        self.llamacy_settings = metadata.under("tokenizer.llamacy")
        self.settings = settings = metadata.under("tokenizer.ggml")
        if "model" not in settings:
            raise UnsupportedError(
                "the model has no tokenizer; a folder needs a tokenizer.json, a vocab.txt, or a "
                "vocab.json and a merges.txt"
            )
        # Gemma 4's is SentencePiece's vocabulary, with a list of merges.
        self.family = "llama" if settings.text("model") == "gemma4" else settings.text("model")
        if self.family not in FAMILIES:
            have = ", ".join(f"{name} ({meaning})" for name, meaning in FAMILIES.items())
            raise UnsupportedError(f"the file's tokenizer is {self.family!r}; llamacy has {have}")
        self.tokens = settings.texts("tokens")
        self.longest = max(map(len, self.tokens), default=0)
        _check_length("a token", self.longest, MAX_TOKEN)
        _check_length("the vocabulary", len("".join(self.tokens)), MAX_VOCABULARY)
        self.kinds = np.full(len(self.tokens), TokenType.NORMAL, np.int32)
        if "token_type" in settings:
            self.kinds[:] = settings.integers("token_type", len(self.tokens))

        has_cls = "cls_token_id" in settings and "bos_token_id" not in settings
        self.bos = self._special_id("cls" if has_cls else "bos")
        self.eos = self._special_id("seperator" if self.family == "bert" else "eos")
        self.unknown = self._special_id("unknown")
        self.padding = self._special_id("padding")
        self.eos_ids = self._find_eos_ids()
        self.add_bos = self.bos is not None and self._adds_bos(metadata)
        self.add_eos = self.eos is not None and (
            self.family == "bert" or settings.flag("add_eos_token", self.family == "t5")
        )
        # Some files mark an end-of-turn token as ordinary text, which would let a message spell it.
        self.kinds[[end for end in self.eos_ids if self.tokens[end].startswith("<")]] = (
            TokenType.CONTROL
        )
        for token in _START_SPELLINGS:
            if token in self.tokens and self.kinds[self.tokens.index(token)] == TokenType.NORMAL:
                self.kinds[self.tokens.index(token)] = TokenType.CONTROL
        self.special = self.of_kind(TokenType.CONTROL, TokenType.UNKNOWN)
        self.user_defined = self.of_kind(TokenType.USER_DEFINED)
        added = sum(map(len, self.special | self.user_defined))
        _check_length("the list of special and added tokens", added, MAX_ADDED)
        self.longest_added = max(map(len, self.special | self.user_defined), default=0)
        self.flags = self._added_flags(metadata)
        self.space_prefix = self._space_prefix()

    def of_kind(self, *kinds: TokenType) -> dict[str, int]:
        """Returns the id of each token that has one of these types, by its spelling."""
        return {self.tokens[i]: i for i in np.flatnonzero(np.isin(self.kinds, kinds)).tolist()}

    @cached_property
    def ids(self) -> dict[str, int]:
        """The id of each token, by the spelling that transformers has for it."""
        return {self.spelling(index): index for index in range(len(self.tokens))} | self.special

    def spelling(self, index: int) -> str:
        token = self.tokens[index]
        if self.family != "bert":
            return token
        # GGUF marks the pieces that start a word, where WordPiece marks those that continue one.
        continues = self.kinds[index] == TokenType.NORMAL and token[:1] != SPACE
        return "##" + token if continues else token.removeprefix(SPACE)

    @cached_property
    def mask(self) -> str | None:
        """The spelling of the token that hides another from a masked model."""
        names = (self.llamacy_settings.text("named.mask_token", ""), "[MASK]", "<mask>")
        return next((name for name in names if name in self.special | self.user_defined), None)

    def _special_id(self, role: str) -> int | None:
        key = f"{role}_token_id"
        if key not in self.settings:
            usual = _USUAL_IDS.get(self.family, {}).get(role, len(self.tokens))
            is_ours = "lists_strips" in self.llamacy_settings
            fits = usual < len(self.tokens) and re.match(r"\[|<(?!0x)", self.tokens[usual])
            return usual if fits and not is_ours else None
        # Some writers store -1, signed or unsigned, for none.
        if self.settings.integer(key, least=-1, most=2**32) in (-1, 2**32 - 1):
            return None
        return self.settings.integer(key, least=0, most=len(self.tokens) - 1)

    def _adds_bos(self, metadata: Settings) -> bool:
        # Gemma 4 needs its BOS, and its first files said otherwise. llama.cpp overrides them too.
        names = self.settings.text("model"), str(metadata.raw("general.architecture"))
        if self.family == "llama" and "gemma4" in names:
            return True
        usual = self.family in ("llama", "bert") or self.settings.text("pre", "") in _PRE_WITH_BOS
        return self.settings.flag("add_bos_token", usual)

    def _space_prefix(self) -> str:
        """Returns when a space goes before a text, which `Codec._prefixed` explains."""
        if self.family not in ("llama", "t5"):
            return "never"
        usual = "sentencepiece" if self.settings.flag("add_space_prefix", True) else "never"
        self.settings.require("metaspace.prepend_scheme", "never", "first", "always")
        scheme = self.settings.text("metaspace.prepend_scheme", usual)
        return self.llamacy_settings.text("space_prefix", scheme)

    def _added_flags(self, metadata: Settings) -> AddedFlags:
        """llama.cpp's files do not record the flags, so there the architecture implies some."""
        ours, flags = self.llamacy_settings, AddedFlags(set(), set(), set(), set())
        added, architecture = self.special | self.user_defined, metadata.raw("general.architecture")
        if "lists_strips" in ours:
            for name, ids in flags._asdict().items():
                key = f"{name}_token_ids"
                ids.update(ours.numbers(key).tolist() if key in ours else ())
        elif str(architecture) == "phi3" and self.family == "llama":
            keep_spaces = ("<unk>", "<s>", "<|endoftext|>")
            flags.rstrip.update(index for token, index in added.items() if token not in keep_spaces)
        elif "<mask>" in added and "bert" in str(architecture):
            flags.lstrip.add(added["<mask>"])
        return flags

    def _find_eos_ids(self) -> frozenset[int]:
        ids = {self.eos, *map(self._special_id, _END_ROLES)}
        if "eos_token_ids" in self.llamacy_settings:
            ids.update(self.llamacy_settings.integers("eos_token_ids").tolist())
        spellings = _END_SPELLINGS.intersection(self.tokens)
        if {"<|return|>", "<|call|>"} <= spellings:
            spellings.discard("<|end|>")  # In gpt-oss it ends one part of a reply.
        if "<turn|>" in spellings:
            spellings.discard("</s>")  # In Gemma 4 it is HTML, whatever its type.
        for token in spellings:
            index = self.tokens.index(token)
            # "</s>" is also an ordinary piece of HTML in some vocabularies.
            html = token == "</s>" and self.kinds[index] != TokenType.CONTROL
            is_surely_special = "|" in token or token == "<end_of_turn>"
            if not html and (self.kinds[index] != TokenType.NORMAL or is_surely_special):
                ids.add(index)
        found = frozenset(end for end in ids if end is not None)
        if not all(0 <= end < len(self.tokens) for end in found):
            raise ModelFileError("an end-of-text id is outside the vocabulary")
        return found

    def token_bytes(self, index: int) -> bytes:
        """Returns the bytes that a token stands for in a text; none for an unused token."""
        token, kind = self.tokens[index], self.kinds.item(index)
        if kind == TokenType.UNUSED:
            return b""
        if kind == TokenType.BYTE and re.fullmatch("<0x[0-9A-Fa-f]{2}>", token):
            return bytes.fromhex(token[3:5])
        # Gemma's runs of spaces are added tokens, and are spelled as SentencePiece spells spaces.
        is_spaced = kind == TokenType.USER_DEFINED and self.family in ("llama", "t5")
        if kind != TokenType.NORMAL and not is_spaced:
            return token.encode()
        if self.family == "gpt2":
            return b"".join(_BYTE_OF.get(letter) or letter.encode() for letter in token)
        return token.replace(SPACE, " ").encode()
