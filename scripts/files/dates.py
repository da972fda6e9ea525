"""Dates and times from a table's cells."""

import logging
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime, time
from typing import NamedTuple

from dateutil import parser as date_parser

from triptych.errors import UserError

DATE_RULES_VERSION = 2
DEFAULT_FIRST_YEAR = 1950
ORDERS = ("dmy", "mdy", "ymd")
LONGEST_DATE = 64  # characters
# Hours ahead of UTC. CST, IST and BST are left out on purpose: each is the name of several zones.
ZONE_HOURS = {
    "EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7,
    "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9,
}  # fmt: skip

_ALL_DIGITS = re.compile(r"([0-9]{1,4})([-/.])([0-9]{1,2})\2([0-9]{1,4})(?:[ T,]+([0-9]{1,2}:[0-9].*))?")
_MONTH_BETWEEN_PAIRS = re.compile(r"[0-9]{2}\W[A-Za-z]{3,}\W[0-9]{2}\b")  # 26-Mar-15
_NAME_BEFORE_OFFSET = re.compile(r"(:[0-9.]+(?: ?[AP]M)? ?)[A-Z]{3,4}(?=[-+][0-9])")  # 09:00 GMT+2

logger = logging.getLogger(__name__)


class DateRules(NamedTuple):
    """A model must see dates as it did in training, so a stored task keeps the version that it was trained with.

    Version 1 ignores a time's zone, reads the years 69 to 99 as 19xx and 00 to 68 as 20xx, and never suspects that a
    two-digit year comes first.
    Version 2 converts times to UTC, and puts two-digit years into the hundred years that start at `first_year`.
    """

    version: int = DATE_RULES_VERSION
    first_year: int | None = None  # None if the user named none


TODAYS_RULES = DateRules()


class Date(NamedTuple):
    moment: datetime  # with no zone attached
    short_year: int | None = None  # the year as written, if it had two digits
    had_zone: bool = False


def _full_year(short_year: int, first_year: int) -> int:
    return first_year + (short_year - first_year) % 100


class _Century(date_parser.parserinfo):
    """Completes two-digit years for dateutil, whose own choice of century changes with today's date."""

    def __init__(self, first_year: int) -> None:
        super().__init__()
        self.first_year = first_year
        self.short_year: int | None = None

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        if year >= 100 or century_specified:
            return year
        self.short_year = year
        return _full_year(year, self.first_year)


def _zone_seconds(name: str | None, offset: int | None) -> int | None:
    """Left to itself, dateutil drops a zone name that it does not know, and knows the names of the local zone only."""
    if offset is not None or name is None:
        return offset
    if name not in ZONE_HOURS:
        raise UserError(f"the zone {name} is unknown or has several meanings; write its offset, such as -06:00")
    return 3600 * ZONE_HOURS[name]


def _parse(text: str, default: datetime, rules: DateRules, year_first: bool = False) -> Date:
    """dateutil's reading of `text`. What the text leaves out is taken from `default`."""
    if rules.version == 1:
        return Date(date_parser.parse(text, default=default, yearfirst=year_first, ignoretz=True))
    century = _Century(rules.first_year or DEFAULT_FIRST_YEAR)
    text = _NAME_BEFORE_OFFSET.sub(r"\1", text)  # dateutil reads GMT+2 as POSIX does: two hours behind UTC
    moment = date_parser.parse(text, century, default=default, yearfirst=year_first, tzinfos=_zone_seconds)
    if moment.tzinfo is None:
        return Date(moment, century.short_year)
    return Date(moment.astimezone(UTC).replace(tzinfo=None), century.short_year, had_zone=True)


def _date_in_digits(match: re.Match[str], order: str, rules: DateRules) -> Date | None:
    first, _, second, third, clock = match.groups()
    parts = dict(zip("ymd" if len(first) == 4 else order, (first, second, third)))
    year, month, day = parts["y"], parts["m"], parts["d"]
    if len(year) not in (2, 4):
        return None
    short_year = int(year) if len(year) == 2 else None
    first_year = 1969 if rules.version == 1 else rules.first_year or DEFAULT_FIRST_YEAR
    midnight = datetime(int(year) if short_year is None else _full_year(short_year, first_year), int(month), int(day))
    return (_parse(clock, midnight, rules) if clock else Date(midnight))._replace(short_year=short_year)


def _date_with_month_name(cell: str, order: str, rules: DateRules) -> Date | None:
    year_first = order == "ymd" and bool(_MONTH_BETWEEN_PAIRS.match(cell))
    # dateutil fills in a missing day, month or year. Only a complete date reads the same against two defaults.
    one, other = (_parse(cell, default, rules, year_first) for default in (datetime(2000, 1, 1), datetime(2004, 3, 3)))
    return one if one == other else None


def read_date(cell: str, order: str, rules: DateRules) -> Date | UserError | None:
    """A date with a day, a month and a year, and perhaps a time. None if the cell is not one in this `order`."""
    if len(cell) > LONGEST_DATE:
        return None
    with suppress(ValueError, ArithmeticError):
        try:
            if match := _ALL_DIGITS.fullmatch(cell):
                return _date_in_digits(match, order, rules)
            if re.search("[A-Za-z]{3}", cell) and re.search("[0-9]{2}", cell):
                return _date_with_month_name(cell, order, rules)
        except UserError as error:
            return error if read_date(cell, order, DateRules(version=1)) else None  # is it a date, but for the zone?
    return None


def may_start_with_year(cells: Collection[str]) -> bool:
    """Whether a year of two digits could come first in a column, as in 26/03/04."""
    return any(len(match[1]) == 2 and len(match[4]) <= 2 for match in filter(None, map(_ALL_DIGITS.fullmatch, cells)))


def check_century(dates: Mapping[str, Date], where: str) -> None:
    """Asks for --first-year if another choice of centuries would put a column's dates closer together.

    By default 45 is 2045 and 55 is 1955. Side by side, they are far more likely to be ten years apart.
    """
    short = {date.short_year: cell for cell, date in dates.items() if date.short_year is not None}
    if not short:
        return
    full_years = {date.moment.year for date in dates.values() if date.short_year is None}

    def span(first_year: int) -> int:
        years = full_years | {_full_year(year, first_year) for year in short}
        return max(years) - min(years)

    closest = min(range(1900, 2001), key=span)
    if span(closest) < span(DEFAULT_FIRST_YEAR):
        unclear = next(year for year in short if _full_year(year, closest) != _full_year(year, DEFAULT_FIRST_YEAR))
        raise UserError(
            f"{where}: {short[unclear]!r} could be in {1900 + unclear} or in {2000 + unclear}; settle it with "
            f"--first-year, the earliest year that two digits can mean, such as --first-year {closest}"
        )


def warn_of_missing_zones(dates: Mapping[str, Date], where: str) -> None:
    bare = [cell for cell, date in dates.items() if not date.had_zone and date.moment.time() != time.min]
    if bare and any(date.had_zone for date in dates.values()):
        logger.warning("%s: %r names no zone, though other times do. Such times are taken as UTC.", where, bare[0])
