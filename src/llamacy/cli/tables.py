"""Reading a file of inputs: lines of text, JSONL, or a column of a CSV file."""

import codecs
import csv
import io
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

MAX_CELL_CHARACTERS = 1 << 26
MAX_TITLE_ROWS = 20
FORMATS = ("text", "jsonl", "csv", "unquoted")

_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_UNQUOTED_HINT = "if quotes in this file are only text, give --format unquoted"
_SEPARATORS = ",;\t|"
# The csv module needs a separator even for one column, so it gets one that text does not contain.
_NO_SEPARATOR = "\x1f"
# The layout of a CSV file is detected from this much of its start.
_SAMPLE_CHARACTERS = 1 << 20
_BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


class ColumnChoice(NamedTuple):
    """The name given with `--column`, or None; and the names to try in order without one."""

    column: str | None
    defaults: tuple[str, ...] = ("text", "prompt", "messages")

    @property
    def names(self) -> tuple[str, ...]:
        return self.defaults if self.column is None else (self.column,)


class Row(NamedTuple):
    """One input and its `number`: its line, or its row as a spreadsheet shows it, from 1.

    A row that could not be read has no value, and `error` says why.
    """

    number: int
    value: Any
    error: str | None = None


def _checked(rows: Iterable[Row], keep_bad: bool) -> Iterator[Row]:
    for row in rows:
        if row.error and not keep_bad:
            raise ValueError(row.error)
        yield row


def read_text(path: str) -> str:
    """Returns the text of a file, or of standard input for "-", with Unix line ends.

    The encoding is UTF-8, unless a byte order mark says otherwise.
    """
    data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b")):
        raise ValueError(f"{path} is a workbook or another binary file; save it as CSV (UTF-8)")
    encoding = next(
        (name for marks, name in _BYTE_ORDER_MARKS if data.startswith(marks)), "utf-8-sig"
    )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(f"{path} is not UTF-8 text (line {line}); save it as UTF-8") from None
    if text[:4096].count("\0") > len(text[:4096]) // 4:
        raise ValueError(f"{path} looks like UTF-16 with no byte order mark; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _lines(text: str) -> Iterator[Row]:
    return (Row(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _choose_column(names: list[str], choice: ColumnChoice) -> str:
    """Returns the one of `names` to read. An exact match wins over one in another case."""
    if choice.column is None and len(names) == 1:
        return names[0]
    for each in choice.names:
        exact = [name for name in names if name == each]
        found = exact or [name for name in names if name.strip().lower() == each.strip().lower()]
        if len(found) > 1:
            raise ValueError(f"more than one column is named {each!r}")
        if found:
            return found[0]
    problem = "choose one with --column" if choice.column is None else f"none is {choice.column!r}"
    raise ValueError(f"the columns are {', '.join(map(repr, names)):.400}; {problem}")


def _json_lines(text: str) -> Iterator[Row]:
    for number, line, _ in _lines(text):
        try:
            yield Row(number, json.loads(line))
        except json.JSONDecodeError as error:
            message = (
                f"line {number} is not one whole JSON value ({error.msg}); "
                "JSONL has one on each line, with no array around them"
            )
            yield Row(number, None, message)
        except (ValueError, RecursionError) as error:
            yield Row(number, None, f"line {number}: {error}")


def _json_input(record: Any, choice: ColumnChoice) -> Any:
    if isinstance(record, dict):
        record = record[_choose_column(list(record), choice)]
    is_chat = isinstance(record, list) and record and all(type(each) is dict for each in record)
    if not isinstance(record, str) and not is_chat:
        raise ValueError(f"expected text or a list of messages, not {json.dumps(record):.40}")
    return record


def _jsonl_rows(text: str, choice: ColumnChoice, keep_bad: bool) -> Iterator[Row]:
    if choice.column is None:
        # The keys come from every line, since the first line may lack the one to read.
        records = (row.value for row in _checked(_json_lines(text), keep_bad))
        keys = list({key: None for each in records if isinstance(each, dict) for key in each})
        choice = ColumnChoice(_choose_column(keys, choice)) if keys else choice
    for row in _json_lines(text):
        try:
            yield row if row.error else Row(row.number, _json_input(row.value, choice))
        except ValueError as error:
            yield Row(row.number, None, f"line {row.number}: {error}")


def _header_by_name(text: str, separators: str, choice: ColumnChoice) -> tuple[str, int] | None:
    """Finds a row of several cells that names the column, and returns its separator and index."""
    names = {name.strip().lower() for name in choice.names}
    readers = [
        csv.reader(io.StringIO(text[:_SAMPLE_CHARACTERS]), delimiter=each) for each in separators
    ]
    for index, readings in zip(range(MAX_TITLE_ROWS), zip(*readers, strict=False), strict=False):
        for separator, cells in zip(separators, readings, strict=True):
            if len(cells) > 1 and names & {cell.strip().lower() for cell in cells}:
                return separator, index
    return None


def _detect_layout(text: str, choice: ColumnChoice) -> tuple[str, str | None, int]:
    """Returns a CSV file's text, its separator, and the number of rows above its header.

    The text loses any "sep=" line. The separator is None if there is only one column.
    """
    first, _, rest = text.partition("\n")
    # Excel lets a first line such as "sep=;" declare the separator.
    declared = first.lower().startswith("sep=") and len(first) == 5
    text, separators = (rest, first[4]) if declared else (text, _SEPARATORS)
    if found := _header_by_name(text, separators, choice):
        return text, *found
    # Otherwise the separator is the commonest candidate in the first row, outside quotes.
    outside_quotes = text.lstrip("\n")[:_SAMPLE_CHARACTERS].split('"')[::2]
    header = "".join(outside_quotes).partition("\n")[0]
    separator = max(separators, key=header.count)
    return text, separator if declared or separator in header else None, 0


def _is_spaced(text: str, separator: str | None, n_title_rows: int) -> bool:
    """Returns whether the header has a space after each separator, as a hand-typed table does."""
    rows = islice(
        csv.reader(io.StringIO(text), delimiter=separator or _NO_SEPARATOR), n_title_rows, None
    )
    header = next((cells for cells in rows if "".join(cells).strip()), [])
    return len(header) > 1 and all(name.startswith(" ") for name in header[1:])


def _csv_row(
    number: int, cells: list[str], header: list[str], column_index: int, separator: str | None
) -> Row:
    width = max(index for index, name in enumerate(header, 1) if name.strip())
    if "".join(cells[width:]).strip():
        message = (
            f"row {number} has {len(cells)} cells, and the header {width}; a text with "
            f"{separator!r} in it needs quotes, and a header under a title needs --column"
        )
        return Row(number, None, message)
    if column_index >= len(cells) or not cells[column_index].strip():
        return Row(number, None, f"row {number} has nothing in the column {header[column_index]!r}")
    if separator == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
        raise ValueError(f"row {number} has a quote that takes in other rows; {_UNQUOTED_HINT}")
    return Row(number, cells[column_index])


def _csv_rows(text: str, choice: ColumnChoice, quoted: bool) -> Iterator[Row]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    text, separator, n_title_rows = _detect_layout(text, choice)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator or _NO_SEPARATOR,
        quoting=quoting,
        skipinitialspace=_is_spaced(text[:_SAMPLE_CHARACTERS], separator, n_title_rows),
        strict=True,
    )
    header: list[str] = []
    number = column_index = 0
    try:
        for number, cells in enumerate(reader, 1):
            if number <= n_title_rows or not "".join(cells).strip():
                continue
            if header:
                yield _csv_row(number, cells, header, column_index, separator)
            else:
                header = cells
                column_index = header.index(
                    _choose_column([name for name in cells if name.strip()], choice)
                )
    except csv.Error as error:
        raise ValueError(f"row {number + 1} is malformed ({error}); {_UNQUOTED_HINT}") from None


def format_of(path: str, given: str | None) -> str:
    """Returns the format that was given, or else the one that the file's suffix implies."""
    return given or _BY_SUFFIX.get(Path(path).suffix.lower(), "text")


def read_rows(
    path: str, kind: str | None, choice: ColumnChoice, *, keep_bad: bool = False
) -> tuple[list[Row], str]:
    """Returns the rows of a file that are not blank, and their name in errors: "row" or "line".

    A bad row raises, unless `keep_bad` is set. A file with nothing but bad rows always does.
    """
    kind = format_of(path, kind)
    if kind == "text" and choice.column is not None:
        raise ValueError(f"--column is for CSV and JSONL; if {path} is one of those, give --format")
    text = read_text(path)
    try:
        if kind in ("csv", "unquoted"):
            found, unit = _csv_rows(text, choice, kind == "csv"), "row"
        else:
            found = _lines(text) if kind == "text" else _jsonl_rows(text, choice, keep_bad)
            unit = "line"
        rows = list(_checked(found, keep_bad))
        if rows and all(row.error for row in rows):
            raise ValueError(rows[0].error)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if not rows:
        raise ValueError(f"{path} has no inputs")
    return rows, unit


@contextmanager
def errors_by_row(prefix: str, rows: Sequence[Row]) -> Iterator[None]:
    """Rewrites an error of `prepare_all` to name `prefix` and a row's number, not an index."""
    try:
        yield
    except Exception as error:
        if (index := vars(error).get("index")) is None:
            raise
        raise ValueError(f"{prefix} {rows[index].number}: {vars(error)['reason']}") from None
