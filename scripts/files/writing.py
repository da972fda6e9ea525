"""Writes files and folders so that a kill or a full disk leaves what was there before.

Everything is first written under the name `.draft-NAME`, and renamed once it is whole.
"""

import ctypes
import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

from triptych.errors import UserError
from triptych.files.locks import only_writer
from triptych.files.text import PathLike, read_json

MANIFEST = ".triptych.json"
MANIFEST_VERSION = 1
WEIGHT_PATTERNS = ("model*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin*")
AT_FDCWD, RENAME_EXCHANGE = -100, 2  # Linux's constants


class Manifest(TypedDict, total=False):
    """Says which command made a folder and which files it wrote. Any other file in the folder is the user's."""

    version: int
    command: str
    files: list[str]


@contextmanager
def _naming_failures(output: PathLike, draft: Path) -> Iterator[None]:
    """A failed write often names no file, or only the draft. This makes it name the file that the user asked for."""
    try:
        yield
    except OSError as error:
        if error.strerror and not error.filename:
            error.filename = str(output)
        elif isinstance(error.filename, str | Path) and Path(error.filename).is_relative_to(draft):
            error.filename = str(Path(output) / Path(error.filename).relative_to(draft))
        raise


def check_output_file(path: PathLike, overwrite: bool = True) -> None:
    """Refuses, before any long work, a file that holds something or that could not be written afterwards."""
    path = Path(path)
    if path.is_dir():
        raise UserError(f"{path} is a folder, but the output is a file")
    _check_parent(path)
    if not overwrite and path.is_file() and path.stat().st_size:
        raise UserError(f"{path} exists already; choose another name, or pass --overwrite to replace it")


def _check_parent(output: Path) -> None:
    nearest = next(parent for parent in output.resolve().parents if parent.exists())
    if not nearest.is_dir():
        raise UserError(f"cannot write {output}: {nearest} is a file")
    if not os.access(nearest, os.W_OK):
        raise UserError(f"cannot write {output}: {nearest} is not writable")


@contextmanager
def replacing_file(path: PathLike) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` once the block has ended well."""
    path = Path(path)
    check_output_file(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{path.name}")
    with only_writer(path), _naming_failures(path, draft):
        try:
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with replacing_file(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: PathLike, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def _manifest(folder: Path) -> Manifest:
    return read_json(folder / MANIFEST) if (folder / MANIFEST).is_file() else {}


def check_output(folder: PathLike, overwrite: bool | str, source: PathLike | bool | None = None) -> None:
    """Refuses, before any long work, a folder with anything in it, unless it is the `source` that the work is on."""
    if isinstance(overwrite, str) or isinstance(source, bool):
        overwrite, source = bool(source), None
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, but the output is a folder")
    if Path.cwd().is_relative_to(folder.resolve()):
        raise UserError(f"the output {folder} holds the working directory; choose a folder of its own")
    _check_parent(folder)
    in_place = source is not None and Path(source).resolve() == folder.resolve()
    if folder.exists() and any(folder.iterdir()) and not overwrite and not in_place:
        raise UserError(f"{folder} is not empty; choose another folder, or pass --overwrite to replace what it holds")


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, where the system can: Linux, on most local file systems."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and rename(AT_FDCWD, bytes(first), AT_FDCWD, bytes(second), RENAME_EXCHANGE) == 0


def _swap(draft: Path, folder: Path, previous: Path) -> None:
    """Puts the draft at `folder`, and what was there at `previous`."""
    if folder.exists():
        # A rerun deletes any draft. So the draft is renamed before the exchange, which then leaves the old folder,
        # with the user's files in it, under a name that is safe.
        draft.rename(previous)
        if _exchange(previous, folder):
            return
        previous.rename(draft)
        folder.rename(previous)
    draft.rename(folder)


def _finish_swap(draft: Path, folder: Path, previous: Path) -> None:
    """Moves the user's own files from the replaced folder into the new one. A rerun completes this after a kill."""
    shutil.rmtree(draft, ignore_errors=True)
    if not previous.exists():
        return
    if not folder.exists():
        previous.rename(folder)
        return
    old_weights = (path.name for pattern in WEIGHT_PATTERNS for path in previous.glob(pattern))
    outdated = {MANIFEST, *_manifest(previous).get("files", ()), *old_weights}
    for path in previous.iterdir():
        if path.name not in outdated and not (folder / path.name).exists():
            path.rename(folder / path.name)
    # It is renamed first. A kill could leave it without its manifest, and a rerun would take our files for the user's.
    shutil.rmtree(previous.rename(draft))


@contextmanager
def replacing_folder(folder: PathLike, command: str, overwrite: bool = False) -> Iterator[Path]:
    """Yields an empty folder to write to, which takes the place of `folder` once the block has ended well."""
    target = Path(folder).resolve()
    draft, previous = (target.with_name(f".{state}-{target.name}") for state in ("draft", "previous"))
    with only_writer(folder), _naming_failures(folder, draft):
        _finish_swap(draft, target, previous)
        check_output(folder, overwrite)
        draft.mkdir()
        try:
            yield draft
            files = sorted(path.name for path in draft.iterdir())
            write_json(draft / MANIFEST, Manifest(version=MANIFEST_VERSION, command=command, files=files))
            _swap(draft, target, previous)
        finally:
            _finish_swap(draft, target, previous)
