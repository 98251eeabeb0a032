"""Generating replies."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import numpy as np

from llamacy._support import arguments
from llamacy._support.arguments import Ids, IdsLike
from llamacy._support.progress import Progress, reporting
from llamacy._support.resource import handle_of
from llamacy.chat.messages import Messages
from llamacy.context import Context
from llamacy.model import Model
from llamacy.tasks import inputs
from llamacy.tasks.batching import run_jobs
from llamacy.tasks.constraint import Constraint
from llamacy.tasks.reply import Reply, Request
from llamacy.tasks.reply_text import stop_strings
from llamacy.tasks.sampling import Sampling, native_sampler, seeds_for
from llamacy.tasks.stream import Completion, Stream, whole_reply
from llamacy.tasks.workspace import check_prompt, longest_sequence, model_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

_GREEDY = Sampling()


class _Options(TypedDict, total=False):
    max_tokens: int
    sampling: Sampling
    stop: str | Iterable[str]
    logprobs: int | None
    json_schema: Any
    regex: str | None
    parse_special: bool
    progress: Progress


class _ChatOptions(_Options, total=False):
    add_generation_prompt: bool
    chat_template: str | None
    template_args: Mapping[str, Any] | None


class Generation:
    """The replies of one call. Making it checks everything, so that nothing fails half way."""

    def __init__(
        self,
        owner: Model | Context,
        prompts: Any,
        encode: Callable[[Any], Ids],
        new_text: bool,
        max_tokens: int = 256,
        sampling: Sampling = _GREEDY,
        stop: str | Iterable[str] = (),
        logprobs: int | None = None,
        json_schema: Any = None,
        regex: str | None = None,
    ) -> None:
        model = model_of(owner)
        handle_of(model).definition.decoder()
        if not isinstance(sampling, Sampling):
            raise TypeError(f"sampling must be a Sampling, not {type(sampling).__name__}")
        stop, constrained = stop_strings(stop), json_schema is not None or regex is not None
        if constrained and stop:
            raise ValueError("a stop string could cut a constrained reply short; leave stop out")
        max_tokens = arguments.integer("max_tokens", max_tokens)
        if logprobs is not None:
            logprobs = arguments.integer("logprobs", logprobs, 0, model.n_vocab)

        def checked(prompt: Any) -> Ids:
            check_prompt(len(ids := encode(prompt)), owner)
            return ids

        self._owner, self._single = owner, inputs.is_one(prompts)
        encoded = inputs.each(prompts, checked, "prompt")
        seeds = seeds_for(sampling, len(encoded))
        constraint = Constraint.compile(model, json_schema, regex) if constrained else None
        self._request = Request(
            model.tokenizer,
            model.decoder_start_id,
            longest_sequence(owner),
            max_tokens,
            sampling,
            native_sampler(sampling, model.n_vocab),
            stop,
            logprobs,
            constraint,
            new_text=(new_text and not constrained) or model.decoder_start_id is not None,
        )
        self._replies = [Reply(self._request, i, ids, seeds[i]) for i, ids in enumerate(encoded)]

    def as_finished(self) -> Iterator[tuple[int, Completion]]:
        """Each with its prompt's index."""
        with closing(self._request.sampler), closing(run_jobs(self._owner, self._replies)) as steps:
            for finished in steps:
                yield from ((reply.index, reply.completion()) for reply in finished)

    def _pieces(
        self, progress: Progress, cancelled: Callable[[], bool]
    ) -> Generator[str, None, Completion]:
        (reply,), n_given, n_reported = self._replies, 0, 0
        with (
            closing(self._request.sampler),
            closing(run_jobs(self._owner, self._replies, cancelled)) as steps,
            reporting(progress, "Generating", "token") as report,
        ):
            for _ in steps:
                if len(reply.generated) > n_reported:
                    report(n_reported := len(reply.generated), reply.max_tokens)
                yield from reply.pieces[n_given:]
                n_given = len(reply.pieces)
        return reply.completion()

    def run(self, stream: bool, progress: Progress) -> Completion | Stream | list[Completion]:
        if self._single:
            cancelled = threading.Event()
            # A bar would be drawn over the pieces, so a stream has one only on request.
            pieces = self._pieces(progress or False if stream else progress, cancelled.is_set)
            reply = Stream(pieces, cancelled.set)
            return reply if stream else whole_reply(reply)
        if stream:
            self._request.sampler.close()
            raise ValueError("a stream is of one reply; give one input, or leave stream out")
        results = {}
        with reporting(progress, "Generating", "prompt") as report:
            for index, result in self.as_finished():
                results[index] = result
                report(len(results), len(self._replies))
        return [results[index] for index in range(len(results))]


def text_encoder(m: Model | Context, parse_special: bool) -> Callable[[Any], Ids]:
    return lambda prompt: inputs.token_ids(model_of(m), prompt, parse_special=parse_special)


def chat_encoder(m: Model | Context, **options: Any) -> Callable[[Any], Ids]:
    def encode(messages: Any) -> Ids:
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        # Arrow and Parquet give a list of messages as an array.
        messages = messages.tolist() if isinstance(messages, np.ndarray) else messages
        return inputs.token_ids(model_of(m), model_of(m).tokenizer.encode_chat(messages, **options))

    return encode


@overload
def generate(  # type: ignore[overload-overlap]
    m: Model | Context,
    prompts: str | IdsLike,
    *,
    stream: Literal[False] = False,
    **options: "Unpack[_Options]",
) -> Completion: ...
@overload
def generate(
    m: Model | Context,
    prompts: str | IdsLike,
    *,
    stream: Literal[True],
    **options: "Unpack[_Options]",
) -> Stream: ...
@overload
def generate(
    m: Model | Context,
    prompts: Iterable[Any],
    *,
    stream: Literal[False] = False,
    **options: "Unpack[_Options]",
) -> list[Completion]: ...
def generate(
    m: Model | Context,
    prompts: str | IdsLike | Iterable[Any],
    *,
    max_tokens: int = 256,
    sampling: Sampling = _GREEDY,
    stop: str | Iterable[str] = (),
    logprobs: int | None = None,
    json_schema: Any = None,
    regex: str | None = None,
    parse_special: bool = False,
    stream: bool = False,
    progress: Progress = None,
) -> Completion | Stream | list[Completion]:
    """Continue a text or a list of token ids; or many, each with the result that it has alone.

    Given a context, it reuses what that has cached, and may overwrite any of its sequences.
    """
    options = max_tokens, sampling, stop, logprobs, json_schema, regex
    return Generation(m, prompts, text_encoder(m, parse_special), False, *options).run(
        stream, progress
    )


@overload
def chat(
    m: Model | Context,
    messages: str | Messages,
    *,
    stream: Literal[False] = False,
    **options: "Unpack[_ChatOptions]",
) -> Completion: ...
@overload
def chat(
    m: Model | Context,
    messages: str | Messages,
    *,
    stream: Literal[True],
    **options: "Unpack[_ChatOptions]",
) -> Stream: ...
@overload
def chat(
    m: Model | Context,
    messages: Iterable[Any],
    *,
    stream: Literal[False] = False,
    **options: "Unpack[_ChatOptions]",
) -> list[Completion]: ...
def chat(
    m: Model | Context,
    messages: str | Messages | Iterable[Any],
    *,
    max_tokens: int = 256,
    sampling: Sampling = _GREEDY,
    stop: str | Iterable[str] = (),
    logprobs: int | None = None,
    json_schema: Any = None,
    regex: str | None = None,
    parse_special: bool = False,
    stream: bool = False,
    progress: Progress = None,
    add_generation_prompt: bool = True,
    chat_template: str | None = None,
    template_args: Mapping[str, Any] | None = None,
) -> Completion | Stream | list[Completion]:
    """Reply to a user's text or to a list of messages, or to many, through the chat template."""
    encode = chat_encoder(
        m,
        add_generation_prompt=add_generation_prompt,
        chat_template=chat_template,
        template_args=template_args,
        parse_special=parse_special,
    )
    options = max_tokens, sampling, stop, logprobs, json_schema, regex
    return Generation(m, messages, encode, add_generation_prompt, *options).run(stream, progress)
