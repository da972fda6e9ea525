"""Keeps `decided` from throwing a class away, which the overall bound alone allows if the class is rare.

A class's *recall* here is the share of its rows that are answered rightly or deferred. To keep it up, a class may get a
*cutoff*: a row that has another answer, but gives the class at least that probability, is deferred. A lower cutoff
never loses more of the class's rows, so an exact binomial test at the chosen cutoff proves its recall.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit
from scipy.stats import binom

from triptych.decisions.data.labels import NONE_APPLIES, read_label
from triptych.decisions.data.rows import NO_LABEL, Row
from triptych.decisions.measuring.guarantees import FAILURE_CHANCE, rows_to_pass, with_margin
from triptych.decisions.measuring.judging import classes_of
from triptych.decisions.settings import DEFAULT_RECALL, Guarantee
from triptych.errors import UserError
from triptych.mimir.pipeline_answers import Answer
from triptych.mimir.pipeline_tasks import OPTION_FIELDS, Calibration, ClassFigures, Task
from triptych.mimir.processing_requests import Decision, RequestError

MODEL_ROWS = 10  # in an estimate, the model's own probabilities count as this many rows of the class
CAUTIOUS, LENIENT = 0.45, 0.75  # an estimate may be off, so it aims at one of these shares of the allowed loss
FEWEST_EXPECTED = 0.5  # a class with no rows in the sample is guarded only if the model expects this many


class ClassRows(NamedTuple):
    """What each row of a sample says about one class."""

    chance: np.ndarray  # the probability that the model gives it
    is_member: np.ndarray  # whether the label has it
    is_exposed: np.ndarray  # whether the row is in scope, and its answer lacks the class

    def proves(self, recall: float, cutoff: float) -> bool:
        lost = (self.is_member & self.is_exposed & (self.chance < cutoff)).sum()
        return bool(binom.cdf(lost, self.is_member.sum(), 1 - recall) <= FAILURE_CHANCE)


def _expected_shares(rows: ClassRows) -> np.ndarray:
    """Each row's share of the class by the model's probabilities, shifted until they add up to the class's rows."""
    odds, count = logit(rows.chance.clip(1e-30, 1 - 1e-12)), np.clip(rows.is_member.sum(), 0.5, len(rows.chance) - 0.5)
    return expit(odds + brentq(lambda shift: expit(odds + shift).sum() - count, -100, 100)) / count


def first_deferred(rows: ClassRows, recall: float, price: float) -> int | None:
    """The row whose chance becomes the class's cutoff, if it needs one.

    The recall is proven if the class has the rows for that, and else estimated cautiously. But one mislabelled row can
    make either defer half of all rows. So a lenient estimate is used where caution would defer over `price` rows more.
    """
    members, exposed = rows.is_member.sum(), np.flatnonzero(rows.is_exposed)
    if not recall or not (members or rows.chance.sum() >= FEWEST_EXPECTED):
        return None
    # Each of these has an entry for each exposed row, for a cutoff just above that row. The surest rows come first.
    order = exposed[np.argsort(rows.chance[exposed], kind="stable")]
    lost = rows.is_member[order].cumsum()
    estimate = (lost + MODEL_ROWS * _expected_shares(rows)[order].cumsum()) / (members + MODEL_ROWS)
    is_proven = binom.cdf(lost, members, 1 - recall) <= FAILURE_CHANCE
    cautious = (is_proven if rows.proves(recall, 0.0) else estimate <= CAUTIOUS * (1 - recall)).sum()
    lenient = (estimate <= LENIENT * (1 - recall)).sum()
    kept = cautious if lenient - cautious <= price else lenient
    return int(order[kept]) if kept < len(order) else None


def has_classes(task: Task) -> bool:
    return task["decision"]["type"] != "estimate" and not set(task["varying"]) & set(OPTION_FIELDS)


def _place_of(name: str, decision: Decision) -> int | None:
    """Where a label, as a user writes it, stands in the decision's distribution."""
    with suppress(RequestError):
        if (label := read_label(decision, [name] if decision.type == "multi_choice" else name)) not in (NO_LABEL, []):
            return [*decision.label_indices(label), len(decision.ids)][0]
    return None


def check_recalls(guarantee: Guarantee, rows: Sequence[Row]) -> None:
    decisions = {row.task: row.record.decision for row in rows}.values()
    for name in filter(None, guarantee.recalls()):
        if all(_place_of(name, decision) is None for decision in decisions):
            raise UserError(f"--recall names the label {name!r}, which is none of the options")


class ClassBounds:
    """The classes of one task's sample. Each array is rows x classes. A *view* marks some of the rows."""

    def __init__(
        self, rows: Sequence[Row], chances: Sequence[np.ndarray], answers: Sequence[Answer], in_scope: np.ndarray
    ) -> None:
        self.decision, self.chances = rows[0].record.decision, np.stack(chances)
        self.places = {self.decision.spell(place): place for place in range(self.chances.shape[1])}
        self.is_member, is_answered = np.zeros((2, *self.chances.shape), dtype=bool)
        for index, (row, answer) in enumerate(zip(rows, answers)):
            for marks, options in zip((self.is_member, is_answered), classes_of(self.decision, row.label, answer)):
                marks[index, [self.places[option] for option in options & self.places.keys()]] = True
        self.is_exposed = in_scope[:, None] & ~is_answered
        self.cutoffs, self.recalls = np.ones((2, len(self.places)))

    def _rows(self, place: int, view: np.ndarray) -> ClassRows:
        return ClassRows(*(table[:, place] * view for table in (self.chances, self.is_member, self.is_exposed)))

    def fit(self, guarantee: Guarantee, views: Sequence[np.ndarray]) -> tuple[list[float], np.ndarray]:
        """Cutoffs that hold in every view, or none if no class needs one; and the wrong rows that set them.

        A cutoff lies just below such a row, which flatters it. So the overall test must count that row as decided.
        """
        asked = {_place_of(name, self.decision): share for name, share in guarantee.recalls().items()}
        is_charged = np.zeros(len(self.chances), dtype=bool)
        for option, place in self.places.items():
            is_class = option is not None or self.is_member[:, place].any()  # "none applies" is always on offer
            self.recalls[place] = recall = asked.get(place, guarantee.recalls()[""] * is_class)
            # The price is a third of the rows for one of 2 classes, and 0.15% for one of 77, whose prices add up.
            is_asked = place in asked or recall != DEFAULT_RECALL
            price = np.inf if is_asked else len(self.chances) / len(self.decision.ids) ** 1.5
            for view in views:
                if (row := first_deferred(self._rows(place, view), recall, price)) is not None:
                    self.cutoffs[place] = min(self.cutoffs[place], with_margin(self.chances[row, place]))
                    is_charged[row] |= self.is_member[row, place]
        return self.cutoffs.tolist() if self.cutoffs.min() < 1 else [], is_charged

    def figures(self, is_decided: np.ndarray, views: Sequence[np.ndarray]) -> list[ClassFigures]:
        """Of the rows in the first view. A class that has no rows and no cutoff is left out, unless it was named."""
        members, decided = self.is_member & views[0][:, None], is_decided[:, None]
        counts = [(members & part).sum(0).tolist() for part in (True, decided & self.is_exposed, ~decided)]
        return [
            ClassFigures(
                option=option,
                rows=rows,
                decided_rightly=rows - wrongly - deferred,
                decided_wrongly=wrongly,
                deferred=deferred,
                kept=float(recall),
                proven=all(self._rows(place, view).proves(recall, self.cutoffs[place]) for view in views),
            )
            for (option, place), recall, rows, wrongly, deferred in zip(self.places.items(), self.recalls, *counts)
            if rows or self.cutoffs[place] < 1 or recall > np.median(self.recalls)
        ]


def describe_classes(fitted: Calibration) -> str:
    """Sentences to add to an account of the calibration, each with a space before it."""
    classes = [figures for figures in fitted.get("classes", ()) if figures["kept"]]
    usual, text = [figures["proven"] for figures in classes if figures["kept"] == DEFAULT_RECALL], ""
    if usual and fitted["threshold"] is not None:
        text = (
            f" At most {1 - DEFAULT_RECALL:.0%} of a class's rows are decided wrongly: that is proven for {sum(usual)} "
            f"classes, and estimated for {usual.count(False)}."
        )
    for figures in (figures for figures in classes if figures["kept"] != DEFAULT_RECALL):
        label = NONE_APPLIES if figures["option"] is None else str(figures["option"])
        lacking = rows_to_pass(0, 1 - figures["kept"]) - figures["rows"]
        text += f" A recall of {figures['kept']:g} for {label!r}, counting deferred rows as found, is "
        text += "certified." if figures["proven"] else f"only estimated; to certify it takes {lacking} more such rows."
    if doubted := fitted.get("doubted_rows"):
        text += f" For the classes' sake, {doubted} test rows were deferred although they reached the threshold."
    return text
