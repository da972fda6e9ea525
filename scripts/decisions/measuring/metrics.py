"""The figures of a model's answers to labelled rows."""

import logging
from collections import defaultdict
from collections.abc import Sequence, Set
from typing import cast

import numpy as np
from scipy.stats import spearmanr
from sklearn.metrics import f1_score, mean_absolute_error, root_mean_squared_error

from triptych.decisions.data.labels import unknown_names
from triptych.decisions.measuring.breakdown import Breakdown, breakdown
from triptych.decisions.measuring.judging import Judged, as_number, is_covered
from triptych.decisions.settings import REQUEST_TYPES
from triptych.mimir.pipeline_tasks import ClassFigures

CONFIDENCE_BINS = 15

logger = logging.getLogger(__name__)


class Metrics(Breakdown, total=False):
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


def _f1(judged: Sequence[Judged], many: bool) -> dict[str, float]:
    pairs = [item.labels_and_answers() for item in judged]
    options = list({option for pair in pairs for side in pair for option in side})
    if not options:
        return {}
    # scikit-learn takes a single column for a list of classes, so an unused one is added.
    labels, answers = ([[option in row for option in options] + [False] for row in side] for side in zip(*pairs))
    averages = ("micro", "macro") if many else ("macro",)
    return {f"{name}_f1": f1_score(labels, answers, labels=range(len(options)), average=name) for name in averages}


def _rank_metrics(judged: Sequence[Judged]) -> dict[str, float]:
    reciprocal, gains = [], []
    for row, result, _ in judged:
        decision, ranking = row.record.decision, cast(list[str], result["answer"])
        ranks = np.array([ranking.index(decision.ids[i]) + 1 for i in decision.label_indices(row.label)])
        reciprocal.append(1 / ranks.min())
        gains.append((1 / np.log2(ranks + 1)).sum() / (1 / np.log2(np.arange(len(ranks)) + 2)).sum())
    return {"mrr": float(np.mean(reciprocal)), "ndcg": float(np.mean(gains))}


def _distance_metrics(judged: Sequence[Judged], in_levels: bool) -> dict[str, float]:
    pairs = [
        [
            row.record.decision.ids.index(value) if in_levels else as_number(value)
            for value in (result["answer"], row.label)
        ]
        for row, result, _ in judged
        if not unknown_names(row.record.decision, row.label)
    ]
    if not pairs:
        return {}
    answers, labels = np.array(pairs, dtype=float).T
    metrics = {"mae": mean_absolute_error(labels, answers), "rmse": root_mean_squared_error(labels, answers)}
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


def report(judged: Sequence[Judged], *, by_option: bool = False) -> Metrics:
    """Metrics over all rows; with several tasks or types, those of each under `tasks`.

    `by_option` adds each task's figures for its options, and its most confused pairs.
    """
    groups: dict[str, list[Judged]] = defaultdict(list)
    for item in sorted(judged, key=lambda item: REQUEST_TYPES.index(item.row.decision["type"])):
        groups[item.row.task or item.row.decision["type"]].append(item)
    tasks = {
        name: cast(Metrics, {**metrics_of(group), **(breakdown(group) if by_option else {})})
        for name, group in groups.items()
    }
    return next(iter(tasks.values())) if len(tasks) == 1 else metrics_of(judged) | Metrics(tasks=tasks)


def report_on_new(judged: Sequence[Judged], trained: Set[str], *, by_option: bool = False) -> Metrics:
    """As `report`, without the rows whose digests are in `trained`, since those flatter the model."""
    new = [item for item in judged if item.row.digest not in trained]
    if len(new) == len(judged):
        return report(judged, by_option=by_option)
    seen = len(judged) - len(new)
    logger.warning("The model was trained on %d of these %d rows, so the figures leave them out.", seen, len(judged))
    return Metrics(rows=len(new), trained_rows=seen) | (report(new, by_option=by_option) if new else Metrics())
