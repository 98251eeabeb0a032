"""Stream a reply to a prompt or, with none, hold a chat."""

import argparse
import contextlib
import os
import sys
from typing import Any

from llamacy.cli.options import add_model_options, add_thread_option, open_model
from llamacy.context import Context
from llamacy.tasks.generation import chat, generate
from llamacy.tasks.sampling import Sampling
from llamacy.tasks.stream import Stream


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", help="without one, each line of input is a turn")
    add_model_options(parser)
    add_thread_option(parser)
    parser.add_argument("-c", "--n-ctx", type=int, help="default: the model's trained length")
    parser.add_argument("-n", "--max-tokens", type=int, default=1024, help="default: %(default)s")
    parser.add_argument("--system", help="a system message")
    parser.add_argument(
        "--raw", action="store_true", help="continue the text, with no chat template"
    )
    parser.add_argument("--parse-special", action="store_true", help="let the prompt spell tokens")
    parser.add_argument("--stop", action="append", default=[], help="end the reply at this text")
    parser.add_argument(
        "--temperature", type=float, default=0.0, help="default: 0, which is greedy"
    )
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--min-p", type=float, default=0.0)
    parser.add_argument("--repeat-penalty", type=float, default=1.0)
    parser.add_argument("--seed", type=int)


def _show(stream: Stream) -> str:
    try:
        with stream:
            for piece in stream:
                print(piece, end="", flush=True)
    finally:
        print()
    if stream.result and stream.result.finish_reason == "length" and sys.stderr.isatty():
        print("(cut short by --max-tokens or --n-ctx)", file=sys.stderr)
    return stream.result.text if stream.result else ""


def _fitting(context: Context, messages: list[dict[str, str]]) -> list[dict[str, str]]:
    """Forgets the oldest exchanges until a quarter of the context is left for the reply."""
    first = messages[0]["role"] == "system"
    while (
        len(messages) > first + 1
        and len(context.model.tokenizer.encode_chat(messages)) > context.n_ctx * 3 // 4
    ):
        print("(the context is full, so the oldest exchange is forgotten)", file=sys.stderr)
        messages = messages[:first] + messages[first + 2 :]
    return messages


def _converse(context: Context, messages: list[dict[str, str]], options: dict[str, Any]) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() its line editing)
        print("Ctrl-C stops a reply, and Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            line = input("> " if interactive else "")
        except EOFError:
            return
        if not line.strip():
            continue
        turn = _fitting(context, [*messages, {"role": "user", "content": line}])
        try:
            reply = _show(chat(context, turn, stream=True, **options))
            messages = [*turn, {"role": "assistant", "content": reply}]
        except KeyboardInterrupt:
            if not interactive:
                raise
            print("(that turn is forgotten)", file=sys.stderr)


def execute(arguments: argparse.Namespace) -> None:
    if arguments.raw and (arguments.prompt is None or arguments.system is not None):
        raise ValueError("--raw needs a prompt, and takes no --system")
    if (
        arguments.model is None
        and (arguments.prompt or "").endswith(".gguf")
        and os.path.isfile(arguments.prompt)
    ):
        raise ValueError(f"to use {arguments.prompt} as the model, put -m before it")
    names = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "seed")
    options: dict[str, Any] = {
        "sampling": Sampling(**{name: getattr(arguments, name) for name in names}),
        "max_tokens": arguments.max_tokens,
        "stop": arguments.stop,
        "parse_special": arguments.parse_special,
    }
    messages = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    with open_model(arguments) as model:
        context = Context(model, n_ctx=arguments.n_ctx, n_threads=arguments.threads)
        if arguments.prompt is None:
            _converse(context, messages, options)
        elif arguments.raw:
            _show(generate(context, arguments.prompt, stream=True, **options))
        else:
            messages.append({"role": "user", "content": arguments.prompt})
            _show(chat(context, messages, stream=True, **options))
