import shutil

import pytest
import torch
from huggingface_hub import constants
from support import edit_weights

from triptych.byte_lm import int8_cache
from triptych.byte_lm.scoring import load_model
from triptych.byte_mamba import precision
from triptych.options import Placement


@pytest.fixture
def folder(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "SMALLEST_WEIGHT", 1024)
    monkeypatch.setattr(int8_cache, "FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return shutil.copytree(tiny["byte-mamba"], tmp_path / "model")


@torch.no_grad()
def logits(folder):
    return load_model(folder, Placement(precision="int8"))(torch.arange(4, 60)[None]).logits


def test_a_later_run_rounds_nothing_and_gives_the_same(folder, monkeypatch):
    first = logits(folder)
    for module in (int8_cache, precision):
        monkeypatch.setattr(module, "round_weight", None)
    assert torch.equal(logits(folder), first)


@pytest.mark.slow
def test_new_weights_and_a_damaged_file_are_rounded_again(folder, tmp_path, monkeypatch):
    first = logits(folder)
    (kept,) = (tmp_path / "assets").rglob("*.safetensors")
    kept.write_bytes(kept.read_bytes()[:-9])
    assert torch.equal(logits(folder), first)
    edit_weights(folder, lambda tensors: tensors | {"decoder.down.weight": -tensors["decoder.down.weight"]})
    changed = logits(folder)
    assert not torch.equal(changed, first) and list((tmp_path / "assets").rglob("*.safetensors")) == [kept]
    monkeypatch.setattr(int8_cache, "FEWEST_WEIGHTS", 2**40)
    assert torch.equal(logits(folder), changed)


def test_a_cache_that_cannot_be_written_is_only_a_warning(folder, tmp_path, caplog):
    (tmp_path / "assets").write_text("a file, where the folder should be")
    assert logits(folder).isfinite().all() and "could not be kept" in caplog.text


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_those_may_read_the_cache_who_may_read_the_weights(folder, tmp_path, mode):
    (folder / "model.safetensors").chmod(mode)
    logits(folder)
    assert [path.stat().st_mode & 0o777 for path in (tmp_path / "assets").rglob("*.safetensors")] == [mode]
