"""A model with the match path resumes, trains in two processes and computes in int8, as one without it does."""

import platform
import subprocess
import sys

import pytest
from safetensors.torch import load_file
from support import close

from triptych.decisions.serving import decide
from triptych.trainer.workspace import Workspace


@pytest.fixture
def command(tiny_match, tmp_path):
    rows = "".join(f"{letter * 8} {n},{letter * 3}\n" for letter in "amx" for n in range(40))
    (tmp_path / "rows.csv").write_text("text,team\n" + rows)

    def words(out, *flags):
        start = ("mimir", "train", tmp_path / "rows.csv", "--label", "team", "--text", "text", "--no-mixed-precision")
        return [str(word) for word in (*start, "--from", tiny_match, "--out", tmp_path / out, *flags)]

    return words


@pytest.mark.slow
def test_a_resumed_run_ends_as_an_unbroken_one(command, cli, tmp_path, monkeypatch):
    flags = ("--max-steps", 6, "--checkpoint-minutes", 1e-9)
    assert cli(*command("whole", *flags))[0] == 0
    seal = Workspace.seal

    def interrupt(workspace, step, elapsed):
        if step == 4:
            raise KeyboardInterrupt
        seal(workspace, step, elapsed)

    with monkeypatch.context() as patch:
        patch.setattr(Workspace, "seal", interrupt)
        assert cli(*command("broken", *flags))[0] == 130
    status, _, err = cli(*command("broken", *flags))
    assert status == 0 and "Resuming at step 3" in err, err
    close(*(load_file(tmp_path / name / "model.safetensors") for name in ("whole", "broken")))


@pytest.mark.slow
def test_two_processes(command, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    words = [*torchrun, "--nproc-per-node=2", "-m", "triptych", *command("two", "--max-steps", 3)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0 and "step 3" in done.stderr, done.stderr
    answers = [result["answer"] for result in decide(tmp_path / "two", tmp_path / "rows.csv")]
    assert answers == ["aaa"] * 40 + ["mmm"] * 40 + ["xxx"] * 40


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="int8 needs an x86 CPU")
def test_lower_precisions_give_the_same_answers(command, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("triptych.mimir.extra_precision.SMALLEST_WEIGHT", 1024)  # so that the tiny layers take part
    assert cli(*command("quick", "--quick"))[0] == 0
    exact, *lower = (
        list(decide(tmp_path / "quick", tmp_path / "rows.csv", precision=name))
        for name in ("float32", "bfloat16", "int8")
    )
    for results in lower:
        assert results != exact and [r["answer"] for r in results] == [r["answer"] for r in exact]
