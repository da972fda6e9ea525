"""Spells in plain text what a page shows by position, by a font of symbols, or by counting."""

import re

# Readers put these around raised, lowered and struck text, and `spelled` resolves them. Unicode sets them aside for
# such use, so no document has them.
RAISED, LOWERED, STRUCK = "\ufdd0\ufdd1", "\ufdd2\ufdd3", "\ufdd4\ufdd5"
APART = "\ufdd6"  # a space, but only where two words or numbers would join without one
READING = "\ufdd7\ufdd8"  # around ruby, such as furigana: small letters that say how the text before them is read
DEEPEST_MARKS = 8
_MARKED = re.compile("([\ufdd0\ufdd2\ufdd4])([^\ufdd0-\ufdd5]*)[\ufdd1\ufdd3\ufdd5]")
_JOINING = re.compile(rf"(?<=\w){APART}+(?=[^\W²³¹⁰-₉])")
_READING = re.compile("\ufdd7([^\ufdd7\ufdd8]*)\ufdd8?(?: +(?=[\u3001-\u9fff]))?")
_MARK = re.compile("[\ufdd0-\ufdd8\ud800-\udfff]")  # a symbol's code may be half a surrogate pair, which is no text
_SMALL = "0123456789+-−–=()"
_SMALL_FORMS = {"^": str.maketrans(_SMALL, "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁻⁼⁽⁾"), "_": str.maketrans(_SMALL, "₀₁₂₃₄₅₆₇₈₉₊₋₋₋₌₍₎")}
_ORDINAL_ENDING = re.compile("st|nd|rd|th|er|re|ère|ème|nde", re.IGNORECASE)
_ONE_TERM = re.compile(r"[^\W\d]+|\d+(\.\d+)?|\([^()]*\)|.?", re.DOTALL)

# Adobe's encoding of the Symbol font, from 0x20 and from 0xA0. The pieces of tall brackets are spaces here.
_SYMBOL = dict(
    enumerate(" !∀#∃%&∋()∗+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}∼", 0x20)
) | dict(enumerate("€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…  ↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊〈®©™∑           〉∫", 0xA0))
# Of the fonts of small pictures, only the pictures that say something. The others become bullets.
_PICTURES = {
    "wingdings": dict(zip(
        b"(*JLopqrx\xa8\xab\xdf\xe0\xe1\xe2\xe7\xe8\xef\xf0\xf3\xfb\xfc\xfd\xfe", "☎✉☺☹☐☐☐☐☒☐★←→↑↓←→⇦⇨⇔✗✓☒☑"
    )),
    "wingdings 2": dict(zip(b"OPQRST\xa3", "✗✓☒☑☒☒☐")),
    "wingdings 3": {},
    "webdings": dict(zip(b"acr", "✓☐✗")),
    "zapfdingbats": dict(zip(b"345678oq", "✓✔✕✖✗✘☐☐")),
}  # fmt: skip

_ROMAN = (
    (1000, "m"), (900, "cm"), (500, "d"), (400, "cd"), (100, "c"), (90, "xc"), (50, "l"), (40, "xl"), (10, "x"),
    (9, "ix"), (5, "v"), (4, "iv"), (1, "i"),
)  # fmt: skip
LATIN = "abcdefghijklmnopqrstuvwxyz"
LARGEST_LETTERED = 3999  # a larger number is written in digits, whatever its list asks for


def marked(text: str, marks: str) -> str:
    return f"{marks[0]}{text}{marks[1]}" if text else ""


def grouped(text: str) -> str:
    """In brackets, unless it is one number, name or sign."""
    text = text.strip()
    return text if _ONE_TERM.fullmatch(text) else f"({text})"


def _spelled_part(found: re.Match[str]) -> str:
    text = found[2].strip()
    if not text:
        return found[2]
    sign, after = "^" if found[1] == RAISED[0] else "_", found.string[found.end() : found.end() + 1]
    if found[1] == STRUCK[0]:
        shown = f"~~{text}~~"
    elif not text.strip(_SMALL):
        shown = text.translate(_SMALL_FORMS[sign])
    elif (sign == "^" and _ORDINAL_ENDING.fullmatch(text)) or text[0] == "[" or not any(map(str.isalnum, text)):
        shown = text  # such as 1st, [2] or ®, which join nothing
    else:
        shown = sign + (f"({text})" if after.isalnum() and text.isalnum() else grouped(text))
    return found[2].replace(text, shown, 1)


def _readings_last(line: str) -> str:
    """In its place, a reading would split its word, and a search would miss that. So they follow the line."""
    *parts, rest = _READING.split(line)
    bases, readings = [base.rstrip(" ") for base in parts[::2]], ""
    for base, reading in zip(bases, map(str.strip, parts[1::2])):
        readings += reading if len(base) < 2 and reading > "\u3000" else f" {reading}"  # one word's kana stay together
    return f"{''.join(bases)}{rest.rstrip()} ({readings.strip()})" if readings.strip() else line


def spelled(text: str) -> str:
    """Gives `10⁶`, `H₂O`, `2^n`, `x_(i+1)` and `~~struck~~` for marked text."""
    if text.isascii():
        return text
    for marks in (RAISED, LOWERED, STRUCK):  # an editor may store one exponent as several runs
        text = text.replace(marks[::-1], "")
    for _ in range(DEEPEST_MARKS):
        text, count = _MARKED.subn(_spelled_part, text)
        if not count:
            break
    if READING[0] in text:
        text = "\n".join(map(_readings_last, text.split("\n")))
    return _MARK.sub("", _JOINING.sub(" ", text))


def in_font(text: str, font: str | None) -> str:
    """A font of symbols draws µ for an `m`. Office stores such a code as it is, or with 0xF000 added."""
    font = (font or "").lower()
    table = _SYMBOL if font == "symbol" else _PICTURES.get(font)
    if table is None:
        return text
    codes = (code - 0xF000 if 0xF020 <= code <= 0xF0FF else code for code in map(ord, text.replace("\xa0", " ")))
    return "".join(table.get(code, "•") if 0x20 < code <= 0xFF else chr(code) for code in codes)


def check_box(is_ticked: bool) -> str:
    return "☒" if is_ticked else "☐"


def roman(number: int) -> str:
    if not 0 < number <= LARGEST_LETTERED:
        return str(number)
    letters = ""
    for value, sign in _ROMAN:
        count, number = divmod(number, value)
        letters += sign * count
    return letters


def lettered(number: int, alphabet: str = LATIN, repeats: bool = True) -> str:
    """After z, Office repeats a letter (aa, bb), and a browser counts on (aa, ab)."""
    if not 0 < number <= LARGEST_LETTERED:
        return str(number)
    rounds, index = divmod(number - 1, len(alphabet))
    if repeats or not rounds:
        return alphabet[index] * (rounds + 1)
    return lettered(rounds, alphabet, repeats) + alphabet[index]


def counted(number: int, style: str, repeats: bool = True) -> str:
    """`style` is CSS's or PowerPoint's name for a way to count, such as `lower-alpha` or `romanUcPeriod`."""
    is_lettered = "alpha" in style or "latin" in style
    shown = roman(number) if "roman" in style else lettered(number, LATIN, repeats) if is_lettered else str(number)
    return shown.upper() if "upper" in style or "Uc" in style else shown
