import json
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from support import edit_json, randomise, read_json

from triptych.decisions.presets import TINY_ENCODER, build

LAYOUT = {"chunk_tokens": 200, "question_cap": 40, "crossing_tokens": 333}


@pytest.fixture
def release(tiny, tmp_path):
    model, tokenizer, _ = build("tiny")
    folder = tmp_path / "release"
    folder.mkdir()
    save_file(randomise(model).state_dict(), folder / "weights.safetensors")
    shutil.copy(tiny["mimir"] / "tokenizer.json", folder)
    special = {role: getattr(tokenizer, f"{role}_token_id") for role in ("cls", "sep", "pad")}
    special["newline"] = tokenizer("\n", add_special_tokens=False).input_ids[0]
    config = {
        "variants": {"fp32": {"weights": "weights.safetensors"}},
        "tokenizer": "tokenizer.json",
        "layout": LAYOUT | {"special_tokens": special},
        "limits": {"options": 99, "levels": 9, "context_tokens": 9999},
    }
    (folder / "config.json").write_text(json.dumps(config))
    encoder = {name: getattr(model.config, name) for name in ("vocab_size", "pad_token_id", *TINY_ENCODER)}
    (folder / "encoder_config.json").write_text(json.dumps(encoder | {"model_type": "modernbert"}))
    (folder / "LICENSE").write_text("the release's terms")
    return folder


def test_a_release_keeps_its_weights_layout_and_licence(release, cli, tmp_path, each_device):
    out = tmp_path / "out"
    assert cli("mimir", "import", release, out)[0] == 0
    assert (LAYOUT | {"max_options": 99, "iterations": 4, "width": 32}).items() <= read_json(
        out / "config.json"
    ).items()
    ours = load_file(out / "model.safetensors")
    assert all(torch.equal(ours[name], tensor) for name, tensor in load_file(release / "weights.safetensors").items())
    assert (out / "LICENSE").read_text() == "the release's terms"
    assert ModelCard.load(out / "README.md").data.license == "other"


def test_a_release_cannot_name_a_file_outside_itself(release, cli, tmp_path):
    shutil.copy(release / "tokenizer.json", tmp_path)
    edit_json(release / "config.json", tokenizer="../tokenizer.json")
    status, _, err = cli("mimir", "import", release, tmp_path / "out")
    assert status == 1 and "not a file in that folder" in err
