"""Works out a new task from a table: its type and options from the labels, and the kind of each other column."""

import unicodedata
from collections.abc import Sequence

from triptych.decisions.asking import option_texts
from triptych.decisions.settings import TableTask
from triptych.decisions.table_rows import Columns, split_labels
from triptych.errors import UserError, checking
from triptych.files.dates import DateRules
from triptych.files.tables import column_key
from triptych.mimir.decisions import FIELDS, parse_decision
from triptych.mimir.errors import RequestError
from triptych.mimir.tasks import DecisionFields, TableLayout, Task

RANGE_MARGIN = 0.05  # an estimate's range reaches this share beyond its labels on each side


def _guess_type(columns: Columns, label: str, dates: DateRules) -> str:
    """Numbers with fractions, or many different whole numbers, are measurements. Anything else names a class."""
    if columns.kind(label) != "number":
        return "choice"
    numbers = [value for value in columns.values(label, "number", dates) if isinstance(value, float)]
    measured = not all(value.is_integer() for value in numbers) or len(set(numbers)) > max(20, len(numbers) / 4)
    return "estimate" if measured else "choice"


def _range(columns: Columns, label: str, spec: TableTask, dates: DateRules) -> dict[str, float]:
    numbers = [value for value in columns.checked_values(label, "number", dates) if isinstance(value, float)]
    if not numbers:
        raise UserError(f"{columns.table.path}, column {label!r}: there are no numbers to estimate")
    low, high = min(numbers), max(numbers)
    margin = RANGE_MARGIN * (high - low)
    low = max(0.0, low - margin) if low >= 0 else low - margin  # counts and prices stay positive
    return {"low": low if spec.low is None else spec.low, "high": high + margin if spec.high is None else spec.high}


def labels_seen(columns: Columns, label: str, separators: str) -> list[str]:
    first_spellings: dict[str, tuple[str, int]] = {}
    for (line, _), cell in zip(columns.rows, columns.cells(label)):
        for name in split_labels(cell, separators):
            key = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
            first, first_line = first_spellings.setdefault(key, (str(name), line))
            if name != first:
                raise UserError(
                    f"{columns.where(line, label)}: {name!r} differs from {first!r} in line "
                    f"{first_line} only by case, spacing or Unicode form; spell them alike, or list both with --options"
                )
    return sorted(name for name, _ in first_spellings.values())


def _options(columns: Columns, label: str, kind: str, spec: TableTask, dates: DateRules) -> dict[str, str]:
    ids = list(spec.options)
    if not ids:
        ids = labels_seen(columns, label, spec.label_separators if kind in ("multi_choice", "rank") else "")
        if kind == "rate":
            if columns.kind(label) != "number":
                raise UserError("the order of the levels is not known; list them from lowest with --options")
            numbers = zip(columns.cells(label), columns.checked_values(label, "number", dates))
            number_of = {cell: number for cell, number in numbers if isinstance(number, float)}
            if blank := [name for name in ids if name not in number_of]:
                raise UserError(f"{columns.table.path}, column {label!r}: {blank[0]!r} is not a level")
            ids.sort(key=number_of.__getitem__)
    if len(ids) < 2:
        raise UserError(
            f"{columns.table.path}, column {label!r}: a choice needs two different labels, but it has {len(ids)}"
        )
    return option_texts(ids)


def _decision(columns: Columns, label: str, spec: TableTask, dates: DateRules) -> DecisionFields:
    kind = spec.type or _guess_type(columns, label, dates)
    wording, *others = FIELDS[kind]
    if kind == "verify" and not spec.question_column and not spec.question:
        raise UserError("verify needs the claims: name their column with --question-column")
    decision: DecisionFields = {"type": kind, wording: spec.question or label.replace("_", " ") + "?"}
    if kind == "estimate":
        decision |= _range(columns, label, spec, dates)
    elif others:
        decision[others[0]] = _options(columns, label, kind, spec, dates)
    with checking(f"{columns.table.path}, column {label!r}", RequestError):
        parse_decision(decision)
    return decision


def task_of_table(columns: Columns, spec: TableTask, left_out: Sequence[str], dates: DateRules) -> Task:
    """Every column that has no other role, and is not `left_out`, becomes a field."""
    label, text = column_key(spec.label or ""), [column_key(name) for name in spec.text]
    if label in text:
        raise UserError(f"{label!r} is both --label and --text, so the model would be shown its answers")
    columns.refuse_totals()
    columns.checked_values(label, "text", dates)  # a broken row is named before anything is concluded from the rest
    decision = _decision(columns, label, spec, dates)

    not_fields = {"id", label, *text, *map(column_key, (*spec.ignore, *left_out, spec.question_column or ""))}
    fields = {}
    for name in columns.table.columns:
        if name not in not_fields:
            fields[name] = "text" if name in map(column_key, spec.as_text) else columns.kind(name)
            columns.checked_values(name, fields[name], dates, f", or pass --as-text {name}")
    if not text and not fields and not spec.question_column:
        raise UserError(f"{columns.table.path} has no column to decide from besides {label!r}")

    layout = TableLayout(text=text, fields=fields, label=label, label_separators=spec.label_separators)
    varying = []
    if spec.question_column:
        varying = [FIELDS[decision["type"]][0]]
        del decision[varying[0]]
        layout["wording"] = column_key(spec.question_column)
    return Task(decision=decision, varying=varying, columns=layout)
