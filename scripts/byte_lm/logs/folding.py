"""Takes what is never news out of a line: dates, times, ids, addresses, numbers and colour codes.

`Jun 5 10:02:11 job 42 ended` is *folded* to `0 job 0 ended`. What was taken out are the line's *values*.
"""

import json
import re
from contextlib import suppress

KIND_CHARACTERS = 4096  # only so much of a line is looked at
PLACEHOLDER = "0"

_MONTHS = "January February March April May June July August September Sept October November December"
_DAYS = "Monday Tuesday Tues Wednesday Thursday Thurs Friday Saturday Sunday"


def _spellings(names: str) -> str:
    """Whole or in three letters. In lower case, "may" and "sat" are ordinary words."""
    spelled = {case(name[:end]) for name in names.split() for end in (3, None) for case in (str, str.upper)}
    return f"(?:{'|'.join(sorted(spelled))})"


_MONTH = _spellings(_MONTHS)
# A day of the month is taken with its month, or it would look like a status code.
_DATE_WORD = rf"(?=[A-Z])(?:{_MONTH}(?: +\d\d?(?![\w:]))?|{_spellings(_DAYS)}|[AP]M|UTC|GMT|[ECMPBIJ][SD]T|[CEW]ES?T)"
_PART = "|".join(
    (
        r"(?:[0-9a-fA-F]{0,4}+:){2,}+[0-9a-fA-F]{1,4}+(?!\w)",  # a time, or an IPv6 or MAC address
        rf"\d\d? (?=[A-Z]){_MONTH}\b",
        r"[\w.+-]{1,64}+@[\w-]++(?:\.[\w-]++)+",  # a mail address
        r"[A-Za-z_-]*+\d[\w-]*+",  # a word with a digit in it
        r"(?:[a-f]{6,}+|[A-F]{6,}+)\b",  # a hash that happens to have no digit
        rf"{_DATE_WORD}\b",
    )
)
_VALUE = re.compile(rf"(?<![\w-])((?:{_PART})(?:[.:/+](?:{_PART}))*+)", re.ASCII)
_VALUES_IN_A_ROW = re.compile(r"0(?:[ ,.:/+-]++0)++")
_RULE = re.compile(r"([^\w\s])\1{3,}")  # a row of dots or stars, whose length follows from the text beside it
# As a terminal gets them, and as JSON and syslog spell them out.
_COLOUR = re.compile(r"(?:\x1b|\\u001[bB]|\\x1[bB]|[#\\]033)(?:\[[0-?]*+[ -/]*+[@-~]|\(B)")
_ESCAPED_SPACE = re.compile(r"\\[nrt]")
WORD = re.compile(r"[^\W\d_]+")


def without_colour(line: str) -> str:
    return _COLOUR.sub("", line) if "[" in line else line


def _in_key_order(line: str) -> str:
    """Some programs write a JSON object's keys in another order each time."""
    with suppress(ValueError, RecursionError):
        return _ESCAPED_SPACE.sub(" ", json.dumps(json.loads(line), sort_keys=True, ensure_ascii=False))
    return line


def split_values(line: str) -> tuple[str, list[str]]:
    """The line with a placeholder for each value, and the values."""
    if line.startswith('{"'):
        line = _in_key_order(line)
    parts = _VALUE.split(line[:KIND_CHARACTERS])
    return PLACEHOLDER.join(parts[::2]), parts[1::2]


def tidied(rest: str) -> str:
    """The second step of folding, which is apart since its result can be kept: few lines differ after the first."""
    return _VALUES_IN_A_ROW.sub(PLACEHOLDER, _RULE.sub(r"\1\1\1", " ".join(rest.split())))


def fold(line: str) -> str:
    return tidied(split_values(without_colour(line))[0])


def place_of_value(line: str, value: str, field: int) -> tuple[int, int]:
    """Where a value stands in the line. In JSON, whose keys were sorted, it is the nearest with that text."""
    found = [
        (abs(number - field), match.span()) for number, match in enumerate(_VALUE.finditer(line)) if match[0] == value
    ]
    return min(found)[1] if found else (0, 0)


def place_of_words(line: str, folded: str, start: int, end: int) -> tuple[int, int]:
    """Where the words of `folded[start:end]` stand in the line. Without any, it is the whole line."""
    hidden = _VALUE.sub(lambda value: PLACEHOLDER * len(value[0]), _ESCAPED_SPACE.sub("  ", line))
    own = list(WORD.finditer(hidden))
    texts, cursor, places = [word[0] for word in own], 0, []
    for word in WORD.finditer(folded, 0, len(folded)):
        if word.start() < end and word[0] in texts:
            cursor = texts.index(word[0], cursor if word[0] in texts[cursor:] else 0) + 1
            if word.end() > start:
                places.append(own[cursor - 1].span())
    return (min(places)[0], max(places)[1]) if places else (0, len(line))
