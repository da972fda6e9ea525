"""Python looks for a module in the working directory first, and that may be a model's folder."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support import ROOT

from triptych.catalog import KINDS

NAMES = {path.stem for kind in KINDS.values() for path in (ROOT / kind.folder).glob("*.py")} - {"__init__"}
# An import, or a question whether a package is there: a library asks that about packages which are not installed.
MENTION = re.compile(rb"""(?:\n *import |\n *from (?=[\w.]+ import )|(?:find_spec|import_module|_available)\(")(\w+)""")
LIBRARIES = ("accelerate", "huggingface_hub", "numpy", "peft", "safetensors", "sentence_transformers", "tokenizers")


@pytest.mark.slow
def test_no_file_is_named_like_a_module_that_the_libraries_look_for():
    """hub/test_check.py compares the names with the standard and the installed modules."""
    folders = [Path(torch.__file__).parent, Path(transformers.__file__).parent]
    folders += [folders[1].with_name(name) for name in LIBRARIES]
    sources = (path.read_bytes() for folder in folders for path in folder.rglob("*.py"))
    mentioned = {name.decode() for source in sources for name in MENTION.findall(source)}
    assert (NAMES | {"kernels"}) & mentioned == {"kernels"}


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_a_model_loads_from_inside_its_folder(tiny, name):
    program = "from transformers import AutoModel; print(type(AutoModel.from_pretrained('.', trust_remote_code=True)))"
    done = subprocess.run([sys.executable, "-B", "-c", program], cwd=tiny[name], capture_output=True, text=True)
    assert done.returncode == 0 and f".modeling_{KINDS[name].folder}." in done.stdout, done.stderr
