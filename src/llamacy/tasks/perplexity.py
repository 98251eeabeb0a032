"""Perplexity, in the windows that llama-perplexity uses."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llamacy import _arguments
from llamacy._arguments import Ids, IdsLike
from llamacy._exact import exp
from llamacy._progress import Progress, reporting
from llamacy.context import Context
from llamacy.model import Model
from llamacy.tasks.sampling import log_sum_exp
from llamacy.tasks.workspace import Workspace, check_fits, model_of, workspace

# Logits are held for this many tokens at a time.
_ROWS = 256


@dataclass(frozen=True)
class Perplexity:
    """`stderr` is the standard error of `value`, over the `n_tokens` tokens that were scored."""

    value: float
    stderr: float
    n_tokens: int


def _surprisals(work: Workspace, window: Ids) -> NDArray[np.float64]:
    """Of the tokens after the middle: the first half is only their context."""
    parts = []
    for first in range(len(window) // 2 + 1, len(window), _ROWS):
        targets = window[first : first + _ROWS]
        logits = work.last_logits(window[: first + len(targets) - 1], len(targets))
        parts.append(log_sum_exp(logits) - logits[np.arange(len(targets)), targets])
    return np.concatenate(parts)


def perplexity(
    m: Model | Context, text: str | IdsLike, *, n_ctx: int = 512, progress: Progress = None
) -> Perplexity:
    """Score the second half of each whole window of `n_ctx` tokens."""
    model = model_of(m)
    n_ctx = _arguments.integer("n_ctx", n_ctx, 4)
    if isinstance(m, Context):
        check_fits("a window", n_ctx, m.n_ctx)
    tokenizer = model.tokenizer
    given = tokenizer.encode(text) if isinstance(text, str) else text
    tokens = _arguments.ids("token ids", given, model.n_vocab - 1)
    if len(tokens) < n_ctx:
        raise ValueError(f"the text has {len(tokens)} tokens, less than one window of {n_ctx}")
    windows = tokens[: len(tokens) // n_ctx * n_ctx].reshape(-1, n_ctx)
    if tokenizer._vocabulary.add_bos and tokenizer.bos_id is not None:
        windows[:, 0] = tokenizer.bos_id

    parts = []
    with workspace(m, n_ctx) as work, reporting(progress, "Perplexity", "window") as report:
        for window in windows:
            parts.append(_surprisals(work, window))
            report(len(parts), len(windows))
    surprisals = np.concatenate(parts)
    count = len(surprisals)
    mean = math.fsum(surprisals) / count
    variance = math.fsum((surprisals - mean) ** 2) / count
    value = exp(mean)
    return Perplexity(value, value * math.sqrt(variance / max(count - 1, 1)), count)
