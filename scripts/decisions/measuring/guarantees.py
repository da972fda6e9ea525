"""The statistics behind `decided` and behind prediction sets.

Both assume that the given rows are independent draws, and hold for new rows that are drawn in the same way.
The rows have two parts. The *fit* rows choose the temperature and plan the test, and the *test* rows take it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import binom

FAILURE_CHANCE = 0.05  # the risk bound holds with 95% confidence
FIT_SHARE = 0.3
THRESHOLDS = 100  # how many are tried
# Rounding moves a row's scores a little from batch to batch. So no threshold or cutoff may sit exactly on a row's own
# value: the copies of a frequent text would fall on one side of it here, and on the other in use.
ROUNDING_MARGIN = 1e-3
NEVER_DECIDED = -1.0  # a confidence below every threshold


class Sample(NamedTuple):
    """One entry for each row."""

    confidence: np.ndarray
    wrong: np.ndarray
    is_test: np.ndarray


def fit_rows(rows: int) -> int:
    return int(FIT_SHARE * rows)


def rows_needed(risk: float, coverage: float) -> int:
    """The fewest rows with which even a faultless model could pass."""
    for_risk = math.ceil(math.log(FAILURE_CHANCE) / math.log1p(-risk))
    for_coverage = math.ceil(round(coverage / (1 - coverage), 9))
    return max(10, math.ceil(max(for_risk, for_coverage) / (1 - FIT_SHARE)))


def _counts(thresholds: np.ndarray, sample: Sample, part: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each threshold, how many rows of the part it would decide, and how many of those wrongly."""
    decided = sample.confidence[part] >= thresholds[:, None]
    return decided.sum(1), (decided & sample.wrong[part]).sum(1)


def _expected_margin(thresholds: np.ndarray, sample: Sample, risk: float) -> np.ndarray:
    """How clearly each threshold should pass the test, judged by the fit rows alone."""
    decided, errors = _counts(thresholds, sample, ~sample.is_test)
    expected = np.floor(decided * sample.is_test.sum() / (~sample.is_test).sum())  # decided test rows
    error_rate = (errors + 0.5) / (decided + 1)  # half an error more, so that a few faultless rows are no certainty
    too_few = binom.cdf(0, expected, risk) > FAILURE_CHANCE
    return np.where(too_few, -np.inf, (risk - error_rate) * np.sqrt(expected))


def find_threshold(samples: Sequence[Sample], risk: float) -> float | None:
    """The lowest confidence from which the error rate is shown to be at most `risk`, in every one of the samples.

    This is the fixed-sequence test of Learn then Test, with exact binomial p-values. It tries thresholds from strict to
    loose, and ends at the first that fails. A very strict one fails for want of rows, so the sequence starts where the
    fit rows predict the clearest pass.
    """
    fit_confidence = samples[0].confidence[~samples[0].is_test].clip(min=0)
    quantiles = np.quantile(fit_confidence, np.linspace(0, 1, THRESHOLDS, endpoint=False))
    rising = np.unique([0.0, *(quantiles - ROUNDING_MARGIN * quantiles * (1 - quantiles))])
    start = int(np.min([_expected_margin(rising, sample, risk) for sample in samples], axis=0).argmax())
    certified = None
    for threshold in rising[start::-1]:
        for sample in samples:
            decided, errors = _counts(threshold[None], sample, sample.is_test)
            if binom.cdf(errors[0], decided[0], risk) > FAILURE_CHANCE:
                return certified
        certified = float(threshold)
    return certified


def conformal_cutoff(plausibility: np.ndarray, coverage: float) -> float:
    """Split conformal: a new row's label is at least this plausible with probability `coverage` or more."""
    misses = math.floor(round((len(plausibility) + 1) * (1 - coverage), 9))
    return float(np.sort(plausibility)[misses - 1]) * (1 - ROUNDING_MARGIN) if misses else 0.0
