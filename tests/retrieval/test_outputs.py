"""Reruns onto existing outputs, and the modes of an index's files."""

import pytest

from triptych.retrieval.searching import Index


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("command", "flag"), [("mine", "--out"), ("eval", "--run")])
def test_a_file_is_replaced_only_with_overwrite(command, flag, tiny, beir, cli, tmp_path):
    (out := tmp_path / "out").write_text("my edits")
    status, _, err = cli("dpr", command, tmp_path / "no-model", beir, flag, out)  # so it is checked before the work
    assert status == 1 and "--overwrite" in err and out.read_text() == "my edits"
    assert cli("dpr", command, tiny["dpr"], beir, flag, out, "--overwrite")[0] == 0
    assert out.read_text().count("\n") >= 12


@pytest.mark.slow
def test_a_model_is_replaced_only_with_overwrite_or_by_training_it_further(tiny, beir, cli, tmp_path):
    out, absent = tmp_path / "out", tmp_path / "absent"
    train = ("dpr", "train", beir, "--out", out, "--max-steps", 1)
    assert cli(*train, "--from", tiny["dpr"])[0] == 0
    trained = contents(out)
    for command in (
        (*train, "--from", tiny["dpr"]),
        ("dpr", "adapt", tiny["dpr"], beir, "--out", out),
        ("dpr", "adapt", out, beir, "--out", out),
        ("dpr", "import", absent, out),
        ("dpr", "index", absent, beir, "--out", out),
    ):
        status, _, err = cli(*command)
        assert status == 1 and "--overwrite" in err and contents(out) == trained
    with pytest.raises(ValueError, match="is not empty"):
        Index.create(tiny["dpr"], out)
    assert cli(*train, "--from", out)[0] == 0 and contents(out) != trained
    assert cli(*train, "--from", tiny["dpr"], "--overwrite")[0] == 0
