"""The `llamacy` command. Each subcommand is a module with `configure` and `execute`."""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import current_thread, main_thread
from typing import NoReturn

import llamacy
from llamacy.cli import bench, convert, embed, finetune, inspect, perplexity, run

_COMMANDS = {
    "run": run,
    "embed": embed,
    "finetune": finetune,
    "convert": convert,
    "bench": bench,
    "perplexity": perplexity,
    "inspect": inspect,
}
_REPORTED = (
    llamacy.LlamacyError,
    OSError,
    ValueError,
    MemoryError,
    FloatingPointError,
    OverflowError,
    ModuleNotFoundError,
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="llamacy", description=llamacy.__doc__)
    parser.add_argument("--version", action="version", version=f"llamacy {llamacy.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser


@contextmanager
def _stopping_in_order() -> Iterator[None]:
    """`kill` and a closed terminal unwind as Ctrl-C does, which saves what can be saved."""
    numbers = (signal.SIGTERM, signal.SIGHUP) * (current_thread() is main_thread())
    taken = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in taken:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    warnings.formatwarning = lambda message, *where, **more: f"llamacy: {message}\n"
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    try:
        with _stopping_in_order():
            _COMMANDS[arguments.command].execute(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # Whoever read the output has had enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except _REPORTED as error:
        print(f"llamacy: {' '.join(str(error).split()) or 'out of memory'}", file=sys.stderr)
        return 1
    return 0
