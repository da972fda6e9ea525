"""The one reader of MIMIR's files: a table, a .txt file with one context a line, or JSON Lines.

A file is opened once, so it may be a pipe. `open_file` gives its cells or objects, from which training may first work
out a task. `rows_of` then makes a Row of each, and `labelled` keeps those that can teach or test a model.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from triptych.decisions.data.answer_columns import ANSWER, written_columns
from triptych.decisions.data.labels import NONE_APPLIES, label_key, read_label, warn_of_unknown
from triptych.decisions.data.rows import NO_LABEL, BadRow, Row
from triptych.decisions.data.table_columns import TableColumns, new_spelling
from triptych.errors import UserError, checking
from triptych.files.column_values import column_kind
from triptych.files.tables import Table, column_key, is_table
from triptych.files.text import PathLike, place, try_objects
from triptych.mimir.extra_wording import named_columns
from triptych.mimir.pipeline_tasks import TableLayout, Task, Tasks, needed_columns
from triptych.mimir.processing_context import RequestError
from triptych.mimir.processing_mimir import MimirProcessor
from triptych.mimir.processing_requests import Request, resolve_request, row_request
from triptych.options import FileOptions

TEXT_COLUMNS = ("text", "context")  # where a table has its texts, for a task that was not learned from a table
RUNNING_TEXT = 20  # characters, on average
NAMED_UNREAD_KEYS = 20

logger = logging.getLogger(__name__)


class Objects(NamedTuple):
    """A file that is no table. Its rows are read lazily."""

    path: PathLike
    rows: Iterable[tuple[int, Mapping[str, object] | ValueError]]  # each with its line


class Roles(NamedTuple):
    """What the user says about a file's rows."""

    task: str | None = None  # of the rows that name none
    text: Sequence[str] = ()  # a table's columns of text, in place of the saved ones
    label: str | None = None  # its column of labels, likewise
    others: Sequence[str] = ()  # columns or keys that the caller reads, such as that of --group
    hidden: Sequence[str] = ()  # columns or keys that hold answers, and are never read
    labelled: bool = False  # whether the labels are read
    is_new: bool = False  # the task is a question that the model has not learned, so the columns that it names are read
    reads_all: bool = False  # the model is for tables, so such a question reads every column


def open_file(path: PathLike, files: FileOptions, required: Sequence[str] = ()) -> TableColumns | Objects:
    """`required` are the columns that it must have if it is a table."""
    if is_table(path, files):
        return TableColumns(Table(path, required, files, likely=TEXT_COLUMNS), files)
    return Objects(path, try_objects(path, files.encoding, "context"))


def check_task(tasks: Tasks, name: str | None) -> None:
    if name is not None and name not in tasks:
        raise UserError(f"this model has no task {name!r}; it has {', '.join(tasks) or 'none'}")


def _named(task: Task, kinds: Mapping[str, str]) -> list[str]:
    return named_columns(task["decision"].get("question") or task["decision"].get("claim", ""), kinds)


def _text_columns(table: TableColumns, names: Sequence[str], has_fields: bool) -> list[str]:
    """The column called text, or else those that hold running text, or else the only one that holds any."""
    if named := [column for column in TEXT_COLUMNS if column in names]:
        return named[:1]
    texts = [name for name in names if table.kind(name) == "text" and not table.identifies_rows(name)]
    cells = {name: list(filter(None, table.cells(name))) for name in texts}
    running = [name for name in texts if sum(map(len, cells[name])) >= RUNNING_TEXT * max(1, len(cells[name]))]
    if not running and not has_fields and len(texts) != 1:
        raise UserError(f"it is not clear which columns of {table.path} to read; name them with --text")
    return running if running or has_fields else texts


def _choose_columns(table: TableColumns, task: Task, roles: Roles) -> None:
    """Fills in the layout of a task that was not learned from a table."""
    layout = task["columns"]
    answers = {*map(column_key, roles.hidden), layout["label"] if roles.labelled else None}
    names = [name for name in table.names if name not in answers and not written_columns(table.table.columns, name)]
    kinds = {name: table.kind(name) for name in names} if roles.is_new else {}
    if roles.reads_all:
        known = [name for name in kinds if all(table.is_known_beforehand(name, label) for label in roles.hidden)]
        layout["fields"] = {name: kinds[name] for name in known if not table.identifies_rows(name)}
        return
    named = _named(task, kinds)
    layout["text"] = layout["text"] or _text_columns(table, names, bool(named))
    # As a number, 7% would become 0.07, and a question about "over 5%" could not be compared with it.
    fields = [name for name in named if name not in layout["text"]]
    layout["fields"] = {name: "text" if "%" in "".join(table.cells(name)) else kinds[name] for name in fields}


def open_for_task(
    path: PathLike, tasks: Tasks, roles: Roles, files: FileOptions
) -> tuple[TableColumns | Objects, Tasks]:
    """Opens a file of rows for saved tasks. For a table, also gives its one task, with a layout that fits the table."""
    if not is_table(path, files):
        if roles.text:
            raise UserError(f"--text names a table's columns, but {path} is not read as a table")
        if roles.label not in (None, "label"):
            logger.warning('--label names a table\'s column, so it is not used: %s has them under "label".', path)
        return open_file(path, files), tasks
    if roles.task is None and len(tasks) != 1:
        known = f"name one with --task: {', '.join(tasks)}" if tasks else "train it, or give it JSON Lines requests"
        raise UserError(f"a table needs a saved task, and this model has {len(tasks)}; {known}")
    check_task(tasks, name := roles.task or next(iter(tasks)))
    task = tasks[name].copy()
    plain = TableLayout(text=[], fields={}, label="label", label_separators="|;,", spelling=new_spelling(files))
    layout = task["columns"] = task.get("columns", plain).copy()
    layout["text"] = list(map(column_key, roles.text)) or layout["text"]
    layout["label"] = column_key(roles.label or layout["label"])
    table = open_file(path, files, [*needed_columns(layout), *([layout["label"]] if roles.labelled else [])])
    if isinstance(table, TableColumns) and "columns" not in tasks[name]:
        _choose_columns(table, task, roles)
    if task["varying"] and "wording" not in layout:
        raise UserError(f"each row of the task {name!r} has its own {task['varying'][0]}, so give it JSON Lines")
    return table, {name: task}


def _report_columns(table: TableColumns, layout: TableLayout, others: Mapping[str, str | None]) -> None:
    """Says what each column is used for, and which are not used. `others` maps a column to its role."""
    roles = dict.fromkeys(layout["text"], "passage")
    roles |= {name: f"{kind} field" for name, kind in layout["fields"].items()}
    for name, role in ({layout.get("wording", ""): "wording"} | dict(others) | {"id": "id"}).items():
        if role and name in table.names:
            roles.setdefault(name, role)
    unused = [name for name in table.names if name not in roles]
    used = ", ".join(f"{name} ({role})" for name, role in roles.items())
    logger.info("Columns of %s: %s.%s", table.path, used, f" Not used: {', '.join(unused)}." if unused else "")


def _row(
    processor: MimirProcessor, request: Request, label: object, path: PathLike, line: int, given: Mapping[str, object]
) -> Row | BadRow:
    try:
        record = processor.record(request.context, request.decision, request.task)
    except RequestError as error:
        return BadRow(line, given, f"{place(path, line)}: {error}")
    return Row(record, request.decision, request.task, label, path, line, given, request.context)


def _table_rows(
    table: TableColumns, processor: MimirProcessor, name: str, task: Task, roles: Roles
) -> Iterator[Row | BadRow]:
    layout = task["columns"]
    others = dict.fromkeys(map(column_key, roles.others), "for the split")
    others |= dict.fromkeys(map(column_key, roles.hidden), "label")
    _report_columns(table, layout, {layout["label"]: "label" if roles.labelled else None} | others)
    kinds = dict.fromkeys(needed_columns(layout), "text") | layout["fields"]
    values = {column: table.read(column, kind, layout["spelling"]).values for column, kind in kinds.items()}
    labels = table.labels(task) if roles.labelled else [NO_LABEL] * len(table.rows)
    for index, (line, cells) in enumerate(table.rows):
        row = {column: by_row[index] for column, by_row in values.items()}
        read = [*row.items(), (layout["label"], labels[index])]
        if isinstance(cells, ValueError):
            yield BadRow(line, {}, str(cells))
        elif faults := [f"{table.where(line, key)}: {value}" for key, value in read if isinstance(value, ValueError)]:
            yield BadRow(line, cells, faults[0])
        else:
            yield _row(processor, row_request(row, name, task), labels[index], table.path, line, cells)


def _object_rows(file: Objects, processor: MimirProcessor, tasks: Tasks, roles: Roles) -> Iterator[Row | BadRow]:
    known = {*roles.others, *roles.hidden}
    for line, given in file.rows:
        if isinstance(given, ValueError):
            yield BadRow(line, {}, str(given))
            continue
        try:
            request = resolve_request(given, tasks, roles.task)
        except RequestError as error:
            yield BadRow(line, given, f"{place(file.path, line)}: {error}")
            continue
        if roles.is_new and request.task == roles.task and request.unread and isinstance(request.context, str):
            keys = set(request.unread) - {*roles.hidden, *written_columns(list(given), ANSWER).values()}
            kinds = {key: column_kind([str(given[key])]) for key in given if key in keys}
            if state := {key: given[key] for key in _named(tasks[str(roles.task)], kinds)}:
                request = request._replace(context={"passages": [request.context], "state": state})
                known |= state.keys()
        for key in request.unread:
            if key not in known and len(known) < NAMED_UNREAD_KEYS:
                known.add(key)
                logger.warning("%s: the key %r is not used; only the context is read.", place(file.path, line), key)
        label = written_label(given, tasks.get(request.task or "")) if roles.labelled else NO_LABEL
        yield _row(processor, request, label, file.path, line, given)


def label_column(task: Task | None) -> str:
    return task["columns"]["label"] if task and "columns" in task else "label"


def written_label(given: Mapping[str, object], task: Task | None) -> object:
    """In a row of a table that was saved as JSON, null is an empty cell. Under "label", it is "none applies"."""
    if "label" in given:
        return given["label"]
    cell = given.get(label_column(task))
    return NO_LABEL if cell is None else cell


def rows_of(
    file: TableColumns | Objects, processor: MimirProcessor, tasks: Tasks, roles: Roles
) -> Iterator[Row | BadRow]:
    """For a table, `tasks` holds just the table's task. Labels are as the file writes them."""
    if isinstance(file, Objects):
        return _object_rows(file, processor, tasks, roles)
    return _table_rows(file, processor, *next(iter(tasks.items())), roles)


def read_rows(path: PathLike, processor: MimirProcessor, roles: Roles, files: FileOptions) -> Iterator[Row | BadRow]:
    """The rows of a file, under the processor's saved tasks."""
    file, tasks = open_for_task(path, processor.tasks, roles, files)
    return rows_of(file, processor, tasks, roles)


def _left_out(rows: Sequence[Row], unwanted: Sequence[bool], what: str, path: PathLike) -> list[Row]:
    if all(unwanted):
        raise UserError(f"every row of {path} has {what}" if rows else f"{path} has no rows")
    if any(unwanted):
        example = rows[unwanted.index(True)]
        logger.warning("Left out %d rows that have %s; one is %s.", sum(unwanted), what, example.where)
    return [row for row, is_unwanted in zip(rows, unwanted) if not is_unwanted]


def checked(read: Iterable[Row | BadRow]) -> list[Row]:
    """Raises at the first row that is wrong."""
    rows = []
    for row in read:
        if isinstance(row, BadRow):
            raise UserError(row.error)
        rows.append(row)
    return rows


def answerable(rows: Sequence[Row], tasks: Tasks, path: PathLike) -> list[Row]:
    """Without the rows that `decide` would refuse as empty."""
    return _left_out(rows, [row.prepared.is_blank(tasks) for row in rows], "an empty context", path)


def labelled(read: Iterable[Row | BadRow], path: PathLike, *, to_measure: bool = False) -> list[Row]:
    """The rows that have a label, each with that label as its decision spells it.

    A row that is `to_measure` a model may have a label that the model lacks, unless it lists its own options.
    """
    rows = checked(read)
    for row in rows:
        with checking(row.where, RequestError):
            row.label = read_label(row.record.decision, row.label, to_measure and "decision" not in row.given)
    what = f'no label (where no option fits, write "{NONE_APPLIES}")'
    rows = _left_out(rows, [row.label is NO_LABEL for row in rows], what, path)
    warn_of_unknown(rows, path)
    return rows


def read_labelled(path: PathLike, processor: MimirProcessor, roles: Roles, files: FileOptions) -> list[Row]:
    """The rows that can measure a model."""
    rows = labelled(read_rows(path, processor, roles._replace(labelled=True), files), path, to_measure=True)
    return answerable(rows, processor.tasks, path)


def set_groups(rows: Iterable[Row], key: str) -> None:
    """A row with an empty cell there is a group of its own."""
    for row in rows:
        if (value := row.value_at(key)) is None:
            raise UserError(f'{row.where}: the row has no "{key}" to group by')
        row.group = label_key(value) or None
