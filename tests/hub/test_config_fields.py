import json

import pytest
from support import read_json

from triptych.catalog import KINDS
from triptych.hub import checkpoints


@pytest.fixture
def init(cli, tmp_path):
    """Gives the config of a new tiny model, or the error's one line."""

    def run(model, *flags):
        status, _, err = cli("init", *flags, model, tmp_path / "out", "--preset", "tiny")
        assert (tmp_path / "out").exists() == (status == 0)
        return err if status else checkpoints.load(KINDS[model], tmp_path / "out").model.config

    return run


def settings(*pairs):
    return [word for pair in pairs for word in ("--set", pair)]


def test_set_goes_over_the_file_and_the_file_over_the_preset(init, tmp_path):
    (tmp_path / "sizes.json").write_text(json.dumps({"hidden_size": 96, "d_state": 4}))
    config = init("byte-mamba", "--config", tmp_path / "sizes.json", *settings("d_state=8", "blocks=2,1,1"))
    assert (config.hidden_size, config.d_state, config.blocks, config.headdim) == (96, 8, [2, 1, 1], 32)


def test_a_towers_field_leaves_the_towers_others(init):
    flags = settings("encoder.num_hidden_layers=1", "normalize=False", "question_prefix=1, 2")
    config = init("dpr", *flags, "--pooler", "ffn_pooler")
    assert (config.encoder.num_hidden_layers, config.encoder.hidden_size) == (1, 32)
    assert (config.normalize, config.question_prefix, config.pooler_type) == (False, "1, 2", "ffn_pooler")


@pytest.mark.parametrize(("model", "field"), [("mimir", "slots"), ("dpr", "truncate_dim"), ("byte-mamba", "d_conv")])
def test_a_saved_config_gives_its_sizes(model, field, init, tiny, tmp_path):
    init(model, "--config", tiny[model] / "config.json", "--set", f"{field}=3")
    assert read_json(tmp_path / "out/config.json") == read_json(tiny[model] / "config.json") | {field: 3}


@pytest.mark.parametrize(
    ("model", "setting", "named"),
    [
        ("byte-mamba", "hiden_size=8", "no field 'hiden_size'"),
        ("byte-mamba", "hidden_size", "FIELD=VALUE"),
        ("byte-mamba", "hidden_size=1.5", "hidden_size takes"),
        ("byte-mamba", "headdim=7", "headdim"),
        ("dpr", "normalize=no", "normalize takes"),
        ("dpr", "encoder.hiden_size=8", "no field 'hiden_size'"),
        ("dpr", "encoder.vocab_size=8", "no model could be made"),
        ("mimir", "tasks={}", "no field 'tasks'"),
        ("mimir", "width=0", "width"),
    ],
)
def test_a_bad_field_is_named(model, setting, named, init):
    assert named in init(model, "--set", setting)


def test_another_models_config_is_refused(init, tiny):
    assert "config fields for dpr" in init("dpr", "--config", tiny["mimir"] / "config.json")
