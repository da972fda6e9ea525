import shutil

import pytest
from huggingface_hub import constants, hf_api
from loopback_hub import TOKEN, LoopbackHub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Points this process and its children at a loopback Hub, signed in."""
    server = LoopbackHub()
    settings = {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1", "HF_HOME": tmp_path / "home"}
    settings["HF_MODULES_CACHE"] = tmp_path / "modules"
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home/hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # it keeps its first endpoint
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def unchecked(monkeypatch):
    """Lists the checks that a push asks for without running them, since each starts two processes."""
    calls = []
    monkeypatch.setattr("triptych.push_to_hub.check", lambda target, **settings: calls.append((target, settings)))
    return calls


@pytest.fixture
def copy_of(tiny, tmp_path):
    return lambda name: shutil.copytree(tiny[name], tmp_path / name)
