"""The statistics behind `decided` and behind prediction sets.

Both assume that the given rows are independent draws, and hold for new rows that are drawn in the same way.
The rows have two parts. The *fit* rows choose the temperature and plan the test, and the *test* rows take it.
A small sample cannot spare any, so all of its rows are test rows.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.stats import binom, nbinom

FAILURE_CHANCE = 0.05  # the risk bound holds with 95% confidence
FIT_SHARE = 0.3
SMALL_SAMPLE = 5  # times the rows that a faultless model needs
WANTED_FACTOR = 2.1
FIRST_SHARE = 0.6  # of a small sample, at most, is decided at the first threshold that is tried
RISKS = np.arange(1, 51) / 100  # that may be suggested where the asked one does not pass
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


@cache
def rows_to_pass(errors: int, risk: float) -> int:
    """The fewest decided rows that pass the test with this many errors among them."""
    return errors + 1 + int(nbinom.ppf(1 - FAILURE_CHANCE, errors + 1, risk))


def rows_needed(risk: float, coverage: float) -> int:
    """The fewest rows with which even a faultless model could pass."""
    return max(10, rows_to_pass(0, risk), math.ceil(round(coverage / (1 - coverage), 9)))


def rows_wanted(risk: float, coverage: float) -> int:
    """Enough for a good model to pass on the half of its answers that it is surest of."""
    return math.ceil(WANTED_FACTOR * rows_needed(risk, coverage))


def fit_share(rows: int, risk: float) -> float:
    return FIT_SHARE if rows >= SMALL_SAMPLE * rows_to_pass(0, risk) else 0.0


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


def with_margin(chances: np.ndarray) -> np.ndarray:
    return chances - ROUNDING_MARGIN * chances * (1 - chances)


def _just_below(confidences: np.ndarray) -> np.ndarray:
    """Rising thresholds, from 0."""
    return np.unique([0.0, *with_margin(confidences)])


def _sequence(samples: Sequence[Sample], risk: float) -> np.ndarray:
    """The thresholds to try, from strict to loose. A very strict one would fail for want of rows, and end the test.

    Fit rows predict which threshold passes most clearly. Without them, the first is the one that decides a set number
    of rows, which the size of the sample alone chooses. No label has a part in that. The rows above it are still
    independent draws, so its test is exact. The rest of the sequence then keeps the bound wherever a lower threshold
    does not lower the error rate.
    """
    first = samples[0]
    if not first.is_test.all():
        shares = np.linspace(0, 1, THRESHOLDS, endpoint=False)
        rising = _just_below(np.quantile(first.confidence[~first.is_test].clip(min=0), shares))
        margins = np.min([_expected_margin(rising, sample, risk) for sample in samples], axis=0)
        return rising[int(margins.argmax()) :: -1]
    counts = [rows_to_pass(errors, risk) for errors in range(SMALL_SAMPLE)]
    decided = max([counts[0], *(count for count in counts if count <= FIRST_SHARE * len(first.wrong))])
    return _just_below(np.sort(first.confidence[first.confidence >= 0])[::-1][decided - 1 :])[::-1]


def find_threshold(samples: Sequence[Sample], risk: float) -> float | None:
    """The lowest confidence from which the error rate is shown to be at most `risk`, in every one of the samples.

    This is the fixed-sequence test of Learn then Test, with exact binomial p-values. It ends at the first that fails.
    """
    certified = None
    for threshold in _sequence(samples, risk):
        for sample in samples:
            decided, errors = _counts(threshold[None], sample, sample.is_test)
            if binom.cdf(errors[0], decided[0], risk) > FAILURE_CHANCE:
                return certified
        certified = float(threshold)
    return certified


def nearest_pass(samples: Sequence[Sample], risk: float) -> tuple[float, float] | None:
    """The lowest higher risk that these rows would have passed, and the share of them that it decides."""
    for higher in RISKS[risk < RISKS].tolist():
        if (threshold := find_threshold(samples, higher)) is not None:
            return higher, float((samples[0].confidence >= threshold).mean())
    return None


def rows_to_expect(sample: Sample, risk: float) -> int | None:
    """About how many rows would pass, if the surest half erred as often as here. None if that is too often."""
    surest = np.argsort(-sample.confidence, kind="stable")[: len(sample.wrong) // 2]
    rate = sample.wrong[surest].mean()
    counts = (rows_to_pass(errors, risk) for errors in range(100) if rate < risk)
    decided = next((count for errors, count in enumerate(counts) if errors >= rate * count), None)
    if decided is None:
        return None
    rows = max(2 * decided, math.ceil(1.25 * len(sample.wrong)))
    return math.ceil(rows / (1 - fit_share(rows, risk)))


def conformal_cutoff(plausibility: np.ndarray, coverage: float) -> float:
    """Split conformal: a new row's label is at least this plausible with probability `coverage` or more."""
    misses = math.floor(round((len(plausibility) + 1) * (1 - coverage), 9))
    return float(np.sort(plausibility)[misses - 1]) * (1 - ROUNDING_MARGIN) if misses else 0.0
