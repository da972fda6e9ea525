"""Joins the lines that continue one another, such as a stack trace's, into *records*."""

import re
from collections.abc import Iterator

from triptych.logs.alarms import LEVEL, serious_words

RECORD_LINES = 200  # a longer record goes on as another one
TRACEBACK = "Traceback (most recent call last):"

Line = tuple[int, str]  # its number and text

_TIME = re.compile(r".{0,48}?\d\d:\d\d:\d\d|\W{0,2}\d{4}[-/]\d\d[-/]\d\d|\W{0,2}\d{10}")
# These continue a trace even where each line has a time or a service's name before it.
_TRACE_PART = re.compile(
    r"\sat (?:[\w$<>./]+ ?\([^()]*(?::\d+|Source|Method)\)|/\S+:\d+:\d+)"
    r"|Caused by: |\s\.\.\. \d+ (?:more|common frames)| above exception"
)
_EXCEPTION = re.compile(r"(?:[\w$]+\.)*[\w$]*(?:Error|Exception)(?::|$)")


def _indent(line: str) -> int:
    return len(line[: len(line) - len(line.lstrip())].expandtabs())


def _continues(record: list[Line], line: str, is_timed: bool) -> bool:
    first, before = record[0][1], record[-1][1]
    if TRACEBACK in line or _EXCEPTION.match(line):  # it belongs to a line that announces it
        return (len(record) == 1 and bool(serious_words(before))) or "above exception" in before
    if _TIME.match(line) or line.startswith('{"') or LEVEL.match(line.lstrip(" [")):
        return False
    return _indent(line) >= _indent(first) + 2 or (is_timed and _TIME.match(first) is not None)


def records_of(lines: list[Line]) -> Iterator[list[Line]]:
    is_timed = sum(1 if _TIME.match(line) else -1 for _, line in lines if not line[0].isspace()) > 0
    record, column = list[Line](), None  # in a Python traceback, the column at which its own text starts
    for number, line in lines:
        if record:
            goes_on = column is not None or _TRACE_PART.search(line) or _continues(record, line, is_timed)
            if not goes_on or len(record) == RECORD_LINES or number > record[-1][0] + 2:
                yield record
                record = []
            elif number > record[-1][0] + 1:
                record.append((number - 1, ""))
        if line.endswith(TRACEBACK):
            column = len(line) - len(TRACEBACK)
        elif column is not None and line[column : column + 1].strip():  # the exception's own line ends the traceback
            column = None
        record.append((number, line))
    yield record
