"""Keeps two commands from writing one output at the same time."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from triptych.errors import UserError

if TYPE_CHECKING:
    from filelock import BaseFileLock

# Where there is no flock, filelock turns to a marker file by itself. But it does so only for ENOSYS, and network file
# systems also say it in these ways.
NO_FLOCK = (errno.ENOLCK, errno.EOPNOTSUPP)
QUIET_SECONDS = 1  # a longer wait is announced

logger = logging.getLogger(__name__)


class Busy(UserError):
    """Another command is writing the same output."""


def _acquire(path: Path, seconds: float) -> "BaseFileLock | None":
    from filelock import FileLock, SoftFileLock  # it brings in asyncio, which would slow the start of every command

    lock: BaseFileLock = FileLock(path, is_singleton=True)  # a singleton, so that blocks can nest
    with suppress(TimeoutError):
        try:
            lock.acquire(seconds)
        except OSError as error:
            if error.errno not in NO_FLOCK:
                raise
            path.unlink(missing_ok=True)
            lock = SoftFileLock(f"{path}.marker", is_singleton=True)
            lock.acquire(seconds)
        return lock
    return None


@contextmanager
def only_writer(output: str | Path, patience: float = 0) -> Iterator[None]:
    """Refuses if another process or thread still writes `output` after `patience` seconds. A thread may nest these.

    The lock is on `.lock-NAME`, beside the output. It ends with its process, so a kill leaves nothing to clean up.
    """
    target = Path(output).resolve()
    path = target.with_name(f".lock-{target.name}")
    lock = _acquire(path, min(patience, QUIET_SECONDS))
    if lock is None and patience > QUIET_SECONDS:
        logger.info("Waiting for another command, which has begun the same work.")
        lock = _acquire(path, patience - QUIET_SECONDS)
    if lock is None:
        raise Busy(f"another command is writing to {output}; wait for it to end, or choose another output")
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            # This is safe while we hold it, since filelock does not count a lock on a deleted file as won.
            with suppress(OSError):  # Windows cannot delete an open file
                path.unlink()
        lock.release()
