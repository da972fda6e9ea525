"""`ask --label`: the cells of a file that someone has filled in, or has corrected."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from triptych.decisions.data.answer_columns import ANSWER, is_models_own, written_columns
from triptych.decisions.data.labels import YES_NO, as_list, is_blank, label_key, new_options, read_label, split_labels
from triptych.decisions.data.reading import open_file
from triptych.decisions.data.rows import NO_LABEL, Row
from triptych.decisions.data.table_tasks import MANY_NUMBERS
from triptych.decisions.settings import Asking
from triptych.errors import UserError, checking
from triptych.files.column_values import column_kind, parse_number
from triptych.files.tables import column_key
from triptych.files.text import PathLike, place
from triptych.mimir.processing_context import RequestError
from triptych.options import FileOptions

SEPARATORS = "|;,"
LISTING_TYPES = (None, "choice", "multi_choice", "rank")  # their options can be taken from the labels
ACCEPTED_FACTOR = 2  # so many of the model's answers are learned for each one that was corrected

logger = logging.getLogger(__name__)


def _several(written: object) -> Sequence[object]:
    return split_labels(written, SEPARATORS) if isinstance(written, str) else as_list(written)


def _label(row: Row, column: str) -> object:
    if (written := row.value_at(column)) and row.decision["type"] in ("multi_choice", "rank"):
        written = _several(written)
    with checking(f"{row.where}, column {column!r}", RequestError):
        return NO_LABEL if written is None else read_label(row.record.decision, written)


def with_examples(asking: Asking, name: str | None, path: PathLike, files: FileOptions) -> Asking:
    """Checks the column of labels, and takes the options from it if none are given.

    A question that has a name knows its own column again, in a file that `--out` wrote.
    """
    if asking.label is None and name is None:
        return asking
    file = open_file(path, files, [asking.label] if asking.label else [])
    rows = {line: cells for line, cells in file.rows if isinstance(cells, Mapping)}
    names = list(dict.fromkeys(key for cells in rows.values() for key in cells))
    if (label := name if name and written_columns(names, name) else asking.label) is None:
        return asking
    if (column := label if label in names else column_key(label)) not in names:
        raise UserError(f"no row of {path} has {label!r}")
    filled = {line: cells[column] for line, cells in rows.items() if cells.get(column) is not None}
    written = [(label_key(value), place(path, line)) for line, value in filled.items() if not is_blank(value)]
    if asking.type in ("multi_choice", "rank"):
        written = [(label_key(one), place(path, line)) for line, value in filled.items() for one in _several(value)]
    is_yes_no = asking.type is None and all(value.casefold() in YES_NO for value, _ in written)
    if asking.options or asking.options_file or asking.levels or is_yes_no or asking.type not in LISTING_TYPES:
        return replace(asking, label=column)
    options = new_options(written)
    if not asking.type and len(options) > MANY_NUMBERS and column_kind(options) == "number":
        raise UserError(f"{column!r} holds numbers, which `triptych mimir train` learns; or pass --type choice")
    logger.info("The options are the %d labels in the column %r. --options names others.", len(options), column)
    return replace(asking, label=column, options=dict.fromkeys(options, ""))


def take_examples(rows: Sequence[Row], column: str) -> None:
    """Gives the rows their labels.

    Corrections alone would teach that the model is always wrong. So its surest answers above the last correction, which
    were probably seen and left standing, are learned too. Those rows are still answered again.
    """
    standing, corrected = list[tuple[Row, float]](), list[int]()
    for row in rows:
        ours = {role: row.given[name] for role, name in written_columns(list(row.given), column).items()}
        row.is_hard = (by := str(ours.get("answered_by"))).startswith(("model", "person"))
        if is_models_own(ours.get(ANSWER), by):
            standing.append((row, parse_number(str(ours["confidence"]).replace(",", "."), ".") or 0.0))
        else:
            row.teach(_label(row, column), by if by in ("teacher", "person") else "file")
            corrected += [row.line] if row.answered_by and by.startswith("model") else []
    logger.info("Learning from %d cells in the column %r.", sum(bool(row.answered_by) for row in rows), column)
    seen = [pair for pair in standing if corrected and pair[0].line < corrected[-1]]
    for row, _ in sorted(seen, key=lambda pair: -pair[1])[: ACCEPTED_FACTOR * len(corrected)]:
        row.label = _label(row, column)
