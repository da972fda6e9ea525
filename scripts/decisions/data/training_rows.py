"""A training file's rows, and the tasks that they teach."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields
from datetime import datetime
from typing import cast

from triptych.decisions.data import new_tasks, reading
from triptych.decisions.data.labels import as_list
from triptych.decisions.data.new_tasks import assign_tasks, can_grow, grown, option_texts, task_of_question
from triptych.decisions.data.reading import Objects, Roles
from triptych.decisions.data.rows import Row, by_task
from triptych.decisions.data.table_columns import TableColumns
from triptych.decisions.data.table_tasks import decision_of_table, options_named, task_of_table
from triptych.decisions.settings import TABLE_DEFAULTS, Question, Recipe, TableTask
from triptych.errors import UserError, checking
from triptych.files.cells import to_cell
from triptych.files.column_values import column_kind, read_column
from triptych.files.tables import column_key, is_table
from triptych.files.text import PathLike, place, some_of
from triptych.mimir.pipeline_answers import MANY_OPTIONS
from triptych.mimir.pipeline_tasks import DecisionFields, Task, Tasks, fixed_options
from triptych.mimir.processing_context import RequestError
from triptych.mimir.processing_mimir import MimirProcessor
from triptych.mimir.processing_requests import default_question
from triptych.options import FileOptions

logger = logging.getLogger(__name__)


def _with_new_labels(table: TableColumns, name: str, saved: Task, label: str, separators: str) -> DecisionFields:
    separators = separators if saved["decision"]["type"] == "multi_choice" else ""
    return grown(name, saved, option_texts(options_named(table, label, separators, list(fixed_options(saved)))))


def _described_task(table: TableColumns, name: str, saved: Task | None, spec: TableTask, group: str | None) -> Task:
    """The task that --label and the like describe. It keeps the options of the `saved` one, if it asks the same."""
    asked = saved["decision"] if saved else {}
    asks_the_same = spec.type in (None, asked.get("type")) and spec.question in (None, asked.get("question"))
    if saved is None or not asks_the_same or spec.options or spec.options_file or spec.levels or spec.question_column:
        return task_of_table(table, spec, decision_of_table(table, spec), group)
    decision = _with_new_labels(table, name, saved, str(spec.label), spec.label_separators)
    task = task_of_table(table, spec, decision, group)
    if "columns" in saved:  # what it learned of numbers and dates rests on how it read them
        task["columns"]["spelling"] = saved["columns"]["spelling"] | {"columns": task["columns"]["spelling"]["columns"]}
    return task


def open_table(path: PathLike, spec: TableTask, recipe: Recipe, files: FileOptions) -> TableColumns | None:
    """The file, if it is a table with a --label. Its columns show which kind of model it needs."""
    if not (spec.label and is_table(path, files)):
        return None
    named = [spec.label, spec.question_column, recipe.group, recipe.time, *spec.text, *spec.ignore]
    return cast(TableColumns, reading.open_file(path, files, [*filter(None, named), *spec.as_text, *spec.keep]))


def _open(
    path: PathLike, saved: Tasks, roles: Roles, spec: TableTask, files: FileOptions, grows: bool
) -> tuple[TableColumns | Objects, Tasks]:
    """A file with no --label, and the tasks to read it under. With `grows`, new labels join a saved task's options."""
    if not is_table(path, files):
        if spec != TABLE_DEFAULTS:
            raise UserError(f"--label, --text and the like describe a table, but {path} is read as JSON Lines")
        lines = list(reading.open_file(path, files).rows)
        objects = ((place(path, line), given) for line, given in lines)
        return Objects(path, lines), new_tasks.grown_by_objects(saved, objects, roles.task) if grows else saved
    if not saved:
        raise UserError(f"name the column of {path} to predict with --label")
    if spec != TABLE_DEFAULTS:
        logger.warning("Without --label the saved task stays as it is, so --text and the like are not used.")
    table, tasks = reading.open_for_task(path, saved, roles, files)
    ((name, task),) = tasks.items()
    if isinstance(table, TableColumns) and grows and can_grow(task):
        layout = task["columns"]
        task["decision"] = _with_new_labels(table, name, task, layout["label"], layout["label_separators"])
    return table, tasks


def _set_times(rows: Sequence[Row], key: str, files: FileOptions) -> None:
    given = [to_cell(row.value_at(key)) for row in rows]
    values = read_column(given, column_kind(given), f"{rows[0].path}, {key!r}", "", files).values
    for row, value, written in zip(rows, values, given):
        if isinstance(value, datetime):
            value = (value - datetime.min).total_seconds()
        if not isinstance(value, int | float):
            raise UserError(f'{row.where}: "{key}" must hold a number or a date in every row, not {written!r}')
        row.time = value


def add_tasks(processor: MimirProcessor, taught: Tasks, rows: Sequence[Row]) -> Tasks:
    """Puts the tasks into the model's config, and returns all that it has. A new tag changes its rows' tokens."""
    saved: Tasks = processor.config.tasks or {}
    tasks = saved | taught
    tasks = new_tasks.told_apart(tasks, list(by_task(rows)), saved) if processor.config.match else tasks
    processor.config.tasks = tasks
    for name, members in by_task(rows).items():
        if tasks[name].get("tag") != (saved[name].get("tag") if name in saved else None):
            for row in members:
                row.record = processor.record(row.context, row.decision, name)
    return tasks


def read_labelled(
    source: PathLike | TableColumns,
    processor: MimirProcessor,
    task: str | None,
    spec: TableTask,
    recipe: Recipe,
    files: FileOptions,
) -> list[Row]:
    """`source` is what `open_table` gave, or else the path. Also adds the rows' tasks to the processor's config."""
    config, roles = processor.config, Roles(task, others=[*filter(None, (recipe.group, recipe.time))], labelled=True)
    saved, file = config.tasks or {}, cast(TableColumns | Objects, source)
    if isinstance(source, TableColumns):
        name = task or column_key(str(spec.label))
        growing = saved[name] if config.match and can_grow(saved.get(name)) else None
        tasks = {name: _described_task(source, name, growing, spec, recipe.group)}
    else:
        file, tasks = _open(source, saved, roles, spec, files, grows=bool(config.match))
    if isinstance(file, TableColumns):
        (only,) = tasks.values()
        logger.info("Task: %s of %s.", only["decision"]["type"], only["columns"]["label"])
    rows = reading.labelled(reading.rows_of(file, processor, tasks, roles), file.path)
    tasks = add_tasks(processor, assign_tasks(rows, tasks, task), rows)
    rows = reading.answerable(rows, tasks, file.path)
    if recipe.group:
        reading.set_groups(rows, recipe.group)
        tasks.update({name: tasks[name] | {"group": recipe.group} for name in by_task(rows)})
    if recipe.time:
        _set_times(rows, recipe.time, files)
    return rows


def read_unlabelled(
    path: PathLike, processor: MimirProcessor, name: str | None, spec: TableTask, files: FileOptions
) -> list[Row]:
    """Rows that are asked the question in `spec`. Adds that task to the processor's config."""
    asked = Question(**{item.name: getattr(spec, item.name) for item in fields(Question)})
    if spec != TableTask(**vars(asked)):
        raise UserError("without --label, only --question, --options, --levels, --type and --text describe the task")
    task = task_of_question(asked, default_question(processor.config), files)
    name = name or task["decision"]["type"]
    roles = Roles(name, spec.text, is_new=True)
    file, tasks = reading.open_for_task(path, {name: task}, roles, files)
    rows = reading.checked(reading.rows_of(file, processor, tasks, roles))
    if other := next((row for row in rows if row.task != name or row.decision != task["decision"]), None):
        raise UserError(f"{other.where}: the row has a decision or task of its own, so the question cannot apply to it")
    rows = reading.answerable(rows, add_tasks(processor, tasks, rows), path)
    if len(rows) < len(rows[0].record.candidates):
        raise UserError(f"{path} has {len(rows)} rows, fewer than the options; `triptych ask` needs no training")
    if any("label" in row.given for row in rows):
        logger.warning("With a question and no --label, the rows' labels are not used.")
    return rows


def check_labels(rows: Sequence[Row], tasks: Tasks, saved: Tasks) -> None:
    """Refuses a label that cannot be learned, and warns of what is allowed but is more often a mistake.

    `saved` are the tasks of earlier runs, whose options need no rows here.
    """
    for row in rows:
        if len(row.record.candidates) > MANY_OPTIONS:
            raise UserError(f"{row.where}: at most {MANY_OPTIONS:,} options can be learned; `triptych ask` takes more")
        if row.decision["type"] == "estimate":
            with checking(row.where, RequestError):
                row.record.decision.label_position(row.label)
    if nulls := sum(row.label is None for row in rows):
        logger.info('%d rows teach "none applies".', nulls)
    if cut := sum(bool(row.record.question_tokens_cut) for row in rows):
        logger.warning("%d questions are longer than the model's question_cap, and are cut.", cut)
    for name, members in by_task(rows).items():
        if not (options := fixed_options(tasks[name])):
            continue
        uses = Counter(label for row in members for label in as_list(row.label))
        earlier = fixed_options(saved[name]) if name in saved else {}
        if unused := [option for option in options if option not in uses and option not in earlier]:
            shown = some_of(list(map(repr, unused)), 10)
            logger.warning("In the task %r, %d options have no examples: %s.", name, len(unused), shown)
        if (once := sum(count == 1 for count in uses.values())) > max(2, uses.total() / 2):
            logger.warning(
                "In the task %r, %d of the %d different labels occur only once, which leaves little to learn from. "
                "Is the label an id or free text? For measured numbers, pass --type estimate.",
                name, once, len(uses),
            )  # fmt: skip
