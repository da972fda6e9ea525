"""Fits each task's temperature, prediction sets and deferral threshold, and stores them in config.json."""

import hashlib
import logging
import math
from collections import defaultdict
from collections.abc import Sequence, Set
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import minimize
from torch.nn.utils.rnn import pad_sequence

from triptych.decisions import guarantees
from triptych.decisions.examples import Example, answerable, assign_tasks, read_examples, set_groups
from triptych.decisions.holdout import read_trained_rows
from triptych.decisions.judging import WRONG_MEANS, as_number, default_tolerance, is_wrong, plausibility
from triptych.decisions.saved_folder import refresh_code, store_tasks
from triptych.decisions.serving import load_pipeline
from triptych.decisions.settings import GUARANTEE_DEFAULTS, Guarantee
from triptych.decisions.task_card import refresh_card
from triptych.errors import UserError
from triptych.files.locks import only_writer
from triptych.files.text import PathLike
from triptych.hub.checkpoints import local_folder
from triptych.mimir.answers import Scores, best_answer, confidence, distribution
from triptych.mimir.configuration_mimir import DECISION_TYPES
from triptych.mimir.losses import negative_log_likelihood
from triptych.mimir.pipeline_mimir import CALIBRATION_VERSION, NOT_FINITE, DecisionPipeline
from triptych.mimir.records import collate_labels
from triptych.mimir.tasks import Calibration, Tasks
from triptych.options import FILE_DEFAULTS, FileOptions

LOG_TEMPERATURE_BOUNDS = (math.log(0.25), math.log(20))  # without a floor, faultless rows would drive it to zero
BIAS_BOUNDS = (-10, 10)

logger = logging.getLogger(__name__)


def _label_in_range(example: Example) -> object:
    decision = example.record.decision
    return (
        min(max(as_number(example.label), decision.low), decision.high)
        if decision.type == "estimate"
        else example.label
    )


def _as_intervals_see(example: Example, score: Scores) -> object:
    """With the match path, an interval takes an end bin whole, so it need only reach that bin's inner edge."""
    decision = example.record.decision
    if decision.type != "estimate" or score.vector is None or _label_in_range(example) != example.label:
        return example.label
    width = (decision.high - decision.low) / len(score.histogram_logits)
    return min(max(as_number(example.label), decision.low + width), decision.high - width)


def fit_temperature(examples: Sequence[Example], scores: Sequence[Scores]) -> tuple[float, float, float]:
    """The temperature, and for multi_choice the bias, under which the labels are most likely; and the loss there."""
    records = [example.record for example in examples]
    decision = records[0].decision
    labels = collate_labels(records, list(map(_label_in_range, examples)))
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
        scaled["abstain"] = scaled["abstain"] - parameters[1]  # which adds the bias to every option's logit
        return negative_log_likelihood(scaled, types, present, *targets).mean().item()

    bounds = [LOG_TEMPERATURE_BOUNDS, BIAS_BOUNDS if decision.type == "multi_choice" else (0, 0)]
    best = minimize(loss, np.zeros(2), bounds=bounds)
    return math.exp(best.x[0]), float(best.x[1]), float(best.fun)


def independent_rows(examples: Sequence[Example]) -> list[Example]:
    """The rows in a random order, with one row of each group.

    Rows of one group tend to be right or wrong together, so counting them all would overstate the evidence. A row's
    place must not follow from its text, or all copies of a text would fall in the same part. The seed comes from all
    rows together, so that the same rows give the same calibration, in whatever order the file has them.
    """
    ordered = sorted(examples, key=lambda example: (example.digest, repr(example.label), example.group or ""))
    seed = hashlib.sha256("".join(example.digest for example in ordered).encode()).digest()
    random = np.random.default_rng(list(seed))
    groups: dict[str | int, list[Example]] = defaultdict(list)
    for index, example in enumerate(ordered):
        groups[example.group or index].append(example)
    chosen = [members[random.integers(len(members))] for members in groups.values()]
    return [chosen[index] for index in random.permutation(len(chosen))]


def calibrate_task(
    pipeline: DecisionPipeline, examples: Sequence[Example], guarantee: Guarantee, trained: Set[str]
) -> Calibration:
    """`trained` holds the digests of the texts that the model was trained on.

    A row with such a text may be a leftover of the training file, which flatters the model. Or it may be a new
    occurrence of a frequent text, without which the sample would be unlike future rows. Nothing tells the two apart,
    so the threshold and the cutoff must hold both without those rows and with them.
    """
    rows = independent_rows(examples)
    is_new = np.array([example.digest not in trained for example in rows])
    needed = guarantees.rows_needed(guarantee.risk, guarantee.coverage)
    if is_new.sum() < needed:
        unit = "rows, counting one for each group" if len(rows) < len(examples) else "rows"
        raise UserError(
            f"it has {is_new.sum()} usable {unit}, and risk {guarantee.risk:g} with coverage "
            f"{guarantee.coverage:g} needs at least {needed}, more if the model makes mistakes"
        )
    is_test = np.ones(len(rows), dtype=bool)
    for part in map(np.flatnonzero, (is_new, ~is_new)):
        is_test[part[: guarantees.fit_rows(len(part))]] = False

    scores = pipeline.score([example.record for example in rows])
    if not all(score.are_finite() for score in scores):
        raise UserError(NOT_FINITE)
    fit = np.flatnonzero(is_new & ~is_test)
    temperature, bias, _ = fit_temperature([rows[index] for index in fit], [scores[index] for index in fit])
    first = rows[0].record.decision
    tolerance = (guarantee.tolerance or default_tolerance(first)) if first.type == "estimate" else None

    judged = []
    for example, score in zip(rows, scores):
        decision = example.record.decision
        probabilities = distribution(decision, score, temperature, bias)
        mistaken = is_wrong(decision, best_answer(decision, probabilities), example.label, tolerance)
        plausible = plausibility(decision, probabilities, _as_intervals_see(example, score))
        # A row that is out of scope is never decided, so it must not count towards any threshold here either.
        sureness = guarantees.NEVER_DECIDED if score.out_of_scope else confidence(decision, probabilities, tolerance)
        judged.append((sureness, mistaken, plausible))
    sure, wrong, label_plausibility = map(np.array, zip(*judged))

    views = [is_new] if is_new.all() else [is_new, np.ones_like(is_new)]
    samples = [guarantees.Sample(sure[view], wrong[view], is_test[view]) for view in views]
    threshold = guarantees.find_threshold(samples, guarantee.risk)
    cutoff = min(guarantees.conformal_cutoff(label_plausibility[view & is_test], guarantee.coverage) for view in views)
    if cutoff < 0:
        outside = (label_plausibility < 0).sum()
        raise UserError(f"{outside} labels lie outside the task's range, too many for any interval to cover")
    decided = is_new & is_test & (sure >= (math.inf if threshold is None else threshold))
    return Calibration(
        version=CALIBRATION_VERSION,
        fitted_on=pipeline.conditions(),
        temperature=temperature,
        bias=bias,
        threshold=threshold,
        cutoff=cutoff,
        risk=guarantee.risk,
        coverage=guarantee.coverage,
        tolerance=tolerance,
        wrong_means=WRONG_MEANS[first.type],
        temperature_rows=len(fit),
        threshold_rows=int((is_new & is_test).sum()),
        decided_rows=int(decided.sum()),
        decided_wrong_rows=int(wrong[decided].sum()),
        independent_rows=True,
    )


def describe(task: str, fitted: Calibration) -> str:
    wrong = fitted["wrong_means"] + (f", {fitted['tolerance']:g}" if fitted["tolerance"] else "")
    if fitted["threshold"] is None:
        return (
            f"{task}: every answer will be deferred, because {fitted['threshold_rows']} test rows showed no threshold "
            f"that keeps the error rate under {fitted['risk']:g}. An error is {wrong}. More rows or a higher --risk "
            "may change that."
        )
    return (
        f"{task}: an answer is decided from a confidence of {fitted['threshold']:.3f}. Of {fitted['threshold_rows']} "
        f"test rows, {fitted['decided_rows']} reached that, with {fitted['decided_wrong_rows']} errors ({wrong}). "
        f"On rows like these, the error rate among decided answers is at most {fitted['risk']:g}, with 95% confidence."
    )


def calibrate_examples(
    pipeline: DecisionPipeline, examples: Sequence[Example], guarantee: Guarantee, trained: Set[str] = frozenset()
) -> tuple[dict[str, Calibration], list[str]]:
    """Puts the calibrations into the model's config. Returns them, and why any task was left as it was."""
    by_task: dict[str, list[Example]] = defaultdict(list)
    for example in examples:
        by_task[str(example.task)].append(example)
    fitted, refusals = {}, []
    for task, members in by_task.items():
        try:
            fitted[task] = pipeline.tasks[task]["calibration"] = calibrate_task(pipeline, members, guarantee, trained)
        except UserError as error:
            refusals.append(f"the task {task!r} cannot be calibrated: {error}")
    return fitted, refusals


def _group_as_in_training(examples: Sequence[Example], tasks: Tasks) -> None:
    for name, task in tasks.items():
        members = [example for example in examples if example.task == name]
        if "group" not in task or not members:
            continue
        if any(example.value_at(task["group"]) is not None for example in members):
            logger.info("The rows of %r are grouped by %s, as in training.", name, task["group"])
            set_groups(members, task["group"])
        else:
            logger.warning(
                "The task %r was trained with --group %s, which these rows lack. The error bound holds only if they "
                "are unrelated; otherwise pass --group.", name, task["group"],
            )  # fmt: skip


def _check_overlap(examples: Sequence[Example], trained: Set[str], data: PathLike, guarantee: Guarantee) -> None:
    """Says which rows are no independent evidence, or may not be."""
    new = [example for example in examples if example.digest not in trained]
    if not new:
        needed = guarantees.rows_needed(guarantee.risk, guarantee.coverage)
        raise UserError(f"the model was trained on every row of {data}; calibration needs at least {needed} new rows")
    if len(new) < len(examples):
        logger.info(
            "Left out %d rows that the model was trained on. Their texts may come up again, so the threshold must also "
            "pass with them put back.", len(examples) - len(new),
        )  # fmt: skip
    ungrouped = [example.digest for example in new if not example.group]
    if repeats := len(ungrouped) - len(set(ungrouped)):
        logger.info(
            "%d rows repeat another's text, and each counts as a new occurrence. If they are mere copies, name the "
            "text's column with --group.", repeats,
        )  # fmt: skip


def calibrate(
    folder: PathLike,
    data: PathLike,
    *,
    task: str | None = None,
    label: str | None = None,
    group: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    guarantee: Guarantee = GUARANTEE_DEFAULTS,
    files: FileOptions = FILE_DEFAULTS,
) -> dict[str, Calibration]:
    """Calibrates the tasks in `data`, stores that in the folder's config.json, and returns the calibrations.

    Rows with the same value in the column or key `group` count as one. By default it is the one that training used.
    """
    folder = local_folder(Path(folder))
    with only_writer(folder):
        pipeline = load_pipeline(folder, precision, device, backend, to_calibrate=True)
        trained_group = next((saved["group"] for saved in pipeline.tasks.values() if "group" in saved), None)
        examples = read_examples(data, pipeline.layout, task, files, label, group or trained_group)
        tasks = pipeline.model.config.tasks = assign_tasks(examples, pipeline.tasks)
        examples = answerable(examples, tasks)  # again, since some tasks may be new
        if group:
            set_groups(examples, group)
        else:
            _group_as_in_training(examples, tasks)
        trained = read_trained_rows(folder)
        if trained is None:
            logger.warning("%s has no record of its training rows; the guarantee needs rows that it never saw.", folder)
        _check_overlap(examples, trained or set(), data, guarantee)
        fitted, refusals = calibrate_examples(pipeline, examples, guarantee, trained or set())
        if not fitted:
            raise UserError("; ".join(refusals))
        for refusal in refusals:
            logger.warning("Note: %s.", refusal)
        store_tasks(folder, tasks)
        refresh_card(folder, tasks, pipeline.conditions())
        refresh_code(folder)
    return fitted
