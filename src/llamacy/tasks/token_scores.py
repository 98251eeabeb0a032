"""The log-probability of each token, with the likeliest others, from raw logits."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamacy._support.arguments import Floats, Ids
from llamacy.engine.request import DecodingRequest
from llamacy.tasks.sampling import log_sum_exp


class TokenScore(NamedTuple):
    token: int
    logprob: float
    top_tokens: NDArray[np.intp]  # [n_top], the likeliest first
    top_logprobs: NDArray[np.float64]  # [n_top]


def token_score(logits: Floats, token: int, n_top: int) -> TokenScore:
    """Scores `token` and the likeliest tokens by one row of `logits`, `[n_vocab]`."""
    normalizer = log_sum_exp(logits[None])[0]
    top = np.empty(0, np.intp)
    if n_top:
        top = np.flatnonzero(logits >= np.partition(logits, -n_top)[-n_top])
        top = top[np.argsort(-logits[top], kind="stable")[:n_top]]
    logprob = float(logits[token]) - normalizer
    return TokenScore(token, logprob, top, logits[top].astype(np.float64) - normalizer)


def as_arrays(scores: list[TokenScore], n_top: int) -> dict[str, Any]:
    """Returns the fields of a Completion that hold log-probabilities."""
    shape = (len(scores), n_top)
    return {
        "logprobs": np.array([each.logprob for each in scores], np.float32),
        "top_tokens": np.array([each.top_tokens for each in scores], np.int32).reshape(shape),
        "top_logprobs": np.array([each.top_logprobs for each in scores], np.float32).reshape(shape),
    }


class PromptScores(DecodingRequest):
    """A request that gets in `scores` those of all a prompt's tokens but the first."""

    def __init__(self, prompt: Ids, n_top: int) -> None:
        super().__init__(prompt[:-1], 0, None)
        self._targets, self._n_top = prompt[1:].tolist(), n_top
        self.restart()

    def restart(self) -> None:
        self.first_wanted = 0
        self.scores: list[TokenScore] = []

    def consume(self, logits: Floats, token: int | None) -> None:
        for row in logits:
            self.scores.append(token_score(row, self._targets[len(self.scores)], self._n_top))
