import errno
import math
import os
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

from triptych import UserError
from triptych.files.locks import only_writer
from triptych.files.writing import (
    MANIFEST,
    check_output,
    check_output_file,
    replacing_file,
    replacing_folder,
    write_text,
)


def write_folder(folder, *names):
    with replacing_folder(folder, "test", overwrite=True) as draft:
        for name in names:
            (draft / name).write_text("new")


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.name != MANIFEST}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def elsewhere(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_a_second_writer_of_a_folder_is_refused_and_the_first_ends_whole(tmp_path):
    def second():
        with replacing_folder(tmp_path / "out", "test", overwrite=True) as draft:
            (draft / "theirs").touch()

    with replacing_folder(tmp_path / "out", "test") as draft:
        (draft / "weights").touch()
        with pytest.raises(UserError, match="another command is writing to"):
            elsewhere(second)
    assert (tmp_path / "out/weights").exists() and os.listdir(tmp_path) == ["out"]
    elsewhere(second)
    assert (tmp_path / "out/theirs").exists()


def test_a_second_writer_of_a_file_is_refused(tmp_path):
    with replacing_file(tmp_path / "run.txt") as draft:
        draft.write_text("first")
        with pytest.raises(UserError, match="another command"):
            elsewhere(lambda: write_text(tmp_path / "run.txt", "second"))
    assert (tmp_path / "run.txt").read_text() == "first" and os.listdir(tmp_path) == ["run.txt"]


def test_a_patient_writer_waits_for_its_turn_and_says_so(tmp_path, caplog, monkeypatch):
    def second(patience):
        with only_writer(tmp_path / "out", patience):
            return "written"

    monkeypatch.setattr("triptych.files.locks.QUIET_SECONDS", 0.01)
    with caplog.at_level("INFO", "triptych"), ThreadPoolExecutor(1) as pool:
        with only_writer(tmp_path / "out"):
            with pytest.raises(UserError, match="another command"):
                pool.submit(second, 0.05).result()
            waiting = pool.submit(second, math.inf)
            time.sleep(0.2)
            assert not waiting.done()
        assert waiting.result() == "written" and "Waiting for another command" in caplog.text


def test_an_inner_block_does_not_free_the_outer_ones_lock(tmp_path):
    with only_writer(tmp_path / "out"):
        write_text(tmp_path / "out", "inner")
        with pytest.raises(UserError, match="another command"):
            elsewhere(lambda: write_text(tmp_path / "out", "other"))


def test_a_failed_write_names_the_users_file(tmp_path):
    with pytest.raises(OSError) as failure, replacing_file(tmp_path / "run.txt"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert failure.value.filename == str(tmp_path / "run.txt")
    with pytest.raises(OSError) as failure, replacing_folder(tmp_path / "out", "test") as draft:
        raise OSError(errno.ENOSPC, "No space left on device", str(draft / "config.json"))
    assert failure.value.filename == str(tmp_path / "out/config.json")


def test_an_output_that_cannot_be_made_is_refused_up_front(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="file is a file"):
        check_output(tmp_path / "file/deeper/out", False)
    with pytest.raises(UserError, match="is a folder, but the output is a file"):
        write_text(tmp_path, "")


def test_only_an_output_that_holds_something_needs_overwrite(tmp_path):
    file, folder = tmp_path / "review.csv", tmp_path / "out"
    file.touch()
    folder.mkdir()
    check_output_file(file, False)
    check_output(folder, False)
    file.write_text("labelled")
    write_folder(folder, "weights")
    (tmp_path / "link").symlink_to(folder)
    for refused in (lambda: check_output_file(file, False), lambda: check_output(folder, False, source=tmp_path)):
        with pytest.raises(UserError, match="--overwrite"):
            refused()
    check_output_file(file, True)
    check_output(folder, False, source=tmp_path / "link")


def test_a_swap_deletes_only_what_the_manifest_lists(tmp_path):
    out = tmp_path / "out"
    write_folder(out, "model.safetensors", "kernels.py", "old.py")
    theirs = dict.fromkeys(("model_v1.safetensors", "pytorch_model.bin", "LICENSE"), "mine")
    for name, text in theirs.items():
        (out / name).write_text(text)
    write_folder(out, "model.safetensors", "LICENSE")
    assert contents(out) == theirs | {"model.safetensors": "new", "LICENSE": "new", "replaced-LICENSE": "mine"}


@pytest.mark.parametrize("manifest", [None, b"", b'{"files": ["mod', b"[]", b'{"files": "notes.txt"}', b"\xff\0"])
def test_without_a_readable_manifest_nothing_is_lost_and_nothing_stale_stays_in_force(manifest, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    for name in ("notes.txt", "config.json", "model.safetensors", "kernels.py"):
        (out / name).write_text("old")
    if manifest is not None:
        (out / MANIFEST).write_bytes(manifest)
    for _ in range(2):
        write_folder(out, "config.json", "model.safetensors.index.json")
        assert os.listdir(tmp_path) == ["out"]
        assert contents(out) == {
            "config.json": "new",
            "model.safetensors.index.json": "new",
            **dict.fromkeys(("notes.txt", "replaced-model.safetensors", "replaced-kernels.py"), "old"),
        }


def test_what_is_replaced_keeps_its_permissions_and_its_draft_is_private(tmp_path):
    out = tmp_path / "out"
    write_folder(out, "weights")
    owner = (4321, 8765) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    for path, bits in ((out, 0o710), (out / "weights", 0o640)):
        path.chmod(bits)
        os.chown(path, *owner)
    os.utime(out / "weights", (0, 0))
    for replacing in (replacing_file(out / "weights"), replacing_folder(out, "test", overwrite=True)):
        with replacing as draft:
            (draft / "weights" if draft.is_dir() else draft).write_text("newer")
            assert 0o700 in [mode(parent) for parent in draft.parents if parent.name.startswith(".draft-")]
        assert (mode(out), mode(out / "weights")) == (0o710, 0o640) and (out / "weights").stat().st_mtime > 0
        assert {(path.stat().st_uid, path.stat().st_gid) for path in (out, out / "weights")} == {owner}


@pytest.mark.parametrize("umask", [0o022, 0o007, 0o077])
def test_new_files_follow_the_umask(umask, tmp_path):
    before = os.umask(umask)
    try:
        with replacing_folder(tmp_path / "out", "test") as folder, replacing_file(tmp_path / "cache") as file:
            for path in (folder / "model.safetensors", file):
                save_file({"one": np.ones(1)}, path)
    finally:
        os.umask(before)
    assert mode(tmp_path / "out/model.safetensors") == mode(tmp_path / "cache") == 0o666 & ~umask
    assert mode(tmp_path / "out") == 0o777 & ~umask


def test_a_symbolic_link_is_written_through(tmp_path):
    for name in ("file", "folder"):
        (tmp_path / name).symlink_to(f"elsewhere/real-{name}")
    for text in ("first", "second"):
        write_text(tmp_path / "file", text)
        write_folder(tmp_path / "folder", text)
        assert (tmp_path / "file").is_symlink() and (tmp_path / "elsewhere/real-file").read_text() == text
        assert (tmp_path / "folder").is_symlink() and contents(tmp_path / "elsewhere/real-folder") == {text: "new"}


@pytest.mark.parametrize("output", ["loop", "loop/inside"])
def test_a_loop_of_links_is_refused(output, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for write in (write_text, write_folder):
        with pytest.raises(UserError, match="in a loop"):
            write(tmp_path / output, "text")


def test_a_pipe_and_the_standard_output_are_written_to(tmp_path, capfd):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        check_output_file(pipe, False)
        write_text(pipe, "rows")
        assert reader.read() == "rows" and pipe.is_fifo()
    print("before")  # pytest has sent the standard output to a file, as `>` does
    check_output_file("/dev/stdout", False)
    write_text("/dev/stdout", "rows\n")
    print("after")
    assert capfd.readouterr().out == "before\nrows\nafter\n"


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_flock(number, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    if (child := os.fork()) == 0:  # it dies while it holds the lock
        try:
            with only_writer(tmp_path / "out"):
                os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    with only_writer(tmp_path / "out"):
        write_folder(tmp_path / "out", "weights")
        with pytest.raises(UserError, match="another command"):
            elsewhere(lambda: write_folder(tmp_path / "out", "theirs"))
    assert contents(tmp_path / "out") == {"weights": "new"} and os.listdir(tmp_path) == ["out"]


def write_sheet(source, path):
    from openpyxl import Workbook

    workbook = Workbook()
    for number in range(2000):
        workbook.active.append([number])
    workbook.save(path)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("write", [shutil.copyfile, write_sheet, lambda _, path: save_file({"a": np.ones(999)}, path)])
def test_a_full_disk_is_blamed_on_the_output_whichever_library_writes(write, tmp_path):
    resource = pytest.importorskip("resource")
    (tmp_path / "source").write_bytes(bytes(9999))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError) as failure, replacing_file(tmp_path / "out.xlsx") as draft:
            write(tmp_path / "source", draft)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.filename == str(tmp_path / "out.xlsx") and os.listdir(tmp_path) == ["source"]
