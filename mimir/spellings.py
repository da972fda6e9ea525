"""The spellings of numbers and dates that the text layout knows. Anything else stays plain text."""

import math
import re
from datetime import datetime

_NUMBER = re.compile(r"([-+−]?)[$€£]?((?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?)%?")
_MONTH_NAMES = (
    "january", "february", "march", "april", "may", "june",
    "july", "august", "september", "october", "november", "december",
)  # fmt: skip
_MONTHS = {form: number for number, name in enumerate(_MONTH_NAMES, 1) for form in (name, name[:3])} | {"sept": 9}
_DAY, _MONTH, _YEAR = r"(?P<day>[0-9]{1,2})(?:st|nd|rd|th)?", r"(?P<month>[a-z]+)\.?", r"(?P<year>[0-9]{4})"
_DATES = (
    re.compile(rf"{_YEAR}-(?P<month>[0-9]{{2}})-(?P<day>[0-9]{{2}})"),
    re.compile(rf"{_MONTH} {_DAY}, {_YEAR}"),
    re.compile(rf"{_DAY} {_MONTH},? {_YEAR}"),
)


def read_number(text: str) -> float | None:
    text = text.strip()
    bracketed = text.startswith("(") and text.endswith(")")
    match = _NUMBER.fullmatch(text[1:-1].strip() if bracketed else text)
    if not match:
        return None
    size = float(match[2].replace(",", ""))
    if not math.isfinite(size):
        return None
    return -size if bracketed != (match[1] in ("-", "−")) else size


def read_date(text: str) -> datetime | None:
    text = " ".join(text.lower().split())
    for pattern in _DATES:
        if match := pattern.fullmatch(text):
            month = int(match["month"]) if match["month"].isdigit() else _MONTHS.get(match["month"], 0)
            try:
                return datetime(int(match["year"]), month, int(match["day"]))
            except ValueError:
                return None
    return None


def write_number(number: float) -> str:
    return str(int(number)) if number.is_integer() and abs(number) < 1e15 else repr(number)


def write_datetime(moment: datetime) -> str:
    return moment.replace(tzinfo=None).isoformat(" ").removesuffix(" 00:00:00")
