"""Running a task over a file of inputs, so that a killed job resumes."""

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
from llamacy.cli.tables import FORMATS, Row, Wanted, naming_rows, read_rows

_OTHER_FORMATS = {".npy", ".npz", ".csv", ".tsv", ".xlsx", ".parquet"}


def add_table_options(parser: argparse.ArgumentParser, outputs: str) -> None:
    parser.add_argument(
        "-i", "--input", metavar="FILE", help="lines of text, JSONL or CSV; - for stdin"
    )
    parser.add_argument("--format", choices=FORMATS, help="of the input (default: by its suffix)")
    parser.add_argument(
        "--column", help="the CSV column or JSON key (default: text, prompt or messages)"
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help=f"{outputs} (default: JSONL on stdout)"
    )


class TableJob:
    """Making one reads and checks the input file."""

    def __init__(
        self,
        arguments: argparse.Namespace,
        texts: Iterable[str] = (),
        also_writes: tuple[str, ...] = (),
    ) -> None:
        self.rows, self._place = [Row(number, text) for number, text in enumerate(texts, 1)], "text"
        self.output = None if arguments.output in (None, "-") else checks.path(arguments.output)
        if self.output:
            writable(self.output)
            if (suffix := self.output.suffix.lower()) in _OTHER_FORMATS - set(also_writes):
                raise ValueError(
                    f"this writes {' or '.join(['JSONL', *also_writes])}, not {suffix}"
                )
        if arguments.input is not None:
            self.rows, unit = read_rows(arguments.input, arguments.format, Wanted(arguments.column))
            self._place = f"{arguments.input}: {unit}"
            if self.output and self.output.resolve() == checks.path(arguments.input).resolve():
                raise ValueError("the output would replace the input")

    @contextmanager
    def finished(
        self, settings: Any, work: Callable[[list[Row]], Iterator[tuple[int, Any]]]
    ) -> Iterator[Journal]:
        """With a result for each row. `work` is given the rows that have none yet."""
        with journal_for(self.output, [settings, [row.value for row in self.rows]]) as journal:
            left = [index for index in range(len(self.rows)) if index not in journal]
            if len(journal):
                print(
                    f"llamacy: resuming, with {len(left)} of {len(self.rows)} rows left",
                    file=sys.stderr,
                )
            rows = [self.rows[index] for index in left]
            with naming_rows(self._place, rows), reporting(None, "Rows", "row") as report:
                for at, result in work(rows):
                    journal.add(left[at], result)
                    report(len(journal), len(self.rows))
            yield journal

    def write_jsonl(self, results: Iterable[dict[str, Any]]) -> None:
        records = (
            {"row": row.number, "input": row.value, **result}
            for row, result in zip(self.rows, results, strict=True)
        )
        # Escaped, so that any reader finds the same lines and any locale prints them.
        lines = (json.dumps(record) + "\n" for record in records)
        if self.output is None:
            sys.stdout.writelines(lines)
            return
        with replacing(self.output) as partial, partial.open("w", encoding="ascii") as file:
            file.writelines(lines)
