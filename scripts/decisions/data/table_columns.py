"""A table in memory, by column. Only a whole column can say how its numbers and dates are spelled."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress
from statistics import fmean

import numpy as np

from triptych.decisions.data.answer_columns import ANSWER, written_columns
from triptych.decisions.data.labels import split_labels, without_missing
from triptych.decisions.data.rows import NO_LABEL
from triptych.errors import UserError
from triptych.files.column_values import NEW_COLUMN, Column, ColumnRules, column_kind, is_missing, read_column
from triptych.files.dates import DATE_RULES_VERSION, DateRules
from triptych.files.tables import Table, column_key
from triptych.files.text import HeldFile, place
from triptych.mimir.extra_match import FEWEST_VALUES
from triptych.mimir.pipeline_tasks import Spelling, Task, fixed_options
from triptych.options import FileOptions

TOTALS = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
WORDS_OF_A_SENTENCE = 6
UNSPACED_SCRIPTS = "\u0e00"  # from Thai on, a script may have no spaces between its words
DISTINCT_SHARE = 0.9  # less than all, since some rows may be there twice
FEWEST_ROWS = 10  # to judge by the cells alone
TELLING_REPEATS = 5
_NAME = re.compile(r"(^|[\W_])(id|uuid|guid|key|index|idx|no|nr|number|ref|reference|row)\.?$|^id[\W_]|^unnamed|#$")
_CODE = re.compile(r"\S*[0-9]\S*")  # such as T-1042, 00731 or a UUID
_WHOLE = re.compile(r"#?([0-9]{1,15})(\.0)?")

logger = logging.getLogger(__name__)


def new_spelling(files: FileOptions) -> Spelling:
    return Spelling(date_rules=DATE_RULES_VERSION, first_year=files.first_year, scales_percent=True, columns={})


def _rules(spelling: Spelling, column: str) -> ColumnRules:
    if spelling["date_rules"] > DATE_RULES_VERSION:
        raise UserError("the task's rules for dates are of a newer version than this code reads; upgrade it")
    dates = DateRules(spelling["date_rules"], spelling["first_year"])
    return ColumnRules(dates, spelling["scales_percent"], spelling["columns"].get(column))


def _are_too_distinct(numbers: np.ndarray) -> bool:
    """Whole numbers that were measured repeat now and then. Those that were handed out never do, however close."""
    lower, upper = np.quantile(numbers, [0.25, 0.75])
    expected = len(numbers) ** 2 / (4 * max(1, upper - lower))  # pairs of equal numbers, if they were drawn evenly
    return bool(expected >= TELLING_REPEATS and len(numbers) - len(set(numbers)) <= expected / 10)


def identifies_rows(name: str, kind: str, cells: Sequence[str]) -> bool:
    """In a file that is sorted by label, such a column gives the label away, and a model would know nothing."""
    present = [cell for cell in cells if not is_missing(cell)]
    if kind == "datetime" or len(set(present)) < max(2, DISTINCT_SHARE * len(present)):
        return False
    whole = [int(match[1]) for cell in present if (match := _WHOLE.fullmatch(cell))]
    if kind == "number" and len(whole) < len(present):
        return False
    if _NAME.search(name):
        return all(len(cell.split()) <= 2 for cell in present)  # a `reference` may also be a text
    if kind == "number":
        return len(present) >= FEWEST_ROWS and _are_too_distinct(np.array(whole))
    codes = sum(bool(_CODE.fullmatch(cell)) for cell in present)
    return len(present) >= FEWEST_ROWS and codes >= DISTINCT_SHARE * len(present)


class TableColumns:
    def __init__(self, table: Table, files: FileOptions) -> None:
        self.table, self.path, self.delimiter, self.files = table, table.path, table.delimiter, files
        # What `--out` wrote beside an answer would give that answer away.
        written = (written_columns(table.columns, name) for name in table.columns)
        remarks = {column for by_role in written for role, column in by_role.items() if role != ANSWER}
        self.names = [name for name in table.columns if name not in remarks]
        self.rows = list(table.try_rows())
        if isinstance(self.path, HeldFile) and self.path.length:  # its caller counts on a result even for an empty row
            filled, empty = dict(self.rows), dict.fromkeys(table.columns, "")
            self.rows = [(line, filled.get(line, empty)) for line in range(1, self.path.length + 1)]

    def where(self, line: int, name: str) -> str:
        return f"{place(self.path, line)}, column {name!r}"

    def cells(self, name: str) -> list[str]:
        return ["" if isinstance(row, ValueError) else row[column_key(name)] for _, row in self.rows]

    def kind(self, name: str) -> str:
        return column_kind(self.cells(name))

    def identifies_rows(self, name: str) -> bool:
        return name == "id" or identifies_rows(name, self.kind(name), self.cells(name))

    def _role(self, name: str) -> str:
        cells = [cell for cell in self.cells(name) if cell and not is_missing(cell)]
        if len(cells) < FEWEST_VALUES or self.identifies_rows(name):
            return "unread"
        words = fmean(len(cell) / 2 if max(cell) >= UNSPACED_SCRIPTS else len(cell.split()) for cell in cells)
        repeated = sum(count for count in Counter(cells).values() if count >= FEWEST_VALUES)
        if self.kind(name) != "text" or (repeated >= len(cells) / 2 and words < WORDS_OF_A_SENTENCE):
            return "value"
        return "text" if words >= 1.5 else "unread"

    def is_known_beforehand(self, name: str, label: str) -> bool:
        """Whether any row that awaits its `label` has this column. An earlier column of labels would give it away."""
        by = written_columns(self.table.columns, label).get("answered_by")
        awaits = [cell.startswith("model") if by else not cell for cell in self.cells(by or label)]
        return not any(awaits) or any(compress(self.cells(name), awaits))

    def needs_no_encoder(self, apart_from: Iterable[str | None]) -> bool:
        """Whether the other columns have numbers, dates or categories, and no running text."""
        taken = {column_key(name or "") for name in apart_from}
        roles = {self._role(name): name for name in self.names if name not in taken}
        if "text" in roles and "value" in roles:
            logger.info("The column %r is running text, so the model needs its encoder, which is slow.", roles["text"])
        return "value" in roles and "text" not in roles

    def read(self, name: str, kind: str, spelling: Spelling | None = None) -> Column:
        """As a model with this `spelling` reads the column. A bad cell gives its error in place of its value."""
        where, rules = f"{self.path}, column {name!r}", _rules(spelling, name) if spelling else NEW_COLUMN
        return read_column(self.cells(name), kind, where, self.delimiter, self.files, rules)

    def read_strictly(self, name: str, kind: str, remedy: str = "") -> Column:
        """Raises at the first row or cell that is wrong."""
        column = self.read(name, kind)
        for (line, row), value in zip(self.rows, column.values):
            if isinstance(row, ValueError):
                raise row
            if isinstance(value, ValueError):
                raise UserError(f"{self.where(line, name)}: {value}; correct it{remedy}")
        return column

    def labels(self, task: Task) -> Sequence[object]:
        """Each row's label as it is written, for `labels.read_label`."""
        layout, kind = task["columns"], task["decision"]["type"]
        self.refuse_totals()
        if kind == "estimate":
            return self.read(layout["label"], "number", layout["spelling"]).values
        cells, options = self.cells(layout["label"]), fixed_options(task)
        if kind in ("multi_choice", "rank"):
            return [split_labels(cell, layout["label_separators"]) if cell else NO_LABEL for cell in cells]
        return [cell if cell in options else kept for cell, kept in zip(cells, without_missing(cells))]

    def refuse_totals(self) -> None:
        """A spreadsheet's row of totals would stretch an estimate's range, and skew every figure."""
        line, last = self.rows[-1] if self.rows else (0, None)
        for name, cell in last.items() if isinstance(last, dict) else ():
            if TOTALS.fullmatch(cell) and self.cells(name).count(cell) == 1:
                raise UserError(
                    f"{place(self.path, line)}: {cell!r} in the last row suggests a spreadsheet's totals; "
                    "delete the row, or move it up if it is an example"
                )
