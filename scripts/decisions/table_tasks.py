"""A table as decisions: works out its task from the labels, and turns its rows into requests under that task."""

import logging
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from triptych.decisions.settings import TableTask
from triptych.errors import UserError
from triptych.files.column_values import column_kind, read_column
from triptych.files.tables import Table, column_key
from triptych.files.text import PathLike, place
from triptych.mimir.decisions import FIELDS, parse_decision
from triptych.mimir.segments import write_datetime
from triptych.mimir.tasks import context_of_row
from triptych.options import FileOptions

YES_NO = {"true": True, "yes": True, "y": True, "1": True, "false": False, "no": False, "n": False, "0": False}
RANGE_MARGIN = 0.05
TOTALS = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)

logger = logging.getLogger(__name__)


class Columns:
    """A whole table in memory, since only a whole column can say how its numbers and dates are spelled."""

    def __init__(self, path: PathLike, required: Sequence[str], files: FileOptions) -> None:
        self.table, self.files = Table(path, required, files), files
        self.rows = list(self.table.try_rows())

    def cells(self, name: str) -> list[str]:
        return ["" if isinstance(row, ValueError) else row[column_key(name)] for _, row in self.rows]

    def kind(self, name: str) -> str:
        return column_kind(self.cells(name), self.files)

    def values(self, name: str, kind: str) -> list[Any]:
        where = f"{self.table.path}, column {name!r}"
        values = read_column(self.cells(name), kind, where, self.table.delimiter, self.files)
        return [write_datetime(value) if isinstance(value, datetime) else value for value in values]

    def checked_values(self, name: str, kind: str, remedy: str = "") -> list[Any]:
        values = self.values(name, kind)
        for (line, row), value in zip(self.rows, values):
            if isinstance(row, ValueError):
                raise row
            if isinstance(value, ValueError):
                raise UserError(f"{place(self.table.path, line)}, column {name!r}: {value}; correct it{remedy}")
        return values


def _refuse_totals(columns: Columns) -> None:
    """As an example, a spreadsheet's row of totals would stretch an estimate's range and spoil every figure."""
    line, last = columns.rows[-1] if columns.rows else (0, None)
    for name, cell in last.items() if isinstance(last, dict) else ():
        if TOTALS.fullmatch(cell) and columns.cells(name).count(cell) == 1:
            raise UserError(
                f"{place(columns.table.path, line)}: {cell!r} in the last row suggests a spreadsheet's totals; "
                "delete the row, or move it up if it is an example"
            )


def _split(cell: str, separators: str) -> list[str]:
    parts = re.split(f"[{re.escape(separators)}]", cell) if separators else [cell]
    return [part.strip() for part in parts if part.strip()]


def _guess_type(columns: Columns, label: str) -> str:
    if columns.kind(label) != "number":
        return "choice"
    numbers = [value for value in columns.values(label, "number") if isinstance(value, float)]
    measured = not all(value.is_integer() for value in numbers) or len(set(numbers)) > max(20, len(numbers) / 4)
    return "estimate" if measured else "choice"


def _range(columns: Columns, label: str, spec: TableTask) -> dict[str, float]:
    numbers = [value for value in columns.checked_values(label, "number") if value is not None]
    if not numbers:
        raise UserError(f"{columns.table.path}, column {label!r}: there are no numbers to estimate")
    low, high = min(numbers), max(numbers)
    margin = RANGE_MARGIN * (high - low)
    low = max(0.0, low - margin) if low >= 0 else low - margin  # counts and prices stay positive
    return {"low": low if spec.low is None else spec.low, "high": high + margin if spec.high is None else spec.high}


def _labels_seen(columns: Columns, label: str, separators: str) -> list[str]:
    first_spellings: dict[str, tuple[str, int]] = {}
    for (line, _), cell in zip(columns.rows, columns.cells(label)):
        for name in _split(cell, separators):
            key = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
            first, first_line = first_spellings.setdefault(key, (name, line))
            if name != first:
                raise UserError(
                    f"{place(columns.table.path, line)}, column {label!r}: {name!r} differs from {first!r} in line "
                    f"{first_line} only by case, spacing or Unicode form; spell them alike, or list both with --options"
                )
    return sorted(name for name, _ in first_spellings.values())


def _options(columns: Columns, label: str, kind: str, spec: TableTask) -> dict[str, str]:
    ids = list(spec.options)
    if not ids:
        ids = _labels_seen(columns, label, spec.label_separators if kind in ("multi_choice", "rank") else "")
        if kind == "rate":
            if columns.kind(label) != "number":
                raise UserError("the order of the levels is not known; list them from lowest with --options")
            ids.sort(key=dict(zip(columns.cells(label), columns.checked_values(label, "number"))).__getitem__)
    if len(ids) < 2:
        raise UserError(
            f"{columns.table.path}, column {label!r}: a choice needs two different labels, but it has {len(ids)}"
        )
    texts = [name.replace("_", " ") for name in ids]  # the encoder knows words better than identifiers
    return dict(zip(ids, texts if len(set(texts)) == len(ids) and all(map(str.strip, texts)) else ids))


def task_of_table(columns: Columns, spec: TableTask, left_out: Sequence[str]) -> dict[str, Any]:
    label = column_key(spec.label or "")
    _refuse_totals(columns)
    columns.checked_values(label, "text")  # a broken row is named before anything is concluded from the rest
    kind = spec.type or _guess_type(columns, label)
    wording, *others = FIELDS[kind]
    if kind == "verify" and not spec.question_column and not spec.question:
        raise UserError("verify needs the claims: name their column with --question-column")
    decision: dict[str, Any] = {"type": kind, wording: spec.question or label.replace("_", " ") + "?"}
    if kind == "estimate":
        decision |= _range(columns, label, spec)
    elif others:
        decision[others[0]] = _options(columns, label, kind, spec)
    parse_decision(decision)

    text = [column_key(name) for name in spec.text]
    unused = {"id", label, *text, *map(column_key, (*spec.ignore, *left_out, spec.question_column or ""))}
    fields = {}
    for name in columns.table.columns:
        if name not in unused:
            fields[name] = "text" if name in map(column_key, spec.as_text) else columns.kind(name)
            columns.checked_values(name, fields[name], f", or pass --as-text {name}")
    if not text and not fields and not spec.question_column:
        raise UserError(f"{columns.table.path} has no column to decide from besides {label!r}")
    described = [*(f"{name} (passage)" for name in text), *(f"{name} ({kind})" for name, kind in fields.items())]
    logger.info("Task: %s of %s, from %s.", kind, label, ", ".join(described) or spec.question_column)

    layout = {"text": text, "fields": fields, "label": label, "label_separators": spec.label_separators}
    if spec.question_column:
        del decision[wording]
        layout["wording"] = column_key(spec.question_column)
    return {"decision": decision, "varying": [wording] if spec.question_column else [], "columns": layout}


def needed_columns(task: Mapping[str, Any]) -> list[str]:
    layout = task["columns"]
    return [*layout["text"], *layout["fields"], *([layout["wording"]] if "wording" in layout else [])]


def _labels(columns: Columns, name: str, task: Mapping[str, Any]) -> list[Any]:
    kind = task["decision"]["type"]
    if kind == "estimate":
        return columns.values(name, "number")
    if kind in ("multi_choice", "rank"):
        return [_split(cell, task["columns"]["label_separators"]) for cell in columns.cells(name)]
    spellings = YES_NO if kind == "yes_no" else {}
    return [spellings.get(cell.casefold(), cell or None) for cell in columns.cells(name)]


def table_requests(
    columns: Columns, task: Mapping[str, Any], label: str | None
) -> Iterator[tuple[int, Any, dict[str, Any] | ValueError]]:
    """Each row's line, its id, and the row as the pipeline takes it, or what is wrong with it."""
    layout = task["columns"]
    if label:
        _refuse_totals(columns)
    kinds = dict.fromkeys(needed_columns(task), "text") | layout["fields"]
    values = {name: columns.values(name, kind) for name, kind in kinds.items()}
    labels = _labels(columns, label, task) if label else []
    for index, (line, cells) in enumerate(columns.rows):
        if isinstance(cells, ValueError):
            yield line, None, cells
            continue
        row = {name: column[index] for name, column in values.items()} | ({label: labels[index]} if label else {})
        if bad := [name for name, value in row.items() if isinstance(value, ValueError)]:
            yield (
                line,
                cells.get("id"),
                UserError(f"{place(columns.table.path, line)}, column {bad[0]!r}: {row[bad[0]]}"),
            )
            continue
        decision = task["decision"] | ({task["varying"][0]: row[layout["wording"]]} if task["varying"] else {})
        request = {"context": context_of_row(row, layout), "decision": decision}
        yield line, cells.get("id"), request | ({"label": row[label]} if label else {})
