"""Imports point one way, and the commands start without the heavy libraries."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from support import ROOT, write_lines

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
MODEL_FOLDERS = ("mimir", "dpr", "byte_mamba")
OWN_FOLDER = {"decisions": "mimir", "retrieval": "dpr", "byte_lm": "byte_mamba"}
# A part may import only from the layers after its own. The three models' packages share a layer.
LAYERS = [
    {"__main__"},
    {"clone"},
    {"cli"},
    {"server"},
    {"push_to_hub"},
    {"initialising", "check_round_trip", "exporting"},
    {"catalog"},
    set(OWN_FOLDER),
    {"trainer", "runtimes", "logs"},
    {"hub"},
    {"files"},
    {"options"},
    {"__init__"},
    {"errors"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
# Every model folder has the same files for its precision. A calibration and an index digest weights in the same way.
SHARED_FROM_A_FOLDER = (
    "triptych.mimir.extra_precision",
    "triptych.mimir.pipeline_tasks.weights_digest",
    "triptych.dpr.processing_dpr.batches_by_length",
)


def imports(path):
    """Every dotted name that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def may_import(part, name):
    other = name.split(".")[1]
    if other in MODEL_FOLDERS:
        return part == "cli" or OWN_FOLDER.get(part) == other or name.startswith(SHARED_FROM_A_FOLDER)
    return other == part or DEPTH[other] > DEPTH[part]


def test_imports_point_one_way():
    wrong = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in (ROOT / "scripts").rglob("*.py")
        for name in imports(path)
        if name.startswith("triptych.") and not may_import(path.relative_to(ROOT).parts[1].removesuffix(".py"), name)
    ]
    assert not wrong


@pytest.mark.parametrize("folder", MODEL_FOLDERS)
def test_a_model_folder_imports_nothing_of_ours(folder):
    assert not [name for path in (ROOT / folder).glob("*.py") for name in imports(path) if name.startswith("triptych")]


def package_of(requirement):
    return re.sub("[_.]", "-", re.match(r"[\w.-]+", requirement)[0].lower())


def test_every_library_that_the_source_imports_is_declared():
    extras = [line for name, lines in EXTRAS.items() if name not in ("dev", "benchmarks") for line in lines]
    declared = set(map(package_of, [*PYPROJECT["project"]["dependencies"], *extras]))
    sources = [path for folder in ("scripts", *MODEL_FOLDERS) for path in (ROOT / folder).rglob("*.py")]
    modules = {name.partition(".")[0] for path in sources for name in imports(path)}
    providers = packages_distributions()
    libraries = modules - {*sys.stdlib_module_names, "triptych", "clone", "compression"}  # the last is in Python 3.14
    assert not [name for name in libraries if not declared & set(map(package_of, providers.get(name, [name])))]


def test_the_requirements_are_six_packages_at_the_bounds_of_pyproject():
    lines = re.findall(r"^[^#\s;]+", (ROOT / "requirements.txt").read_text(), re.MULTILINE)
    six = {"torch", "transformers", "huggingface-hub", "safetensors", "mamba-ssm", "pytest"}
    assert set(map(package_of, lines)) == six
    assert set(lines) <= {*PYPROJECT["project"]["dependencies"], *EXTRAS["cuda"], *EXTRAS["dev"]}


def test_the_wheel_lists_every_package():
    listed = PYPROJECT["tool"]["setuptools"]["packages"]
    found = [path.parent.relative_to(ROOT / "scripts").parts for path in (ROOT / "scripts").rglob("__init__.py")]
    assert {".".join(("triptych", *parts)) for parts in [*found, *zip(MODEL_FOLDERS)]} == set(listed)


def test_only_the_command_line_tunes_the_allocator():
    sources = [path for folder in ("scripts", *MODEL_FOLDERS) for path in (ROOT / folder).rglob("*.py")]
    assert [path.parent.name for path in sources if "mallopt" in path.read_text(encoding="utf-8")] == ["cli"]


def test_help_imports_no_heavy_library():
    program = "import sys; from triptych.cli import build_parser; build_parser(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60).stdout.split()
    assert "argparse" in loaded
    assert not {"torch", "transformers", "numpy", "scipy", "pyarrow", "huggingface_hub"} & set(loaded)


@pytest.mark.slow
def test_a_search_starts_without_what_only_other_commands_need(tiny, cli, tmp_path):
    corpus = write_lines(tmp_path / "corpus.jsonl", [{"text": "Bees make honey."}])
    assert cli("dpr", "index", tiny["dpr"], corpus, "--out", tmp_path / "index")[0] == 0
    program = (
        "import gc, sys; from triptych.cli import main; main(['dpr', 'search', sys.argv[1], 'honey']); "
        "print(gc.isenabled(), gc.get_freeze_count(), *sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "index"], capture_output=True, text=True, timeout=90
    )
    is_collecting, frozen, *loaded = done.stdout.splitlines()[-1].split()
    assert "Bees" in done.stdout and is_collecting == "True" and int(frozen) > 10_000
    assert not {"faiss", "onnx", "openvino", "matplotlib", "torch", "transformers", "huggingface_hub"} & set(loaded)


@pytest.mark.parametrize(
    ("script", "command"), [("initialising", "init"), ("push_to_hub", "push"), ("check_round_trip", "check")]
)
def test_the_named_scripts_run_in_a_clone_with_only_the_requirements(script, command, tmp_path):
    for folder in ("scripts", *MODEL_FOLDERS):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    # -S leaves out the hook that makes this checkout importable as `triptych`. The libraries are put back by path.
    libraries = ":".join(entry for entry in sys.path if entry.endswith("site-packages"))

    def run(*words):
        settings = {"cwd": tmp_path, "env": {"PYTHONPATH": libraries}, "capture_output": True, "text": True}
        return subprocess.run([sys.executable, "-S", *words], timeout=60, **settings)

    assert "No module named 'triptych'" in run("-c", "import triptych").stderr
    done = run(f"scripts/{script}.py", "--help")
    assert done.returncode == 0 and f"usage: triptych {command}" in done.stdout, done.stderr
