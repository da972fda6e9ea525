"""The statistics behind `decided` and behind prediction sets. Both hold for new rows drawn like the given ones."""

import math

import numpy as np
from scipy.stats import binom

FAILURE_CHANCE = 0.05  # the risk bound holds with 95% confidence
FIT_SHARE = 0.3  # of the rows fit the temperature and plan the test; the rest take it
THRESHOLDS = 100


def fit_rows(rows: int) -> int:
    return int(FIT_SHARE * rows)


def rows_needed(risk: float, coverage: float) -> int:
    """The fewest rows with which even a faultless model could pass."""
    for_risk = math.ceil(math.log(FAILURE_CHANCE) / math.log1p(-risk))
    for_coverage = math.ceil(round(coverage / (1 - coverage), 9))
    return max(10, math.ceil(max(for_risk, for_coverage) / (1 - FIT_SHARE)))


def _counts(thresholds: np.ndarray, confidence: np.ndarray, wrong: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    decided = confidence >= thresholds[:, None]
    return decided.sum(1), (decided & wrong).sum(1)


def plan_thresholds(confidence: np.ndarray, wrong: np.ndarray, risk: float, test_rows: int) -> np.ndarray:
    """The thresholds to test, strictest first. The rows given here must not be among those of the test.

    The test ends at its first failure, and a very strict threshold fails for want of rows. So the sequence starts
    where these rows predict the clearest pass.
    """
    thresholds = np.unique([0.0, *np.quantile(confidence, np.linspace(0, 1, THRESHOLDS, endpoint=False))])[::-1]
    decided, errors = _counts(thresholds, confidence, wrong)
    expected = np.floor(decided * test_rows / len(confidence))
    # Half an error more keeps a short run without any from looking certain.
    margin = (risk - (errors + 0.5) / (decided + 1)) * np.sqrt(expected)
    margin[binom.cdf(0, expected, risk) > FAILURE_CHANCE] = -np.inf
    return thresholds[len(margin) - 1 - int(margin[::-1].argmax()) :]


def certify(thresholds: np.ndarray, confidence: np.ndarray, wrong: np.ndarray, risk: float) -> float | None:
    """Learn then Test's fixed-sequence procedure with exact binomial p-values: the last threshold before a failure."""
    decided, errors = _counts(thresholds, confidence, wrong)
    passed = int(np.cumprod(binom.cdf(errors, decided, risk) <= FAILURE_CHANCE).sum())
    return float(thresholds[passed - 1]) if passed else None


def conformal_cutoff(plausibility: np.ndarray, coverage: float) -> float:
    """Split conformal: a new row's label is at least this plausible with probability `coverage` or more."""
    misses = math.floor(round((len(plausibility) + 1) * (1 - coverage), 9))
    return float(np.sort(plausibility)[misses - 1]) if misses else 0.0
