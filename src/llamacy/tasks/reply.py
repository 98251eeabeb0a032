"""The job that generates one reply, a token at a time."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from llamacy import _native
from llamacy._support.arguments import Floats, Ids
from llamacy.tasks.batching import Job
from llamacy.tasks.constraint import Constraint
from llamacy.tasks.reply_text import ReplyText
from llamacy.tasks.sampling import Sampling, log_sum_exp, penalised_tokens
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
class Request:
    """The settings that all the replies of one call share.

    `max_length` is the most tokens of a sequence, and `max_tokens` the most of a reply. With
    `starts_text` a reply begins a new text, so SentencePiece's leading space is stripped from it.
    """

    tokenizer: Tokenizer
    decoder_start_id: int | None
    max_length: int
    max_tokens: int
    sampling: Sampling
    sampler: _native.Sampler
    stop: tuple[str, ...]
    logprobs: int | None
    constraint: Constraint | None
    starts_text: bool


class Reply(Job):
    """A job that samples a token from each row of logits, until the reply ends.

    `generated` has its token ids so far, and `pieces` its text. `index` is that of its prompt.
    """

    def __init__(self, request: Request, index: int, prompt: Ids, seed: int | None) -> None:
        start = request.decoder_start_id
        tokens = prompt if start is None else np.array([start], np.int32)
        self.index = index
        self.max_tokens = min(request.max_tokens, request.max_length - len(tokens))
        # A reply with no room for a token wants no logits, so it is done from the start.
        first_wanted = len(tokens) - 1 if self.max_tokens > 0 else len(tokens)
        # The reply's last token is never decoded, so it takes no room in the cache.
        max_length = len(tokens) + self.max_tokens - 1
        super().__init__(tokens, first_wanted, max_length, None if start is None else prompt)
        self.pieces: list[str] = []
        self.generated: list[int] = []
        self._request = request
        self._n_prompt_tokens = len(prompt)
        if seed is None:
            seed = int.from_bytes(os.urandom(4), "little") if request.sampling.temperature else 0
        self._seed = seed
        self._text = ReplyText(request.stop)
        self._logprobs = None if request.logprobs is None else _LogProbabilities(request.logprobs)
        self._constraint: Constraint | None = None
        self._ended = False

    def consume(self, logits: Floats) -> None:
        request, step, tokenizer = self._request, len(self.generated), self._request.tokenizer
        if step == 0 and request.constraint:
            self._constraint = request.constraint.copy()
        allowed = self._constraint.mask_logits(logits[0]) if self._constraint else logits[0]
        token = request.sampler.draw(
            allowed, penalised_tokens(request.sampling, self.tokens), self._seed, step
        )
        self._ended = token in tokenizer.eos_ids
        if not self._ended:
            self.generated.append(token)
            if self._logprobs:
                self._logprobs.add(logits[0], token)
            data = codec_of(tokenizer).reply_bytes(token, request.starts_text and step == 0)
            self._add_piece(self._text.add(data))
            self._ended = self._text.stopped
            if self._constraint and not self._ended:
                self._ended = self._constraint.advance(token)
        if self._ended or len(self.generated) == self.max_tokens:
            self._add_piece(self._text.finish())
            self._constraint = None
        else:
            self.tokens = np.concatenate([self.tokens, np.array([token], np.int32)])

    def _add_piece(self, piece: str) -> None:
        if piece:
            self.pieces.append(piece)

    def completion(self) -> Completion:
        """Returns the finished reply, and frees its pieces, which take far more memory than it."""
        text, tokens = "".join(self.pieces), np.array(self.generated, np.int32)
        logprobs = self._logprobs.fields() if self._logprobs else {}
        self.pieces, self.generated, self._logprobs = [], [], None
        reason = "stop" if self._ended else "length"
        return Completion(text, tokens, self._n_prompt_tokens, reason, self._seed, **logprobs)
