"""What becomes of a model folder that the first release made."""

import tarfile

import pytest
from release.observations import ARCHIVE, MIMIR
from support import read_json
from transformers import pipeline

from triptych.decisions.kind import MIMIR as KIND
from triptych.decisions.saved_folder import FIRST_RELEASE
from triptych.hub.repository import code_files

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / MIMIR


def data(folder, name):
    return folder.parent / "data" / name


def classifies(folder):
    classify = pipeline("zero-shot-classification", model=str(folder), trust_remote_code=True)
    return sorted(classify("please help", candidate_labels=["a", "b"])["labels"]) == ["a", "b"]


def test_its_calibration_comes_with_a_caveat_until_it_is_redone(folder, cli):
    assert "treated related rows as independent" in cli("mimir", "decide", folder, data(folder, "requests.csv"))[2]
    assert cli("mimir", "calibrate", folder, data(folder, "calibration.csv"), "--risk", 0.2)[0] == 0
    assert "independent" not in cli("mimir", "decide", folder, data(folder, "requests.csv"))[2]
    assert "dates" not in read_json(folder / "config.json")["tasks"]["team"]["columns"]

    assert sorted(path.name for path in folder.glob("*.py")) == [path.name for path in code_files(KIND.source, KIND)]
    assert classifies(folder)


def test_calibrating_leaves_code_that_the_user_edited(folder, cli):
    (folder / "answers.py").write_text((folder / "answers.py").read_text() + "# mine\n")
    before = {name: (folder / name).read_bytes() for name in FIRST_RELEASE}
    status, _, err = cli("mimir", "calibrate", folder, data(folder, "calibration.csv"), "--risk", 0.2)
    assert status == 0 and "answers.py has been edited" in err
    assert {path.name: path.read_bytes() for path in folder.glob("*.py")} == before


def test_retraining_it_in_place_keeps_its_dates_and_serves_its_cards_tag(folder, cli):
    words = ("--from", folder, "--out", folder, "--max-steps", 1, "--holdout", 0)
    assert cli("mimir", "train", data(folder, "unseen.csv"), *words)[0] == 0
    assert "2065-03-15" in cli("mimir", "decide", folder, data(folder, "requests.csv"))[1]
    assert classifies(folder) and not (folder / "packing.py").exists()
