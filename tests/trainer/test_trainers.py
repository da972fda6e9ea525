"""What the three trainers share."""

import json
import os
import subprocess
import sys
import time
from dataclasses import make_dataclass

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, close, write_lines

from triptych.catalog import KINDS
from triptych.hub import checkpoints
from triptych.hub.cards import read_card
from triptych.options import RunOptions
from triptych.trainer.curves import read_history
from triptych.trainer.ending import Measurement, finish_run
from triptych.trainer.workspace import CLOCK_FILE, Workspace

MODELS = ["mimir", "dpr", "byte-mamba"]
EVERY_STEP = ("--checkpoint-minutes", 1e-9)
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]
LISTING_THREADS_AT_EXIT = """
import atexit, pathlib, runpy
tasks = pathlib.Path("/proc/self/task")
atexit.register(lambda: print("threads:", [path.read_text() for path in tasks.glob("*/comm")]))
runpy.run_module("triptych", run_name="__main__")
"""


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


@pytest.fixture
def interrupted(cli, monkeypatch):
    """Runs a training command until the checkpoint of a step is whole, and the next one is half written."""

    def run(last_step, *words):
        def interrupt(workspace, step, elapsed, seal=Workspace.seal):
            if step > last_step:
                raise KeyboardInterrupt
            seal(workspace, step, elapsed)

        with monkeypatch.context() as patch:
            patch.setattr(Workspace, "seal", interrupt)
            status, _, err = cli(*words)
        assert status == 130, err
        return err

    return run


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(model, command, cli, interrupted, tmp_path):
    flags = ("--max-steps", 7, "--batch-size", 2, *EVERY_STEP, *(["--dropout", 0.1] * (model == "dpr")))
    assert cli(*command(model, "whole", *flags))[0] == 0
    interrupted(3, *command(model, "broken", *flags))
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
    (tmp_path / "main.py").write_text(LISTING_THREADS_AT_EXIT)
    words = [*TORCHRUN, tmp_path / "main.py", *command(model, "two", *flags, "--batch-size", size)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("threads:") == 2 and "gloo" not in done.stdout  # or a process may abort as it ends
    assert weights(tmp_path / "two").isfinite().all() and done.stderr.count("0:00 left") == 1
    if not by_clock:
        _, _, err = cli(*command(model, "one", *flags, "--batch-size", 2 * size))
        losses = [float(log.partition("loss ")[2].split()[0]) for log in (err, done.stderr)]
        assert losses[0] == pytest.approx(losses[1], abs=2e-4)
        close((weights(tmp_path / "one") - weights(tmp_path / "two")).abs().mean(), torch.tensor(0.0), 1e-5)


@pytest.mark.slow
def test_fsdp_equals_data_parallel_and_resumes(command, cli, tmp_path):
    flags = ("--max-steps", 4, "--batch-size", 2, "--gradient-checkpointing", "--checkpoint-minutes", 1e-9)
    (tmp_path / "other.txt").write_text("pack my box with five dozen jugs")
    flags += ("--eval", tmp_path / "other.txt")
    sharded = [*TORCHRUN, ROOT / "tests/fsdp_on_cpus.py", *command("byte-mamba", "sharded", *flags, "--fsdp")]
    plain = [*TORCHRUN, "-m", "triptych", *command("byte-mamba", "plain", *flags)]

    def start(words, stop=""):
        environment = os.environ | {"STOP_AT_STEP": stop}
        return subprocess.run(words, capture_output=True, text=True, timeout=180, env=environment)

    stopped = start(sharded, "2")
    assert Workspace(tmp_path / "sharded", "byte-mamba train", RunOptions()).begun_config()["hidden_size"] == 64
    _, resumed, _ = runs = [stopped, start(sharded), start(plain)]
    assert "Resuming at step 2" in resumed.stderr and resumed.returncode == 0, [run.stderr for run in runs]
    close((weights(tmp_path / "plain") - weights(tmp_path / "sharded")).abs().mean(), torch.tensor(0.0), 1e-6)
    assert "torchrun" in cli(*command("byte-mamba", "alone", "--fsdp"))[2]


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_a_model_is_replaced_only_when_told_and_never_by_one_that_is_not_finite(model, command, cli, tmp_path):
    words = command(model, "out", "--max-steps", 1)
    assert cli(*words)[0] == 0
    good = weights(tmp_path / "out")
    status, _, err = cli(*words)
    assert status == 1 and "--overwrite" in err and len(err.splitlines()) == 1
    status, _, err = cli(*words, "--learning-rate", 1e30, "--overwrite")
    assert status == 1 and "not finite" in err and "--learning-rate" in err
    assert torch.equal(weights(tmp_path / "out"), good)


def test_a_run_saves_before_it_measures_and_then_adds_the_figures(tiny, tmp_path, caplog):
    kind, out = KINDS["dpr"], tmp_path / "out"
    checkpoint = checkpoints.load(kind, tiny["dpr"])

    def finish(measure):
        with Workspace(out, "test", RunOptions(overwrite=True)) as workspace:
            return finish_run(workspace, kind, checkpoint, "Trained.", measure)

    with pytest.raises(ZeroDivisionError):
        finish(lambda: 1 / 0)
    assert torch.equal(weights(out), weights(tiny["dpr"])) and f"is saved in {out}" in caplog.text
    assert "untrained" not in read_card(out / "README.md").data.tags
    assert finish(lambda: Measurement("figures", {"MRR": 0.25}, "dev.jsonl")) == "figures"
    (result,) = read_card(out / "README.md").data.eval_results
    assert (result.dataset_name, result.metric_type, result.metric_value) == ("dev.jsonl", "MRR", 0.25)


def test_a_run_is_known_by_what_the_user_chose_and_by_nothing_else(tmp_path):
    def reopen(recipe, source="team/start", **run):
        workspace = Workspace(tmp_path / "out", "test", RunOptions(**run), source)
        workspace.open([recipe, "digest"])
        return workspace

    recipe = make_dataclass("Recipe", [("width", int, 8)])
    later_recipe = make_dataclass("Recipe", [("width", int, 8), ("depth", int, 2)])
    first = reopen(recipe(9))
    first.checkpoint(3).mkdir()
    (first.checkpoint(3) / "trainer_state.json").write_text("{}")
    first.seal(3, 1.0)
    for other in ({"recipe": later_recipe(9, 3)}, {"source": "team/other"}, {"seed": 1}):
        with pytest.raises(ValueError, match="other data or settings"):
            reopen(**{"recipe": recipe(9)} | other)
    assert reopen(later_recipe(9), device="cpu", overwrite=True).checkpoints() == [first.checkpoint(3)]
    assert not reopen(recipe(8), overwrite=True).checkpoints()


@pytest.mark.slow
def test_a_damaged_checkpoint_is_named_and_its_weights_are_not_lost(command, cli, interrupted, tmp_path):
    words = command("byte-mamba", "out", "--max-steps", 4, *EVERY_STEP)
    interrupted(2, *words)
    checkpoint = tmp_path / "out.unfinished/checkpoint-2"
    unread = ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "history.json")
    state = [path for path in checkpoint.iterdir() if path.suffix != ".py" and path.name not in unread]
    assert len({path.stat().st_mode for path in state}) == 1  # safetensors alone would write 600
    for path in [*state, checkpoint.with_name("run.json")]:
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) // 2])
        status, _, err = cli(*words)
        assert status == 1 and str(path) in err.splitlines()[-1]
        path.write_bytes(whole)
    (checkpoint / "optimizer.pt").unlink()
    status, _, err = cli(*words)
    assert status == 0 and "new optimiser" in err and "Resuming at step 2" in err


@pytest.mark.slow
def test_a_run_of_version_1_goes_on_from_its_weights_and_stays_inherited(command, cli, interrupted, tmp_path):
    def is_inherited(**run):
        return Workspace(tmp_path / "out", "test", RunOptions(**run)).is_inherited

    interrupted(2, *command("dpr", "out", "--max-steps", 4, "--learning-rate", 0.01, *EVERY_STEP))
    unfinished = tmp_path / "out.unfinished"
    (unfinished / "run.json").write_text('{"version": 1, "run": "0123"}')
    (unfinished / "checkpoint-2" / CLOCK_FILE).write_text('{"step": 2, "elapsed": 1.0}')
    (unfinished / "checkpoint-2/optimizer.pt").write_text("of another recipe")
    begun = weights(unfinished / "checkpoint-2").clone()
    assert is_inherited() and not is_inherited(overwrite=True)
    assert "another model" in cli(*command("byte-mamba", "out", "--max-steps", 4))[2]

    words = command("dpr", "out", "--max-steps", 5, "--learning-rate", 1e-9, *EVERY_STEP)
    assert "today's recipe" in interrupted(3, *words) and is_inherited()
    assert "other data or settings" in cli(*words, "--seed", 1)[2]
    (tmp_path / "out").mkdir()
    (tmp_path / "out/config.json").write_text("an earlier model's, for which --overwrite is needed")
    status, _, err = cli(*words, "--overwrite")
    assert status == 0 and "Resuming at step 3" in err and "new optimiser" not in err
    close(weights(tmp_path / "out"), begun, 1e-6)


@pytest.mark.slow
def test_a_run_killed_just_after_saving_can_be_repeated_until_its_model_is_touched(command, cli, tmp_path, monkeypatch):
    def kill(_):
        raise KeyboardInterrupt

    words = command("dpr", "out", "--max-steps", 2)
    with monkeypatch.context() as patch:
        patch.setattr(Workspace, "clear", kill)
        assert cli(*words)[0] == cli(*words)[0] == 130
    assert "--overwrite" in cli(*words, "--seed", 1)[2]
    (tmp_path / "out/README.md").write_text("edited")
    assert "--overwrite" in cli(*words)[2]
    assert cli(*words, "--overwrite")[0] == 0 and not (tmp_path / "out.unfinished").exists()


def test_training_refuses_a_device_that_is_not_there(command, cli):
    status, _, err = cli(*command("dpr", "out", "--device", "xpu:7"))
    assert status == 1 and "not on this machine" in err


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("auto", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("model", MODELS)
def test_mixed_precision_on_a_device_starts_from_the_loss_of_float32_on_the_cpu(model, device, command, cli, tmp_path):
    placements = {"mixed": ("--device", device, "--mixed-precision"), "plain": ("--device", "cpu")}
    runs = [cli(*command(model, out, "--max-steps", 1, *flags)) for out, flags in placements.items()]
    assert [status for status, _, _ in runs] == [0, 0], runs
    mixed, plain = (read_history(tmp_path / out)[0]["loss"] for out in placements)
    assert mixed == pytest.approx(plain, rel=0.02)
