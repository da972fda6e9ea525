"""Writes files and folders so that no work is lost.

The rule for every command: an output that holds something is replaced only under `--overwrite`, or where the command
changes a model in place. `check_output` and `check_output_file` apply it, before the work starts.

Everything is first written in a private folder `.draft-NAME`, and renamed once it is whole. So a kill or a full disk
leaves what was there before.
"""

import ctypes
import errno
import filecmp
import json
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from triptych.errors import UserError
from triptych.files.locks import only_writer
from triptych.files.permissions import copy_permissions, follow_umask
from triptych.files.text import Json, PathLike, read_json

MANIFEST = ".triptych.json"  # lists the files that a command wrote in a folder. Any other file there is the user's
MANIFEST_VERSION = 1
WEIGHTS_ENTRIES = ("model.safetensors", "model.safetensors.index.json")  # transformers starts loading from one of these
# Left beside a new model, these would be loaded in place of its weights, on top of its weights or its tokenizer, or in
# place of the `kernels` package.
OVERRIDING_FILES = (
    *WEIGHTS_ENTRIES,
    "adapter_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "kernels.py",
)
AT_FDCWD, RENAME_EXCHANGE = -100, 2  # Linux's constants
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# safetensors, tokenizers and lxml raise errors of their own for a failed write, with the system's error in the text.
_SYSTEM_ERROR = re.compile(r"\(os error (?P<number>\d+)\)|^IO_(?P<name>ENOSPC|EFBIG|EIO|WRITE|UNKNOWN)$")

logger = logging.getLogger(__name__)


def _target(output: PathLike) -> Path:
    """Where `output` is, once all symbolic links are followed."""
    try:
        os.stat(output)
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise UserError(f"cannot write {output}: its symbolic links go round in a loop") from None
    return Path(output).resolve()


def _check_parent(output: PathLike) -> None:
    nearest = next(parent for parent in _target(output).parents if parent.exists())
    if not nearest.is_dir():
        raise UserError(f"cannot write {output}: {nearest} is a file")
    if not os.access(nearest, os.W_OK):
        raise UserError(f"cannot write {output}: {nearest} is not writable")


def _stream(path: Path) -> int | Path | None:
    """What to open if `path` cannot be replaced, but only written to: a pipe, a device, or our own standard output."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return path if path.exists() and not path.is_file() else None


def check_output_file(path: PathLike, overwrite: bool) -> None:
    """Refuses a file that holds something, or that could not be written afterwards."""
    path = Path(path)
    if path.is_dir():
        raise UserError(f"{path} is a folder, but the output is a file")
    if _stream(path) is None:
        _check_parent(path)
        if not overwrite and path.exists() and path.stat().st_size:
            raise UserError(f"{path} exists already; choose another name, or pass --overwrite to replace it")


def check_report(path: PathLike, sources: Iterable[PathLike], overwrite: bool) -> None:
    """Like `check_output_file`, for a file about the `sources`. Not even `overwrite` lets it replace one of them."""
    if os.path.exists(path) and any(os.path.isfile(source) and os.path.samefile(source, path) for source in sources):
        raise UserError(f"{path} would replace the file to read; choose another name")
    check_output_file(path, overwrite)


def needs_overwrite(folder: PathLike, source: PathLike | None = None) -> bool:
    """Whether the folder holds anything. The `source` that a command starts from may be changed in place."""
    target = _target(folder)
    in_place = source is not None and os.path.realpath(source) == str(target)
    return target.is_dir() and any(target.iterdir()) and not in_place


def check_output(folder: PathLike, overwrite: bool, source: PathLike | None = None) -> None:
    """Refuses a folder that `needs_overwrite`, or that could not be written afterwards."""
    target = _target(folder)
    if target.exists() and not target.is_dir():
        raise UserError(f"{folder} is a file, but the output is a folder")
    if Path.cwd().is_relative_to(target):
        raise UserError(f"the output {folder} holds the working directory; choose a folder of its own")
    if os.path.ismount(target) or (target.exists() and not os.access(target, os.W_OK)):
        raise UserError(f"{folder} is read-only or a mount point, so it cannot be replaced; choose another folder")
    _check_parent(folder)
    if _beside(target, "previous").exists():  # a command was killed while it replaced this folder
        with only_writer(folder):
            _finish_swap(target)
    if not overwrite and needs_overwrite(folder, source):
        raise UserError(f"{folder} is not empty; choose another folder, or pass --overwrite to replace what it holds")


def stamp(folder: Path) -> dict[str, list[int]]:
    """Each file's size and time of change. A stored stamp lets a command know its own, untouched result again."""
    return {path.name: [path.stat().st_size, path.stat().st_mtime_ns] for path in folder.glob("*") if path.is_file()}


def is_untouched(folder: Path, earlier_stamp: Json) -> bool:
    return isinstance(earlier_stamp, dict) and bool(earlier_stamp) and earlier_stamp.items() <= stamp(folder).items()


def _beside(target: Path, state: str) -> Path:
    return target.with_name(f".{state}-{target.name}")


@contextmanager
def _naming_failures(output: PathLike, draft: Path) -> Iterator[None]:
    """A failed write names no file, the draft, or the file being copied. This makes it name the user's output."""
    try:
        yield
    except OSError as error:
        named = [Path(name) for name in (error.filename2, error.filename) if isinstance(name, str | Path)]
        inside = [path.relative_to(draft) for path in named if path.is_relative_to(draft)]
        if error.strerror and (inside or not named or error.errno in NO_ROOM):
            raise OSError(error.errno, error.strerror, str(Path(output, *inside[:1]))) from error
        raise
    except Exception as error:
        if isinstance(error, UserError) or not (found := _SYSTEM_ERROR.search(str(error))):
            raise
        number = int(found["number"] or getattr(errno, found["name"], errno.EIO))
        raise OSError(number, os.strerror(number), str(output)) from error


@contextmanager
def _drafts(target: Path) -> Iterator[Path]:
    """Yields an empty folder beside `target`. It has the usual mode, but lies in one that nobody else can enter."""
    private = _beside(target, "draft")
    shutil.rmtree(private, ignore_errors=True)  # a kill may have left one
    private.mkdir(mode=0o700)
    try:
        (private / "new").mkdir()
        yield private / "new"
    finally:
        shutil.rmtree(private, ignore_errors=True)


def _make_ready(drafts: Path, folder: Path) -> None:
    """Brings the files in `drafts` onto the disk, with the permissions of those in `folder` that they will replace."""
    follow_umask(drafts)
    for draft in filter(Path.is_file, drafts.iterdir()):
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if (folder / draft.name).is_file():
            copy_permissions(folder / draft.name, draft)


@contextmanager
def replacing_file(path: PathLike) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` once the block has ended well.

    A symbolic link stays, and the file that it points to is replaced.
    """
    check_output_file(path, overwrite=True)
    if (stream := _stream(Path(path))) is not None:  # many writers need to seek, so a stream gets a copy of a file
        with tempfile.TemporaryDirectory() as scratch, _naming_failures(path, draft := Path(scratch, Path(path).name)):
            yield draft
            sys.stdout.flush()
            with draft.open("rb") as written, open(stream, "wb", closefd=isinstance(stream, Path)) as file:
                shutil.copyfileobj(written, file)
        return
    target = _target(path)
    with only_writer(path), _drafts(target) as drafts, _naming_failures(path, draft := drafts / Path(path).name):
        yield draft  # under the name that the user gave, since some writers choose the format by its suffix
        draft = draft.rename(drafts / target.name)
        _make_ready(drafts, target.parent)
        draft.replace(target)


def write_text(path: PathLike, text: str) -> None:
    with replacing_file(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: PathLike, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


@contextmanager
def adding_files(folder: Path, is_ours: Callable[[str], bool]) -> Iterator[Path]:
    """Yields an empty folder to write to. The files there that are ours by their names replace all such in `folder`."""
    with only_writer(folder), _drafts(folder / "files") as drafts, _naming_failures(folder, drafts):
        yield drafts
        _make_ready(drafts, folder)
        written = {draft.replace(folder / draft.name).name for draft in sorted(drafts.iterdir()) if is_ours(draft.name)}
        for name in filter(is_ours, set(os.listdir(folder)) - written):
            (folder / name).unlink()


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, where the system can: Linux, on most local file systems."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and rename(AT_FDCWD, bytes(first), AT_FDCWD, bytes(second), RENAME_EXCHANGE) == 0


def _swap(draft: Path, folder: Path) -> None:
    """Puts the draft at `folder`, and what was there at `.previous-NAME`."""
    if folder.exists():
        # A rerun deletes any draft. So the draft is renamed before the exchange, which then leaves the old folder,
        # with the user's files in it, under a name that is safe.
        previous = draft.rename(_beside(folder, "previous"))
        if _exchange(previous, folder):
            return
        previous.rename(draft)
        folder.rename(previous)
    draft.rename(folder)


def _listed(folder: Path) -> list[Json]:
    """The files in a folder's manifest. A missing or damaged manifest lists none."""
    with suppress(UserError, OSError):
        manifest = read_json(folder / MANIFEST)
        if isinstance(manifest, dict) and isinstance(manifest.get("files"), list):
            return manifest["files"]
    return []


def _keep(path: Path, folder: Path) -> None:
    """Moves a user's file into the new folder. It gets another name if its own is taken, or would do harm there."""
    kept = folder / path.name
    if kept.is_file() and path.is_file() and filecmp.cmp(path, kept, shallow=False):
        return
    if os.path.lexists(kept) or (path.name in OVERRIDING_FILES and set(WEIGHTS_ENTRIES) & set(os.listdir(folder))):
        while os.path.lexists(kept := kept.with_name(f"replaced-{kept.name}")):
            pass
        logger.warning("The earlier %s does not go with the new files, and is kept as %s.", path.name, kept)
    path.rename(kept)


def _finish_swap(folder: Path) -> None:
    """Moves the user's own files from the replaced folder into the new one. A rerun completes this after a kill."""
    previous = _beside(folder, "previous")
    if not previous.exists():
        return
    if not folder.exists():
        previous.rename(folder)
        return
    # Where the old folder does not say which files were ours, only those go that a new file replaces.
    outdated = [MANIFEST, *(_listed(previous) or [name for name in _listed(folder) if (previous / name).is_file()])]
    for path in sorted(previous.iterdir()):
        if path.name not in outdated:
            _keep(path, folder)
    # It is moved before it is deleted. A kill could leave it without its manifest, and our files would seem the user's.
    with _drafts(folder) as drafts:
        previous.rename(drafts / "old")


@contextmanager
def replacing_folder(folder: PathLike, command: str, overwrite: bool = False) -> Iterator[Path]:
    """Yields an empty folder to write to, which takes the place of `folder` once the block has ended well."""
    target = _target(folder)
    with only_writer(folder):
        check_output(folder, overwrite)
        try:
            with _drafts(target) as draft, _naming_failures(folder, draft):
                yield draft
                manifest = {"version": MANIFEST_VERSION, "command": command, "files": sorted(os.listdir(draft))}
                (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
                _make_ready(draft, target)
                if target.exists():
                    copy_permissions(target, draft)
                _swap(draft, target)
        finally:
            _finish_swap(target)
