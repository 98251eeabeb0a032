"""Scoring given continuations of prompts by their log-probability."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, Literal, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from llamacy._support import arguments
from llamacy._support.arguments import Floats, Ids, IdsLike
from llamacy._support.exact import softmax
from llamacy._support.progress import Progress
from llamacy._support.warn import warn
from llamacy.chat.messages import Messages, ends_with_reply
from llamacy.engine.plan import pack_ranges
from llamacy.engine.request import DecodingRequest
from llamacy.tasks import inputs
from llamacy.tasks.jobs import Group, Indexed, Job, ManyInputs, as_finished, gather
from llamacy.tasks.sampling import log_sum_exp
from llamacy.tasks.waiting import finish
from llamacy.tasks.workspace import Target, check_decodes, check_fits, check_prompt, model_of

# Requests are made for only this many continuations at a time, since each has a copy of its prompt.
_GROUP_CONTINUATIONS = 4096

_Result = TypeVar("_Result")


class ScoringRequest(DecodingRequest):
    """A request that scores the tokens `targets` as the continuation of the tokens `prefix`.

    `logprobs` gets each target's log-probability, and `greedy` whether it was the likeliest token.
    """

    def __init__(self, prefix: Ids, targets: Ids, encoder_input: Ids | None = None) -> None:
        super().__init__(np.concatenate([prefix, targets])[:-1], 0, encoder_input)
        self._targets, self._n_prefix = targets, len(prefix)
        self.restart()

    def restart(self) -> None:
        self.first_wanted = self._n_prefix - 1
        self.logprobs: list[float] = []
        self.greedy: list[bool] = []

    def consume(self, logits: Floats, token: int | None) -> None:
        targets = self._targets[len(self.logprobs) :][: len(logits)]
        self.logprobs += (logits[np.arange(len(logits)), targets] - log_sum_exp(logits)).tolist()
        self.greedy += (logits.argmax(1) == targets).tolist()


class _FirstTokens(ScoringRequest):
    """A request whose targets are all candidates for the next token, so one row serves them."""

    def __init__(self, prefix: Ids, targets: Ids, encoder_input: Ids | None) -> None:
        super().__init__(prefix, targets[:1], encoder_input)
        self._targets = targets

    def consume(self, logits: Floats, token: int | None) -> None:
        self.logprobs = (logits[0, self._targets] - log_sum_exp(logits)).tolist()
        self.greedy = (logits.argmax() == self._targets).tolist()


class _Continuations(Job[_Result], Generic[_Result]):
    """A prompt's continuations: one request for all their first tokens, and one for each rest."""

    def __init__(self, start_id: int | None, prompt: Ids, continuations: Sequence[Ids]) -> None:
        self.prompt, self.size = prompt, len(continuations)
        self._start_id, self._continuations = start_id, continuations

    def requests(self) -> list[ScoringRequest]:
        start, continuations = self._start_id, self._continuations
        prefix = self.prompt if start is None else np.array([start], np.int32)
        encoder_input = None if start is None else self.prompt
        first = _FirstTokens(prefix, np.array([ids[0] for ids in continuations]), encoder_input)
        rests = (
            ScoringRequest(np.append(prefix, ids[:1]), ids[1:], encoder_input)
            for ids in continuations
        )
        return [first, *rests]


def _scores(requests: Sequence[ScoringRequest]) -> list[tuple[float, bool]]:
    first, *rests = requests
    return [
        (math.fsum([first.logprobs[i], *rest.logprobs]), first.greedy[i] and all(rest.greedy))
        for i, rest in enumerate(rests)
    ]


class _TotalsAndGreedy(_Continuations[list[tuple[float, bool]]]):
    def result(self, requests: Sequence[ScoringRequest]) -> list[tuple[float, bool]]:
        return _scores(requests)

    def is_finite(self, result: list[tuple[float, bool]]) -> bool:
        return all(math.isfinite(total) for total, _ in result)


class _Totals(_Continuations[NDArray[np.float64]]):
    def result(self, requests: Sequence[ScoringRequest]) -> NDArray[np.float64]:
        return np.array([total for total, _ in _scores(requests)], np.float64)

    def is_finite(self, result: NDArray[np.float64]) -> bool:
        return bool(np.isfinite(result).all())


class _Choices(_Totals):
    def result(self, requests: Sequence[ScoringRequest]) -> NDArray[np.float64]:
        return softmax(super().result(requests))


def _in_groups(jobs: Sequence[Indexed[Job[_Result]]]) -> Iterator[Group[_Result]]:
    """Sorts the jobs, so that prompts which share a prefix are in the same group."""

    def prompt_of(item: Indexed[Job[_Result]]) -> bytes:
        return item[1].prompt.tobytes() if isinstance(item[1], _Continuations) else b""

    jobs = sorted(jobs, key=prompt_of)
    sizes = [job.size if isinstance(job, Job) else 1 for _, job in jobs]
    return (jobs[first:end] for first, end in pack_ranges(sizes, _GROUP_CONTINUATIONS))


def score_ids(
    m: Target, prompts: Sequence[tuple[Ids, Sequence[Ids]]], progress: Progress
) -> list[list[tuple[float, bool]]]:
    """Scores prompts, each given as its token ids and those of its continuations.

    For each continuation of each prompt, it returns the summed log-probability and whether greedy
    decoding would generate it.
    """
    check_decodes(m)
    start_id = model_of(m).decoder_start_id
    jobs = list(enumerate(_TotalsAndGreedy(start_id, *prompt) for prompt in prompts))
    results: list[Any] = [None] * len(jobs)
    steps = as_finished(m, _in_groups(jobs), "prompt")
    finish(gather(steps, jobs, results, progress, "Scoring", "continuation"))
    return results


@overload
def score(
    m: Target,
    prompts: str | IdsLike | Messages | Iterable[Any],
    continuations: str | IdsLike | Iterable[Any],
    *,
    parse_special: bool = False,
    as_completed: Literal[False] = False,
    errors: Literal["raise"] = "raise",
    progress: Progress = None,
) -> NDArray[np.float64]: ...
@overload
def score(
    m: Target,
    prompts: str | IdsLike | Messages | Iterable[Any],
    continuations: str | IdsLike | Iterable[Any],
    *,
    parse_special: bool = False,
    as_completed: bool = False,
    errors: str = "raise",
    progress: Progress = None,
) -> Any: ...
def score(
    m: Target,
    prompts: str | IdsLike | Messages | Iterable[Any],
    continuations: str | IdsLike | Iterable[Any],
    *,
    parse_special: bool = False,
    as_completed: bool = False,
    errors: str = "raise",
    progress: Progress = None,
) -> Any:
    """Returns the summed log-probability of each continuation after each prompt, in nats.

    The result is float64 `[n_prompts, n_continuations]`, or `[n_continuations]` for one prompt.

    Args:
        m: A Model; an Engine, to keep the cache between calls; or a Context, to choose adapters
            too. A context's cached prefixes are reused, and any of its sequences may be changed.
        prompts: A text, its token ids, or a list of messages, which goes through the chat template
            up to the start of the reply; or an iterable of those.
        continuations: Texts or token ids that follow every prompt; or one list of them for each
            prompt, all of one length. A text is tokenised by itself, with no BOS, EOS or added
            space, so the space before a word belongs in the continuation.
        parse_special: Whether the spelling of a special token in a text becomes that token.
        as_completed: Whether to return an iterator, also async, of `(index, row)` in the order in
            which they finish. It reads the prompts only as it needs them.
        errors: With "return", the rows come as a list, in which the exception of a bad prompt
            takes the place of its row.
        progress: Whether to show a bar, or a function to call with (done, total). None shows a bar
            for slow work, in a terminal or notebook.
    """
    return _results(
        *_prompts(m, prompts, continuations, _Totals, parse_special, errors), as_completed, progress
    )


def choose(
    m: Target,
    prompts: str | IdsLike | Messages | Iterable[Any],
    choices: Iterable[Any],
    *,
    parse_special: bool = False,
    as_completed: bool = False,
    errors: str = "raise",
    progress: Progress = None,
) -> Any:
    """Returns the probability of each choice after each prompt, which is the softmax of `score`.

    The result is float64 `[n_prompts, n_choices]`, or `[n_choices]` for one prompt. `choices` are
    the `continuations` of `score`, and `m`, `prompts`, `parse_special`, `as_completed`, `errors`
    and `progress` are as there.
    """
    if inputs.is_single(choices):
        raise TypeError("choices must be a list of texts, or of lists of token ids")
    return _results(
        *_prompts(m, prompts, choices, _Choices, parse_special, errors), as_completed, progress
    )


def prompts_to_choose(
    m: Target, prompts: Any, choices: Any, parse_special: bool, errors: str
) -> ManyInputs[NDArray[np.float64]]:
    return _prompts(m, prompts, choices, _Choices, parse_special, errors)[0]


def _prompts(
    m: Target,
    prompts: Any,
    continuations: Any,
    job: type[_Totals],
    parse_special: bool,
    errors: str,
) -> tuple[ManyInputs[NDArray[np.float64]], int]:
    """Returns the inputs, and the number of continuations that each has."""
    model = model_of(m)
    check_decodes(m)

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

    listed = inputs.as_list(continuations)
    is_shared = not listed or inputs.is_single(listed[0])
    rows: list[list[Ids] | Exception]
    if is_shared:
        # An iterator always counts as many inputs, and a list of integers would count as one.
        rows = [encode_continuations(iter(listed))]
    else:
        # An error that is returned is named for its prompt.
        name = "list" if errors == "raise" else None
        rows = list(
            inputs.each_prepared(listed, lambda _, row: encode_continuations(row), name, errors)
        )
    widths = {len(row) for row in rows if isinstance(row, list)}
    if len(widths) > 1:
        raise ValueError(f"give one list of continuations, or {len(rows)} lists of one length")

    def prepare(index: int, prompt: Any) -> _Totals:
        ids = inputs.whole_ids(model, prompt, parse_special, opens_reply=True)
        if inputs.is_chat(prompt) and ends_with_reply(prompt):
            warn(
                "a chat ends with the assistant's message, and what is scored starts another; to "
                "continue that one, give the ids of encode_chat(..., continue_final_message=True)"
            )
        if isinstance(row := rows[0 if is_shared else index], Exception):
            raise row
        longest = max(map(len, row))
        length = len(ids) + longest if model.decoder_start_id is None else max(len(ids), longest)
        check_fits("the prompt with its longest continuation", length, m)
        check_prompt(len(ids), m)
        return job(model.decoder_start_id, ids, row)

    expected = None if is_shared else (len(rows), "lists of continuations")
    return ManyInputs(m, prompts, prepare, "prompt", errors, expected), max(widths, default=0)


def _results(
    many: ManyInputs[NDArray[np.float64]], width: int, as_completed: bool, progress: Progress
) -> Any:
    if arguments.flag("as_completed", as_completed):
        return many.as_completed(progress, "Scoring")
    jobs = many.checked()
    totals = [None] * len(jobs) if many.returns_errors else np.empty((len(jobs), width))
    finish(gather(many.run(_in_groups(jobs)), jobs, totals, progress, "Scoring", "continuation"))
    return totals[0] if many.is_single else totals
