"""The rows of an Excel workbook's sheet."""

import io
import logging
from collections import defaultdict
from collections.abc import Iterator

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum

from triptych.errors import UserError
from triptych.files.cells import Row, to_cell
from triptych.files.text import PathLike, open_bytes

logger = logging.getLogger(__name__)


def _chosen_sheet(workbook: CalamineWorkbook, path: PathLike, wanted: str | None) -> CalamineSheet:
    names = [sheet.name for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    for name in names:
        if wanted is not None and name.casefold() == wanted.casefold():  # Excel itself ignores the case
            return workbook.get_sheet_by_name(name)
    filled = [sheet for sheet in map(workbook.get_sheet_by_name, names) if sheet.start is not None]
    if not filled:
        raise UserError(f"{path} is empty")
    if len(filled) > 1:
        problem = "has several sheets" if wanted is None else f"has no sheet {wanted!r}"
        raise UserError(f"{path} {problem}; choose one with --sheet: {', '.join(repr(s.name) for s in filled)}")
    if wanted is not None:  # one --sheet serves all of a command's files, so it may be meant for another
        logger.warning("%s has no sheet %r, so its only sheet, %r, is read.", path, wanted, filled[0].name)
    return filled[0]


def workbook_rows(path: PathLike, sheet_name: str | None) -> Iterator[Row]:
    """Each row that is not empty, with the number that Excel shows beside it."""
    with open_bytes(path) as file:
        content = io.BytesIO(file.read())  # the library must seek, which a pipe cannot
    try:
        with CalamineWorkbook.from_filelike(content) as workbook:
            sheet = _chosen_sheet(workbook, path, sheet_name)
    except CalamineError as error:
        raise UserError(f"{path} is damaged, too large, locked by a password, or not a workbook ({error})") from None
    if sheet.start is None:
        return

    # A cell that is merged down several rows shows its value for all of them, but only the top row stores it.
    merges_by_top_row = defaultdict(list)
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
        merges_by_top_row[top].append((column - sheet.start[1], bottom))
    merged: dict[int, tuple[str, int]] = {}  # by column: the value, and the last row that it covers

    for index, values in enumerate(sheet.iter_rows()):  # from the sheet's first row, but its first filled column
        cells = list(map(to_cell, values))
        for column, bottom in merges_by_top_row.get(index, ()):
            if 0 <= column < len(cells):
                merged[column] = cells[column], bottom
        if any(cells):
            for column, (value, bottom) in merged.items():
                if index <= bottom:
                    cells[column] = value
            yield index + 1, cells
