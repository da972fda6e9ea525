"""Reads the rows of an Excel workbook's sheet, and writes a copy with further cells.

A workbook is a zip file of XML. It is read here one cell at a time, so that memory follows the filled cells and a limit
can stop the work. The libraries lay out the whole rectangle, copy a shared text into each cell, or lose merged cells.
"""

import logging
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

from lxml import etree
from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format, is_timedelta_format
from openpyxl.utils.cell import coordinate_to_tuple, get_column_letter
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel, from_ISO8601
from openpyxl.utils.escape import unescape

from triptych.errors import UserError
from triptych.files.cells import BYTES_A_CELL, escape_for_workbook
from triptych.files.open_xml import Archive, Element, open_office_file
from triptych.files.text import PathLike, too_large, unpacked_limit

LAST_DAY = 2_958_465  # 31 December 9999, as Excel counts days
LAST_COLUMN = 16_384

logger = logging.getLogger(__name__)


def _text(element: Element) -> str:
    """A text may be in several runs, one for each font. `rPh` holds a guide to its pronunciation, and is left out."""
    runs = (run.text or "" for run in element.iter("{*}t") if not run.getparent().tag.endswith("rPh"))
    return unescape("".join(runs))


def _placed(elements: Iterable[Element]) -> Iterator[tuple[int, int, Element]]:
    """The row and the column of each element but a row. A row comes after its cells, and a merge is at its top left."""
    row, column = 1, 0  # a cell or a row that does not state its place follows the one before
    for element in elements:
        if element.tag.endswith("row"):
            row, column = int(element.get("r", row)) + 1, 0
            continue
        place = element.get("r") or element.get("ref", "").partition(":")[0]
        row, column = coordinate_to_tuple(place) if place else (int(element.getparent().get("r", row)), column + 1)
        yield row, column, element


class _Workbook(Archive):
    def __init__(self, file: IO[bytes], path: PathLike) -> None:
        super().__init__(file, path, unpacked_limit(path))
        counts_from_1904 = any(one.get("date1904") in ("1", "true") for one in self.elements(self.main, "workbookPr"))
        self.lacks_results = False  # libraries such as openpyxl write a formula, but cannot work out its result
        self._epoch = MAC_EPOCH if counts_from_1904 else WINDOWS_EPOCH
        self._texts = list(map(_text, self._linked_elements("sharedStrings", "si")))
        self._date_styles = self._read_date_styles()

    def _linked_elements(self, kind: str, *tags: str) -> Iterator[Element]:
        return (element for part in self.linked(self.main, kind) for element in self.elements(part, *tags))

    def _read_date_styles(self) -> dict[str, bool]:
        """Each style that shows a number as a time, and whether as a duration."""
        formats = {str(number): code for number, code in BUILTIN_FORMATS.items()}
        styles = []
        for element in self._linked_elements("styles", "numFmt", "xf"):
            if element.getparent().tag.endswith("numFmts"):
                formats[element.get("numFmtId")] = element.get("formatCode")
            elif element.getparent().tag.endswith("cellXfs"):
                styles.append(formats.get(element.get("numFmtId")))
        kinds = {code: is_timedelta_format(code) for code in set(styles) if is_date_format(code)}
        return {str(style): kinds[code] for style, code in enumerate(styles) if code in kinds}

    def _value(self, cell: Element) -> object:
        """A formula has the result that was last saved with it."""
        kind = cell.get("t", "n")
        if kind == "inlineStr":
            return _text(cell)
        stored = next((child.text for child in cell.iterchildren("{*}v")), None)
        if not stored:
            self.lacks_results |= kind == "n" and cell.find("{*}f") is not None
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

    def cells(self, sheet: str) -> Iterator[tuple[int, int, object]]:
        """The row, the column and the value of each filled cell. Merges come last, as ranges of rows."""
        for row, column, element in _placed(self.elements(sheet, "c", "row", "mergeCell")):
            if element.tag.endswith("mergeCell"):
                yield row, column, range(row, coordinate_to_tuple(element.get("ref", "").rpartition(":")[2])[0] + 1)
            elif (value := self._value(element)) is not None and (not isinstance(value, str) or value.strip()):
                yield row, column, value

    def chosen_sheet(self, wanted: str | None) -> str:
        """The name of its part."""
        filled, hidden, parts = {}, [], self.links(self.main, "worksheet")  # a chart's sheet is none
        for sheet in self.elements(self.main, "sheet"):
            name = sheet.get("name", "")
            if part := next((parts.get(sheet.get(key)) for key in sheet.attrib if "}id" in key), None):
                if wanted is not None and name.casefold() == wanted.casefold():  # Excel itself ignores the case
                    return part
                if any(not isinstance(value, range) for *_, value in self.cells(part)):
                    filled[name] = part
                    hidden += [name] * (sheet.get("state", "visible") != "visible")
        shown = [name for name in filled if name not in hidden] or hidden
        if not shown:
            raise UserError(f"{self.path} is empty")
        if len(shown) > 1:
            problem = "has several sheets" if wanted is None else f"has no sheet {wanted!r}"
            raise UserError(f"{self.path} {problem}; choose one with --sheet: {', '.join(map(repr, shown))}")
        if wanted is not None:  # one --sheet serves all of a command's files, so it may be meant for another
            logger.warning("%s has no sheet %r, so its only sheet, %r, is read.", self.path, wanted, shown[0])
        if len(filled) > 1:
            names = ", ".join(map(repr, hidden))
            logger.warning("%s: hidden sheets are left out, unless --sheet names one: %s.", self.path, names)
        return filled[shown[0]]


def _filled_rows(book: _Workbook, sheet: str) -> tuple[dict[int, list[object]], range]:
    """The values of each row that has any, by its number and from column A on, and the columns that they span."""
    rows: dict[int, list[object]] = defaultdict(list)
    first, width, characters = LAST_COLUMN, 0, 0

    def put(row: int, column: int, value: object) -> None:
        nonlocal first, width, characters
        values, first, width = rows[row], min(first, column), max(width, column)
        values.extend([None] * (column - len(values)))
        values[column - 1] = value
        characters += len(value) if isinstance(value, str) else 0
        if characters + BYTES_A_CELL * width * len(rows) > book.limit:
            reason = f" by row {row:,}; its cells reach column {get_column_letter(width)}"
            raise too_large(book.path, book.limit, reason)

    merges: dict[int, dict[int, range]] = defaultdict(dict)  # by the top row and the column
    for row, column, value in book.cells(sheet):
        if isinstance(value, range):
            merges[row][column] = value
        else:
            put(row, column, value)
    # A cell that is merged down several rows shows its value for all of them, but only the top row stores it.
    merged: dict[int, range] = {}
    for row in sorted(rows):
        merged = {column: covered for column, covered in merged.items() if row in covered}
        for column, covered in merged.items():
            put(row, column, rows[covered.start][column - 1])
        merged |= {column: covered for column, covered in merges[row].items() if column <= len(rows[row])}
    return rows, range(first, width + 1)


def workbook_values(path: PathLike, sheet_name: str | None) -> Iterator[tuple[int, list[object]]]:
    """Each row that is not empty, with the number that Excel shows beside it, from the sheet's first filled column."""
    with open_office_file(path, "a workbook") as file:
        book = _Workbook(file, path)
        rows, columns = _filled_rows(book, book.chosen_sheet(sheet_name))
    if book.lacks_results:
        logger.warning("%s: formulas with no saved result are read as empty cells; open and save it in Excel.", path)
    for number in sorted(rows):
        values = rows.pop(number)[columns.start - 1 :]
        yield number, values + [None] * (len(columns) - len(values))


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
    rows: dict[int, dict[int, Element]] = defaultdict(dict)  # the cells, by row and column
    for number, column, cell in _placed(element for _, element in etree.iterwalk(sheet, tag=("{*}c", "{*}row"))):
        rows[number][column] = cell
    # A formula that shows nothing is no filled cell, but it must not be replaced.
    last = max(column for cells in rows.values() for column, cell in cells.items() if len(cell))
    for number, values in edits.items():
        cells = rows[number]
        row = cells[min(cells)].getparent()
        for index, value in values.items():
            column = filled[index] if index < len(filled) else last + 1 + index - len(filled)
            cells[column] = _new_cell(row, f"{get_column_letter(column)}{number}", value)
        row[:] = [cells[column] for column in sorted(cells)]
        row.attrib.pop("spans", None)
    for size in sheet.iterchildren("{*}dimension"):
        size.set("ref", f"A1:{get_column_letter(max(map(max, rows.values())))}{max(rows)}")


def copy_workbook(path: PathLike, sheet_name: str | None, edits: Mapping[int, Mapping[int, object]], to: Path) -> None:
    """`edits` has numbers and texts, by row and by their place in a row of `workbook_values`, or past its end.

    Only the sheet's own XML is changed. openpyxl would lose the charts, and the saved result of every formula.
    """
    with open_office_file(path, "a workbook") as file, zipfile.ZipFile(to, "w", zipfile.ZIP_DEFLATED) as copy:
        book = _Workbook(file, path)
        sheet = book.chosen_sheet(sheet_name)
        for name, part in book.parts.items():
            with book.open(name) as old, copy.open(part.filename, "w") as new:
                if name == sheet:
                    tree = etree.parse(old, etree.XMLParser(resolve_entities=False))
                    _set_cells(tree.getroot(), edits, _filled_rows(book, sheet)[1])
                    tree.write(new, encoding="UTF-8", xml_declaration=True, standalone=True)
                else:
                    shutil.copyfileobj(old, new)
