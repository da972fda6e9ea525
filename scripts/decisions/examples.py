"""Requests and labelled examples from users' files."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from triptych.decisions.settings import TableTask
from triptych.decisions.table_tasks import Columns, needed_columns, table_requests, task_of_table
from triptych.errors import UserError
from triptych.files.column_values import parse_date
from triptych.files.tables import Table, is_table
from triptych.files.text import PathLike, place, read_lines, try_json_lines
from triptych.mimir.decisions import FIELDS, parse_decision
from triptych.mimir.processing_mimir import MimirProcessor
from triptych.mimir.records import Record
from triptych.mimir.segments import finite_number
from triptych.mimir.tasks import fits_task, resolve_request, same_field
from triptych.options import FileOptions

ROWS_OF_A_FIXED_TASK = 10  # decisions that recur less than this, on average, are one task with varying wording

Tasks = dict[str, Any]


class Row(NamedTuple):
    line: int
    id: Any
    request: dict[str, Any] | ValueError


@dataclass
class Example:
    where: str
    record: Record
    decision: dict[str, Any]
    label: Any
    task: str | None
    group: Any = None
    time: Any = None

    @cached_property
    def digest(self) -> str:
        """The same for rows that show the network the same context and question, whatever their labels."""
        texts = [self.record.decision.question, *(segment.text for segment in self.record.segments)]
        own_options = sorted(self.record.decision.texts) if self.decision["type"] == "rank" else []
        return hashlib.blake2b(json.dumps([texts, own_options]).encode(), digest_size=8).hexdigest()


def _table_task(path: PathLike, tasks: Tasks, name: str | None, files: FileOptions) -> tuple[str, dict[str, Any]]:
    if name is None and len(tasks) != 1:
        known = f"name one with --task: {', '.join(tasks)}" if tasks else "train it, or give it JSON Lines requests"
        raise UserError(f"a table needs a saved task, and this model has {len(tasks)}; {known}")
    name = name or next(iter(tasks))
    if name not in tasks:
        raise UserError(f"this model has no task {name!r}; it has {', '.join(tasks) or 'none'}")
    task = tasks[name]
    if "columns" in task:
        return name, task
    if task["varying"] or "text" not in Table(path, (), files, likely=["text"]).columns:
        raise UserError(
            f"the task {name!r} was not learned from a table; give JSON Lines, or a table with a text column"
        )
    return name, task | {"columns": {"text": ["text"], "fields": {}, "label": "label", "label_separators": "|;,"}}


def read_rows(
    path: PathLike, tasks: Tasks, task: str | None, files: FileOptions, *, labelled: bool, label: str | None = None
) -> Iterator[Row]:
    """From a table under a saved task, a .txt file with one context a line, or JSON Lines."""
    if is_table(path):
        name, saved = _table_task(path, tasks, task, files)
        label = (label or saved["columns"]["label"]) if labelled else None
        columns = Columns(path, [*needed_columns(saved), *([label] if label else [])], files)
        for line, row_id, request in table_requests(columns, saved, label):
            yield Row(line, row_id, request if isinstance(request, ValueError) else request | {"task": name})
        return
    named = {"task": task} if task else {}
    if Path(path).suffix.lower() == ".txt":
        for line, text in enumerate(read_lines(path, files.encoding), 1):
            if text.strip():
                yield Row(line, None, named | {"context": text.strip()})
        return
    for line, value in try_json_lines(path, files.encoding):
        yield Row(line, None, value) if isinstance(value, ValueError) else Row(line, value.get("id"), named | value)


def _example(path: PathLike, row: Row, processor: MimirProcessor, tasks: Tasks) -> Example:
    if isinstance(row.request, ValueError):
        raise row.request
    where = place(path, row.line)
    try:
        if "label" not in row.request:
            raise UserError('the row has no "label"')
        context, decision, task = resolve_request(row.request, tasks)
        record, label = processor.record(context, decision), row.request["label"]
        if record.decision.type == "estimate":
            finite_number(label, "an estimate's label")
        else:
            record.decision.label_indices(label)
    except ValueError as error:
        raise UserError(f"{where}: {error}") from None
    return Example(where, record, dict(decision), label, task or row.request.get("task"))


def _examples(path: PathLike, rows: Sequence[Row], processor: MimirProcessor, tasks: Tasks) -> list[Example]:
    if not rows:
        raise UserError(f"{path} has no rows")
    return [_example(path, row, processor, tasks) for row in rows]


def read_examples(
    path: PathLike, processor: MimirProcessor, task: str | None, files: FileOptions, label: str | None = None
) -> list[Example]:
    tasks = processor.config.tasks or {}
    return _examples(path, list(read_rows(path, tasks, task, files, labelled=True, label=label)), processor, tasks)


def _task_of(decisions: Sequence[Mapping[str, Any]], where: str) -> dict[str, Any]:
    first = decisions[0]
    if any(decision["type"] != first["type"] for decision in decisions):
        raise UserError(f"{where}: this row's task also has rows of another type; a task has one type")
    shared = [
        name
        for name in FIELDS[first["type"]]
        if name != "claim" and all(same_field(decision[name], first[name]) for decision in decisions)
    ]
    decision = {name: first[name] for name in ("type", *shared, "unit") if name in first}
    return {"decision": decision, "varying": [name for name in FIELDS[first["type"]] if name not in shared]}


def assign_tasks(examples: Sequence[Example], tasks: Tasks) -> Tasks:
    """Gives every example a task, and returns `tasks` with the new ones. An unnamed task is named after its type."""
    tasks = dict(tasks)
    members: dict[str, list[Example]] = defaultdict(list)
    unnamed: dict[str, dict[Any, list[Example]]] = defaultdict(lambda: defaultdict(list))
    for example in examples:
        kind = example.decision["type"]
        if example.task is None:
            unnamed[kind][kind == "verify" or example.record.decision].append(example)
        elif example.task not in tasks:
            members[example.task].append(example)
        elif not fits_task(example.decision, tasks[example.task]):
            raise UserError(f"{example.where}: the decision differs from that of the saved task {example.task!r}")
    for kind, by_decision in unnamed.items():
        groups = list(by_decision.values())
        if sum(map(len, groups)) < ROWS_OF_A_FIXED_TASK * len(groups):
            groups = [[example for group in groups for example in group]]
        for group in groups:
            names = (kind if number == 1 else f"{kind}_{number}" for number in range(1, len(tasks) + len(members) + 2))
            members[next(name for name in names if name not in tasks and name not in members)] = group
    for name, group in members.items():
        tasks[name] = _task_of([example.decision for example in group], group[0].where)
        for example in group:
            example.task = name
    return tasks


def _split_value(row: Row, key: str, path: PathLike) -> Any:
    assert isinstance(row.request, dict)
    if row.request.get(key) is None:
        raise UserError(f'{place(path, row.line)}: the row has no "{key}" to split by')
    return row.request[key]


def _moments(values: list[Any], name: str, path: PathLike) -> list[Any]:
    if all(isinstance(value, int | float) for value in values):
        return values
    # Only spellings that read the same in either order: JSON has no column to settle the others.
    moments = [parse_date(str(value), "dmy") for value in values]
    for value, moment in zip(values, moments):
        if moment is None or moment != parse_date(str(value), "mdy"):
            raise UserError(f"{path}: {name} must hold numbers or ISO dates in every row, but one has {value!r}")
    return moments


def read_training_examples(
    path: PathLike,
    processor: MimirProcessor,
    task: str | None,
    spec: TableTask,
    files: FileOptions,
    group: str | None,
    time: str | None,
) -> tuple[list[Example], Tasks]:
    """The examples with their `group` and `time` values, and the model's tasks with those that the file adds."""
    tasks: Tasks = processor.config.tasks or {}
    if is_table(path):
        named = [name for name in (spec.label, spec.question_column, group, time) if name]
        if not spec.label and not tasks:
            raise UserError(f"name the column of {path} to predict with --label")
        if spec.label:
            columns = Columns(path, [*named, *spec.text, *spec.ignore, *spec.as_text], files)
            saved = task_of_table(columns, spec, [group] if group else [])
            task = task or saved["columns"]["label"]
            tasks = tasks | {task: saved}
        else:
            task, saved = _table_task(path, tasks, task, files)
            columns = Columns(path, [*named, *needed_columns(saved), saved["columns"]["label"]], files)
        rows = [Row(*row) for row in table_requests(columns, saved, saved["columns"]["label"])]
        examples = _examples(path, rows, processor, tasks)
        for example in examples:
            example.task = task
        groups = columns.cells(group) if group else []
        times = columns.checked_values(time, columns.kind(time)) if time else []
    else:
        if spec != TableTask():
            raise UserError(
                f"--label, --text and the like describe a .csv or .tsv table, but {path} is read as JSON Lines"
            )
        rows = list(read_rows(path, tasks, task, files, labelled=True))
        examples = _examples(path, rows, processor, tasks)
        tasks = assign_tasks(examples, tasks)
        groups, times = ([_split_value(row, key, path) for row in rows] if key else [] for key in (group, time))
    for example, value in zip(examples, groups):
        example.group = str(value) or None
    for example, value in zip(examples, _moments(times, str(time), path)):
        example.time = value
    for example in examples:
        if example.decision["type"] == "estimate":
            try:
                parse_decision(example.decision).label_position(example.label)
            except ValueError as error:
                raise UserError(f"{example.where}: {error}") from None
    return examples, tasks
