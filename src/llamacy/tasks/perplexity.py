"""Perplexity, in the windows that llama-perplexity uses."""

import math
from dataclasses import dataclass

import numpy as np

from llamacy._support import arguments
from llamacy._support.arguments import IdsLike
from llamacy._support.exact import exp
from llamacy._support.progress import Progress, reporting
from llamacy._support.resource import handle_of
from llamacy.context import Context
from llamacy.errors import UnsupportedError
from llamacy.model import Model
from llamacy.tasks.batching import run_in
from llamacy.tasks.scoring import ScoringJob
from llamacy.tasks.workspace import check_fits, model_of, workspace
from llamacy.tokenizer import vocabulary_of


@dataclass(frozen=True)
class Perplexity:
    """The result of `perplexity`.

    Attributes:
        value: The perplexity, which is the exponential of the mean negative log-likelihood.
        stderr: The standard error of `value`.
        n_tokens: The number of tokens that were scored.
    """

    value: float
    stderr: float
    n_tokens: int


def perplexity(
    m: Model | Context, text: str | IdsLike, *, n_ctx: int = 512, progress: Progress = None
) -> Perplexity:
    """Measures a decoder-only model's perplexity on a text, as llama-perplexity does.

    The text is cut into whole windows, and the tokens after the middle of each are scored.

    Args:
        m: A Model; or a Context, to choose the threads or adapters. Any of a context's sequences
            may be overwritten.
        text: A text or its token ids, at least one window long.
        n_ctx: The number of tokens in a window.
        progress: Whether to show a bar, or a function to call with (done, total). None shows a bar
            for slow work, in a terminal or notebook.
    """
    model = model_of(m)
    n_ctx = arguments.integer("n_ctx", n_ctx, 4)
    if model.decoder_start_id is not None:
        raise UnsupportedError("perplexity needs a decoder-only model; score() takes this one")
    if isinstance(m, Context) or handle_of(model).definition.declared.n_positions:
        check_fits("a window", n_ctx, m)
    tokenizer = model.tokenizer
    given = tokenizer.encode(text) if isinstance(text, str) else text
    tokens = arguments.ids("token ids", given, model.n_vocab - 1)
    if len(tokens) < n_ctx:
        raise ValueError(f"the text has {len(tokens)} tokens, less than one window of {n_ctx}")
    windows = tokens[: len(tokens) // n_ctx * n_ctx].reshape(-1, n_ctx)
    if vocabulary_of(tokenizer).add_bos and tokenizer.bos_id is not None:
        windows[:, 0] = tokenizer.bos_id

    # The first half of a window is not scored, so that every scored token has enough before it.
    jobs = [ScoringJob(window[: n_ctx // 2 + 1], window[n_ctx // 2 + 1 :]) for window in windows]
    with workspace(m, n_ctx) as work, reporting(progress, "Perplexity", "window") as report:
        for done, job in enumerate(jobs, 1):
            list(run_in(work, [job]))
            report(done, len(jobs))
    surprisals = -np.concatenate([job.logprobs for job in jobs])
    count = len(surprisals)
    mean = math.fsum(surprisals) / count
    variance = math.fsum((surprisals - mean) ** 2) / count
    value = exp(mean)
    return Perplexity(value, value * math.sqrt(variance / max(count - 1, 1)), count)
