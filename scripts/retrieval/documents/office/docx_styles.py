"""What a Word paragraph or run inherits from its styles, and the automatic numbers of paragraphs."""

import re
from collections import defaultdict
from collections.abc import Callable

from triptych.retrieval.documents.layout.notation import LATIN, in_font, lettered, roman
from triptych.retrieval.documents.office.package import Element, attribute, find, find_all, is_on, local_name, qualified

BODY_TEXT_LEVEL = "9"  # outline levels 0 to 8 are headings
LONGEST_STYLE_CHAIN = 20
LONGEST_LABEL = 100
_HEADING_STYLE = re.compile(r"heading \d|title", re.IGNORECASE)  # Word stores these names in English in any language
_ALPHABETS = {
    "lowerLetter": LATIN,
    "upperLetter": LATIN.upper(),
    "russianLower": "абвгдежзиклмнопрстуфхцчшщыэюя",
    "russianUpper": "АБВГДЕЖЗИКЛМНОПРСТУФХЦЧШЩЫЭЮЯ",
    "hebrew2": "אבגדהוזחטיכלמנסעפצקרשת",
    "arabicAlpha": "أبتثجحخدذرزسشصضطظعغفقكلمنهوي",
    "ganada": "가나다라마바사아자차카타파하",
    "ideographTraditional": "甲乙丙丁戊己庚辛壬癸",
    "chicago": "*†‡§",
}
_WORDS = "One Two Three Four Five Six Seven Eight Nine Ten Eleven Twelve Thirteen Fourteen Fifteen Sixteen Seventeen"
_CARDINALS = dict(enumerate([*_WORDS.split(), "Eighteen", "Nineteen", "Twenty"], 1))
_PLACES = "First Second Third Fourth Fifth Sixth Seventh Eighth Ninth Tenth Eleventh Twelfth"
_ORDINALS = {number: f"{word}th" for number, word in _CARDINALS.items() if number < 20}
_ORDINALS |= dict(enumerate(_PLACES.split(), 1))

Look = dict[str, Element]  # a run's or a paragraph's settings, by name


def _ordinal(number: int) -> str:
    return f"{number}{'th' if number % 100 in (11, 12, 13) else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"


def _ideographs(number: int) -> str:
    tens, ones = divmod(number, 10)
    digits = ["", *"一二三四五六七八九"]
    return digits[tens] * (tens > 1) + "十" * (tens > 0) + digits[ones] if 0 < number < 100 else str(number)


_FORMATS: dict[str | None, Callable[[int], str]] = {
    "none": lambda number: "",
    "decimalZero": "{:02}".format,
    "lowerRoman": roman,
    "upperRoman": lambda number: roman(number).upper(),
    "ordinal": _ordinal,
    "cardinalText": lambda number: _CARDINALS.get(number, str(number)),
    "ordinalText": lambda number: _ORDINALS.get(number, _ordinal(number)),
    "decimalEnclosedParen": "({})".format,
    "decimalEnclosedFullstop": "{}.".format,
    **dict.fromkeys(
        ("chineseCounting", "chineseCountingThousand", "japaneseCounting", "taiwaneseCounting"), _ideographs
    ),
}


def formatted(number: int, form: str | None) -> str:
    """`form` is one of Word's names for a way to count. One that is not known here gives digits."""
    return lettered(number, _ALPHABETS[form]) if form in _ALPHABETS else _FORMATS.get(form, str)(number)


def _by_id(elements: list[Element], name: str) -> dict[str | None, Element]:
    return {element.get(qualified(name)): element for element in elements}


def look_of(settings: Element) -> Look:
    """The two parts of a paragraph's numbering are inherited separately, so they come up one level."""
    if settings is None:
        return {}
    look = {local_name(one): one for one in settings}
    return look | look_of(look.pop("numPr", None))


def value(look: Look, name: str, key: str = "w:val") -> str | None:
    return look[name].get(qualified(key)) if name in look else None


class Styles:
    def __init__(self, root: Element) -> None:
        self._styles = _by_id(find_all(root, "w:style"), "w:styleId")
        self._looks: dict[tuple[str | None, str], Look] = {}

    def _chain(self, name: str | None) -> list[Element]:
        """The style, and then those that it is based on."""
        chain: list[Element] = []
        while name and name in self._styles and len(chain) < LONGEST_STYLE_CHAIN:
            chain.append(self._styles[name])
            name = attribute(chain[-1], "w:basedOn")
        return chain

    def look(self, name: str | None, kind: str) -> Look:
        """`kind` is `w:pPr` for what it sets of a paragraph, and `w:rPr` of a run."""
        if (name, kind) not in self._looks:
            look = self._looks[name, kind] = {}
            for style in reversed(self._chain(name)):
                look |= look_of(find(style, kind))
                if _HEADING_STYLE.fullmatch(attribute(style, "w:name") or ""):
                    look["outlineLvl"] = style  # it has no value, and so is not the level of body text
        return self._looks[name, kind]

    def of_paragraph(self, paragraph: Element) -> Look:
        own = look_of(find(paragraph, "w:pPr"))
        return self.look(value(own, "pStyle"), "w:pPr") | own

    def of_run(self, settings: Element, paragraph_style: str | None) -> Look:
        own = look_of(settings)
        return self.look(paragraph_style, "w:rPr") | self.look(value(own, "rStyle"), "w:rPr") | own


def is_heading(paragraph: Look) -> bool:
    return "outlineLvl" in paragraph and value(paragraph, "outlineLvl") != BODY_TEXT_LEVEL


class Numbering:
    """Counts paragraphs as Word does when it lays out the page. The file stores only the rules."""

    def __init__(self, root: Element, styles: Styles) -> None:
        self._styles = styles
        self._lists = _by_id(find_all(root, "w:num"), "w:numId")
        self._definitions = _by_id(find_all(root, "w:abstractNum"), "w:abstractNumId")
        # Lists with one definition count on from each other. By that definition and the level, the last number.
        self._counts: dict[str | None, dict[int, int]] = defaultdict(dict)
        self._begun: set[tuple[str | None, int]] = set()

    def _rules(self, list_id: str | None) -> tuple[str | None, dict[int, Element], dict[int, int]]:
        """The list's definition, the rule of each level, and the numbers that this list starts again from."""
        definition = attribute(self._lists.get(list_id), "w:abstractNumId")
        if style := attribute(self._definitions.get(definition), "w:numStyleLink"):
            definition = attribute(
                self._lists.get(value(self._styles.look(style, "w:pPr"), "numId")), "w:abstractNumId"
            )
        rules = _by_id(find_all(self._definitions.get(definition), "w:lvl")[:9], "w:ilvl")
        levels, starts = {int(level or 0): rule for level, rule in rules.items()}, {}
        for level, override in _by_id(find_all(self._lists.get(list_id), "w:lvlOverride")[:9], "w:ilvl").items():
            if (rule := find(override, "w:lvl")) is not None:
                levels[int(level or 0)] = rule
            if start := attribute(override, "w:startOverride"):
                starts[int(level or 0)] = int(start)
        return definition, levels, starts

    def next_label(self, paragraph: Look) -> str:
        """Such as `7.2` or `(b)`. A bullet gives none, unless it is a box or a tick."""
        list_id, style = value(paragraph, "numId"), value(paragraph, "pStyle")
        if list_id in (None, "0"):
            return ""
        definition, levels, starts = self._rules(list_id)
        of_style = (level for level, rule in levels.items() if style and attribute(rule, "w:pStyle") == style)
        level = int(value(paragraph, "ilvl") or next(of_style, 0))
        if level not in levels:
            return ""

        def first(one: int) -> int:
            return starts.get(one, int(attribute(levels.get(one), "w:start") or 0))

        counts, rule = self._counts[definition], levels[level]
        if level in starts and (list_id, level) not in self._begun:
            counts.pop(level, None)
        self._begun.add((list_id, level))
        counts[level] = counts[level] + 1 if level in counts else first(level)
        for other in levels:
            if other < level:
                counts.setdefault(other, first(other))
            elif other > level and level < int(attribute(levels[other], "w:lvlRestart") or other):
                counts.pop(other, None)

        def number(found: re.Match[str]) -> str:
            one = int(found[1]) - 1
            form = attribute(levels.get(one), ".//w:numFmt")
            is_legal = is_on(find(rule, "w:isLgl")) and form != "decimalZero"  # Article IV has the clause 4.1
            return formatted(counts.get(one, first(one)), None if is_legal else form)

        pattern = (attribute(rule, "w:lvlText") or "")[:LONGEST_LABEL]
        if attribute(rule, "w:numFmt") == "bullet":
            sign = in_font(pattern, attribute(rule, "w:rPr/w:rFonts", "w:ascii"))
            return sign if sign in "☐☑☒✓✗" else ""
        return "" if is_on(find(rule, "w:rPr/w:vanish")) else re.sub("%([1-9])", number, pattern)
