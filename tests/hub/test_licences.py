import shutil

import pytest
from huggingface_hub import ModelCard
from loopback_hub import Repository

from triptych.catalog import MIMIR
from triptych.hub import checkpoints
from triptych.hub.cards import with_repo
from triptych.hub.licences import combined, licence_texts, parts_of
from triptych.initialising import initialise
from triptych.push_to_hub import push


def metadata(card):
    return ModelCard(card.decode() if isinstance(card, bytes) else card).data


def saved(checkpoint, folder):
    folder.mkdir()
    checkpoints.save(MIMIR, checkpoint, folder, folder.name)
    return metadata((folder / "README.md").read_bytes()), sorted(path.name for path in folder.glob("[LN]*"))


@pytest.fixture
def reading(hub, tiny_t5, tmp_path):
    """A model whose reader comes from the Hub, under a non-commercial licence."""
    files = {path.name: path.read_bytes() for path in tiny_t5.iterdir()}
    terms = {"README.md": b"---\nlicense: cc-by-nc-4.0\n---\n", "LICENSE": b"No selling.", "NOTICE": b"By the team."}
    hub.repositories["team/reader"] = Repository(private=False)
    hub.repositories["team/reader"].commit("main", files | terms)
    return initialise("mimir", tmp_path / "reading", preset="tiny", reader="team/reader")


def test_a_readers_licence_comes_and_goes_with_it(reading, hub, unchecked, tmp_path):
    push(reading, "team/model")
    files = hub.repositories["team/model"].files()
    assert (files["LICENSE-of-reader"], files["NOTICE-of-reader"]) == (b"No selling.", b"By the team.")
    assert b"Its reader is team/reader, under cc-by-nc-4.0." in files["README.md"]

    checkpoint = checkpoints.load(MIMIR, shutil.copytree(reading, tmp_path / "copy"))
    data, names = saved(checkpoint, tmp_path / "again")
    assert (data.license, data.base_model) == ("cc-by-nc-4.0", "team/reader")
    assert names == ["LICENSE-of-reader", "NOTICE-of-reader"]

    checkpoint.model.set_reader(None)
    data, names = saved(checkpoint, tmp_path / "without")
    assert (data.license, data.base_model, names) == ("apache-2.0", None, [])


def test_a_model_that_goes_back_to_its_repository_is_not_its_own_base(reading, hub, unchecked, tmp_path):
    push(reading, "team/model")
    saved(checkpoints.load(MIMIR, "team/model", to_train=True), tmp_path / "tuned")
    for repo_id, bases in {"team/model": "team/reader", "team/other": ["team/model", "team/reader"]}.items():
        push(tmp_path / "tuned", repo_id)
        assert metadata(hub.repositories[repo_id].files()["README.md"]).base_model == bases


@pytest.mark.parametrize("entry", ["Team/Model", "[team/model]", "\n  - team/model"])
def test_only_the_base_model_loses_the_repositorys_name(entry):
    data = metadata(with_repo(f"---\nbase_model: {entry}\ndatasets:\n- team/model\n---\nText\n", "team/model"))
    assert data.to_dict() == {"datasets": ["team/model"]}


@pytest.mark.parametrize(
    ("own", "parts", "whole"),
    [
        ("apache-2.0", ["mit"], {"license": "apache-2.0"}),
        ("gemma", ["mit", "gemma"], {"license": "gemma"}),
        ("mit", ["unknown"], {"license": "unknown"}),
        ("gemma", ["cc-by-nc-4.0"], {"license": "other", "license_name": "gemma-and-cc-by-nc-4.0"}),
    ],
)
def test_the_whole_is_under_its_strictest_licences(own, parts, whole):
    assert combined({"license": own}, [{"licence": name} for name in parts]) == whole


def test_parts_may_nest_and_name_no_file_outside_the_folder():
    judge = {"name": "b", "licence": "mit", "terms": {"../LICENSE": "text"}}
    tasks = {"task": {"name": "a column", "licence": "another column"}}
    parts = parts_of({"reader": {"name": "a", "licence": "mit", "judge": judge}, "tasks": tasks})
    assert list(parts) == ["reader", "judge"] and licence_texts(parts) == {"---LICENSE-of-judge": "text"}
