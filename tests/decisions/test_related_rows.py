"""The 95% promise when rows are related, simulated through the real hold-out and calibration.

Only the network is replaced. It always answers "yes", with one confidence, so a threshold decides every row or none.
Where the true error rate is above the risk, any threshold at all is a broken promise.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from triptych.decisions.data import holdout
from triptych.decisions.data.rows import Row
from triptych.decisions.measuring import task_calibration
from triptych.decisions.measuring.task_calibration import calibrate_tasks
from triptych.decisions.settings import Guarantee
from triptych.mimir.pipeline_answers import Scores
from triptych.mimir.processing_context import Segment
from triptych.mimir.processing_mimir import Record
from triptych.mimir.processing_requests import parse_decision

pytestmark = pytest.mark.slow

RUNS, ROWS = 60, 600
ALLOWED = 0.05 + 2 * (0.05 * 0.95 / RUNS) ** 0.5  # the promise, and two standard errors of the simulation
OVERALL = Guarantee(risk=0.05, recall=("0",))  # the bound on each class would defer all, since "no" is never answered
DECISION = {"type": "yes_no", "question": "So?"}
NOTHING = torch.zeros(1)
SCORES = Scores(torch.tensor([0.0, 3.0]), NOTHING, torch.tensor(-9.0), torch.tensor(0.0), NOTHING, NOTHING)


@pytest.fixture(autouse=True)
def without_slow_steps_that_decide_nothing(monkeypatch):
    """All rows have the same scores, so a temperature changes no order. The advice comes after the test."""
    monkeypatch.setattr(task_calibration, "fit_temperature", lambda *_: task_calibration.AS_IT_IS)
    monkeypatch.setattr(task_calibration, "_advice", lambda *_: "")
    monkeypatch.setattr(Scores, "are_finite", lambda _: True)
    chances = task_calibration.distribution(parse_decision(DECISION), SCORES)
    monkeypatch.setattr(task_calibration, "distribution", lambda *_: chances)


def example(text, wrong, group=None):
    record = Record(parse_decision(DECISION), [Segment("passages[0]", text)], [], 0, 0, [], [], [None, None], False)
    return Row(record, DECISION, "t", not wrong, group=group)


def is_certified(examples, trained=frozenset()):
    tasks = {"t": {"decision": DECISION, "varying": []}}
    network = SimpleNamespace(score=lambda records: [SCORES] * len(records), conditions=dict, tasks=tasks)
    fitted, refusals = calibrate_tasks(network, examples, OVERALL, trained)
    assert not refusals
    return fitted["t"]["threshold"] is not None


def share_certified(simulate):
    return np.mean([simulate(np.random.default_rng(run), run) for run in range(RUNS)])


def grouped_rows(random, run, size, error=0.051, named=True):
    """All rows of a group are right, or all are wrong. An error rate just above the risk is the hardest case."""
    wrong = random.random(1000 // size) < error
    return [
        example(f"{run} {group} {member}", wrong[group], str(group) if named else None)
        for group in range(len(wrong))
        for member in range(size)
    ]


def traffic(random, run, rows, often_wrong=0.6):
    """One text is a tenth of all rows. With 1% of errors among the others, the true error rate is 6.9%."""
    return [
        example(f"often {run}", random.random() < often_wrong)
        if random.random() < 0.1
        else example(f"{run} {number}", random.random() < 0.01)
        for number in range(rows)
    ]


@pytest.mark.parametrize("size", [5, 10])
def test_the_bound_holds_for_groups(size):
    assert share_certified(lambda random, run: is_certified(grouped_rows(random, run, size))) <= ALLOWED


def test_it_would_not_if_their_rows_were_counted_one_by_one():
    assert share_certified(lambda random, run: is_certified(grouped_rows(random, run, 10, named=False))) > ALLOWED


@pytest.mark.parametrize("was_trained_on", [False, True])
def test_the_bound_holds_when_one_text_is_frequent(was_trained_on):
    def simulate(random, run):
        trained = {example(f"often {run}", False).digest} if was_trained_on else set()
        return is_certified(traffic(random, run, ROWS), trained)

    assert share_certified(simulate) <= ALLOWED


def test_it_holds_on_trainings_held_out_rows_too():
    def simulate(random, run):
        return is_certified(holdout.split(traffic(random, run, 2 * ROWS), 0.3, 0, 0, set())[1])

    assert share_certified(simulate) <= ALLOWED


def test_rows_learned_by_heart_cannot_carry_new_ones():
    def simulate(random, run):
        learned = [example(f"old {number}", False) for number in range(400)]
        new = [example(f"{run} {number}", random.random() < 0.07) for number in range(200)]
        return is_certified(learned + new, {row.digest for row in learned})

    assert share_certified(simulate) <= ALLOWED


def test_a_good_model_is_still_certified():
    random = np.random.default_rng(0)
    assert is_certified(grouped_rows(random, 0, 5, error=0.002))
    assert is_certified(traffic(random, 0, ROWS, often_wrong=0), {example("often 0", False).digest})
