import numpy as np
import pytest

from triptych.decisions.measuring.guarantees import (
    NEVER_DECIDED,
    Sample,
    conformal_cutoff,
    find_threshold,
    fit_share,
    nearest_pass,
    rows_needed,
    rows_to_expect,
    rows_wanted,
)

DRAWS = 500


def threshold_of(confidence, wrong, risk):
    return find_threshold(
        [Sample(confidence, wrong, np.arange(len(wrong)) >= int(fit_share(len(wrong), risk) * len(wrong)))], risk
    )


@pytest.mark.parametrize(
    ("rows", "floor", "slope", "useful"),
    [(200, 0, 0.2, 0), (1000, 0.051, 0, 0), (3000, 0.03, 0.1, 0), (5000, 0, 0.2, 0.25)],
)
@pytest.mark.slow
def test_the_risk_bound_holds_over_many_draws(rows, floor, slope, useful):
    """Confidence c is uniform and errs with chance floor + slope (1 - c), so a threshold's true risk is known."""
    random, broken, decided = np.random.default_rng(0), 0, []
    for _ in range(DRAWS):
        confidence = random.random(rows)
        threshold = threshold_of(confidence, random.random(rows) < floor + slope * (1 - confidence), 0.05)
        broken += threshold is not None and floor + slope * (1 - threshold) / 2 > 0.05
        decided.append(0 if threshold is None else 1 - threshold)
    assert broken / DRAWS <= 0.05 + 2 * (0.05 * 0.95 / DRAWS) ** 0.5
    assert np.mean(decided) >= useful  # the bound is not kept by deferring all


@pytest.mark.parametrize("risk", [0.01, 0.05, 0.2])
def test_the_stated_rows_are_just_enough_for_a_faultless_model(risk):
    rows = rows_needed(risk, 0.9)
    assert threshold_of(np.ones(rows), np.zeros(rows, bool), risk) is not None
    assert threshold_of(np.ones(rows - 1), np.zeros(rows - 1, bool), risk) is None


def test_conformal_sets_cover_as_stated():
    random = np.random.default_rng(0)
    assert np.mean([1 - conformal_cutoff(random.random(49), 0.9) for _ in range(4000)]) == pytest.approx(0.9, abs=0.003)


def test_rounding_cannot_move_a_frequent_text_across_the_threshold():
    """The frequent text is always right, and without it the rest err too often."""
    random = np.random.default_rng(0)
    level = random.choice([0.5, 0.8, 0.9], 4000, p=[0.3, 0.6, 0.1])
    wrong = random.random(4000) < np.select([level == 0.5, level == 0.9], [0.5, 0.1], 0)
    assert 0.5 < threshold_of(level, wrong, 0.05) < 0.8 - 1e-5


def test_a_faultless_model_decides_nearly_all_from_the_rows_that_training_keeps_back():
    rows = rows_wanted(0.05, 0.9)
    confidence = np.r_[np.full(rows // 5, NEVER_DECIDED), np.random.default_rng(0).random(rows - rows // 5)]
    assert threshold_of(confidence, np.zeros(rows, bool), 0.05) == 0


def test_where_nothing_passes_the_advice_would():
    confidence, wrong = np.linspace(1, 0, 124), np.isin(np.arange(124), [10, *range(90, 124, 3)])
    sample = Sample(confidence, wrong, np.ones(124, bool))
    assert find_threshold([sample], 0.05) is None
    risk, share = nearest_pass([sample], 0.05)
    assert (confidence >= find_threshold([sample], risk)).mean() == share > 0.5
    assert find_threshold([sample], risk - 0.01) is None
    assert 124 < rows_to_expect(sample, 0.05) < 400
    assert rows_to_expect(sample._replace(wrong=np.arange(124) % 10 == 0), 0.05) is None


@pytest.mark.slow
@pytest.mark.parametrize("rows", [80, 124, 250])
@pytest.mark.parametrize("chances", [(0.051, 0.051, 0.051), (0.02, 0.08, 0.3), (0.11, 0.0, 0.05), (0.0, 0.16, 0.0)])
def test_the_bound_holds_when_every_row_is_tested(rows, chances):
    """Each third of the confidences has its own chance of an error, the surest first. They need not rise."""
    random, broken = np.random.default_rng(0), 0
    for _ in range(DRAWS):
        confidence = random.random(rows)
        wrong = random.random(rows) < np.array(chances)[((1 - confidence) * 3).astype(int)]
        if (threshold := threshold_of(confidence, wrong, 0.05)) is not None:
            broken += np.average(chances, weights=np.clip(3 * (1 - threshold) - np.arange(3), 0, 1)) > 0.05
    assert broken / DRAWS <= 0.05 + 2 * (0.05 * 0.95 / DRAWS) ** 0.5
