import os
import re
import runpy
import tempfile
from importlib.util import find_spec

from loopback_only import guard

# Before transformers is imported: remote code must not come from, or linger in, the user's cache.
MODULES_CACHE = tempfile.TemporaryDirectory(prefix="triptych-modules-")
os.environ["HF_MODULES_CACHE"] = MODULES_CACHE.name
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report its use
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import onnxruntime themselves
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from more

os.environ["HF_HUB_DISABLE_XET"] = "1"  # it opens its sockets from Rust, where the guard cannot see them
guard.watch_this_test_run()

import pytest  # noqa: E402
import torch  # noqa: E402
from support import ROOT  # noqa: E402

if not find_spec("triptych"):  # a clone with only requirements.txt
    runpy.run_path(str(ROOT / "scripts" / "clone.py"))["import_as_installed"]()

from triptych.initialising import initialise  # noqa: E402


def pytest_addoption(parser, pluginmanager):
    if not pluginmanager.has_plugin("xdist"):
        for flag in ("--numprocesses", "--maxprocesses", "--dist"):  # pyproject.toml passes these
            parser.addoption(flag, help="has no effect without pytest-xdist")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Fails a test that reached beyond loopback, even if the error was caught, or was raised in another process."""
    report = yield
    if refused := guard.take_refusals():
        report.outcome, report.longrepr = "failed", f"{refused}{report.longrepr or ''}"
    return report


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


@pytest.fixture(scope="session")
def tiny_t5(tmp_path_factory):
    """A random T5 checkpoint that reads bytes, to serve as a reader."""
    from transformers import T5Config, T5ForConditionalGeneration

    from triptych.hub.encoders import offline_tokenizer

    torch.manual_seed(0)
    folder, tokenizer = tmp_path_factory.mktemp("t5"), offline_tokenizer()
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
    T5ForConditionalGeneration(T5Config(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_reading(tiny_t5, tmp_path_factory):
    """A tiny MIMIR with the match path and a reader."""
    return initialise("mimir", tmp_path_factory.mktemp("reading") / "model", preset="tiny", reader=str(tiny_t5))


@pytest.fixture
def keyword_reader(monkeypatch):
    """Gives the reader a mind: it likes the options that its context holds, and says yes to a quoted word in there.

    The fixture is the list of prompts that it has read.
    """
    seen = []

    def scores(prompt):
        context, _, asked = prompt.text.rpartition("\nHypothesis:" if "Hypothesis:" in prompt.text else "\n\n")
        if "yes" not in prompt.answers:
            return [100.0 * (answer in context) for answer in prompt.answers]
        holds = "".join(re.findall('"(.+?)"', asked)[-1:]) in context
        return [0.0 if "N/A" in context else 10.0 * (answer == ("yes" if holds else "no")) for answer in prompt.answers]

    def forward(_, prompts):
        seen.extend(prompts)
        return [torch.tensor(scores(prompt)) for prompt in prompts]

    monkeypatch.setattr("triptych.mimir.extra_reader.Reader.forward", forward)
    return seen


@pytest.fixture
def cli(capsys):
    """Runs a command in this process; gives its exit status, output and error output."""
    from triptych.cli import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
