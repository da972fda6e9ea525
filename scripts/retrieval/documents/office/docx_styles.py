"""What a Word paragraph or run inherits from its styles, and the automatic numbers of paragraphs."""

import re
from collections import defaultdict
from collections.abc import Callable

from triptych.retrieval.documents.layout.notation import LATIN, in_font, lettered, roman
from triptych.retrieval.documents.office.package import MISSING, Node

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


def _ordinal(number: int) -> str:
    return f"{number}{'th' if number % 100 in (11, 12, 13) else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"


def _ideographs(number: int) -> str:
    tens, ones = divmod(number, 10)
    digits = ["", *"一二三四五六七八九"]
    return digits[tens] * (tens > 1) + "十" * (tens > 0) + digits[ones] if 0 < number < 100 else str(number)


_FORMATS: dict[str, Callable[[int], str]] = {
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


def formatted(number: int, form: str) -> str:
    """`form` is one of Word's names for a way to count. One that is not known here gives digits."""
    return lettered(number, _ALPHABETS[form]) if form in _ALPHABETS else _FORMATS.get(form, str)(number)


class Nodes(dict[str, Node]):
    """Elements by their name or id, such as the settings of a run or a paragraph."""

    def __missing__(self, name: str) -> Node:
        return MISSING


def _by_id(elements: list[Node], name: str) -> Nodes:
    return Nodes((element.value(name), element) for element in elements)


def _look_of(settings: Node) -> Nodes:
    """The two parts of a paragraph's numbering are inherited separately, so they come up one level."""
    return Nodes((one.name, one) for one in (*settings, *settings.first("w:numPr")))


class Styles:
    def __init__(self, root: Node) -> None:
        self._styles = _by_id(root.all("w:style"), "w:styleId")
        self._looks: dict[tuple[str, str], Nodes] = {}

    def look(self, name: str, kind: str, depth: int = 0) -> Nodes:
        """With what the style inherits. `kind` is `w:pPr` for a paragraph, `w:rPr` for a run."""
        if not (name and (style := self._styles[name])) or depth == LONGEST_STYLE_CHAIN:
            return Nodes()
        if (name, kind) not in self._looks:
            inherited = self.look(style.first("w:basedOn").value(), kind, depth + 1)
            look = self._looks[name, kind] = Nodes(inherited | _look_of(style.first(kind)))
            if _HEADING_STYLE.fullmatch(style.first("w:name").value()):
                look["outlineLvl"] = style  # it has no value, and so is not the level of body text
        return self._looks[name, kind]

    def of_paragraph(self, paragraph: Node) -> Nodes:
        own = _look_of(paragraph.first("w:pPr"))
        return Nodes(self.look(own["pStyle"].value(), "w:pPr") | own)

    def of_run(self, settings: Node, paragraph_style: str) -> Nodes:
        own = _look_of(settings)
        return Nodes(self.look(paragraph_style, "w:rPr") | self.look(own["rStyle"].value(), "w:rPr") | own)


def is_heading(paragraph: Nodes) -> bool:
    return "outlineLvl" in paragraph and paragraph["outlineLvl"].value() != BODY_TEXT_LEVEL


class Numbering:
    """Counts paragraphs as Word does when it lays out the page. The file stores only the rules."""

    def __init__(self, root: Node, styles: Styles) -> None:
        self._styles = styles
        self._lists = _by_id(root.all("w:num"), "w:numId")
        self._definitions = _by_id(root.all("w:abstractNum"), "w:abstractNumId")
        # Lists with one definition count on from each other. By that definition and the level, the last number.
        self._counts: dict[str, dict[int, int]] = defaultdict(dict)
        self._begun: set[tuple[str, int]] = set()

    def _rules(self, list_id: str) -> tuple[str, dict[int, Node], dict[int, int]]:
        """The list's definition, the rule of each level, and the numbers that this list starts again from."""
        definition = self._lists[list_id].first("w:abstractNumId").value()
        if style := self._definitions[definition].first("w:numStyleLink").value():
            linked = self._lists[self._styles.look(style, "w:pPr")["numId"].value()]
            definition = linked.first("w:abstractNumId").value()
        rules = _by_id(self._definitions[definition].all("w:lvl")[:9], "w:ilvl")
        levels, starts = {int(level or 0): rule for level, rule in rules.items()}, {}
        for level, override in _by_id(self._lists[list_id].all("w:lvlOverride")[:9], "w:ilvl").items():
            if rule := override.first("w:lvl"):
                levels[int(level or 0)] = rule
            if start := override.first("w:startOverride").value():
                starts[int(level or 0)] = int(start)
        return definition, levels, starts

    def next_label(self, paragraph: Nodes) -> str:
        """Such as `7.2` or `(b)`. A bullet gives none, unless it is a box or a tick."""
        list_id, style = paragraph["numId"].value(), paragraph["pStyle"].value()
        if list_id in ("", "0"):
            return ""
        definition, levels, starts = self._rules(list_id)
        of_style = (level for level, rule in levels.items() if style and rule.first("w:pStyle").value() == style)
        level = int(paragraph["ilvl"].value() or next(of_style, 0))
        if level not in levels:
            return ""

        def first(one: int) -> int:
            return starts.get(one, int(levels.get(one, MISSING).first("w:start").value() or 0))

        counts, rule = self._counts[definition], levels[level]
        if level in starts and (list_id, level) not in self._begun:
            counts.pop(level, None)
        self._begun.add((list_id, level))
        counts[level] = counts[level] + 1 if level in counts else first(level)
        for other in levels:
            if other < level:
                counts.setdefault(other, first(other))
            elif other > level and level < int(levels[other].first("w:lvlRestart").value() or other):
                counts.pop(other, None)

        def number(found: re.Match[str]) -> str:
            one = int(found[1]) - 1
            form = levels.get(one, MISSING).first(".//w:numFmt").value()
            is_legal = rule.first("w:isLgl").is_on() and form != "decimalZero"  # Article IV has the clause 4.1
            return formatted(counts.get(one, first(one)), "" if is_legal else form)

        pattern = rule.first("w:lvlText").value()[:LONGEST_LABEL]
        if rule.first("w:numFmt").value() == "bullet":
            sign = in_font(pattern, rule.first("w:rPr/w:rFonts").value("w:ascii"))
            return sign if sign in "☐☑☒✓✗" else ""
        return "" if rule.first("w:rPr/w:vanish").is_on() else re.sub("%([1-9])", number, pattern)
