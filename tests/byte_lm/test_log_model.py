"""`triptych logs` with its real byte model."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
from support import edit_json
from transformers import AutoModel

from triptych.byte_lm.findings import examine
from triptych.byte_lm.lines import score_lines

pytestmark = pytest.mark.slow

MESSAGES = ["GET /orders/{} answered 200", "job {} was started by the scheduler", "heartbeat number {} sent"]
NORMAL = [f"10:00:{number % 60:02} {MESSAGES[number % 3].format(number)}" for number in range(300)]
FAULTS = ["10:05:00 job 7 was quarantined by the scheduler", "10:05:01 GET /orders/8 answered 500"]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    (folder / "normal.log").write_text("\n".join(NORMAL))
    (folder / "today.log").write_text("\n".join(NORMAL + FAULTS))
    return folder, examine(folder / "today.log", normal=folder / "normal.log", save=folder / "model")


def test_it_marks_the_odd_word_and_what_it_saved_gives_the_same(logs):
    folder, report = logs
    spans = {finding.first_line: finding.as_json()["span"]["text"] for finding in report.findings}
    assert spans.keys() == {301, 302} and spans[301].startswith("quarantined") and spans[302] == "500"
    # Loaded weights are aligned otherwise in memory, which changes the last digits on some CPUs.
    kinds = [replace(kind, oddness=pytest.approx(kind.oddness, rel=1e-5)) for kind in report.kinds]
    assert examine(folder / "today.log", model=folder / "model") == report._replace(kinds=kinds)


def test_what_is_saved_is_kept_and_a_newer_version_is_refused(cli, logs, tmp_path):
    folder, _ = logs
    assert "--overwrite" in cli("logs", "--normal", folder / "normal.log", "--save", folder / "model")[2]
    (tmp_path / "normal_log.json").write_bytes((folder / "model/normal_log.json").read_bytes())
    edit_json(tmp_path / "normal_log.json", version=2)
    status, _, error = cli("logs", folder / "today.log", "--model", tmp_path)
    assert status == 2 and "newer" in error


def test_a_pipe_is_answered_while_it_is_open_and_each_kind_once(logs):
    command = [sys.executable, "-m", "triptych", "logs", "--model", logs[0] / "model", "--json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for fault in FAULTS:
            print(*NORMAL[:30], fault, FAULTS[0], sep="\n", file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["text"] == fault
        assert process.communicate()[0] == "" and process.returncode == 1


def test_a_published_model_scores_lines_with_transformers_alone(logs):
    folder, lines = logs[0] / "model", ["0 heartbeat number 0 sent", "0 zebra crossing"]
    usual, odd = AutoModel.from_pretrained(folder, trust_remote_code=True).score_lines(lines)
    assert usual.mean() < odd.mean() and len(odd) == len(lines[1]) + 1
    assert [usual.sum(), odd.sum()] == pytest.approx([own.bits for own in score_lines(folder, lines)], abs=1e-3)
