"""Tables of cells under a header: CSV files and worksheets."""

import csv
import io
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Any

from llamacy._support.extras import optional_module
from llamacy._support.warn import listing, warn
from llamacy.cli.records import Cells, Row, Table, names_one_of

MAX_CELL_CHARACTERS = 1 << 26
MAX_TITLE_ROWS = 20

_UNQUOTED_HINT = "if quotes in this file are only text, give --format unquoted"
_SEPARATORS = ",;\t|"
# The csv module needs a separator even for one column, so it gets one that text does not contain.
_NO_SEPARATOR = "\x1f"
# The layout of a CSV file is detected from this much of its start.
_SAMPLE_CHARACTERS = 1 << 20


def _n_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_title(cells: list[str], header: list[str]) -> bool:
    """A title is narrower than the header. A comma with a space after it is part of its text."""
    if not header[-1].startswith(" "):
        cells = cells[:1] + [cell for cell in cells[1:] if not cell.startswith(" ")]
    return _n_filled(cells) < max(_n_filled(header), 2)


def _named_header(grid: Iterable[list[str]], names: Collection[str]) -> int | None:
    """Finds a row of several cells that names a column, and has only titles above it.

    Rows before a blank one are titles, however wide.
    """
    above: list[list[str]] = []
    for index, cells in enumerate(islice(grid, MAX_TITLE_ROWS)):
        if len(cells) > 1 and names_one_of(cells, names):
            return index if all(_is_title(each, cells) for each in above) else None
        above = [*above, cells] if _n_filled(cells) else []
    return None


def _sample(text: str, separator: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text[:_SAMPLE_CHARACTERS]), delimiter=separator)


def _detect_separator(text: str, names: Collection[str], usual: str | None) -> str:
    found = {each: _named_header(_sample(text, each), names) for each in _SEPARATORS}
    if headers := {each: index for each, index in found.items() if index is not None}:
        return min(headers, key=headers.__getitem__)
    if usual:
        return usual
    # Otherwise the separator is the commonest candidate in the first row, outside quotes. One with
    # a space after it is more likely text.
    outside_quotes = text.lstrip("\n")[:_SAMPLE_CHARACTERS].split('"')[::2]
    header = "".join(outside_quotes).partition("\n")[0]
    separator = max(
        _SEPARATORS, key=lambda s: (header.count(s) - header.count(f"{s} "), s in header)
    )
    return separator if separator in header else _NO_SEPARATOR


def csv_grid(
    text: str,
    separator: str | None,
    names: Collection[str],
    *,
    quoted: bool,
    usual: str | None = None,
) -> list[list[str]]:
    """Returns the cells of a CSV file. `names` are those that its header may have.

    `usual` is the separator that the file's suffix implies, which a header may overrule.
    """
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    first, _, rest = text.partition("\n")
    # Excel lets a first line such as "sep=;" declare the separator.
    if first.lower().startswith("sep=") and len(first) == 5:
        text, separator = rest, separator or first[4]
    separator = separator or _detect_separator(text, names, usual)
    rows = islice(_sample(text, separator), _named_header(_sample(text, separator), names), None)
    header = next(filter(_n_filled, rows), [])
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        # A table that was typed has a space after each separator.
        skipinitialspace=len(header) > 1 and all(name.startswith(" ") for name in header[1:]),
        strict=True,
    )
    grid: list[list[str]] = []
    try:
        for cells in reader:
            if separator == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
                raise csv.Error("it has a quote that takes in other rows")
            grid.append(cells)
    except csv.Error as error:
        raise ValueError(f"row {len(grid) + 1} is malformed ({error}); {_UNQUOTED_HINT}") from None
    return grid


def _cell_text(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def worksheet_grid(data: bytes, sheet: str | None) -> list[list[str]]:
    """Returns the cells of a workbook's sheet, by default the first."""
    calamine = optional_module("python_calamine", "tables")
    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        names = book.sheet_names
        if not names or (sheet is not None and sheet not in names):
            raise ValueError(f"the sheets are {listing(names)}; none is {sheet!r}")
        if sheet is None and names[1:]:
            warn(f"only the first sheet is read, not {listing(names[1:])}; --sheet picks another")
        cells = book.get_sheet_by_name(sheet or names[0], load_merged_cells=False)
        values = cells.to_python(skip_empty_area=False)
    except calamine.CalamineError as error:
        raise ValueError(f"this is not a workbook that can be read: {error}") from None
    return [list(map(_cell_text, row)) for row in values]


def _row(number: int, cells: list[str], header: list[str]) -> Row:
    width = max(index for index, name in enumerate(header, 1) if name.strip())
    if _n_filled(cells[width:]):
        message = (
            f"row {number} has {len(cells)} cells, and the header {width}; a text with the "
            "separator in it needs quotes, and a header under a title needs --column"
        )
        return Row(number, None, message)
    return Row(number, Cells(pair for pair in zip(header, cells, strict=False) if pair[1].strip()))


def table_of(grid: list[list[str]], names: Collection[str], *, has_header: bool) -> Table:
    """Makes a table of cells, whose header may have one of `names`."""
    numbers = [number for number, cells in enumerate(grid, 1) if _n_filled(cells)]
    if not numbers:
        return Table("row")
    n_above, header = 0, [str(index + 1) for index in range(len(grid[numbers[0] - 1]))]
    if has_header:
        named = _named_header(grid, names)
        n_above = numbers[0] if named is None else named + 1
        header = grid[n_above - 1]
        if n_above > numbers[0]:
            warn(f"the header is row {n_above}, so the title above it is skipped")
        if _n_filled(header) == 1 and not names_one_of(header, names):
            warn(
                f"row {n_above}, {''.join(header)!r:.60}, is taken as the header; "
                "give --no-header if it is an input"
            )
    return Table(
        "row",
        [_row(number, grid[number - 1], header) for number in numbers if number > n_above],
        [name for name in header if name.strip()],
        sorted(set(range(n_above + 1, len(grid) + 1)).difference(numbers)),
    )
