"""How likely given continuations are."""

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
from llamacy.tasks.batching import Job, packed, run_in
from llamacy.tasks.sampling import log_sum_exp
from llamacy.tasks.workspace import Workspace, check_fits, check_prompt, model_of, workspace


class Targets(Job):
    """The log-probability of each target token, and whether each was the likeliest."""

    def __init__(self, context: Ids, targets: Ids, encoder_input: Ids | None = None) -> None:
        tokens = np.concatenate([context, targets])[:-1]
        super().__init__(tokens, len(context) - 1, len(tokens), encoder_input)
        self.logprobs: list[float] = []
        self.greedy: list[bool] = []
        self._targets = targets

    def take(self, logits: Floats) -> None:
        targets = self._targets[len(self.logprobs) :][: len(logits)]
        self.logprobs += (logits[np.arange(len(logits)), targets] - log_sum_exp(logits)).tolist()
        self.greedy += (logits.argmax(1) == targets).tolist()


class _Alternatives(Targets):
    """Each target is the very next token, so one row of logits serves them all."""

    def __init__(self, context: Ids, targets: Ids, encoder_input: Ids | None) -> None:
        super().__init__(context, targets[:1], encoder_input)
        self._targets = targets

    def take(self, logits: Floats) -> None:
        self.logprobs = (logits[0, self._targets] - log_sum_exp(logits)).tolist()
        self.greedy = (logits.argmax() == self._targets).tolist()


# The jobs are made for this many continuations at a time: each holds a copy of its prompt.
_AT_ONCE = 4096


def _score_some(
    work: Workspace,
    questions: Sequence[tuple[Ids, Sequence[Ids]]],
    advance: Callable[[int], None],
) -> list[list[tuple[float, bool]]]:
    start, plans = work.context.model.decoder_start_id, []
    for prompt, options in questions:
        context, encoder_input = (
            (prompt, None) if start is None else (np.array([start], np.int32), prompt)
        )
        first = _Alternatives(context, np.array([ids[0] for ids in options]), encoder_input)
        plans.append(
            (
                first,
                [Targets(np.append(context, ids[:1]), ids[1:], encoder_input) for ids in options],
            )
        )
    jobs: list[Targets] = [job for first, rests in plans for job in (first, *rests)]
    for finished in run_in(work, jobs):
        advance(sum(not isinstance(job, _Alternatives) for job in finished))
    return [
        [
            (math.fsum([first.logprobs[i], *rest.logprobs]), first.greedy[i] and all(rest.greedy))
            for i, rest in enumerate(rests)
        ]
        for first, rests in plans
    ]


def score_ids(
    owner: Model | Context, questions: Sequence[tuple[Ids, Sequence[Ids]]], progress: Progress
) -> list[list[tuple[float, bool]]]:
    """For each prompt's continuations: the summed log-probability, and whether it is greedy."""
    order = sorted(range(len(questions)), key=lambda i: questions[i][0].tobytes())
    counts, done = [len(questions[i][1]) for i in order], 0
    results: dict[int, list[tuple[float, bool]]] = {}
    longest = max((len(ids) + max(map(len, options)) for ids, options in questions), default=1)
    with (
        workspace(owner, longest) as work,
        reporting(progress, "Scoring", "continuation") as report,
    ):

        def advance(count: int) -> None:
            nonlocal done
            if count:
                report(done := done + count, total)

        total = sum(counts)
        for first, end in packed(counts, _AT_ONCE):
            scores = _score_some(work, [questions[i] for i in order[first:end]], advance)
            results.update(zip(order[first:end], scores, strict=True))
    return [results[i] for i in range(len(questions))]


def score(
    m: Model | Context,
    prompts: str | IdsLike | Iterable[Any],
    continuations: str | IdsLike | Iterable[Any],
    *,
    parse_special: bool = False,
    progress: Progress = None,
) -> NDArray[np.float64]:
    """The summed log-probability of each continuation after each prompt: `[n_prompts, n]`, or
    `[n]` for one prompt. A continuation is tokenised by itself, with no BOS or EOS.

    `continuations` serves every prompt alike, or is a list with one such list for each prompt.
    """
    model = model_of(m)
    handle_of(model).definition.decoder()

    def encode_options(options: Any) -> list[Ids]:
        encoded = inputs.each(
            options,
            lambda text: inputs.token_ids(
                model, text, continuing=True, parse_special=parse_special
            ),
            "continuation",
        )
        if not encoded:
            raise ValueError("there are no continuations")
        return encoded

    one_prompt = inputs.is_one(prompts)
    prompts = prompts if one_prompt else iter(listed_prompts := inputs.as_list(prompts))
    n_prompts, listed = 1 if one_prompt else len(listed_prompts), inputs.as_list(continuations)
    if listed and not inputs.is_one(listed[0]):
        rows = inputs.each(listed, encode_options, "list")
        if len(rows) != n_prompts or len({len(row) for row in rows}) > 1:
            raise ValueError(f"give one list of continuations, or {n_prompts} lists of one length")
    else:
        rows = [encode_options(iter(listed))] * max(n_prompts, 1)
    remaining = iter(rows)

    def question(prompt: Any) -> tuple[Ids, list[Ids]]:
        ids, options = inputs.token_ids(model, prompt, parse_special=parse_special), next(remaining)
        longest = max(map(len, options))
        length = len(ids) + longest if model.decoder_start_id is None else max(len(ids), longest)
        check_fits("the prompt with its longest continuation", length, m)
        check_prompt(len(ids), m)
        return ids, options

    scores = score_ids(m, inputs.each(prompts, question, "prompt"), progress)
    totals = np.array([[total for total, _ in row] for row in scores], np.float64)
    return totals[0] if one_prompt else totals.reshape(n_prompts, len(rows[0]))
