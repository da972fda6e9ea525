"""Measures a decision model on labelled rows, and shows where it errs: in a file of rows, and in two charts."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from triptych.decisions.data.held_data import Data, as_file
from triptych.decisions.data.labels import as_cell, unknown_names
from triptych.decisions.data.reading import read_labelled
from triptych.decisions.data.review_files import TABLE_SUFFIXES, check_review_file, write_review_file
from triptych.decisions.measuring.judging import Judged, as_number, judge, plausibility
from triptych.decisions.measuring.metrics import Metrics, confidences, reliability, report
from triptych.decisions.serving import load_for_questions
from triptych.decisions.settings import Question
from triptych.errors import UserError
from triptych.files.text import PathLike, format_suffix
from triptych.files.writing import check_output_file, replacing_file
from triptych.mimir.processing_requests import FIELDS
from triptych.options import FILE_DEFAULTS, FileOptions, Placement
from triptych.trainer.trained_rows import read_trained_rows

COLUMNS = ("line", "id", "label", "answer", "doubt", "status")  # every file has these, even one with no rows
PLOTS = "reliability.png", "risk_coverage.png"

logger = logging.getLogger(__name__)


def _doubt(item: Judged) -> float:
    """How firmly the model rejects a wrong row's label, from 0 to 1.

    A hard row leaves a model torn between the label and its answer. A mislabelled row is usually an easy one, so the
    model is sure of an answer that the label contradicts. Hence the measure is the answer's lead over the label.
    """
    decision, result, label = item.row.record.decision, item.result, item.row.label
    if decision.type == "estimate":
        beyond_label = max(0.0, plausibility(decision, np.array(result["histogram"]), label))
        return 1 - 2 * beyond_label
    if unknown_names(decision, label):
        return 1.0
    chances = [result["probabilities"].get(option, 0.0) for option in decision.ids]
    if decision.type == "multi_choice":  # each option is a yes or no of its own, and the worst one counts
        right = decision.label_indices(label)
        return max(1 - 2 * chance if index in right else 2 * chance - 1 for index, chance in enumerate(chances))
    probabilities = np.array([*chances, result.get("none_probability", 0.0)])
    return float(probabilities.max()) - plausibility(decision, probabilities, label)


def _miss(item: Judged) -> float:
    """How far off an estimate is, as a share of its range. It orders the labels that the model rules out alike."""
    decision = item.row.record.decision
    if decision.type != "estimate":
        return 0.0
    return abs(as_number(item.result["answer"]) - as_number(item.row.label)) / (decision.high - decision.low)


def _asked(item: Judged) -> dict[str, object]:
    """The row's task, wording and options, under one set of names for all types."""
    row = item.row
    wording, *others = FIELDS[row.decision["type"]]
    options = row.decision[others[0]] if len(others) == 1 else None
    return {"task": row.task, "question": row.decision[wording], "options": options}


def mistake_rows(judged: Sequence[Judged], for_table: bool = False) -> list[Mapping[str, object]]:
    """One row for each wrong answer, the likeliest label mistake first.

    The task, the question and the options are included only if they differ between rows.
    """
    asked = list(map(_asked, judged))
    differing = [name for name in asked[0] if any(fields[name] != asked[0][name] for fields in asked)]
    wrong = [item for item in judged if item.wrong]
    written: list[Mapping[str, object]] = []
    for item in sorted(wrong, key=lambda item: (-_doubt(item), -_miss(item))):
        row, result, _ = item
        label, answer = (as_cell(value) if for_table else value for value in (row.label, result["answer"]))
        values = (row.line, row.value_at("id"), label, answer, round(_doubt(item), 4), result["status"])
        written.append(
            dict(zip(COLUMNS, values))
            | {name: value for name, value in result.items() if name == "out_of_scope"}
            | {name: value for name, value in _asked(item).items() if name in differing}
            | {"context": row.text}
        )
    return written


def _save_plots(judged: Sequence[Judged], folder: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and rarely needed

    confidence, wrong = confidences(judged)
    if not len(confidence):
        raise UserError("an estimate has no confidence to plot until it is calibrated")
    charts = Figure(figsize=(5, 4), layout="constrained"), Figure(figsize=(5, 4), layout="constrained")
    axes = charts[0].add_subplot(title="Reliability", xlabel="confidence", ylabel="accuracy")
    axes.plot([0, 1], [0, 1], "--", color="grey")
    axes.plot(*reliability(confidence, wrong)[1:], "o-")

    kept = np.arange(1, len(wrong) + 1)
    axes = charts[1].add_subplot(title="Risk and coverage", xlabel="share decided", ylabel="error among decided")
    axes.plot(kept / len(wrong), wrong[np.argsort(-confidence)].cumsum() / kept)
    if decided := [mistake for _, result, mistake in judged if result["status"] == "decided"]:
        axes.plot(len(decided) / len(wrong), np.mean(decided), "o", label="calibrated threshold")
        axes.legend()
    for name, chart in zip(PLOTS, charts):
        with replacing_file(folder / name) as draft:
            chart.savefig(draft, dpi=150)


def evaluate(
    model: PathLike,
    data: Data,
    *,
    task: str | None = None,
    label: str | None = None,
    plots: PathLike | None = None,
    errors: PathLike | None = None,
    overwrite: bool = False,
    device: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    files: FileOptions = FILE_DEFAULTS,
    **question: Any,
) -> Metrics:
    """Returns the metrics of the rows that the model was not trained on. With `plots`, it draws two charts there.

    With `errors`, it writes all wrong rows to that .csv, .xlsx or .jsonl file, the likeliest label mistakes first.
    `question` is as for `decide`.
    """
    data = as_file(data)
    if errors is not None:
        check_review_file(errors, data, overwrite)
    for name in () if plots is None else PLOTS:
        check_output_file(Path(str(plots), name), overwrite)
    asked, placement = Question(**question), Placement(device, precision, backend)
    pipeline, (roles,) = load_for_questions(model, placement, task, {None: asked}, files)
    judged = judge(pipeline, read_labelled(data, pipeline.layout, roles._replace(label=label), files))
    trained = read_trained_rows(Path(model)) or set()
    if errors is not None:
        wrong = mistake_rows(judged, for_table=format_suffix(errors) in TABLE_SUFFIXES)
        write_review_file(errors, wrong, COLUMNS)
        logger.info("Wrote the %d wrong rows to %s, the likeliest label mistakes first.", len(wrong), errors)
    if plots is not None and (new := [item for item in judged if item.row.digest not in trained]):
        _save_plots(new, Path(plots))
    return report(judged, trained, by_option=True)
