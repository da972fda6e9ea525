"""Measures a decision model on labelled rows."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
from scipy.stats import spearmanr

from triptych.decisions import mistakes
from triptych.decisions.breakdown import Breakdown, breakdown
from triptych.decisions.examples import Example, read_examples
from triptych.decisions.holdout import read_trained_rows
from triptych.decisions.judged import Judged
from triptych.decisions.judging import as_number, is_covered, is_wrong
from triptych.decisions.review_files import check_review_file, write_review_file
from triptych.decisions.serving import ask, load_pipeline
from triptych.decisions.settings import REQUEST_TYPES
from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.files.writing import check_output_file, replacing_file
from triptych.mimir.answers import Result
from triptych.mimir.pipeline_mimir import DecisionPipeline, Prepared
from triptych.mimir.tasks import matching_task
from triptych.options import FILE_DEFAULTS, FileOptions

CONFIDENCE_BINS = 15
RELIABILITY_PLOT, RISK_PLOT = "reliability.png", "risk_coverage.png"

logger = logging.getLogger(__name__)


class Metrics(Breakdown, total=False):
    """docs/mimir.md and docs/mimir-errors.md say what each means, and which types have it."""

    rows: int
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
    tasks: dict[str, "Metrics"]


def reliability(confidence: np.ndarray, wrong: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each equal-width bin of confidence that has rows: their share, mean confidence and accuracy."""
    bins = np.minimum((confidence * CONFIDENCE_BINS).astype(int), CONFIDENCE_BINS - 1)
    counts = np.bincount(bins)
    used = counts > 0
    mean_confidence = np.bincount(bins, confidence)[used] / counts[used]
    accuracy = np.bincount(bins, ~wrong)[used] / counts[used]
    return counts[used] / len(bins), mean_confidence, accuracy


def _as_set(value: object, many: bool) -> set[object]:
    return set(value) if isinstance(value, list) else set() if many else {value}


def _f1(judged: Sequence[Judged], many: bool) -> dict[str, float]:
    # An option's F1 is twice its right answers, over how often it was answered plus how often it was the label.
    counts: dict[object, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for example, result, _ in judged:
        answers, labels = _as_set(result["answer"], many), _as_set(example.label, many)
        for name in answers | labels:
            counts[name] += (2 * (name in answers & labels), (name in answers) + (name in labels))
    if not counts:
        return {}
    hits, totals = np.array(list(counts.values())).T
    return ({"micro_f1": hits.sum() / totals.sum()} if many else {}) | {"macro_f1": (hits / totals).mean()}


def _rank_metrics(judged: Sequence[Judged]) -> dict[str, float]:
    reciprocal, gains = [], []
    for example, result, _ in judged:
        decision, ranking = example.record.decision, cast(list[str], result["answer"])
        ranks = np.array([ranking.index(decision.ids[i]) + 1 for i in decision.label_indices(example.label)])
        reciprocal.append(1 / ranks.min())
        gains.append((1 / np.log2(ranks + 1)).sum() / (1 / np.log2(np.arange(len(ranks)) + 2)).sum())
    return {"mrr": float(np.mean(reciprocal)), "ndcg": float(np.mean(gains))}


def _distance_metrics(judged: Sequence[Judged], in_levels: bool) -> dict[str, float]:
    pairs = [
        [
            example.record.decision.ids.index(value) if in_levels else as_number(value)
            for value in (result["answer"], example.label)
        ]
        for example, result, _ in judged
    ]
    answers, labels = np.array(pairs, dtype=float).T
    metrics = {"mae": np.abs(answers - labels).mean(), "rmse": np.sqrt(((answers - labels) ** 2).mean())}
    return metrics | ({"spearman": spearmanr(answers, labels).statistic} if np.ptp(answers) and np.ptp(labels) else {})


def _confidences(judged: Sequence[Judged]) -> tuple[np.ndarray, np.ndarray]:
    pairs = [(result["confidence"], wrong) for _, result, wrong in judged if result["confidence"] is not None]
    return np.array([pair[0] for pair in pairs], dtype=float), np.array([pair[1] for pair in pairs], dtype=bool)


def metrics_of(judged: Sequence[Judged]) -> Metrics:
    metrics: dict[str, float | np.floating | None] = {"accuracy": np.mean([not wrong for *_, wrong in judged])}
    kind, *other_kinds = {example.decision["type"] for example, *_ in judged}
    if not other_kinds and kind == "rank":
        metrics |= _rank_metrics(judged)
    elif not other_kinds and kind in ("rate", "estimate"):
        metrics |= _distance_metrics(judged, in_levels=kind == "rate")
    elif not other_kinds:
        metrics |= _f1(judged, many=kind == "multi_choice")
    confidence, wrong = _confidences(judged)
    shares, mean_confidence, accuracy = reliability(confidence, wrong)
    metrics["calibration_error"] = shares @ np.abs(mean_confidence - accuracy) if len(confidence) else None

    calibrated = [item for item in judged if item.result["status"] != "uncalibrated"]
    decided = [mistake for _, result, mistake in calibrated if result["status"] == "decided"]
    covered = [is_covered(example.record.decision, result, example.label) for example, result, _ in calibrated]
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


def judge(pipeline: DecisionPipeline, examples: Sequence[Example]) -> list[Judged]:
    prepared = [Prepared(e.record, matching_task(e.decision, pipeline.tasks, e.task)) for e in examples]
    results = pipeline.postprocess(pipeline._forward(prepared), max_evidence=0)
    calibrations = {task: pipeline.calibration(task) for task in {item.task for item in prepared}}
    judged = []
    for example, item, outcome in zip(examples, prepared, results):
        if error := outcome.get("error"):
            raise UserError(f"{example.where}: {error}")
        result, calibration = cast(Result, outcome), calibrations[item.task]
        tolerance = calibration["tolerance"] if calibration else None
        judged.append(
            Judged(example, result, is_wrong(example.record.decision, result["answer"], example.label, tolerance))
        )
    return judged


def report(judged: Sequence[Judged], *, by_option: bool = False) -> Metrics:
    """Metrics over all rows; with several tasks or types, those of each under `tasks`.

    `by_option` adds each task's figures for its options, and its most confused pairs.
    """
    groups: dict[str, list[Judged]] = defaultdict(list)
    for item in sorted(judged, key=lambda item: REQUEST_TYPES.index(item.example.decision["type"])):
        groups[item.example.task or item.example.decision["type"]].append(item)
    tasks = {
        name: cast(Metrics, {**metrics_of(group), **(breakdown(group) if by_option else {})})
        for name, group in groups.items()
    }
    return next(iter(tasks.values())) if len(tasks) == 1 else metrics_of(judged) | Metrics(tasks=tasks)


def save_plots(judged: Sequence[Judged], folder: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and rarely needed

    confidence, wrong = _confidences(judged)
    if not len(confidence):
        raise UserError("an estimate has no confidence to plot until it is calibrated")
    _, mean_confidence, accuracy = reliability(confidence, wrong)
    figure = Figure(figsize=(5, 4), layout="constrained")
    axes = figure.add_subplot(title="Reliability", xlabel="confidence", ylabel="accuracy")
    axes.plot([0, 1], [0, 1], "--", color="grey")
    axes.plot(mean_confidence, accuracy, "o-")
    with replacing_file(folder / RELIABILITY_PLOT) as draft:
        figure.savefig(draft, dpi=150)

    kept = np.arange(1, len(wrong) + 1)
    figure = Figure(figsize=(5, 4), layout="constrained")
    axes = figure.add_subplot(title="Risk and coverage", xlabel="share decided", ylabel="error among decided")
    axes.plot(kept / len(wrong), wrong[np.argsort(-confidence)].cumsum() / kept)
    if decided := [mistake for _, result, mistake in judged if result["status"] == "decided"]:
        axes.plot(len(decided) / len(wrong), np.mean(decided), "o", label="calibrated threshold")
        axes.legend()
    with replacing_file(folder / RISK_PLOT) as draft:
        figure.savefig(draft, dpi=150)


def evaluate(
    model: PathLike,
    data: PathLike,
    *,
    task: str | None = None,
    label: str | None = None,
    options: Sequence[str] = (),
    question: str | None = None,
    type: str | None = None,
    plots: PathLike | None = None,
    errors: PathLike | None = None,
    device: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    files: FileOptions = FILE_DEFAULTS,
) -> Metrics:
    """Returns the metrics. With `plots`, it also draws two charts into that folder.

    With `errors`, it writes the wrong rows to that .csv, .xlsx or .jsonl file, the likeliest label mistakes first.
    `options`, `question` and `type` ask something other than a saved task, as in `decide`.
    """
    if errors is not None:
        check_review_file(errors, data)
    if plots is not None:
        check_output_file(Path(plots) / RELIABILITY_PLOT)
    pipeline = load_pipeline(model, precision, device, backend)
    task = ask(pipeline, task, options, question, type)
    examples = read_examples(data, pipeline.layout, task, files, label)
    trained = read_trained_rows(Path(model)) or set()
    if seen := sum(example.digest in trained for example in examples):
        logger.warning("The model was trained on %d of these %d rows, which flatters it.", seen, len(examples))
    judged = judge(pipeline, examples)
    if errors is not None:
        rows = mistakes.mistake_rows(judged)
        write_review_file(errors, rows, mistakes.COLUMNS)
        logger.info("Wrote the %d wrong rows to %s, the likeliest label mistakes first.", len(rows), errors)
    if plots is not None:
        save_plots(judged, Path(plots))
    return report(judged, by_option=True)
