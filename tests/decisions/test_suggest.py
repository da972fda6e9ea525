import json

import numpy as np
import pytest
from openpyxl import load_workbook
from support import write_lines

from triptych import UserError
from triptych.decisions import suggesting
from triptych.decisions.evaluation import evaluate
from triptych.decisions.suggesting import suggest
from triptych.mimir.processing_requests import parse_decision

CHOICE = {"type": "choice", "question": "Which?", "options": ["a", "b", "c"]}
ESTIMATE = {"type": "estimate", "question": "How many?", "low": 0, "high": 4}


def clusters(*sizes):
    """Unit vectors in tight clusters, and each one's cluster."""
    cluster = np.repeat(np.arange(len(sizes)), sizes)
    return np.eye(16)[cluster] + np.random.default_rng(0).normal(0, 0.02, (len(cluster), 16)), cluster


def test_the_batch_covers_the_unsure_clusters_before_it_repeats_one_or_takes_an_odd_row():
    vectors, cluster = clusters(30, 20, 10, 30, 1)
    weights = np.array([0.9, 0.8, 0.7, 0.0, 1.0])[cluster]
    assert cluster[suggesting.choose(vectors, weights, 3)].tolist() == [0, 1, 2]


def test_a_model_that_is_sure_of_everything_still_gets_a_varied_batch():
    vectors, cluster = clusters(10, 10, 10)
    assert set(cluster[suggesting.choose(vectors, np.zeros(30), 3)]) == {0, 1, 2}
    assert sorted(suggesting.choose(np.ones((4, 2)), np.ones(4), 9)) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("decision", "sure", "torn"),
    [
        (CHOICE, [0.9, 0.1, 0], [0.5, 0.5, 0]),
        (CHOICE | {"type": "multi_choice"}, [0.9, 0.9, 0], [1, 0.5, 0]),
        (ESTIMATE, [0, 0.5, 0.5, 0], [0.5, 0, 0, 0.5]),
    ],
)
def test_a_tie_is_the_greatest_uncertainty(decision, sure, torn):
    def uncertainty(chances):
        result = {"probabilities": dict(zip("abc", chances)), "histogram": chances}
        return suggesting.uncertainty(parse_decision(decision), result)

    assert uncertainty(sure) < 0.5 and uncertainty(torn) == pytest.approx(1)


@pytest.fixture
def pool(tickets, tmp_path):
    """Unlabelled: 20 rows of the training file, 12 new ones, and a copy. Then a labelled row, and two bad ones."""
    old, new = (tickets[name].read_text().splitlines() for name in ("train", "new"))
    unlabelled = [line.rpartition(",")[0] + "," for line in (*old[1:21], *new[1:13], new[1])]
    lines = [old[0], *unlabelled, new[20], "x,,,,", "y,ooo,heavy,2026-03-14,"]
    (tmp_path / "pool.csv").write_text("\n".join(lines) + "\n")
    return tmp_path / "pool.csv"


def test_only_new_unlabelled_rows_are_suggested_and_the_rest_are_accounted_for(router, pool, cli):
    status, out, err = cli("mimir", "suggest", router, pool, "--count", 99)
    rows, lines = list(map(json.loads, out.splitlines())), pool.read_text().splitlines()
    chosen = {row["line"] for row in rows}
    held_out = chosen & set(range(2, 22))  # rows of the training file that calibrated the model, and did not train it
    assert status == 0 and len(chosen) == len(rows) and chosen - held_out == set(range(22, 34)) and len(held_out) < 10
    assert all(",".join(row["row"].values()) == lines[row["line"] - 1] for row in rows)
    for words in (f"{20 - len(held_out)} rows that the model was trained", "1 rows that have a label", "1 rows repeat"):
        assert words in err
    assert "2 rows that get no answer" in err and f"only {len(rows)} rows" in err
    assert [row["line"] for row in suggest(router, pool, count=3)] == [row["line"] for row in rows[:3]]


def test_the_written_rows_can_be_labelled_and_read_again(router, pool, tmp_path):
    chosen = suggest(router, pool, count=3, out=tmp_path / "next.xlsx")
    workbook = load_workbook(tmp_path / "next.xlsx")
    header, *rows = workbook.active.rows
    assert [cell.value for cell in header] == ["id", "text", "weight", "sent", "team"]
    for row, suggestion in zip(rows, chosen, strict=True):
        assert (row[0].value, row[-1].value) == (suggestion["id"], None)
        row[-1].value = suggestion["answer"]
    workbook.save(tmp_path / "next.xlsx")
    assert evaluate(router, tmp_path / "next.xlsx")["accuracy"] == 1


def test_json_lines_of_mixed_types_come_back_as_they_were(tiny, tmp_path):
    rows = [{"id": n, "context": f"row {n}", "decision": decision} for n, decision in enumerate([CHOICE, ESTIMATE] * 2)]
    chosen = suggest(tiny["mimir"], write_lines(tmp_path / "in.jsonl", rows), count=3, out=tmp_path / "next.jsonl")
    assert list(map(json.loads, (tmp_path / "next.jsonl").read_text().splitlines())) == [rows[s["id"]] for s in chosen]
    assert len(chosen) == 3


def test_a_file_with_every_label_is_chosen_from_with_a_warning(tiny, tmp_path, caplog):
    data = write_lines(tmp_path / "in.jsonl", [{"context": text, "decision": CHOICE, "label": "a"} for text in "xyz"])
    assert len(suggest(tiny["mimir"], data, count=2)) == 2 and "has a label already" in caplog.text


def test_what_cannot_work_is_refused(router, pool, tmp_path):
    for settings, message in (
        ({"count": 0}, "--count must be"),
        ({"out": pool}, "the file to read"),
        ({"out": tmp_path / "next.jsonl"}, "must end in .csv or .xlsx"),
        ({"task": "other"}, "no task 'other'"),
    ):
        with pytest.raises(UserError, match=message):
            suggest(router, pool, **settings)
    pool.write_text("id,text,weight,sent\n1,,,\n")
    with pytest.raises(UserError, match="line 2: the context is empty"):
        suggest(router, pool)


def test_a_new_model_suggests_lines_of_text_from_options_alone(tiny_match, cli, tmp_path):
    (tmp_path / "in.txt").write_text("one\ntwo\n\nthree\nfour\n")
    options, out = ("--options", "a", "b=the other one"), tmp_path / "next.csv"
    status, printed, err = cli(
        "mimir", "suggest", tiny_match, tmp_path / "in.txt", *options, "--count", 3, "--out", out
    )
    assert status == 0 and "Wrote 3 rows" in printed, err
    out.write_text(out.read_text("utf-8").replace('""', "b"), "utf-8")
    figures = json.loads(cli("mimir", "eval", tiny_match, out, *options, "--json")[1])
    assert [(row["option"], row["rows"]) for row in figures["options"]] == [("a", 0), ("b", 3)]
    assert cli("mimir", "decide", tiny_match, out, *options, "--type", "rank")[1].count('"answer": [') == 3
