import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from triptych import UserError
from triptych.files.locks import only_writer
from triptych.files.writing import check_output, replacing_file, replacing_folder, write_text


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
        check_output(tmp_path / "file/deeper/out", "test", False)
    with pytest.raises(UserError, match="is a folder, but the output is a file"):
        write_text(tmp_path, "")
