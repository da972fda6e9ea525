"""Takes what is never news out of a line: dates, times, ids, addresses, numbers and colour codes.

`Jun 5 10:02:11 job 42 ended` is *folded* to `0 job 0 ended`. What was taken out are the line's *values*.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

from triptych.logs.alarms import SEVERITY_LETTER, is_telling, with_severity

PLACEHOLDER = "0"
PIECE_BYTES = 2**20  # a longer line is read in pieces

_WITH_DIGIT = r"[A-Za-z_-]*+\d[\wµμ-]*+"
_PART = rf"""(?:[0-9a-fA-F]{{0,4}}+:){{2,}}+[0-9a-fA-F]{{1,4}}+(?!\w)  # a time, or an IPv6 or MAC address
    |[\w.+-]{{1,64}}+@[\w-]++(?:\.[\w-]++)+  # a mail address
    |{_WITH_DIGIT}
    |(?:[a-f]{{6,}}+|[A-F]{{6,}}+)\b  # a hash that happens to have no digit
    |(?=[A-Z])(?i:(?:Jan|Feb|Mar|Apr|May|Ju[nl]|Aug|Sept?|Oct|Nov|Dec)(?:r?uary|ch|il|(?<=n)e|y|ust|ober|ember)?
        |(?:Mon|Tues?|Wed|Thu|Thurs|Fri|Sat|Sun)(?:(?:nes|ur)?day)?)\b
    |(?:[AP]M|UTC|GMT|[ECMPBIJ][SD]T|[CEW]ES?T)\b"""
_VALUE = re.compile(rf"(?<![\w-])(?:{_PART})(?:[.:/+](?:{_PART}))*+", re.ASCII | re.VERBOSE)
# Only the values with a digit. It is quick, and two lines that are equal without these are folded alike.
QUICK_VALUE = re.compile(rf"\b(?!{SEVERITY_LETTER})([A-Za-z_]*+\d[\wµμ-]*+(?:[.:/+]{_WITH_DIGIT})*+)", re.ASCII)
# A date in any language is known by its shape, and by the time that follows it.
_NAME, _CLOCK = r"[^\W\d_]{1,10}+\.?", r"\d\d?:\d\d"
_DAY = rf"(?:\d{{0,2}}{_NAME} +\d\d?,?(?: \d{{4}})?|\d\d?\.?[ /-](?:{_NAME}[ /-]){{1,3}}\d{{4}})"
_WEEKDAY = r"""(?:(?<![^[("])|(?<=: ))(?:[^\W\d_]{1,3}|[^\W\d_]{1,10}[.,]++) """
_DATE = re.compile(rf"\b(?:{_WEEKDAY})?{_DAY}(?=,?[ :]{_CLOCK})")
_TO_LAST_CLOCK = re.compile(r".*:\d\d")
TIME = re.compile(rf"(?:\d{{4}}[-/]\d\d[-/]\d\d[ T]|\b{_DAY},?[ :])?{_CLOCK}:\d\d")
_VALUES_IN_A_ROW = re.compile(r"0(?:[ ,.:/+-]++0)++")
_RULE = re.compile(r"([^\w\s])\1{3,}")  # a row of dots or stars, whose length follows from the text beside it
# As a terminal gets them, and as JSON and syslog spell them out.
_COLOUR = re.compile(r"(?:\x1b|\\u001[bB]|\\x1[bB]|[#\\]033)(?:\[[0-?]*+[ -/]*+[@-~]|\(B)")
_ESCAPED_SPACE = re.compile(r"\\[nrt]")
WORD = re.compile(r"[^\W\d_]+")


def split_lines(blocks: Iterable[bytes]) -> Iterator[tuple[int, list[str]]]:
    """The number of a line, and the lines from there that a block completes, without colour codes."""
    number, rest = 1, b""
    for block in blocks:
        rest += block
        if end := rest.rfind(b"\n") + 1 or (len(rest) > PIECE_BYTES and (rest.rfind(b" ") + 1 or len(rest))):
            yield number, _as_lines(rest[:end].removesuffix(b"\n"))
            number, rest = number + rest.count(b"\n"), rest[end:]
    if rest:
        yield number, _as_lines(rest)


def _as_lines(data: bytes) -> list[str]:
    return _COLOUR.sub("", data.decode("utf-8", "backslashreplace")).split("\n")


def in_key_order(line: str) -> str:
    """Some programs write a JSON object's keys in another order each time."""
    if line.startswith('{"'):
        with suppress(ValueError, RecursionError):
            return _ESCAPED_SPACE.sub(" ", json.dumps(json.loads(line), sort_keys=True, ensure_ascii=False))
    return line


@lru_cache(1)  # a new line is folded, and then labelled
def _dates(line: str) -> list[re.Match[str]]:
    timed = _TO_LAST_CLOCK.match(line)  # the search is slow, and mostly has to cover only the line's start
    return [date for date in _DATE.finditer(timed[0]) if not is_telling(date[0])] if timed else []


def fold(line: str) -> str:
    for date in reversed(_dates(line := with_severity(in_key_order(line)))):
        line = line[: date.start()] + PLACEHOLDER + line[date.end() :]
    line = " ".join(_VALUE.sub(PLACEHOLDER, line).split())
    return _VALUES_IN_A_ROW.sub(PLACEHOLDER, _RULE.sub(r"\1\1\1", line))


def labelled_values(line: str, name: str) -> Iterator[tuple[str, re.Match[str]]]:
    """Each `QUICK_VALUE` of a line of the kind `name`, with a label that is the same in all the kind's lines.

    In `HTTP/1.1" 200`, the status is `HTTP 2`: the second value after that word. A part of a date or name has none.
    """
    own, labels, word, start = set(WORD.findall(name)), Counter[str](), "", 0
    parts = {place for date in _dates(line) for place in range(*date.span())}
    parts |= {hyphen.end() for hyphen in re.finditer(r"-(?<=\w-)", line)}
    for value in QUICK_VALUE.finditer(line):
        word = next((one for one in reversed(WORD.findall(line, start, value.start())) if one in own), word)
        labels[word], start = labels[word] + 1, value.end()
        yield "" if value.start() in parts else f"{word} {labels[word]}", value


def place_of_words(line: str, words: list[str]) -> tuple[int, int]:
    """Where these words of its kind stand in a line, or as many of the first as stand together there."""
    own = list(WORD.finditer(_VALUE.sub(lambda value: " " * len(value[0]), _ESCAPED_SPACE.sub("  ", line))))
    joined = f" {' '.join(word[0] for word in own)} "
    for size in range(len(words), 0, -1):
        if (at := joined.find(f" {' '.join(words[:size])} ")) >= 0:
            first = joined.count(" ", 0, at)
            return own[first].start(), own[first + size - 1].end()
    return 0, len(line)
