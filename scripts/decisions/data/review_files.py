"""Writes rows for a person to go through: as CSV, as a workbook, or as JSON Lines.

The rows hold other people's words, and a spreadsheet runs a cell that looks like a formula. A workbook can mark a cell
as text. CSV cannot, so there such a cell gets an apostrophe in front, which our reader takes off again.
"""

import csv
import io
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path

from triptych.errors import UserError
from triptych.files.cells import NumberCell, escape_for_workbook, escape_formula, read_cell, to_cell
from triptych.files.text import WORKBOOK_SUFFIX, PathLike
from triptych.files.writing import check_report, replacing_file

TABLE_SUFFIXES = (".csv", WORKBOOK_SUFFIX, ".tsv")
SUFFIXES = (*TABLE_SUFFIXES, ".jsonl")
LONGEST_WORKBOOK_CELL = 32_767  # characters; Excel's limit
LARGEST_NUMBER = 1e15  # Excel keeps 15 digits, so a longer id is stored as text

Table = Sequence[Sequence[object]]

logger = logging.getLogger(__name__)


def check_review_file(path: PathLike, source: PathLike, overwrite: bool, suffixes: Sequence[str] = SUFFIXES) -> None:
    """Refuses, before any long work, a file that cannot take rows from the file `source`."""
    if Path(path).suffix.lower() not in suffixes:
        raise UserError(f"cannot write {path}: for the rows of {source}, its name must end in {' or '.join(suffixes)}")
    check_report(path, [source], overwrite)


def spelled(value: object) -> str:
    """A value as a table would spell it, with a bar between several labels."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "|".join(value)
    return value if isinstance(value, str) else to_cell(value)


def guarded(value: object, suffix: str) -> object:
    """The cell that no spreadsheet runs, and that our reader turns back into the value."""
    if not isinstance(value, str | list):
        return value
    text = spelled(value)
    return text if suffix == WORKBOOK_SUFFIX and read_cell(text) == text else escape_formula(text)


def _write_workbook(draft: Path, table: Table, path: PathLike) -> None:
    from openpyxl import Workbook  # slow to import, and rarely needed

    workbook, cut = Workbook(), 0
    sheet = workbook.active
    sheet.freeze_panes = "A2"
    for row_number, row in enumerate(table, 1):
        for column_number, value in enumerate(row, 1):
            cell = sheet.cell(row_number, column_number)
            if isinstance(value, bool | date | time | timedelta) and not getattr(value, "tzinfo", None):
                cell.value = value
                continue
            if isinstance(value, NumberCell | int | float | Decimal) and abs(float(str(value))) < LARGEST_NUMBER:
                cell.value = float(value)
                continue
            cell.number_format = "@"  # text, also for what is typed there later, such as the label 007
            if text := escape_for_workbook(spelled(value)):
                cut += len(text) > LONGEST_WORKBOOK_CELL
                cell.value = text[:LONGEST_WORKBOOK_CELL]
                cell.data_type = "s"  # openpyxl has just taken a text that starts with = for a formula
    workbook.save(packed := io.BytesIO())  # after a failed write, openpyxl leaves its archive to fail again on exit
    draft.write_bytes(packed.getvalue())
    if cut:
        logger.warning("%s: %d cells are cut to a workbook's longest. The other formats keep them whole.", path, cut)


def write_table(draft: Path, table: Table, path: PathLike) -> None:
    """Writes the draft of the file at `path`. The cells are `guarded` already."""
    if (suffix := Path(path).suffix.lower()) == WORKBOOK_SUFFIX:
        return _write_workbook(draft, table, path)
    # Without a byte-order mark, Excel reads the file in the system's own encoding.
    with draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        cells = ([c if type(c) is int or (type(c) is float and c % 1) else spelled(c) for c in row] for row in table)
        csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",", quoting=csv.QUOTE_NONNUMERIC).writerows(cells)


def without_nan(row: Mapping[str, object]) -> dict[str, object]:
    """pandas and Python write a missing value as NaN, which is not JSON. It becomes None, at any depth."""
    parsed = json.loads(json.dumps(row, default=to_cell), parse_constant=lambda _: None)
    return {name: value if isinstance(value, str) else parsed[name] for name, value in row.items()}


def write_rows(draft: Path, rows: Iterable[Mapping[str, object]], path: PathLike, first: Sequence[str] = ()) -> None:
    """The suffix chooses the format. A table has the `first` columns, and then every other key of the rows."""
    suffix, rows = Path(path).suffix.lower(), list(map(without_nan, rows))
    if suffix not in TABLE_SUFFIXES:
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        draft.write_bytes("".join(lines).encode(errors="backslashreplace"))
        return
    header = list(dict.fromkeys([*first, *(name for row in rows for name in row)]))
    table: Table = [header, *(list(map(row.get, header)) for row in rows)]
    write_table(draft, [[guarded(value, suffix) for value in row] for row in table], path)


def write_review_file(path: PathLike, rows: Sequence[Mapping[str, object]], first_columns: Sequence[str] = ()) -> None:
    with replacing_file(path) as draft:
        write_rows(draft, rows, path, first_columns)
