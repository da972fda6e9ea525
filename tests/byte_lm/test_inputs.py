"""Which files are read, and what extreme settings and damaged models lead to."""

import gzip
import logging
import os
import shutil

import pytest
import torch
from support import edit_json, edit_weights

from triptych.byte_lm.corpus import ByteCorpus
from triptych.byte_lm.sampling import generate_bytes
from triptych.byte_lm.scoring import load_model, score
from triptych.byte_lm.settings import Sampling
from triptych.errors import UserError
from triptych.options import Placement

TEXT = b"The tide was out, and the boats lay on their sides.\n" * 3


@pytest.fixture(scope="module")
def model(tiny):
    return load_model(tiny["byte-mamba"])


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_bytes(TEXT)
    return tmp_path / "text"


@pytest.mark.skipif(os.name != "posix", reason="makes links and a pipe")
def test_every_file_that_is_left_out_of_a_folder_is_named(tmp_path, caplog):
    data, elsewhere = tmp_path / "data", tmp_path / "elsewhere"
    for name in ("data/a/kept", "data/.git/x", "data/.env", "data/out/weights", "data/b.zip", "elsewhere/y"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"x")
    (data / "blank").touch()
    for name, target in (("linked", elsewhere), ("dangling", tmp_path / "gone"), ("twin", data / "a/kept")):
        (data / name).symlink_to(target)
    os.mkfifo(data / "pipe")
    with caplog.at_level(logging.WARNING):
        corpus = ByteCorpus([data], [data / "out"])
    assert [file.path.name for file in corpus.files] == ["kept", "b.zip"]
    reasons = {
        ".git": "hidden", ".env": "hidden", "blank": "empty", "linked": "links to folders", "dangling": "broken links",
        "pipe": "pipes", "twin": "repeats", "out": "own output", "b.zip": "Read as stored",
    }  # fmt: skip
    for name, reason in reasons.items():
        assert any(reason in line and str(data / name) in line for line in caplog.messages), name
    with pytest.raises(UserError, match="save it to a file"):
        ByteCorpus([elsewhere, data / "pipe"])


def test_a_long_list_of_files_is_counted(text, caplog):
    for number in range(8):
        text.with_name(f".{number}").touch()
    ByteCorpus([text.parent])
    assert len(caplog.messages) == 1 and caplog.messages[0].endswith(".4 and 3 more")


def test_gzip_files_train_as_their_content(tmp_path):
    for folder in ("plain", "packed"):
        (tmp_path / folder).mkdir()
        for name, content in {"a": TEXT, "b": b"plain", "c": b"", "d": b"\x00\xff"}.items():
            packs = folder == "packed" and name != "b"
            (tmp_path / folder / (name + ".gz" * packs)).write_bytes(
                gzip.compress(content, mtime=0) if packs else content
            )
    plain, packed = ByteCorpus([tmp_path / "plain"]), ByteCorpus([tmp_path / "packed"])
    assert packed.read(0, 400).tolist() == plain.read(0, 400).tolist() and packed.bytes == len(TEXT) + 7


@pytest.mark.parametrize("command", ["score", "pools"])
def test_a_gzip_file_scores_as_its_content(tiny, cli, text, command):
    text.with_suffix(".GZ").write_bytes(gzip.compress(TEXT, mtime=0))
    plain, packed = (cli("byte-mamba", command, tiny["byte-mamba"], path) for path in (text, text.with_suffix(".GZ")))
    assert packed == plain and plain[0] == 0


@pytest.mark.parametrize(
    "content", [TEXT, gzip.compress(TEXT, mtime=0)[:-12], gzip.compress(TEXT, mtime=0)[:10] + b"\xff" * 40]
)
def test_a_damaged_gzip_file_is_named_before_training(tiny, cli, text, content):
    bad, out = text.with_name("bad.gz"), text.with_name("out")
    bad.write_bytes(content)
    for words in (
        ("train", bad, "--out", out),
        ("train", text, "--eval", bad, "--out", out),
        ("score", tiny["byte-mamba"], bad),
    ):
        status, _, errors = cli("byte-mamba", *words)
        assert status == 1 and "bad.gz is cut short, damaged or not a gzip file" in errors and "Training" not in errors


def written(model, **settings):
    return b"".join(generate_bytes(model, b"abc", Sampling(max_bytes=6, ignore_eos=True, seed=0, **settings)))


@pytest.mark.parametrize(
    "settings", [{"temperature": 1e-40}, {"temperature": 5e-324}, {"top_p": 1e-300}, {"top_k": 1, "temperature": 1e30}]
)
def test_the_narrowest_draws_are_greedy(model, settings):
    assert written(model, **settings) == written(model, temperature=0)


def test_the_widest_draws_are_uniform(model):
    assert written(model, temperature=1e308, top_k=10**30, top_p=1) == written(model, temperature=1e20)


@pytest.mark.parametrize("temperature", [0, 1e-300, 1])
def test_extreme_penalties_forbid_or_force_repeats(model, temperature):
    def flat(_, __, logits):
        return torch.ones_like(logits)

    with model.lm_head.register_forward_hook(flat):
        assert set(written(model, temperature=temperature, repetition_penalty=5e-324)) <= set(b"abc")
        assert len(set(written(model, temperature=min(temperature, 1e-3), repetition_penalty=1e308)) - set(b"abc")) == 6


def test_a_top_p_above_one_is_refused(tiny, cli):
    assert "--top-p must be at most 1" in cli("byte-mamba", "generate", tiny["byte-mamba"], "a", "--top-p", 90)[2]


def test_added_ids_are_never_written(tiny):
    model = load_model(tiny["byte-mamba"])
    before = written(model)
    model.resize_token_embeddings(4000, mean_resizing=False)
    assert written(model) == before


def each_command(folder, text, *flags):
    return [("byte-mamba", command, folder, text, *flags) for command in ("generate", "score", "pools")]


@pytest.mark.parametrize("tensor", ["lm_head.weight", "levels.0.start"])
def test_outputs_that_are_not_finite_are_never_shown(tiny, cli, text, tmp_path, tensor):
    folder = shutil.copytree(tiny["byte-mamba"], tmp_path / "model")
    edit_weights(folder, lambda tensors: tensors | {tensor: tensors[tensor] * torch.inf})
    for words in each_command(folder, text):
        status, out, errors = cli(*words)
        assert status == 1 and "not finite" in errors and out.strip() in ("", str(text))


def test_a_bad_config_is_the_users_mistake(tiny, cli, text, tmp_path):
    folder = shutil.copytree(tiny["byte-mamba"], tmp_path / "model")
    edit_json(folder / "config.json", max_pool=[96, 16])
    assert "max_pool must list 3 values" in cli("byte-mamba", "score", folder, text)[2]
    shrunk = load_model(tiny["byte-mamba"])
    shrunk.resize_token_embeddings(132)
    shrunk.save_pretrained(folder)
    assert "vocab_size of 132" in cli("byte-mamba", "score", folder, text)[2]


def test_each_command_obeys_device(tiny, cli, text):
    for words in each_command(tiny["byte-mamba"], text):
        assert "--device cuda:99 is not on this machine" in cli(*words, "--device", "cuda:99")[2]


@pytest.mark.slow
def test_each_command_runs_on_each_device(tiny, cli, text, tmp_path, each_device):
    device, out, flags = (
        each_device,
        tmp_path / "out",
        ("--from", tiny["byte-mamba"], "--max-steps", 2, "--batch-size", 1),
    )
    assert cli("byte-mamba", "train", text, "--out", out, *flags, "--device", device)[0] == 0
    assert load_model(out, Placement(device)).device.type == device
    assert [cli(*words)[0] for words in each_command(out, text, "--device", device)] == [0, 0, 0]
    there, on_cpu = (score(out, text, device=name)["bits_per_byte"] for name in (device, "cpu"))
    assert there == pytest.approx(on_cpu, abs=0.05)
