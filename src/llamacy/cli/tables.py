"""Reading a file of inputs: lines of text, JSON, CSV, Parquet or a workbook."""

import argparse
import io
import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from llamacy._support.extras import optional_module
from llamacy._support.warn import listing, warn
from llamacy.cli.grids import csv_grid, table_of, worksheet_grid
from llamacy.cli.records import Cells, Row, Table, names_one_of
from llamacy.cli.text_files import read_bytes, read_text

FORMATS = ("text", "jsonl", "json", "csv", "unquoted", "parquet", "excel")

_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "excel"),
}
# The formats that each option is for.
_APPLIES = {
    "column": FORMATS[1:],
    "delimiter": ("csv", "unquoted"),
    "no_header": ("csv", "unquoted", "excel"),
    "sheet": ("excel",),
}
FORMAT_OPTIONS = ("format", *_APPLIES)


def _delimiter(text: str) -> str:
    text = "\t" if text in ("tab", r"\t") else text
    if len(text) != 1 or text in '"\r\n':
        raise argparse.ArgumentTypeError("give one character, or tab")
    return text


def add_format_options(parser: argparse.ArgumentParser, column_help: str) -> None:
    add = parser.add_argument
    add("--format", choices=FORMATS, help="the input's format (default: by its suffix)")
    add("--column", help=column_help)
    add("--delimiter", type=_delimiter, help="a CSV file's separator (default: detected)")
    add("--no-header", action="store_true", help="every row is an input; columns are 1, 2, ...")
    add("--sheet", help="a workbook's sheet (default: the first)")


class ColumnChoice(NamedTuple):
    """The name given with `--column`, or None; and the names to try in order without one."""

    column: str | None
    defaults: tuple[str, ...] = ("text", "prompt", "messages")

    @property
    def names(self) -> tuple[str, ...]:
        return self.defaults if self.column is None else (self.column,)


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


def _lines(text: str) -> Table:
    lines = list(enumerate(text.removesuffix("\n").split("\n"), 1))
    blank = [number for number, line in lines if not line.strip()]
    return Table("line", [Row(number, line) for number, line in lines if line.strip()], [], blank)


def _json_line(row: Row) -> Row:
    try:
        return Row(row.number, json.loads(row.value))
    except json.JSONDecodeError as error:
        message = (
            f"line {row.number} is not one whole JSON value ({error.msg}); "
            "the file must be one array, or have a value on each line"
        )
        return Row(row.number, None, message)
    except (ValueError, RecursionError) as error:
        return Row(row.number, None, f"line {row.number}: {error}")


def _items(unit: str, values: list[Any]) -> Table:
    return Table(unit, [Row(*each) for each in enumerate(values, 1)]).with_keys_as_columns()


def _is_turn(value: Any) -> bool:
    return (
        isinstance(value, dict) and "role" in value and bool({"content", "tool_calls"} & {*value})
    )


def _json(text: str, column: str | None) -> Table:
    if text.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            values = json.loads(text)
            # One list of messages is one input.
            is_chat = values and all(map(_is_turn, values)) and column not in values[0]
            if not is_chat or "\n" in text.strip():
                return _items("item", [values] if is_chat else values)
    table = _lines(text)
    table.rows = list(map(_json_line, table.rows))
    return table.with_keys_as_columns()


def _parquet(data: bytes, names: Collection[str]) -> Table:
    arrow, parquet = (optional_module(name, "tables") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        file = parquet.ParquetFile(io.BytesIO(data))
        # pandas keeps a table's index in a column of its own.
        columns = [name for name in file.schema_arrow.names if not name.startswith("__index_level")]
        wanted = [name for name in columns if len(columns) == 1 or names_one_of([name], names)]
        table = _items("row", file.read(wanted).to_pylist())
    except (arrow.ArrowException, OSError) as error:
        raise ValueError(f"this is not a Parquet file that can be read: {error}") from None
    table.columns = columns
    return table


def format_of(path: str, given: str | None) -> str:
    """Returns the format that was given, or else the one that the file's suffix implies."""
    return given or _BY_SUFFIX.get(Path(path).suffix.lower(), "text")


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_table(path: str, arguments: argparse.Namespace, names: Collection[str]) -> Table:
    """Reads a file by the flags of `add_format_options`. `names` are the columns of interest."""
    kind = format_of(path, arguments.format)
    for option, kinds in _APPLIES.items():
        if getattr(arguments, option) and kind not in kinds:
            raise ValueError(
                f"--{option.replace('_', '-')} is for {', '.join(kinds)}; "
                f"if {path} is one of those, give --format"
            )
    content: Any = read_bytes(path) if kind in ("parquet", "excel") else read_text(path)
    with _naming(path):
        if kind == "parquet":
            return _parquet(content, names)
        if kind in ("text", "jsonl", "json"):
            return _lines(content) if kind == "text" else _json(content, arguments.column)
        if kind == "excel":
            grid = worksheet_grid(content, arguments.sheet)
        else:
            usual = "\t" if Path(path).suffix.lower() == ".tsv" else None
            grid = csv_grid(content, arguments.delimiter, names, quoted=kind == "csv", usual=usual)
        table = table_of(grid, names, has_header=not arguments.no_header)
    if kind == "excel" and table.blank:
        # The reader gives the same for all three.
        warn(
            f"rows {listing(list(map(str, table.blank)))} are skipped: they are blank, or have "
            "only errors, or formulas whose values were not saved"
        )
    return table


def _input(record: Any, column: str | None) -> Any:
    if isinstance(record, dict):
        record = record[_choose_column(list(record), ColumnChoice(column))]
    is_chat = isinstance(record, list) and record and all(type(each) is dict for each in record)
    if not isinstance(record, str) and not is_chat:
        shown = json.dumps(record, default=repr)
        hint = '; in pandas, write it with orient="records"' if shown.startswith('{"0":') else ""
        raise ValueError(f"expected text or a list of messages, not {shown:.40}{hint}")
    return record


def checked_rows(path: str, rows: list[Row], keep_bad: bool = False) -> list[Row]:
    """A bad row raises, unless `keep_bad` is set. A file with nothing but bad rows always does."""
    if not rows:
        raise ValueError(f"{path} has no inputs")
    bad = [row.error for row in rows if row.error]
    if bad and (not keep_bad or len(bad) == len(rows)):
        raise ValueError(f"{path}: {bad[0]}")
    return rows


def column_of(path: str, table: Table, choice: ColumnChoice, keep_bad: bool = False) -> list[Row]:
    """Returns each row's text or list of messages, from the chosen column if there are columns."""
    with _naming(path):
        column = _choose_column(table.columns, choice) if table.columns else None

    def select(row: Row) -> Row:
        name = f"{table.unit} {row.number}"
        if isinstance(row.value, Cells) and column not in row.value:
            return Row(row.number, None, f"{name} has nothing in the column {column!r}")
        try:
            return row if row.error else Row(row.number, _input(row.value, column))
        except ValueError as error:
            return Row(row.number, None, f"{name}: {error}")

    return checked_rows(path, list(map(select, table.rows)), keep_bad)


@contextmanager
def errors_by_row(prefix: str, rows: Sequence[Row]) -> Iterator[None]:
    """Rewrites an error of `prepare_all` to name `prefix` and a row's number, not an index."""
    try:
        yield
    except Exception as error:
        if (index := vars(error).get("index")) is None:
            raise
        raise ValueError(f"{prefix} {rows[index].number}: {vars(error)['reason']}") from None
