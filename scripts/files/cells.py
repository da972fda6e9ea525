"""A table's cells. Every cell is a string, so that all formats look alike to the code that uses them.

Workbooks and Parquet files also store each cell's type. Where the string alone would lose that, a subclass keeps it.
A date needs none, since its ISO spelling can be read in only one way.
"""

import json
import math
from datetime import date, datetime
from decimal import Decimal

from triptych.files.text import Json

Row = tuple[int, list[str]]  # the line that the row starts on, and its cells
_LARGEST_WHOLE_FLOAT = 2**53  # above this, a float's last digits mean nothing


class NumberCell(str):
    """A cell that the file stores as a number. It is spelled as in Python, whatever --decimal says."""


class JsonCell(str):
    """A cell that the file stores as a list or a struct. It is spelled as JSON."""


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
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, list | dict):
        return JsonCell(json.dumps(value, ensure_ascii=False, default=to_cell))
    return str(value)  # a time of day, or a duration


def cell_value(cell: str) -> Json:
    """The list or dict that a cell stands for. Any other cell stays as it is."""
    return json.loads(cell) if isinstance(cell, JsonCell) else cell
