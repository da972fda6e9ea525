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


@pytest.fixture(params=["cpu", pytest.param("accelerator", marks=pytest.mark.gpu)])
def each_device(request):
    """A device test runs on the CPU too, so that it stays right where there is no GPU."""
    return "cpu" if request.param == "cpu" else torch.accelerator.current_accelerator().type


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.accelerator.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny repository of each model, by its name on the command line. Copy one before changing it."""
    root = tmp_path_factory.mktemp("tiny")
    return {name: initialise(name, root / name, preset="tiny") for name in ("mimir", "dpr", "byte-mamba")}


@pytest.fixture(scope="session")
def tiny_match(tmp_path_factory):
    """A tiny MIMIR with the match path, as the default preset has it. It has learned no task."""
    from triptych.decisions.kind import MIMIR
    from triptych.decisions.presets import build
    from triptych.hub import checkpoints

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("match")
    checkpoints.save(MIMIR, build("tiny", match_path=True), folder, "match")
    return folder


@pytest.fixture
def cli(capsys):
    """Runs a command in this process; gives its exit status, output and error output."""
    from triptych.cli import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
