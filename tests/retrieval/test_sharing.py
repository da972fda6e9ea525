import json
import os
import subprocess
import sys

import numpy as np
import pytest

from triptych.retrieval.index.store import reading
from triptych.retrieval.indexing import build_index
from triptych.retrieval.mining import mine
from triptych.retrieval.settings import Mining

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]
# Each process runs the commands, and notes each one's exit status and how many texts it encoded for it.
PROGRAM = """
import json, os, sys
from pathlib import Path
from triptych.cli import main
from triptych.retrieval.index import writer
from triptych.retrieval.index.encoders import Encoder, Scale

writer.PASSAGES_AT_ONCE, encode, notes = 4, Encoder.encode, []
Encoder.encode = lambda model, rows, side: encoded.extend(rows * (model.processes == 1)) or encode(model, rows, side)
Encoder.scale = Scale(0, 1)  # measuring it would encode texts too
for command in json.loads(sys.argv[1]):
    encoded = []
    notes.append([main(["dpr", *command]), len(encoded)])
Path(f"notes-{os.environ['RANK']}").write_text(json.dumps(notes))
"""


def vectors(folder):
    with reading(folder) as store:
        return store.live_vectors()[1]


@pytest.mark.slow
def test_two_processes_share_the_embedding_and_write_what_one_would(tiny, beir, tmp_path):
    model, one = str(tiny["dpr"]), tmp_path / "one.txt"
    one.write_text("fewer passages than processes")
    commands = [
        ["index", model, str(beir), "--out", "shared", "--json"],
        ["index", model, "missing", "--out", "shared"],
        ["index", model, str(one), "--out", "small", "--json"],
        ["mine", model, str(beir), "--out", "shared.jsonl", "--margin", "0.001"],
    ]
    (tmp_path / "program.py").write_text(PROGRAM)
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    done = subprocess.run(
        [*TORCHRUN, "program.py", json.dumps(commands)],
        cwd=tmp_path, env=os.environ | loopback, capture_output=True, text=True, timeout=300,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    notes = [json.loads((tmp_path / f"notes-{rank}").read_text()) for rank in (0, 1)]
    assert notes == [[[0, 6], [1, 0], [0, 1], [0, 24]], [[0, 6], [1, 0], [0, 0], [0, 24]]]
    assert done.stdout.count('"embedded": 12') == done.stdout.count("negatives") == 1
    assert "the corpus missing does not exist" in done.stderr
    build_index(model, beir, tmp_path / "alone")
    np.testing.assert_allclose(vectors(tmp_path / "shared"), vectors(tmp_path / "alone"), atol=1e-5)
    mine(model, beir, tmp_path / "alone.jsonl", mining=Mining(margin=0.001))
    assert (tmp_path / "shared.jsonl").read_text() == (tmp_path / "alone.jsonl").read_text()


def test_a_python_call_waits_for_no_other_process_unless_it_is_told_to(tiny, beir, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert build_index(tiny["dpr"], beir, tmp_path / "index")["embedded"] == 12
