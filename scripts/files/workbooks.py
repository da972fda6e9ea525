"""Reads the rows of an Excel workbook's sheet, and writes a copy with further cells.

A workbook is a zip file of XML. It is read here one cell at a time, so that memory follows the filled cells and a limit
can stop the work. The libraries lay out the whole rectangle, copy a shared text into each cell, or lose merged cells.
"""

import logging
import posixpath
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from lxml import etree
from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format, is_timedelta_format
from openpyxl.utils.cell import coordinate_to_tuple, get_column_letter
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel, from_ISO8601
from openpyxl.utils.escape import unescape

from triptych.errors import UserError
from triptych.files.archives import DAMAGE, check_unpacked_size
from triptych.files.cells import BYTES_A_CELL, Row, escape_for_workbook, to_cell
from triptych.files.text import PathLike, open_seekable, too_large, unpacked_limit

LAST_DAY = 2_958_465  # 31 December 9999, as Excel counts days

Element: TypeAlias = Any  # lxml has no type annotations
Merges: TypeAlias = dict[int, list[tuple[int, int]]]  # by a merged range's top row: its column and its bottom row

logger = logging.getLogger(__name__)


class _Sheet(NamedTuple):
    name: str
    part: str
    is_hidden: bool


def _text(element: Element) -> str:
    """A text may be in several runs, one for each font. `rPh` holds a guide to its pronunciation, and is left out."""
    runs = (run.text or "" for run in element.iter("{*}t") if not run.getparent().tag.endswith("rPh"))
    return unescape("".join(runs))


class _Workbook:
    def __init__(self, archive: zipfile.ZipFile, path: PathLike, limit: int) -> None:
        self._archive = archive
        parts = check_unpacked_size(archive, path, limit)
        self.parts = {part.filename.replace("\\", "/").lower(): part for part in parts}
        [book] = self._links("", "officeDocument").values()
        worksheets = self._links(book, "worksheet")  # a chart's sheet is none
        self.sheets = [
            _Sheet(sheet.get("name", ""), worksheets[link], sheet.get("state", "visible") != "visible")
            for sheet in self._elements(book, "sheet")
            for key, link in sheet.items()
            if key.endswith("}id") and link in worksheets
        ]
        counts_from_1904 = any(each.get("date1904") in ("1", "true") for each in self._elements(book, "workbookPr"))
        self._epoch = MAC_EPOCH if counts_from_1904 else WINDOWS_EPOCH
        self._texts = [
            _text(si) for part in self._links(book, "sharedStrings").values() for si in self._elements(part, "si")
        ]
        self._date_styles: dict[str, bool] = {}  # a style that shows a number as a time, and whether as a duration
        for part in self._links(book, "styles").values():
            self._read_styles(part)

    def _elements(self, part: str, *tags: str) -> Iterator[Element]:
        """Each is freed when the next is asked for. lxml itself refuses a text of over ten million bytes."""
        with self._archive.open(self.parts[part.lower()]) as file:
            for _, element in etree.iterparse(file, tag=[f"{{*}}{tag}" for tag in tags], resolve_entities=False):
                yield element
                element.clear()
                while element.getprevious() is not None:
                    del element.getparent()[0]

    def _links(self, part: str, kind: str) -> dict[str, str]:
        """The parts of one kind that `part` refers to, by the id of the reference."""
        folder, name = posixpath.split(part)
        targets = {
            link.get("Id"): posixpath.normpath(posixpath.join("/", folder, link.get("Target", ""))).lstrip("/")
            for link in self._elements(posixpath.join(folder, "_rels", f"{name}.rels"), "Relationship")
            if link.get("Type", "").endswith(f"/{kind}")
        }
        # Some writers refer to shared texts or styles that they leave out.
        return {key: target for key, target in targets.items() if kind == "worksheet" or target.lower() in self.parts}

    def _read_styles(self, part: str) -> None:
        formats = {str(number): code for number, code in BUILTIN_FORMATS.items()}
        styles = []
        for element in self._elements(part, "numFmt", "xf"):
            if element.getparent().tag.endswith("numFmts"):
                formats[element.get("numFmtId")] = element.get("formatCode")
            elif element.getparent().tag.endswith("cellXfs"):
                styles.append(formats.get(element.get("numFmtId")))
        kinds = {code: is_timedelta_format(code) for code in set(styles) if is_date_format(code)}
        self._date_styles = {str(style): kinds[code] for style, code in enumerate(styles) if code in kinds}

    def _value(self, cell: Element) -> object:
        """A formula has the result that was last saved with it."""
        kind = cell.get("t", "n")
        if kind == "inlineStr":
            return _text(cell)
        stored = next((child.text for child in cell.iterchildren("{*}v")), None)
        if not stored:
            return None
        if kind == "s":
            return self._texts[int(stored)]
        if kind == "b":
            return stored not in ("0", "false")
        if kind == "d":
            return from_ISO8601(stored)
        if kind != "n":  # a formula's text, or an error such as #N/A
            return unescape(stored)
        number, is_duration = float(stored), self._date_styles.get(cell.get("s", "0"))
        if is_duration is None or abs(number) > LAST_DAY or (number < 0 and not is_duration):
            return number
        return from_excel(number, self._epoch, is_duration)

    def cells(self, sheet: _Sheet, merges: Merges) -> Iterator[tuple[int, int, object]]:
        """The row, the column and the value of each filled cell. `merges` is filled last, as the file lists it last."""
        row, column = 1, 0  # a cell or a row that does not state its place follows the one before
        for element in self._elements(sheet.part, "c", "row", "mergeCell"):
            if element.tag.endswith("c"):
                place = element.get("r")
                row, column = (
                    coordinate_to_tuple(place) if place else (int(element.getparent().get("r", row)), column + 1)
                )
                if (value := self._value(element)) is not None and (not isinstance(value, str) or value.strip()):
                    yield row, column, value
            elif element.tag.endswith("row"):
                row, column = int(element.get("r", row)) + 1, 0
            else:
                corners = [coordinate_to_tuple(corner) for corner in element.get("ref", "").split(":")]
                merges[corners[0][0]].append((corners[0][1], corners[-1][0]))


def _chosen_sheet(workbook: _Workbook, path: PathLike, wanted: str | None) -> _Sheet:
    for sheet in workbook.sheets:
        if wanted is not None and sheet.name.casefold() == wanted.casefold():  # Excel itself ignores the case
            return sheet
    filled = [sheet for sheet in workbook.sheets if next(workbook.cells(sheet, defaultdict(list)), None)]
    shown = [sheet for sheet in filled if not sheet.is_hidden] or filled
    if not shown:
        raise UserError(f"{path} is empty")
    if len(shown) > 1:
        problem = "has several sheets" if wanted is None else f"has no sheet {wanted!r}"
        raise UserError(f"{path} {problem}; choose one with --sheet: {', '.join(repr(s.name) for s in shown)}")
    if wanted is not None:  # one --sheet serves all of a command's files, so it may be meant for another
        logger.warning("%s has no sheet %r, so its only sheet, %r, is read.", path, wanted, shown[0].name)
    if hidden := [repr(sheet.name) for sheet in filled if sheet not in shown]:
        logger.warning("%s: hidden sheets are left out, unless --sheet names one: %s.", path, ", ".join(hidden))
    return shown[0]


def _filled_rows(workbook: _Workbook, sheet: _Sheet, path: PathLike, limit: int) -> tuple[dict[int, list[object]], int]:
    """The values of each row that has any, by its number and from column A on, and the first filled column."""
    rows: dict[int, list[object]] = defaultdict(list)
    merges: Merges = defaultdict(list)
    columns: set[int] = set()
    width = characters = 0

    def put(row: int, column: int, value: object) -> None:
        nonlocal width, characters
        values, width = rows[row], max(width, column)
        values.extend([None] * (column - len(values)))
        values[column - 1] = value
        columns.add(column)
        characters += len(value) if isinstance(value, str) else 0
        if characters + BYTES_A_CELL * width * len(rows) > limit:
            raise too_large(path, limit, f" by row {row:,}; its cells reach column {get_column_letter(width)}")

    for cell in workbook.cells(sheet, merges):
        put(*cell)
    # A cell that is merged down several rows shows its value for all of them, but only the top row stores it.
    merged: dict[int, tuple[object, int]] = {}  # by column: the value, and the last row that it covers
    for row in sorted(rows):
        merged = {column: (value, bottom) for column, (value, bottom) in merged.items() if row <= bottom}
        for column, (value, _) in merged.items():
            put(row, column, value)
        merged |= {
            column: (rows[row][column - 1], bottom)
            for column, bottom in merges.get(row, ())
            if column <= len(rows[row])
        }
    return rows, min(columns, default=1)


def workbook_values(path: PathLike, sheet_name: str | None) -> Iterator[tuple[int, list[object]]]:
    """Each row that is not empty, with the number that Excel shows beside it, from the sheet's first filled column."""
    limit = unpacked_limit(path)
    with open_seekable(path) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                workbook = _Workbook(archive, path, limit)
                rows, first_column = _filled_rows(workbook, _chosen_sheet(workbook, path, sheet_name), path, limit)
        except UserError:
            raise
        except (*DAMAGE, etree.LxmlError, IndexError, OverflowError) as error:
            raise UserError(
                f"{path} is damaged, too large, locked by a password, or not a workbook ({error})"
            ) from None
    width = max(map(len, rows.values()), default=0)
    for number in sorted(rows):
        values = rows.pop(number)
        yield number, [*values[first_column - 1 :], *[None] * (width - len(values))]


def workbook_rows(path: PathLike, sheet_name: str | None) -> Iterator[Row]:
    return ((number, list(map(to_cell, values))) for number, values in workbook_values(path, sheet_name))


def _new_cell(row: Element, place: str, value: object) -> Element:
    space = row.tag.removesuffix("row")
    cell = row.makeelement(f"{space}c", r=place)
    if isinstance(value, float):
        etree.SubElement(cell, f"{space}v").text = repr(value)
    elif value:
        cell.set("t", "inlineStr")
        etree.SubElement(etree.SubElement(cell, f"{space}is"), f"{space}t").text = escape_for_workbook(str(value))
    return cell


def _set_cells(sheet: Element, edits: Mapping[int, Mapping[int, object]], filled: range) -> None:
    rows: dict[int, tuple[Element, dict[int, Element]]] = {}  # by its number: a row, and its cells by their column
    number = 0
    for row in sheet.iter("{*}row"):
        number, column = int(row.get("r", number + 1)), 0
        rows[number] = row, {}
        for cell in row.iterchildren("{*}c"):
            column = coordinate_to_tuple(cell.get("r"))[1] if cell.get("r") else column + 1
            rows[number][1][column] = cell
    # A formula that shows nothing is no filled cell, but it must not be replaced.
    last = max(column for _, cells in rows.values() for column, cell in cells.items() if len(cell))
    for number, values in edits.items():
        row, cells = rows[number]
        for index, value in values.items():
            column = filled[index] if index < len(filled) else last + 1 + index - len(filled)
            cells[column] = _new_cell(row, f"{get_column_letter(column)}{number}", value)
        row[:] = [cells[column] for column in sorted(cells)]
        row.attrib.pop("spans", None)
    width = max(max(cells, default=1) for _, cells in rows.values())
    for size in sheet.iterchildren("{*}dimension"):
        size.set("ref", f"A1:{get_column_letter(width)}{max(rows)}")


def copy_workbook(path: PathLike, sheet_name: str | None, edits: Mapping[int, Mapping[int, object]], to: Path) -> None:
    """`edits` has numbers and texts, by row and by their place in a row of `workbook_values`, or past its end.

    Only the sheet's own XML is changed. openpyxl would lose the charts, and the saved result of every formula.
    """
    with open_seekable(path) as file, zipfile.ZipFile(file) as archive, zipfile.ZipFile(to, "w") as copy:
        workbook = _Workbook(archive, path, unpacked_limit(path))
        sheet = _chosen_sheet(workbook, path, sheet_name)
        columns = {column for _, column, _ in workbook.cells(sheet, defaultdict(list))}
        for part in archive.infolist():
            entry = zipfile.ZipInfo(part.filename, part.date_time)
            entry.compress_type = zipfile.ZIP_DEFLATED
            with archive.open(part) as old, copy.open(entry, "w") as new:
                if part is workbook.parts[sheet.part.lower()]:
                    tree = etree.parse(old, etree.XMLParser(resolve_entities=False))
                    _set_cells(tree.getroot(), edits, range(min(columns), max(columns) + 1))
                    tree.write(new, encoding="UTF-8", xml_declaration=True, standalone=True)
                else:
                    shutil.copyfileobj(old, new)
