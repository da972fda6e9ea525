"""What a model is shown of a table, and what the user is told about it."""

import json
from datetime import datetime

import pandas as pd
import pytest
from support import read_json, write_lines

from triptych.files import tables


@pytest.fixture
def train_on(tiny, cli, tmp_path):
    """Trains for one step into `tmp_path / "out"`, and gives the log."""

    def train(data, *flags):
        if isinstance(data, str):
            (tmp_path / "rows.csv").write_text(data)
            data = tmp_path / "rows.csv"
        words = ("--from", tiny["mimir"], "--out", tmp_path / "out", "--max-steps", 1, "--holdout", 0)
        status, _, err = cli("mimir", "train", data, *words, *flags)
        assert status == 0, err
        return err

    return train


@pytest.fixture
def shown(cli, tmp_path):
    """The segments of each row, as the trained model reads them."""

    def decide(path):
        status, out, err = cli("mimir", "decide", tmp_path / "out", path)
        assert status == 0, err
        return [sorted(part["text"] for part in json.loads(line)["evidence"]) for line in out.splitlines()]

    return decide


@pytest.mark.slow
def test_a_column_named_context_is_read_beside_the_others(train_on, shown, tmp_path):
    train_on("context,kg,task,decision\nlate,2,ship,a\nlost,3,find,b\n", "--label", "decision", "--text", "context")
    lines = write_lines(tmp_path / "rows.jsonl", [{"context": "late", "kg": 2, "task": "ship", "decision": "a"}])
    assert shown(tmp_path / "rows.csv")[0] == shown(lines)[0] == ["kg: 2", "late", "task: ship"]


@pytest.mark.slow
def test_every_command_says_which_columns_it_used(train_on, cli, tmp_path):
    table = "id,note,kg,secret,team\n1,late,2,x,a\n2,lost,3,y,b\n"
    used = "note (passage), kg (number field), team (label), id (id). Not used: secret."
    assert used in train_on(table, "--label", "team", "--text", "note", "--ignore", "secret")
    assert used in cli("mimir", "eval", tmp_path / "out", tmp_path / "rows.csv")[2]
    assert "Not used: secret, team." in cli("mimir", "decide", tmp_path / "out", tmp_path / "rows.csv")[2]
    lines = write_lines(tmp_path / "rows.jsonl", [{"context": "late", "colour": "red"}] * 2)
    assert cli("mimir", "decide", tmp_path / "out", lines)[2].count("the key 'colour' is not used") == 1


@pytest.mark.slow
def test_a_new_task_keeps_its_rules_for_dates(train_on, shown, tmp_path):
    table = "born,sent,team\n15/03/45,2026-03-04T23:00:00-08:00,a\n16/04/70,2026-03-05T07:00:00Z,b\n"
    train_on(table, "--label", "team", "--first-year", 1930)
    assert shown(tmp_path / "rows.csv") == [
        ["born: 1945-03-15", "sent: 2026-03-05 07:00:00"],
        ["born: 1970-04-16", "sent: 2026-03-05 07:00:00"],
    ]


@pytest.mark.slow
def test_a_parquet_file_keeps_its_dates_and_lists_of_labels(train_on, shown, tmp_path):
    frame = pd.DataFrame({"sent": [datetime(2026, 3, 4), datetime(2026, 4, 3)], "tags": [["a, b", "c"], ["c"]]})
    frame.to_parquet(tmp_path / "rows.parquet")
    train_on(tmp_path / "rows.parquet", "--label", "tags", "--type", "multi_choice")
    assert list(read_json(tmp_path / "out/config.json")["tasks"]["tags"]["decision"]["options"]) == ["a, b", "c"]
    assert shown(tmp_path / "rows.parquet") == [["sent: 2026-03-04"], ["sent: 2026-04-03"]]


@pytest.mark.slow
@pytest.mark.parametrize(("labels", "warned"), [("abcdefgh", True), ("aabbccde", False)])
def test_labels_that_are_all_different_are_warned_of(train_on, labels, warned):
    log = train_on("text,team\n" + "".join(f"note {n},{label}\n" for n, label in enumerate(labels)), "--label", "team")
    assert ("different labels occur only once" in log) == warned


@pytest.mark.slow
def test_a_training_table_is_opened_once(train_on, cli, tmp_path, monkeypatch):
    decision = {"type": "choice", "question": "Team?", "options": ["a", "b"]}
    train_on(write_lines(tmp_path / "rows.jsonl", [{"context": "late", "decision": decision, "label": "a"}]))
    opened, open_table = [], tables.Table.__init__
    monkeypatch.setattr(tables.Table, "__init__", lambda *args, **kwargs: opened.append(open_table(*args, **kwargs)))
    (tmp_path / "more.csv").write_text("text,label\nlate,a\nlost,b\n")
    words = ("--from", tmp_path / "out", "--out", tmp_path / "next", "--max-steps", 1)
    assert cli("mimir", "train", tmp_path / "more.csv", *words)[0] == 0 and len(opened) == 1
