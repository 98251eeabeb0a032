"""The public tokenizer."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from llamacy._support import arguments
from llamacy._support.arguments import Ids, IdsLike, PathLike
from llamacy._support.settings import Settings
from llamacy.chat.messages import Messages
from llamacy.chat.options import ChatOptions
from llamacy.chat.tools import Tools
from llamacy.gguf.shards import Shards
from llamacy.tokenizer.codec import Codec
from llamacy.tokenizer.vocabulary import TokenType, Vocabulary

if TYPE_CHECKING:
    from llamacy.chat.templates import ChatTemplates


class Tokenizer:
    """Turns text into token ids and back, with the ids that Hugging Face's tokenizer gives.

    Get one from `model.tokenizer` or `Tokenizer.from_gguf`, or make one from a GGUF file's
    `metadata`. Threads may share it.
    """

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = Settings(metadata)
        self._codec = Codec(self._metadata)
        self._vocabulary = self._codec.vocabulary

    @classmethod
    def from_gguf(cls, path: PathLike) -> "Tokenizer":
        """Reads the tokenizer of the GGUF file at `path`, a model or only a vocabulary."""
        with Shards(arguments.path(path)) as file:
            return cls(file.metadata)

    @property
    def bos_id(self) -> int | None:
        """The id of the token that begins a text, or None if the vocabulary has none."""
        return self._vocabulary.bos

    @property
    def eos_ids(self) -> frozenset[int]:
        """The ids of all the tokens that end a reply."""
        return self._vocabulary.eos_ids

    def encode(self, text: str, *, add_special: bool = True, parse_special: bool = False) -> Ids:
        """Returns the token ids of a text, as an int32 array `[n]`.

        Args:
            text: The text to encode.
            add_special: Whether to add the BOS and EOS tokens that the model expects around a text.
            parse_special: Whether a special token that the text spells, such as "<|im_end|>",
                becomes that token. By default it is encoded as ordinary text.
        """
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, not {type(text).__name__}")
        parse_special = arguments.flag("parse_special", parse_special)
        return self._codec.encode(text, parse_special, add_special=bool(add_special))

    def encode_with_offsets(
        self, text: str, *, add_special: bool = True, parse_special: bool = False
    ) -> tuple[Ids, Ids]:
        """Returns what `encode` does, and each token's start and end in `text`, int32 `[n, 2]`.

        They count characters, as transformers' `offset_mapping` does. Tokens that share a character
        each have all of it, and an added BOS or EOS has (0, 0). `add_special` and `parse_special`
        are as in `encode`.
        """
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, not {type(text).__name__}")
        parse_special = arguments.flag("parse_special", parse_special)
        return self._codec.encode_with_offsets(text, parse_special, bool(add_special))

    def token_id(self, spelling: str) -> int:
        """Returns the id of the token that the vocabulary has as `spelling`, or raises KeyError.

        That is the spelling of transformers' `get_vocab`, such as "<s>", "Ġthe" or "##ing". It is
        not always the token's text, for which there is `encode`.
        """
        if not isinstance(spelling, str):
            raise TypeError(f"a spelling must be a str, not {type(spelling).__name__}")
        if (index := self._vocabulary.ids.get(spelling)) is None:
            raise KeyError(
                f"no token is spelled {spelling!r:.60}; encode() gives the ids of a text"
            )
        return index

    def __len__(self) -> int:
        """Returns the number of tokens, which may count some that only pad a model's embeddings."""
        return len(self._vocabulary.tokens)

    def encode_chat(
        self,
        messages: Messages,
        *,
        add_generation_prompt: bool = True,
        chat_template: str | None = None,
        template_args: Mapping[str, Any] | None = None,
        parse_special: bool = False,
        continue_final_message: bool = False,
        tools: Tools | None = None,
    ) -> Ids:
        """Renders a conversation with a chat template, and returns its ids as an int32 array `[n]`.

        No BOS or EOS token is added, other than those that the template writes.

        Args:
            messages: A list of dicts, each with a "role", and "content" or "tool_calls", in the
                form of transformers, of OpenAI's client or of ShareGPT.
            add_generation_prompt: Whether to end with the opening of the assistant's turn.
            chat_template: The text of a Jinja template, to use in place of the model's.
            template_args: More variables for the template, such as "documents".
            parse_special: Whether the messages and `template_args` may spell special tokens. By
                default those come from the template alone.
            continue_final_message: Whether to end inside the last message, for the model to go on.
            tools: OpenAI's dicts, or functions with type hints. It is an error if the template
                does not show them.
        """
        options = ChatOptions(
            add_generation_prompt,
            chat_template,
            template_args,
            parse_special,
            continue_final_message,
            tools,
        )
        text, unescape, _ = self._templates.render(messages, options)
        return self._codec.encode(text, True, unescape)

    def decode(self, ids: IdsLike, *, skip_special: bool = False) -> str:
        """Returns the text of token `ids`; with `skip_special`, without their special tokens.

        Bytes that are not valid UTF-8 become replacement characters.
        """
        vocabulary = self._vocabulary
        checked = arguments.ids("token ids", ids, len(vocabulary.tokens) - 1)
        special = np.isin(vocabulary.kinds[checked], (TokenType.CONTROL, TokenType.UNKNOWN))
        kept = (checked[~special] if skip_special else checked).tolist()
        if vocabulary.family == "bert":
            return self._codec.join_words(kept)
        text = b"".join(map(vocabulary.token_bytes, kept)).decode("utf-8", "replace")
        return text.removeprefix(" ") if self._codec.adds_space else text

    def token_bytes(self, id: int) -> bytes:
        """Returns the bytes that token `id` adds to a text, which may be part of a character."""
        last = len(self._vocabulary.tokens) - 1
        return self._vocabulary.token_bytes(arguments.integer("a token id", id, 0, last))

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (dict(self._metadata.values),)

    def __repr__(self) -> str:
        return (
            f"<llamacy Tokenizer: {self._vocabulary.family}, {len(self._vocabulary.tokens)} tokens>"
        )

    @cached_property
    def _templates(self) -> "ChatTemplates":
        # It is imported on first use, so that programs with no chat start sooner.
        from llamacy.chat.templates import ChatTemplates

        v = self._vocabulary
        roles = {"bos": v.bos, "eos": v.eos, "unk": v.unknown, "pad": v.padding}
        tokens = {f"{role}_token": v.tokens[i] for role, i in roles.items() if i is not None}
        prefix = "tokenizer.llamacy.named."
        named = [key for key in self._metadata.values if key.startswith(prefix)]
        tokens |= {key.removeprefix(prefix): self._metadata.text(key) for key in named}
        return ChatTemplates(self._metadata, tokens, v.special)


def templates_of(tokenizer: Tokenizer) -> "ChatTemplates":
    return tokenizer._templates  # noqa: SLF001


def codec_of(tokenizer: Tokenizer) -> Codec:
    return tokenizer._codec  # noqa: SLF001


def vocabulary_of(tokenizer: Tokenizer) -> Vocabulary:
    return codec_of(tokenizer).vocabulary
