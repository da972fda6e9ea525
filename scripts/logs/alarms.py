"""The English words with which programs say that something went wrong."""

import re
from collections.abc import Iterator
from functools import lru_cache

_GRAVE = r"""fatal|panic(?:ked)?|crit(?:ical)?|emerg(?:ency)?|severe|segfault|segmentation[ ]fault|core[ ]dumped
    |traceback|crash(?:ed|ing)?|abort(?:ed|ing)?|killed|out[ ]of[ ]memory|oom|deadlock|corrupt(?:ed|ion)?|no[ ]space"""
_BAD = r"""err|errors?|errno|fail(?:s|ed|ing|ures?)?|exceptions?|refused|denied|rejected|forbidden|unauthori[sz]ed
    |timed[ ]out|timeout|unreachable|unavailable|unable|can(?:not|'t|[ ]not)|could(?:n't|[ ]not)|not[ ]found|no[ ]such
    |does(?:n't|[ ]not)[ ]exist|invalid|illegal|unexpected(?:ly)?|broken|lost|severed|exceeded|exhausted|mismatch
    |terminated|died|bad|wrong|missing|undefined|unrecoverable|uncorrectable|overflow|reset[ ]by[ ]peer
    |non-zero|giving[ ]up|exit(?:ed)?(?:[ ]with)?(?:[ ]code|[ ]status)?:?[ ]-?[1-9]\d*"""
_MILD = r"warn(?:ing)?|retry(?:ing)?|unknown|expired|not|no"
# A word that is part of a name or a path, such as libgpg-error or errors.py, says nothing.
_ALARM = re.compile(
    rf"""(?<![\w/-])(?<!\w\.)(?i:(?P<grave>{_GRAVE})|(?P<bad>{_BAD})|(?P<mild>{_MILD}))(?![\w/-]|\.\w)
    |(?P<named>\b[A-Z]\w*(?:Error|Exception)\b(?!\.\w)
    |\bE(?:CONN[A-Z]+|NOENT|ACCES|NOMEM|NOSPC|PIPE|TIMEDOUT)\b|\bSIG(?:SEGV|KILL|ABRT|BUS)\b)""",
    re.VERBOSE,
)
_NONE_WENT_WRONG = re.compile(
    r"""(?<![\w.:,-])(?:0|no|without)[ ](?:tests[ ])?(?:errors?|fail\w+|warnings?)\b(?!:)
    |\b(?:errors?|err|fail\w+|unreachable)["']?[ ]?[=:][ ]?(?:0(?![\w.])|false|null|none|nil|""|\[\])
    |\btimeout["']?[ ]?[=:][ ]?\d""",
    re.VERBOSE | re.IGNORECASE,
)
LEVEL = re.compile(r"\b(?:TRACE|DEBUG|INFO|NOTICE|WARN(?:ING)?|ERROR|SEVERE|CRITICAL|FATAL)\b")
_LOW_LEVEL = re.compile(r"""(?:\b(?=[A-Z]{4})|level["']?[=:] ?["']?)(?i:debug|info|(warn(?:ing)?))\b""")
WEIGHTS = {"grave": 2.5, "bad": 2.0, "named": 2.0, "mild": 0.75}
INFO, WARNING, LATE = 0.3, 0.7, 0.4  # each lessens a word's weight
EARLY = 200  # later in a line, as in a command or a dump of settings, such a word often stands by chance
_SEVERITIES = {"I": "INFO", "W": "WARNING", "E": "ERROR", "F": "FATAL"}
SEVERITY_LETTER = r"[IWEF](?=\d[\d/-]{2,9}[ T]\d\d:\d\d)"  # as in `E0901 10:00:00`, which Kubernetes and torch write
_SEVERITY = re.compile(rf"{SEVERITY_LETTER}(?<!\w.)")
_OUTCOME = re.compile(r"\b(?:exit\w*|(?:return)?code|status|rc)\b", re.IGNORECASE)
_CAPTION = re.compile(r"""((?:[a-zA-Z]+ )?[a-zA-Z_]+["'(| ]*(?:[=:]["' ]*)?)?-?$""")


def with_severity(line: str) -> str:
    return _SEVERITY.sub(lambda letter: f"{_SEVERITIES[letter[0]]} ", line)


@lru_cache(2**16)
def is_telling(text: str) -> bool:
    """Whether it has an alarm word or a level. Lines that differ in such a word are never one kind."""
    return bool(_ALARM.search(text) or LEVEL.search(text))


def _weighed(line: str) -> Iterator[tuple[str, float]]:
    for word in _ALARM.finditer(line := _NONE_WENT_WRONG.sub(" ", with_severity(line))):
        # A program that itself calls the line INFO or WARNING is mostly right.
        level = _LOW_LEVEL.search(line, 0, min(word.start(), EARLY))
        weight = WEIGHTS[str(word.lastgroup)] * (1 if not level else WARNING if level[1] else INFO)
        yield word[0], weight * max(LATE, min(1, EARLY / word.end()))


def alarm(line: str) -> float:
    """How many times odder a line is for its gravest word: 1 for a calm line, and 3 with "error"."""
    return 1 + max((weight for _, weight in _weighed(line)), default=0)


def serious_words(line: str) -> list[str]:
    return [word for word, weight in _weighed(line) if weight > WEIGHTS["mild"]]


def counts_failures(line: str, start: int, end: int) -> bool:
    """Whether the words beside a number call it an exit status, or a count of things that went wrong."""
    caption = _CAPTION.findall(LEVEL.sub("", line[max(0, start - 60) : start]))[0]
    words = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", caption)
    after = "" if "=" in caption or ":" in caption else re.findall(r"(?: [a-zA-Z]+){0,2}", line[end : end + 60])[0]
    is_returned = words.endswith("returned ") and not after  # as opposed to `returned 12 rows`
    return bool(is_returned or _OUTCOME.search(words) or serious_words(words + after))
