"""Where one task's errors lie: the figures of each option, and which options are taken for which."""

from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import NotRequired, TypedDict, cast

from triptych.decisions.measuring.judging import Judged, Option

MOST_CONFUSIONS = 20
FATES = ("decided_rightly", "decided_wrongly", "deferred")


class OptionFigures(TypedDict):
    option: Option
    rows: int  # that have it as their label
    answered: int  # rows that got it as their answer
    precision: float | None  # None where there is nothing to divide by
    recall: float | None
    f1: float | None
    # What became of its rows, if any answer is calibrated.
    decided_rightly: NotRequired[int]
    decided_wrongly: NotRequired[int]
    deferred: NotRequired[int]


class Confusion(TypedDict):
    label: Option
    answer: Option
    rows: int


class Breakdown(TypedDict, total=False):
    options: list[OptionFigures]
    confusions: list[Confusion]


def _shared_options(judged: Sequence[Judged]) -> list[Option]:
    """The rows' options in the task's order, or none if an id does not name the same thing from row to row."""
    decisions = Counter(row.record.decision for row, *_ in judged)
    if len({decision.type for decision in decisions}) > 1:
        return []
    texts: dict[Option, str] = {}
    for decision in decisions:
        for index, text in enumerate(decision.texts):
            if texts.setdefault(decision.spell(index), text) != text:
                return []
    offered = sum(len(decision.ids) * rows for decision, rows in decisions.items())
    # Where most options come up in one row only, as a search's candidates do, their figures would say nothing.
    return list(texts) if len(decisions) == 1 or offered >= 2 * len(texts) else []


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def breakdown(judged: Sequence[Judged]) -> Breakdown:
    """Empty for estimates, and for rows that have no options in common."""
    options = _shared_options(judged)
    if not options:
        return {}
    labelled, answered, right = Counter[Option](), Counter[Option](), Counter[Option]()
    pairs, fates = Counter[tuple[Option, Option]](), Counter[tuple[Option, str]]()
    for item in judged:
        labels, answers = item.labels_and_answers()
        labelled.update(labels)
        answered.update(answers)
        right.update(labels & answers)
        pairs.update(product(labels - answers, answers - labels))  # each missed option, with each one given instead
        if (status := item.result["status"]) != "uncalibrated":
            fates.update((label, FATES[2 if status == "deferred" else label not in answers]) for label in labels)
    options += sorted((labelled + answered).keys() - set(options), key=str)  # "none applies", and unknown labels
    position = {option: index for index, option in enumerate(options)}
    commonest = sorted(pairs, key=lambda pair: (-pairs[pair], position[pair[0]], position[pair[1]]))
    return Breakdown(
        options=[
            OptionFigures(
                option=option,
                rows=labelled[option],
                answered=answered[option],
                precision=_share(right[option], answered[option]),
                recall=_share(right[option], labelled[option]),
                f1=_share(2 * right[option], labelled[option] + answered[option]),
            )
            | cast(OptionFigures, {fate: fates[option, fate] for fate in FATES if fates})
            for option in options
        ],
        confusions=[
            Confusion(label=label, answer=answer, rows=pairs[label, answer])
            for label, answer in commonest[:MOST_CONFUSIONS]
        ],
    )
