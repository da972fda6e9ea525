import pytest
from support import edit_json, edit_weights

from triptych.push_to_hub import push


def rename_a_tensor(folder):
    edit_weights(folder, lambda tensors: {name.replace("lm_head", "output_head"): t for name, t in tensors.items()})


def break_the_card(folder):
    card = folder / "README.md"
    card.write_text(card.read_text().replace("output.closes", "output.pools"))


def import_our_package(folder):
    path = folder / "precision.py"
    path.write_text(path.read_text() + '\n__import__("triptych")\n')


def misstate_the_dtype(folder):
    edit_json(folder / "config.json", dtype="bfloat16")


def cut_the_weights(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda folder: (folder / "precision.py").unlink(), "precision.py is missing"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (cut_the_weights, "model.safetensors is missing, cut short"),
        pytest.param(rename_a_tensor, "lm_head.weight", marks=pytest.mark.slow),
        pytest.param(break_the_card, "README.md, Python example 2", marks=pytest.mark.slow),
        pytest.param(import_our_package, "precision.py", marks=pytest.mark.slow),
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
    repository.commit("main", {name: data for name, data in repository.files().items() if name != "precision.py"})
    status, out, err = cli("check", "team/model", "--revision", commit, "--trust-remote-code")
    assert status == 0 and "card examples run: 1" in out, err
    status, _, err = cli("check", "team/model", "--trust-remote-code")
    assert status == 1 and "precision.py" in err
