"""Reruns onto existing outputs, and the modes of an index's files."""

import os
import shutil
import stat

import pytest
from support import write_lines

from triptych.retrieval.indexing import build_index
from triptych.retrieval.searching import Index
from triptych.retrieval.settings import Indexing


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


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")
def test_an_index_follows_the_umask_keeps_its_modes_and_spares_the_users_files(tiny, beir, tmp_path):
    def modes():
        return [stat.S_IMODE(path.stat().st_mode) for path in (out, *sorted(out.glob("[!.]*")))]

    out, umask = tmp_path / "index", os.umask(0o002)
    try:
        build_index(tiny["dpr"], beir, out, indexing=Indexing(kind="approximate"))
        assert modes() == [0o775, 0o664, 0o664]
        for path, mode in ((out, 0o700), (out / "passages.sqlite", 0o600), (out / "vectors-1.faiss", 0o640)):
            path.chmod(mode)
        shutil.copy(out / "vectors-1.faiss", out / "vectors-backup.faiss")
        assert build_index(tiny["dpr"], write_lines(tmp_path / "new.jsonl", [{"text": "new"}]), out)["passages"] == 13
    finally:
        os.umask(umask)
    assert sorted(path.name for path in out.glob("*.faiss")) == ["vectors-2.faiss", "vectors-backup.faiss"]
    assert modes() == [0o700, 0o600, 0o640, 0o640]
