"""Rows of a table, DataFrames and empty requests, under a saved task."""

import pytest
from support import OptionalModule

from triptych.mimir import processing_mimir

pd = OptionalModule("pandas")
CHOICE = {"type": "choice", "question": "Team?", "options": ["a", "b", "c"]}


def save_task(decide, text=(), fields=None, label="team", date_rules=2, **more):
    columns = {"text": list(text), "fields": fields or {}, "label": label, "label_separators": "|"} | more
    columns["spelling"] = {"date_rules": date_rules}
    decide.model.config.tasks = {"t": {"decision": CHOICE, "varying": [], "columns": columns}}


def read(result):
    return sorted(part["text"] for part in result["evidence"])


@pytest.mark.parametrize("name", ["context", "task", "decision", "label", "state"])
def test_a_column_may_have_the_name_of_a_requests_key(decide, name):
    save_task(decide, ["message"], {name: "text", "kg": "number"})
    assert read(decide({"message": "late", name: "rain", "kg": 2})) == sorted(["late", f"{name}: rain", "kg: 2"])
    save_task(decide, [name], {"kg": "number"})
    assert read(decide({name: "rain", "kg": 2})) == ["kg: 2", "rain"]


def test_a_label_column_named_decision_is_no_decision(decide):
    save_task(decide, ["message"], label="decision")
    assert read(decide({"message": "late", "decision": "a"})) == ["late"]


def test_a_context_beside_part_of_a_row_is_refused(decide):
    save_task(decide, ["message"], {"kg": "number"})
    assert read(decide("late")) == read(decide({"context": "late"})) == ["late"]
    with pytest.raises(ValueError, match="lacks message"):
        decide({"context": "late", "kg": 2})


def test_each_row_of_a_dataframe_is_a_request(decide, monkeypatch):
    warnings = []
    monkeypatch.setattr(processing_mimir.logger, "warning_once", warnings.append)
    save_task(decide, ["message_text"], {"kg": "number", "sent": "datetime", "zip": "text"})
    frame = pd.DataFrame(
        {
            "Message Text": ["late", "lost", None],
            "kg": [2, None, 0.5],
            "sent": pd.to_datetime(["2026-03-04", None, "2026-03-05"]),
            "zip": [1011, 2022, 3033],
            "note": ["x", "y", "z"],
        }
    )
    assert list(map(read, decide(frame))) == [
        ["kg: 2", "late", "sent: 2026-03-04", "zip: 1011"],
        ["kg: null", "lost", "sent: null", "zip: 2022"],
        ["kg: 0.5", "sent: 2026-03-05", "zip: 3033"],
    ]
    assert warnings and all("'note'" in warning for warning in warnings)
    assert len(decide.layout(frame)["decision_type"]) == 3
    assert read(decide(frame.iloc[0])) == read(decide(frame)[0])
    assert list(map(read, decide(frame["Message Text"][:2]))) == [["late"], ["lost"]]


def test_a_dataframe_of_texts_needs_no_table_task(decide):
    decide.model.config.tasks = {"t": {"decision": CHOICE, "varying": []}}
    results = decide(pd.DataFrame({"text": ["late", None, "lost"], "id": [1, 2, 3]}))
    assert [read(results[0]), list(results[1]), read(results[2])] == [["late"], ["error"], ["lost"]]


def test_a_rows_own_question_is_asked(decide):
    save_task(decide, ["message"], wording="asked")
    decide.model.config.tasks["t"] |= {"decision": {"type": "yes_no"}, "varying": ["question"]}
    assert decide.preprocess({"message": "late", "asked": "Is it?"}).record.decision.question == "Is it?"


@pytest.mark.parametrize(
    ("rules", "expected"),
    [(2, "2026-03-05 07:00:00"), (1, "2026-03-04T23:00:00-08:00")],
)
def test_a_tasks_rules_say_whether_it_reads_zones(decide, rules, expected):
    save_task(decide, fields={"sent": "datetime"}, date_rules=rules)
    assert read(decide({"sent": "2026-03-04T23:00:00-08:00"})) == [f"sent: {expected}"]


@pytest.mark.parametrize(
    "empty", ["", " \n", {"context": []}, {"context": "", "decision": CHOICE}, {"message": "", "kg": None}]
)
def test_an_empty_request_gives_an_error_row_and_the_rest_go_on(decide, empty):
    save_task(decide, ["message"], {"kg": "number"})
    failed, answered = decide([empty, "late"])
    assert list(failed) == ["error"] and "empty" in failed["error"] and "answer" in answered


def test_a_question_that_stands_alone_needs_no_context(decide):
    save_task(decide, ["message"])
    assert "answer" in decide({"context": "", "decision": {"type": "yes_no", "question": "Is 7 prime?"}})
