"""Running a task over a file of inputs, with a journal from which a killed job resumes."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from llamacy._support import arguments as checks
from llamacy._support.files import replacing, writable
from llamacy._support.progress import reporting
from llamacy.cli.journal import Journal, journal_for
from llamacy.cli.tables import FORMATS, ColumnChoice, Row, errors_by_row, read_rows

_NON_JSONL_SUFFIXES = {".npy", ".npz", ".csv", ".tsv", ".xlsx", ".parquet"}


def add_table_options(parser: argparse.ArgumentParser, outputs: str) -> None:
    parser.add_argument(
        "-i", "--input", metavar="FILE", help="lines of text, JSONL or CSV; - for stdin"
    )
    parser.add_argument(
        "--format", choices=FORMATS, help="the input's format (default: by its suffix)"
    )
    parser.add_argument(
        "--column", help="the CSV column or JSON key (default: text, prompt or messages)"
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help=f"{outputs} (default: JSONL on stdout)"
    )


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
        self._error_prefix = "text"
        self.output = None if arguments.output in (None, "-") else checks.path(arguments.output)
        if self.output:
            writable(self.output)
            if (suffix := self.output.suffix.lower()) in _NON_JSONL_SUFFIXES - set(other_suffixes):
                raise ValueError(
                    f"this writes {' or '.join(['JSONL', *other_suffixes])}, not {suffix}"
                )
        if arguments.input is not None:
            self.rows, unit = read_rows(
                arguments.input, arguments.format, ColumnChoice(arguments.column)
            )
            self._error_prefix = f"{arguments.input}: {unit}"
            if self.output and self.output.resolve() == checks.path(arguments.input).resolve():
                raise ValueError("the output would replace the input")

    @contextmanager
    def run(
        self, settings: Any, compute: Callable[[list[Row]], Iterator[tuple[int, Any]]]
    ) -> Iterator[Journal]:
        """Computes the rows that are not done yet, and gives a journal with every row's result.

        Args:
            settings: A JSON value with all that the results depend on, besides the rows.
            compute: A function that takes the remaining rows, and yields an index into them and a
                result for each, in any order.
        """
        with journal_for(self.output, [settings, [row.value for row in self.rows]]) as journal:
            remaining = [index for index in range(len(self.rows)) if index not in journal]
            if len(journal):
                print(
                    f"llamacy: resuming, with {len(remaining)} of {len(self.rows)} rows left",
                    file=sys.stderr,
                )
            rows = [self.rows[index] for index in remaining]
            with errors_by_row(self._error_prefix, rows), reporting(None, "Rows", "row") as report:
                for at, result in compute(rows):
                    journal.add(remaining[at], result)
                    report(len(journal), len(self.rows))
            yield journal

    def write_jsonl(self, results: Iterable[dict[str, Any]]) -> None:
        """Writes a line for each row, with its number, its input and the fields of its result."""
        records = (
            {"row": row.number, "input": row.value, **result}
            for row, result in zip(self.rows, results, strict=True)
        )
        # The JSON is ASCII, so that every reader splits the same lines and any locale prints them.
        lines = (json.dumps(record) + "\n" for record in records)
        if self.output is None:
            sys.stdout.writelines(lines)
            return
        with replacing(self.output) as partial, partial.open("w", encoding="ascii") as file:
            file.writelines(lines)
