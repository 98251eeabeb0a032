"""The public tokenizer."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from llamacy import _arguments
from llamacy._arguments import Ids, IdsLike, PathLike
from llamacy._settings import Settings
from llamacy.errors import ModelFileError
from llamacy.tensor.gguf_shards import Shards
from llamacy.tokenizer import chat, pipelines
from llamacy.tokenizer.vocabulary import SPACE, TokenType, Vocabulary, any_of

Messages: TypeAlias = Sequence[Mapping[str, Any]]

_EARLY_TEXTS, _SHORT_TEXT, _SHORT_TOKEN = 4, 2000, 256


def _check_messages(messages: Any) -> None:
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise TypeError(f"messages must be a list of dicts, not {type(messages).__name__}")
    if not messages:
        raise ValueError("there are no messages")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise TypeError(f"message {index} must be a dict, not {type(message).__name__}")
        if not isinstance(message.get("role"), str):
            raise ValueError(f"message {index} has no role")
        if not isinstance(message.get("content"), str | list) and "tool_calls" not in message:
            raise ValueError(f"message {index} has no text as its content")


def _checked(template: str) -> str:
    if not isinstance(template, str):
        raise TypeError(f"chat_template must be Jinja source, not {type(template).__name__}")
    if "{{" not in template and "{%" not in template:
        raise ValueError(f"chat_template must be Jinja source, not a name such as {template!r:.40}")
    return template


class Tokenizer:
    """Gives the ids that Hugging Face's tokenizer gives. Threads may share one."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = Settings(metadata)
        self._vocabulary = vocabulary = Vocabulary(self._metadata)
        self._added = vocabulary.user_defined | vocabulary.special
        self._n_encoded = 0
        self._space_prefix = "never"
        if vocabulary.family == "llama" and vocabulary.settings.flag("add_space_prefix", True):
            self._space_prefix = vocabulary.own.text("space_prefix", "sentencepiece")
        self._adds_space = self._space_prefix != "never" or vocabulary.family == "t5"

    @classmethod
    def from_gguf(cls, path: PathLike) -> "Tokenizer":
        """The tokenizer of a model file, or of a file that holds only a vocabulary."""
        with Shards(_arguments.path(path)) as file:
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
            [*bos, *self._encode(text, _arguments.flag("parse_special", parse_special)), *eos],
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
        from llamacy.tokenizer.sandbox import render

        _check_messages(messages)
        template = self._own_template() if chat_template is None else _checked(chat_template)
        given = {**(template_args or {}), "messages": list(messages)}
        restore: Callable[[str], str] = str
        if not _arguments.flag("parse_special", parse_special):
            values, restore = chat.disguise(given.values(), self._vocabulary.special, template)
            given = dict(zip(given, values, strict=True))
        variables = {
            **self._token_variables(),
            "tools": None,
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
            **given,
        }
        plain = all(isinstance(message.get("content"), str) for message in messages)
        text = render(
            template, variables, ModelFileError if plain and chat_template is None else ValueError
        )
        return np.array(self._encode(text, True, restore), np.int32)

    def decode(self, ids: IdsLike, *, skip_special: bool = False) -> str:
        """Bytes that are not valid UTF-8 become replacement characters."""
        vocabulary = self._vocabulary
        checked = _arguments.ids("token ids", ids, len(vocabulary.tokens) - 1)
        special = np.isin(vocabulary.kinds[checked], (TokenType.CONTROL, TokenType.UNKNOWN))
        kept = (checked[~special] if skip_special else checked).tolist()
        if vocabulary.family == "bert":
            return self._join_words(kept)
        text = b"".join(map(vocabulary.token_bytes, kept)).decode("utf-8", "replace")
        return text.removeprefix(" ") if self._adds_space else text

    def token_bytes(self, id: int) -> bytes:
        """What a token adds to a text. It may be only a part of a character."""
        last = len(self._vocabulary.tokens) - 1
        return self._vocabulary.token_bytes(_arguments.integer("a token id", id, 0, last))

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (dict(self._metadata.values),)

    def __repr__(self) -> str:
        return (
            f"<llamacy Tokenizer: {self._vocabulary.family}, {len(self._vocabulary.tokens)} tokens>"
        )

    @cached_property
    def _pipeline(self) -> Any:
        return pipelines.build_pipeline(self._vocabulary)

    @cached_property
    def _any_added(self) -> re.Pattern[str]:
        return any_of(self._added)

    @cached_property
    def _any_user_defined(self) -> re.Pattern[str]:
        return any_of(self._vocabulary.user_defined)

    @cached_property
    def _any_special(self) -> re.Pattern[str]:
        return any_of(self._vocabulary.special)

    def _prefixed(self, text: str, first: bool) -> str:
        """SentencePiece puts a space before every stretch of text. Hugging Face's newer schemes
        skip one that has a space already, and "first" skips all that follow a special token."""
        scheme = self._space_prefix
        lacks_space = not text.startswith((" ", SPACE))
        wanted = scheme == "always" or (scheme == "first" and first)
        return " " + text if scheme == "sentencepiece" or (wanted and lacks_space) else text

    def _encode(
        self,
        text: str,
        parse_special: bool,
        restore: Callable[[str], str] = str,
        *,
        continuing: bool = False,
    ) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text has a lone surrogate at index {error.start}") from None
        added = self._any_added if parse_special else self._any_user_defined
        parts = added.split(text)
        for index in range(1, len(parts), 2):
            if self._added[parts[index]] in self._vocabulary.strip_left:
                parts[index - 1] = parts[index - 1].rstrip()
            if self._added[parts[index]] in self._vocabulary.strip_right:
                parts[index + 1] = parts[index + 1].lstrip()
        texts = [restore(part) for part in parts[::2]]
        for index, part in enumerate(texts):
            if part and (index or not continuing):
                texts[index] = self._prefixed(part, index == 0)
        pipeline = self._pipeline_for(texts)
        ids: list[int] = []
        for part, token in itertools.zip_longest(texts, parts[1::2]):
            ids += pipelines.ids_of(pipeline, part) if part else []
            ids += [] if token is None else [self._added[token]]
        return ids

    def _pipeline_for(self, texts: list[str]) -> Any:
        """A whole BPE model takes longer to build than a small model takes to load, so the first
        few short texts each get one of their own."""
        self._n_encoded += 1
        short = sum(map(len, texts)) <= _SHORT_TEXT and self._vocabulary.longest <= _SHORT_TOKEN
        early = short and self._n_encoded <= _EARLY_TEXTS
        if early and self._vocabulary.family in ("gpt2", "llama") and "_pipeline" not in vars(self):
            return pipelines.build_pipeline(self._vocabulary, only_for=texts)
        return self._pipeline

    @cached_property
    def _literal_pipeline(self) -> Any:
        unigram = self._vocabulary.family == "t5"
        return (
            pipelines.build_pipeline(self._vocabulary, literal=True) if unigram else self._pipeline
        )

    def _encode_literally(self, text: str) -> list[int]:
        """Tokens whose bytes join to the text, as in the middle of a reply."""
        return pipelines.ids_of(self._literal_pipeline, text)

    def _reply_bytes(self, token: int, starts_text: bool) -> bytes:
        """A model's head may be padded past its vocabulary; those tokens add nothing."""
        data = self._vocabulary.token_bytes(token) if token < len(self._vocabulary.tokens) else b""
        return data.removeprefix(b" ") if starts_text and self._adds_space else data

    def _join_words(self, ids: list[int]) -> str:
        from tokenizers.decoders import WordPiece

        def spelling(index: int) -> str:
            token = self._vocabulary.tokens[index]
            continues = self._vocabulary.kinds[index] == TokenType.NORMAL and token[:1] != SPACE
            return "##" + token if continues else token.removeprefix(SPACE)

        return str(WordPiece().decode([spelling(index) for index in ids]))

    def _own_template(self) -> str:
        if "tokenizer.chat_template" not in self._metadata:
            raise ModelFileError("the model has no chat template: pass one, or use generate()")
        return self._metadata.text("tokenizer.chat_template")

    def _token_variables(self) -> dict[str, str]:
        v = self._vocabulary
        roles = {"bos": v.bos, "eos": v.eos, "unk": v.unknown, "pad": v.padding}
        return {f"{role}_token": v.tokens[i] for role, i in roles.items() if i is not None}
