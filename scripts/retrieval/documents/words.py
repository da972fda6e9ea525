"""Tells words apart, also in scripts that put no spaces between them."""

import unicodedata
from collections.abc import Iterable

import regex

# Korean has spaces, but joins its particles to the noun. The last two are Japanese marks for a long vowel.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u30fc\uff70]"
# A token is one character of such a script with its marks, or a run of other letters and digits, or one symbol.
_TOKEN = regex.compile(rf"(?={UNSPACED})\X|[[\p{{L}}\p{{N}}\p{{M}}]--{UNSPACED}]+|[^\p{{Z}}\p{{C}}]", regex.V1)
UNSPACED_RUN = regex.compile(f"{UNSPACED}+")


def _spaced_tokens(text: str) -> str:
    return f" {' '.join(_TOKEN.findall(unicodedata.normalize('NFD', text))).lower()} "


def holds_answer(text: str, answers: Iterable[str]) -> bool:
    """DPR's test: an answer must be whole consecutive tokens of the text, after NFD normalisation and lower-casing."""
    wanted = [spaced for spaced in map(_spaced_tokens, answers) if spaced.strip()]
    tokens = _spaced_tokens(text) if wanted else ""
    return any(answer in tokens for answer in wanted)


def with_spaces(text: str) -> str:
    """For keyword search: in an unspaced script, every two neighbouring characters become a word."""

    def pairs(run: regex.Match[str]) -> str:
        return f" {' '.join(run[0][start : start + 2] for start in range(max(1, len(run[0]) - 1)))} "

    return text if text.isascii() else UNSPACED_RUN.sub(pairs, text)
