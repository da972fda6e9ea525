import json
import shutil
import sys

import pytest
import torch
from huggingface_hub import ModelCard, constants, utils
from loopback_hub import Refusal, Repository
from safetensors.torch import load_file, save_file
from support import ROOT, edit_json, read_json
from transformers import AutoModel, AutoTokenizer, ModernBertConfig

from triptych import UserError
from triptych.catalog import KINDS
from triptych.hub import checkpoints, downloads
from triptych.hub.encoders import offline_tokenizer
from triptych.hub.repository import repository_files


@pytest.fixture
def encoder(tmp_path):
    """A ModernBERT in sentence-transformers' layout, with a licence of its own."""
    folder = tmp_path / "encoder"
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
    AutoModel.from_config(ModernBertConfig(vocab_size=260, **sizes, **tokens)).save_pretrained(folder)
    offline_tokenizer().save_pretrained(folder)
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    (folder / "1_Pooling").mkdir()
    for name, content in {
        "modules.json": [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules],
        "1_Pooling/config.json": {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True},
        "sentence_bert_config.json": {"max_seq_length": 48},
        "config_sentence_transformers.json": {"prompts": {"query": "ask: ", "document": "read: "}},
    }.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    (folder / "LICENSE").write_text("the encoder's terms")
    return folder


@pytest.mark.parametrize("model", KINDS)
def test_a_new_card_says_that_the_weights_are_untrained(model, tiny):
    card = ModelCard.load(tiny[model] / "README.md")
    assert "untrained" in card.data.tags and "**These weights are untrained**" in card.text


@pytest.mark.slow
@pytest.mark.parametrize(("model", "prefix"), [("mimir", "encoder."), ("dpr", "question_encoder.")])
def test_an_encoder_brings_its_weights_and_its_licence(model, prefix, encoder, cli, tmp_path):
    no_download = ["--reader", "none"] * (model == "mimir")
    assert cli("init", model, tmp_path / "out", "--encoder", encoder, *no_download)[0] == 0
    ours = load_file(tmp_path / "out/model.safetensors")
    assert all(torch.equal(ours[prefix + name], t) for name, t in load_file(encoder / "model.safetensors").items())
    assert ModelCard.load(tmp_path / "out/README.md").data.license == "cc-by-nc-4.0"
    assert (tmp_path / "out/LICENSE").read_text() == "the encoder's terms"


def test_a_sentence_encoder_brings_its_pooling_and_prefixes(encoder, cli, tmp_path):
    cli("init", "dpr", tmp_path / "out", "--encoder", encoder)
    expected = {"pooler_type": "mean", "normalize": True, "question_prefix": "ask: ", "passage_prefix": "read: "}
    assert (expected | {"max_passage_length": 48}).items() <= read_json(tmp_path / "out/config.json").items()


@pytest.mark.parametrize("model", KINDS)
def test_weights_go_in_strictly_and_with_a_warning(model, tiny, cli, tmp_path):
    tensors = load_file(tiny[model] / "model.safetensors")
    torch.save(tensors, tmp_path / "whole.pt")
    status, _, err = cli(
        "init", model, tmp_path / "out", "--preset", "tiny", "--seed", 1, "--weights", tmp_path / "whole.pt"
    )
    assert status == 0 and "text layout" in err
    assert all(torch.equal(tensors[name], t) for name, t in load_file(tmp_path / "out/model.safetensors").items())
    dropped, _ = tensors.popitem()
    save_file(tensors, tmp_path / "part.safetensors")
    status, _, err = cli("init", model, tmp_path / "no", "--preset", "tiny", "--weights", tmp_path / "part.safetensors")
    assert status == 1 and dropped in err and not (tmp_path / "no").exists()


def test_a_pickled_object_is_not_loaded(cli, tmp_path):
    torch.save({"weights": torch.nn.Linear(1, 1)}, tmp_path / "object.pt")
    status, _, err = cli("init", "dpr", tmp_path / "out", "--preset", "tiny", "--weights", tmp_path / "object.pt")
    assert status == 1 and "could run code" in err


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_without_out_the_source_folder_is_filled(kind, tiny, cli, tmp_path, monkeypatch):
    ignore = shutil.ignore_patterns("*.safetensors*", "tokenizer*")
    folder = shutil.copytree(ROOT / kind.folder, tmp_path / kind.folder, ignore=ignore)
    shutil.copy(tiny[kind.name] / "config.json", folder)
    tracked = {path: path.read_bytes() for path in (*folder.glob("*.py"), folder / "config.json", folder / "README.md")}
    monkeypatch.chdir(tmp_path)
    if kind.name != "byte-mamba":  # the others' tokenizers are downloads
        monkeypatch.setattr(kind, "release_tokenizer", offline_tokenizer)
    for auto_class in (AutoModel, AutoTokenizer):
        with pytest.raises(OSError, match=f"scripts/initialising.py {kind.name}"):
            auto_class.from_pretrained(kind.folder, trust_remote_code=True)
    (folder / "model_v1.safetensors").write_text("mine")
    assert cli("init", kind.name)[0] == 0
    assert (folder / "model.safetensors").stat().st_mode == (folder / "model_v1.safetensors").stat().st_mode
    assert all(path.read_bytes() == content for path, content in tracked.items())
    assert AutoModel.from_pretrained(kind.folder, trust_remote_code=True).config.model_type == kind.model_type
    assert AutoTokenizer.from_pretrained(kind.folder, trust_remote_code=True)("a").input_ids
    assert folder / "model.safetensors" in repository_files(folder, kind.modeling_file)
    assert "--overwrite" in cli("init", kind.name)[2]
    (folder / "model.safetensors.index.json").write_text("{}")
    assert cli("init", kind.name, "--overwrite")[0] == 0
    assert sorted(path.name for path in folder.glob("*.safetensors*")) == ["model.safetensors", "model_v1.safetensors"]


@pytest.mark.parametrize("flag", ["--preset=tiny", "--encoder=x", "--reader=x", "--set=slots=2", "--weights=x"])
def test_a_source_folder_keeps_its_config(flag, cli):
    status, _, err = cli("init", "mimir", flag)
    assert status == 1 and "name OUT" in err


def test_a_folder_that_holds_anything_is_replaced_only_when_told(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    status, _, err = cli("init", "dpr", tmp_path, "--preset", "tiny")
    assert status == 1 and "--overwrite" in err
    assert cli("init", "dpr", tmp_path, "--preset", "tiny", "--overwrite")[0] == 0
    assert "--overwrite" in cli("init", "dpr", tmp_path, "--preset", "tiny")[2]
    assert cli("init", "mimir", tmp_path, "--preset", "tiny", "--overwrite")[0] == 0
    assert (tmp_path / "notes.txt").read_text() == "mine" and not (tmp_path / "modeling_dpr.py").exists()


def test_a_full_disk_leaves_the_folder_as_it_was(copy_of, cli, monkeypatch):
    def fill_up(kind, checkpoint, folder, name):
        (folder / "config.json").write_text("{")
        raise OSError(28, "No space left on device", str(folder / "model.safetensors"))

    folder = copy_of("dpr")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(checkpoints, "save", fill_up)
    status, _, err = cli("init", "dpr", folder, "--preset", "tiny", "--overwrite")
    assert status == 1 and "No space left" in err
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_commands_run_no_code_from_a_checkpoint_and_no_weights_that_do_not_fit(kind, copy_of):
    folder = copy_of(kind.name)
    for path in folder.glob("*.py"):
        path.write_text("raise SystemExit('ran')")
    assert checkpoints.load(kind, folder).tokenizer("a").input_ids
    other = next(candidate for candidate in KINDS.values() if candidate != kind)
    with pytest.raises(ValueError, match=f"holds a model of type {kind.model_type!r}"):
        checkpoints.load(other, folder)
    config = read_json(folder / "config.json")
    change = {"encoder": config["encoder"] | {"vocab_size": 300}} if kind.name == "dpr" else {"vocab_size": 300}
    edit_json(folder / "config.json", **change)
    with pytest.raises(ValueError, match=r"weight has shape .* but config\.json makes it"):
        checkpoints.load(kind, folder)


def test_an_installed_copy_is_never_filled(cli, tmp_path, monkeypatch):
    installed = tmp_path / "site-packages/triptych/byte_mamba"
    installed.mkdir(parents=True)
    monkeypatch.setattr(KINDS["byte-mamba"].package, "__file__", str(installed / "__init__.py"))
    monkeypatch.chdir(tmp_path)
    status, _, err = cli("init", "byte-mamba")
    assert status == 1 and "triptych init byte-mamba OUT" in err and not any(installed.iterdir())


@pytest.mark.parametrize("model", KINDS)
@pytest.mark.parametrize("value", [float("nan"), 1e30])
def test_weights_that_give_no_finite_output_are_not_saved(model, value, tiny, cli, tmp_path):
    tensors = load_file(tiny[model] / "model.safetensors")
    save_file({name: t.sign() * value if t.dim() > 1 else t for name, t in tensors.items()}, tmp_path / "w.safetensors")
    status, _, err = cli("init", model, tmp_path / "out", "--preset", "tiny", "--weights", tmp_path / "w.safetensors")
    assert status == 1 and "not finite" in err and not (tmp_path / "out").exists()


def test_an_encoder_on_the_hub_with_only_a_torch_file(encoder, hub, cli, tmp_path):
    tensors = load_file(encoder / "model.safetensors")
    torch.save({name: tensor.clone() for name, tensor in tensors.items()}, encoder / "pytorch_model.bin")
    names = ("config.json", "tokenizer.json", "tokenizer_config.json", "pytorch_model.bin")
    hub.repositories["team/encoder"] = repository = Repository(private=False)
    repository.commit("main", {name: (encoder / name).read_bytes() for name in names})
    status, _, err = cli("init", "mimir", tmp_path / "out", "--encoder", "team/encoder", "--reader", "none")
    assert status == 0, err
    ours = load_file(tmp_path / "out/model.safetensors")
    assert all(torch.equal(ours[f"encoder.{name}"], tensor) for name, tensor in tensors.items())

    torch.save({"weights": torch.nn.Linear(1, 1)}, encoder / "pytorch_model.bin")
    repository.commit("main", {name: (encoder / name).read_bytes() for name in names})
    status, _, err = cli("init", "mimir", tmp_path / "other", "--encoder", "team/encoder", "--reader", "none")
    assert status == 1 and "could run code" in err


@pytest.mark.parametrize("name", ["out/ruoter", "ruoter", "other/ruoter", "./ruoter", "my ruoter"])
def test_a_mistyped_folder_is_no_such_folder(name, hub, cli, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path)
    for words in (("export", name, "onnx"), ("push", name, "team/model"), ("check", name)):
        status, _, err = cli(*words)
        assert status == 1 and "no such folder" in err and "token" not in err


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"])
def test_a_missing_or_damaged_file_is_a_users_error(kind, name, copy_of):
    path = copy_of(kind.name) / name
    for damage in (lambda: path.write_bytes(path.read_bytes()[:40]), lambda: path.write_text("[]"), path.unlink):
        damage()
        with pytest.raises(UserError):
            checkpoints.load(kind, path.parent)


@pytest.fixture
def on_the_hub(encoder, hub):
    hub.repositories["team/encoder"] = repository = Repository(private=False)
    files = filter(lambda path: path.is_file(), encoder.rglob("*"))
    repository.commit("main", {path.relative_to(encoder).as_posix(): path.read_bytes() for path in files})
    return "team/encoder"


@pytest.mark.slow
def test_offline_a_cached_encoder_needs_only_the_files_that_matter(on_the_hub, cli, tmp_path, monkeypatch):
    cached = downloads.local_folder(on_the_hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def init_without(model, *names):
        for name in names:
            (cached / name).unlink()
        flags = ["--reader", "none"] * (model == "mimir")
        return cli("init", model, tmp_path / "out", "--encoder", on_the_hub, "--overwrite", *flags)

    assert init_without("dpr", "README.md", "LICENSE")[0] == 0
    assert read_json(tmp_path / "out/config.json")["pooler_type"] == "mean"
    assert init_without("mimir", "modules.json")[0] == 0
    assert "modules.json" in init_without("dpr")[2]  # without it, DPR would pool in another way
    status, _, err = init_without("mimir", "model.safetensors")
    assert status == 1 and "model.safetensors" in err


def test_a_folder_named_like_a_publisher_hides_none_of_its_models(on_the_hub, hub, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tmp_path / "encoder", "team/another-encoder")
    assert (downloads.local_folder(on_the_hub) / "model.safetensors").is_file()

    shutil.copytree(tiny["dpr"], "google/tuned")  # not even one of our own folders hides a default model
    hub.repositories["google/encoder"] = hub.repositories[on_the_hub]
    assert (downloads.local_folder("google/encoder") / "model.safetensors").is_file()

    shutil.copytree(tiny["dpr"], "out/router")
    requests = []
    hub.before = requests.append
    with pytest.raises(UserError, match="no such folder"):
        downloads.local_folder("out/ruoter")
    assert not requests


def test_a_gated_repository_is_called_gated(on_the_hub, hub, cli, tmp_path):
    def gate(request):
        if "/resolve/" in request:  # anyone may list its files
            raise Refusal(401, "GatedRepo")

    hub.before = gate
    for words in (("init", "dpr", tmp_path / "out", "--encoder"), ("check", "--trust-remote-code")):
        status, _, err = cli(*words, on_the_hub)
        assert status == 1 and f"is gated: ask for access at {hub.url}/team/encoder" in err


def test_a_failed_xet_transfer_is_one_line(on_the_hub, unchecked, tiny, cli, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Data processing error: CAS service error")

    monkeypatch.setattr("huggingface_hub.file_download._download_to_tmp_and_move", fail)
    monkeypatch.setattr("huggingface_hub.HfApi.preupload_lfs_files", fail)
    for words in (("init", "dpr", tmp_path / "out", "--encoder", on_the_hub), ("push", tiny["dpr"], "team/model")):
        status, _, err = cli(*words)
        assert status == 1 and "CAS service error" in err and "HF_HUB_DISABLE_XET=1" in err


def test_only_a_slow_download_shows_its_progress(on_the_hub, hub, capfd, monkeypatch):
    monkeypatch.setattr(sys.modules[utils.tqdm.__module__], "HF_HUB_DISABLE_PROGRESS_BARS", False)
    monkeypatch.setattr(downloads, "QUIET_SECONDS", 60)
    downloads.local_folder(on_the_hub, weights=False)
    assert not capfd.readouterr().err
    monkeypatch.setattr(downloads, "QUIET_SECONDS", 0)
    downloads.local_folder(on_the_hub)
    assert "Downloading" in capfd.readouterr().err
