"""Our addition: what is done with a question's words by rule, since a small model does it badly. English only."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

from .processing_context import Segment, Value, read_date, read_number
from .processing_requests import VERIFY_PREFIX, Decision


class Unanswerable(ValueError):
    """Says why any answer to a request would be a guess."""


# ---- Emoji and signs ----

# These signs' Unicode names miss their meaning. Any other is read by its name.
MEANINGS = {
    "<": "less than", "≤": "at most", "≥": "at least", "×": "times", "≈": "about", "→": "to", "✅": "yes", "❌": "no",
    "❤": "love it", "♥": "love it", "😡": "furious", "🤬": "furious", "😤": "angry", "🤮": "disgusting", "💩": "awful",
    "👍": "thumbs up, good", "👎": "thumbs down, bad", "🖕": "insult", "💯": "excellent", "🙄": "annoyed",
    "🙏": "thanks", "⭐": "stars", "★": "stars", "☆": "empty stars", "😂": "laughing", "😒": "annoyed",
}  # fmt: skip
_EMOJI_STYLES = re.compile("[\ufe0e\ufe0f\U0001f3fb-\U0001f3ff]")  # presentation and skin tones
_SIGNS = re.compile(r"([^\w\s\x00-\x7f]|<(?=[\s=\d$]))\1*")  # `<` may also begin a tag, where it means nothing


def spelled_out(text: str, is_known: Callable[[str], bool]) -> str:
    """With words in place of the emoji and signs that a tokenizer does not know."""

    def words(run: re.Match[str]) -> str:
        sign, kind = run[1], unicodedata.category(run[1])
        if not kind.startswith("S") or is_known(sign):
            return run[0]
        meaning = MEANINGS.get(sign) or unicodedata.name(sign, "").lower().removesuffix(" sign")
        count = f"{len(run[0])} " if meaning.endswith("stars") else ""
        return f" ({count}{meaning}) " if kind == "So" else f" {meaning} "

    return _SIGNS.sub(words, re.sub(r"<3\b(?=\W*$)", "❤", _EMOJI_STYLES.sub("", text).replace("<=", "≤")))


# ---- Questions and options ----

_AUXILIARY = "is|are|was|were|am|do|does|did|has|have|had|can|could|will|would|should|shall|may|might|must"
_TEXTS = "text|message|review|tweet|e?mail|ticket|comment|post|article|question|issue|request|customer|person|product"
_SPEAKERS = "customer|client|user|passenger|guest|caller|buyer|patient|sender|reviewer|employee|student|applicant"
_NOUN_ENDS = r"(?![\w'’]| (?:service|support|experience|interface|id|name|number|type)\b)"
_SPEAKER = re.compile(rf"(?i)\b(?:{_AUXILIARY}) (?:the|this) ({_SPEAKERS}){_NOUN_ENDS}")
# Only a question whose subject is one word, or one after "the", is turned round. Others are too easily garbled.
_INVERTED = re.compile(
    r"(?i)(?P<asked>(?:what|which|how)\b.*?) (?P<verb>is|are|was|does) "
    rf"(?P<subject>the \w+|this(?: (?:{_TEXTS}))?|it)\b ?(?P<rest>.*?)[?. ]*"
)
_FOR_YES_OR_NO = re.compile(
    rf"(?i)(?P<verb>{_AUXILIARY}) (?P<subject>(?:the|this) (?:{_TEXTS}|{_SPEAKERS}|writer|author|intent)|this|it)"
    rf"{_NOUN_ENDS} (?P<rest>.*?)[?. ]*"
)
_CONTRACTIONS = {r"\b(c)an(?:'t|not)": r"\1an not", r"\b(w)on't": r"\1ill not", "n't": " not"}
# Each negation, and what stands in its place in the plain question.
_NEGATIONS = {
    "(?:false|untrue) that": "true that", "(?:not|never)(?! only| just)": "", "no longer": "still",
    r"no(?= \w+[^s\W]s\b)": "", r"no(?= one\b)": "any", "no(?= [aeio])": "an", "no(?! (?:more|less|fewer) than)": "a",
    "nothing": "anything", "nobody": "anybody", "fails? to": "", r"lack(?! of\b)": "have",
    "unrelated to": "related to", "(?:anything|something) (?:other than|but|except)": "", "free (?:of|from)": "with",
}  # fmt: skip
# After one of these, a negation is another clause's, as in "Do they say that it is not working?"
_NEW_CLAUSE = re.compile(rf"""(?i)[,:;"“]| '|\b(?:{_AUXILIARY}|(?<=\w )that|says?|to|if|why|who|which|and|or|but)\b""")
LONGEST_SUBJECT = 5  # words, with the verb that may follow it
_CATCH_ALL = re.compile(
    r"(?:(?:all|any|an|some) ?)?others?(?: (?:topic|reason|issue|intent|thing|kind|type|request|categor)\w*)?"
    r"|(?:some|any|every)thing else|none(?: of .*| appl\w+)?|neither.*|misc(?:ellaneous)?|unknown|unrelated|n/a"
    r"|irrelevant|not applicable|off.topic|out.of.scope|no match"
)


def catch_alls(decision: Decision) -> list[int]:
    """The options that stand for whatever the others leave, as "other" does, or "not spam" beside "spam"."""
    names = [re.split(r"[:(,]| [-/] ", text.casefold().replace("_", " "))[0].strip(" .") for text in decision.texts]
    rest = {f"{prefix}{name}" for name in names for prefix in ("not ", "non-", "no ")} if len(names) == 2 else set()
    found = [index for index, name in enumerate(names) if _CATCH_ALL.fullmatch(name) or name in rest]
    found = found or [index for index, name in enumerate(decision.ids) if _CATCH_ALL.fullmatch(name.casefold())]
    return found if decision.type in ("choice", "multi_choice") and len(found) < len(names) else []


def _last_sentence(question: str) -> tuple[str, str]:
    *before, last = re.split(r"(?<=[.!?:]\s)(?=[A-Z])|(?<=\n)", question.strip())
    return "".join(before), last


def without_negation(question: str) -> tuple[str, bool]:
    """The plain form of a question for yes or no, and whether its answer is the opposite of this one's."""
    before, last = _last_sentence(question)
    for short, full in _CONTRACTIONS.items():
        last = re.sub(rf"(?i){short}\b", full, last.replace("’", "'"))
    found = [(match, plain) for word, plain in _NEGATIONS.items() if (match := re.search(rf"(?i)\b{word}\s", last))]
    if not found:
        return question, False
    negation, plain = min(found, key=lambda each: each[0].start())
    opening, rest = last[: negation.start()], last[negation.end() :]
    subject = re.sub(rf"(?i)\b(?:{_AUXILIARY})\b", "", opening.rpartition("it true that")[2], count=1).strip()
    is_a_part = (
        re.match(r"(?i)(?:do|does|did) (?!not).*\bnot (?:to|\w+ing)\b", last)  # "Do they mention not paying?"
        or re.search(r"\b(?:but|and)\b", re.sub("between .*? and", "", rest))
        or (" about " in opening and "thing " not in negation[0])
    )
    if is_a_part or _NEW_CLAUSE.search(subject.removesuffix(" have")) or len(subject.split()) > LONGEST_SUBJECT:
        return question, False
    simpler, is_opposite = without_negation(before + " ".join(f"{opening}{plain} {rest}".split()))
    return simpler, not is_opposite


def _sentence(subject: str, verb: str, rest: str) -> str:
    """Turns a question's words round. "the guest", "does" and "want tea" give "The guest wants tea."."""
    if (verb := verb.lower()) == "does" and not re.match(r"(?:\w+ly|ever|also|still|often)\b", rest):
        main, _, rest = rest.partition(" ")
        verb = "has" if main == "have" else main + ("es" if main.endswith(("s", "sh", "ch", "x", "o")) else "s")
    return " ".join(f"{subject[0].upper()}{subject[1:]} {verb} {rest}".split()) + "."


def statement(question: str, option: str, stands_alone: bool = False) -> str:
    """What is true if the option is the answer. "What does the guest want?" and "tea" give "The guest wants tea.".

    A question that cannot be turned round is followed by the option. That ranks options well, but no text entails it.
    So where it matters whether an option fits at all, the option `stands_alone` as a topic.
    """
    last = _last_sentence(question)[1]
    if option.endswith((".", "!")):
        return option
    if not (parts := _INVERTED.fullmatch(last)) or (parts["verb"] == "does" and not parts["rest"]):
        return f"{last} {option}" if " " in last and not stands_alone else f"This text is about {option}."
    asked, verb, subject, rest = parts.groups()
    if verb != "does" and subject.startswith("the ") and not rest.startswith(("about", "for", "to ")):
        subject, rest = f"{subject} {rest}", ""  # as in "What is the cause of it?"
    main, _, after = rest.partition(" ") if verb == "does" else ("", "", rest)
    said = f"{main} {option} {after}" if asked.lower().startswith("how") else f"{rest} {option}"
    return _sentence(subject, verb, said)


def affirmation(question: str) -> str | None:
    """What is true if the answer is yes. None if it is not clear where the question's subject ends."""
    before, last = _last_sentence(question)
    parts = _FOR_YES_OR_NO.fullmatch(last)
    return parts and before + _sentence(parts["subject"], parts["verb"], parts["rest"])


def with_speaker(question: str, text: str) -> str:
    """A message does not say that a customer wrote it. The judge has to be told, or finds nothing about one in it."""
    return f'The {speaker[1].lower()} says: "{text}"' if (speaker := _SPEAKER.search(question)) else text


def rating_ends(question: str, levels: Sequence[str]) -> list[str]:
    """The first and the last level in words. Those that say only how much, as "3" does, borrow the question's."""
    ends, quality = [levels[0], levels[-1]], re.match(r"(?i)how (\w+) (?:is|are|was)\b", _last_sentence(question)[1])
    if not all(re.fullmatch(r"(?i)\W*\d.*|(?:very )?(?:low|high)|none|not at all|very|extremely", end) for end in ends):
        return ends
    first, last = (read_number(end.split()[0]) or 0 for end in ends)
    order = -1 if first > last or re.search("(?i)high|^very$|extremely", ends[0]) else 1
    return [f"not {quality[1]}", f"very {quality[1]}"][::order] if quality else []


# ---- Comparisons of a field with a number, a date or another field ----

_LESS = "(?:less|fewer|lower|smaller|earlier|cheaper|shorter|lighter) than"
_MORE = "(?:more|greater|higher|larger|bigger|later|longer|heavier) than"
_OR_EQUAL = "(?:[oi]n|at|equal to) or "
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:r?uary|ch|il|e|y|ust|t|t?ember|ober)?"
_DATE = rf"\d{{4}}-\d\d(?:-\d\d(?: \d\d:\d\d(?::\d\d)?)?)?|(?:\d\d? )?{_MONTH}(?: \d\d?)?,? \d{{4}}"
_ISO_START = r"\d{4}(?:-(?:0[1-9]|1[0-2])(?:-\d\d .*)?)?"  # a year, a month or a time
_SCALES = {"k": 1e3, "thousand": 1e3, "million": 1e6, "billion": 1e9}
_NUMBER = rf"[-−]?[$€£]?\d+(?:,\d{{3}})*(?:\.\d+)?(?: ?(?:{'|'.join(_SCALES)}))?%?"
_BOUND = rf"(?<![\w/.,:-])(?:{_DATE}|{_NUMBER})(?![\w/%]|[.,:]\d)"
_COUNTS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
# In turn, these rewrite a comparison as signs and a bound. The signs say where a value may lie: below, on or above it.
_AS_SIGNS = {rf"\b{word}\b": str(count) for count, word in enumerate(_COUNTS)} | {
    r"(?<=\d)(?:st|nd|rd|th)\b(?: of)?|(?<=\b[a-z]{3})\.(?= \d)|(?<=\?) answer .*": "",
    r"\b(\d{4})/(\d\d)/(\d\d)": r"\1-\2-\3",
    rf"(?:between|from) ({_BOUND}) (?:and|to) ({_BOUND})": r">= \1 and <= \2",
    rf"(?!\d{{4}}-\d\d\b)({_BOUND})(?: to | ?[-–] ?)({_NUMBER})": r">= \1 and <= \2",
    rf"({_BOUND})( \w+)?(?:\+| (?:or|and) (?:more|higher|above|over|greater|later|up)(?=\W*$| and))": r">= \1\2",
    rf"({_BOUND})( \w+)? (?:or|and) (?:less|fewer|lower|below|under|earlier)(?=\W*$| and)": r"<= \1\2",
    rf"≤|\b(?:at most|up to|until|by(?= {_DATE})|{_OR_EQUAL}(?:before|below|{_LESS})|{_LESS} or equal to)\b": "<=",
    rf"≥|\b(?:at least|since|{_OR_EQUAL}(?:after|above|{_MORE})|{_MORE} or equal to)\b": ">=",
    r"!=|≠|\b(?:different from|other than)\b": "<>",
    rf"\b(?:under|below|before|prior to|{_LESS})\b": "<",
    rf"\b(?:over|above|after|exceed(?:s|ing)?|{_MORE})\b": ">",
    r"\b(?:exactly|equals?(?: to)?|the same as)\b": "=",
}
_COMPARISON = re.compile(rf"(\bnot? )?([<=>]*) ?({_BOUND}|(?<=[<=>] )[a-z_ ]+(?=\W*$))")
_FILLERS = re.compile(f"{_AUXILIARY}|the|an?|this|that|its?|there|of|in|on|at|for|to|s|true|column")
_UNITS = "ms seconds minutes hours days weeks months years kg g lb km m miles kb mb gb usd dollars eur euros stars"
_KINDS = "date time count value"  # like a unit, these may be in a field's name and not in the question, or the reverse
_JOINT = r"\b(?:and|but|or)\b"
_CALENDAR = rf"\b(?:{_MONTH}|[a-z]+day|weekend|ago|last|next|older|newer|this (?:week|month|year))\b"
_MORE_ASKED = rf"{_CALENDAR}|{_JOINT}|\b(?:twice|half|about|with|who|because|not|neither)\b"
_ROW_DATE = rf"(?:ed|\b(?:sent|paid|made|written|sold|bought|date|it|this|from)) (?:[<=>]+|in|on) ?{_BOUND}"
LONGEST_LEAD = 2  # words, without the fillers
SHORT_CELL = 20  # characters. A longer text is no number that was written wrongly


class _Field(NamedTuple):
    text: str
    value: Value | None


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold())


def _stems(text: str) -> set[str]:
    """Its words, cut so that `ship_date` and "shipped" have one in common."""
    ending = r"(?<=\w\w)(?:(\w)\1(?=ed|ing))?(?:ing|ed|es|e|s)?$"
    return {re.sub(ending, r"\1", word, count=1) for word in _words(text) if not _FILLERS.fullmatch(word)}


@lru_cache(maxsize=256)
def _with_signs(question: str) -> str:
    text = " ".join(question.casefold().split())
    for words, signs in _AS_SIGNS.items():
        text = re.sub(words, signs, text)
    return text


def _named(text: str, names: Sequence[str], or_in_part: bool) -> list[str]:
    """The names whose words are all in the text, but not `amount` where `refund_amount` is.

    In part, "price" names `unit_price` and "shipped" names `ship_date`, but "order" does not name `order_id`.
    """
    said, stems = _stems(text), {name: _stems(name) for name in names}
    whole = [name for name in names if stems[name] and stems[name] <= said]
    whole = [name for name in whole if not any(stems[name] < stems[other] for other in whole)]
    implied = said | _stems(f"{_UNITS} {_KINDS}")
    in_part = [name for name in names if stems[name] & said and _stems(_words(name)[-1]) <= implied]
    return whole or (in_part if or_in_part else [])


def named_columns(question: str, kinds: Mapping[str, str]) -> list[str]:
    """The columns that a question is about. `kinds` has each one's kind: text, number or datetime."""
    signed, named = _with_signs(question), _named(question, list(kinds), or_in_part=False)
    has_date = re.search(rf"{_DATE}|(?:[<>]=?|in) (?:19|20)\d\d\b|\bago\b", signed)
    valued = [name for name, kind in kinds.items() if kind != "text" and (has_date or kind != "datetime")]
    if re.search(rf"[<=>]|{_BOUND}", signed):
        named += [name for side in re.split("[<=>]+", signed) for name in _named(side, valued, or_in_part=True)]
    # "Was it opened before 2020?" is about the row's date, but "Does it mention events before 2020?" is not.
    if has_date and re.search(_ROW_DATE, signed) and not set(named) & set(valued):
        named += [name for name in kinds if kinds[name] == "datetime"]
    return list(dict.fromkeys(named))


def _fields(segments: Sequence[Segment]) -> dict[str, _Field]:
    fields = {}
    for segment in (segment for segment in segments if segment.source.startswith(("fields.", "state."))):
        name = segment.source.partition(".")[2]
        text = segment.text.removeprefix(f"{name}: ")
        value = segment.spans[0].value if segment.spans else read_date(text) or read_number(text)
        if isinstance(value, datetime) and value.tzinfo:
            value = value.astimezone(UTC).replace(tzinfo=None)
        if value is not None or len(text) <= SHORT_CELL:
            fields[name] = _Field("" if segment.is_null else text, value)
    return fields


def _side(name: str, field: _Field, bound: str, other: _Field | None) -> str:
    """`<`, `=` or `>`: where the field lies, seen from the bound, or from the `other` field if the bound names one."""
    ours: Value | str | None = field.value
    theirs: Value | str | None = other.value if other else None
    if isinstance(ours, datetime) and not other and re.fullmatch(rf"{_DATE}|[12]\d{{3}}", bound):
        day, month = read_date(re.sub(r",? (?=\d{4})", ", ", bound)), read_date(f"1 {bound}")
        start = bound if re.fullmatch(_ISO_START, bound) else ""
        start = f"{day:%Y-%m-%d}" if day else f"{month:%Y-%m}" if month else start
        ours, theirs = str(ours)[: len(start)], start or None  # so each moment of a year is equal to that year
    elif not other and re.fullmatch(_NUMBER, bound) and ("%" in bound) == ("%" in field.text):
        digits, scale = re.findall(r"(.*\d) ?([a-z]*)", bound)[0]
        theirs = float(f"{(read_number(digits) or 0) * _SCALES.get(scale, 1):.15g}")
    if ours is None or type(ours) is not type(theirs):
        raise Unanswerable(f"{name} is {field.text or 'empty'}, which cannot be compared with {bound}")
    return "<" if ours < theirs else ">" if ours > theirs else "="  # type: ignore[operator]


def _asks_only_that(texts: Sequence[str], names: Sequence[str], has_signs: bool) -> bool:
    """Whether the texts before, between and after a question's comparisons could not change what those mean."""
    own, units, words = _stems(" ".join(names)), _stems(_UNITS), _words(texts[0])
    # A few words may lead up to the field, as in "Did the customer pay an amount over 5?" Later ones may be "around".
    start = next((n for n, word in enumerate(words) if _stems(word) & own), len(words) - (not has_signs))
    later = " ".join([*(word for word in words[start:] if not word.endswith("ed")), *texts[1:-1]])
    lead, later = " ".join(words[:start]), f"{re.sub(_JOINT, '', later)} {texts[-1]}"
    if re.search(_MORE_ASKED, lead) or re.search("[<=>*/+]", "".join(texts)) or len(_stems(lead)) > LONGEST_LEAD:
        return False
    return not _stems(later) - own - _stems(_KINDS) - (set() if own & units else units)


def _holds(question: str, fields: Mapping[str, _Field], names: Sequence[str]) -> bool:
    """Whether the question's comparisons are true. `names` are the fields that it is about."""
    pieces = _COMPARISON.split(_with_signs(question))
    texts, negations, signs, bounds = (pieces[start::4] for start in range(4))  # a text lies before and after each
    joints = set(re.findall(_JOINT, " ".join(texts[1:-1])))
    is_ambiguous = ("or" in joints and len(joints) > 1) or (joints and negations[0]) or (len(bounds) > 1 and not joints)
    if not bounds or is_ambiguous or not _asks_only_that(texts, names, bool(signs[0])):
        example = "before 2024-03-31" if isinstance(fields[names[0]].value, datetime) else "over 100"
        raise Unanswerable(f'only a plain comparison of {names[0]} is exact, such as "{example}", in its own unit')
    results, subjects = [], list(names)
    for before, negation, sign, bound, after in zip(texts, negations, signs, bounds, texts[1:]):
        counted = "".join(after.split()[:1])  # as in "over 3 items"
        subjects = _named(counted, names, or_in_part=False) or _named(before, names, or_in_part=True) or subjects
        others = [] if re.search(r"\d", bound) else _named(bound, names, or_in_part=True)
        if len(subjects) > 1 or len(others) > 1 or (others and _stems(bound) - _stems(others[0])):
            raise Unanswerable(f"it is not clear what the question compares, of {' and '.join(names)}")
        side = _side(subjects[0], fields[subjects[0]], bound, fields[others[0]] if others else None)
        results.append((side in (sign or "=")) != bool(negation))
    return any(results) if "or" in joints else all(results)


def _compared_fields(question: str, fields: Mapping[str, _Field]) -> list[str]:
    """Those that the question compares with something. It may also name a field and compare nothing."""
    kinds = {name: type(own.value).__name__ for name, own in fields.items() if own.value is not None or not own.text}
    names, signed = named_columns(question, kinds), _with_signs(question)
    if re.search(rf"[<>]=? ?{_BOUND}", signed):
        return names or _named(question, list(fields), or_in_part=False)  # a cell such as "n/a" is then refused
    is_ordered = _named(" ".join(re.findall(r"(\w+) ?[<=>]", signed)), names, or_in_part=True)  # "amount above average"
    is_calendar = "datetime" in map(kinds.get, names) and re.search(_CALENDAR, signed)
    has_number = re.search(r"\d", question) or re.search(r"\d\W*$", signed)
    return names if is_ordered or is_calendar or has_number or (names[1:] and re.search("[<=>]", signed)) else []


def computed(decision: Decision, segments: Sequence[Segment]) -> list[bool] | None:
    """Which options are right, if the decision compares a field with something. None if it is for the reader."""
    if not (fields := _fields(segments)):
        return None
    question, others = decision.question.removeprefix(VERIFY_PREFIX), catch_alls(decision)
    numbers = [_stems(name) for name, own in fields.items() if isinstance(own.value, float)]
    if (sign := re.fullmatch(r"(.*) (negative|positive)\W*", question)) and _stems(sign[1]) in numbers:
        question = f"{sign[1]} {'<' if sign[2] == 'negative' else '>'} 0"
    if decision.type in ("yes_no", "verify"):
        if not (names := _compared_fields(question, fields)):
            return None
        holds = _holds(question, fields, names)
        return [not holds, holds] if decision.type == "yes_no" else [holds, not holds, False]
    ranges = [text for index, text in enumerate(decision.texts) if index not in others]
    if not all(re.search(f"[<=>] ?{_BOUND}|^{_BOUND}$", _with_signs(text)) for text in ranges):
        return None
    if not (names := _compared_fields(f"{question} {ranges[0]}", fields)):
        return None
    right = {text: _holds(text, fields, names) for text in ranges}
    chosen = [right.get(text, not any(right.values())) for text in decision.texts]
    if sum(chosen) != 1 and decision.type != "multi_choice":
        raise Unanswerable(f"{sum(chosen)} of the options fit {names[0]}, which is {fields[names[0]].text}")
    return chosen
