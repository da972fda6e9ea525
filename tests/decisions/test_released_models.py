"""What becomes of a model folder that 0.1.0 made."""

import pytest
from release.examples import MIMIR, unpack
from support import ROOT
from transformers import pipeline

from triptych.decisions.calibration import _code

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    unpack("0.1.0", tmp_path)
    return tmp_path / MIMIR


def data(folder, name):
    return folder.parent / "data" / name


def classifies(folder):
    classify = pipeline("zero-shot-classification", model=str(folder), trust_remote_code=True)
    return sorted(classify("please help", candidate_labels=["a", "b"])["labels"]) == ["a", "b"]


def test_it_decides_nothing_until_it_is_calibrated_again(folder, cli):
    _, out, err = cli("mimir", "decide", folder, data(folder, "requests.csv"))
    assert '"decided"' not in out and '"deferred"' in out and "related rows as independent" in err
    code = {path.name: path.read_bytes() for path in folder.glob("*.py")}
    calibrate = ("mimir", "calibrate", folder, data(folder, "calibration.csv"), "--risk", 0.2)
    status, _, err = cli(*calibrate)
    assert status == 0 and "--overwrite replaces it" in err
    assert {path.name: path.read_bytes() for path in folder.glob("*.py")} == code
    _, out, err = cli("mimir", "decide", folder, data(folder, "requests.csv"))
    assert '"decided"' in out and "2065-03-15" in out and "independent" not in err

    assert cli(*calibrate, "--overwrite")[0] == 0
    assert _code(folder) == _code(ROOT / "mimir") and not (folder / "packing.py").exists() and classifies(folder)


def test_retraining_it_in_place_keeps_its_dates_and_serves_its_cards_tag(folder, cli):
    words = ("--from", folder, "--out", folder, "--max-steps", 1, "--holdout", 0, "--allow-forgetting")
    assert cli("mimir", "train", data(folder, "unseen.csv"), *words)[0] == 0
    assert "2065-03-15" in cli("mimir", "decide", folder, data(folder, "requests.csv"))[1]
    assert classifies(folder) and not (folder / "packing.py").exists()
