"""A training file as examples and tasks. The file is read once, so it may be a pipe."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from triptych.decisions.asking import option_texts, task_of_options
from triptych.decisions.examples import Example, answerable, assign_tasks, examples_of, set_groups
from triptych.decisions.growing import can_grow, grown, grown_by_objects
from triptych.decisions.reading import object_rows, open_under_task, read_objects, read_rows, reporting_unread
from triptych.decisions.settings import TABLE_DEFAULTS, Recipe, TableTask
from triptych.decisions.table_rows import Columns, report_columns, table_rows
from triptych.decisions.table_tasks import labels_seen, task_of_table
from triptych.errors import UserError, checking
from triptych.files.column_values import read_column
from triptych.files.dates import DateRules
from triptych.files.tables import Table, column_key, is_table
from triptych.files.text import PathLike
from triptych.mimir.decisions import parse_decision
from triptych.mimir.errors import RequestError
from triptych.mimir.processing_mimir import MimirProcessor
from triptych.mimir.tasks import TableLayout, Task, Tasks
from triptych.options import FileOptions

logger = logging.getLogger(__name__)


class TrainingFile:
    def __init__(
        self,
        path: PathLike,
        tasks: Tasks,
        task: str | None,
        spec: TableTask,
        recipe: Recipe,
        files: FileOptions,
        grows: bool = False,
    ) -> None:
        """`tasks` are those that the model has already, and `task` is the name for rows that give none.

        `grows` says that new labels join a saved task's options. Only the match path can learn them and keep the rest.
        """
        self.grows = grows
        self.path, self.tasks, self.task, self.spec, self.recipe, self.files = path, tasks, task, spec, recipe, files
        self.columns: Columns | None = None
        self._saved: Task | None = None  # the task of a table that adds rows to an existing one
        split_by = [name for name in (recipe.group, recipe.time) if name]
        if not is_table(path, files):
            if spec != TABLE_DEFAULTS:
                raise UserError(f"--label, --text and the like describe a table, but {path} is read as JSON Lines")
            self._objects = list(read_objects(path, files))
            if grows:
                self.tasks = grown_by_objects(tasks, (given for _, given in self._objects), task)
        elif spec.label:
            named = [
                spec.label,
                *filter(None, [spec.question_column]),
                *split_by,
                *spec.text,
                *spec.ignore,
                *spec.as_text,
            ]
            self.columns = Columns(Table(path, named, files), files)
            self.task = task or column_key(spec.label)
        elif tasks:
            if spec != TABLE_DEFAULTS:
                logger.warning("Without --label the saved task stays as it is, so --text and the like are not used.")
            self.columns, self.task, self._saved = open_under_task(path, tasks, task, files, labelled=True)
            self.columns.table.require(split_by)
        else:
            raise UserError(f"name the column of {path} to predict with --label")

    def _grown(self, columns: Columns, name: str, dates: DateRules) -> Task | None:
        """The saved task with the table's new labels, if the table goes on with one that can grow."""
        saved, spec = self._saved or self.tasks.get(name), self.spec
        if not self.grows or saved is None or not can_grow(saved) or (spec.label and spec.options):
            return self._saved
        decision = saved["decision"]
        if self._saved is None:
            if spec.type not in (None, decision["type"]) or spec.question not in (None, decision["question"]):
                return None
            old = parse_decision(decision).ids
            described = replace(spec, options=old, type=decision["type"], question=decision["question"])
            saved = task_of_table(columns, described, list(filter(None, [self.recipe.group])), dates)
            if saved["varying"]:
                return None
            saved["decision"] = decision
            saved["columns"]["dates"] = self.tasks[name].get("columns", {}).get("dates") or dates.stored()
        layout = saved["columns"]
        separators = layout["label_separators"] if decision["type"] == "multi_choice" else ""
        return grown(name, saved, option_texts(labels_seen(columns, layout["label"], separators)))

    def read(self, processor: MimirProcessor, *, as_first_release: bool = False) -> tuple[list[Example], Tasks]:
        """The examples, and the model's tasks with those that the file adds, all without calibrations.

        `as_first_release` reads dates as that release did, and logs nothing, to see whether it began an unfinished run.
        """
        dates = DateRules.from_stored(None) if as_first_release else DateRules.for_new_task(self.files)
        group, time = self.recipe.group, self.recipe.time
        tasks = dict(self.tasks)
        if self.columns is None:
            rows = object_rows(self.path, self._objects, tasks, self.task)
            rows = rows if as_first_release else reporting_unread(self.path, rows, [group, time])
            examples = examples_of(self.path, rows, processor, self.task)
            tasks = assign_tasks(examples, tasks)
        else:
            name = str(self.task)
            task = self._grown(self.columns, name, dates)
            if task is not None and self.grows and can_grow(task):
                tasks[name] = task
            if task is None:
                task = tasks[name] = task_of_table(self.columns, self.spec, [group] if group else [], dates)
                if not as_first_release:
                    task["columns"]["dates"] = dates.stored()
            label = task["columns"]["label"]
            if not as_first_release:
                logger.info("Task: %s of %s.", task["decision"]["type"], label)
                report_columns(self.columns.table, task["columns"], {"label": label, "group": group, "time": time})
            examples = examples_of(self.path, table_rows(self.columns, name, task, label), processor, name)

        tasks = {name: task.copy() for name, task in tasks.items()}
        for saved in tasks.values():
            saved.pop("calibration", None)  # it belongs to the weights that training is about to change
        if group:
            set_groups(examples, group)
        if group and not as_first_release:
            for name in {str(example.task) for example in examples}:
                tasks[name]["group"] = group
        if time:
            self._set_times(examples, time, dates)
        for example in examples:
            if example.decision["type"] == "estimate":
                with checking(example.where, RequestError):
                    example.record.decision.label_position(example.label)
        return examples, tasks

    def _set_times(self, examples: Sequence[Example], key: str, dates: DateRules) -> None:
        given = [example.value_at(key) for example in examples]
        values: Sequence[object] = given
        if self.columns is not None:
            values = self.columns.checked_values(key, self.columns.kind(key), dates)
        elif not all(isinstance(value, int | float) for value in given):
            values = read_column(list(map(str, given)), "datetime", f"{self.path}, key {key!r}", "", self.files, dates)
        for example, value, written in zip(examples, values, given):
            if isinstance(value, datetime):
                value = (value - datetime.min).total_seconds()
            if not isinstance(value, int | float):
                raise UserError(f'{example.where}: "{key}" must hold a number or a date in every row, not {written!r}')
            example.time = value


def read_unlabelled(
    path: PathLike, processor: MimirProcessor, name: str, spec: TableTask, files: FileOptions
) -> list[Example]:
    """Rows to be sorted into `spec.options`. Adds that task to the processor's config."""
    if replace(spec, options=(), text=(), question=None, type=None) != TABLE_DEFAULTS or spec.type not in (
        None,
        "choice",
    ):
        raise UserError("without --label, only a choice is learned, and only --options, --text and --question apply")
    task = task_of_options(spec.options, spec.question, "choice")
    if spec.text:
        if not is_table(path, files):
            raise UserError(f"--text names a table's columns, but {path} is not read as a table")
        text = list(map(column_key, spec.text))
        task["columns"] = TableLayout(text=text, fields={}, label="label", label_separators=spec.label_separators)
    tasks = processor.config.tasks = (processor.config.tasks or {}) | {name: task}
    for saved in tasks.values():
        saved.pop("calibration", None)  # it belongs to the weights that training is about to change
    rows = (row._replace(label=None) for row in read_rows(path, tasks, name, files, labelled=False))
    examples = answerable(examples_of(path, rows, processor, name), tasks)
    if other := next(
        (example for example in examples if example.task != name or example.decision != task["decision"]), None
    ):
        raise UserError(f"{other.where}: the row has a decision or task of its own, so --options cannot apply to it")
    if len(examples) < len(spec.options):
        raise UserError(f"{path} has {len(examples)} rows, fewer than the options; `decide --options` needs none")
    if any("label" in example.given for example in examples):
        logger.warning("With --options and no --label, the rows' labels are not used.")
    return examples


def warn_of_unused_options(examples: Sequence[Example], tasks: Tasks, learned: Tasks) -> None:
    """`learned` are the tasks whose options the model keeps from an earlier run, even if they have no rows here."""
    for name, example in {str(example.task): example for example in examples}.items():
        if tasks[name]["decision"].keys() & {"options", "levels", "candidates"}:
            decision = example.record.decision
            used = {index for row in examples if row.task == name for index in decision.label_indices(row.label)}
            earlier = learned.get(name, {"decision": {}})["decision"].get("options", ())
            if unused := [id_ for index, id_ in enumerate(decision.ids) if index not in used and id_ not in earlier]:
                shown = ", ".join(map(repr, unused[:10])) + (", ..." if len(unused) > 10 else "")
                logger.warning("In the task %r, %d options have no examples: %s.", name, len(unused), shown)


def warn_of_oddities(examples: Sequence[Example], tasks: Tasks, question_cap: int) -> None:
    """What is allowed in a training file, but is more often a mistake."""
    if nulls := sum(example.label is None for example in examples):
        logger.info('%d rows have no label, and teach "none applies".', nulls)
    if cut := sum(bool(example.record.question_tokens_cut) for example in examples):
        logger.warning("%d questions are cut to question_cap, %d tokens.", cut, question_cap)
    for name, task in tasks.items():
        if task["decision"].keys() & {"options", "levels", "candidates"}:
            labels = [example.label for example in examples if example.task == name]
            each = (label if isinstance(label, list) else [label] for label in labels)
            uses = Counter(option for options in each for option in options)
            if (once := sum(count == 1 for count in uses.values())) > max(2, uses.total() / 2):
                logger.warning(
                    "In the task %r, %d of the %d different labels occur only once, which leaves little to learn from. "
                    "Is the label an id or free text? For measured numbers, pass --type estimate.",
                    name, once, len(uses),
                )  # fmt: skip
