"""DPR's test of whether a passage holds an answer: as whole consecutive tokens, after NFD and lower-casing."""

import unicodedata
from collections.abc import Iterable

import regex

_TOKEN = regex.compile(r"[\p{L}\p{N}\p{M}]+|[^\p{Z}\p{C}]")


def _spaced(text: str) -> str:
    return f" {' '.join(_TOKEN.findall(unicodedata.normalize('NFD', text))).lower()} "


def holds_answer(text: str, answers: Iterable[str]) -> bool:
    wanted = [spaced for spaced in map(_spaced, answers) if spaced.strip()]
    tokens = _spaced(text) if wanted else ""
    return any(answer in tokens for answer in wanted)
