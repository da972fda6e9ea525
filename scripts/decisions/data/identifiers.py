"""Tells a column that only identifies its row.

In a file that is sorted by label, such a column gives the label away. A model would score well on held-out rows, and
know nothing.
"""

import re
from collections.abc import Sequence

import numpy as np

from triptych.files.column_values import is_missing

DISTINCT_SHARE = 0.9  # less than all, since some rows may be there twice
FEWEST_ROWS = 10  # to judge by the cells alone
TELLING_REPEATS = 5
_NAME = re.compile(r"(^|[\W_])(id|uuid|guid|key|index|idx|no|nr|number|ref|reference|row)\.?$|^id[\W_]|^unnamed|#$")
_CODE = re.compile(r"\S*[0-9]\S*")  # such as T-1042, 00731 or a UUID
_WHOLE = re.compile(r"#?([0-9]{1,15})(\.0)?")


def _are_too_distinct(numbers: np.ndarray) -> bool:
    """Whole numbers that were measured repeat now and then. Those that were handed out never do, however close."""
    lower, upper = np.quantile(numbers, [0.25, 0.75])
    expected = len(numbers) ** 2 / (4 * max(1, upper - lower))  # pairs of equal numbers, if they were drawn evenly
    return bool(expected >= TELLING_REPEATS and len(numbers) - len(set(numbers)) <= expected / 10)


def identifies_rows(name: str, kind: str, cells: Sequence[str]) -> bool:
    present = [cell for cell in cells if not is_missing(cell)]
    if kind == "datetime" or len(set(present)) < max(2, DISTINCT_SHARE * len(present)):
        return False
    whole = [int(match[1]) for cell in present if (match := _WHOLE.fullmatch(cell))]
    if kind == "number" and len(whole) < len(present):
        return False
    if _NAME.search(name):
        return all(len(cell.split()) <= 2 for cell in present)  # a `reference` may also be a text
    if kind == "number":
        return len(present) >= FEWEST_ROWS and _are_too_distinct(np.array(whole))
    codes = sum(bool(_CODE.fullmatch(cell)) for cell in present)
    return len(present) >= FEWEST_ROWS and codes >= DISTINCT_SHARE * len(present)
