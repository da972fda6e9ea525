"""A model's tasks neither harm nor borrow from each other."""

import random

import pytest
from support import write_lines

from triptych import UserError
from triptych.decisions.serving import load_pipeline
from triptych.decisions.settings import Guarantee, Recipe, TableTask
from triptych.decisions.training import train
from triptych.options import RunOptions

RUN, QUICK = RunOptions(mixed_precision=False), Recipe(quick=True, holdout=0)
TEXTS = ["a" * 20, "x" * 20]
VERIFY = {"type": "verify", "claim": "It is so."}
YES_NO = {"type": "yes_no", "question": "Is it so?"}


def rows(path, decision, labels, count=20, **more):
    draw = random.Random(count)
    texts = ("".join(draw.choices(["aaab", "xxxy"][n % 2], k=24)) for n in range(count))
    lines = ({"context": text, "decision": decision, "label": labels[n % 2]} | more for n, text in enumerate(texts))
    return write_lines(path, lines)


@pytest.fixture(scope="module")
def first(tiny_match, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    data, settings = rows(folder / "rows.jsonl", YES_NO, [True, False], 120), Recipe(quick=True, holdout=0.5)
    train(
        data, folder / "model", start=tiny_match, task="first", recipe=settings, guarantee=Guarantee(risk=0.3), run=RUN
    )
    return folder / "model"


@pytest.mark.slow
def test_a_second_task_with_the_same_question_leaves_the_first_as_it_was(first, tmp_path):
    data = rows(tmp_path / "rows.jsonl", YES_NO, [False, True], 100)
    train(data, tmp_path / "out", start=first, task="second", run=RUN)  # enough rows to tune on, by default
    before, after = load_pipeline(first), load_pipeline(tmp_path / "out")
    for old, new in zip(before(TEXTS), after(TEXTS, task_name="first")):
        assert new["status"] == old["status"] != "uncalibrated"
        assert new["probabilities"] == pytest.approx(old["probabilities"], abs=1e-5)
    assert [result["answer"] for result in after(TEXTS, task_name="second")] == [False, True]


@pytest.mark.slow
def test_a_calibration_goes_if_its_answers_may_have_changed(first, tmp_path):
    recipe, run = Recipe(holdout=0, allow_forgetting=True), RunOptions(max_steps=2, mixed_precision=False)
    data = rows(tmp_path / "rows.jsonl", VERIFY, ["supported", "contradicted"], 100)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("triptych.decisions.fitting.stages.Stages._tuning_helped", lambda *_: True)
        train(data, tmp_path / "out", start=first, recipe=recipe, run=run)
    assert load_pipeline(tmp_path / "out")(TEXTS[0], task_name="first")["status"] == "uncalibrated"


def test_a_model_that_can_only_be_tuned_does_not_forget_unasked(router, tickets, tmp_path):
    with pytest.raises(UserError, match="would harm its task 'team'"):
        train(tickets["new"], tmp_path / "out", start=router, task="other", table=TableTask(label="team"))


@pytest.mark.slow
def test_an_untrained_decision_borrows_no_other_tasks_weights(tiny_match, tmp_path):
    estimate = {"type": "estimate", "question": "How much?", "low": 0, "high": 9}
    data = rows(tmp_path / "verify.jsonl", VERIFY, ["supported", "contradicted"])
    data.write_text(data.read_text() + rows(tmp_path / "estimate.jsonl", estimate, [1, 8]).read_text())
    train(data, tmp_path / "out", start=tiny_match, recipe=QUICK, run=RUN)
    trained, fresh = load_pipeline(tmp_path / "out"), load_pipeline(tiny_match)
    for decision in (YES_NO, estimate | {"high": 900}):
        assert "needs training" in trained({"context": TEXTS[0], "decision": decision})["error"]
    request = {"context": TEXTS[0], "decision": {"type": "choice", "question": "Which?", "options": ["aa", "xx"]}}
    assert trained(request)["probabilities"] == pytest.approx(fresh(request)["probabilities"])
    assert trained({"context": TEXTS[0], "decision": estimate})["answer"] < 4


def test_tasks_with_one_question_and_other_options_have_rows_of_their_own(tiny_match, tmp_path):
    one, other = ({"type": "choice", "question": "Which?", "options": list(options)} for options in ("pq", "rs"))
    data = rows(tmp_path / "one.jsonl", one, "pq")
    data.write_text(data.read_text() + rows(tmp_path / "other.jsonl", other, "sr").read_text())
    train(data, tmp_path / "out", start=tiny_match, recipe=QUICK, run=RUN)
    pipeline = load_pipeline(tmp_path / "out")
    assert pipeline.model.match.option_tasks.tolist() == [0, 1, 1, 2, 2]
    assert [pipeline({"context": TEXTS[0], "decision": decision})["answer"] for decision in (one, other)] == ["p", "s"]
