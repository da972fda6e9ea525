"""Keeps two commands from writing one output at the same time."""

import errno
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


class Busy(UserError):
    """Another command is writing the same output."""


def _acquire(path: Path) -> "BaseFileLock":
    from filelock import FileLock, SoftFileLock  # it brings in asyncio, which would slow the start of every command

    lock: BaseFileLock = FileLock(path, blocking=False, is_singleton=True)  # a singleton, so that blocks can nest
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in NO_FLOCK:
            raise
        path.unlink(missing_ok=True)
        lock = SoftFileLock(f"{path}.marker", blocking=False, is_singleton=True)
        lock.acquire()
    return lock


@contextmanager
def only_writer(output: str | Path) -> Iterator[None]:
    """Refuses at once if another process or thread is writing `output`. One thread may nest these blocks.

    The lock is on `.lock-NAME`, beside the output. It ends with its process, so a kill leaves nothing to clean up.
    """
    target = Path(output).resolve()
    path = target.with_name(f".lock-{target.name}")
    try:
        lock = _acquire(path)
    except TimeoutError:
        raise Busy(f"another command is writing to {output}; wait for it to end, or choose another output") from None
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            # This is safe while we hold it, since filelock does not count a lock on a deleted file as won.
            with suppress(OSError):  # Windows cannot delete an open file
                path.unlink()
        lock.release()
