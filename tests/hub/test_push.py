import itertools
import multiprocessing
import shutil
import signal
import subprocess
import sys
import time
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch
from loopback_hub import TOKEN, Refusal, Repository
from support import ROOT
from transformers import AutoModel, AutoTokenizer, Trainer, TrainingArguments

from triptych.check_round_trip import check
from triptych.hub.published_files import RECORD
from triptych.push_to_hub import push

MODELS = ["mimir", "dpr", "byte-mamba"]


def same_weights(one, other):
    first, second = (AutoModel.from_pretrained(name, trust_remote_code=True).state_dict() for name in (one, other))
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def with_an_old_helper(source, tmp_path):
    """The model as an earlier version might have had it: with a file of code that is now gone."""
    folder = shutil.copytree(source, tmp_path / "earlier")
    (folder / "old_helper.py").write_text("OLD = 1\n")
    modeling = folder / "modeling_dpr.py"
    modeling.write_text(modeling.read_text() + "from .old_helper import OLD\n")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_a_private_push_is_one_checked_commit_that_loads_by_repo_id(model, hub, tiny, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(tiny[model], Path("team/model"))  # a folder may have the name of its repository
    (folder / "notes.txt").write_text("not for publishing")
    (folder / "scratch.py").write_text("secret = 1")
    if model != "dpr":  # each check starts two processes, and that of the commit covers that of the folder
        monkeypatch.setattr("triptych.push_to_hub.check", lambda target, **hub: check(target, **hub) if hub else "")
    status, out, err = cli("push", folder, "team/model")
    assert status == 0, err
    repository = hub.repositories["team/model"]
    assert repository.private and len(repository.commits) == 2
    assert not {"notes.txt", "scratch.py", ".triptych.json"} & repository.files().keys()
    assert b'repo = "team/model"' in repository.files()["README.md"]
    assert f"team/model at {repository.branches['main'][:10]}" in err
    assert TOKEN not in out + err
    assert same_weights("team/model", folder.rename("moved"))


@pytest.mark.slow
def test_shards_pushed_over_a_single_file_leave_no_old_weights_or_code(hub, unchecked, tiny, copy_of, tmp_path):
    push(with_an_old_helper(tiny["dpr"], tmp_path), "team/model")
    repository = hub.repositories["team/model"]
    repository.commit("main", repository.files() | {"paper.pdf": b"kept"})
    folder = copy_of("dpr")
    model = AutoModel.from_pretrained(tiny["dpr"], trust_remote_code=True)
    torch.nn.init.normal_(model.question_encoder.embeddings.word_embeddings.weight)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="60KB")
    assert push(folder, "team/model").removed == ["model.safetensors", "old_helper.py"]
    assert {"model.safetensors.index.json", "paper.pdf"} <= repository.files().keys()
    assert "model.safetensors" not in repository.files()
    assert same_weights("team/model", folder) and not same_weights("team/model", tiny["dpr"])


@pytest.mark.parametrize("code_only", [False, True])
@pytest.mark.parametrize("recorded", [True, False], ids=["recorded", "inferred"])
def test_a_users_own_files_stay(code_only, recorded, hub, unchecked, tiny, tmp_path):
    push(with_an_old_helper(tiny["dpr"], tmp_path), "team/model")
    repository = hub.repositories["team/model"]
    theirs = dict.fromkeys(("handler.py", "LICENSE", "pytorch_model.bin", "model_q4.safetensors"), b"theirs")
    repository.commit("main", {n: data for n, data in repository.files().items() if recorded or n != RECORD} | theirs)
    assert push(tiny["dpr"], "team/model", code_only=code_only).removed == ["old_helper.py"]
    assert theirs.items() <= repository.files().items()
    assert {"modeling_dpr.py", "modules.json"} <= set(push(tiny["mimir"], "team/model").removed)
    assert theirs.items() <= repository.files().items()


def test_an_earlier_models_licence_goes_unless_the_user_has_rewritten_it(hub, unchecked, tiny, copy_of, cli):
    licensed = copy_of("dpr")
    for name in ("LICENSE", "NOTICE"):
        (licensed / name).write_text("the encoder's terms")
    push(licensed, "team/model")
    assert push(tiny["dpr"], "team/model", code_only=True).removed == []
    repository = hub.repositories["team/model"]
    repository.commit("main", repository.files() | {"NOTICE": b"our own"})
    status, out, err = cli("push", tiny["dpr"], "team/model")
    assert status == 0 and "remove  LICENSE" in out and "keeps its NOTICE" in err
    assert "LICENSE" not in repository.files() and repository.files()["NOTICE"] == b"our own"


def test_weights_of_another_model_are_neither_removed_nor_left_to_load(hub, unchecked, tiny):
    hub.repositories["team/model"] = repository = Repository(private=True)
    repository.commit("main", {"config.json": b'{"model_type": "bert"}', "model.safetensors.index.json": b"{}"})
    with pytest.raises(ValueError, match=r"model\.safetensors\.index\.json that no push wrote"):
        push(tiny["dpr"], "team/model")
    assert len(repository.commits) == 1


def test_a_dry_run_has_the_hub_validate_the_card(hub, unchecked, tiny, cli):
    def refuse(request):
        if "validate-yaml" in request:
            raise Refusal(400, error="dataset.name is not allowed to be empty")

    hub.before = refuse
    status, _, err = cli("push", tiny["dpr"], "team/model", "--dry-run")
    assert status == 1 and "README.md" in err and "dataset.name" in err


def test_a_dry_run_validates_the_card_that_a_push_sends(hub, unchecked, tiny):
    push(tiny["dpr"], "team/model", dry_run=True)
    (validated,) = hub.validated
    push(tiny["dpr"], "team/model")
    assert validated.encode() == hub.repositories["team/model"].files()["README.md"]


def test_code_only_leaves_all_but_the_code(hub, unchecked, copy_of):
    folder = copy_of("dpr")
    push(folder, "team/model")
    before = hub.repositories["team/model"].files()
    (folder / "extra_precision.py").write_text((folder / "extra_precision.py").read_text() + "# refreshed\n")
    (folder / "model.safetensors").unlink()
    report = push(folder, "team/model", code_only=True)
    after = hub.repositories["team/model"].files()
    assert [name for name in before | after if before.get(name) != after.get(name)] == ["extra_precision.py"]
    assert unchecked[-1] == ("team/model", {"revision": report.commit, "trust_remote_code": True})
    with pytest.raises(ValueError, match="holds a model of type 'dpr_dual'"):
        push(ROOT / "mimir", "team/model", code_only=True)


def test_dry_run_branch_and_visibility(hub, unchecked, tiny, cli):
    status, out, _ = cli("push", tiny["dpr"], "model", "--dry-run")
    assert status == 0 and "send  model.safetensors" in out and not hub.repositories and len(unchecked) == 1
    assert cli("push", tiny["dpr"], "model", "--public", "--revision", "trial")[0] == 0
    repository = hub.repositories["team/model"]
    assert not repository.private and "config.json" in repository.files("trial").keys() - repository.files()
    assert cli("push", tiny["mimir"], "model", "--revision", "trial")[0] == 0
    status, _, err = cli("push", tiny["dpr"], "model", "--private")
    assert status == 1 and "is public" in err


def test_a_push_does_not_land_on_a_commit_that_it_did_not_see(hub, unchecked, tiny, cli):
    def overtake(request):
        if "/commit/" in request:
            hub.repositories["team/model"].commit("main", {"theirs.txt": b""})

    hub.before = overtake
    status, _, err = cli("push", tiny["dpr"], "team/model")
    assert status == 1 and "412" in err
    assert list(hub.repositories["team/model"].files()) == ["theirs.txt"]


def test_a_folder_that_fails_its_check_is_not_sent(hub, copy_of, cli):
    folder = copy_of("dpr")
    (folder / "extra_precision.py").unlink()
    status, _, err = cli("push", folder, "team/model")
    assert status == 1 and "extra_precision.py" in err and not hub.repositories


@pytest.mark.parametrize("stage", ["GET /api/models", "PUT /lfs", "/commit/"])
@pytest.mark.parametrize("fault", [401, 403, 429, 500, "dropped"])
def test_a_failing_hub_gives_one_line_and_no_half_published_model(stage, fault, hub, unchecked, tiny, cli, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)  # the client backs off between its tries
    push(tiny["dpr"], "team/model")
    before = hub.repositories["team/model"].files()

    def fail(request):
        if stage in request:
            raise ConnectionAbortedError if fault == "dropped" else Refusal(fault)

    hub.before = fail
    status, out, err = cli("push", tiny["mimir"], "team/model")
    *checked, message = err.splitlines()
    assert len(checked) == (not stage.startswith("GET"))  # the folder's check reports before anything is sent
    assert status == 1 and message.startswith("triptych: ") and TOKEN not in out + err
    assert hub.repositories["team/model"].files() == before


@pytest.mark.slow
def test_a_push_killed_at_any_request_leaves_a_whole_model(hub, unchecked, tiny):
    push(tiny["dpr"], "team/model")
    before = hub.repositories["team/model"].files()
    for moment in itertools.count():
        requests = itertools.count()
        child = multiprocessing.get_context("fork").Process(target=push, args=(tiny["mimir"], "team/model"))

        def kill(_, child=child, requests=requests, moment=moment):
            if next(requests) == moment:
                child.kill()
                raise ConnectionAbortedError

        hub.before = kill
        child.start()
        child.join(60)
        if child.exitcode != -signal.SIGKILL:
            break
        assert hub.repositories["team/model"].files() == before
    assert moment >= 3 and child.exitcode == 0
    assert hub.repositories["team/model"].files()["config.json"] == (tiny["mimir"] / "config.json").read_bytes()


def test_a_stalled_hub_is_given_up_on(hub, unchecked, tiny, cli, monkeypatch):
    monkeypatch.setattr("triptych.push_to_hub.REQUEST_SECONDS", 0.1)
    hub.before = lambda _: time.sleep(0.5)
    status, _, err = cli("push", tiny["dpr"], "team/model")
    assert status == 1 and "did not answer" in err


def test_a_missing_model_is_named(hub, cli, tmp_path):
    status, _, err = cli("init", "dpr", tmp_path / "out", "--encoder", "team/absent")
    assert status == 1 and "team/absent" in err and len(err.splitlines()) == 1


@pytest.mark.slow
def test_the_models_own_push_to_hub_gives_repositories_that_load(hub, tiny, tmp_path):
    for name, folder in tiny.items():
        AutoModel.from_pretrained(folder, trust_remote_code=True).push_to_hub(f"team/{name}")
    program = (
        "import sys; sys.modules['triptych'] = None\n"
        "from transformers import AutoModel\n"
        f"for name in {MODELS}:\n"
        "    print(AutoModel.from_pretrained('team/' + name, trust_remote_code=True).config.model_type)"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["mimir", "dpr_dual", "byte_mamba"], done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_trainers_push_to_hub_gives_a_repository_that_loads(name, hub, unchecked, tiny, tmp_path):
    pytest.importorskip("accelerate")
    push(tiny[name], "team/base")
    model = AutoModel.from_pretrained("team/base", trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained("team/base", trust_remote_code=True)
    arguments = TrainingArguments(tmp_path / "run", push_to_hub=True, hub_model_id="team/tuned", use_cpu=True)
    Trainer(model, arguments, processing_class=tokenizer).push_to_hub()
    files = hub.repositories["team/tuned"].files()
    assert {path.name for path in tiny[name].glob("*.py")} | {"tokenizer.json"} <= files.keys()
    assert b"base_model: team/base" in files["README.md"] and same_weights("team/tuned", tiny[name])


@pytest.mark.slow
@pytest.mark.skipif(any(distributions(name="triptych")), reason="is for an environment with only requirements.txt")
def test_the_scripts_fill_check_and_push_a_folder_of_a_clone(hub, tiny, tmp_path):
    for folder in ("scripts", "mimir", "dpr", "byte_mamba"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.safetensors*", "tok*.json"))
    shutil.copy(tiny["byte-mamba"] / "config.json", tmp_path / "byte_mamba")  # the published sizes take 5 GB

    def run(script, *arguments):
        command = [sys.executable, f"scripts/{script}.py", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        return done.returncode, done.stdout + done.stderr

    status, said = run("check_round_trip", "byte_mamba")
    assert status == 1 and "initialising.py" in said and "Traceback" not in said
    assert run("initialising", "byte-mamba") == (0, "Wrote byte_mamba\n")
    status, said = run("push_to_hub", "byte_mamba", "team/model")
    assert status == 0 and said.count("all outputs came back the same") == 2, said
    assert same_weights("team/model", tmp_path / "byte_mamba")
