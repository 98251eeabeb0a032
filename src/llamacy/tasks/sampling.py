"""The settings that choose the next token, and the native sampler that applies them."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from llamacy import _native
from llamacy._support import arguments
from llamacy._support.arguments import Floats, Ids, IdsLike
from llamacy.engine.request import NO_IDS, Draw

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _checked_seed(seed: int) -> int:
    return arguments.integer("seed", seed, 0, 2**64 - 1)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The settings by which the next token is chosen from the logits.

    They apply in this order: bias, penalties, temperature, top-k, top-p, min-p.

    Args:
        temperature: What the logits are divided by. 0 is greedy, and the lowest id wins a tie.
        top_k: Keeps this many of the likeliest tokens; 0 keeps all.
        top_p: Keeps the fewest likeliest tokens whose probabilities add up to this.
        min_p: Keeps the tokens whose probability is at least this fraction of the highest.
        repeat_penalty: What a recent token's logit is divided by, or multiplied by if it is
            negative. 1 has no effect.
        repeat_last_n: How many tokens count as recent, the prompt's included; -1 means all.
        presence_penalty: Subtracted from the logit of each token that the reply has so far, as in
            OpenAI's API. It is from -2 to 2, and the prompt's tokens do not count.
        frequency_penalty: The same, but subtracted once for each time that the reply has the token.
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
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    seed: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        arguments.number("temperature", self.temperature, 0, 1e6)
        arguments.integer("top_k", self.top_k)
        arguments.number("top_p", self.top_p, 0, 1)
        arguments.number("min_p", self.min_p, 0, 1)
        arguments.number("repeat_penalty", self.repeat_penalty, 1e-6, 1e6)
        arguments.integer("repeat_last_n", self.repeat_last_n, -1)
        arguments.number("presence_penalty", self.presence_penalty, -2, 2)
        arguments.number("frequency_penalty", self.frequency_penalty, -2, 2)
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
            history: The token ids so far, which all three penalties count.
        """
        row = np.ascontiguousarray(logits, np.float32)
        if row.ndim != 1:
            raise ValueError(f"logits must be one row, not shape {row.shape}")
        probs, tokens = np.empty_like(row), arguments.ids("history", history)
        sampler = _native.Sampler(len(row))
        sampler.probs(Chooser(self, len(row)).draw(row, b"", tokens, len(tokens), 0), probs)
        if not probs.any():
            raise no_choice()
        return probs


class Chooser:
    """A Sampling that has been checked against a vocabulary, and describes native draws."""

    def __init__(self, sampling: Sampling, n_vocab: int) -> None:
        biases = sampling.logit_bias or {}
        if (largest := max(biases, default=0)) >= n_vocab:
            raise ValueError(f"logit_bias has id {largest}, outside the vocabulary of {n_vocab}")
        self._settings = _native.SamplingSettings(
            np.array(list(biases), np.int32),
            np.array(list(biases.values()), np.float32),
            sampling.repeat_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
            sampling.temperature,
            sampling.top_k,
            sampling.top_p,
            sampling.min_p,
        )
        self._n_recent = sampling.repeat_last_n
        self._counts_generated = bool(sampling.presence_penalty or sampling.frequency_penalty)

    def draw(
        self, logits: Floats, allowed: bytes | bytearray, tokens: Ids, n_generated: int, seed: int
    ) -> Draw:
        """Describes the choice that follows `tokens`, of which the last are the reply's."""
        recent = generated = NO_IDS
        if self._n_recent:
            recent = tokens if self._n_recent < 0 else tokens[-self._n_recent :]
        if self._counts_generated:
            generated = tokens[len(tokens) - n_generated :]
        return Draw(self._settings, logits, allowed, recent, generated, seed, n_generated)


def no_choice() -> ValueError:
    return ValueError("cannot sample: the logits hold NaN or infinity, or every token is ruled out")


def reply_seeds(sampling: Sampling, index: int, n_replies: int) -> list[int]:
    """Returns the seed of each reply to the prompt at `index`. The first is the prompt's own."""
    seed = sampling.seed[index] if isinstance(sampling.seed, Sequence) else sampling.seed
    if seed is None:
        seed = int.from_bytes(os.urandom(4), "little") if sampling.temperature else 0
    # The stride is large, so that prompts with consecutive seeds share none.
    return [(seed + i * 0x9E3779B9) % 2**64 for i in range(n_replies)]


def log_sum_exp(logits: Floats) -> NDArray[np.float64]:
    """Returns the log-sum-exp of each row of `logits`, `[n_rows, n_vocab]`, as `[n_rows]`.

    Subtracting it from a logit gives a log-probability.
    """
    totals = np.empty(len(logits))
    _native.log_sum_exp(logits, totals)
    return totals
