"""A table's cells. Every cell is a string, so that all formats look alike to the code that uses them.

Workbooks and Parquet files also store each cell's type. Where the string alone would lose that, a subclass keeps it.
A date needs none, since its ISO spelling can be read in only one way.
"""

import json
import math
import re
from datetime import datetime
from decimal import Decimal

from triptych.files.text import Json

Row = tuple[int, list[str]]  # the line that the row starts on, and its cells
BYTES_A_CELL = 8  # what any cell, even an empty one, counts towards the limit on unpacked size
_LARGEST_WHOLE_FLOAT = 2**53  # above this, a float's last digits mean nothing
# What Excel shows, and writes to a CSV file, where a formula has failed.
ERROR_CELLS = {
    "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#FIELD!", "#BLOCKED!",
    "#CONNECT!", "#BUSY!", "#UNKNOWN!", "#PYTHON!", "#GETTING_DATA", "#ERROR!",
}  # fmt: skip
_FORMULA_START = re.compile(r"\s*[-+=@＝＋－＠]|[\t\r\n]")
_SIGNED_NUMBER = re.compile(r"[-+][0-9.,]+([eE][-+]?[0-9]+)?%?")
# A workbook spells what XML cannot hold as _xHHHH_. So an underscore that starts such a spelling needs it too.
_NOT_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


class NumberCell(str):
    """A cell that the file stores as a number. It is spelled as in Python, whatever --decimal says."""


class JsonCell(str):
    """A cell that the file stores as a list or a struct. It is spelled as JSON."""


def _is_special(text: str) -> bool:
    """Whether a spreadsheet would take `text` for a formula or an error, but for any apostrophes in front of it."""
    bare = text.lstrip("'")
    return bare in ERROR_CELLS or bool(_FORMULA_START.match(bare))


def escape_formula(text: str) -> str:
    """`text` as a cell that no spreadsheet runs, and that `read_cell` turns back into `text`."""
    return f"'{text}" if _is_special(text) and not _SIGNED_NUMBER.fullmatch(text) else text


def escape_for_workbook(text: str) -> str:
    return _NOT_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def read_cell(cell: str) -> str:
    """An error is an empty cell, and the apostrophe of `escape_formula` goes. Excel keeps it when it saves a file."""
    if cell in ERROR_CELLS:
        return ""
    return cell[1:].strip() if cell.startswith("'") and _is_special(cell) else cell


def to_cell(value: object) -> str:
    """The cell for a value that a workbook or a Parquet file holds."""
    if isinstance(value, str):
        return value.strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer() and abs(value) <= _LARGEST_WHOLE_FLOAT:
        return NumberCell(int(value))  # Excel stores the id 7 as 7.0
    if isinstance(value, int | float | Decimal):
        return NumberCell(value)
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, list | dict):
        return JsonCell(json.dumps(value, ensure_ascii=False, default=to_cell))
    return str(value)  # a date, a time of day, or a duration


def cell_value(cell: str) -> Json:
    """The list or dict that a cell stands for. Any other cell stays as it is."""
    return json.loads(cell) if isinstance(cell, JsonCell) else cell
