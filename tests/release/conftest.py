import shutil
from functools import cache

import pytest
from release.examples import HERE, RELEASES, unpack
from support import read_json


@pytest.fixture(params=RELEASES)
def release(request):
    """Every release in turn. A test of one release only sets this with `parametrize`."""
    return request.param


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    return cache(lambda release: unpack(release, tmp_path_factory.mktemp("released")))


@pytest.fixture
def stored(release, unpacked):
    """All that the release stored. A test that changes any of it takes `scratch` instead."""
    return unpacked(release)


@pytest.fixture
def scratch(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "released")


@pytest.fixture
def recorded(release):
    """The results that the release's own code got."""
    return read_json(HERE / f"{release}.json")
