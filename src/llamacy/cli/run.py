"""Stream a reply to a prompt, hold a chat, or reply to each row of a file."""

import argparse
import os
from collections.abc import Iterator
from typing import Any

from llamacy._support.resource import handle_of
from llamacy.cli.conversation import hold_chat, print_stream
from llamacy.cli.options import (
    add_device_options,
    add_draft_option,
    add_model_options,
    add_text_options,
    add_thread_option,
    chat_default,
    find_lora_and_draft,
    open_draft,
    open_model,
    prefer_chat_model,
)
from llamacy.cli.table_job import TableJob, add_table_options
from llamacy.cli.tables import FORMAT_OPTIONS
from llamacy.cli.text_files import piped_text, read_text
from llamacy.context import Context
from llamacy.runtime.lora import LoRA
from llamacy.tasks.generation import chat, chat_setup, generate, text_encoder
from llamacy.tasks.jobs import ManyInputs
from llamacy.tasks.replies import prompts_to_answer
from llamacy.tasks.sampling import Sampling
from llamacy.tasks.stream import Completion
from llamacy.tasks.workspace import max_sequence_length, task_context


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "prompt",
        nargs="?",
        help="piped text is added to it, and - is that alone. Without one, each line is a turn",
    )
    add_model_options(parser, chat_default("--input, --lora or a --draft model"))
    add_device_options(parser)
    add_thread_option(parser)
    add_draft_option(parser)
    parser.add_argument(
        "-c",
        "--n-ctx",
        type=int,
        help="the most tokens of a prompt and its reply (default: as trained)",
    )
    parser.add_argument("-n", "--max-tokens", type=int, default=1024, help="default: %(default)s")
    parser.add_argument("--lora", metavar="PATH", help="an adapter: a GGUF file or a PEFT folder")
    parser.add_argument("--system", help="a system message")
    parser.add_argument(
        "--raw", action="store_true", help="continue the text, with no chat template"
    )
    add_text_options(parser)
    parser.add_argument("--stop", action="append", default=[], help="end the reply at this text")
    parser.add_argument(
        "--temperature", type=float, default=0.0, help="default: 0, which is greedy"
    )
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--min-p", type=float, default=0.0)
    parser.add_argument("--repeat-penalty", type=float, default=1.0)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--json-schema", metavar="FILE", help="constrain each reply to this schema")
    parser.add_argument("--regex", help="constrain each reply to this regular expression")
    parser.add_argument(
        "--thinking",
        action=argparse.BooleanOptionalAction,
        help="whether the model reasons first (default: as its template has it)",
    )
    parser.add_argument("--max-reasoning-tokens", type=int, help="end the reasoning after so many")
    add_table_options(parser, "a JSONL file")


def _reply_to_rows(
    context: Context, job: TableJob, messages: list[dict[str, str]] | None, options: dict[str, Any]
) -> None:
    """Generates a reply to each row of a file, and writes them as JSONL.

    `messages` are put before each row's own. With None, no chat template is applied.
    """
    parse_special, draft = options.pop("parse_special"), options.pop("draft")
    template = context.model.metadata.get("tokenizer.chat_template")
    if messages is None:
        setup = {"encode": text_encoder(context, parse_special), "starts_text": False, **options}
    else:
        setup = chat_setup(context, parse_special=parse_special, **options)
    encode_input = setup.pop("encode")

    def encode(value: Any) -> Any:
        if messages is None:
            if not isinstance(value, str):
                raise TypeError("messages need a chat template")
            return encode_input(value)
        turns = [{"role": "user", "content": value}] if isinstance(value, str) else value
        return encode_input(messages + turns)

    def make_task(values: Iterator[Any], errors: str) -> ManyInputs[Any]:
        return prompts_to_answer(context, values, encode, draft=draft, errors=errors, **setup)

    def to_json(reply: Completion) -> dict[str, Any]:
        names = ("text", "finish_reason", "n_prompt_tokens")
        fields = {name: getattr(reply, name) for name in names} | {"n_tokens": len(reply.tokens)}
        if reply.content != reply.text:
            fields |= {"content": reply.content, "reasoning": reply.reasoning}
        return fields | {"seed": reply.seed} if options["sampling"].temperature else fields

    adapters = handle_of(context).adapters
    # These are hashed into the journal's name, so a change would orphan existing journals.
    settings = [
        "run",
        context.model.fingerprint,
        max_sequence_length(context),
        str(template),
        messages,
        parse_special,
        repr(options).replace(", presence_penalty=0.0, frequency_penalty=0.0", "", 1),
    ]
    if adapters.loras:
        settings.append(adapters.hash)
    if context.kv_type != "f16":
        settings.append(context.kv_type)
    with job.run(settings, make_task, to_json) as results:
        job.write_jsonl(results)


def _check_arguments(arguments: argparse.Namespace) -> None:
    for name in ("output", "skip_errors", *FORMAT_OPTIONS):
        if arguments.input is None and getattr(arguments, name):
            raise ValueError(f"--{name.replace('_', '-')} and its like go with --input")
    if arguments.input is not None and arguments.prompt is not None:
        raise ValueError(
            "give a prompt or --input, not both; --system adds an instruction to each row"
        )
    no_text = arguments.prompt is None and arguments.input is None
    if arguments.raw and (no_text or arguments.system is not None):
        raise ValueError("--raw needs a prompt, and takes no --system")
    if (
        arguments.model is None
        and (arguments.prompt or "").endswith(".gguf")
        and os.path.isfile(arguments.prompt)
    ):
        raise ValueError(f"to use {arguments.prompt} as the model, put -m before it")


def _whole_prompt(prompt: str) -> str:
    if prompt == "-":
        return read_text("-").removesuffix("\n")
    piped = piped_text().removesuffix("\n")
    return "\n\n".join(filter(None, (prompt, piped))) if piped.strip() else prompt


def execute(arguments: argparse.Namespace) -> None:
    _check_arguments(arguments)
    find_lora_and_draft(arguments)
    prefer_chat_model(arguments)
    job = None if arguments.input is None else TableJob(arguments)
    names = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "seed")
    options: dict[str, Any] = {
        "sampling": Sampling(**{name: getattr(arguments, name) for name in names}),
        "max_tokens": arguments.max_tokens,
        "stop": arguments.stop,
        "parse_special": arguments.parse_special,
        "json_schema": arguments.json_schema and read_text(arguments.json_schema),
        "regex": arguments.regex,
    }
    messages = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    with open_model(arguments) as model:
        context = task_context(
            model, arguments.n_ctx, n_threads=arguments.threads, kv_type=arguments.kv_type
        )
        if arguments.lora:
            context.set_lora(LoRA.load(model, arguments.lora))
        # A base model or a T5 has no template, and is given the text as it is.
        raw = arguments.raw or not (messages or "tokenizer.chat_template" in model.metadata)
        for name in ("thinking", "max_reasoning_tokens"):
            if (value := getattr(arguments, name)) is not None:
                if raw:
                    raise ValueError(f"--{name.replace('_', '-')} needs a chat template")
                options[name] = value
        options["draft"] = open_draft(arguments, model)
        if job:
            _reply_to_rows(context, job, None if raw else messages, options)
        elif arguments.prompt is None:
            hold_chat(context, messages, options)
        elif raw:
            print_stream(generate(context, _whole_prompt(arguments.prompt), stream=True, **options))
        else:
            messages.append({"role": "user", "content": _whole_prompt(arguments.prompt)})
            print_stream(chat(context, messages, stream=True, **options))
