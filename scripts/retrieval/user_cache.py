"""The user's cache: the default models, and the index of each folder that was searched. Only its owner can read it."""

import hashlib
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from triptych.errors import UserError
from triptych.files.locks import Busy, only_writer
from triptych.files.writing import replacing_folder
from triptych.hub.repository import repository_files
from triptych.retrieval.kind import DPR

WAIT_SECONDS = 0.5

ResultT = TypeVar("ResultT")

logger = logging.getLogger(__name__)


def _part(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "triptych" / name


def make_private(folder: Path) -> None:
    """Makes the folder and the part of the cache that holds it."""
    for path in (folder.parent, folder):
        path.mkdir(0o700, parents=True, exist_ok=True)
        if path.stat().st_mode & 0o077:
            path.chmod(0o700)


def index_of(folder: Path) -> Path:
    return _part("indexes") / hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:24]


def default_model_folder(multilingual: bool) -> Path:
    return _part("models") / ("multilingual" if multilingual else "english")


def in_turn(work: Callable[[], ResultT]) -> ResultT:
    """Does the work once no other command is writing what it writes."""
    is_announced = False
    while True:
        try:
            return work()
        except Busy:
            if not is_announced:
                logger.info("Waiting for another command, which has begun the same work.")
            is_announced = True
            time.sleep(WAIT_SECONDS)


def _is_whole(folder: Path) -> bool:
    try:
        return bool(repository_files(folder, DPR.modeling_file))
    except UserError:
        return False


def default_model(multilingual: bool = False) -> Path:
    """What `triptych init dpr` writes. It is downloaded on first use, and later changes on the Hub do not reach it."""
    folder = default_model_folder(multilingual)

    def make() -> None:
        with only_writer(folder):
            if not _is_whole(folder):
                logger.info("Preparing the model in %s. This happens once.", folder)
                from triptych.hub import checkpoints
                from triptych.hub.encoders import chosen_encoder
                from triptych.retrieval.presets import build

                checkpoint = build("small", chosen_encoder(None, multilingual))
                with replacing_folder(folder, "search", overwrite=True) as draft:
                    checkpoints.save(DPR, checkpoint, draft, folder.name)

    if not _is_whole(folder):
        make_private(folder)
        in_turn(make)
    return folder
