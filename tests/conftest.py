import os
import tempfile

# Before transformers is imported: remote code must not come from, or linger in, the user's cache.
MODULES_CACHE = tempfile.TemporaryDirectory(prefix="triptych-modules-")
os.environ["HF_MODULES_CACHE"] = MODULES_CACHE.name
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import onnxruntime themselves
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from more

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import settings  # noqa: E402

from triptych.initialising import initialise  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.accelerator.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny repository of each model, by its name on the command line. Copy one before changing it."""
    root = tmp_path_factory.mktemp("tiny")
    return {name: initialise(name, root / name, preset="tiny") for name in ("mimir", "dpr", "byte-mamba")}


@pytest.fixture
def cli(capsys):
    """Runs a command in this process; gives its exit status, output and error output."""
    from triptych.cli import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
