"""Writes files and folders so that a kill or a full disk leaves what was there before."""

import ctypes
import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from triptych.text_files import PathLike

MANIFEST = ".triptych.json"
MANIFEST_VERSION = 1
WEIGHT_PATTERNS = ("model*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin*")
AT_FDCWD, RENAME_EXCHANGE = -100, 2  # Linux's constants


@contextmanager
def replacing_file(path: PathLike) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` once the block has ended well."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{path.name}")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: PathLike, value: Any) -> None:
    with replacing_file(path) as draft:
        draft.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}


def check_output(folder: PathLike, command: str, overwrite: bool) -> None:
    """Refuses a folder with anything in it, unless the same command made it."""
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, but the output is a folder")
    if Path.cwd().is_relative_to(folder.resolve()):
        raise ValueError(f"the output {folder} holds the working directory; choose a folder of its own")
    if folder.exists() and any(folder.iterdir()) and not overwrite and _manifest(folder).get("command") != command:
        raise ValueError(f"{folder} was not made by `triptych {command}`; choose another folder, or pass --overwrite")


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, where the system can: Linux, on most local file systems."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and rename(AT_FDCWD, bytes(first), AT_FDCWD, bytes(second), RENAME_EXCHANGE) == 0


def _swap(draft: Path, folder: Path, previous: Path) -> None:
    if folder.exists():
        draft.rename(previous)  # first, so that the user's files are never under a name that a rerun discards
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
    outdated = {
        MANIFEST,
        *_manifest(previous).get("files", ()),
        *(p.name for glob in WEIGHT_PATTERNS for p in previous.glob(glob)),
    }
    for path in previous.iterdir():
        if path.name not in outdated and not (folder / path.name).exists():
            path.rename(folder / path.name)
    shutil.rmtree(previous.rename(draft))  # half removed, it might lack the list of what is outdated


@contextmanager
def replacing_folder(folder: PathLike, command: str, overwrite: bool = False) -> Iterator[Path]:
    """Yields an empty folder to write to, which takes the place of `folder` once the block has ended well."""
    target = Path(folder).resolve()
    draft, previous = (target.with_name(f".{state}-{target.name}") for state in ("draft", "previous"))
    _finish_swap(draft, target, previous)
    check_output(folder, command, overwrite)
    draft.mkdir(parents=True)
    try:
        yield draft
        files = sorted(path.name for path in draft.iterdir())
        write_json(draft / MANIFEST, {"version": MANIFEST_VERSION, "command": command, "files": files})
        _swap(draft, target, previous)
    finally:
        _finish_swap(draft, target, previous)
