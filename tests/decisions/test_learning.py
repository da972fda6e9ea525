import random

import pytest
from support import read_json, write_lines
from transformers import pipeline

from triptych.decisions.settings import Recipe
from triptych.decisions.training import train
from triptych.options import RunOptions

pytestmark = pytest.mark.slow

MARKS = ["xxxx", "oooo", "####"]
LEVELS = {"low": "little", "mid": "some", "high": "much"}  # in an order that sorting would break
TASKS = {
    "choice": ({"question": "?", "options": ["a", "b", "c"]}, ["a", "b", None]),
    "multi_choice": ({"question": "?", "options": ["a", "b"]}, [["a"], ["a", "b"], []]),
    "yes_no": ({"question": "?"}, [True, False, False]),
    "verify": ({"claim": "!"}, ["supported", "contradicted", "not_enough_information"]),
    "rank": ({"question": "?", "candidates": ["a", "b", "c"]}, ["c", "a", "b"]),
    "rate": ({"question": "?", "levels": LEVELS}, ["high", "low", "mid"]),
    "estimate": ({"question": "?", "low": 0, "high": 100}, [10, 50, 90]),
}


def rows(count, seed):
    draw = random.Random(seed)
    for kind, (fields, labels) in TASKS.items():
        for number in range(count):
            context = f"{MARKS[number % 3] * 2} {seed}{draw.randrange(1000)}"
            yield {"context": context, "decision": {"type": kind} | fields, "label": labels[number % 3]}


@pytest.fixture(scope="module")
def mixed(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    data, unseen = (write_lines(folder / f"{seed}.jsonl", rows(count, seed)) for seed, count in enumerate((90, 30)))
    run = RunOptions(max_steps=320, learning_rate=4e-3, mixed_precision=False)
    recipe = Recipe(holdout=0, encoder_learning_rate=2e-3)
    return folder / "model", train(
        data, folder / "model", start=tiny["mimir"], eval_data=unseen, recipe=recipe, run=run
    )


@pytest.mark.parametrize("kind", TASKS)
def test_each_type_is_learned_from_one_mixed_file(kind, mixed):
    assert mixed[1]["tasks"][kind]["accuracy"] >= 0.9  # a constant answer gets two thirds at most


def test_saved_tasks_keep_their_order_and_answer_plain_text(mixed):
    assert list(read_json(mixed[0] / "config.json")["tasks"]["rate"]["decision"]["levels"]) == list(LEVELS)
    decide = pipeline("decide", model=str(mixed[0]), trust_remote_code=True)
    assert decide("xxxxxxxx 5", task_name="rate")["answer"] == "high"
    assert decide("######## 5", task_name="choice")["answer"] is None
