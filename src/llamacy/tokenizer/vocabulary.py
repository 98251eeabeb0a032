"""A vocabulary as GGUF stores it: the tokens, their kinds, and the ids with a role."""

import re
from enum import IntEnum

import numpy as np

from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError

# In characters: one token, all of them, and those that are special or added by users.
MAX_TOKEN, MAX_VOCABULARY, MAX_ADDED = 1 << 12, 1 << 24, 1 << 21

SPACE = "▁"
FAMILIES = {
    "gpt2": "byte-level BPE",
    "llama": "SentencePiece",
    "bert": "WordPiece",
    "t5": "Unigram",
}

_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Files often name only one of a model's ends of turn.
_END_SPELLINGS = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<end_of_turn>", "</s>", "<eos>"),
}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    letters = {chr(byte): bytes([byte]) for byte in printable}
    return letters | {chr(256 + rank): bytes([byte]) for rank, byte in enumerate(others)}


_BYTE_OF = _byte_alphabet()


def _check_length(what: str, length: int, most: int) -> None:
    if length > most:
        raise ModelFileError(f"{what} has {length} characters; the limit is {most}")


class Vocabulary:
    def __init__(self, metadata: Settings) -> None:
        self.own = metadata.under("tokenizer.llamacy")
        self.settings = settings = metadata.under("tokenizer.ggml")
        if "model" not in settings:
            raise UnsupportedError("the model has no tokenizer; a folder needs a tokenizer.json")
        self.family = settings.text("model")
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

        self.bos = self._role("bos") if "bos_token_id" in settings else self._role("cls")
        self.eos = self._role("seperator" if self.family == "bert" else "eos")
        self.unknown = self._role("unknown")
        self.padding = self._role("padding")
        self.ends = self._ends()
        self.add_bos = self.bos is not None and settings.flag("add_bos_token", self._adds_bos())
        self.add_eos = self.eos is not None and (
            self.family == "bert" or settings.flag("add_eos_token", self.family == "t5")
        )
        # Some files leave an end of turn marked as text, which would let a message spell it.
        self.kinds[[end for end in self.ends if self.tokens[end].startswith("<")]] = (
            TokenType.CONTROL
        )
        self.special = self.of_kind(TokenType.CONTROL, TokenType.UNKNOWN)
        self.user_defined = self.of_kind(TokenType.USER_DEFINED)
        added = sum(map(len, self.special | self.user_defined))
        _check_length("the list of special and added tokens", added, MAX_ADDED)
        self.strip_left, self.strip_right = self._strips(metadata)

    def of_kind(self, *kinds: TokenType) -> dict[str, int]:
        return {self.tokens[i]: i for i in np.flatnonzero(np.isin(self.kinds, kinds)).tolist()}

    def _role(self, role: str) -> int | None:
        key = f"{role}_token_id"
        # Some writers store -1, unsigned, for none.
        if key not in self.settings or self.settings.integer(key, least=-1, most=2**32) in (
            -1,
            2**32 - 1,
        ):
            return None
        return self.settings.integer(key, least=0, most=len(self.tokens) - 1)

    def _adds_bos(self) -> bool:
        if self.family != "gpt2":
            return self.family != "t5"
        return self.settings.text("pre", "") in ("llama-bpe", "llama3", "llama-v3", "tekken")

    def _strips(self, metadata: Settings) -> tuple[set[int], set[int]]:
        """The added tokens that take in the spaces to their left, and to their right.

        llama.cpp's files do not say, so for those the models that have any are known here.
        """
        if "lists_strips" in self.own:
            left, right = (
                set(self.own.numbers(key).tolist()) if key in self.own else set()
                for key in ("lstrip_token_ids", "rstrip_token_ids")
            )
            return left, right
        added, architecture = self.special | self.user_defined, metadata.raw("general.architecture")
        if str(architecture) == "phi3" and self.family == "llama":
            return set(), {
                i for t, i in added.items() if t not in ("<unk>", "<s>", "<|endoftext|>")
            }
        return {added["<mask>"]} if "<mask>" in added and "bert" in str(
            architecture
        ) else set(), set()

    def _ends(self) -> frozenset[int]:
        ends = {self.eos, *map(self._role, _END_ROLES)}
        if "eos_token_ids" in self.own:
            ends.update(self.own.integers("eos_token_ids").tolist())
        for token in _END_SPELLINGS.intersection(self.tokens):
            index = self.tokens.index(token)
            # "</s>" is also an ordinary piece of HTML in some vocabularies.
            html = token == "</s>" and self.kinds[index] != TokenType.CONTROL
            if not html and (self.kinds[index] != TokenType.NORMAL or "|" in token):
                ends.add(index)
        found = frozenset(end for end in ends if end is not None)
        if not all(0 <= end < len(self.tokens) for end in found):
            raise ModelFileError("an end-of-text id is outside the vocabulary")
        return found

    def token_bytes(self, index: int) -> bytes:
        token, kind = self.tokens[index], self.kinds.item(index)
        if kind == TokenType.UNUSED:
            return b""
        if kind == TokenType.BYTE and re.fullmatch("<0x[0-9A-Fa-f]{2}>", token):
            return bytes.fromhex(token[3:5])
        if kind != TokenType.NORMAL:
            return token.encode()
        if self.family == "gpt2":
            return b"".join(_BYTE_OF.get(letter) or letter.encode() for letter in token)
        return token.replace(SPACE, " ").encode()
