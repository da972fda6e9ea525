"""The user's cache, `$XDG_CACHE_HOME/triptych`. Only its owner can read it."""

import json
import logging
import math
import os
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from triptych.files.locks import Busy, only_writer
from triptych.files.writing import replacing_folder

WAIT_SECONDS, QUIET_ATTEMPTS = 0.05, 20
SEAL = ".checksums.json"  # for each file of a folder, its checksum and the stamp that it had when that was last right

ResultT = TypeVar("ResultT")

logger = logging.getLogger(__name__)


def cache_part(name: str) -> Path:
    """One of the cache's folders, such as `models`. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "triptych" / name


def make_private(folder: Path) -> None:
    """Makes the folder and the one that holds it."""
    for path in (folder.parent, folder):
        path.mkdir(0o700, parents=True, exist_ok=True)
        if path.stat().st_mode & 0o077:
            path.chmod(0o700)


def in_turn(work: Callable[[], ResultT], patience: float = math.inf) -> ResultT:
    """Does the work once no other command is writing what it writes. After `patience` seconds, it raises `Busy`."""
    attempts = 0
    while True:
        try:
            return work()
        except Busy:
            if (attempts := attempts + 1) * WAIT_SECONDS > patience:
                raise
            if attempts == QUIET_ATTEMPTS:
                logger.info("Waiting for another command, which has begun the same work.")
            time.sleep(WAIT_SECONDS)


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

    def make() -> None:
        with only_writer(folder):
            if not is_intact(folder):
                with replacing_folder(folder, command, overwrite=True) as draft:
                    fill(draft)
                    seal(draft)
                is_intact(folder)  # setting the files' permissions has changed their stamps

    if not is_intact(folder):
        make_private(folder)
        in_turn(make)
    return folder
