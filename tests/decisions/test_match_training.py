import csv
import json
import logging
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from triptych.decisions.evaluation import evaluate
from triptych.decisions.fitting.stages import Stages
from triptych.decisions.measuring.temperature import Temperature
from triptych.decisions.serving import decide, load_pipeline
from triptych.decisions.settings import Recipe, TableTask
from triptych.decisions.training import train
from triptych.errors import UserError
from triptych.options import RunOptions

TEAMS = TableTask(label="team", text=("text",))
QUICK = Recipe(quick=True)
RUN = RunOptions(mixed_precision=False)
LETTERS = {"aaaaaa": "aaaaab", "mmmmmm": "mmmmmn", "xxxxxx": "xxxxxy", "dddddd": "ddddde"}


def write(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    return path


def messages(teams, each, seed):
    """A team's messages are mostly made of the letter in its name, which even a random encoder tells apart."""
    draw = random.Random(seed)
    return [{"text": "".join(draw.choices(LETTERS[t], k=24)), "team": t} for t in teams for _ in range(each)]


@pytest.fixture(scope="module")
def three_teams(tiny_match, tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    data = write(folder / "rows.csv", messages(list(LETTERS)[:3], 130, 0))
    train(data, folder / "model", start=tiny_match, table=TEAMS, recipe=QUICK, run=RUN)
    return folder / "model"


@pytest.fixture
def all_teams(tmp_path):
    return write(tmp_path / "all.csv", messages(LETTERS, 25, 1))


def test_options_alone_answer_a_file(tiny_match, all_teams):
    answers = [row["answer"] for row in decide(tiny_match, all_teams, options=list(LETTERS))]
    assert answers == [row["team"] for row in messages(LETTERS, 25, 1)]


def test_a_description_is_read_in_place_of_the_id(tiny_match, all_teams):
    assert next(decide(tiny_match, all_teams, options=["one=xxxxxx", "two=aaaaaa"]))["answer"] == "two"


def test_similarity_ranks_and_refuses_what_it_cannot_answer(tiny_match):
    decide = load_pipeline(tiny_match)
    result = decide({"context": "m" * 20, "decision": {"type": "rank", "question": "?", "candidates": [*LETTERS]}})
    assert (result["answer"][0], result["out_of_scope"]) == ("mmmmmm", None)
    for kind, fields in {"yes_no": {}, "multi_choice": {"options": [*LETTERS]}, "rate": {"levels": [*LETTERS]}}.items():
        assert (
            "needs training"
            in decide({"context": "aaa", "decision": {"type": kind, "question": "?"} | fields})["error"]
        )


@pytest.mark.slow
def test_a_stranger_is_out_of_scope_and_never_decided(three_teams):
    pipeline = load_pipeline(three_teams)
    own = pipeline([row["text"] for row in messages(list(LETTERS)[:3], 50, 2)])
    assert np.mean([result["status"] == "decided" for result in own]) > 0.85
    assert np.mean([result["out_of_scope"] for result in own]) < 0.1
    stranger = pipeline("a" * 16 + "7" * 12)
    assert stranger["confidence"] >= pipeline.tasks["team"]["calibration"]["threshold"]
    assert (stranger["out_of_scope"], stranger["status"]) == (True, "deferred")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["flags", "saved", "lines"])
def test_rows_of_one_new_class_add_it_and_keep_the_rest(three_teams, all_teams, tmp_path, form):
    rows = messages(["dddddd"], 10, 3)
    data = write(tmp_path / "new.csv", rows)
    if form == "lines":
        data = tmp_path / "new.jsonl"
        data.write_text("".join(json.dumps({"context": row["text"], "label": row["team"]}) + "\n" for row in rows))
    train(data, tmp_path / "out", start=three_teams, table=TEAMS if form == "flags" else TableTask(), run=RUN)
    assert evaluate(tmp_path / "out", all_teams)["accuracy"] == 1
    before, after = (load_pipeline(folder).model.match.option_weights for folder in (three_teams, tmp_path / "out"))
    assert torch.equal(before, after[:-1])


def test_an_option_without_examples_is_named(tiny_match, all_teams, tmp_path, caplog):
    table = replace(TEAMS, options=(*LETTERS, "zzzzzz"))
    with caplog.at_level(logging.WARNING):
        train(all_teams, tmp_path / "out", start=tiny_match, table=table, recipe=QUICK, run=RUN)
    assert "1 options have no examples: 'zzzzzz'" in caplog.text


@pytest.mark.slow
def test_unlabelled_rows_teach_a_task(tiny_match, all_teams, tmp_path):
    data = tmp_path / "texts.txt"
    data.write_text("".join(row["text"] + "\n" for row in messages(LETTERS, 20, 4)))
    train(data, tmp_path / "out", start=tiny_match, table=TableTask(options=tuple(LETTERS)), run=RUN)
    assert evaluate(tmp_path / "out", all_teams, label="team")["accuracy"] == 1
    assert load_pipeline(tmp_path / "out")("7" * 24)["out_of_scope"]


@pytest.mark.slow
@pytest.mark.parametrize(("losses", "is_kept"), [((1.0, 0.9), True), ((1.0, 1.1), False)])
def test_tuning_is_kept_only_if_the_check_rows_prefer_it(tiny_match, all_teams, tmp_path, monkeypatch, losses, is_kept):
    remaining = iter(losses)
    monkeypatch.setattr(Stages, "_checked", lambda *_: {"team": Temperature(1, 0, next(remaining))})
    train(all_teams, tmp_path / "quick", start=tiny_match, table=TEAMS, recipe=QUICK, run=RUN)
    train(all_teams, tmp_path / "tuned", start=tiny_match, table=TEAMS, run=replace(RUN, max_steps=3))
    quick, tuned = (load_pipeline(tmp_path / name).model.state_dict() for name in ("quick", "tuned"))
    assert all(torch.allclose(quick[name], tuned[name], atol=1e-4) for name in quick) != is_kept
    assert evaluate(tmp_path / "tuned", write(tmp_path / "new.csv", messages(LETTERS, 25, 2)))["accuracy"] == 1


def numbers(count, seed, label):
    draw = random.Random(seed)
    pairs = [(round(draw.uniform(0, 9), 2), round(draw.uniform(-500, 500))) for _ in range(count)]
    return [{"kg": kg, "km": km, "y": label(kg, km)} for kg, km in pairs]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("label", "figure", "least"),
    [
        (lambda kg, km: "far" if 100 * kg - 450 < km else "near", "accuracy", 0.93),
        (lambda kg, km: kg * km, "spearman", 0.97),
    ],
)
def test_numbers_are_learned_without_tuning(tiny_match, tmp_path, label, figure, least):
    data, test = (write(tmp_path / f"{seed}.csv", numbers(120, seed, label)) for seed in range(2))
    figures = train(data, tmp_path / "out", start=tiny_match, table=TableTask(label="y"), eval_data=test, run=RUN)
    assert figures[figure] > least


@pytest.mark.slow
def test_a_pair_of_texts_is_compared(tiny_match, tmp_path):
    def pairs(seed):
        draw = random.Random(seed)
        letters = [
            (first := draw.choice("abcdefgh"), draw.choice([first, draw.choice("abcdefgh")])) for _ in range(150)
        ]
        return [{"a": a * draw.randint(15, 25), "b": b * 20, "same": "yes" if a == b else "no"} for a, b in letters]

    data, test = (write(tmp_path / f"{seed}.csv", pairs(seed)) for seed in range(2))
    table, run = TableTask(label="same", text=("a", "b"), type="yes_no"), replace(RUN, max_steps=3)
    assert train(data, tmp_path / "out", start=tiny_match, table=table, eval_data=test, run=run)["accuracy"] > 0.95


def test_quick_needs_the_match_path(tiny, all_teams, tmp_path):
    with pytest.raises(UserError, match="--quick needs a model with the match path"):
        train(all_teams, tmp_path / "out", start=tiny["mimir"], table=TEAMS, recipe=QUICK)


@pytest.mark.slow
def test_intervals_cover_labels_that_lie_on_a_bound(tiny_match, tmp_path):
    noise = random.Random(0)

    def held(kg, _):
        return min(5, max(0, round(kg - 2 + noise.gauss(0, 0.7), 2)))

    data, test = (write(tmp_path / f"{seed}.csv", numbers(300, seed, held)) for seed in range(2))
    table, recipe = TableTask(label="y", low=0, high=5), Recipe(quick=True, holdout=0.6)
    figures = train(data, tmp_path / "out", start=tiny_match, table=table, recipe=recipe, eval_data=test, run=RUN)
    assert 0.82 < figures["set_coverage"] < 0.98
