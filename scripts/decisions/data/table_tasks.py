"""Works out a new task from a table: its type and options from the labels, and the kind of each other column."""

import logging
import math
from collections.abc import Sequence

from triptych.decisions.data.labels import new_options, split_labels, without_missing
from triptych.decisions.data.new_tasks import option_texts, options_given
from triptych.decisions.data.table_columns import TableColumns, new_spelling
from triptych.decisions.settings import TableTask
from triptych.errors import UserError, checking
from triptych.files.tables import column_key
from triptych.files.text import place
from triptych.mimir.pipeline_tasks import DecisionFields, TableLayout, Task
from triptych.mimir.processing_context import RequestError
from triptych.mimir.processing_requests import FIELDS, parse_decision

RANGE_MARGIN = 0.05  # an estimate's range reaches at least this share beyond its labels on each side
FEW_CLASSES = 10
MANY_NUMBERS = 20

logger = logging.getLogger(__name__)


def _guess_type(table: TableColumns, label: str) -> str:
    """Names, and a few whole numbers that repeat, are classes. Fractions, and many scattered numbers, are measured."""
    if table.kind(label) != "number":
        return "choice"
    numbers = [value for value in table.read(label, "number").values if isinstance(value, float)]
    distinct, are_whole = len(set(numbers)), all(number.is_integer() for number in numbers)
    few_that_repeat = distinct <= FEW_CLASSES and len(numbers) >= 2 * distinct
    if are_whole and (distinct <= 2 or few_that_repeat):
        return "choice"
    scattered = distinct > max(MANY_NUMBERS, len(numbers) / 4) and max(numbers) - min(numbers) > 2 * distinct
    if scattered or not (are_whole or few_that_repeat):
        return "estimate"
    raise UserError(
        f"{table.path}, column {label!r}: its {distinct} different numbers could be measurements or the names of "
        "classes; pass --type estimate, --type choice, or --type rate for levels on a scale"
    )


def _range(table: TableColumns, label: str, spec: TableTask) -> dict[str, float]:
    """The range is published. So it is rounded outwards, or it would give away the lowest and the highest label."""
    numbers = [value for value in table.read_strictly(label, "number").values if isinstance(value, float)]
    if len(set(numbers)) < 2 and None in (spec.low, spec.high):
        raise UserError(f"{table.path}, column {label!r}: an estimate needs two different numbers, or --low and --high")
    low, high = spec.low, spec.high
    if low is None or high is None:
        margin = RANGE_MARGIN * (max(numbers) - min(numbers))
        digits = -math.floor(math.log10(margin))
        below = round(math.floor((min(numbers) - margin) * 10.0**digits) / 10.0**digits, digits)
        above = round(math.ceil((max(numbers) + margin) * 10.0**digits) / 10.0**digits, digits)
        below = max(0.0, below) if min(numbers) >= 0 else below  # counts and prices stay positive
        low, high = below if low is None else low, above if high is None else high
    return {"low": low, "high": high}


def options_named(table: TableColumns, label: str, separators: str, known: Sequence[str] = ()) -> list[str]:
    """The options that the table's labels name, besides the `known` ones."""
    cells = zip(table.rows, without_missing(table.cells(label)))
    written = ((name, place(table.path, line)) for (line, _), cell in cells for name in split_labels(cell, separators))
    return new_options(written, known)


def _options(table: TableColumns, label: str, kind: str, spec: TableTask) -> dict[str, str]:
    if given := options_given(spec, table.files):
        return given
    ids = options_named(table, label, spec.label_separators if kind in ("multi_choice", "rank") else "")
    if kind == "rate":
        if table.kind(label) != "number":
            raise UserError("the order of the levels is not known; list them from the lowest up with --levels")
        numbers = zip(table.cells(label), table.read_strictly(label, "number").values)
        number_of = {cell: number for cell, number in numbers if isinstance(number, float)}
        if strangers := [name for name in ids if name not in number_of]:
            raise UserError(f"{table.path}, column {label!r}: {strangers[0]!r} is not a level")
        ids.sort(key=number_of.__getitem__)
    if len(ids) < 2:
        raise UserError(f"{table.path}, column {label!r}: a choice needs two different labels, but it has {len(ids)}")
    return option_texts(ids)


def decision_of_table(table: TableColumns, spec: TableTask) -> DecisionFields:
    label = column_key(spec.label or "")
    table.refuse_totals()
    table.read_strictly(label, "text")  # a broken row is named before anything is concluded from the rest
    listed = "rate" if spec.levels else "choice" if spec.options or spec.options_file else None
    kind = spec.type or listed or _guess_type(table, label)
    wording, *others = FIELDS[kind]
    if kind == "verify" and not spec.question_column and not spec.question:
        raise UserError("verify needs the claims: name their column with --question-column")
    decision: DecisionFields = {"type": kind, wording: spec.question or label.replace("_", " ") + "?"}
    if kind == "estimate":
        decision |= _range(table, label, spec)
    elif others:
        decision[others[0]] = _options(table, label, kind, spec)
    with checking(f"{table.path}, column {label!r}", RequestError):
        parse_decision(decision)
    return decision


def _field_kinds(table: TableColumns, spec: TableTask, taken: set[str]) -> dict[str, str]:
    as_text, kept = set(map(column_key, spec.as_text)), set(map(column_key, (*spec.keep, *spec.as_text)))
    kinds = {name: "text" if name in as_text else table.kind(name) for name in table.names if name not in taken}
    for name in list(kinds):
        if name not in kept and table.identifies_rows(name):
            del kinds[name]
            if name != "id":
                logger.warning("The column %r only identifies its row, so it is left out. --keep has it read.", name)
    return kinds


def task_of_table(table: TableColumns, spec: TableTask, decision: DecisionFields, group: str | None) -> Task:
    """Every column that has no other role, and that does more than identify its row, becomes a field."""
    label, text = column_key(spec.label or ""), [column_key(name) for name in spec.text]
    if label in text:
        raise UserError(f"{label!r} is both --label and --text, so the model would be shown its answers")
    taken = {label, *text, *map(column_key, (*spec.ignore, group or "", spec.question_column or ""))}
    fields, spelling = _field_kinds(table, spec, taken), new_spelling(table.files)
    if not text and not fields and not spec.question_column:
        raise UserError(f"{table.path} has no column to decide from besides {label!r}; name one with --text or --keep")
    for name, kind in (fields | ({label: "number"} if decision["type"] == "estimate" else {})).items():
        if settled := table.read_strictly(name, kind, f", or pass --as-text {name}").spelling:
            spelling["columns"][name] = settled

    separators = spec.label_separators
    layout = TableLayout(text=text, fields=fields, label=label, label_separators=separators, spelling=spelling)
    varying = [FIELDS[decision["type"]][0]] if spec.question_column else []
    if spec.question_column:
        layout["wording"] = column_key(spec.question_column)
    return Task(decision={k: v for k, v in decision.items() if k not in varying}, varying=varying, columns=layout)
