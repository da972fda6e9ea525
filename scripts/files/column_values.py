"""Numbers and dates from a table's cells. A whole column decides how its cells are spelled, or a flag does."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

from dateutil import parser as date_parser

from triptych.errors import UserError
from triptych.options import FileOptions

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "–", "—"})
_NUMBERS = {
    mark: re.compile(
        rf"(?P<whole>[1-9][0-9]{{0,2}}(?:[{group} '’\u00a0\u202f][0-9]{{3}})+|[0-9]+|(?=[{mark}][0-9]))"
        rf"(?:[{mark}](?P<fraction>[0-9]*))?(?P<exponent>[eE][-+]?[0-9]+)?"
    )
    for mark, group in (".,", ",.")
}
_SIGNED = re.compile(r"[$€£¥]?\s?([-+−]?)[$€£¥]?\s?(.*?)\s?[%$€£¥]?(-?)", re.DOTALL)
_NUMERIC_DATE = re.compile(r"([0-9]{1,4})([-/.])([0-9]{1,2})\2([0-9]{1,4})(?:[ T,]+([0-9]{1,2}:[0-9].*))?")
_CODE = re.compile(r"0[0-9]+|[0-9]{16,}")  # 007, or more digits than a float holds
_LONGEST_VALUE = 64


def is_missing(cell: str) -> bool:
    return cell.casefold() in MISSING


def parse_number(cell: str, decimal: str) -> float | None:
    bracketed = cell.startswith("(") and cell.endswith(")")
    signed = _SIGNED.fullmatch(cell[1:-1].strip() if bracketed else cell) if len(cell) <= _LONGEST_VALUE else None
    if not signed or not (match := _NUMBERS[decimal].fullmatch(signed[2])):
        return None
    whole = re.sub("[^0-9]", "", match["whole"])
    size = float(f"0{whole}.{match['fraction'] or 0}{match['exponent'] or ''}")
    negative = bracketed or signed[1] in ("-", "−") or signed[3]
    return (-size if negative else size) if math.isfinite(size) else None


def parse_date(cell: str, order: str) -> datetime | None:
    """A date with a day, a month and a year, and perhaps a time. A zone is ignored."""
    if len(cell) > _LONGEST_VALUE:
        return None
    with suppress(ValueError, OverflowError):
        if match := _NUMERIC_DATE.fullmatch(cell):
            first, _, second, third, clock = match.groups()
            if len(first) == 4:
                year, month, day = first, second, third
            else:
                (day, month), year = (first, second) if order == "dmy" else (second, first), third
            full_year = datetime.strptime(year, "%Y" if len(year) == 4 else "%y").year
            midnight = datetime(full_year, int(month), int(day))
            return date_parser.parse(clock, default=midnight, ignoretz=True) if clock else midnight
        if re.search("[A-Za-z]{3}", cell) and re.search("[0-9]{2}", cell):
            # Only a complete date reads the same against two different defaults.
            defaults = (datetime(2000, 1, 1), datetime(2004, 3, 3))
            one, other = (date_parser.parse(cell, default=default, ignoretz=True) for default in defaults)
            return one if one == other else None
    return None


def _readers(kind: str, options: FileOptions) -> list[Callable[[str], Any]]:
    if kind == "number":
        return [partial(parse_number, decimal=mark) for mark in options.decimal or ".,"]
    return [
        partial(parse_date, order=order) for order in ([options.date_order] if options.date_order else ["dmy", "mdy"])
    ]


def column_kind(cells: Sequence[str], options: FileOptions) -> str:
    """`number` or `datetime` when most cells are, else `text`."""
    present = [cell for cell in cells if not is_missing(cell)]
    if any(_CODE.fullmatch(cell) for cell in present):
        return "text"
    sample = present[:: max(1, len(present) // 200)]
    for kind in ("number", "datetime"):
        readers = _readers(kind, FileOptions())  # a cell that a flag rules out is an error later, not text
        if 2 * sum(any(read(cell) is not None for read in readers) for cell in sample) > len(sample):
            return kind
    return "text"


def read_column(cells: Sequence[str], kind: str, where: str, delimiter: str, options: FileOptions) -> list[Any]:
    """Each cell's value, None if it is missing, or a ValueError (returned, so that other rows can go on)."""
    if kind == "text":
        return [cell or None for cell in cells]
    distinct = dict.fromkeys(cell for cell in cells if not is_missing(cell))
    readings = [{cell: read(cell) for cell in distinct} for read in _readers(kind, options)]
    failures = [sum(value is None for value in reading.values()) for reading in readings]
    best, *as_good = [reading for reading, count in zip(readings, failures) if count == min(failures)]
    # 1.234 has a decimal point, unless commas or a semicolon-separated file suggest another convention.
    point_is_plain = kind == "number" and delimiter != ";" and not any("," in cell for cell in distinct)
    if as_good and not point_is_plain and (unclear := [cell for cell in distinct if best[cell] != as_good[0][cell]]):
        flags = "--decimal . or --decimal ," if kind == "number" else "--date-order dmy or --date-order mdy"
        raise UserError(f"{where}: {unclear[0]!r} can be read in two ways; settle it with {flags}")

    def value(cell: str) -> Any:
        if is_missing(cell):
            return None
        what = "a number" if kind == "number" else "a date"
        return (
            UserError(f"{cell!r} is not {what} spelled like the column's others") if best[cell] is None else best[cell]
        )

    return [value(cell) for cell in cells]
