from types import SimpleNamespace

import pytest

from triptych.server.schemas import ChoiceQuestion
from triptych.server.systemone import Asked
from triptych.server.work import Decided

OPTIONS = {"a": "a", "b": "b"}
TASKS = {"team": {"decision": {"type": "choice", "question": "team?", "options": OPTIONS}, "varying": []}}
RESULT = {"answer": "a", "probabilities": {"a": 0.9, "b": 0.1}, "status": "decided"}


@pytest.mark.parametrize(("reads_questions", "task"), [(True, None), (False, "team")])
def test_a_model_that_cannot_read_other_wording_answers_by_its_task_but_does_not_decide(reads_questions, task):
    decider = SimpleNamespace(
        tasks=TASKS, options=lambda _: OPTIONS, reads_questions=reads_questions, default_question=""
    )
    asked = Asked("text", "q", ChoiceQuestion(type="choice", instructions="Who?", criteria={"b": "bees", "a": None}))
    assert asked.request(decider)[1] == task
    if task:
        assert asked.answer(Decided(RESULT, task, (), 1))["status"] == "uncalibrated"
