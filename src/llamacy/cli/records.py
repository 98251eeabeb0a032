"""What every kind of table is read into."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Row(NamedTuple):
    """One input and its `number`: its line, or its row as a spreadsheet shows it, from 1.

    A row that could not be read has no value, and `error` says why.
    """

    number: int
    value: Any
    error: str | None = None


class Cells(dict[str, str]):
    """A row of a CSV file or a worksheet, by column. It has no entry for an empty cell."""


@dataclass
class Table:
    """A file's rows that are not blank. A row's value is a dict if the file has columns."""

    unit: str  # what an error calls a row: "row", "line" or "item"
    rows: list[Row] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    blank: list[int] = field(default_factory=list)  # the numbers of the other rows

    def with_keys_as_columns(self) -> "Table":
        # The keys come from every row, since the first may lack the one to read.
        records = (row.value for row in self.rows if isinstance(row.value, dict))
        self.columns = list({key: None for record in records for key in record})
        return self


def names_one_of(cells: list[str], names: Collection[str]) -> bool:
    return not {cell.strip().lower() for cell in cells}.isdisjoint(
        name.strip().lower() for name in names
    )
