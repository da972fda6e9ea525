"""Joins the lines that continue one another, such as a stack trace's, into *records*."""

import re

from triptych.byte_lm.logs.alarms import LEVEL, is_alarming

RECORD_LINES = 200  # a longer record goes on as another one
TRACEBACK = "Traceback (most recent call last):"

NumberedLine = tuple[int, str]
Record = list[NumberedLine]

_TIME = re.compile(r".{0,48}?\d\d:\d\d:\d\d|\W{0,2}\d{4}[-/]\d\d[-/]\d\d|\W{0,2}\d{10}")
# These continue a trace even where each line has a time or a service's name before it.
_TRACE_PART = re.compile(
    r"\sat (?:[\w$<>./]+ ?\([^()]*(?::\d+|Source|Method)\)|/\S+:\d+:\d+)"
    r"|Caused by: |\s\.\.\. \d+ (?:more|common frames)"
    r"|During handling of the above exception|The above exception was the direct cause"
)
_EXCEPTION = re.compile(r"(?:[\w$]+\.)*[\w$]*(?:Error|Exception)(?::|$)")


def _indent(line: str) -> int:
    return len(line[: len(line) - len(line.lstrip())].expandtabs())


class Joiner:
    """Takes lines one by one. A record is whole once the next has begun."""

    def __init__(self) -> None:
        self.open: Record = []
        self.has_time = False  # whether the open record starts with a time
        self.timed_lead = 0  # of the lines that are not indented, how many more had a time than had none
        self.trace_column: int | None = None  # in a Python traceback, the column at which its own text starts

    def _continues(self, line: str, has_time: bool) -> bool:
        if (column := self.trace_column) is not None:
            if line[column : column + 1].strip():
                self.trace_column = None  # the exception's own line, which ends the traceback
            return True
        if _TRACE_PART.search(line):
            return True
        if TRACEBACK in line or _EXCEPTION.match(line):  # it belongs to a line that announces it
            before = self.open[-1][1]
            return (len(self.open) == 1 and is_alarming(before)) or "above exception" in before
        if has_time or line.startswith('{"') or LEVEL.match(line.lstrip(" [")):
            return False
        return _indent(line) >= _indent(self.open[0][1]) + 2 or (self.has_time and self.timed_lead > 0)

    def add(self, number: int, line: str) -> Record:
        """Returns the record that this line ends, or an empty one."""
        has_time = _TIME.match(line) is not None
        goes_on = 0 < len(self.open) < RECORD_LINES and self._continues(line, has_time)
        if not line[0].isspace():
            self.timed_lead += 1 if has_time else -1
        whole = [] if goes_on else self.close()
        if not goes_on:
            self.has_time = has_time
        if line.endswith(TRACEBACK):
            self.trace_column = len(line) - len(TRACEBACK)
        self.open.append((number, line))
        return whole

    def close(self) -> Record:
        whole, self.open, self.trace_column = self.open, [], None
        return whole
