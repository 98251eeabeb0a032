"""One reply being written, a token at a time."""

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
    """Those of the model itself, before any sampler."""

    def __init__(self, n_top: int) -> None:
        self._n_top = n_top
        self._chosen: list[float] = []
        self._top_tokens: list[Any] = []
        self._top: list[Any] = []

    def add(self, logits: Floats, token: int) -> None:
        total = log_sum_exp(logits[None])[0]
        top = np.empty(0, np.intp)
        if self._n_top:
            top = np.flatnonzero(logits >= np.partition(logits, -self._n_top)[-self._n_top])
            top = top[np.argsort(-logits[top], kind="stable")[: self._n_top]]
        self._chosen.append(float(logits[token]) - total)
        self._top_tokens.append(top)
        self._top.append(logits[top].astype(np.float64) - total)

    def fields(self) -> dict[str, Any]:
        shape = (len(self._chosen), self._n_top)
        return {
            "logprobs": np.array(self._chosen, np.float32),
            "top_tokens": np.array(self._top_tokens, np.int32).reshape(shape),
            "top_logprobs": np.array(self._top, np.float32).reshape(shape),
        }


@dataclass(frozen=True)
class Request:
    """What the replies of one call share. A `new_text` loses the space that SentencePiece puts
    before one."""

    tokenizer: Tokenizer
    decoder_start_id: int | None
    longest: int
    max_tokens: int
    sampling: Sampling
    sampler: _native.Sampler
    stop: tuple[str, ...]
    logprobs: int | None
    constraint: Constraint | None
    new_text: bool


class Reply(Job):
    def __init__(self, request: Request, index: int, prompt: Ids, seed: int | None) -> None:
        start = request.decoder_start_id
        tokens = prompt if start is None else np.array([start], np.int32)
        self.index = index
        self.max_tokens = min(request.max_tokens, request.longest - len(tokens))
        first_wanted = len(tokens) - (self.max_tokens > 0)
        super().__init__(
            tokens,
            first_wanted,
            len(tokens) + self.max_tokens - 1,
            None if start is None else prompt,
        )
        self.pieces: list[str] = []
        self.generated: list[int] = []
        self._request = request
        self._n_prompt_tokens = len(prompt)
        self._seed = (
            seed
            if seed is not None
            else int.from_bytes(os.urandom(4), "little")
            if request.sampling.temperature
            else 0
        )
        self._text = ReplyText(request.stop)
        self._scores = None if request.logprobs is None else _LogProbabilities(request.logprobs)
        self._matcher: Constraint | None = None
        self._ended = False

    def take(self, logits: Floats) -> None:
        request, step, tokenizer = self._request, len(self.generated), self._request.tokenizer
        if step == 0 and request.constraint:
            self._matcher = request.constraint.started()
        allowed = self._matcher.masked(logits[0]) if self._matcher else logits[0]
        token = request.sampler.draw(
            allowed, penalised_tokens(request.sampling, self.tokens), self._seed, step
        )
        self._ended = token in tokenizer.eos_ids
        if not self._ended:
            self.generated.append(token)
            if self._scores:
                self._scores.add(logits[0], token)
            self._add_piece(
                self._text.add(
                    codec_of(tokenizer).reply_bytes(token, request.new_text and not step)
                )
            )
            self._ended = self._text.stopped or bool(
                self._matcher and self._matcher.completed_by(token)
            )
        if self._ended or len(self.generated) == self.max_tokens:
            self._add_piece(self._text.finish())
            self._matcher = None
        else:
            self.tokens = np.frombuffer(
                self.tokens.tobytes() + token.to_bytes(4, "little"), np.int32
            )

    def _add_piece(self, piece: str) -> None:
        if piece:
            self.pieces.append(piece)

    def completion(self) -> Completion:
        """Lets go of the pieces, which take many times the memory of the result."""
        text, tokens = "".join(self.pieces), np.array(self.generated, np.int32)
        scores = self._scores.fields() if self._scores else {}
        self.pieces, self.generated, self._scores = [], [], None
        reason = "stop" if self._ended else "length"
        return Completion(text, tokens, self._n_prompt_tokens, reason, self._seed, **scores)
