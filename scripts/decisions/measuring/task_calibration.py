"""One task's calibration from labelled rows: its temperature, its prediction sets, and its threshold for deciding."""

import hashlib
import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set

import numpy as np

from triptych.decisions.data.labels import unknown_names
from triptych.decisions.data.rows import Row, by_task
from triptych.decisions.measuring import drift, guarantees
from triptych.decisions.measuring.class_bounds import ClassBounds, describe_classes, has_classes
from triptych.decisions.measuring.judging import WRONG_MEANS, as_number, is_wrong, plausibility, tolerance_of
from triptych.decisions.measuring.temperature import Temperature, fit_temperature, label_in_range
from triptych.decisions.settings import Guarantee
from triptych.errors import UserError
from triptych.mimir.pipeline_answers import Scores, best_answer, confidence, distribution, is_doubted
from triptych.mimir.pipeline_mimir import CALIBRATION_VERSION, NOT_FINITE, DecisionPipeline
from triptych.mimir.pipeline_tasks import Calibration

AS_IT_IS = Temperature(1.0, 0.0, math.nan)

logger = logging.getLogger(__name__)


def _as_intervals_see(row: Row, score: Scores) -> object:
    """With the match path, an interval takes an end bin whole, so it need only reach that bin's inner edge."""
    decision = row.record.decision
    if decision.type != "estimate" or score.vector is None or label_in_range(row) != row.label:
        return row.label
    width = (decision.high - decision.low) / len(score.histogram_logits)
    return min(max(as_number(row.label), decision.low + width), decision.high - width)


def _one_of_each_group(rows: Sequence[Row]) -> list[Row]:
    """The rows in a random order, with one row of each group.

    Rows of one group tend to be right or wrong together, so counting them all would overstate the evidence. A row's
    place must not follow from its text, or all copies of a text would fall in the same part. The seed comes from all
    rows together, so that the same rows give the same calibration, in whatever order the file has them.
    """
    ordered = sorted(rows, key=lambda row: (row.digest, repr(row.label), row.group or ""))
    seed = hashlib.sha256("".join(row.digest for row in ordered).encode()).digest()
    random = np.random.default_rng(list(seed))
    groups: dict[str | int, list[Row]] = defaultdict(list)
    for index, row in enumerate(ordered):
        groups[row.group or index].append(row)
    chosen = [members[random.integers(len(members))] for members in groups.values()]
    return [chosen[index] for index in random.permutation(len(chosen))]


def calibrate_task(
    pipeline: DecisionPipeline, rows: Sequence[Row], guarantee: Guarantee, trained: Set[str], prior: Temperature
) -> Calibration:
    """`trained` holds the digests of the texts that the model was trained on. A small sample fits no
    temperature, and takes the `prior`.

    A row with such a text may be a leftover of the training file, which flatters the model. Or it may be a new
    occurrence of a frequent text, without which the sample would be unlike future rows. Nothing tells the two apart,
    so the threshold and the cutoff must hold both without those rows and with them.
    """
    sample = _one_of_each_group(rows)
    is_new = np.array([row.digest not in trained for row in sample])
    needed = guarantees.rows_needed(guarantee.risk, guarantee.coverage)
    if is_new.sum() < needed:
        unit = "rows, counting one for each group" if len(sample) < len(rows) else "rows"
        raise UserError(
            f"it has {is_new.sum()} usable {unit}, and risk {guarantee.risk:g} with coverage "
            f"{guarantee.coverage:g} needs at least {needed}, more if the model makes mistakes"
        )
    is_test, fit_share = np.ones(len(sample), dtype=bool), guarantees.fit_share(is_new.sum(), guarantee.risk)
    for part in map(np.flatnonzero, (is_new, ~is_new)):
        is_test[part[: int(fit_share * len(part))]] = False

    scores = pipeline.score([row.record for row in sample])
    if not all(score.are_finite() for score in scores):
        raise UserError(NOT_FINITE)
    is_known = np.array([not unknown_names(row.record.decision, row.label) for row in sample])
    fit = np.flatnonzero(is_new & ~is_test & is_known)
    temperature, bias, _ = fit_temperature([sample[i] for i in fit], [scores[i] for i in fit]) if len(fit) else prior
    first = sample[0].record.decision
    tolerance = tolerance_of(first, guarantee.tolerance) if first.type == "estimate" else None

    judged, answers, chances = [], [], []
    for row, score in zip(sample, scores):
        decision = row.record.decision
        chances.append(probabilities := distribution(decision, score, temperature, bias))
        answers.append(best_answer(decision, probabilities))
        mistaken = is_wrong(decision, answers[-1], row.label, tolerance)
        plausible = plausibility(decision, probabilities, _as_intervals_see(row, score))
        # A row that is out of scope is never decided, so it must not count towards any threshold here either.
        sureness = guarantees.NEVER_DECIDED if score.out_of_scope else confidence(decision, probabilities, tolerance)
        judged.append((sureness, mistaken, plausible))
    sure, wrong, label_plausibility = map(np.array, zip(*judged))

    views = [is_new] if is_new.all() else [is_new, np.ones_like(is_new)]
    task = pipeline.tasks[str(sample[0].task)]
    classes = ClassBounds(sample, chances, answers, sure >= 0) if has_classes(task) else None
    class_cutoffs, is_charged = classes.fit(guarantee, views) if classes else ([], np.zeros_like(is_new))
    doubted = np.array([is_doubted(first, probabilities, class_cutoffs) for probabilities in chances])
    tested = np.where(doubted & ~is_charged, guarantees.NEVER_DECIDED, sure)
    samples = [guarantees.Sample(tested[view], wrong[view], is_test[view]) for view in views]
    threshold = guarantees.find_threshold(samples, guarantee.risk)
    cutoff = min(guarantees.conformal_cutoff(label_plausibility[view & is_test], guarantee.coverage) for view in views)
    if cutoff < 0:
        outside = (label_plausibility < 0).sum()
        raise UserError(f"{outside} labels lie outside the task's range or options, too many for any answer to cover")
    is_confident = sure >= (math.inf if threshold is None else threshold)
    is_sure = is_confident & ~doubted
    decided = is_new & is_test & is_sure
    usual = [drift.outcomes(task, answers[i], not is_sure[i], scores[i].out_of_scope) for i in np.flatnonzero(is_new)]
    fitted = Calibration(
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
        usual=drift.as_usual(usual),
    )
    if classes:
        fitted["classes"] = classes.figures(is_sure, views)
    if class_cutoffs:
        fitted["class_cutoffs"], fitted["fitted_on"]["class_cutoffs"] = class_cutoffs, True
        fitted["doubted_rows"] = int((is_new & is_test & is_confident & doubted).sum())
    if threshold is None:
        fitted["advice"] = _advice(samples, guarantee.risk)
    return fitted


def _advice(samples: Sequence[guarantees.Sample], risk: float) -> str:
    nearest, rows = guarantees.nearest_pass(samples, risk), guarantees.rows_to_expect(samples[0], risk)
    first = f"No risk up to {guarantees.RISKS[-1]:g} would pass."
    if nearest is not None:
        first = f"A --risk of {nearest[0]:g} would pass, and decide {nearest[1]:.0%} of the rows."
    if rows is None:
        return f"{first} For {risk:g}, more rows to test on would not do: even its surer answers are wrong too often."
    more = max(10, round(rows - len(samples[0].wrong), -1))
    return f"{first} For {risk:g}, expect to need about {more} more rows to test on."


def describe(fitted: Calibration) -> str:
    """For the log and for the card."""
    wrong = fitted["wrong_means"] + (f", {fitted['tolerance']:g}" if fitted["tolerance"] else "")
    if reason := fitted.get("withdrawn"):
        return f"Every answer is deferred, because {reason}."
    if fitted["threshold"] is None:
        return (
            f"Every answer will be deferred, because {fitted['threshold_rows']} test rows showed no threshold "
            f"that keeps the error rate under {fitted['risk']:g}. An error is {wrong}. {fitted.get('advice', '')}"
            f"{describe_classes(fitted)}"
        )
    return (
        f"An answer is decided from a confidence of {fitted['threshold']:.3f}. Of {fitted['threshold_rows']} "
        f"test rows, {fitted['decided_rows']} were decided, with {fitted['decided_wrong_rows']} errors ({wrong}). "
        f"On rows like these, the error rate among decided answers is at most {fitted['risk']:g}, with 95% confidence."
        f"{describe_classes(fitted)}"
    )


def calibrate_tasks(
    pipeline: DecisionPipeline,
    rows: Sequence[Row],
    guarantee: Guarantee,
    trained: Set[str],
    priors: Mapping[str, Temperature] | None = None,
) -> tuple[dict[str, Calibration], list[str]]:
    """Puts the calibrations into the model's config. Returns them, and why any task was left as it was."""
    fitted, refusals = {}, []
    for task, members in by_task(rows).items():
        try:
            fitted[task] = calibrate_task(pipeline, members, guarantee, trained, (priors or {}).get(task, AS_IT_IS))
            pipeline.tasks[task]["calibration"] = fitted[task]
        except UserError as error:
            refusals.append(f"the task {task!r} cannot be calibrated: {error}")
    return fitted, refusals


def log_outcome(fitted: Mapping[str, Calibration], refusals: Sequence[str]) -> None:
    for task, calibration in fitted.items():
        logger.info("%s: %s", task, describe(calibration))
    for refusal in refusals:
        logger.info("Note: %s.", refusal)
