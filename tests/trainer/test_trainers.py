"""What the three trainers share."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, close, write_lines

from triptych.trainer.workspace import CLOCK_FILE, Workspace

MODELS = ["mimir", "dpr", "byte-mamba"]
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


@pytest.fixture
def command(tiny, tmp_path):
    """MIMIR's rows alternate between two types, so with one row a process, the two use different parameters."""
    rated = {"decision": {"type": "yes_no", "question": "Late?"}, "label": True}
    counted = {"decision": {"type": "estimate", "question": "Cost?", "low": 0, "high": 20}, "label": 3}
    decisions = (rated | {"context": f"note {n}"} if n % 2 else counted | {"context": {"kg": n}} for n in range(12))
    pairs = (
        {"query": f"ask {n}", "pos": f"text {n}", "neg": [f"other {n} {k}" for k in range(n % 3)]} for n in range(12)
    )
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 200)
    data = {
        "mimir": [write_lines(tmp_path / "decisions.jsonl", decisions), "--holdout", 0],
        "dpr": [write_lines(tmp_path / "pairs.jsonl", pairs), "--negatives", 2],
        "byte-mamba": [tmp_path / "text.txt", "--window", 64],
    }

    def build(model, out, *flags):
        words = [model, "train", *data[model], "--from", tiny[model], "--out", tmp_path / out, "--no-mixed-precision"]
        return [str(word) for word in (*words, *flags)]

    return build


def weights(folder):
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(folder / "model.safetensors").items())])


@pytest.mark.parametrize("model", MODELS)
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(model, command, cli, tmp_path, monkeypatch):
    flags = (
        "--max-steps",
        7,
        "--batch-size",
        2,
        "--checkpoint-minutes",
        1e-9,
        *(["--dropout", 0.1] * (model == "dpr")),
    )
    assert cli(*command(model, "whole", *flags))[0] == 0
    seal = Workspace.seal

    def interrupt(workspace, step, elapsed):
        if step == 4:
            raise KeyboardInterrupt  # this checkpoint stays unfinished
        seal(workspace, step, elapsed)

    with monkeypatch.context() as patch:
        patch.setattr(Workspace, "seal", interrupt)
        assert cli(*command(model, "broken", *flags))[0] == 130
    assert "other data or settings" in cli(*command(model, "broken", *flags, "--seed", 1))[2]
    status, _, err = cli(*command(model, "broken", *flags))
    assert status == 0 and "Resuming at step 3" in err and not (tmp_path / "broken.unfinished").exists()
    assert torch.equal(weights(tmp_path / "whole"), weights(tmp_path / "broken"))
    assert cli(*command(model, "other", *flags, "--seed", 1))[0] == 0
    assert not torch.equal(weights(tmp_path / "whole"), weights(tmp_path / "other"))


def test_a_killed_run_resumes_on_its_own_clock(command, cli, tmp_path):
    words = command("dpr", "out", "--max-minutes", 10, "--max-steps", 10**6, "--checkpoint-minutes", 0.002)
    with subprocess.Popen([sys.executable, "-m", "triptych", *words]) as process:
        deadline = time.monotonic() + 120
        while not list(tmp_path.glob(f"out.unfinished/*/{CLOCK_FILE}")) and time.monotonic() < deadline:
            time.sleep(0.05)
        process.kill()
    for clock in tmp_path.glob(f"out.unfinished/*/{CLOCK_FILE}"):
        clock.write_text(json.dumps(json.loads(clock.read_text()) | {"elapsed": 600}))
    status, _, err = cli(*words)
    assert status == 0 and "10.0 minutes in" in err and "100%" in err and "0:00 left" in err


@pytest.mark.parametrize("model", MODELS)
def test_two_processes(model, command, cli, tmp_path):
    """The first process's clock ends the byte model's run; the others must equal one process with both batches."""
    by_clock = model == "byte-mamba"
    flags = ("--max-minutes", 0.02) if by_clock else ("--max-steps", 5, "--learning-rate", 1e-3)
    size = 2 if model == "dpr" else 1
    words = [*TORCHRUN, "-m", "triptych", *command(model, "two", *flags, "--batch-size", size)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    assert weights(tmp_path / "two").isfinite().all() and done.stderr.count("0:00 left") == 1
    if not by_clock:
        _, _, err = cli(*command(model, "one", *flags, "--batch-size", 2 * size))
        losses = [float(log.partition("loss ")[2].split()[0]) for log in (err, done.stderr)]
        assert losses[0] == pytest.approx(losses[1], abs=2e-4)
        close((weights(tmp_path / "one") - weights(tmp_path / "two")).abs().mean(), torch.tensor(0.0), 1e-5)


def test_fsdp_equals_data_parallel_and_resumes(command, cli, tmp_path):
    flags = ("--max-steps", 4, "--batch-size", 2, "--gradient-checkpointing", "--checkpoint-minutes", 1e-9)
    sharded = [*TORCHRUN, ROOT / "tests/fsdp_on_cpus.py", *command("byte-mamba", "sharded", *flags, "--fsdp")]
    plain = [*TORCHRUN, "-m", "triptych", *command("byte-mamba", "plain", *flags)]
    _, resumed, _ = runs = [
        subprocess.run(words, capture_output=True, text=True, timeout=180, env=os.environ | {"STOP_AT_STEP": stop})
        for words, stop in ((sharded, "2"), (sharded, ""), (plain, ""))
    ]
    assert "Resuming at step 2" in resumed.stderr and resumed.returncode == 0, [run.stderr for run in runs]
    close((weights(tmp_path / "plain") - weights(tmp_path / "sharded")).abs().mean(), torch.tensor(0.0), 1e-6)
    assert "torchrun" in cli(*command("byte-mamba", "alone", "--fsdp"))[2]
