"""A table with no running text is learned without the encoder."""

import numpy as np
import pandas as pd
import pytest
from transformers import pipeline

from triptych.decisions.asking import ask
from triptych.decisions.data.training_rows import open_table
from triptych.decisions.evaluation import evaluate
from triptych.decisions.serving import decide, load_pipeline
from triptych.decisions.settings import Recipe, TableTask
from triptych.decisions.training import _table_model, train
from triptych.errors import UserError
from triptych.options import FILE_DEFAULTS

ALL_ROWS = Recipe(holdout=0)


def parcels(rows, seed):
    """`late` is an exclusive or of a number and a category, unless the distance is missing. No linear model has it."""
    random = np.random.default_rng(seed)
    kg, by, km = random.uniform(0, 9, rows).round(1), random.choice(["Air", "by sea"], rows), random.random(rows)
    late = np.where(km < 0.15, "lost", np.where((kg > 4) ^ (by == "Air"), "yes", "no"))
    return pd.DataFrame({"kg": kg, "by": by, "km": np.where(km < 0.15, np.nan, random.random(rows)), "late": late})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table") / "model"
    train(parcels(240, 0), folder, table=TableTask(label="late"), recipe=ALL_ROWS)
    return folder


@pytest.mark.slow
def test_it_learns_interactions_categories_and_gaps_as_an_ordinary_folder(model):
    assert evaluate(model, parcels(100, 1))["accuracy"] > 0.93
    decide = pipeline("decide", model=str(model), trust_remote_code=True)
    result, lost = decide([{"kg": 8, "by": "AIR", "km": 0.5}, {"kg": 8, "by": "pigeon", "km": None}])
    assert (result["answer"], lost["answer"], lost["evidence"][0]["text"]) == ("no", "lost", "km: null")
    assert sum(part["relevance"] for part in result["evidence"]) == pytest.approx(1)
    asked = {"context": "Hello", "decision": {"type": "choice", "question": "Which?", "options": ["a", "b"]}}
    assert "reads no text" in decide(asked)["error"]


@pytest.mark.slow
def test_it_gains_a_number_as_a_task_and_a_new_option_but_no_text(model, tmp_path):
    def costs(seed):
        rows = parcels(150, seed).drop(columns="late")
        return rows.assign(cost=rows.kg * np.where(rows.by == "Air", 3.1, 1.3))

    figures = train(costs(2), tmp_path / "a", start=model, table=TableTask(label="cost"), eval_data=costs(3))
    assert figures["spearman"] > 0.97
    huge = parcels(20, 4).assign(kg=np.linspace(30, 40, 20), late="refused")
    train(huge, tmp_path / "b", start=tmp_path / "a", table=TableTask(label="late"), recipe=ALL_ROWS)
    assert evaluate(tmp_path / "b", parcels(100, 1), task="late")["accuracy"] > 0.85
    assert load_pipeline(tmp_path / "b")({"kg": 35, "by": "Air", "km": 0.5}, task_name="late")["answer"] == "refused"
    with pytest.raises(UserError, match="reads no running text"):
        train(parcels(30, 0), tmp_path / "c", start=model, table=TableTask(label="late", text=("by",)))


@pytest.mark.parametrize(
    ("cell", "spec", "is_plain"),
    [
        ("Surname{}", {}, True),
        ("garden hose {}", {}, False),
        ("園芸用ホース{}", {}, False),
        ("The same long sentence in every row", {}, False),
        ("garden hose {}", {"ignore": ("note",)}, True),
        ("Air", {"text": ("note",)}, False),
    ],
)
def test_running_text_keeps_the_encoder(tmp_path, cell, spec, is_plain):
    notes = [cell.format(chr(ord("a") + number % 26)) for number in range(40)]
    parcels(40, 0).assign(note=notes).to_csv(tmp_path / "rows.csv", index=False)
    spec = TableTask(label="late", **spec)
    table = open_table(tmp_path / "rows.csv", spec, ALL_ROWS, FILE_DEFAULTS)
    assert (_table_model(table, spec, ALL_ROWS) is not None) == is_plain


@pytest.mark.slow
def test_training_does_not_learn_to_ignore_a_rare_class(tmp_path):
    def rows(seed):
        """A plain fit would answer `rare` for about a tenth of its rows."""
        random = np.random.default_rng(seed)
        is_rare = np.arange(500) % 25 == 0
        return pd.DataFrame({"x": random.normal(1.5 * is_rare).round(3), "y": np.where(is_rare, "rare", "usual")})

    figures = train(rows(0), tmp_path / "out", table=TableTask(label="y"), recipe=ALL_ROWS, eval_data=rows(1))
    assert figures["options"][0]["recall"] >= 0.35 and figures["accuracy"] > 0.85


@pytest.mark.slow
def test_the_small_values_of_a_skewed_number_are_not_overestimated(tmp_path):
    random = np.random.default_rng(0)
    is_large = np.arange(400) % 4 == 0
    spent = np.where(is_large, 1000, 100) * random.lognormal(0, 0.4, 400)
    rows = pd.DataFrame({"plan": np.where(is_large, "large", "small"), "spent": spent.round(2)})
    train(rows, tmp_path / "out", table=TableTask(label="spent"), recipe=ALL_ROWS)
    large, small = (result["answer"] for result in decide(tmp_path / "out", rows[:2]))
    assert small == pytest.approx(spent[~is_large].mean(), rel=0.2)
    assert large == pytest.approx(spent[is_large].mean(), rel=0.1)


@pytest.mark.slow
def test_ask_learns_such_a_table_from_its_filled_cells_with_no_default_model(monkeypatch, tmp_path):
    monkeypatch.setattr("triptych.decisions.serving.default_model", pytest.fail)
    rows = parcels(300, 0).replace({"late": {"yes": ">=1 day", "no": "<=0"}})
    out, given = tmp_path / "out.csv", rows.assign(late=rows.late.where(rows.index < 240))
    results = ask("Is it late?", given, label="late", out=out)
    assert np.mean([result["answer"] for result in results[240:]] == rows.late[240:]) > 0.9
    again = ask("Is it late?", out, label="answer")  # which must not learn from the column `late`
    assert again[-1]["probabilities"] == pytest.approx(results[-1]["probabilities"], abs=1e-3)
    with pytest.raises(UserError, match="'kg' holds numbers"):
        ask("How heavy?", rows, label="kg")
