import shutil
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from support import read_json

from triptych.decisions.folder import task_card
from triptych.decisions.kind import MIMIR
from triptych.decisions.serving import load_pipeline
from triptych.hub.cards import Provenance, render_card, with_repo
from triptych.hub.round_trip_probe import python_examples
from triptych.mimir.pipeline_mimir import ZeroShotPipeline

NASTY = "\n```\n```python\nraise SystemExit('\"\\\n<script>[a](http://a.example)\n## Weights\n" + task_card.END + "\n"
CHOICE = {"type": "choice", "question": "Which?", "options": ["billing", "delivery"]}
LAYOUT = {"text": [], "fields": {}, "label": "y", "label_separators": "|", "spelling": {"date_rules": 2}}


def task(decision, varying=(), **columns):
    layout = {"columns": LAYOUT | columns} if columns else {}
    return {"decision": decision, "varying": list(varying)} | layout


TASKS = {
    "choice": task(CHOICE),
    "many options": task(CHOICE | {"type": "multi_choice", "options": list("abcdefghijklmnopqrstuvwxyz")}, text=["t"]),
    "table": task(CHOICE, text=["context"], fields={"kg": "number", "sent": "datetime", "task": "text"}),
    "claims": task({"type": "verify"}, ["claim"], text=["page"], wording="statement"),
    "questions": task({"type": "yes_no"}, ["question"]),
    "rank": task({"type": "rank"}, ["question", "candidates"]),
    "rate": task({"type": "rate", "question": "Stars?", "levels": ["1", "2", "3"]}),
    "estimate": task(
        {"type": "estimate", "question": "Rent?", "low": 0, "high": 9, "unit": "€"}, fields={"m": "number"}
    ),
    "upper bound only": task({"type": "estimate", "question": "Depth?", "high": -5}, ["low"]),
    NASTY: task({"type": "choice", "question": NASTY, "options": {NASTY: "a", "b": NASTY}}, text=["`<i>'\""]),
}


@pytest.fixture(scope="module")
def loaded(router):
    return load_pipeline(router)


@pytest.mark.parametrize("name", TASKS, ids=lambda name: name.strip()[:16])
def test_the_examples_of_every_kind_of_task_run(name, loaded, monkeypatch, capsys):
    monkeypatch.setattr(loaded.model.config, "tasks", {name: TASKS[name]})
    card = render_card(
        MIMIR.source, "mine", replace(Provenance("Trained."), purpose=task_card.purpose_of(loaded.model.config))
    )
    loaded.model.config.tasks["added later"] = task(CHOICE | {"question": "And now?"})
    pipelines = {"decide": loaded, "zero-shot-classification": ZeroShotPipeline(loaded.model, loaded.tokenizer)}
    for example in python_examples(card):
        exec(example.removeprefix("from transformers import pipeline"), {"pipeline": lambda tag, **_: pipelines[tag]})
    assert "uncalibrated" in capsys.readouterr().out and "**Not calibrated.**" in card and "security" not in card

    page = MarkdownIt().render(card.partition("\n---\n")[2])
    assert not any(tag in page for tag in ("<script", "<a ", "<i>")) and page.count("<h2>Weights") == 1
    assert all(
        f"<li><code>{option}</code>" in page for option in TASKS[name]["decision"].get("options", ()) if option != NASTY
    )


def test_a_routers_card_names_its_task_and_quotes_no_row(router):
    card = (router / "README.md").read_text("utf-8")
    fitted = read_json(router / "config.json")["tasks"]["team"]["calibration"]
    rows = fitted["temperature_rows"] + fitted["threshold_rows"]
    assert "# MIMIR: team?" in card and "- `007`\n- `NA`\n- `None`" in card and '["probabilities"]["007"]' in card
    assert f"train.csv ({rows} rows)" in card and f"**Calibrated** on {rows} rows" in card
    assert not any(word in card for word in ("xxx", "ooo", "billing"))


def test_refreshing_keeps_the_users_own_words_and_drops_a_stale_promise(router, loaded, tmp_path):
    card = (router / "README.md").read_text("utf-8")
    (tmp_path / "README.md").write_text(card + "\nMy own note.\n", "utf-8-sig", newline="\r\n")
    task_card.refresh_card(tmp_path, loaded.tasks, loaded.conditions() | {"weights": "others"})
    changed = (tmp_path / "README.md").read_text("utf-8")
    assert "**Not calibrated.**" in changed and "**Calibrated**" not in changed
    task_card.refresh_card(tmp_path, loaded.tasks, loaded.conditions())
    assert (tmp_path / "README.md").read_text("utf-8") == card + "\nMy own note.\n"


def test_an_older_card_gains_the_tasks_and_a_users_own_is_left_alone(loaded, tmp_path):
    shutil.copy(MIMIR.source / "README.md", tmp_path)
    task_card.refresh_card(tmp_path, loaded.tasks, loaded.conditions())
    assert "## The task `team`" in (tmp_path / "README.md").read_text("utf-8")
    (tmp_path / "README.md").write_text("# Mine\n")
    task_card.refresh_card(tmp_path, loaded.tasks, loaded.conditions())
    assert (tmp_path / "README.md").read_text() == "# Mine\n"


@pytest.mark.slow
def test_a_card_follows_a_quick_fit_a_calibration_and_more_training(tiny_match, tickets, cli, tmp_path):
    def card():
        text = (out / "README.md").read_text("utf-8")
        for example in python_examples(with_repo(text, str(out))):
            exec(example, {})
        return text

    out, flags = tmp_path / "model", ("--label", "team", "--text", "text", "--ignore", "weight", "sent")
    quick = ("--quick", "--holdout", 0, "--out", out)
    assert cli("mimir", "train", tickets["train"], *flags, "--from", tiny_match, *quick)[0] == 0
    first = card()
    assert "**Not calibrated.**" in first and "not been measured" in first and '["out_of_scope"]' in first
    assert 'labels = ["007", "NA", "None"]' in first

    assert cli("mimir", "calibrate", out, tickets["new"], "--risk", 0.2)[0] == 0
    assert "**Calibrated** on 400 rows" in card()

    assert cli("mimir", "train", tickets["new"], "--from", out, *quick)[0] == 0
    last = card()
    assert "1. Trained on 400 rows of train.csv" in last and "2. Trained on 400 rows of new.csv" in last
    assert "**Not calibrated.**" in last
