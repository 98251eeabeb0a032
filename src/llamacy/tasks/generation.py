"""Generating text: `generate` continues prompts, and `chat` replies to messages."""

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
from llamacy.tasks.workspace import check_prompt, max_sequence_length, model_of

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
    """One call of `generate` or `chat`, with a reply for each prompt.

    The constructor checks every argument and prompt, so that bad input fails before any work.
    `encode` turns a prompt into token ids, and `starts_text` is as in `Request`.
    """

    def __init__(
        self,
        m: Model | Context,
        prompts: Any,
        encode: Callable[[Any], Ids],
        max_tokens: int = 256,
        sampling: Sampling = _GREEDY,
        stop: str | Iterable[str] = (),
        logprobs: int | None = None,
        json_schema: Any = None,
        regex: str | None = None,
        *,
        starts_text: bool,
    ) -> None:
        model = model_of(m)
        handle_of(model).definition.decoder()  # raises if the model gives no logits
        if not isinstance(sampling, Sampling):
            raise TypeError(f"sampling must be a Sampling, not {type(sampling).__name__}")
        stop = stop_strings(stop)
        constrained = json_schema is not None or regex is not None
        if constrained and stop:
            raise ValueError("a stop string could cut a constrained reply short; leave stop out")
        max_tokens = arguments.integer("max_tokens", max_tokens)
        if logprobs is not None:
            logprobs = arguments.integer("logprobs", logprobs, 0, model.n_vocab)

        def checked(prompt: Any) -> Ids:
            ids = encode(prompt)
            check_prompt(len(ids), m)
            return ids

        self._m, self._single = m, inputs.is_single(prompts)
        encoded = inputs.prepare_all(prompts, checked, "prompt")
        seeds = seeds_for(sampling, len(encoded))
        constraint = Constraint.compile(model, json_schema, regex) if constrained else None
        self._request = Request(
            model.tokenizer,
            model.decoder_start_id,
            max_sequence_length(m),
            max_tokens,
            sampling,
            native_sampler(sampling, model.n_vocab),
            stop,
            logprobs,
            constraint,
            starts_text=(starts_text and not constrained) or model.decoder_start_id is not None,
        )
        self._replies = [Reply(self._request, i, ids, seeds[i]) for i, ids in enumerate(encoded)]

    def as_finished(self) -> Iterator[tuple[int, Completion]]:
        """Yields each prompt's index and its completion, in the order in which they finish."""
        with closing(self._request.sampler), closing(run_jobs(self._m, self._replies)) as steps:
            for finished in steps:
                yield from ((reply.index, reply.completion()) for reply in finished)

    def _pieces(
        self, progress: Progress, cancelled: Callable[[], bool]
    ) -> Generator[str, None, Completion]:
        """Yields the text of the only reply as it is generated, and returns its completion."""
        (reply,) = self._replies
        n_yielded = n_reported = 0
        with (
            closing(self._request.sampler),
            closing(run_jobs(self._m, self._replies, cancelled)) as steps,
            reporting(progress, "Generating", "token") as report,
        ):
            for _ in steps:
                if len(reply.generated) > n_reported:
                    n_reported = len(reply.generated)
                    report(n_reported, reply.max_tokens)
                yield from reply.pieces[n_yielded:]
                n_yielded = len(reply.pieces)
        return reply.completion()

    def run(self, stream: bool, progress: Progress) -> Completion | Stream | list[Completion]:
        """Returns a completion or a stream for one prompt, or a list of completions for many."""
        if self._single:
            cancelled = threading.Event()
            if stream and not progress:
                # A bar would be drawn over the streamed text, so a stream has one only on request.
                progress = False
            reply = Stream(self._pieces(progress, cancelled.is_set), cancelled.set)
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
    """Returns a function that turns a prompt of `generate` into token ids."""
    return lambda prompt: inputs.token_ids(model_of(m), prompt, parse_special=parse_special)


def chat_encoder(m: Model | Context, **options: Any) -> Callable[[Any], Ids]:
    """Returns a function that turns an input of `chat` into token ids, through `encode_chat`."""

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
    """Continues a prompt and returns a Completion, or a list of them for many prompts.

    Many prompts are batched, and each gets the result that it would get alone.

    Args:
        m: A Model; or a Context, to choose the threads or adapters. A context's cached prefixes are
            reused, and any of its sequences may be overwritten.
        prompts: A text or its token ids, or an iterable of those.
        max_tokens: The most tokens of a reply. It also ends when the context is full.
        sampling: How each token is chosen; greedily by default.
        stop: One or more strings that end a reply, and are left out of its text.
        logprobs: With a number k, a result has each token's log-probability and the k likeliest
            tokens at each position, all before any sampler or constraint.
        json_schema: A schema that replies must follow: a dict, its JSON text or a Pydantic class.
            It needs the `json` extra, and cannot be given with `regex` or `stop`.
        regex: A regular expression, in the syntax of Rust's `regex` crate, that each whole reply
            must match. It has the same conditions as `json_schema`.
        parse_special: Whether the spelling of a special token in a prompt becomes that token.
        stream: Whether to return a Stream of pieces of text, which takes only one input.
        progress: Whether to show a bar, or a function to call with (done, total). None shows a bar
            for slow work, in a terminal or notebook, but never for a stream.
    """
    options = max_tokens, sampling, stop, logprobs, json_schema, regex
    encode = text_encoder(m, parse_special)
    return Generation(m, prompts, encode, *options, starts_text=False).run(stream, progress)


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
    """Replies to a conversation and returns a Completion, or a list of them for many.

    Each goes through the chat template, and gets the result that it would get alone.

    Args:
        m: A Model; or a Context, to choose the threads or adapters. A context's cached prefixes are
            reused, and any of its sequences may be overwritten.
        messages: A user's text or a list of `{"role": ..., "content": ...}` messages, or an
            iterable of those.
        max_tokens: The most tokens of a reply. It also ends when the context is full.
        sampling: How each token is chosen; greedily by default.
        stop: One or more strings that end a reply, and are left out of its text.
        logprobs: With a number k, a result has each token's log-probability and the k likeliest
            tokens at each position, all before any sampler or constraint.
        json_schema: A schema that replies must follow: a dict, its JSON text or a Pydantic class.
            It needs the `json` extra, and cannot be given with `regex` or `stop`.
        regex: A regular expression, in the syntax of Rust's `regex` crate, that each whole reply
            must match. It has the same conditions as `json_schema`.
        parse_special: Whether the spelling of a special token in a message becomes that token.
        stream: Whether to return a Stream of pieces of text, which takes only one input.
        progress: Whether to show a bar, or a function to call with (done, total). None shows a bar
            for slow work, in a terminal or notebook, but never for a stream.
        add_generation_prompt: Whether the template ends by opening the assistant's turn.
        chat_template: A Jinja template to use in place of the model's.
        template_args: Values for the template's other variables.
    """
    encode = chat_encoder(
        m,
        add_generation_prompt=add_generation_prompt,
        chat_template=chat_template,
        template_args=template_args,
        parse_special=parse_special,
    )
    options = max_tokens, sampling, stop, logprobs, json_schema, regex
    generation = Generation(m, messages, encode, *options, starts_text=add_generation_prompt)
    return generation.run(stream, progress)
