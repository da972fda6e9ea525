"""Numbers and dates from a table's cells.

A cell such as `1,234` or `04/03/2026` can be read in more than one way. So each way is tried on the whole column, and
the one that reads the most cells wins. If two ways do equally well but disagree, the user is asked for a flag.
A model remembers the way that won in training, and that way wins such a tie later.
"""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple, TypeVar

from triptych.errors import UserError
from triptych.files import dates
from triptych.files.cells import NumberCell
from triptych.files.dates import TODAYS_RULES, Date, DateRules
from triptych.options import FileOptions

MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "\\n", "nan", "null", "none", "-", "–", "—"})
DECIMAL_MARKS = (".", ",")
SAMPLED_CELLS = 200  # enough to tell a column's kind
LONGEST_NUMBER = 64  # characters

# By decimal mark. Thousands may be grouped by the other mark, a space or an apostrophe.
_UNSIGNED_NUMBER = {
    mark: re.compile(
        rf"(?P<whole>[1-9][0-9]{{0,2}}(?:[{group} '’\u00a0\u202f][0-9]{{3}})+|[0-9]+|(?=[{mark}][0-9]))"
        rf"(?:[{mark}](?P<fraction>[0-9]*))?(?P<exponent>[eE][-+]?[0-9]+)?"
    )
    for mark, group in ((".", ","), (",", "."))
}
# What may stand around a number: a currency, a sign before it, a percent sign, and a minus after it.
_DECORATED = re.compile(
    r"[$€£¥]?\s?(?P<sign>[-+−]?)[$€£¥]?\s?(?P<digits>.*?)\s?(?P<unit>[%$€£¥]?)(?P<trailing_minus>-?)", re.DOTALL
)
_CODE = re.compile(r"0[0-9]+|[0-9]{16,}")  # 007, or more digits than a float holds

Value = str | float | datetime | UserError | None
T = TypeVar("T")

logger = logging.getLogger(__name__)


class ColumnRules(NamedTuple):
    """How a column was read in training."""

    dates: DateRules = TODAYS_RULES
    scales_percent: bool = True  # 5% is 0.05, which is what a workbook stores for it
    spelling: str | None = None  # the decimal mark or the order of dates, if that was settled


class Column(NamedTuple):
    values: list[Value]
    spelling: str | None  # as in ColumnRules


NEW_COLUMN = ColumnRules()


def is_missing(cell: str) -> bool:
    return cell.casefold() in MISSING


def parse_number(cell: str, decimal: str, scales_percent: bool = True) -> float | None:
    """None if the cell is not a finite number with this decimal mark. Brackets mean a minus, as in accounts."""
    if isinstance(cell, NumberCell):
        return float(cell) if math.isfinite(float(cell)) else None
    if len(cell) > LONGEST_NUMBER:
        return None
    bracketed = cell.startswith("(") and cell.endswith(")")
    decorated = _DECORATED.fullmatch(cell[1:-1].strip() if bracketed else cell)
    if not decorated or not (match := _UNSIGNED_NUMBER[decimal].fullmatch(decorated["digits"])):
        return None
    whole = re.sub("[^0-9]", "", match["whole"])
    size = float(f"0{whole}.{match['fraction'] or 0}{match['exponent'] or ''}")
    if scales_percent and decorated["unit"] == "%":
        size = float(Decimal(repr(size)) / 100)  # in floats, 1.1 / 100 is not quite 0.011
    negative = bracketed or decorated["sign"] in ("-", "−") or decorated["trailing_minus"]
    return (-size if negative else size) if math.isfinite(size) else None


def column_kind(cells: Sequence[str]) -> str:
    """`number` or `datetime` if most cells are one, and otherwise `text`.

    Every spelling counts here, whatever the flags say. A cell that a flag rules out is then an error in `read_column`,
    and does not quietly turn its column into text.
    """
    present = [cell for cell in cells if not is_missing(cell)]
    if any(_CODE.fullmatch(cell) for cell in present):
        return "text"
    sample = present[:: max(1, len(present) // SAMPLED_CELLS)]
    numbers = sum(any(parse_number(cell, mark) is not None for mark in DECIMAL_MARKS) for cell in sample)
    if 2 * numbers > len(sample):
        return "number"
    moments = sum(any(dates.read_date(cell, order, TODAYS_RULES) for order in dates.ORDERS) for cell in sample)
    return "datetime" if 2 * moments > len(sample) else "text"


def _best_reading(
    readings: Mapping[str, dict[str, T | None]], learned: str | None, flag: str, where: str
) -> tuple[dict[str, T | None], str | None]:
    """`readings` has, for each value of the flag, what every cell would be. None is a cell that cannot be read.

    Returns the best reading, and its flag's value unless another reads the column just as well.
    """
    failures = {choice: sum(value is None for value in reading.values()) for choice, reading in readings.items()}
    choices = [choice for choice, count in failures.items() if count == min(failures.values())]
    if learned in choices:
        return readings[learned], learned
    best, *as_good = (readings[choice] for choice in choices)
    as_learned = readings.get(learned or "", {})
    for cell, value in best.items():
        if any(_differ(value, other[cell]) for other in as_good):
            flags = " or ".join(f"{flag} {choice}" for choice in choices)
            ways = "two" if len(choices) == 2 else "several"
            raise UserError(f"{where}: {cell!r} can be read in {ways} ways; settle it with {flags}")
        if as_learned.get(cell) is not None and _differ(value, as_learned[cell]):
            raise UserError(
                f"{where}: {cell!r} can be read in two ways. The model was trained with {flag} {learned}, but other "
                f"cells here suggest {flag} {choices[0]}; pass one of them"
            )
    return best, None if as_good else choices[0]


def _differ(one: object, other: object) -> bool:
    return one != other and not (isinstance(one, UserError) and isinstance(other, UserError))


def _numbers(
    cells: Sequence[str], where: str, delimiter: str, options: FileOptions, rules: ColumnRules
) -> tuple[Mapping[str, Value], str | None]:
    marks = [options.decimal] if options.decimal else DECIMAL_MARKS
    readings = {mark: {cell: parse_number(cell, mark, rules.scales_percent) for cell in cells} for mark in marks}
    # 1.234 has a decimal point, unless a comma in the column or a file with semicolons suggests otherwise.
    if len(marks) > 1 and not rules.spelling and delimiter != ";" and not any("," in cell for cell in cells):
        by_point, by_comma = (sum(value is not None for value in readings[mark].values()) for mark in marks)
        if by_point >= by_comma and any("." in cell for cell in cells):  # 1.234.567 can only be grouped by points
            del readings[","]
    return _best_reading(readings, rules.spelling, "--decimal", where)


def _moments(
    cells: Sequence[str], where: str, options: FileOptions, column: ColumnRules
) -> tuple[Mapping[str, Value], str | None]:
    if options.first_year and column.dates.version == 1:
        logger.warning("%s: --first-year is not used, since this task reads dates as it was trained to.", where)
    rules = column.dates._replace(first_year=options.first_year or column.dates.first_year)
    may_be_ymd = column.spelling == "ymd" or (rules.version > 1 and dates.may_start_with_year(cells))
    orders = [options.date_order] if options.date_order else dates.ORDERS if may_be_ymd else ["dmy", "mdy"]
    readings = {order: {cell: dates.read_date(cell, order, rules) for cell in cells} for order in orders}
    best, order = _best_reading(readings, column.spelling, "--date-order", where)
    found = {cell: date for cell, date in best.items() if isinstance(date, Date)}
    if rules.version > 1 and rules.first_year is None:
        dates.check_century(found, where)
    dates.warn_of_missing_zones(found, where)
    return {cell: date.moment if isinstance(date, Date) else date for cell, date in best.items()}, order


def read_column(
    cells: Sequence[str], kind: str, where: str, delimiter: str, options: FileOptions, rules: ColumnRules = NEW_COLUMN
) -> Column:
    """Each cell's value as a `kind`, or None if it is missing. A bad cell gives its error, so that other rows go on.

    where: names the column in an error about all of it, which is raised.
    delimiter: the table's separator, which hints at its decimal mark.
    """
    if kind == "text":
        return Column([str(cell) or None for cell in cells], None)
    # A cell that the file stores as a number has no spelling, and so says nothing about that of the others.
    spelled = list(dict.fromkeys(cell for cell in cells if not is_missing(cell) and not isinstance(cell, NumberCell)))
    if kind == "number":
        values, spelling = _numbers(spelled, where, delimiter, options, rules)
    else:
        values, spelling = _moments(spelled, where, options, rules)

    def value_of(cell: str) -> Value:
        if is_missing(cell):
            return None
        value = parse_number(cell, ".") if isinstance(cell, NumberCell) and kind == "number" else values.get(cell)
        if value is None:
            what = "a number" if kind == "number" else "a date"
            return UserError(f"{cell!r} is not {what} spelled like the column's others")
        return value

    return Column(list(map(value_of, cells)), spelling)
