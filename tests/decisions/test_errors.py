import csv
import json

import pytest
from openpyxl import load_workbook
from support import write_lines

from triptych.decisions.data.review_files import write_review_file
from triptych.decisions.data.rows import Row
from triptych.decisions.evaluation import evaluate, mistake_rows
from triptych.decisions.measuring.judging import Judged, is_wrong
from triptych.decisions.measuring.metrics import breakdown, metrics_of
from triptych.decisions.serving import load_pipeline
from triptych.files.tables import Table
from triptych.options import FILE_DEFAULTS

ABC = ["a", "b", "c"]
CHOICE = {"type": "choice", "question": "Which?", "options": ABC}
MULTI = CHOICE | {"type": "multi_choice"}
RANK = {"type": "rank", "question": "Best?", "candidates": ABC}
RATE = {"type": "rate", "question": "How much?", "levels": ABC}
YES_NO = {"type": "yes_no", "question": "Is it?"}
ESTIMATE = {"type": "estimate", "question": "How many?", "low": 0, "high": 4}
AWKWARD = ["=1+1", "@SUM(A1)", "-2+3", "+cmd|' /C calc'!A0", "007", "-5.5", 'a,"b"\nc', "東京 🚚", "bell\x07!", "#N/A"]


@pytest.fixture(scope="module")
def judged(tiny):
    """Makes judged rows from a decision and, for each row, its label, answer and probabilities."""
    layout = load_pipeline(tiny["mimir"]).layout

    def make(decision, *rows):
        items = []
        for line, (label, answer, *chances) in enumerate(rows, 1):
            record = layout.record(f"row {line}", decision)
            result = {"answer": answer, "status": "uncalibrated", "confidence": None, "histogram": chances}
            result["probabilities"] = dict(zip(record.decision.ids, chances))
            example = Row(record, decision, None, label, "my rows.jsonl", line)
            items.append(Judged(example, result, is_wrong(record.decision, answer, label, None)))
        return items

    return make


def by_option(items):
    found = breakdown(items)
    figures = {
        row["option"]: (row["rows"], row["answered"], row["precision"], row["recall"]) for row in found["options"]
    }
    return figures, [tuple(pair.values()) for pair in found["confusions"]]


def test_a_choice_has_figures_for_each_option_and_for_none_applies(judged):
    items = judged(CHOICE, ("a", "a"), ("b", None), ("a", "b"), ("a", "b"), ("b", "b"))
    figures, pairs = by_option(items)
    assert figures == {"a": (3, 1, 1, 1 / 3), "b": (2, 3, 1 / 3, 0.5), "c": (0, 0, None, None), None: (0, 1, 0, None)}
    assert pairs == [("a", "b", 2), ("b", None, 1)]
    f1 = [row["f1"] for row in breakdown(items)["options"] if row["f1"] is not None]
    assert sum(f1) / len(f1) == pytest.approx(metrics_of(items)["macro_f1"])


def test_the_other_types_have_them_too(judged):
    figures, pairs = by_option(judged(MULTI, (["a", "b"], ["a", "c"]), (["b"], []), ([], [])))
    assert (figures, pairs) == ({"a": (1, 1, 1, 1), "b": (2, 0, None, 0), "c": (0, 1, 0, None)}, [("b", "c", 1)])
    figures, pairs = by_option(judged(RANK, (["a", "b"], ["b", "c", "a"]), ("a", ["c", "a", "b"])))
    assert (figures, pairs) == ({"a": (1, 0, None, 0), "b": (1, 1, 1, 1), "c": (0, 1, 0, None)}, [("a", "c", 1)])
    assert by_option(judged(RATE, ("a", "c"), ("b", "b")))[1] == [("a", "c", 1)]
    assert by_option(judged(YES_NO, (False, True), (False, False))) == (
        {False: (2, 1, 1, 0.5), True: (0, 1, 0, None)},
        [(False, True, 1)],
    )


def test_rows_with_no_options_in_common_have_none(judged):
    def ranked(candidates):
        return judged(RANK | {"candidates": candidates}, (next(iter(candidates)), list(candidates)))

    assert breakdown(judged(ESTIMATE, (1, 3.0))) == {}
    assert breakdown(ranked({"a": "one", "b": "two"}) + ranked({"a": "three", "b": "four"})) == {}
    assert breakdown(ranked(["one", "two"]) + ranked(["three", "four"])) == {}


@pytest.mark.parametrize(
    ("decision", "rows"),
    [
        (CHOICE, [("a", "b", 0.4, 0.5, 0.1), ("a", "a", 1, 0, 0), ("a", "b", 0.0, 0.9, 0.1)]),
        (MULTI, [(["a"], [], 0.4, 0, 0), (["a"], ["a"], 1, 0, 0), (["a"], ["a", "c"], 1, 0, 0.9)]),
        (RANK, [(["b", "c"], ABC, 0.5, 0, 0.5), ("a", ABC, 1, 0, 0), ("b", ABC, 0.5, 0.25, 0.25)]),
        (ESTIMATE, [(3, 2.0, 0.25, 0.25, 0.25, 0.25), (2, 2.0, 0, 0.5, 0.5, 0), (3, 2.0, 0, 0.5, 0.5, 0)]),
        (ESTIMATE, [(5, 2.0, 0, 0.5, 0.5, 0), (2, 2.0, 0, 0.5, 0.5, 0), (500, 2.0, 0, 0.5, 0.5, 0)]),
    ],
)
def test_the_label_that_the_model_rejects_most_firmly_comes_first(judged, decision, rows):
    assert [row["line"] for row in mistake_rows(judged(decision, *rows))] == [3, 1]


def test_the_share_out_of_scope_counts_the_rows_that_were_tested(judged):
    items = judged(CHOICE, *[("a", "a")] * 5)
    assert "out_of_scope" not in metrics_of(items)
    for item, mark in zip(items, (True, False, False, False, None)):
        item.result["out_of_scope"] = mark
    assert metrics_of(items)["out_of_scope"] == 0.25


@pytest.mark.slow
def test_eval_prints_the_tables_and_finds_the_mislabelled_rows(router, tickets, cli, tmp_path):
    status, out, _ = cli("mimir", "eval", router, tickets["new"], "--errors", tmp_path / "wrong.csv")
    assert status == 0 and "precision  recall" in out and "most confused" in out
    lines, team = tickets["new"].read_text().splitlines(), {"xxx": "007", "ooo": "NA", "###": "None"}
    noisy = {n for n, line in enumerate(lines[1:], 2) if not line.endswith(team[line[5:8]])}
    with (tmp_path / "wrong.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert noisy and {int(row["line"]) for row in rows[: len(noisy)]} == noisy
    for row in rows:
        number, text, *_, label = lines[int(row["line"]) - 1].split(",")
        assert (row["id"], row["label"]) == (number, label) and text in row["context"]


def test_each_of_several_tasks_has_its_own_tables(tiny, cli, tmp_path):
    rows = [{"id": float("nan"), "context": "x", "decision": MULTI, "label": [label]} for label in ABC]
    rows += [{"context": "x", "decision": RATE, "label": label} for label in ABC]
    data = write_lines(tmp_path / "rows.jsonl", rows)
    metrics = evaluate(tiny["mimir"], data, errors=tmp_path / "wrong.jsonl")
    assert "options" not in metrics and [row["rows"] for row in metrics["tasks"]["rate"]["options"]] == [1, 1, 1]
    wrong = list(map(json.loads, (tmp_path / "wrong.jsonl").read_text().splitlines()))
    assert len(wrong) == round(6 * (1 - metrics["accuracy"]))
    assert {(row["id"], row["question"]) for row in wrong} == {(None, "Which?"), (None, "How much?")}
    assert cli("mimir", "eval", tiny["mimir"], data)[1].count("options, the weakest first") == 2


def test_the_errors_file_is_checked_before_the_model_is_loaded(tickets, cli, tmp_path):
    for path, message in ((tickets["new"], "the file to read"), (tmp_path / "wrong.pdf", "must end in .csv or")):
        status, _, err = cli("mimir", "eval", tmp_path / "no-model", tickets["new"], "--errors", path)
        assert status == 1 and message in err


def test_text_stays_text_in_a_workbook(tmp_path):
    texts = [*AWKWARD, "a_x0041_", "a\r\nb"]
    write_review_file(tmp_path / "rows.xlsx", [{"text": text, "n": -2, "id": 2**62 + 1} for text in texts])
    assert {cell.data_type for cell in load_workbook(tmp_path / "rows.xlsx").active["A"]} == {"s"}
    rows = [row for _, row in Table(tmp_path / "rows.xlsx", (), FILE_DEFAULTS).rows()]
    assert rows == [{"text": text, "n": "-2", "id": str(2**62 + 1)} for text in texts]


def test_no_csv_cell_is_a_formula(tmp_path):
    write_review_file(tmp_path / "rows.csv", [{"=text": text} for text in AWKWARD])
    with (tmp_path / "rows.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for (cell,) in csv.reader(file)]
    assert cells == ["'=text", *(f"'{text}" for text in AWKWARD[:4]), *AWKWARD[4:-1], "'#N/A"]


def test_a_cell_too_long_for_a_workbook_is_reported(tmp_path, caplog):
    write_review_file(tmp_path / "rows.xlsx", [{"text": "x" * 40_000}])
    assert "1 cells are cut" in caplog.text
