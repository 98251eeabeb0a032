"""Perplexity, in the windows that llama-perplexity uses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from llamacy._support import arguments
from llamacy._support.arguments import Ids, IdsLike
from llamacy._support.exact import exp
from llamacy._support.progress import Progress
from llamacy._support.resource import handle_of
from llamacy.errors import UnsupportedError
from llamacy.model import Model
from llamacy.tasks.inputs import text_ids
from llamacy.tasks.jobs import Job, as_finished, gather
from llamacy.tasks.scoring import ScoringRequest
from llamacy.tasks.waiting import finish
from llamacy.tasks.workspace import Target, check_decodes, check_fits, model_of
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


class _Window(Job[list[float]]):
    def __init__(self, tokens: Ids) -> None:
        self._tokens = tokens

    def requests(self) -> list[ScoringRequest]:
        # The first half is not scored, so that every scored token has enough before it.
        middle = len(self._tokens) // 2 + 1
        request = ScoringRequest(self._tokens[:middle], self._tokens[middle:])
        request.worth_caching = False
        return [request]

    def result(self, requests: Sequence[ScoringRequest]) -> list[float]:
        return requests[0].logprobs

    def is_finite(self, result: list[float]) -> bool:
        return all(map(math.isfinite, result))


def perplexity(
    m: Target,
    text: str | IdsLike,
    *,
    n_ctx: int = 512,
    parse_special: bool = False,
    progress: Progress = None,
) -> Perplexity:
    """Measures a decoder-only model's perplexity on a text, as llama-perplexity does.

    The text is cut into whole windows, and the tokens after the middle of each are scored.

    Args:
        m: A Model, an Engine or a Context. Any of a context's sequences may be changed.
        text: A text or its token ids, at least one window long.
        n_ctx: The number of tokens in a window.
        parse_special: Whether the spelling of a special token in the text becomes that token.
        progress: Whether to show a bar, or a function to call with (done, total). None shows a bar
            for slow work, in a terminal or notebook.
    """
    model = model_of(m)
    n_ctx = arguments.integer("n_ctx", n_ctx, 4)
    if model.decoder_start_id is not None:
        raise UnsupportedError("perplexity needs a decoder-only model; score() takes this one")
    if not isinstance(m, Model) or handle_of(model).definition.declared.n_positions:
        check_fits("a window", n_ctx, m)
    tokenizer = model.tokenizer
    given = (
        text_ids(model, text, parse_special, add_special=True) if isinstance(text, str) else text
    )
    tokens = arguments.ids("token ids", given, model.n_vocab - 1)
    if len(tokens) < n_ctx:
        raise ValueError(f"the text has {len(tokens)} tokens, less than one window of {n_ctx}")
    windows = tokens[: len(tokens) // n_ctx * n_ctx].reshape(-1, n_ctx)
    if vocabulary_of(tokenizer).add_bos and tokenizer.bos_id is not None:
        windows[:, 0] = tokenizer.bos_id

    check_decodes(m)
    jobs = list(enumerate(map(_Window, windows)))
    logprobs: list[list[float]] = [[]] * len(jobs)
    # One window fills a step, so running several at once would only take more memory.
    steps = as_finished(m, ([job] for job in jobs), "window", n_ahead=1)
    finish(gather(steps, jobs, logprobs, progress, "Perplexity", "window"))
    surprisals = -np.concatenate(logprobs)
    count = len(surprisals)
    mean = math.fsum(surprisals) / count
    variance = math.fsum((surprisals - mean) ** 2) / count
    value = exp(mean) if mean < 700 else mean * math.inf
    return Perplexity(value, value * math.sqrt(variance / max(count - 1, 1)), count)
