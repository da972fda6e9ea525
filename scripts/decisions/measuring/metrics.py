"""The figures of a model's answers to labelled rows."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from itertools import chain, product
from statistics import fmean
from typing import Any, TypedDict, cast

import numpy as np
from scipy.stats import spearmanr

from triptych.decisions.data.labels import unknown_names
from triptych.decisions.measuring.judging import Judged, Option, as_number, is_covered
from triptych.decisions.settings import REQUEST_TYPES
from triptych.mimir.pipeline_tasks import ClassFigures

CONFIDENCE_BINS = 15
MOST_CONFUSIONS = 20
FATES = ("decided_rightly", "decided_wrongly", "deferred")

logger = logging.getLogger(__name__)


class Metrics(TypedDict, total=False):
    """docs/mimir-reference.md says what each means, and which types have it."""

    rows: int
    trained_rows: int
    uncalibrated_rows: int
    cut_questions: int
    accuracy: float
    micro_f1: float
    macro_f1: float
    mrr: float
    ndcg: float
    mae: float
    rmse: float
    spearman: float
    calibration_error: float | None
    coverage: float | None
    error_among_decided: float | None
    set_coverage: float | None
    out_of_scope: float
    options: list[dict[str, Any]]  # these two are tables, whose columns docs/mimir-labels.md explains
    confusions: list[dict[str, Any]]
    classes: dict[str, list[ClassFigures]]  # from `train`: each task's, on the rows that calibrated it
    tasks: dict[str, "Metrics"]


def reliability(confidence: np.ndarray, wrong: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each equal-width bin of confidence that has rows: their share, mean confidence and accuracy."""
    bins = np.minimum((confidence * CONFIDENCE_BINS).astype(int), CONFIDENCE_BINS - 1)
    counts = np.bincount(bins)
    used = counts > 0
    mean_confidence = np.bincount(bins, confidence)[used] / counts[used]
    accuracy = np.bincount(bins, ~wrong)[used] / counts[used]
    return counts[used] / len(bins), mean_confidence, accuracy


def _tallies(judged: Sequence[Judged]) -> tuple[Counter[Option], Counter[Option], Counter[Option]]:
    """How many rows have each option as their label, as their answer, and as both."""
    labels, answers = zip(*(item.labels_and_answers() for item in judged))
    return Counter(chain(*labels)), Counter(chain(*answers)), Counter(chain(*map(set.intersection, labels, answers)))


def _f1(judged: Sequence[Judged], many: bool) -> dict[str, float]:
    labelled, answered, right = _tallies(judged)
    if not (both := labelled + answered):
        return {}
    micro = {"micro_f1": 2 * right.total() / both.total()} if many else {}
    return micro | {"macro_f1": fmean(2 * right[option] / count for option, count in both.items())}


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


def breakdown(judged: Sequence[Judged]) -> Metrics:
    """Where one task's errors lie. Empty for estimates, and for rows that have no options in common."""
    if not (options := _shared_options(judged)):
        return {}
    labelled, answered, right = _tallies(judged)
    pairs, fates = Counter[tuple[Option, Option]](), Counter[tuple[Option, str]]()
    for item in judged:
        labels, answers = item.labels_and_answers()
        pairs.update(product(labels - answers, answers - labels))  # each missed option, with each one given instead
        if (status := item.result["status"]) != "uncalibrated":
            fates.update((label, FATES[2 if status == "deferred" else label not in answers]) for label in labels)
    options += sorted((labelled + answered).keys() - set(options), key=str)  # "none applies", and unknown labels
    position = {option: index for index, option in enumerate(options)}
    commonest = sorted(pairs, key=lambda pair: (-pairs[pair], position[pair[0]], position[pair[1]]))
    figures = [
        {
            "option": option,
            "rows": labelled[option],
            "answered": answered[option],
            "precision": _share(right[option], answered[option]),
            "recall": _share(right[option], labelled[option]),
            "f1": _share(2 * right[option], labelled[option] + answered[option]),
            **{fate: fates[option, fate] for fate in FATES if fates},  # only if any answer is calibrated
        }
        for option in options
    ]
    confusions = [{"label": pair[0], "answer": pair[1], "rows": pairs[pair]} for pair in commonest[:MOST_CONFUSIONS]]
    return Metrics(options=figures, confusions=confusions)


def _rank_metrics(judged: Sequence[Judged]) -> dict[str, float]:
    reciprocal, gains = [], []
    for row, result, _ in judged:
        decision, ranking = row.record.decision, cast(list[str], result["answer"])
        ranks = np.array([ranking.index(decision.ids[i]) + 1 for i in decision.label_indices(row.label)])
        reciprocal.append(1 / ranks.min())
        gains.append((1 / np.log2(ranks + 1)).sum() / (1 / np.log2(np.arange(len(ranks)) + 2)).sum())
    return {"mrr": fmean(reciprocal), "ndcg": fmean(gains)}


def _distance_metrics(judged: Sequence[Judged], in_levels: bool) -> dict[str, float]:
    pairs = [
        list(map(row.record.decision.ids.index if in_levels else as_number, (result["answer"], row.label)))
        for row, result, _ in judged
        if not unknown_names(row.record.decision, row.label)
    ]
    if not pairs:
        return {}
    answers, labels = np.array(pairs, dtype=float).T
    metrics = {"mae": abs(answers - labels).mean(), "rmse": np.square(answers - labels).mean() ** 0.5}
    return metrics | ({"spearman": spearmanr(answers, labels).statistic} if np.ptp(answers) and np.ptp(labels) else {})


def confidences(judged: Sequence[Judged]) -> tuple[np.ndarray, np.ndarray]:
    pairs = [(result["confidence"], wrong) for _, result, wrong in judged if result["confidence"] is not None]
    return np.array([pair[0] for pair in pairs], dtype=float), np.array([pair[1] for pair in pairs], dtype=bool)


def metrics_of(judged: Sequence[Judged]) -> Metrics:
    metrics: dict[str, float | np.floating | None] = {"accuracy": np.mean([not wrong for *_, wrong in judged])}
    kind, *other_kinds = {row.decision["type"] for row, *_ in judged}
    if not other_kinds and kind == "rank":
        metrics |= _rank_metrics(judged)
    elif not other_kinds and kind in ("rate", "estimate"):
        metrics |= _distance_metrics(judged, in_levels=kind == "rate")
    elif not other_kinds:
        metrics |= _f1(judged, many=kind == "multi_choice")
    confidence, wrong = confidences(judged)
    shares, mean_confidence, accuracy = reliability(confidence, wrong)
    metrics["calibration_error"] = shares @ np.abs(mean_confidence - accuracy) if len(confidence) else None

    calibrated = [item for item in judged if item.result["status"] != "uncalibrated"]
    decided = [mistake for _, result, mistake in calibrated if result["status"] == "decided"]
    covered = [is_covered(row.record.decision, result, row.label) for row, result, _ in calibrated]
    metrics["coverage"] = len(decided) / len(judged) if calibrated else None
    metrics["error_among_decided"] = np.mean(decided) if decided else None
    metrics["set_coverage"] = np.mean(covered) if covered else None
    if marks := [mark for _, result, _ in judged if (mark := result.get("out_of_scope")) is not None]:
        metrics["out_of_scope"] = marks.count(True) / len(marks)
    counts = {
        "rows": len(judged),
        "uncalibrated_rows": len(judged) - len(calibrated),
        "cut_questions": sum("question_tokens_cut" in result for _, result, _ in judged),
    }
    return cast(Metrics, counts | {name: None if value is None else float(value) for name, value in metrics.items()})


def report(judged: Sequence[Judged], trained: Set[str], *, by_option: bool = False) -> Metrics:
    """Metrics over all rows; with several tasks or types, those of each under `tasks`.

    Rows whose digests are in `trained` are left out, since they flatter the model. `by_option` adds the `breakdown`.
    """
    new, metrics = [item for item in judged if item.row.digest not in trained], Metrics()
    if seen := len(judged) - len(new):
        logger.warning("The model was trained on %d of these %d rows; the figures leave them out.", seen, len(judged))
        metrics = Metrics(rows=len(new), trained_rows=seen)
    groups: dict[str, list[Judged]] = defaultdict(list)
    for item in sorted(new, key=lambda item: REQUEST_TYPES.index(item.row.decision["type"])):
        groups[item.row.task or item.row.decision["type"]].append(item)
    tasks = {name: metrics_of(group) | (breakdown(group) if by_option else {}) for name, group in groups.items()}
    whole = metrics_of(new) | Metrics(tasks=tasks) if len(tasks) > 1 else next(iter(tasks.values()), Metrics())
    return metrics | whole
