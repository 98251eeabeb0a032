"""Files of inputs: lines of text, JSONL, or a column of a CSV file."""

import codecs
import csv
import io
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

MAX_CELL_CHARACTERS = 1 << 26
MAX_TITLE_ROWS = 20
FORMATS = ("text", "jsonl", "csv", "unquoted")

_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_UNQUOTED = "if quotes in this file are only text, give --format unquoted"
_SEPARATORS = ",;\t|"
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


class Wanted(NamedTuple):
    """The column that was asked for; or else the names to look for, in order."""

    column: str | None
    usual: tuple[str, ...] = ("text", "prompt", "messages")

    @property
    def names(self) -> tuple[str, ...]:
        return self.usual if self.column is None else (self.column,)


class Row(NamedTuple):
    """`number` is the line, or the row as a spreadsheet shows it."""

    number: int
    value: Any


def read_text(path: str) -> str:
    """UTF-8, or whatever a byte order mark says, with Unix line ends. "-" is standard input."""
    data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b")):
        raise ValueError(f"{path} is a workbook or another binary file; save it as CSV (UTF-8)")
    encoding = next((name for marks, name in _MARKS if data.startswith(marks)), "utf-8-sig")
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


def _chosen(names: list[str], wanted: Wanted) -> str:
    if wanted.column is None and len(names) == 1:
        return names[0]
    for each in wanted.names:
        exact = [name for name in names if name == each]
        found = exact or [name for name in names if name.strip().lower() == each.strip().lower()]
        if len(found) > 1:
            raise ValueError(f"more than one column is named {each!r}")
        if found:
            return found[0]
    problem = "choose one with --column" if wanted.column is None else f"none is {wanted.column!r}"
    raise ValueError(f"the columns are {', '.join(map(repr, names)):.400}; {problem}")


def _json_lines(text: str) -> Iterator[Row]:
    for number, line in _lines(text):
        try:
            yield Row(number, json.loads(line))
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {number} is not one whole JSON value ({error.msg}); "
                "JSONL has one on each line, with no array around them"
            ) from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"line {number}: {error}") from None


def _records(text: str, wanted: Wanted) -> Iterator[Row]:
    if wanted.column is None:
        # From all the lines, for the first may lack the key that matters.
        records = (record for _, record in _json_lines(text) if isinstance(record, dict))
        keys = list({key: None for record in records for key in record})
        wanted = Wanted(_chosen(keys, wanted)) if keys else wanted
    for number, record in _json_lines(text):
        if isinstance(record, dict):
            try:
                record = record[_chosen(list(record), wanted)]
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None
        messages = (
            isinstance(record, list) and record and all(type(each) is dict for each in record)
        )
        if not isinstance(record, str) and not messages:
            raise ValueError(
                f"line {number}: expected text or a list of messages, not {json.dumps(record):.40}"
            )
        yield Row(number, record)


def _header_by_name(text: str, separators: str, wanted: Wanted) -> tuple[str, int] | None:
    """The separator and index of a row with several cells, of which one is the wanted name."""
    names = {name.strip().lower() for name in wanted.names}
    readers = [csv.reader(io.StringIO(text[: 1 << 20]), delimiter=each) for each in separators]
    for index, readings in zip(range(MAX_TITLE_ROWS), zip(*readers, strict=False), strict=False):
        for separator, cells in zip(separators, readings, strict=True):
            if len(cells) > 1 and names & {cell.strip().lower() for cell in cells}:
                return separator, index
    return None


def _layout(text: str, wanted: Wanted) -> tuple[str, str | None, int]:
    """The table, its separator (none, with one column), and the rows above its header."""
    first, _, rest = text.partition("\n")
    declared = first.lower().startswith("sep=") and len(first) == 5  # as Excel allows
    text, separators = (rest, first[4]) if declared else (text, _SEPARATORS)
    if found := _header_by_name(text, separators, wanted):
        return text, *found
    header = "".join(text.lstrip("\n")[: 1 << 20].split('"')[::2]).partition("\n")[0]
    separator = max(separators, key=header.count)
    return text, separator if declared or separator in header else None, 0


def _is_spaced(text: str, separator: str | None, n_above: int) -> bool:
    """Whether the header has a space after each separator, as a table typed by hand does."""
    rows = islice(csv.reader(io.StringIO(text), delimiter=separator or "\x1f"), n_above, None)
    header = next((cells for cells in rows if "".join(cells).strip()), [])
    return len(header) > 1 and all(name.startswith(" ") for name in header[1:])


def _check_row(
    number: int, cells: list[str], header: list[str], at: int, separator: str | None
) -> None:
    width = max(index for index, name in enumerate(header, 1) if name.strip())
    if "".join(cells[width:]).strip():
        raise ValueError(
            f"row {number} has {len(cells)} cells, and the header {width}; a text with "
            f"{separator!r} in it needs quotes, and a header under a title needs --column"
        )
    if at >= len(cells) or not cells[at].strip():
        raise ValueError(f"row {number} has nothing in the column {header[at]!r}")
    if separator == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
        raise ValueError(f"row {number} has a quote that takes in other rows; {_UNQUOTED}")


def _cells(text: str, wanted: Wanted, quoted: bool) -> Iterator[Row]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    text, separator, n_above = _layout(text, wanted)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator or "\x1f",
        quoting=quoting,
        skipinitialspace=_is_spaced(text[: 1 << 20], separator, n_above),
        strict=True,
    )
    header: list[str] = []
    number = at = 0
    try:
        for number, cells in enumerate(reader, 1):
            if number <= n_above or not "".join(cells).strip():
                continue
            if header:
                _check_row(number, cells, header, at, separator)
                yield Row(number, cells[at])
            else:
                header = cells
                at = header.index(_chosen([name for name in cells if name.strip()], wanted))
    except csv.Error as error:
        raise ValueError(f"row {number + 1} is malformed ({error}); {_UNQUOTED}") from None


def format_of(path: str, given: str | None) -> str:
    return given or _BY_SUFFIX.get(Path(path).suffix.lower(), "text")


def read_rows(path: str, kind: str | None, wanted: Wanted) -> tuple[list[Row], str]:
    """All but the blank ones, and what a row is called in this kind of file."""
    kind = format_of(path, kind)
    if kind == "text" and wanted.column is not None:
        raise ValueError(f"--column is for CSV and JSONL; if {path} is one of those, give --format")
    text = read_text(path)
    try:
        if kind in ("csv", "unquoted"):
            rows, unit = list(_cells(text, wanted, kind == "csv")), "row"
        else:
            rows, unit = list(_lines(text) if kind == "text" else _records(text, wanted)), "line"
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if not rows:
        raise ValueError(f"{path} has no inputs")
    return rows, unit


@contextmanager
def naming_rows(place: str, rows: Sequence[Row]) -> Iterator[None]:
    """An error about the input at an index comes to name that row, after `place`."""
    try:
        yield
    except Exception as error:
        if (index := vars(error).get("index")) is None:
            raise
        raise ValueError(f"{place} {rows[index].number}: {vars(error)['reason']}") from None
