"""Generating text: `generate` continues prompts, and `chat` replies to messages."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

from llamacy._support import arguments
from llamacy._support.arguments import IdsLike
from llamacy._support.progress import Progress
from llamacy._support.resource import handle_of
from llamacy.chat.messages import Messages, prepare_chat
from llamacy.chat.options import ChatOptions
from llamacy.chat.tools import Tools, prepare_tools
from llamacy.engine.prefix_tree import common_prefix_length
from llamacy.runtime.activations import Patch
from llamacy.runtime.lora import LoRA
from llamacy.tasks import inputs
from llamacy.tasks.drafting import Draft
from llamacy.tasks.replies import GREEDY, Encode, Encoded, generation_task
from llamacy.tasks.sampling import Sampling
from llamacy.tasks.stream import Completion, Stream
from llamacy.tasks.waiting import Pending, Task, finish
from llamacy.tasks.workspace import Target, model_of
from llamacy.tokenizer import templates_of

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Options(TypedDict, total=False):
    max_tokens: int | None
    sampling: Sampling
    stop: str | Iterable[str]
    logprobs: int | None
    json_schema: Any
    regex: str | None
    lora: LoRA | None
    draft: Draft
    capture: str | Iterable[str]
    patch: Patch | None
    parse_special: bool
    progress: Progress


class _ChatOptions(_Options, total=False):
    add_generation_prompt: bool
    chat_template: str | None
    template_args: Mapping[str, Any] | None
    system: str | None
    continue_final_message: bool
    tools: Tools | None
    tool_choice: str
    thinking: bool | None
    max_reasoning_tokens: int | None


def text_encoder(m: Target, parse_special: bool) -> Encode:
    """Returns a function that turns a prompt of `generate` into token ids."""
    return lambda prompt: Encoded(
        inputs.token_ids(model_of(m), prompt, parse_special=parse_special)
    )


def chat_encoder(m: Target, options: ChatOptions, system: str | None = None) -> Encode:
    """Returns a function that turns an input of `chat` into token ids, as `encode_chat` does."""
    if system is not None and not isinstance(system, str):
        raise TypeError(f"system must be a str, not {type(system).__name__}")

    def encode(messages: Any) -> Encoded:
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if system is not None:
            messages = [{"role": "system", "content": system}, *prepare_chat(messages).given]
            if messages[1].get("role") == "system":
                raise ValueError("the chat has a system message already; leave system out")
        model = model_of(m)
        ids = inputs.token_ids(model, inputs.chat_ids(model, messages, options))
        if not handle_of(model).definition.declared.state.has("recurrent"):
            return Encoded(ids)
        # In the next turn the template may rewrite the reply from its opening on, as when it drops
        # the reasoning, and recurrent state can go back only to a checkpoint.
        history = inputs.chat_ids(model, messages, options._replace(add_generation_prompt=False))
        return Encoded(ids, common_prefix_length(ids, history))

    return encode


def generate_task(
    m: Target, prompts: Any, *, parse_special: bool = False, **options: Any
) -> Task[Any]:
    encode = text_encoder(m, parse_special)
    return (yield from generation_task(m, prompts, encode, False, **options))


def chat_setup(
    m: Target,
    *,
    parse_special: bool = False,
    add_generation_prompt: bool = True,
    chat_template: str | None = None,
    template_args: Mapping[str, Any] | None = None,
    system: str | None = None,
    continue_final_message: bool = False,
    tools: Tools | None = None,
    tool_choice: str = "auto",
    thinking: bool | None = None,
    max_reasoning_tokens: int | None = None,
    strict: bool = False,
    **others: Any,
) -> dict[str, Any]:
    """Turns the options of `chat` into the arguments of `prompts_to_answer`."""
    # What only chats need is imported by the first of them, so that other programs start sooner.
    from llamacy.tasks.guide import chat_rules

    if not isinstance(tool_choice, str):
        raise TypeError(f"tool_choice must be a str, not {type(tool_choice).__name__}")
    listed = [] if tools is None else prepare_tools(tools)
    shown = None if tools is None or tool_choice == "none" else listed
    if thinking is not None:
        thinking = arguments.flag("thinking", thinking)
        # Templates know the switch by one name or the other.
        template_args = {"enable_thinking": thinking, "thinking": thinking, **(template_args or {})}
    options = ChatOptions(
        add_generation_prompt,
        chat_template,
        template_args,
        parse_special,
        continue_final_message,
        shown,
        strict,
    )
    template = templates_of(model_of(m).tokenizer).source(options, bool(shown))
    rules = chat_rules(template, shown or [], tool_choice, thinking, max_reasoning_tokens)
    starts_text = add_generation_prompt and not continue_final_message
    encode = chat_encoder(m, options, system)
    return {"encode": encode, "starts_text": starts_text, "rules": rules, **others}


def chat_task(m: Target, messages: Any, **options: Any) -> Task[Any]:
    return (yield from generation_task(m, messages, **chat_setup(m, **options)))


@overload
def generate(  # type: ignore[overload-overlap]
    m: Target,
    prompts: str | IdsLike,
    *,
    stream: Literal[False] = False,
    **options: "Unpack[_Options]",
) -> Completion: ...
@overload
def generate(
    m: Target,
    prompts: str | IdsLike,
    *,
    stream: Literal[True],
    **options: "Unpack[_Options]",
) -> Stream: ...
@overload
def generate(
    m: Target,
    prompts: Iterable[Any],
    *,
    stream: Literal[False] = False,
    **options: "Unpack[_Options]",
) -> list[Completion]: ...
@overload
def generate(
    m: Target,
    prompts: Any,
    *,
    n: int | None = None,
    as_completed: Literal[True],
    errors: str = "raise",
    **options: "Unpack[_Options]",
) -> Pending[tuple[int, Any]]: ...
@overload
def generate(
    m: Target,
    prompts: Any,
    *,
    n: int | None = None,
    stream: bool = False,
    as_completed: bool = False,
    errors: str = "raise",
    **options: "Unpack[_Options]",
) -> Any: ...
def generate(
    m: Target,
    prompts: str | IdsLike | Iterable[Any],
    *,
    max_tokens: int | None = 256,
    sampling: Sampling = GREEDY,
    stop: str | Iterable[str] = (),
    logprobs: int | None = None,
    json_schema: Any = None,
    regex: str | None = None,
    parse_special: bool = False,
    n: int | None = None,
    lora: LoRA | None = None,
    draft: Draft = "auto",
    capture: str | Iterable[str] = (),
    patch: Patch | None = None,
    stream: bool = False,
    as_completed: bool = False,
    errors: str = "raise",
    progress: Progress = None,
) -> Any:
    """Continues a prompt and returns a Completion, or a list of them for many prompts.

    Many prompts are batched, and each gets the result that it would get alone.

    Args:
        m: A Model; an Engine, to keep the cache between calls; or a Context, to choose adapters
            too. A context's cached prefixes are reused, and any of its sequences may be changed.
        prompts: A text or its token ids, or an iterable of those.
        max_tokens: The most tokens of a reply, or None. It also ends when the context is full.
        sampling: How each token is chosen; greedily by default.
        stop: One or more strings that end a reply, and are left out of its text.
        logprobs: With a number k, a result has each token's log-probability and the k likeliest
            tokens at each position, all before any sampler or constraint.
        json_schema: A schema that replies must follow: a dict, its JSON text or a Pydantic class.
            It needs the `json` extra, and cannot be given with `regex` or `stop`.
        regex: A regular expression, in the syntax of Rust's `regex` crate, that each whole reply
            must match. It has the same conditions as `json_schema`.
        parse_special: Whether the spelling of a special token in a prompt becomes that token.
        n: With a number, an input's result is a list of so many replies, each with its own seed.
        lora: An adapter for this call alone. It adds to any that a context has.
        draft: How tokens are guessed ahead, which speeds a reply up and never changes it: "auto",
            from the text so far and any MTP head; a small Model, with that too; or None, for off.
        capture: The names of activations, or globs over them, for `Completion.activations`.
        patch: By an activation's name, a function that returns the array's replacement. It is given
            the prompt's rows, and then each later token's. Or `{index: vector}`, for the rows of
            those tokens; a negative index counts from the end of the prompt.
        stream: Whether to return a Stream of pieces of text, which takes only one input.
        as_completed: Whether to return an iterator, also async, of `(index, result)` in the order
            in which they finish. It reads the inputs only as it needs them.
        errors: With "return", the exception of a bad input takes the place of its result.
        progress: Whether to show a bar, or a function to call with (done, total). None shows a bar
            for slow work, in a terminal or notebook, but never for an iterator.
    """
    return finish(
        generate_task(
            m,
            prompts,
            max_tokens=max_tokens,
            sampling=sampling,
            stop=stop,
            logprobs=logprobs,
            json_schema=json_schema,
            regex=regex,
            parse_special=parse_special,
            n=n,
            lora=lora,
            draft=draft,
            capture=capture,
            patch=patch,
            stream=stream,
            as_completed=as_completed,
            errors=errors,
            progress=progress,
        )
    )


@overload
def chat(
    m: Target,
    messages: str | Messages,
    *,
    stream: Literal[False] = False,
    **options: "Unpack[_ChatOptions]",
) -> Completion: ...
@overload
def chat(
    m: Target,
    messages: str | Messages,
    *,
    stream: Literal[True],
    **options: "Unpack[_ChatOptions]",
) -> Stream: ...
@overload
def chat(
    m: Target,
    messages: Iterable[Any],
    *,
    stream: Literal[False] = False,
    **options: "Unpack[_ChatOptions]",
) -> list[Completion]: ...
@overload
def chat(
    m: Target,
    messages: Any,
    *,
    n: int | None = None,
    as_completed: Literal[True],
    errors: str = "raise",
    **options: "Unpack[_ChatOptions]",
) -> Pending[tuple[int, Any]]: ...
@overload
def chat(
    m: Target,
    messages: Any,
    *,
    n: int | None = None,
    stream: bool = False,
    as_completed: bool = False,
    errors: str = "raise",
    **options: "Unpack[_ChatOptions]",
) -> Any: ...
def chat(
    m: Target,
    messages: str | Messages | Iterable[Any],
    *,
    max_tokens: int | None = 256,
    sampling: Sampling = GREEDY,
    stop: str | Iterable[str] = (),
    logprobs: int | None = None,
    json_schema: Any = None,
    regex: str | None = None,
    parse_special: bool = False,
    n: int | None = None,
    lora: LoRA | None = None,
    draft: Draft = "auto",
    capture: str | Iterable[str] = (),
    patch: Patch | None = None,
    stream: bool = False,
    as_completed: bool = False,
    errors: str = "raise",
    progress: Progress = None,
    add_generation_prompt: bool = True,
    chat_template: str | None = None,
    template_args: Mapping[str, Any] | None = None,
    system: str | None = None,
    continue_final_message: bool = False,
    tools: Tools | None = None,
    tool_choice: str = "auto",
    thinking: bool | None = None,
    max_reasoning_tokens: int | None = None,
) -> Any:
    """Replies to a conversation and returns a Completion, or a list of them for many.

    Each goes through the chat template, and gets the result that it would get alone.

    Args:
        m: A Model; an Engine, to keep the cache between calls; or a Context, to choose adapters
            too. A context's cached prefixes are reused, and any of its sequences may be changed.
        messages: A user's text or a list of `{"role": ..., "content": ...}` messages, or an
            iterable of those.
        max_tokens: The most tokens of a reply, or None. It also ends when the context is full.
        sampling: How each token is chosen; greedily by default.
        stop: One or more strings that end a reply, and are left out of its text.
        logprobs: With a number k, a result has each token's log-probability and the k likeliest
            tokens at each position, all before any sampler or constraint.
        json_schema: A schema that replies must follow: a dict, its JSON text or a Pydantic class.
            It needs the `json` extra, and cannot be given with `regex` or `stop`.
        regex: A regular expression, in the syntax of Rust's `regex` crate, that each whole reply
            must match. It has the same conditions as `json_schema`.
        parse_special: Whether the spelling of a special token in a message becomes that token.
        n: With a number, an input's result is a list of so many replies, each with its own seed.
        lora: An adapter for this call alone. It adds to any that a context has.
        draft: How tokens are guessed ahead, which speeds a reply up and never changes it: "auto",
            from the text so far and any MTP head; a small Model, with that too; or None, for off.
        capture: The names of activations, or globs over them, for `Completion.activations`.
        patch: By an activation's name, a function that returns the array's replacement. It is given
            the prompt's rows, and then each later token's. Or `{index: vector}`, for the rows of
            those tokens; a negative index counts from the end of the prompt.
        stream: Whether to return a Stream of pieces of text, which takes only one input.
        as_completed: Whether to return an iterator, also async, of `(index, result)` in the order
            in which they finish. It reads the inputs only as it needs them.
        errors: With "return", the exception of a bad input takes the place of its result.
        progress: Whether to show a bar, or a function to call with (done, total). None shows a bar
            for slow work, in a terminal or notebook, but never for an iterator.
        add_generation_prompt: Whether the template ends by opening the assistant's turn.
        chat_template: A Jinja template to use in place of the model's.
        template_args: Values for the template's other variables.
        system: A system message for every input.
        continue_final_message: Whether the reply goes on with the last message.
        tools: The tools that the model may call: OpenAI's dicts, or functions with type hints. A
            call is held to its tool's schema, which needs the `json` extra.
        tool_choice: "auto"; "none", to show the model no tools; "required", for at least one call;
            or a tool's name, for exactly one call of it.
        thinking: Whether the model reasons before it answers; by default as its template has it.
        max_reasoning_tokens: The number of tokens after which the reasoning is ended.
    """
    return finish(
        chat_task(
            m,
            messages,
            max_tokens=max_tokens,
            sampling=sampling,
            stop=stop,
            logprobs=logprobs,
            json_schema=json_schema,
            regex=regex,
            parse_special=parse_special,
            n=n,
            lora=lora,
            draft=draft,
            capture=capture,
            patch=patch,
            stream=stream,
            as_completed=as_completed,
            errors=errors,
            progress=progress,
            add_generation_prompt=add_generation_prompt,
            chat_template=chat_template,
            template_args=template_args,
            system=system,
            continue_final_message=continue_final_message,
            tools=tools,
            tool_choice=tool_choice,
            thinking=thinking,
            max_reasoning_tokens=max_reasoning_tokens,
        )
    )
