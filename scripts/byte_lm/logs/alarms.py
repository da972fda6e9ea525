"""The English words with which programs say that something went wrong."""

import re

_GRAVE = r"""fatal|panic(?:ked)?|crit(?:ical)?|emerg(?:ency)?|severe|segfault|segmentation[ ]fault|core[ ]dumped
    |traceback|crash(?:ed|ing)?|abort(?:ed|ing)?|killed|out[ ]of[ ]memory|oom|deadlock|corrupt(?:ed|ion)?|no[ ]space"""
_BAD = r"""err|errors?|errno|fail(?:s|ed|ing|ures?)?|exceptions?|refused|denied|rejected|forbidden|unauthori[sz]ed
    |timed[ ]out|timeout|unreachable|unavailable|unable|can(?:not|'t|[ ]not)|could(?:n't|[ ]not)|not[ ]found|no[ ]such
    |does(?:n't|[ ]not)[ ]exist|invalid|illegal|unexpected(?:ly)?|broken|lost|severed|exceeded|exhausted|mismatch
    |terminated|died|bad|missing|undefined|unrecoverable|uncorrectable|overflow|reset[ ]by[ ]peer|non-zero
    |giving[ ]up"""
_MILD = r"warn(?:ing)?|retry(?:ing)?|unknown|expired|not|no"
# A word that is part of a name or a path, such as libgpg-error or errors.py, says nothing.
_ALARM = re.compile(
    rf"""(?<![\w/-])(?<!\w\.)(?i:(?P<grave>{_GRAVE})|(?P<bad>{_BAD})|(?P<mild>{_MILD}))(?![\w/-]|\.\w)
    |(?P<named>\b[A-Z]\w*(?:Error|Exception)\b|\bE(?:CONN[A-Z]+|NOENT|ACCES|NOMEM|NOSPC|PIPE|TIMEDOUT)\b|\bSIG(?:SEGV|KILL|ABRT|BUS)\b)""",
    re.VERBOSE,
)
_NONE_WENT_WRONG = re.compile(
    r"""(?<![\w.:,-])(?:0|no|without)[ ](?:errors?|fail\w+|warnings?)\b(?!:)
    |\b(?:errors?|err|fail\w+|unreachable)["']?[ ]?[=:][ ]?(?:0(?![\w.])|false|null|none|nil|""|\[\])
    |\btimeout["']?[ ]?[=:][ ]?\d""",
    re.VERBOSE | re.IGNORECASE,
)
LEVEL = re.compile(r"\b(?:TRACE|DEBUG|INFO|NOTICE|WARN(?:ING)?|ERROR|SEVERE|CRITICAL|FATAL)\b")
_CALM_LEVEL = re.compile(r"""\b(?:DEBUG|INFO)\b|level["']?[=:] ?["']?(?:debug|info)""")
WEIGHTS = {"grave": 2.5, "bad": 2.0, "named": 2.0, "mild": 0.5}
LONG_LINE = 200  # a longer one, such as a command or a dump of settings, often has such a word by chance


def alarm_words(text: str) -> list[str]:
    return [match[0].lower() for match in _ALARM.finditer(text)]


def alarm(line: str) -> float:
    """How many times odder a line is for its words: 1 for a calm line, 3 with "error", and up to 6 with several."""
    found = {match[0].lower(): match for match in _ALARM.finditer(_NONE_WENT_WRONG.sub(" ", line))}
    weights = sorted((WEIGHTS[str(match.lastgroup)] for match in found.values()), reverse=True)
    total = sum(weight / 2**place for place, weight in enumerate(weights))
    total *= (LONG_LINE / max(len(line), LONG_LINE)) ** 0.5
    # A program that itself calls the line INFO is mostly right. Only the first level in a line is the line's own.
    calm = _CALM_LEVEL.search(line)
    return 1 + (total / 2 if calm and not any(match.start() < calm.start() for match in found.values()) else total)


def is_alarming(line: str) -> bool:
    return alarm(line) >= 2
