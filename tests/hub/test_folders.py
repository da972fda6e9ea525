"""What someone who passes trust_remote_code=True downloads, and what of it runs."""

import json
import re
import subprocess
import sys

import pytest
import torch
from loopback_hub import Refusal, Repository
from support import read_json
from transformers import AutoModel, AutoTokenizer
from transformers.dynamic_module_utils import get_relative_import_files, get_relative_imports

from triptych.catalog import KINDS

MOST_FILES = {"mimir": 14, "byte-mamba": 10, "dpr": 7}
EACH_KIND = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def modules(kind):
    return {path.stem for path in kind.source.glob("*.py")} - {"__init__"}


def design(fields):
    """Without what saving adds."""
    kept = fields.keys() - {"architectures", "dtype", "transformers_version"}
    return {name: design(fields[name]) if isinstance(fields[name], dict) else fields[name] for name in kept}


@EACH_KIND
def test_a_folder_has_few_files_and_each_entry_names_all_that_it_needs(kind):
    assert len(list(kind.source.glob("*.py"))) <= MOST_FILES[kind.name]
    entries = set(re.findall(r'"(\w+)\.[A-Z]\w+"', (kind.source / "config.json").read_text()))
    assert kind.modeling_file.removesuffix(".py") in entries
    for entry in entries | (modules(kind) & {"sentence_module"}):
        path = kind.source / f"{entry}.py"
        needed = {re.search(r"(\w+)\.py$", name)[1] for name in get_relative_import_files(path)}
        assert needed - {entry} == set(get_relative_imports(path)), entry
        assert not entry.startswith("modeling") or needed | {entry} == modules(kind)


@pytest.mark.slow
def test_loading_a_published_design_runs_no_addition(tiny):
    program = (
        "import json, sys; from transformers import AutoModel; "
        "[AutoModel.from_pretrained(folder, trust_remote_code=True) for folder in sys.argv[1:]]; "
        "print(json.dumps([name.split('.')[3] for name in sys.modules if name.startswith('transformers_modules.') "
        "and name.count('.') == 3]))"
    )
    ran = json.loads(subprocess.check_output([sys.executable, "-c", program, *tiny.values()], timeout=120))
    expected = {f"{role}_{kind.folder}" for kind in KINDS.values() for role in ("configuration", "modeling")}
    assert set(ran) == expected | {"processing_dpr", "generation_byte_mamba"}


@pytest.mark.slow
@EACH_KIND
def test_a_first_load_that_failed_at_any_file_works_when_it_is_repeated(kind, tiny, hub):
    files = {path.name: path.read_bytes() for path in tiny[kind.name].iterdir() if path.is_file()}
    for failing in ["config.json", "model.safetensors", *(f"{name}.py" for name in sorted(modules(kind)))]:
        name = f"team/{kind.folder}-{failing.partition('.')[0]}"
        hub.repositories[name] = Repository(private=False)
        hub.repositories[name].commit("main", files)

        def refuse(request, failing=failing):
            if request.startswith("GET") and request.endswith(f"/{failing}"):
                raise Refusal(400)

        hub.before = refuse
        with pytest.raises(OSError):
            AutoModel.from_pretrained(name, trust_remote_code=True)
        del hub.before
        assert AutoModel.from_pretrained(name, trust_remote_code=True).config.model_type == kind.model_type


@EACH_KIND
def test_the_folders_config_is_the_release_presets(kind, tiny, monkeypatch):
    package = kind.__module__.rpartition(".")[0]
    tokenizer = AutoTokenizer.from_pretrained(tiny[kind.name], trust_remote_code=True)
    monkeypatch.setattr(f"{package}.presets.release_tokenizer", lambda: tokenizer, raising=False)
    with torch.device("meta"):
        built = kind.build("release", None).model.config
    stored = type(built).from_dict(read_json(kind.source / "config.json"))
    assert design(stored.to_dict()) == design(built.to_dict())
