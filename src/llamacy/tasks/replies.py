"""One call of `generate` or `chat`: its checked options, and the forms that its result takes."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from llamacy._support import arguments
from llamacy._support.arguments import INT32_MAX, Ids
from llamacy._support.progress import Progress, reporting, silent
from llamacy._support.resource import handle_of
from llamacy.context import Context
from llamacy.engine.call import Call
from llamacy.engine.probe import Probe
from llamacy.engine.request import NO_ADAPTERS, DecodingRequest
from llamacy.model import Model
from llamacy.runtime.activations import Patch, captured_names, checked_patch
from llamacy.runtime.lora import LoRA
from llamacy.tasks.drafting import Draft, checked_draft
from llamacy.tasks.engine import Engine
from llamacy.tasks.jobs import Job, ManyInputs, gather, take_error
from llamacy.tasks.reply import Reply, ReplySettings
from llamacy.tasks.reply_text import stop_strings
from llamacy.tasks.sampling import Chooser, Sampling, reply_seeds
from llamacy.tasks.schemas import is_pydantic
from llamacy.tasks.stream import Completion, Stream
from llamacy.tasks.waiting import Steps, Task
from llamacy.tasks.workspace import (
    Target,
    calling,
    check_decodes,
    check_prompt,
    max_sequence_length,
    model_of,
)

if TYPE_CHECKING:
    from llamacy.tasks.constraint import Constraint
    from llamacy.tasks.guide import ChatRules

GREEDY = Sampling()
MAX_REPLIES = 1 << 16

_Request = TypeVar("_Request", bound=DecodingRequest)


class Encoded(NamedTuple):
    """A prompt's token ids, and `DecodingRequest.n_history`."""

    ids: Ids
    n_history: int = 0


Encode: TypeAlias = Callable[[Any], Encoded]


class _Prompt(Job[Completion | list[Completion]]):
    """A prompt with a seed for each of its replies."""

    def __init__(
        self,
        settings: ReplySettings,
        prompt: Encoded,
        seeds: list[int],
        as_list: bool,
        probe: Callable[[], Probe | None],
    ) -> None:
        self._probe = probe
        self._settings, self._prompt, self._seeds, self._as_list = settings, prompt, seeds, as_list

    def requests(self) -> list[Reply]:
        return [Reply(self._settings, *self._prompt, seed, self._probe()) for seed in self._seeds]

    def result(self, requests: Sequence[Reply]) -> Completion | list[Completion]:
        completions = [reply.completion() for reply in requests]
        return completions if self._as_list else completions[0]


def _constraint(model: Model, json_schema: Any, regex: Any) -> "Constraint":
    # It is imported on first use, so that programs with no constraint start sooner.
    from llamacy.tasks.constraint import Constraint

    return Constraint.of_answer(model, json_schema, regex)


def _probes(
    m: Target, capture: str | Iterable[str], patch: Patch | None, max_tokens: int
) -> Callable[[int], Callable[[], Probe | None]]:
    """Checks `capture` and `patch`. Given a prompt's length, the result makes its probes."""
    definition = handle_of(model_of(m)).definition
    shapes = definition.activations(False)
    captured = {name: shapes[name] for name in captured_names(capture, shapes)}
    checked_patch(
        patch, shapes, lambda index: arguments.integer("a patch's index", index, -INT32_MAX)
    )

    def of_prompt(n_tokens: int) -> Callable[[], Probe | None]:
        n_given = 1 if definition.is_encoder_decoder else n_tokens
        changes = checked_patch(patch, shapes, partial(_patched_index, n_given, max_tokens))
        if changes.whole and isinstance(m, Context) and n_given > (m.n_batch or n_given):
            raise ValueError(
                f"a patch needs the {n_given} tokens whole, and n_batch is {m.n_batch}"
            )
        return lambda: Probe(captured, changes, n_given) if captured or changes.by_name else None

    return of_prompt


def _patched_index(n_prompt_tokens: int, max_tokens: int, index: int) -> int:
    if index >= (n_decoded := n_prompt_tokens + max(max_tokens - 1, 0)):
        raise ValueError(
            f"the patch's index is {index}, and at most {n_decoded} tokens are decoded"
        )
    if index < -n_prompt_tokens:
        raise ValueError(f"the patch's index {index} is before all its {n_prompt_tokens} tokens")
    return index + n_prompt_tokens if index < 0 else index


def prompts_to_answer(
    m: Target,
    prompts: Any,
    encode: Encode,
    starts_text: bool,
    *,
    max_tokens: int | None = 256,
    sampling: Sampling = GREEDY,
    stop: str | Iterable[str] = (),
    logprobs: int | None = None,
    json_schema: Any = None,
    regex: str | None = None,
    n: int | None = None,
    lora: LoRA | None = None,
    draft: Draft = "auto",
    capture: str | Iterable[str] = (),
    patch: Patch | None = None,
    errors: str = "raise",
    rules: "ChatRules | None" = None,
) -> ManyInputs[Any]:
    """Checks the options of `generate`, or with `rules` those of `chat`.

    `starts_text` is as in `ReplySettings`.
    """
    model = model_of(m)
    check_decodes(m)
    if not isinstance(sampling, Sampling):
        raise TypeError(f"sampling must be a Sampling, not {type(sampling).__name__}")
    stop = stop_strings(stop)
    constrained = json_schema is not None or regex is not None
    if constrained and stop:
        raise ValueError("a stop string could cut a constrained reply short; leave stop out")
    max_length = max_sequence_length(m)
    if logprobs is not None:
        logprobs = arguments.integer("logprobs", logprobs, 0, model.n_vocab)
    n_replies = 1 if n is None else arguments.integer("n", n, 1, MAX_REPLIES)
    settings = ReplySettings(
        model.tokenizer,
        model.decoder_start_id,
        max_length,
        max_length if max_tokens is None else arguments.integer("max_tokens", max_tokens),
        Chooser(sampling, model.n_vocab),
        NO_ADAPTERS if lora is None else NO_ADAPTERS.with_lora(model, lora, 1.0),
        stop,
        logprobs,
        _constraint(model, json_schema, regex) if constrained and not rules else None,
        rules.compiled(model, json_schema, regex) if rules else None,
        starts_text=(starts_text and not constrained) or model.decoder_start_id is not None,
        drafting=checked_draft(model, draft),
        pydantic_class=json_schema if is_pydantic(json_schema) else None,
    )
    probes = _probes(m, capture, patch, settings.max_tokens)

    def prepare(index: int, prompt: Any) -> _Prompt:
        encoded = encode(prompt)
        check_prompt(len(encoded.ids), m)
        seeds, probe = reply_seeds(sampling, index, n_replies), probes(len(encoded.ids))
        return _Prompt(settings, encoded, seeds, n is not None, probe)

    n_seeds = (len(sampling.seed), "seeds") if isinstance(sampling.seed, Sequence) else None
    return ManyInputs(m, prompts, prepare, "prompt", errors, n_seeds)


def watch(m: Target, requests: Sequence[_Request]) -> Steps[tuple[_Request, bool], None]:
    """Runs requests, and yields each whenever it has new tokens, with whether it is over."""
    with calling(m) as call:
        yield from [(request, True) for request in requests if request.done]
        away = [request for request in requests if not request.done]
        running = list(away)
        while running:
            for request in away:
                call.submit(request)
            yield call
            # A request leaves the scheduler when it is over, and when it pauses for its reader.
            left, away = set(call.collect()), []
            for request in list(running):
                n_generated, has_left = request.n_generated, request in left
                is_over = has_left and request.done and not request.error
                if is_over or n_generated > request.n_read:
                    yield request, is_over
                    request.n_read = n_generated
                if has_left and request.error:
                    raise take_error(request)
                if is_over:
                    running.remove(request)
                elif has_left:
                    away.append(request)


def _follow(m: Target, reply: Reply, progress: Progress) -> Steps[str, Completion]:
    """Runs one reply, and reports its tokens. If it is streamed, this yields its text."""
    n_yielded = n_reported = 0
    with reporting(progress, "Generating", "token") as report, closing(watch(m, [reply])) as steps:
        reply.watched = reply.streamed or report is not silent
        for step in steps:
            if isinstance(step, Call):
                yield step
                continue
            if reply.n_generated > n_reported:
                report(n_reported := reply.n_generated, reply.max_tokens)
            if reply.streamed:
                pieces = reply.pieces[n_yielded:]
                n_yielded += len(pieces)
                yield from pieces
    return reply.completion()


def generation_task(
    m: Target,
    prompts: Any,
    encode: Encode,
    starts_text: bool,
    *,
    stream: bool = False,
    as_completed: bool = False,
    progress: Progress = None,
    **options: Any,
) -> Task[Any]:
    """Returns the result of `generate`. `options` are those of `prompts_to_answer`."""
    many = prompts_to_answer(m, prompts, encode, starts_text, **options)
    as_completed = arguments.flag("as_completed", as_completed)
    is_one_reply = many.is_single and options.get("n") is None and not as_completed
    if stream and not is_one_reply:
        raise ValueError("a stream is of one reply; give one input, without n or as_completed")
    if stream and many.returns_errors:
        raise ValueError('a stream raises its error; leave errors="return" out')
    if as_completed:
        return many.as_completed(progress, "Generating")
    jobs = many.checked()
    if is_one_reply and not many.returns_errors:
        job: Any = jobs[0][1]
        (reply,) = job.requests()
        reply.streamed = bool(stream)
        if stream:
            # A bar would be drawn over the streamed text, so a stream has one only on request.
            steps = _follow(m, reply, progress or False)
            return Stream(steps, reply.parser(), has_thread=isinstance(m, Engine))
        only_waits: Any = _follow(m, reply, progress)
        return (yield from only_waits)
    results = [None] * len(jobs)
    yield from gather(many.run([jobs]), jobs, results, progress, "Generating", "prompt")
    return results[0] if many.is_single else results
