"""Running a task over a file of inputs, with a journal from which a killed job resumes."""

import argparse
import json
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from llamacy._support import arguments as checks
from llamacy._support.files import replacing, writable
from llamacy._support.progress import reporting
from llamacy._support.warn import warn
from llamacy.cli.journal import Journal, journal_for, journal_path
from llamacy.cli.records import Row
from llamacy.cli.tables import (
    ColumnChoice,
    add_format_options,
    column_of,
    errors_by_row,
    read_table,
)
from llamacy.cli.wording import in_flags
from llamacy.tasks.jobs import ManyInputs
from llamacy.tasks.waiting import Pending

_NON_JSONL_SUFFIXES = {".npy", ".npz", ".csv", ".tsv", ".xlsx", ".parquet"}


def add_table_options(parser: argparse.ArgumentParser, outputs: str) -> None:
    parser.add_argument(
        "-i", "--input", metavar="FILE", help="text, JSON, CSV, Parquet or Excel; - for stdin"
    )
    add_format_options(parser, "the column or JSON key (default: text, prompt or messages)")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help=f"{outputs} (default: JSONL on stdout)"
    )
    parser.add_argument(
        "--skip-errors", action="store_true", help="record a bad row's error, and go on"
    )


class Failure(NamedTuple):
    """What a row has in place of a result, under --skip-errors."""

    message: str


class TableJob:
    """The input rows and the output file of a command. The constructor reads and checks them.

    Args:
        arguments: The parsed flags of `add_table_options`.
        texts: The inputs, if there is no `--input` file.
        other_suffixes: The formats that the command can write besides JSONL, such as ".npy".
    """

    def __init__(
        self,
        arguments: argparse.Namespace,
        texts: Iterable[str] = (),
        other_suffixes: tuple[str, ...] = (),
    ) -> None:
        self.rows = [Row(number, text) for number, text in enumerate(texts, 1)]
        self.blank_rows: list[int] = []
        self._error_prefix = "text"
        self._skips_errors, self._parser = arguments.skip_errors, arguments.parser
        self.output = None if arguments.output in (None, "-") else checks.path(arguments.output)
        if self.output:
            writable(self.output)
            if (suffix := self.output.suffix.lower()) in _NON_JSONL_SUFFIXES - set(other_suffixes):
                raise ValueError(
                    f"this writes {' or '.join(['JSONL', *other_suffixes])}, not {suffix}"
                )
        if arguments.input is not None:
            choice = ColumnChoice(arguments.column)
            table = read_table(arguments.input, arguments, choice.names)
            self.rows = column_of(arguments.input, table, choice, self._skips_errors)
            self.blank_rows = table.blank
            if "tools" in table.columns and any(isinstance(row.value, list) for row in self.rows):
                warn(f"{arguments.input}: the chats' tools are not shown to the model")
            self._error_prefix = f"{arguments.input}: {table.unit}"
            if self.output and self.output.resolve() == checks.path(arguments.input).resolve():
                raise ValueError("the output would replace the input")

    def refuse_chats(self, reason: str) -> None:
        """Makes each row of messages a bad row, which raises unless errors are skipped."""
        for index, row in enumerate(self.rows):
            if isinstance(row.value, list):
                if not self._skips_errors:
                    raise ValueError(f"{self._error_prefix} {row.number}: {reason}")
                self.rows[index] = row._replace(error=reason)

    def _identity(self, settings: Any) -> Any:
        return [settings, [row.value for row in self.rows]]

    def was_begun(self, settings: Any) -> bool:
        """Says whether a job with these settings has left a journal."""
        return bool(self.output and journal_path(self.output, self._identity(settings)).exists())

    @contextmanager
    def run(
        self,
        settings: Any,
        make_task: Callable[[Iterator[Any], str], ManyInputs[Any]],
        to_json: Callable[[Any], Any],
    ) -> Iterator[Iterator[Any]]:
        """Computes the rows that are left, and gives every row's result or Failure in order.

        For standard output, each is given as soon as it and those before it are done.

        Args:
            settings: A JSON value with all that the results depend on, besides the rows.
            make_task: A function that takes the remaining rows' values, and the option `errors`.
            to_json: A function that turns a result of the task into a JSON value.
        """
        # Failures are not in the journal, so that a job resumed without the flag still meets them.
        failures = {index: row.error for index, row in enumerate(self.rows) if row.error}
        with journal_for(self.output, self._identity(settings)) as journal:

            def in_order(progress: Iterator[None]) -> Iterator[Any]:
                for index in range(len(self.rows)):
                    while index not in journal and index not in failures:
                        next(progress)
                    yield Failure(failures[index]) if index in failures else journal[index]

            with closing(self._compute(journal, failures, make_task, to_json)) as progress:
                if self.output:
                    # An output file is not begun before the end, so that a kill leaves no part.
                    for _ in progress:
                        pass
                yield in_order(progress)
        if failures:
            first = min(failures)
            print(
                f"llamacy: {len(failures)} of {len(self.rows)} rows failed; the first is number "
                f"{self.rows[first].number}: {failures[first]}",
                file=sys.stderr,
            )

    def _compute(
        self,
        journal: Journal,
        failures: dict[int, str],
        make_task: Callable[[Iterator[Any], str], ManyInputs[Any]],
        to_json: Callable[[Any], Any],
    ) -> Generator[None, None, None]:
        """Adds each remaining row to the journal or to the failures, and yields after each."""
        remaining = [i for i in range(len(self.rows)) if i not in journal and i not in failures]
        if len(journal):
            print(
                f"llamacy: resuming, with {len(remaining)} of {len(self.rows)} rows left",
                file=sys.stderr,
            )
        rows = [self.rows[index] for index in remaining]
        # A bar would be drawn over rows that are printed on the same screen.
        bar = False if self.output is None and sys.stdout.isatty() else None
        with errors_by_row(self._error_prefix, rows), reporting(bar, "Rows", "row") as report:
            task = make_task(
                (row.value for row in rows), "return" if self._skips_errors else "raise"
            )
            jobs = task.checked()
            # One group may be sorted, to share more prefixes. Printed rows are wanted in order.
            groups = [jobs] if self.output else [[job] for job in jobs]
            with Pending(task.run(groups), has_thread=False) as results:
                for at, result in results:
                    if isinstance(result, Exception):
                        reason = vars(result).get("reason", str(result))
                        failures[remaining[at]] = in_flags(reason, self._parser)
                    else:
                        journal.add(remaining[at], to_json(result))
                    report(len(journal) + len(failures), len(self.rows))
                    yield

    def write_jsonl(self, results: Iterable[dict[str, Any] | Failure]) -> None:
        """Writes a line for each row, with its number, its input and the fields of its result."""
        records = (
            {"row": row.number, "input": row.value}
            | ({"error": result.message} if isinstance(result, Failure) else result)
            for row, result in zip(self.rows, results, strict=True)
        )
        # The JSON is ASCII, so that every reader splits the same lines and any locale prints them.
        lines = (json.dumps(record, default=str) + "\n" for record in records)
        if self.output is None:
            for line in lines:
                print(line, end="", flush=True)
            return
        with replacing(self.output) as partial, partial.open("w", encoding="ascii") as file:
            file.writelines(lines)
