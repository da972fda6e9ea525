import gzip
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file
from support import close

from triptych.byte_lm.presets import SIZES
from triptych.byte_lm.training import ByteTrainer, _new_model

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


@pytest.mark.slow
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


def new_small(words):
    return (*words[:3], *words[5:])


@pytest.mark.slow
def test_the_small_preset_resumes_exactly(cli, words, tmp_path):
    assert cli(*new_small(words), tmp_path / "whole")[0] == 0
    interrupt(cli, *new_small(words), tmp_path / "out")
    status, _, errors = cli(*new_small(words), tmp_path / "out")
    assert status == 0 and "Resuming at step 2" in errors
    close(*(load_file(tmp_path / name / "model.safetensors") for name in ("out", "whole")), 1e-6)


@pytest.mark.slow
def test_a_run_keeps_its_design_when_the_preset_has_changed(cli, words, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SIZES, "small", SIZES["tiny"])
        interrupt(cli, *new_small(words), tmp_path / "out")
    status, _, errors = cli(*new_small(words), tmp_path / "out")
    assert status == 0 and "Resuming at step 2" in errors and "0.9M parameters" in errors


@pytest.mark.parametrize(("preset", "width"), [("small", 192), ("tiny", 64)])
def test_a_sharded_run_that_saved_no_config_gets_the_design_of_its_day(preset, width):
    config = _new_model(preset, SimpleNamespace(begun_config=dict)).model.config
    assert config.hidden_size == width and not config.light_decoder
