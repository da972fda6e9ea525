"""A table's rows as requests under a task that is already known."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from triptych.errors import UserError
from triptych.files.cells import cell_value
from triptych.files.column_values import column_kind, read_column
from triptych.files.dates import DateRules
from triptych.files.tables import Table, column_key
from triptych.files.text import place
from triptych.mimir.resolving import Request, row_request
from triptych.mimir.tasks import TableLayout, Task, needed_columns
from triptych.options import FileOptions

YES_NO = {"true": True, "yes": True, "y": True, "1": True, "false": False, "no": False, "n": False, "0": False}
TOTALS = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
NO_LABEL = object()  # None is a label too: it means "none applies"

logger = logging.getLogger(__name__)

CellValue = str | float | datetime | None


class Row(NamedTuple):
    """One row of a table, or one line of another file."""

    line: int
    request: Request | ValueError  # or what is wrong with the row
    given: Mapping[str, object]  # its cells or keys, as the file has them
    label: object = NO_LABEL


class Columns:
    """A whole table in memory, since only a whole column can say how its numbers and dates are spelled."""

    def __init__(self, table: Table, files: FileOptions) -> None:
        self.table, self.files = table, files
        self.rows = list(table.try_rows())

    def where(self, line: int, name: str) -> str:
        return f"{place(self.table.path, line)}, column {name!r}"

    def cells(self, name: str) -> list[str]:
        return ["" if isinstance(row, ValueError) else row[column_key(name)] for _, row in self.rows]

    def kind(self, name: str) -> str:
        return column_kind(self.cells(name), self.files)

    def values(self, name: str, kind: str, dates: DateRules) -> Sequence[CellValue | ValueError]:
        where = f"{self.table.path}, column {name!r}"
        return read_column(self.cells(name), kind, where, self.table.delimiter, self.files, dates)

    def checked_values(self, name: str, kind: str, dates: DateRules, remedy: str = "") -> list[CellValue]:
        """As `values`, but raises at the first row or cell that is wrong."""
        checked = []
        for (line, row), value in zip(self.rows, self.values(name, kind, dates)):
            if isinstance(row, ValueError):
                raise row
            if isinstance(value, ValueError):
                raise UserError(f"{self.where(line, name)}: {value}; correct it{remedy}")
            checked.append(value)
        return checked

    def refuse_totals(self) -> None:
        """A spreadsheet's row of totals would stretch an estimate's range, and skew every figure."""
        line, last = self.rows[-1] if self.rows else (0, None)
        for name, cell in last.items() if isinstance(last, dict) else ():
            if TOTALS.fullmatch(cell) and self.cells(name).count(cell) == 1:
                raise UserError(
                    f"{place(self.table.path, line)}: {cell!r} in the last row suggests a spreadsheet's totals; "
                    "delete the row, or move it up if it is an example"
                )


def split_labels(cell: str, separators: str) -> list[str]:
    """The labels in a cell that may hold several: a Parquet list, or a text with separators."""
    if isinstance(listed := cell_value(cell), list):
        return [str(item) for item in listed if item is not None]
    parts = re.split(f"[{re.escape(separators)}]", cell) if separators else [cell]
    return [part.strip() for part in parts if part.strip()]


def _labels(columns: Columns, name: str, task: Task, dates: DateRules) -> Sequence[object]:
    kind = task["decision"]["type"]
    if kind == "estimate":
        return columns.values(name, "number", dates)
    if kind in ("multi_choice", "rank"):
        return [split_labels(cell, task["columns"]["label_separators"]) for cell in columns.cells(name)]
    spellings = YES_NO if kind == "yes_no" else {}
    return [spellings.get(cell.casefold(), str(cell) or None) for cell in columns.cells(name)]


def table_rows(columns: Columns, name: str, task: Task, label: str | None) -> Iterator[Row]:
    """The rows under the task `name`, with their labels if a `label` column is named."""
    layout = task["columns"]
    dates = DateRules.from_stored(layout.get("dates"))  # a model reads dates as it was trained to
    kinds = dict.fromkeys(needed_columns(layout), "text") | layout["fields"]
    values = {column: columns.values(column, kind, dates) for column, kind in kinds.items()}
    if label:
        columns.refuse_totals()
    labels = _labels(columns, label, task, dates) if label else [NO_LABEL] * len(columns.rows)
    for index, (line, cells) in enumerate(columns.rows):
        if isinstance(cells, ValueError):
            yield Row(line, cells, {})
            continue
        row = {column: by_row[index] for column, by_row in values.items()}
        read = [*row.items(), (str(label), labels[index])]
        faults = [f"{columns.where(line, column)}: {value}" for column, value in read if isinstance(value, ValueError)]
        yield Row(line, UserError(faults[0]) if faults else row_request(row, name, task), cells, labels[index])


def report_columns(table: Table, layout: TableLayout, other_roles: Mapping[str, str | None]) -> None:
    """Says what each column is used for, and which are not used. `other_roles` maps a role to its column, if any."""
    roles = [(name, "passage") for name in layout["text"]]
    roles += [(name, f"{kind} field") for name, kind in layout["fields"].items()]
    others = {"wording": layout.get("wording"), **other_roles, "id": "id"}
    roles += [(column_key(name), role) for role, name in others.items() if name and column_key(name) in table.columns]
    unused = [name for name in table.columns if name not in dict(roles)]
    used = ", ".join(f"{name} ({role})" for name, role in roles)
    logger.info("Columns of %s: %s.%s", table.path, used, f" Not used: {', '.join(unused)}." if unused else "")
