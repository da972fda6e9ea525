"""The comparison with the calibration's rows, and the fair sample that checks the bound."""

import json

import numpy as np
import pytest
from support import read_json

from triptych.decisions.measuring.drift import Drift

TASK = {"decision": {"type": "choice", "question": "Which?", "options": list("abcdefgh")}, "varying": []}


def answered(answer, status="decided"):
    return {"answer": answer, "status": status}


def calibration(answers):
    usual = {"rows": len(answers), "deferred": 0, "out_of_scope": 0}
    counts = {name: answers.count(name) for name in set(answers)}
    return {"threshold": 0.9, "threshold_rows": 100, "decided_rows": 90, "usual": usual | {"answers": counts}}


def test_chance_alone_is_seldom_called_drift_and_a_real_change_is():
    random = np.random.default_rng(0)

    def alarms(later):
        drift = Drift(TASK, calibration(random.choice(list("abcdefgh"), 80).tolist()))
        for answer in random.choice(list(later), 300):
            drift.add(answered(str(answer)))
        return drift.describe("task") is not None

    assert sum(alarms("abcdefgh") for _ in range(100)) <= 3
    assert sum(alarms("abcdefgh" + "a" * 7) for _ in range(20)) >= 18


def test_old_rows_leave_the_window_and_a_calibration_of_a_release_still_knows_its_deferrals():
    released = calibration(["a"])
    del released["usual"]
    drift = Drift(TASK, released, window=50)
    for result in [answered("a")] * 200 + [answered("b", "deferred")] * 50:
        drift.add(result)
    shares = {(share.kind, share.answer): share[2:] for share in drift.shares()}
    assert shares["deferred", ""] == (1, 0.1, True) and shares["answer", "a"] == (0, None, False)


def test_options_that_a_request_brings_are_not_counted():
    drift = Drift({"decision": {"type": "choice", "question": "Which?"}, "varying": ["options"]}, None)
    drift.add(answered("a user's text"))
    assert {share.answer for share in drift.shares()} == {""}


@pytest.mark.slow
def test_decide_says_when_a_file_is_unlike_the_calibration(cli, router, tickets, tmp_path):
    assert read_json(router / "config.json")["tasks"]["team"]["calibration"]["usual"]["rows"] > 30
    assert "unlike" not in cli("mimir", "decide", router, tickets["new"])[2]
    lines = [line for line in tickets["new"].read_text().splitlines() if "ooo" in line or line.startswith("id")]
    (tmp_path / "one.csv").write_text("\n".join(lines))
    assert "'NA' 100%, against" in cli("mimir", "decide", router, tmp_path / "one.csv")[2]


@pytest.mark.slow
def test_a_random_sample_takes_rows_as_often_as_they_come(cli, router, tmp_path):
    rows = [f"{'xxx' if number % 4 else f'ooo {number}'},0.5,2026-03-20" for number in range(400)]
    (tmp_path / "rows.csv").write_text("\n".join(["text,weight,sent", *rows]))
    status, printed, _ = cli("mimir", "suggest", router, tmp_path / "rows.csv", "--random", 80)
    chosen = [json.loads(line) for line in printed.splitlines()]
    assert status == 0 and len({item["line"] for item in chosen}) == 80
    assert 48 <= sum(item["row"]["text"] == "xxx" for item in chosen) <= 72
    assert 25 <= sum(item["line"] > 200 for item in chosen) <= 55
