"""Fits each task's temperature, prediction sets and deferral threshold, and stores them in config.json."""

import hashlib
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from torch.nn.utils.rnn import pad_sequence

from triptych.decisions import guarantees
from triptych.decisions.examples import Example, assign_tasks, read_examples
from triptych.decisions.holdout import read_trained_rows
from triptych.decisions.judging import WRONG_MEANS, default_tolerance, is_wrong, plausibility
from triptych.decisions.serving import load_pipeline
from triptych.decisions.settings import GUARANTEE_DEFAULTS, Guarantee
from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.files.writing import replacing_file
from triptych.mimir.answers import Scores, best_answer, confidence, distribution
from triptych.mimir.configuration_mimir import DECISION_TYPES
from triptych.mimir.losses import negative_log_likelihood
from triptych.mimir.modeling_mimir import MimirModelOutput
from triptych.mimir.pipeline_mimir import CALIBRATION_VERSION, DecisionPipeline
from triptych.mimir.records import collate_labels
from triptych.options import FILE_DEFAULTS, FileOptions

LOG_TEMPERATURE_BOUNDS = (math.log(0.25), math.log(20))  # rows without an error would drive it to zero
BIAS_BOUNDS = (-10, 10)

logger = logging.getLogger(__name__)


def fit_temperature(examples: Sequence[Example], scores: Sequence[Scores]) -> tuple[float, float]:
    """The temperature, and for multi_choice the bias, under which the labels are most likely."""
    records = [example.record for example in examples]
    decision = records[0].decision
    inside = [
        min(max(e.label, e.record.decision.low), e.record.decision.high) if decision.type == "estimate" else e.label
        for e in examples
    ]
    labels = collate_labels(records, inside)
    options = labels["option_labels"].shape[1]
    present = torch.arange(options) < torch.tensor([len(record.candidates) for record in records])[:, None]
    types = torch.tensor([DECISION_TYPES.index(record.decision.network_type) for record in records])
    columns = dict(zip(Scores._fields, zip(*scores)))
    outputs = {name: torch.stack(columns[name]) for name in ("abstain", "ordinal_score", "histogram_logits")}
    outputs |= {name: pad_sequence(list(columns[name]), batch_first=True) for name in ("utilities", "thresholds")}
    if decision.type == "estimate":
        outputs["utilities"] = torch.zeros(len(records), 1)
    targets = labels["option_labels"], labels["value_labels"]

    def loss(parameters: np.ndarray) -> float:
        scaled = {name: tensor[None].double() / math.exp(parameters[0]) for name, tensor in outputs.items()}
        scaled["abstain"] = scaled["abstain"] - parameters[1]
        return negative_log_likelihood(MimirModelOutput(**scaled), types, present, *targets).mean().item()

    bounds = [LOG_TEMPERATURE_BOUNDS, BIAS_BOUNDS if decision.type == "multi_choice" else (0, 0)]
    log_temperature, bias = minimize(loss, np.zeros(2), bounds=bounds).x
    return math.exp(log_temperature), float(bias)


def calibrate_task(pipeline: DecisionPipeline, examples: Sequence[Example], guarantee: Guarantee) -> dict[str, Any]:
    # Files are often sorted by label, so the two parts are drawn by a hash; equal rows land side by side.
    examples = sorted(examples, key=lambda example: hashlib.sha256(example.digest.encode()).digest())
    scores = pipeline.score([example.record for example in examples])
    cut = guarantees.fit_rows(len(examples))
    temperature, bias = fit_temperature(examples[:cut], scores[:cut])
    first = examples[0].record.decision
    tolerance = (guarantee.tolerance or default_tolerance(first)) if first.type == "estimate" else None

    judged = []
    for example, score in zip(examples, scores):
        decision = example.record.decision
        probabilities = distribution(decision, score, temperature, bias)
        mistaken = is_wrong(decision, best_answer(decision, probabilities), example.label, tolerance)
        plausible = plausibility(decision, probabilities, example.label)
        judged.append((confidence(decision, probabilities, tolerance), mistaken, plausible))
    sure, wrong, truth = map(np.array, zip(*judged))

    planned = guarantees.plan_thresholds(sure[:cut], wrong[:cut], guarantee.risk, len(examples) - cut)
    threshold = guarantees.certify(planned, sure[cut:], wrong[cut:], guarantee.risk)
    cutoff = guarantees.conformal_cutoff(truth[cut:], guarantee.coverage)
    if cutoff < 0:
        raise UserError(f"{(truth < 0).sum()} labels lie outside the task's range, too many for any interval to cover")
    decided = sure[cut:] >= (math.inf if threshold is None else threshold)
    return {
        "version": CALIBRATION_VERSION,
        "fitted_on": pipeline.conditions(),
        "temperature": temperature,
        "bias": bias,
        "threshold": threshold,
        "cutoff": cutoff,
        "risk": guarantee.risk,
        "coverage": guarantee.coverage,
        "tolerance": tolerance,
        "wrong_means": WRONG_MEANS[first.type],
        "temperature_rows": cut,
        "threshold_rows": len(examples) - cut,
        "decided_rows": int(decided.sum()),
        "decided_wrong_rows": int(wrong[cut:][decided].sum()),
    }


def describe(task: str, fitted: dict[str, Any]) -> str:
    wrong = fitted["wrong_means"] + (f", {fitted['tolerance']:g}" if fitted["tolerance"] else "")
    if fitted["threshold"] is None:
        return (
            f"{task}: on {fitted['threshold_rows']} rows, no threshold was shown to keep errors ({wrong}) under "
            f"{fitted['risk']:g}, so every answer will be deferred. More rows or a higher --risk may change that."
        )
    return (
        f"{task}: decided from confidence {fitted['threshold']:.3f}, as were {fitted['decided_rows']} of "
        f"{fitted['threshold_rows']} rows, {fitted['decided_wrong_rows']} of them wrongly ({wrong}). On rows like "
        f"these, the error rate among decided answers is at most {fitted['risk']:g}, with 95% confidence."
    )


def calibrate_examples(
    pipeline: DecisionPipeline, examples: Sequence[Example], guarantee: Guarantee
) -> tuple[dict[str, Any], list[str]]:
    """Puts the calibrations into the model's config. Returns them, and why any task was left as it was."""
    by_task: dict[str, list[Example]] = defaultdict(list)
    for example in examples:
        by_task[str(example.task)].append(example)
    needed = guarantees.rows_needed(guarantee.risk, guarantee.coverage)
    fitted, refusals = {}, []
    for task, members in by_task.items():
        try:
            if len(members) < needed:
                raise UserError(
                    f"it has {len(members)} usable rows, and risk {guarantee.risk:g} with coverage "
                    f"{guarantee.coverage:g} needs at least {needed}, more if the model makes mistakes"
                )
            fitted[task] = pipeline.model.config.tasks[task]["calibration"] = calibrate_task(
                pipeline, members, guarantee
            )
        except ValueError as error:
            refusals.append(f"the task {task!r} cannot be calibrated: {error}")
    return fitted, refusals


def calibrate(
    folder: PathLike,
    data: PathLike,
    *,
    task: str | None = None,
    label: str | None = None,
    precision: str | None = None,
    guarantee: Guarantee = GUARANTEE_DEFAULTS,
    files: FileOptions = FILE_DEFAULTS,
) -> dict[str, Any]:
    """Calibrates the tasks in `data`, leaving out rows that the model was trained on. Returns the calibrations."""
    folder = Path(folder)
    pipeline = load_pipeline(folder, precision, to_calibrate=True)
    config = pipeline.model.config
    examples = read_examples(data, pipeline.layout, task, files, label)
    config.tasks = assign_tasks(examples, config.tasks or {})
    trained = read_trained_rows(folder)
    if trained is None:
        logger.warning("%s has no record of its training rows; the guarantee needs rows that it never saw.", folder)
    unseen = [example for example in examples if example.digest not in (trained or ())]
    if not unseen:
        needed = guarantees.rows_needed(guarantee.risk, guarantee.coverage)
        raise UserError(f"the model was trained on every row of {data}; calibration needs at least {needed} new rows")
    if len(unseen) < len(examples):
        logger.info("Left out %d rows that the model was trained on.", len(examples) - len(unseen))
    fitted, refusals = calibrate_examples(pipeline, unseen, guarantee)
    if not fitted:
        raise UserError("; ".join(refusals))
    for refusal in refusals:
        logger.warning("Note: %s.", refusal)
    with replacing_file(folder / "config.json") as draft:
        config.to_json_file(draft)
    return fitted
