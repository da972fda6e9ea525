"""A folder that is being served: its model in memory, its queue, and the watch for a newer version on disk."""

import asyncio
import ctypes
import gc
import logging
import os
import platform
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.files.writing import stamp
from triptych.options import Placement
from triptych.retrieval.index.store import reading
from triptych.server.batching import Batcher
from triptych.server.refusals import Refusal
from triptych.server.work import Deciding, Loaded, Searching, kind_of

POLL_SECONDS = 1.0
RETRY_SECONDS = 60.0  # a load may have failed for a passing cause, such as a full disk
DEFAULT_NAME = "default"

logger = logging.getLogger(__name__)


def _give_back_memory() -> None:
    """A replaced model is part of reference cycles. Once it is collected, glibc would still keep its pages."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Served:
    """A `folder` of None stands for the default model of `triptych ask`."""

    def __init__(self, name: str, folder: Path | None, kind: type[Loaded], placement: Placement, queue: int) -> None:
        self.name, self.folder, self.kind, self.placement = name, folder, kind, placement
        self.batcher = Batcher(queue)
        self.loaded: Loaded | None = None
        self.loaded_at = 0.0
        self.is_stale = False  # whether the folder holds something newer that could not be loaded
        self._version: object = None

    async def results(self, rows: Sequence[object], size: int) -> list[Any]:
        """Each row's result, or the UserError that refuses it."""
        results = await asyncio.wrap_future(self.batcher.submit(rows, size))
        for result in results:
            if isinstance(result, Exception) and not isinstance(result, UserError):
                raise result
        return results

    def _version_on_disk(self) -> object:
        """The path is part of it, because a deployment may point a link at another folder."""
        assert self.folder is not None
        try:
            if self.kind is not Searching:
                return self.folder.resolve(), stamp(self.folder)
            with reading(self.folder) as store:
                return self.folder.resolve(), store.settings["revision"]
        except Exception:  # it is damaged, or is just being replaced. Loading it will say which
            return None

    def load(self) -> None:
        if self.folder is None:
            from triptych.decisions.folder.cache import default_model

            self.folder = default_model()
        version = self._version_on_disk()
        loaded = self.kind(self.folder, self.placement)
        # Files that changed meanwhile may have given half of one model and half of another. An index is read at once.
        if self.kind is not Searching and self._version_on_disk() != version:
            return self.load()
        self.loaded, self._version, self.loaded_at, self.is_stale = loaded, version, time.time(), False
        self.batcher.use(loaded)

    def watch(self, stopping: threading.Event) -> None:
        """Loads the folder again once it has changed, and has then stayed the same for a moment."""
        last, failed, failed_at = self._version, object(), 0.0
        replaced = threading.Event()
        while not stopping.wait(POLL_SECONDS):
            if replaced.is_set():
                replaced.clear()
                _give_back_memory()
            before, last = last, self._version_on_disk()
            self.is_stale &= last != self._version
            if last == self._version or last != before or (last == failed and time.time() < failed_at + RETRY_SECONDS):
                continue
            try:
                weakref.finalize(self.loaded, replaced.set)  # which is once its last request is answered
                self.load()
                logger.info("Loaded the new %s.", self.name)
            except Exception as error:
                if last != failed:
                    logger.error(
                        "%s has changed, but cannot be loaded, so the old one still serves: %s", self.name, error
                    )
                failed, failed_at, self.is_stale = last, time.time(), True
                replaced.set()  # what was half loaded


def folders_by_name(paths: Sequence[PathLike]) -> dict[str, Path]:
    """A client asks for a folder by its name. A link keeps its own name, and is followed anew at each load."""
    folders: dict[str, Path] = {}
    for path in paths:
        folder = Path(os.path.abspath(path))
        if not folder.is_dir():
            raise UserError(f"{path}: no such folder")
        if folder.name in folders:
            raise UserError(f"two folders are called {folder.name}; name one through a link with another name")
        folders[folder.name] = folder
    return folders


def served_folders(paths: Sequence[PathLike], placement: Placement, queue: int) -> list[Served]:
    """Checks the paths, and loads nothing yet."""
    served = []
    for name, folder in folders_by_name(paths).items():
        if (kind := kind_of(folder)) is None:
            raise UserError(
                f"{folder} is not a MIMIR model, a DPR model or an index; `triptych dpr index` makes an index"
            )
        served.append(Served(name, folder, kind, placement, queue))
    return served or [Served(DEFAULT_NAME, None, Deciding, placement, queue)]


def choose(served: Sequence[Served], kind: type[Loaded], name: str | None) -> Served:
    """A name is only ever looked up in this list. The names that clients send by default mean the first of the kind."""
    fitting = {item.name: item for item in served if item.kind is kind}
    if name in fitting:
        return fitting[name]
    is_default = not name or name == DEFAULT_NAME or name.startswith("jev") or name.endswith("-latest")
    if fitting and is_default and all(item.name != name for item in served):
        return next(iter(fitting.values()))
    known = f"it has {', '.join(fitting)}" if fitting else "start it with the folder of one"
    raise Refusal(404, f"this server has no {kind.noun}{f' called {name[:80]!r}' if name else ''}; {known}")
