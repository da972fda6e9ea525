import shutil
import tarfile

import pytest
from release.observations import ARCHIVE, RESULTS
from support import read_json


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """All that the release stored. A test that changes any of it takes `scratch` instead."""
    root = tmp_path_factory.mktemp("released")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(root, filter="data")
    return root


@pytest.fixture
def scratch(released, tmp_path):
    return shutil.copytree(released, tmp_path / "released")


@pytest.fixture(scope="session")
def recorded():
    """The results that the release's own code got."""
    return read_json(RESULTS)
