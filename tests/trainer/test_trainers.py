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

from triptych.catalog import KINDS
from triptych.hub import checkpoints
from triptych.hub.cards import read_card
from triptych.options import RunOptions
from triptych.trainer.ending import Measurement, finish_run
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_run_keeps_a_second_one_out_and_resumes_on_its_own_clock_after_a_kill(command, cli, tmp_path):
    words = command("dpr", "out", "--max-minutes", 10, "--max-steps", 10**6, "--checkpoint-minutes", 0.002)
    with subprocess.Popen([sys.executable, "-m", "triptych", *words]) as process:
        deadline = time.monotonic() + 120
        while not list(tmp_path.glob(f"out.unfinished/*/{CLOCK_FILE}")) and time.monotonic() < deadline:
            time.sleep(0.05)
        status, _, err = cli(*words)
        process.kill()
    assert status == 1 and "another command is writing" in err
    for clock in tmp_path.glob(f"out.unfinished/*/{CLOCK_FILE}"):
        clock.write_text(json.dumps(json.loads(clock.read_text()) | {"elapsed": 600}))
    status, _, err = cli(*words)
    assert status == 0 and "10.0 minutes in" in err and "100%" in err and "0:00 left" in err


@pytest.mark.slow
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


@pytest.mark.slow
def test_fsdp_equals_data_parallel_and_resumes(command, cli, tmp_path):
    flags = ("--max-steps", 4, "--batch-size", 2, "--gradient-checkpointing", "--checkpoint-minutes", 1e-9)
    sharded = [*TORCHRUN, ROOT / "tests/fsdp_on_cpus.py", *command("byte-mamba", "sharded", *flags, "--fsdp")]
    plain = [*TORCHRUN, "-m", "triptych", *command("byte-mamba", "plain", *flags)]

    def start(words, stop=""):
        environment = os.environ | {"STOP_AT_STEP": stop}
        return subprocess.run(words, capture_output=True, text=True, timeout=180, env=environment)

    stopped = start(sharded, "2")
    # Without its config, a run of the `small` preset would be taken for the first release's when it resumed.
    assert Workspace(tmp_path / "sharded", "byte-mamba train", RunOptions()).begun_config()["hidden_size"] == 64
    _, resumed, _ = runs = [stopped, start(sharded), start(plain)]
    assert "Resuming at step 2" in resumed.stderr and resumed.returncode == 0, [run.stderr for run in runs]
    close((weights(tmp_path / "plain") - weights(tmp_path / "sharded")).abs().mean(), torch.tensor(0.0), 1e-6)
    assert "torchrun" in cli(*command("byte-mamba", "alone", "--fsdp"))[2]


@pytest.mark.parametrize("model", MODELS)
def test_a_model_that_is_not_finite_does_not_replace_a_good_one(model, command, cli, tmp_path):
    assert cli(*command(model, "out", "--max-steps", 1))[0] == 0
    good = weights(tmp_path / "out")
    status, _, err = cli(*command(model, "out", "--max-steps", 1, "--learning-rate", 1e30))
    assert status == 1 and "not finite" in err and "--learning-rate" in err
    assert torch.equal(weights(tmp_path / "out"), good)


def test_a_run_saves_before_it_measures_and_then_adds_the_figures(tiny, tmp_path, caplog):
    kind, out = KINDS["dpr"], tmp_path / "out"
    checkpoint = checkpoints.load(kind, tiny["dpr"])

    def finish(measure):
        with Workspace(out, "test", RunOptions()) as workspace:
            return finish_run(workspace, kind, checkpoint, "Trained.", measure)

    with pytest.raises(ZeroDivisionError):
        finish(lambda: 1 / 0)
    assert torch.equal(weights(out), weights(tiny["dpr"])) and f"is saved in {out}" in caplog.text
    assert "untrained" not in read_card(out / "README.md").data.tags
    assert finish(lambda: Measurement("figures", {"MRR": 0.25}, "dev.jsonl")) == "figures"
    (result,) = read_card(out / "README.md").data.eval_results
    assert (result.dataset_name, result.metric_type, result.metric_value) == ("dev.jsonl", "MRR", 0.25)


def test_a_run_resumes_after_transformers_is_upgraded_and_on_another_device(tmp_path):
    def reopen(version, width=8, **run):
        workspace = Workspace(tmp_path / "out", "test", RunOptions(**run))
        workspace.open([{"width": width, "transformers_version": version}])
        return workspace

    first = reopen("5.17.0")
    first.seal(3, 1.0)
    (first.checkpoint(3) / "config.json").write_text('{"transformers_version": "5.17.0"}')
    with pytest.raises(ValueError, match="other data or settings"):
        reopen("5.27.1", width=9)
    assert reopen("5.27.1").checkpoints() == reopen("5.27.1", device="cpu").checkpoints() == [first.checkpoint(3)]


def test_training_refuses_a_device_that_is_not_there(command, cli):
    status, _, err = cli(*command("dpr", "out", "--device", "xpu:7"))
    assert status == 1 and "not on this machine" in err


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
def test_training_on_a_gpu_starts_from_the_loss_that_the_cpu_has(model, command, cli, tmp_path):
    runs = [cli(*command(model, device, "--max-steps", 1, "--device", device)) for device in ("auto", "cpu")]
    assert [status for status, _, _ in runs] == [0, 0], runs
    on_gpu, on_cpu = (float(err.partition("loss ")[2].split()[0]) for _, _, err in runs)
    assert on_gpu == pytest.approx(on_cpu, rel=0.02)
