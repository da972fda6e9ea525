"""Labelled examples, and the tasks that they fall into."""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from triptych.decisions.reading import read_rows
from triptych.decisions.table_rows import NO_LABEL, Row
from triptych.errors import UserError, checking
from triptych.files.tables import column_key
from triptych.files.text import PathLike, place
from triptych.mimir.decisions import FIELDS, Decision
from triptych.mimir.errors import RequestError
from triptych.mimir.pipeline_mimir import Prepared
from triptych.mimir.processing_mimir import MimirProcessor
from triptych.mimir.records import Record
from triptych.mimir.segments import finite_number
from triptych.mimir.tasks import DecisionFields, Task, Tasks, fits_task, same_field
from triptych.options import FileOptions

ROWS_OF_A_FIXED_TASK = 10  # decisions with fewer rows than this each, on average, are one task whose wording varies

logger = logging.getLogger(__name__)


@dataclass
class Example:
    where: str  # its file and line, for messages
    record: Record
    decision: DecisionFields
    label: object
    task: str | None
    given: Mapping[str, object] = field(default_factory=dict)  # the row's cells or keys
    group: str | None = None  # rows with the same group are related, and count as one in calibration
    time: float | None = None  # a later row has a larger one

    @cached_property
    def digest(self) -> str:
        """The same for *copies*: rows with the same context and question, whatever their labels."""
        texts = [self.record.decision.question, *(segment.text for segment in self.record.segments)]
        own_options = sorted(self.record.decision.texts) if self.decision["type"] == "rank" else []
        return hashlib.blake2b(json.dumps([texts, own_options]).encode(), digest_size=8).hexdigest()

    def value_at(self, key: str) -> object:
        """The row's value under a JSON key or in a table's column, or None."""
        return self.given.get(key, self.given.get(column_key(key)))


def _example(path: PathLike, row: Row, processor: MimirProcessor, default_task: str | None) -> Example:
    if isinstance(row.request, ValueError):
        raise row.request
    where = place(path, row.line)
    if row.label is NO_LABEL:
        raise UserError(f'{where}: the row has no "label"')
    with checking(where, RequestError):
        record = processor.record(row.request.context, row.request.decision)
        if record.decision.type == "estimate":
            finite_number(row.label, "an estimate's label")
        else:
            record.decision.label_indices(row.label)
    task = row.request.task or row.given.get("task", default_task)  # the name may be that of a new task
    return Example(where, record, row.request.decision, row.label, task if isinstance(task, str) else None, row.given)


def examples_of(path: PathLike, rows: Iterable[Row], processor: MimirProcessor, task: str | None) -> list[Example]:
    """Raises at the first row that is wrong."""
    examples = [_example(path, row, processor, task) for row in rows]
    if not examples:
        raise UserError(f"{path} has no rows")
    return examples


def read_examples(
    path: PathLike,
    processor: MimirProcessor,
    task: str | None,
    files: FileOptions,
    label: str | None = None,
    group: str | None = None,
) -> list[Example]:
    """For measuring or calibrating. Rows that `decide` would refuse as empty are left out, and counted in the log."""
    tasks = processor.config.tasks or {}
    rows = read_rows(path, tasks, task, files, labelled=True, label=label, group=group)
    if examples := answerable(examples_of(path, rows, processor, task), tasks):
        return examples
    raise UserError(f"every row of {path} has an empty context")


def answerable(examples: Sequence[Example], tasks: Tasks) -> list[Example]:
    blank = {id(example): example for example in examples if Prepared(example.record, example.task).is_blank(tasks)}
    if blank:
        first = next(iter(blank.values())).where
        logger.warning("Left out %d rows with an empty context, which get no answer; one is %s.", len(blank), first)
    return [example for example in examples if id(example) not in blank]


def set_groups(examples: Iterable[Example], key: str) -> None:
    """A row with an empty cell there is a group of its own."""
    for example in examples:
        if (value := example.value_at(key)) is None:
            raise UserError(f'{example.where}: the row has no "{key}" to group by')
        example.group = str(value) or None


def _task_of(decisions: Sequence[DecisionFields], where: str) -> Task:
    """The fields that all of these decisions share are the task's, and the others vary."""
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
    """Gives every example a task, and returns `tasks` with the new ones. New ones are named after their type."""
    tasks = dict(tasks)
    members: dict[str, list[Example]] = defaultdict(list)
    unnamed: dict[str, dict[Decision | None, list[Example]]] = defaultdict(lambda: defaultdict(list))
    for example in examples:
        kind = example.decision["type"]
        if example.task is None:
            # Rows are grouped by their decision. Every claim is a decision of its own, so all claims go together.
            unnamed[kind][None if kind == "verify" else example.record.decision].append(example)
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
