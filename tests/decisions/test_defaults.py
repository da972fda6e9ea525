"""What default flags make of the files that people really have."""

import json
import random
import shutil

import pandas as pd
import pytest
import torch
from openpyxl import Workbook
from safetensors.torch import load_file
from support import read_json, write_lines

from triptych.decisions.data.table_columns import identifies_rows
from triptych.decisions.serving import load_pipeline
from triptych.mimir.modeling_mimir import blurred_quantiles


@pytest.fixture
def run(tiny_match, cli, tmp_path):
    """Runs `mimir train --quick` on a table's text, into `tmp_path / "out"`."""

    def train(table, *flags):
        if isinstance(table, str):
            (tmp_path / "rows.csv").write_text(table, "utf-8")
        data = tmp_path / "rows.csv" if isinstance(table, str) else table
        return cli("mimir", "train", data, "--from", tiny_match, "--out", tmp_path / "out", "--quick", *flags)

    return train


@pytest.fixture
def task(run, tmp_path):
    """Trains, and gives the saved task and the log."""

    def train(table, *flags):
        status, _, err = run(table, "--label", "y", *flags)
        assert status == 0, err
        return read_json(tmp_path / "out/config.json")["tasks"]["y"], err

    return train


@pytest.fixture
def shown(cli, tmp_path):
    def decide(table, *flags):
        (tmp_path / "new.csv").write_text(table, "utf-8")
        status, out, err = cli("mimir", "decide", tmp_path / "out", tmp_path / "new.csv", *flags)
        rows = [sorted(part["text"] for part in json.loads(line)["evidence"]) for line in out.splitlines()]
        return err if status else rows

    return decide


def labelled(*labels):
    return "text,y\n" + "".join(f'note {n},"{label}"\n' for n, label in enumerate(labels))


@pytest.mark.parametrize("blank", ["", "#N/A", "#REF!", "nan", "NULL", "\u200b"])
def test_a_row_with_no_label_is_left_out_and_counted(task, blank):
    saved, log = task(labelled("a", blank, "b", blank, "none applies"))
    assert list(saved["decision"]["options"]) == ["a", "b"]
    assert "Left out 2 rows that have no label" in log and "Training on 3 rows" in log
    assert '1 rows teach "none applies"' in log


@pytest.mark.parametrize(
    ("labels", "kind"),
    [
        (("a|b", "", "none applies", "b"), "multi_choice"),
        (("1.0", "NA", "0.0", "1"), "yes_no"),
        (("1", "", "2", "3.0"), "rate"),
        (("1.5", "N/A", "2", "7"), "estimate"),
    ],
)
def test_so_it_is_for_every_type(task, labels, kind):
    assert "Training on 3 rows" in task(labelled(*labels), "--type", kind)[1]


def test_json_lines_say_none_applies_with_null_alone(run, tmp_path):
    decision = {"type": "choice", "question": "Which?", "options": ["1", "2"]}
    labels = [{"label": 1.0}, {"label": "2"}, {"label": None}, {"label": ""}, {"label": float("nan")}, {}]
    rows = [{"context": f"note {n}", "decision": decision} | label for n, label in enumerate(labels)]
    log = run(write_lines(tmp_path / "rows.jsonl", rows))[2]
    assert "Left out 3 rows" in log and '1 rows teach "none applies"' in log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (("1", "2", "1.0", "2.0", "NA", "2,0"), ["1", "2"]),
        (("bill\u200bing", "billing", "a\u00a0b", "a b", "e\u0301", "é"), ["a b", "billing", "é"]),
    ],
)
def test_labels_that_nobody_could_tell_apart_are_one(task, cli, tmp_path, labels, options):
    assert [" ".join(option.split()) for option in task(labelled(*labels))[0]["decision"]["options"]] == options
    (tmp_path / "new.csv").write_text(labelled(*labels).replace("note", "other"), "utf-8")
    figures = json.loads(cli("mimir", "eval", tmp_path / "out", tmp_path / "new.csv", "--json")[1])
    assert len(figures["options"]) == len(options)


@pytest.mark.parametrize("labels", [("2.5", "2.50", "a"), ("01", "1", "a"), ("Sales", "SALES", "a")])
def test_labels_that_may_be_one_are_refused(run, labels):
    assert "spell them alike" in run(labelled(*labels), "--label", "y", "--type", "choice")[2]


@pytest.mark.slow
def test_whole_numbers_that_could_be_either_need_a_type(run, task):
    ages = labelled(*random.Random(0).choices(range(18, 80), k=400))
    status, _, err = run(ages, "--label", "y")
    assert status == 1 and "--type estimate, --type choice" in err
    assert task(labelled(*[1, 2, 3] * 4))[0]["decision"]["type"] == "choice"


@pytest.mark.slow
def test_a_column_that_identifies_the_row_is_left_out_unless_kept(task):
    table = "Ticket ID,text,y\n" + "".join(f"{1000 + n},some words {n % 7},{'ab'[n // 20]}\n" for n in range(40))
    saved, log = task(table)
    assert list(saved["columns"]["fields"]) == ["text"] and "'ticket_id' only identifies its row" in log
    assert "ticket_id" in task(table, "--keep", "Ticket ID", "--overwrite")[0]["columns"]["fields"]


@pytest.mark.parametrize(
    ("kind", "cell", "identifies"),
    [
        ("number", lambda n, draw: 5000 + 3 * n + draw.randrange(3), True),
        ("number", lambda n, draw: min(n, 390), True),
        ("text", lambda n, draw: f"T-{n:05}", True),
        ("text", lambda n, draw: f"{draw.getrandbits(128):x}", True),
        ("number", lambda n, draw: draw.randrange(30_000, 130_000), False),
        ("number", lambda n, draw: draw.randrange(3000), False),
        ("number", lambda n, draw: n + 0.5, False),
        ("text", lambda n, draw: f"order {n} is late", False),
    ],
)
def test_an_identifier_is_known_by_its_cells_too(kind, cell, identifies):
    draw = random.Random(0)
    assert identifies_rows("thing", kind, [str(cell(n, draw)) for n in range(400)]) == identifies


@pytest.mark.slow
def test_a_percentage_is_the_same_in_a_workbook_and_its_csv(task, shown, tmp_path):
    workbook = Workbook()
    for row in (["rate", "y"], [0.05, "a"], [0.011, "b"]):
        workbook.active.append(row)
    workbook.save(tmp_path / "rows.xlsx")
    task(tmp_path / "rows.xlsx")
    assert shown("rate\n5%\n1.1%\n") == [["rate: 0.05"], ["rate: 0.011"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        ("1.234;04/03/2026;a\n2.500;05/03/2026;b\n", ("--decimal", ",", "--date-order", "dmy")),
        ("1,5;24/03/2026;a\n2,5;05/03/2026;b\n", ()),
    ],
)
def test_serving_reads_a_spelling_as_training_did(task, shown, rows, flags):
    task("cost;sent;y\n" + rows, *flags)
    assert shown("cost,sent\n1.234,04/03/2026\n") == [["cost: 1234", "sent: 2026-03-04"]]
    assert shown("cost,sent\n2.5,03/24/2026\n") == [["cost: 2.5", "sent: 2026-03-24"]]  # only one way reads these
    assert "trained with --date-order dmy" in shown("cost,sent\n1,04/03/2026\n1,03/24/2026\n")
    assert shown("cost,sent\n1,04/03/2026\n", "--date-order", "mdy") == [["cost: 1", "sent: 2026-04-03"]]


@pytest.mark.slow
def test_figures_leave_out_the_rows_that_were_trained_on(task, cli, tmp_path):
    _, log = task(labelled(*"abab"), "--eval", tmp_path / "rows.csv")
    assert "trained on 4 of these 4 rows" in log and "accuracy" not in (tmp_path / "out/README.md").read_text("utf-8")
    (tmp_path / "more.csv").write_text(labelled(*"ababab"))
    figures = json.loads(cli("mimir", "eval", tmp_path / "out", tmp_path / "more.csv", "--json")[1])
    assert (figures["rows"], figures["trained_rows"]) == (2, 4)


@pytest.mark.slow
def test_nothing_that_is_stored_is_one_rows_value(task, tmp_path):
    draw = random.Random(0)
    frame = pd.DataFrame(
        {"salary": draw.sample(range(30_000, 130_000), 60), "y": [draw.uniform(900, 990) for _ in range(60)]}
    )
    frame["hired"] = pd.to_datetime(days := draw.sample(range(15_000, 15_200), 60), unit="D")
    decision = task(frame.to_csv(index=False))[0]["decision"]
    assert decision["low"] < frame.y.min() and decision["high"] > frame.y.max() and decision["high"].is_integer()
    tensors = load_file(tmp_path / "out/model.safetensors")
    salaries, edges = torch.tensor(frame.salary), tensors["head.typed_values.number_edges"].double().expm1()
    assert (edges[:, None] - salaries).abs().min() > 1 and edges[0] < salaries.min() < edges[1]
    assert not set(tensors["head.typed_values.day_edges"].tolist()) & set(days)
    assert "What is derived from the training rows" in (tmp_path / "out/README.md").read_text("utf-8")


def test_edges_avoid_a_value_that_many_rows_share():
    edges = blurred_quantiles(torch.tensor([3.0] * 90 + [7.0] * 10), 17)
    assert not {3.0, 7.0} & set(edges.float().tolist()) and edges[0] < 3 < 7 < edges[-1]


@pytest.mark.slow
def test_a_class_with_one_row_keeps_none_of_its_numbers(task, tmp_path):
    task("salary,y\n" + "".join(f"{40_000 + 977 * n}.5,staff\n" for n in range(9)) + "250000.5,chief\n")
    match = load_pipeline(tmp_path / "out").model.match
    assert (
        match.option_columns[match.option_counts == 9].any()
        and not match.option_columns[match.option_counts == 1].any()
    )


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("suggest", "--out"), ("eval", "--errors")])
def test_a_file_that_someone_has_labelled_is_replaced_only_when_asked(router, tickets, cli, tmp_path, flags):
    (mine := tmp_path / "mine.csv").write_text("my labels")
    words = ("mimir", flags[0], router, tickets["new"], flags[1], mine)
    status, _, err = cli(*words)
    assert status == 1 and "--overwrite" in err and mine.read_text() == "my labels"
    assert cli(*words, "--overwrite")[0] == 0 and mine.read_text() != "my labels"


@pytest.mark.slow
def test_training_again_keeps_the_model_unless_it_is_continued_in_place(router, tickets, cli, tmp_path):
    out = shutil.copytree(router, tmp_path / "out")
    words = ("mimir", "train", tickets["new"], "--out", out, "--max-steps", 1, "--holdout", 0, "--from")
    status, _, err = cli(*words, router)
    assert status == 1 and "--overwrite" in err and read_json(out / "config.json") == read_json(router / "config.json")
    assert cli(*words, out)[0] == 0


@pytest.mark.slow
def test_options_can_be_asked_of_any_column(tiny_match, cli, tmp_path):
    (data := tmp_path / "rows.csv").write_text("Body,team\naaaaaaaa,aaaa\nxxxxxxxx,xxxx\n")
    asking = (tiny_match, data, "--options", "aaaa", "xxxx")
    assert "--text" in cli("mimir", "decide", *asking)[2]
    assert cli("mimir", "decide", *asking, "--text", "Body")[1].count('"answer"') == 2
    assert json.loads(cli("mimir", "eval", *asking, "--text", "Body", "--label", "team", "--json")[1])["accuracy"] == 1


@pytest.mark.slow
def test_a_suggested_text_comes_back_as_it_was(task, shown, cli, tmp_path):
    task(labelled(*"ab"), "--text", "text")
    (tmp_path / "pool.txt").write_text("@someone help\n")
    assert cli("mimir", "suggest", tmp_path / "out", tmp_path / "pool.txt", "--out", tmp_path / "next.csv")[0] == 0
    assert shown((tmp_path / "next.csv").read_text("utf-8")) == [["@someone help"]]
