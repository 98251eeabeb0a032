"""The public tokenizer."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from llamacy._support import arguments
from llamacy._support.arguments import Ids, IdsLike, PathLike
from llamacy._support.settings import Settings
from llamacy.chat.messages import Messages, check_messages
from llamacy.chat.templates import checked_template, render_chat
from llamacy.errors import ModelFileError
from llamacy.gguf.shards import Shards
from llamacy.tokenizer.codec import Codec
from llamacy.tokenizer.vocabulary import TokenType, Vocabulary


class Tokenizer:
    """Gives the ids that Hugging Face's tokenizer gives. Threads may share one."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = Settings(metadata)
        self._codec = Codec(self._metadata)
        self._vocabulary = self._codec.vocabulary

    @classmethod
    def from_gguf(cls, path: PathLike) -> "Tokenizer":
        """The tokenizer of a model file, or of a file that holds only a vocabulary."""
        with Shards(arguments.path(path)) as file:
            return cls(file.metadata)

    @property
    def bos_id(self) -> int | None:
        return self._vocabulary.bos

    @property
    def eos_ids(self) -> frozenset[int]:
        """Every token that ends a reply."""
        return self._vocabulary.ends

    def encode(self, text: str, *, add_special: bool = True, parse_special: bool = False) -> Ids:
        """`add_special` adds the BOS and EOS tokens that the model expects around a text.

        The spelling of a special token stays text unless `parse_special` is true.
        """
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, not {type(text).__name__}")
        vocabulary = self._vocabulary
        bos = [vocabulary.bos] if add_special and vocabulary.add_bos else []
        eos = [vocabulary.eos] if add_special and vocabulary.add_eos else []
        return np.array(
            [*bos, *self._codec.encode(text, arguments.flag("parse_special", parse_special)), *eos],
            np.int32,
        )

    def encode_chat(
        self,
        messages: Messages,
        *,
        add_generation_prompt: bool = True,
        chat_template: str | None = None,
        template_args: Mapping[str, Any] | None = None,
        parse_special: bool = False,
    ) -> Ids:
        """The ids of a conversation. Special tokens come from the template alone."""
        check_messages(messages)
        is_own = chat_template is None
        template = (
            self._own_template() if chat_template is None else checked_template(chat_template)
        )
        ours = {**self._token_variables(), "add_generation_prompt": add_generation_prompt}
        special = (
            None if arguments.flag("parse_special", parse_special) else self._vocabulary.special
        )
        text, restore = render_chat(template, messages, template_args or {}, ours, special, is_own)
        return np.array(self._codec.encode(text, True, restore), np.int32)

    def decode(self, ids: IdsLike, *, skip_special: bool = False) -> str:
        """Bytes that are not valid UTF-8 become replacement characters."""
        vocabulary = self._vocabulary
        checked = arguments.ids("token ids", ids, len(vocabulary.tokens) - 1)
        special = np.isin(vocabulary.kinds[checked], (TokenType.CONTROL, TokenType.UNKNOWN))
        kept = (checked[~special] if skip_special else checked).tolist()
        if vocabulary.family == "bert":
            return self._codec.join_words(kept)
        text = b"".join(map(vocabulary.token_bytes, kept)).decode("utf-8", "replace")
        return text.removeprefix(" ") if self._codec.adds_space else text

    def token_bytes(self, id: int) -> bytes:
        """What a token adds to a text. It may be only a part of a character."""
        last = len(self._vocabulary.tokens) - 1
        return self._vocabulary.token_bytes(arguments.integer("a token id", id, 0, last))

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (dict(self._metadata.values),)

    def __repr__(self) -> str:
        return (
            f"<llamacy Tokenizer: {self._vocabulary.family}, {len(self._vocabulary.tokens)} tokens>"
        )

    def _own_template(self) -> str:
        if "tokenizer.chat_template" not in self._metadata:
            raise ModelFileError("the model has no chat template: pass one, or use generate()")
        return self._metadata.text("tokenizer.chat_template")

    def _token_variables(self) -> dict[str, str]:
        v = self._vocabulary
        roles = {"bos": v.bos, "eos": v.eos, "unk": v.unknown, "pad": v.padding}
        return {f"{role}_token": v.tokens[i] for role, i in roles.items() if i is not None}


def codec_of(tokenizer: Tokenizer) -> Codec:
    return tokenizer._codec  # noqa: SLF001


def vocabulary_of(tokenizer: Tokenizer) -> Vocabulary:
    return codec_of(tokenizer).vocabulary
