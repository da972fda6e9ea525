import sys
from importlib.metadata import packages_distributions

import pytest
from support import edit_json, edit_weights
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from triptych.catalog import KINDS
from triptych.hub.round_trip_probe import python_examples
from triptych.push_to_hub import push


def rename_a_tensor(folder):
    edit_weights(folder, lambda tensors: {name.replace("lm_head", "output_head"): t for name, t in tensors.items()})


def break_the_card(folder):
    card = folder / "README.md"
    card.write_text(card.read_text().replace("output.closes", "output.pools"))


def import_our_package(folder):
    path = folder / "configuration_byte_mamba.py"
    path.write_text(path.read_text() + '\n__import__("triptych")\n')


def misstate_the_dtype(folder):
    edit_json(folder / "config.json", dtype="bfloat16")


def name_another_pipeline(folder):
    card = folder / "README.md"
    card.write_text(card.read_text().replace("pipeline_tag: text-generation", "pipeline_tag: fill-mask"))


def cut_the_weights(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda folder: (folder / "extra_precision.py").unlink(), "extra_precision.py is missing"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda folder: (folder / "tokenizer_config.json").unlink(), "tokenizer_config.json is missing"),
        (cut_the_weights, "model.safetensors is missing, cut short"),
        pytest.param(rename_a_tensor, "lm_head.weight", marks=pytest.mark.slow),
        pytest.param(break_the_card, "README.md, Python example 2", marks=pytest.mark.slow),
        pytest.param(name_another_pipeline, "pipeline_tag fill-mask", marks=pytest.mark.slow),
        pytest.param(import_our_package, "configuration_byte_mamba.py", marks=pytest.mark.slow),
        pytest.param(misstate_the_dtype, "from torch.float32", marks=pytest.mark.slow),
    ],
)
def test_check_names_the_fault(damage, named, copy_of, cli):
    folder = copy_of("byte-mamba")
    damage(folder)
    status, _, err = cli("check", folder)
    assert status == 1 and named in err


@pytest.mark.slow
def test_a_commit_is_checked_as_it_was_whatever_came_after(hub, unchecked, tiny, cli):
    commit = push(tiny["dpr"], "team/model").commit
    repository = hub.repositories["team/model"]
    repository.commit("main", {name: data for name, data in repository.files().items() if name != "extra_precision.py"})
    status, out, err = cli("check", "team/model", "--revision", commit, "--trust-remote-code")
    examples = python_examples((tiny["dpr"] / "README.md").read_text(encoding="utf-8"))
    assert status == 0 and examples and f"card examples run: {len(examples)}" in out, err
    status, _, err = cli("check", "team/model", "--trust-remote-code")
    assert status == 1 and "extra_precision.py" in err


@pytest.mark.slow
def test_a_classifier_is_checked_with_its_head(tiny, cli, tmp_path):
    for auto_class in (AutoModelForSequenceClassification, AutoTokenizer):
        auto_class.from_pretrained(tiny["byte-mamba"], trust_remote_code=True).save_pretrained(tmp_path)
    status, _, err = cli("check", tmp_path)
    assert status == 0, err


def test_no_file_of_a_model_folder_hides_a_module(tiny):
    """Python looks in the working directory first, and `from_pretrained(".")` is run inside the folder."""
    from transformers.dependency_versions_table import deps

    optional = {name.replace("-", "_") for name in deps}  # transformers imports these wherever they are installed
    modules = {*sys.stdlib_module_names, *packages_distributions(), *optional}
    folders = [*tiny.values(), *(kind.source for kind in KINDS.values())]
    assert "kernels" in modules and not modules & {path.stem for folder in folders for path in folder.glob("*.py")}
