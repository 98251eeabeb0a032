"""The `llamacy` command.

Each subcommand is a module with `configure` and `execute`, and its docstring is its help text.
"""

import argparse
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import current_thread, main_thread
from typing import NoReturn

import llamacy
from llamacy.cli.wording import in_flags
from llamacy.tasks.jobs import NotFiniteWarning

# The module of each subcommand.
_COMMANDS = {
    "run": "run",
    "serve": "serve",
    "embed": "embed",
    "score": "score",
    "classify": "classify",
    "rerank": "rerank",
    "finetune": "finetune",
    "convert": "convert",
    "bench": "bench",
    "perplexity": "perplexity",
    "inspect": "inspect",
    "selftest": "selftest",
    "pull": "pull",
    "list": "caches",
    "rm": "remove",
}
# These are printed as one line, with no traceback.
_ONE_LINE_ERRORS = (
    llamacy.LlamacyError,
    OSError,
    ValueError,
    MemoryError,
    FloatingPointError,
    OverflowError,
    ModuleNotFoundError,
    NotFiniteWarning,
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def _parser(argv: Sequence[str] = ()) -> argparse.ArgumentParser:
    parser = _Parser(prog="llamacy", description=llamacy.__doc__)
    parser.add_argument("--version", action="version", version=f"llamacy {llamacy.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    # Importing every subcommand would delay the one that is asked for.
    names_a_command = bool(argv) and argv[0] in _COMMANDS
    for name in argv[:1] if names_a_command else _COMMANDS:
        module = importlib.import_module(f"{__name__}.{_COMMANDS[name]}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(parser=command, execute=module.execute)
        module.configure(command)
    return parser


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Turns the signals to end into SystemExit, so that work is saved as it is after Ctrl-C."""
    # Only the main thread may set signal handlers.
    numbers = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP", "SIGBREAK")]
    numbers = numbers if current_thread() is main_thread() else []
    handled = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in handled:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command with `argv`, by default the process's, and returns its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    arguments, rest = _parser(argv).parse_known_args(argv)
    # argparse takes no more positional arguments once a flag has come between them.
    if rest and ("texts" not in arguments or any(each.startswith("-") for each in rest)):
        arguments.parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.texts += rest

    def line(message: object, *where: object, **more: object) -> str:
        return f"llamacy: {in_flags(' '.join(str(message).split()), arguments.parser)}\n"

    callers_format, warnings.formatwarning = warnings.formatwarning, line
    if hasattr(sys.stdout, "reconfigure"):
        # Windows would write to a pipe or a file in a code page that lacks most characters.
        encoding = "utf-8" if sys.platform == "win32" else None
        sys.stdout.reconfigure(encoding=encoding, errors="replace")
    try:
        with _exit_on_signals(), warnings.catch_warnings():
            warnings.filterwarnings("error", category=NotFiniteWarning)
            arguments.execute(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader closed the pipe. Without this, flushing stdout at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except _ONE_LINE_ERRORS as error:
        sys.stderr.write(line(str(error) or "out of memory"))
        return 1
    finally:
        warnings.formatwarning = callers_format
    return 0
