"""Spells a word as people type it: without the marks that a keyboard lacks, or that writers of its script omit."""

import re
import unicodedata
from functools import lru_cache

import regex

# Inside a word, this stands where people may type the word closed up or apart: in `m²` and `H₂O`, or at a glottal stop.
# It counts as a letter, so it does not end the word.
SEAM = "\u02bc"
_SEAMS = regex.compile("[\u02b9-\u02bf]+")
# A soft hyphen, a mark of direction, a choice of glyph and the Arabic stretch end no word. A zero-width space does.
_INVISIBLE = regex.compile(r"[[\p{Default_Ignorable_Code_Point}\u0640]--\u200b]|(?<=[lL])·(?=[lL])", regex.V1)
_SMALL_DIGITS = regex.compile(r"(\d?)([⁰¹²³⁴-⁹]+|[₀-₉]+)")
# Spelled out where they stand, these would join their neighbours: 1½ would be 11/2, and Acme™ would be AcmeTM.
_SIGNS = regex.compile(r"[[\p{So}\p{No}]&&\p{NFKC_QC=N}--[⁰¹²³⁴-⁹₀-₉\p{Han}\p{Hangul}]]", regex.V1)
_OTHER_DIGITS = regex.compile(r"[\d--0-9]", regex.V1)
_PUNCTUATION = {0x2010: "-", 0x2011: "-", 0x2044: "/", 0x2215: "/", 0x066B: "."}
_KANA = {code: code + 0x60 for code in range(0x3041, 0x3097)}  # hiragana as katakana

# Other scripts write their vowels with marks, which stay. So does the breve of й, which has a key of its own.
_OPTIONAL_MARKS = regex.compile(
    r"(?<=[\p{Latin}\p{Greek}\p{Arabic}\p{Hebrew}\p{Syriac}\d])\p{M}+|(?<=\p{Cyrillic})[\u0300\u0301\u030f\u0311]+"
    r"|(?<=[еЕ])\u0308|\p{Indic_Syllabic_Category=Nukta}"
)
_MARKED_LETTER = re.compile(r"LATIN (?:SMALL|CAPITAL) LETTER (?:DOTLESS |OPEN |BARRED )?([A-Z])(?: WITH .*| BAR)?")
_LETTERS = {
    "æ": "ae", "œ": "oe", "þ": "th", "ð": "d", "ŋ": "n", "ə": "e", "ǝ": "e", "ĸ": "q", "ʒ": "z", "ɣ": "g", "ґ": "г",
    # Arabic and Persian keyboards have different letters for the same ones, and a word's last letter is typed loosely.
    "ٱ": "ا", "ى": "ي", "ی": "ي", "ک": "ك", "ة": "ه", "ە": "ه", "ہ": "ه",
    "װ": "וו", "ױ": "וי", "ײ": "יי", "ँ": "ं",
}  # fmt: skip
# The second way to type some letters, as in Mueller, Aarhus, Djokovic and 50 ug.
_SPELLED_OUT = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa", "đ": "dj", "ə": "a", "μ": "u"})


def _small_digits(found: regex.Match[str]) -> str:
    """After a digit they are another number: 10⁶ is not 106."""
    return f"{found[1]} {found[2]} " if found[1] else f"{SEAM}{found[2]}{SEAM}"


def plain_forms(text: str) -> str:
    """One form for what Unicode has several of, such as wide letters, ligatures, and each script's digits."""
    text = _SMALL_DIGITS.sub(_small_digits, _SIGNS.sub(r" \g<0> ", _INVISIBLE.sub("", text)))
    text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text)).translate(_PUNCTUATION | _KANA)
    text = _OTHER_DIGITS.sub(lambda found: str(unicodedata.digit(found[0], 0)), _SEAMS.sub(SEAM, text))
    return regex.sub(rf"(?<![\p{{L}}\p{{N}}\p{{M}}]){SEAM}|{SEAM}(?![\p{{L}}\p{{N}}])", "", text)


@lru_cache(maxsize=4096)
def _plain_letter(letter: str) -> str:
    """Unicode takes é apart into a letter and a mark, but not ł or ø. Their names tell the letter."""
    named = _MARKED_LETTER.fullmatch(unicodedata.name(letter, ""))
    plain = _LETTERS.get(letter.lower()) or (named[1].lower() if named else letter)
    return plain.capitalize() if letter.isupper() else plain


def _unmarked(word: str) -> str:
    bare = _OPTIONAL_MARKS.sub("", unicodedata.normalize("NFD", word))
    return unicodedata.normalize("NFC", "".join(map(_plain_letter, bare)))


def typed_spellings(word: str) -> list[str]:
    """The usual one first, in the word's own case. `word` comes from `plain_forms`."""
    whole, parts = word.replace(SEAM, ""), word.split(SEAM)
    others = [part for part in parts if part] if len(parts) > 1 else []
    if (spelled_out := _unmarked(whole.lower().translate(_SPELLED_OUT))).isascii():
        others.append(spelled_out)
    return [_unmarked(whole) or word, *filter(None, map(_unmarked, others))]
