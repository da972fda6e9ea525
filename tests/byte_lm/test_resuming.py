import gzip
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import ROOT, close

from triptych.byte_lm import training
from triptych.byte_lm.corpus import ByteCorpus
from triptych.byte_lm.presets import SIZES
from triptych.byte_lm.training import ByteTrainer

TEXT = b"The tide was out, and the boats lay on their sides.\n" * 20


@pytest.fixture
def words(tiny, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "text.gz").write_bytes(gzip.compress(TEXT))
    flags = ("--max-steps", 3, "--batch-size", 2, "--window", 32, "--checkpoint-minutes", 1e-9, "--no-mixed-precision")
    return ("byte-mamba", "train", tmp_path / "data", "--from", tiny["byte-mamba"], *flags, "--out")


def interrupt(cli, *words):
    compute_loss = ByteTrainer.compute_loss

    def until_step_two(trainer, *args, **kwargs):
        if trainer.clock.step == 2:
            raise KeyboardInterrupt
        return compute_loss(trainer, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ByteTrainer, "compute_loss", until_step_two)
        assert cli(*words)[0] == 130


def test_a_run_resumes_without_running_the_model_before_trainer_has_placed_it(cli, words, tmp_path, monkeypatch):
    """Its output is inside the training folder, where the checkpoints must not be taken for more data."""
    assert cli(*words, tmp_path / "whole", "--device", "cpu")[0] == 0
    out, load_own_state = tmp_path / "data" / "out", ByteTrainer.load_own_state
    interrupt(cli, *words, out, "--device", "cpu")

    def load_without_the_model(trainer, folder):
        with trainer.model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran")):
            load_own_state(trainer, folder)

    monkeypatch.setattr(ByteTrainer, "load_own_state", load_without_the_model)
    status, _, errors = cli(*words, out, "--device", "cpu")
    assert status == 0 and "Resuming at step 2" in errors and "own output" in errors
    close(load_file(out / "model.safetensors"), load_file(tmp_path / "whole" / "model.safetensors"), 1e-6)


def test_a_run_that_began_by_reading_gzip_as_stored_goes_on_so(cli, words, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "_open_corpus", lambda paths, _: ByteCorpus(paths, unpack=False))
        interrupt(cli, *words, tmp_path / "out")
    rows = tmp_path / "out.unfinished" / "checkpoint-2" / "rows-0.safetensors"
    save_file(
        {name: tensor.clone() for name, tensor in load_file(rows).items()}, rows
    )  # the first release: no metadata
    status, _, errors = cli(*words, tmp_path / "out")
    assert status == 0 and "Resuming at step 2" in errors and "Read as stored" in errors


def new_small(words):
    return (*words[:3], *words[5:])


def test_the_small_preset_resumes_exactly(cli, words, tmp_path):
    assert cli(*new_small(words), tmp_path / "whole")[0] == 0
    interrupt(cli, *new_small(words), tmp_path / "out")
    status, _, errors = cli(*new_small(words), tmp_path / "out")
    assert status == 0 and "Resuming at step 2" in errors
    close(*(load_file(tmp_path / name / "model.safetensors") for name in ("out", "whole")), 1e-6)


@pytest.mark.slow
def test_a_run_of_the_first_releases_small_preset_goes_on_with_it(cli, words, tmp_path):
    first = {"hidden_size": 192, "blocks": (2, 1, 1), "headdim": 64, "d_state": 32, "context_conv_width": 8}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SIZES, "small", first | {"close_rates": (0.16, 0.22, 0.3)})
        interrupt(cli, *new_small(words), tmp_path / "out")
    status, _, errors = cli(*new_small(words), tmp_path / "out")
    assert status == 0 and "Resuming at step 2" in errors and "5.2M parameters" in errors


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="--fsdp needs two GPUs")
def test_fsdp_resumes_on_gpus(words, tmp_path):
    def run(out, stop=""):
        torchrun = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2)
        command = map(str, (*torchrun, ROOT / "tests/fsdp_on_cpus.py", *words, tmp_path / out, "--fsdp"))
        environment = os.environ | {"STOP_AT_STEP": stop}
        return subprocess.run(list(command), capture_output=True, text=True, timeout=600, env=environment)

    whole, _, resumed = run("whole"), run("resumed", stop="2"), run("resumed")
    assert whole.returncode == resumed.returncode == 0 and "Resuming at step 2" in resumed.stderr, resumed.stderr
    one, other = (load_file(tmp_path / out / "model.safetensors") for out in ("whole", "resumed"))
    assert torch.cat([(one[name] - other[name]).flatten() for name in one]).abs().mean() < 1e-5
