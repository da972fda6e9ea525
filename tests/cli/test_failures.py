"""A kill or a full disk leaves what was there before, and a rerun finishes the job."""

import itertools
import os
import random
import shutil
import signal
import sys

import pytest
from support import read_json, write_lines

from triptych.catalog import BYTE_MAMBA, MIMIR
from triptych.cli import main
from triptych.files import writing
from triptych.hub import checkpoints
from triptych.retrieval.searching import Index

resource = pytest.importorskip("resource")
DISK_EVENTS = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod")


def killed_at(moment, run):
    """Calls `run` in a copy of this process, and kills that before its `moment`-th change to the disk."""
    if (child := os.fork()) == 0:
        changes = itertools.count()

        def watch(event, details):
            writes = event in DISK_EVENTS or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
            if writes and next(changes) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            signal.alarm(60)
            sys.addaudithook(watch)
            os._exit(run() or 0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.fixture(params=["train", "index", "calibrate"])
def job(request, tiny, cli, tmp_path):
    """A command that changes `out`, which a first one has made; and a function that reads `out` and describes it."""
    out = tmp_path / "out"
    if request.param == "train":
        (tmp_path / "text").write_text("the quick brown fox. " * 50)
        words = ("byte-mamba", "train", tmp_path / "text", "--from", tiny["byte-mamba"], "--out", out, "--window", 16)
        words += ("--checkpoint-minutes", 1e-9, "--max-steps")
        first, second = (*words, 1), (*words, 2, "--overwrite")

        def describe():
            return checkpoints.load(BYTE_MAMBA, out).model.lm_head.weight.sum().item()
    elif request.param == "index":
        # OpenVINO, the default on some CPUs, hangs in a forked process, which lacks its threads.
        words = ("dpr", "index", "--backend", "onnx", "--out", out, tiny["dpr"])
        first, second = (
            (*words, write_lines(tmp_path / f"{size}.jsonl", rows))
            for size in (3, 300)
            for rows in [({"id": n, "text": f"note {n} of {size}"} for n in range(size))]
        )

        def describe():
            return sorted(hit.passage.text for hit in Index(out).search("note", k=1000))
    else:
        shutil.copytree(tiny["mimir"], out)
        decision = {"type": "yes_no", "question": "Odd?"}
        rows = ({"context": f"{n}", "decision": decision, "label": n % 2 == 1} for n in range(40))
        words = ("mimir", "calibrate", out, write_lines(tmp_path / "rows.jsonl", rows), "--risk")
        first, second = (*words, 0.3), (*words, 0.4)

        def describe():
            checkpoints.load(MIMIR, out)
            return read_json(out / "config.json")["tasks"]["yes_no"]["calibration"]["risk"]

    assert cli(*first)[0] == 0
    (out / "notes.txt").write_text("mine")
    shutil.copytree(out, tmp_path / "before")
    before = describe()
    assert cli(*second)[0] == 0
    after = describe()
    assert after != before

    def reset():
        shutil.rmtree(out)
        shutil.copytree(tmp_path / "before", out)

    reset()
    return second, describe, before, after, reset


@pytest.mark.slow
def test_a_kill(job, cli, tmp_path):
    words, describe, before, after, reset = job
    moment, draw, kills = 0, random.Random(0), 0
    while killed_at(moment, lambda: main([str(word) for word in words])):
        assert describe() in (before, after)
        assert cli(*words)[0] == 0 and describe() == after and (tmp_path / "out/notes.txt").exists()
        reset()
        moment, kills = moment + draw.randint(1, 1 + moment // 2), kills + 1
    assert kills >= 2


@pytest.mark.slow
@pytest.mark.parametrize("in_one_step", [True, False] if sys.platform == "linux" else [False])
def test_a_kill_at_each_moment_of_replacing_a_folder(in_one_step, tmp_path, monkeypatch):
    if not in_one_step:
        monkeypatch.setattr(writing, "_exchange", lambda *_: False)

    def write(*names):
        with writing.replacing_folder(out, "test", overwrite=True) as draft:
            for name in names:
                (draft / name).touch()

    def ours(folder):
        return {path.name for path in folder.glob("*.bin")}

    old, new = {f"{n}.bin" for n in range(8)}, {"0.bin", "new.bin"}
    for moment in itertools.count():
        out = tmp_path / str(moment) / "out"
        write(*old)
        (out / "notes.txt").write_text("mine")
        if not killed_at(moment, lambda: write(*new)):
            break
        # Without the exchange, one moment lies between two renames, when the old folder is whole under another name.
        between_renames = not in_one_step and not out.exists()
        assert ours(out.with_name(".previous-out")) == old if between_renames else ours(out) in (old, new)
        with pytest.raises(ValueError, match="--overwrite"):  # even a refused rerun puts the user's files back
            writing.check_output(out, overwrite=False)
        assert (out / "notes.txt").exists()
        write(*new)
        assert ours(out) == new and (out / "notes.txt").read_text() == "mine" and os.listdir(out.parent) == ["out"]
    assert moment > 10


@pytest.mark.slow
def test_a_full_disk(job, cli, tmp_path):
    """A limit on any one file's size makes writes fail as a full disk does.

    Each limit here is below the size of a file that the command has to write, so it must fail under each.
    """
    words, describe, before, after, reset = job
    assert cli(*words)[0] == 0
    written = (tmp_path / "out").glob("config.json" if "calibrate" in words else "*")
    largest = max(path.stat().st_size for path in written)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (50, largest // 10, largest // 2):
        reset()
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            status, _, err = cli(*words)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert status == 1 and describe() == before
        assert err.splitlines()[-1].startswith("triptych: ") and str(tmp_path / "out") in err.splitlines()[-1]
        assert cli(*words)[0] == 0 and describe() == after
