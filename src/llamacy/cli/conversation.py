"""Printing replies, and the chat that `llamacy run` holds."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from llamacy.context import Context
from llamacy.tasks.generation import chat
from llamacy.tasks.stream import Stream
from llamacy.tasks.workspace import max_sequence_length

_QUOTES = '"""'
_HELP = (
    f"Put {_QUOTES} around several lines. /clear forgets the chat, Ctrl-C stops a reply, "
    f"and {'Ctrl-Z with Enter' if sys.platform == 'win32' else 'Ctrl-D'} leaves."
)


def print_stream(stream: Stream) -> dict[str, Any]:
    """Prints a reply as it comes, any reasoning to standard error, and returns its message."""
    dim, plain = ("\033[2m", "\033[0m") if sys.stderr.isatty() else ("", "")
    was_reasoning = False
    try:
        with stream.parts() as parts:
            for kind, piece in parts:
                if kind == "reasoning":
                    print(dim + piece + plain, end="", file=sys.stderr, flush=True)
                else:
                    print("\n\n" * was_reasoning, end="", file=sys.stderr, flush=True)
                    print(piece, end="", flush=True)
                was_reasoning = kind == "reasoning"
    finally:
        print()
    if stream.result and stream.result.finish_reason == "length" and sys.stderr.isatty():
        print("(cut short by --max-tokens or --n-ctx)", file=sys.stderr)
    return stream.result.message if stream.result else {"role": "assistant", "content": ""}


def _trim_history(context: Context, messages: list[Any]) -> list[Any]:
    """Drops the oldest exchanges, when less than a quarter of the context is left for the reply.

    All that remains must then be decoded again, so it drops enough to last for many turns.
    """
    n_system, most = int(messages[0]["role"] == "system"), max_sequence_length(context)

    def length() -> int:
        return len(context.model.tokenizer.encode_chat(messages))

    if len(messages) > n_system + 1 and length() > most * 3 // 4:
        print("(the context is full, so the oldest exchanges are forgotten)", file=sys.stderr)
        while len(messages) > n_system + 1 and length() > most * 3 // 8:
            messages = messages[:n_system] + messages[n_system + 2 :]
    return messages


def _turns(interactive: bool) -> Iterator[str]:
    """Yields each line that is typed, or all the lines between triple quotes as one."""
    lines: list[str] = []
    while True:
        try:
            lines.append(input(("... " if lines else "> ") * interactive))
        except EOFError:
            if lines:
                yield "\n".join(lines).strip().removeprefix(_QUOTES).strip("\n")
            return
        text = "\n".join(lines)
        if text.lstrip().startswith(_QUOTES):
            inside = text.strip().removeprefix(_QUOTES)
            if _QUOTES not in inside:
                continue
            text = inside.removesuffix(_QUOTES).strip("\n") if inside.endswith(_QUOTES) else text
        lines = []
        if text.strip():
            yield text


def hold_chat(context: Context, opening: list[Any], options: dict[str, Any]) -> None:
    """Replies to each turn on standard input, after the `opening` messages."""
    interactive, messages = sys.stdin.isatty(), opening
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() its line editing)
        print(_HELP, file=sys.stderr)
    elif hasattr(sys.stdin, "reconfigure"):
        sys.stdin.reconfigure(encoding="utf-8-sig", newline=None)
    for text in _turns(interactive):
        if text.strip() == "/clear":
            messages = opening
            continue
        history = _trim_history(context, [*messages, {"role": "user", "content": text}])
        try:
            reply = print_stream(chat(context, history, stream=True, **options))
            messages = [*history, reply]
        except KeyboardInterrupt:
            if not interactive:
                raise
            print("(that turn is forgotten)", file=sys.stderr)
