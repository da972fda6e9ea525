"""The requests in a user's file: a table, a .txt file with one context a line, or JSON Lines."""

import logging
from collections.abc import Iterable, Iterator, Mapping

from triptych.decisions.table_rows import NO_LABEL, Columns, Row, report_columns, table_rows
from triptych.errors import UserError
from triptych.files.tables import Table, is_table
from triptych.files.text import PathLike, format_suffix, place, read_lines, try_json_lines
from triptych.mimir.errors import RequestError
from triptych.mimir.resolving import resolve_request
from triptych.mimir.tasks import TableLayout, Task, Tasks, needed_columns
from triptych.options import FileOptions

TEXT_COLUMNS = ("text", "context")  # where a table has its texts, for a task that was not learned from a table
NAMED_UNREAD_KEYS = 20

logger = logging.getLogger(__name__)


def require_task(tasks: Tasks, name: str) -> Task:
    if name not in tasks:
        raise UserError(f"this model has no task {name!r}; it has {', '.join(tasks) or 'none'}")
    return tasks[name]


def open_under_task(
    path: PathLike, tasks: Tasks, name: str | None, files: FileOptions, *, labelled: bool, label: str | None = None
) -> tuple[Columns, str, Task]:
    """Opens a table for a saved task. Returns it, the task's name, and the task with a layout for this table."""
    if name is None and len(tasks) != 1:
        known = f"name one with --task: {', '.join(tasks)}" if tasks else "train it, or give it JSON Lines requests"
        raise UserError(f"a table needs a saved task, and this model has {len(tasks)}; {known}")
    name = name or next(iter(tasks))
    task = require_task(tasks, name).copy()
    if "columns" in task:
        layout = task["columns"].copy()
        layout["label"] = label or layout["label"]
        table = Table(path, [*needed_columns(layout), *([layout["label"]] if labelled else [])], files)
    else:
        table = Table(path, [label or "label"] if labelled else [], files, likely=TEXT_COLUMNS)
        text = [column for column in TEXT_COLUMNS if column in table.columns][:1]
        if task["varying"] or not text:
            raise UserError(
                f"the task {name!r} was not learned from a table; give JSON Lines, or a table with a text column"
            )
        layout = TableLayout(text=text, fields={}, label=label or "label", label_separators="|;,")
    task["columns"] = layout
    return Columns(table, files), name, task


def read_objects(path: PathLike, files: FileOptions) -> Iterator[tuple[int, Mapping[str, object] | ValueError]]:
    """The lines of a file that is no table, each as an object, or as what is wrong with it."""
    if format_suffix(path) != ".txt":
        return try_json_lines(path, files.encoding)
    lines = enumerate(read_lines(path, files.encoding), 1)
    return ((line, {"context": text.strip()}) for line, text in lines if text.strip())


def object_rows(
    path: PathLike, objects: Iterable[tuple[int, Mapping[str, object] | ValueError]], tasks: Tasks, task: str | None
) -> Iterator[Row]:
    for line, given in objects:
        if isinstance(given, ValueError):
            yield Row(line, given, {})
            continue
        try:
            yield Row(line, resolve_request(given, tasks, task), given, given.get("label", NO_LABEL))
        except RequestError as error:
            yield Row(line, UserError(f"{place(path, line)}: {error}"), given)


def reporting_unread(path: PathLike, rows: Iterable[Row], used: Iterable[str | None]) -> Iterator[Row]:
    """Passes the rows on, and names each key that plays no part when it first appears."""
    known = set(used)
    for row in rows:
        for key in () if isinstance(row.request, ValueError) else row.request.unread:
            if key not in known and len(known) < NAMED_UNREAD_KEYS:
                known.add(key)
                logger.warning(
                    "%s: the key %r is not used; the model reads only the context.", place(path, row.line), key
                )
        yield row


def read_rows(
    path: PathLike,
    tasks: Tasks,
    task: str | None,
    files: FileOptions,
    *,
    labelled: bool,
    label: str | None = None,
    group: str | None = None,
) -> Iterator[Row]:
    """`task` is the task of rows that name none. The caller reads the `group` column, so it counts as used."""
    if is_table(path, files):
        columns, name, saved = open_under_task(path, tasks, task, files, labelled=labelled, label=label)
        label = saved["columns"]["label"] if labelled else None
        report_columns(columns.table, saved["columns"], {"label": label, "group": group})
        return table_rows(columns, name, saved, label)
    if label not in (None, "label"):
        logger.warning('--label names a table\'s column, so it is not used: %s has its labels under "label".', path)
    return reporting_unread(path, object_rows(path, read_objects(path, files), tasks, task), [group])
