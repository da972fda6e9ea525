"""Keeps two commands from writing one output at the same time."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from triptych.errors import UserError

_held: set[tuple[int, Path]] = set()  # each lock file that this process holds, and the thread that holds it


@contextmanager
def only_writer(output: str | Path) -> Iterator[None]:
    """Refuses at once if another process or thread is writing `output`. One thread may nest these blocks.

    The lock is on `.lock-NAME`, beside the output. The system frees it when a process dies, so it is never stale.
    """
    target = Path(output).resolve()
    path = target.with_name(f".lock-{target.name}")
    claim = (threading.get_ident(), path)
    if claim in _held:
        yield
        return
    busy = UserError(f"another command is writing to {output}; wait for it to end, or choose another output")
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, blocking=False)
    with path.open("a") as opened:
        try:
            lock.acquire()
        except Timeout:
            raise busy from None
        # The last holder deletes the file. If it did so just now, we hold a file that the next writer will not see.
        if not path.exists() or not os.path.samestat(os.fstat(opened.fileno()), path.stat()):
            lock.release()
            raise busy
    _held.add(claim)
    try:
        yield
    finally:
        _held.remove(claim)
        with suppress(OSError):  # Windows cannot delete an open file, and filelock does it there on release
            path.unlink()
        lock.release()
