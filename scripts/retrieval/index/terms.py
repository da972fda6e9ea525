"""Turns a text into terms, which are what keyword search matches.

A word becomes its English stem, spelled as people type it. An identifier such as `ERR_NO_SUCH_KEY` or `v2.4.1` is a
term as a whole, and so is each of its parts. In a script without spaces, each character and each pair of them is a
term.
"""

import re
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import regex
from Stemmer import Stemmer

from triptych.retrieval.documents.spellings import plain_forms, typed_spellings
from triptych.retrieval.documents.words import UNSPACED, UNSPACED_RUN, with_spaces

TERMS_VERSION = 2  # an index records this. Raise it when a text's terms change, and the next update lists them anew
JOINERS = "._-/:"

# The bounds keep the work linear in a text such as base64, which never ends a word.
_RUN = rf"[[\p{{L}}\p{{N}}\p{{M}}_]--{UNSPACED}]{{1,128}}"
_JOINED = "{0}(?:(?:[./-]|::?){0}){{0,15}}"
_WORD = regex.compile(_JOINED.format(_RUN), regex.V1)
_ASCII_WORD = re.compile(_JOINED.format(r"\w{1,128}"), re.ASCII)  # the same words, found in a third of the time
_PART_EDGE = regex.compile(rf"[{regex.escape(JOINERS)}]+|(?<=\p{{Ll}}{{2}})(?=\p{{Lu}})", regex.V1)
# Identifiers inside a longer one: `errors.NO_KEY`, `pkg-v2.4.1.tar`, `wiki/CVE-2021-44228.html`.
_INNER_IDENTIFIERS = tuple(
    map(
        regex.compile,
        (r"\w+", r"\w+(?:\.\w+)+", r"\w+(?:-\w+)+", r"[\w.-]+", r"\d+(?:\.\d+)+", r"\b[^\W\d]+\d+(?:\.\d+)+"),
    )
)
# A question is searched without these, unless it has no other word. Documents seldom ask, so "how" would seem rare.
_STOP_WORDS = frozenset(
    regex.findall(
        r"\w+",
        "a about am an and are as at be been but by can could did do does for from had has have how i if in into is it "
        "its me my of on or our s should so than that the their them then there these they this those to was we were "
        "what when where which who whom whose why will with would you your",
    )
)


class Word(NamedTuple):
    terms: tuple[str, ...]  # the first stands for the whole word
    is_identifier: bool


@lru_cache(maxsize=2**16)
def _term(piece: str) -> str:
    folded = piece.casefold()
    return Stemmer("english", 0).stemWord(folded) if folded.isalpha() else folded  # threads cannot share a stemmer


@lru_cache(maxsize=2**16)
def _word(spelled: str) -> Word:
    others: list[str] = []
    if not spelled.isascii():
        spelled, *others = typed_spellings(spelled)
    parts = [part for part in _PART_EDGE.split(spelled) if part]
    pieces = [spelled]
    if parts != pieces:
        patterns = () if spelled.isidentifier() and spelled.isascii() else _INNER_IDENTIFIERS
        pieces += [inner for pattern in patterns for inner in pattern.findall(spelled)] + parts
    is_identifier = len(pieces) > 1 or any(map(str.isdigit, spelled)) or any(map(str.isupper, spelled[1:]))
    pieces += [piece for other in others for piece in (other, *_PART_EDGE.split(other)) if piece]
    return Word(tuple(dict.fromkeys(map(_term, pieces))), is_identifier)


def _spelled_words(text: str) -> tuple[list[str], list[str]]:
    """The words of scripts with spaces, and the runs of those without."""
    if text.isascii():
        return _ASCII_WORD.findall(text), []
    text = plain_forms(text)
    return _WORD.findall(text), UNSPACED_RUN.findall(text)


def passage_terms(title: str, text: str) -> list[str]:
    """With repeats. No term holds white space, or any ASCII symbol but the `JOINERS`."""
    spelled, runs = _spelled_words(f"{title}\n{text}")
    pairs = [pair for run in runs if len(run) > 1 for pair in with_spaces(run).split()]
    return [*chain.from_iterable([word.terms for word in map(_word, spelled)]), *"".join(runs), *pairs]


def question_words(question: str) -> list[Word]:
    """Each word once. In a script without spaces those are the pairs, and any character that stands alone."""
    spelled, runs = _spelled_words(question)
    unspaced = with_spaces(" ".join(runs)).split()
    telling = [word for word in spelled if word.lower() not in _STOP_WORDS or _word(word).is_identifier]
    words = [*map(_word, telling if telling or unspaced else spelled), *(Word((term,), False) for term in unspaced)]
    return list(dict.fromkeys(words))
