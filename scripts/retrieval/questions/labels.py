"""Reads a column of labels or scores, which says of each pair whether the passage is relevant to the question."""

import unicodedata
from collections.abc import Iterable, Mapping

from triptych.errors import UserError
from triptych.files.column_values import is_missing, parse_number
from triptych.files.text import some_of
from triptych.retrieval.documents.tables.columns import name_key
from triptych.retrieval.questions.roles import GRADES
from triptych.retrieval.settings import Sources

RELEVANT_WORDS = ("true", "yes", "relevant", "positive", "pos")
IRRELEVANT_WORDS = ("false", "no", "irrelevant", "not_relevant", "non_relevant", "negative", "neg")
LISTED_VALUES = 6

Label = float | str  # a number, where yes is 1 and no is 0, or else a word
UNLABELLED = ""


def read_label(value: object) -> Label:
    text = "".join(character for character in str(value) if unicodedata.category(character) != "Cf").strip()
    if value is None or (is_missing(text) and text.casefold() != "none"):  # "none" may well be a class
        return UNLABELLED
    # 1,234 has two readings, so it stays a word, and the user is asked what it means.
    numbers = {parse_number(text, mark) for mark in (".," if "," in text else ".")}
    if len(readings := [number for number in numbers if number is not None]) == 1:
        return readings[0]
    word = name_key(text)
    return 1.0 if word in RELEVANT_WORDS else 0.0 if word in IRRELEVANT_WORDS else word


def is_label(cell: str) -> bool:
    return isinstance(read_label(cell), float)


def shown(labels: Iterable[Label]) -> str:
    return some_of([f"{label:g}" if isinstance(label, float) else label[:30] for label in labels], LISTED_VALUES)


def grading(labels: Mapping[Label, str], column: str, named: Sources) -> tuple[dict[Label, int], str]:
    """The grade of each label, and the rule for the log. Grade 0 is a hard negative, and more is a positive.

    `labels` has each label of the column, and where it first stands. There are no grades if their sense is open.
    """
    numbers = [label for label in labels if isinstance(label, float)]
    words = [label for label in labels if isinstance(label, str)]
    if named.positive_label:
        wanted = list(map(read_label, named.positive_label))
        if not labels.keys() & set(wanted):
            raise UserError(f"--positive-label names no value of {column}, which has {shown(labels)}")
        return {label: int(label in wanted) for label in labels}, shown(wanted)
    if named.min_score is not None:
        if words:
            raise UserError(f"{labels[words[0]]}: --min-score needs a number, but {column} is {words[0]!r:.60}")
        return {number: int(number >= named.min_score) for number in numbers}, f"at least {named.min_score:g}"
    is_binary = set(numbers) <= {0, 1} or set(numbers) == {-1, 1}
    is_graded = name_key(column) in GRADES and all(number.is_integer() for number in numbers)
    if words or not (is_binary or is_graded):
        return {}, ""
    return {number: max(0, int(number)) for number in numbers}, "1 or true" if is_binary else "above 0"
