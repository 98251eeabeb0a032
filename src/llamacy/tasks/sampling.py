"""The settings that choose the next token, and the native sampler that applies them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from llamacy import _native
from llamacy._support import arguments
from llamacy._support.arguments import Floats, Ids, IdsLike

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _checked_seed(seed: int) -> int:
    return arguments.integer("seed", seed, 0, 2**64 - 1)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The settings by which the next token is chosen from the logits.

    They apply in this order: bias, repetition penalty, temperature, top-k, top-p, min-p.

    Args:
        temperature: What the logits are divided by. 0 is greedy, and the lowest id wins a tie.
        top_k: Keeps this many of the likeliest tokens; 0 keeps all.
        top_p: Keeps the fewest likeliest tokens whose probabilities add up to this.
        min_p: Keeps the tokens whose probability is at least this fraction of the highest.
        repeat_penalty: What a recent token's logit is divided by, or multiplied by if it is
            negative. 1 has no effect.
        repeat_last_n: How many tokens count as recent, the prompt's included; -1 means all.
        logit_bias: `{token id: bias}`, added to the logits. A bias of -inf rules a token out.
        seed: One seed for all prompts, or a sequence with one for each. With None each sampled
            reply picks its own, and reports it as `Completion.seed`.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    seed: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        arguments.number("temperature", self.temperature, 0, 1e6)
        arguments.integer("top_k", self.top_k)
        arguments.number("top_p", self.top_p, 0, 1)
        arguments.number("min_p", self.min_p, 0, 1)
        arguments.number("repeat_penalty", self.repeat_penalty, 1e-6, 1e6)
        arguments.integer("repeat_last_n", self.repeat_last_n, -1)
        if isinstance(self.seed, Iterable):
            object.__setattr__(self, "seed", tuple(map(_checked_seed, self.seed)))
        elif self.seed is not None:
            object.__setattr__(self, "seed", _checked_seed(self.seed))
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", dict(self.logit_bias))
            for token, bias in self.logit_bias.items():
                arguments.integer("a token id in logit_bias", token)
                if bias != -math.inf:
                    arguments.number("a bias", bias, -_FLOAT32_MAX, _FLOAT32_MAX)

    def probs(self, logits: ArrayLike, *, history: IdsLike = ()) -> Floats:
        """Returns the probability of each token under these settings, float32 `[n_vocab]`.

        Args:
            logits: One row of logits, `[n_vocab]`.
            history: The token ids so far, for the repetition penalty.
        """
        row = np.ascontiguousarray(logits, np.float32)
        if row.ndim != 1:
            raise ValueError(f"logits must be one row, not shape {row.shape}")
        probs = np.empty_like(row)
        recent = penalised_tokens(self, arguments.ids("history", history))
        native_sampler(self, len(row)).probs(row, recent, probs)
        return probs


def native_sampler(sampling: Sampling, n_vocab: int) -> _native.Sampler:
    biases = sampling.logit_bias or {}
    return _native.Sampler(
        n_vocab,
        np.array(list(biases), np.int32),
        np.array(list(biases.values()), np.float32),
        sampling.repeat_penalty,
        sampling.temperature,
        sampling.top_k,
        sampling.top_p,
        sampling.min_p,
    )


def seeds_for(sampling: Sampling, n_prompts: int) -> Sequence[int | None]:
    """Returns a seed for each prompt, or None where the reply is to pick its own."""
    if not isinstance(sampling.seed, Sequence):
        return [sampling.seed] * n_prompts
    if len(sampling.seed) != n_prompts:
        raise ValueError(f"there are {len(sampling.seed)} seeds for {n_prompts} prompts")
    return sampling.seed


def penalised_tokens(sampling: Sampling, history: Ids) -> Ids:
    """Returns the end of `history` that the repetition penalty applies to."""
    if sampling.repeat_last_n < 0:
        return history
    return history[max(0, len(history) - sampling.repeat_last_n) :]


def log_sum_exp(logits: Floats) -> NDArray[np.float64]:
    """Returns the log-sum-exp of each row of `logits`, `[n_rows, n_vocab]`, as `[n_rows]`.

    Subtracting it from a logit gives a log-probability.
    """
    totals = np.empty(len(logits))
    _native.log_sum_exp(logits, totals)
    return totals
