"""The user's cache, `$XDG_CACHE_HOME/triptych`. Only its owner can read it."""

import json
import math
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from triptych.files.locks import only_writer
from triptych.files.writing import replacing_folder

SEAL = ".checksums.json"  # for each file of a folder, its checksum and the stamp that it had when that was last right


def cache_part(name: str) -> Path:
    """One of the cache's folders, such as `models`. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "triptych" / name


def make_private(folder: Path) -> None:
    """Makes the folder and the one that holds it."""
    for path in (folder.parent, folder):
        path.mkdir(0o700, parents=True, exist_ok=True)
        if path.stat().st_mode & 0o077:
            path.chmod(0o700)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def seal(folder: Path) -> None:
    """Records what the folder's files hold, for `is_intact`."""
    files = {path.name: [_checksum(path), _stamp(path)] for path in folder.iterdir() if path.is_file()}
    (folder / SEAL).write_text(json.dumps(files), encoding="utf-8")


def is_intact(folder: Path) -> bool:
    """Whether the files hold what they held when they were sealed. Only those that were touched since are read."""
    try:
        sealed = json.loads((folder / SEAL).read_bytes())
        now = {name: [checksum, _stamp(folder / name)] for name, (checksum, _) in sealed.items()}
        if any(now[name] != sealed[name] and _checksum(folder / name) != sealed[name][0] for name in sealed):
            return False
    except (OSError, ValueError, TypeError, AttributeError):  # the seal itself may be missing or damaged
        return False
    if now != sealed:
        with suppress(OSError):
            (draft := folder / f"{SEAL}.{os.urandom(4).hex()}").write_text(json.dumps(now), encoding="utf-8")
            draft.replace(folder / SEAL)
    return True


def cached_folder(folder: Path, command: str, fill: Callable[[Path], object]) -> Path:
    """If the folder is missing or damaged, `fill` writes its files into an empty one, which then takes its place."""
    if not is_intact(folder):
        make_private(folder)
        with only_writer(folder, math.inf):
            if not is_intact(folder):  # the command that we waited for may have made it
                with replacing_folder(folder, command, overwrite=True) as draft:
                    fill(draft)
                    seal(draft)
                is_intact(folder)  # setting the files' permissions has changed their stamps
    return folder
