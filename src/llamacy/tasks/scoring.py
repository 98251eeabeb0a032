"""Scoring given continuations of prompts by their log-probability."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamacy._support.arguments import Floats, Ids, IdsLike
from llamacy._support.progress import Progress, reporting
from llamacy._support.resource import handle_of
from llamacy.context import Context
from llamacy.model import Model
from llamacy.tasks import inputs
from llamacy.tasks.batching import Job, pack_ranges, run_in
from llamacy.tasks.sampling import log_sum_exp
from llamacy.tasks.workspace import Workspace, check_fits, check_prompt, model_of, workspace


class ScoringJob(Job):
    """A job that scores the tokens `targets` as the continuation of the tokens `prefix`.

    `logprobs` gets each target's log-probability, and `greedy` whether it was the likeliest token.
    """

    def __init__(self, prefix: Ids, targets: Ids, encoder_input: Ids | None = None) -> None:
        tokens = np.concatenate([prefix, targets])[:-1]
        super().__init__(tokens, len(prefix) - 1, len(tokens), encoder_input)
        self.logprobs: list[float] = []
        self.greedy: list[bool] = []
        self._targets = targets

    def consume(self, logits: Floats) -> None:
        targets = self._targets[len(self.logprobs) :][: len(logits)]
        self.logprobs += (logits[np.arange(len(logits)), targets] - log_sum_exp(logits)).tolist()
        self.greedy += (logits.argmax(1) == targets).tolist()


class _FirstTokenJob(ScoringJob):
    """A job whose targets are all candidates for the next token, so one row of logits serves."""

    def __init__(self, prefix: Ids, targets: Ids, encoder_input: Ids | None) -> None:
        super().__init__(prefix, targets[:1], encoder_input)
        self._targets = targets

    def consume(self, logits: Floats) -> None:
        self.logprobs = (logits[0, self._targets] - log_sum_exp(logits)).tolist()
        self.greedy = (logits.argmax() == self._targets).tolist()


# Jobs are made for only this many continuations at a time, since each has a copy of its prompt.
_CHUNK_CONTINUATIONS = 4096


def _score_chunk(
    work: Workspace,
    requests: Sequence[tuple[Ids, Sequence[Ids]]],
    advance: Callable[[int], None],
) -> list[list[tuple[float, bool]]]:
    """Scores continuations with one job for all of a prompt's first tokens, and one for each rest.

    It calls `advance` with the number of continuations that each step finishes.
    """
    start, plans = work.context.model.decoder_start_id, []
    for prompt, continuations in requests:
        prefix = prompt if start is None else np.array([start], np.int32)
        encoder_input = None if start is None else prompt
        first = _FirstTokenJob(prefix, np.array([ids[0] for ids in continuations]), encoder_input)
        rests = [
            ScoringJob(np.append(prefix, ids[:1]), ids[1:], encoder_input) for ids in continuations
        ]
        plans.append((first, rests))
    jobs: list[ScoringJob] = [job for first, rests in plans for job in (first, *rests)]
    for finished in run_in(work, jobs):
        advance(sum(not isinstance(job, _FirstTokenJob) for job in finished))
    return [
        [
            (math.fsum([first.logprobs[i], *rest.logprobs]), first.greedy[i] and all(rest.greedy))
            for i, rest in enumerate(rests)
        ]
        for first, rests in plans
    ]


def score_ids(
    m: Model | Context, requests: Sequence[tuple[Ids, Sequence[Ids]]], progress: Progress
) -> list[list[tuple[float, bool]]]:
    """Scores requests, each the token ids of a prompt and of its continuations.

    For each continuation of each request, it returns the summed log-probability and whether greedy
    decoding would generate it.
    """
    # Sorting puts prompts that share a prefix in the same chunk.
    order = sorted(range(len(requests)), key=lambda i: requests[i][0].tobytes())
    counts, done = [len(requests[i][1]) for i in order], 0
    results: dict[int, list[tuple[float, bool]]] = {}
    lengths = (len(prompt) + max(map(len, continuations)) for prompt, continuations in requests)
    longest, total = max(lengths, default=1), sum(counts)
    with (
        workspace(m, longest) as work,
        reporting(progress, "Scoring", "continuation") as report,
    ):

        def advance(count: int) -> None:
            nonlocal done
            if count:
                done += count
                report(done, total)

        for first, end in pack_ranges(counts, _CHUNK_CONTINUATIONS):
            scores = _score_chunk(work, [requests[i] for i in order[first:end]], advance)
            results.update(zip(order[first:end], scores, strict=True))
    return [results[i] for i in range(len(requests))]


def score(
    m: Model | Context,
    prompts: str | IdsLike | Iterable[Any],
    continuations: str | IdsLike | Iterable[Any],
    *,
    parse_special: bool = False,
    progress: Progress = None,
) -> NDArray[np.float64]:
    """Returns the summed log-probability of each continuation after each prompt, in nats.

    The result is float64 `[n_prompts, n_continuations]`, or `[n_continuations]` for one prompt.

    Args:
        m: A Model; or a Context, to choose the threads or adapters. A context's cached prefixes are
            reused, and any of its sequences may be overwritten.
        prompts: A text or its token ids, or an iterable of those.
        continuations: Texts or token ids that follow every prompt; or one list of them for each
            prompt, all of one length. A text is tokenised by itself, with no BOS, EOS or added
            space, so the space before a word belongs in the continuation.
        parse_special: Whether the spelling of a special token in a text becomes that token.
        progress: Whether to show a bar, or a function to call with (done, total). None shows a bar
            for slow work, in a terminal or notebook.
    """
    model = model_of(m)
    handle_of(model).definition.decoder()  # raises if the model gives no logits

    def encode_continuations(given: Any) -> list[Ids]:
        encoded = inputs.prepare_all(
            given,
            lambda text: inputs.token_ids(
                model, text, continuing=True, parse_special=parse_special
            ),
            "continuation",
        )
        if not encoded:
            raise ValueError("there are no continuations")
        return encoded

    one_prompt = inputs.is_single(prompts)
    n_prompts = 1
    if not one_prompt:
        listed_prompts = inputs.as_list(prompts)
        # An iterator always counts as many inputs, and a list of integers would count as one.
        prompts, n_prompts = iter(listed_prompts), len(listed_prompts)
    listed = inputs.as_list(continuations)
    if listed and not inputs.is_single(listed[0]):
        rows = inputs.prepare_all(listed, encode_continuations, "list")
        if len(rows) != n_prompts or len({len(row) for row in rows}) > 1:
            raise ValueError(f"give one list of continuations, or {n_prompts} lists of one length")
    else:
        rows = [encode_continuations(iter(listed))] * max(n_prompts, 1)
    remaining = iter(rows)

    def request(prompt: Any) -> tuple[Ids, list[Ids]]:
        ids, row = inputs.token_ids(model, prompt, parse_special=parse_special), next(remaining)
        longest = max(map(len, row))
        length = len(ids) + longest if model.decoder_start_id is None else max(len(ids), longest)
        check_fits("the prompt with its longest continuation", length, m)
        check_prompt(len(ids), m)
        return ids, row

    scores = score_ids(m, inputs.prepare_all(prompts, request, "prompt"), progress)
    totals = np.array([[total for total, _ in row] for row in scores], np.float64)
    return totals[0] if one_prompt else totals.reshape(n_prompts, len(rows[0]))
