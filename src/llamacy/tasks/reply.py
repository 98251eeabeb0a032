"""The request that generates one reply, a token at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from llamacy._support.arguments import Floats, Ids
from llamacy._support.warn import warn
from llamacy.engine.request import DecodingRequest, Draw
from llamacy.runtime.adapters import Adapters
from llamacy.tasks.constraint import Constraint
from llamacy.tasks.reply_text import ReplyText
from llamacy.tasks.sampling import Chooser, log_sum_exp, no_choice
from llamacy.tasks.stream import Completion
from llamacy.tokenizer import Tokenizer, codec_of


class _LogProbabilities:
    """Collects a reply's log-probabilities from the raw logits, before any sampler."""

    def __init__(self, n_top: int) -> None:
        self._n_top = n_top
        self._chosen: list[float] = []
        self._top_tokens: list[Any] = []
        self._top: list[Any] = []

    def add(self, logits: Floats, token: int) -> None:
        """Records `token` and the likeliest tokens, from one row of `logits`, `[n_vocab]`."""
        normalizer = log_sum_exp(logits[None])[0]
        top = np.empty(0, np.intp)
        if self._n_top:
            top = np.flatnonzero(logits >= np.partition(logits, -self._n_top)[-self._n_top])
            top = top[np.argsort(-logits[top], kind="stable")[: self._n_top]]
        self._chosen.append(float(logits[token]) - normalizer)
        self._top_tokens.append(top)
        self._top.append(logits[top].astype(np.float64) - normalizer)

    def fields(self) -> dict[str, Any]:
        """Returns the fields of a Completion that hold log-probabilities."""
        shape = (len(self._chosen), self._n_top)
        return {
            "logprobs": np.array(self._chosen, np.float32),
            "top_tokens": np.array(self._top_tokens, np.int32).reshape(shape),
            "top_logprobs": np.array(self._top, np.float32).reshape(shape),
        }


@dataclass(frozen=True)
class ReplySettings:
    """The settings that all the replies of one call share.

    `max_length` is the most tokens of a sequence, and `max_tokens` the most of a reply. With
    `starts_text` a reply begins a new text, so SentencePiece's leading space is stripped from it.
    """

    tokenizer: Tokenizer
    decoder_start_id: int | None
    max_length: int
    max_tokens: int
    chooser: Chooser
    adapters: Adapters
    stop: tuple[str, ...]
    logprobs: int | None
    constraint: Constraint | None
    starts_text: bool
    pydantic_class: Any = None


def _warn_unless_valid(pydantic_class: Any, text: str) -> None:
    """A class may ask for more than its schema can say, in a validator of its own."""
    try:
        pydantic_class.model_validate_json(text)
    except ValueError as error:
        warn(f"a reply follows the schema, but fails its class's own checks: {error}")


class Reply(DecodingRequest):
    """A request that samples a token from each row of logits, until the reply ends.

    `pieces` has its text so far.
    """

    def __init__(self, settings: ReplySettings, prompt: Ids, n_history: int, seed: int) -> None:
        start = settings.decoder_start_id
        tokens = prompt if start is None else np.array([start], np.int32)
        super().__init__(tokens, 0, None if start is None else prompt)
        self.adapters, self.n_history = settings.adapters, n_history
        self.max_tokens = min(settings.max_tokens, settings.max_length - len(tokens))
        self._settings, self._seed = settings, seed
        self._n_prompt_tokens, self._n_given = len(prompt), len(tokens)
        # The given tokens and the generated ones, with room for more. It is copied when it is full.
        self._buffer = tokens
        self.restart()

    def restart(self) -> None:
        self.tokens, self.n_generated = self._buffer[: self._n_given], 0
        # A reply with no room for a token wants no logits, so it is done from the start.
        self.first_wanted = self._n_given - (self.max_tokens > 0)
        self.pieces: list[str] = []
        self._text = ReplyText(self._settings.stop)
        n_top = self._settings.logprobs
        self._logprobs = None if n_top is None else _LogProbabilities(n_top)
        self._constraint: Constraint | None = None
        self._ended = False

    def draw_from(self, logits: Floats) -> Draw:
        settings = self._settings
        if settings.constraint and not self._constraint:
            self._constraint = settings.constraint.copy()
        allowed = self._constraint.allowed() if self._constraint else b""
        return settings.chooser.draw(logits, allowed, self.tokens, self.n_generated, self._seed)

    def consume(self, logits: Floats, token: int | None) -> None:
        if token is None or token < 0:
            raise no_choice()
        settings, tokenizer = self._settings, self._settings.tokenizer
        self._ended = token in tokenizer.eos_ids
        if not self._ended:
            starts_text = settings.starts_text and self.n_generated == 0
            self._append(token)
            if self._logprobs:
                self._logprobs.add(logits[0], token)
            self._add_piece(self._text.add(codec_of(tokenizer).reply_bytes(token, starts_text)))
            self._ended = self._text.stopped
            if self._constraint and not self._ended:
                self._ended = self._constraint.advance(token)
        if self._ended or self.n_generated == self.max_tokens:
            # The last token is never decoded.
            self._add_piece(self._text.finish())
            self._constraint = None
        else:
            self.tokens = self._buffer[: self._n_given + self.n_generated]

    def _append(self, token: int) -> None:
        length = self._n_given + self.n_generated
        if length == len(self._buffer):
            self._buffer = np.concatenate([self._buffer, np.empty(length + 32, np.int32)])
        self._buffer[length] = token
        self.n_generated += 1

    def _add_piece(self, piece: str) -> None:
        if piece:
            self.pieces.append(piece)

    def completion(self) -> Completion:
        text = "".join(self.pieces)
        tokens = self._buffer[self._n_given : self._n_given + self.n_generated].copy()
        logprobs = self._logprobs.fields() if self._logprobs else {}
        reason = "stop" if self._ended else "length"
        if self._ended and self._settings.pydantic_class:
            _warn_unless_valid(self._settings.pydantic_class, text)
        return Completion(text, tokens, self._n_prompt_tokens, reason, self._seed, **logprobs)
