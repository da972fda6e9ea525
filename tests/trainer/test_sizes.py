"""`--set`, `--config` and `--pooler` on the two trainers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import edit_json, read_json, write_lines
from transformers import BertConfig, BertModel, DistilBertConfig, DistilBertModel

from triptych.hub.encoders import offline_tokenizer

pytestmark = pytest.mark.slow
ONE_STEP = ("--max-steps", 1, "--batch-size", 2, "--no-mixed-precision")


@pytest.fixture
def train_bytes(cli, tmp_path):
    (tmp_path / "text").write_text("the tide was out " * 9)

    def run(out, *flags):
        status, _, errors = cli("byte-mamba", "train", tmp_path / "text", "--out", tmp_path / out, *ONE_STEP, *flags)
        assert status == 0, errors
        return read_json(tmp_path / out / "config.json")

    return run


def test_a_flat_baseline_has_the_presets_blocks_and_its_config_makes_it_again(train_bytes, cli, tmp_path):
    flat = train_bytes("flat", "--preset", "tiny", "--set", "levels_used=0", "--set", "hidden_size=32")
    assert (flat["byte_blocks"], flat["hidden_size"]) == (3, 32)
    assert train_bytes("again", "--config", tmp_path / "flat/config.json") == flat
    for command in ("score", "pools", "generate"):
        assert cli("byte-mamba", command, tmp_path / "flat", tmp_path / "text")[0] == 0


def test_training_an_older_folder_gives_it_a_tokenizer_that_reads_its_eos(train_bytes, tiny, tmp_path):
    older = shutil.copytree(tiny["byte-mamba"], tmp_path / "older")
    edit_json(older / "tokenizer_config.json", split_special_tokens=True)
    train_bytes("out", "--from", older)
    assert not read_json(tmp_path / "out/tokenizer_config.json").get("split_special_tokens")


@pytest.mark.parametrize("has_pooler", [True, False])
def test_ffn_pooler_starts_from_the_encoders_own_or_from_the_identity(has_pooler, cli, tmp_path):
    sizes = {"vocab_size": 260, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = BertModel(BertConfig(**sizes)) if has_pooler else DistilBertModel(DistilBertConfig(**sizes))
    encoder.save_pretrained(tmp_path / "encoder")
    offline_tokenizer().save_pretrained(tmp_path / "encoder")
    pairs = write_lines(tmp_path / "pairs.jsonl", [{"query": f"ask {n}", "pos": f"text {n}"} for n in range(4)])
    words = ("dpr", "train", pairs, "--encoder", tmp_path / "encoder", *ONE_STEP, "--out")
    status, _, errors = cli(*words, tmp_path / "out", "--pooler", "ffn_pooler")
    assert status == 0, errors
    trained = load_file(tmp_path / "out/model.safetensors")["question_encoder.pooler.dense.weight"]
    assert 0 < (trained - (encoder.pooler.dense.weight if has_pooler else torch.eye(16))).abs().max() < 1e-3
    assert "of that size" in cli(*words, tmp_path / "deeper", "--set", "encoder.num_hidden_layers=2")[2]
