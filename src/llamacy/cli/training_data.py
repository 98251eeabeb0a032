"""Reading the data of `llamacy finetune`."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from llamacy.cli.records import Cells, Row
from llamacy.cli.tables import (
    ColumnChoice,
    checked_rows,
    column_of,
    errors_by_row,
    format_of,
    read_table,
)
from llamacy.cli.text_files import read_text
from llamacy.model import Model
from llamacy.tasks.inputs import text_ids
from llamacy.tokenizer import vocabulary_of

if TYPE_CHECKING:
    from llamacy.training.examples import ItemReader

# "prompt" is not one of these, since a prompt lacks the reply that is to be learnt.
_SINGLE_COLUMNS = ("messages", "text")


class TrainingData(NamedTuple):
    """A file's items.

    `readings` has them by today's rules, and then by those of the first release, whose checkpoints
    go on as they began: it took one column as it was, with no end token and no tools.
    """

    reader: "ItemReader"
    readings: list[list[Any]]
    error_prefix: str = ""
    rows: Sequence[Row] = ()

    def checked(self, reading: int) -> list[Any]:
        """Returns one reading, after checking its rows here so that an error can name the line."""
        from llamacy.training.examples import dataset_examples

        items = self.readings[min(reading, len(self.readings) - 1)]
        if self.rows:
            with errors_by_row(self.error_prefix, self.rows):
                dataset_examples(self.reader, items)
        return items


def _windows(reader: "ItemReader", path: str) -> list[list[int]]:
    tokenizer = reader.model.tokenizer
    ids = text_ids(reader.model, read_text(path), reader.parse_special).tolist()
    bos = [tokenizer.bos_id] if vocabulary_of(tokenizer).add_bos else []
    step = reader.n_ctx - len(bos)
    # A window of one token has no label.
    windows = [bos + ids[at : at + step] for at in range(0, len(ids), step)]
    if not (windows := [window for window in windows if len(window) > 1]):
        raise ValueError(f"{path} has no text to learn")
    return windows


def _as_row(value: Any) -> Any:
    from llamacy.training.rows import is_chat, parsed_cell

    return {"messages": chat} if is_chat(chat := parsed_cell(value)) else {"text": value}


def read_items(model: Model, path: str, arguments: argparse.Namespace) -> TrainingData:
    from llamacy.training.examples import ItemReader
    from llamacy.training.rows import FIELDS, fields_to_use, warn_of_unused

    reader = ItemReader(model, arguments.n_ctx, arguments.parse_special)
    column_applies = arguments.column is not None and path == arguments.data
    if format_of(path, arguments.format) == "text" and not column_applies:
        return TrainingData(reader, [_windows(reader, path)])
    choice = ColumnChoice(arguments.column, _SINGLE_COLUMNS)
    table = read_table(path, arguments, FIELDS if choice.column is None else choice.names)
    used = () if choice.column else fields_to_use(table.columns)
    prefix = f"{path}: {table.unit}"
    if used and format_of(path, arguments.format) == "parquet":
        # Only the columns that we know were read, so the rows cannot name the others.
        warn_of_unused([name for name in table.columns if name not in FIELDS])
    if used and used[0] not in _SINGLE_COLUMNS:
        rows = checked_rows(path, table.rows)
        # An empty cell is an empty text.
        empty = dict.fromkeys(used, "")
        items = [empty | row.value if isinstance(row.value, Cells) else row.value for row in rows]
        return TrainingData(reader, [items], prefix, rows)
    rows = column_of(path, table, choice)
    items = [_as_row(row.value) for row in rows]
    if used:
        records = [row.value if isinstance(row.value, dict) else {} for row in table.rows]
        items = [
            {key: value for key, value in record.items() if key != used[0]} | item
            for record, item in zip(records, items, strict=True)
        ]
    return TrainingData(reader, [items, [row.value for row in rows]], prefix, rows)
