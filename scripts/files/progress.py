"""Shows how far long work has come: as a bar on a terminal, and elsewhere as a line of the log now and then."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

BAR_SECONDS, LOG_SECONDS = 1, 10  # work that ends sooner shows nothing

# Takes the bar's place. It is told what is being done, how much is done, and the total. It may raise, to stop the work.
WATCHER: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("watcher", default=None)

logger = logging.getLogger(__name__)


@contextmanager
def progress(doing: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """Yields a function, which is told how many more are done."""
    watcher = WATCHER.get()
    if not watcher and total > 1 and sys.stderr.isatty() and logger.isEnabledFor(logging.INFO):
        from tqdm import tqdm

        with tqdm(desc=doing, total=total, unit=f" {unit}", delay=BAR_SECONDS, leave=False, smoothing=0) as bar:
            yield bar.update
        return
    done, started = 0, time.monotonic()
    logged = started

    def advance(count: int) -> None:
        nonlocal done, logged
        done += count
        if watcher:
            watcher(doing, done, total)
        elif time.monotonic() - logged > LOG_SECONDS and 0 < done < total:
            logged = time.monotonic()
            left = round((logged - started) * (total / done - 1))
            logger.info("%s: %d of %d %s  %d:%02d left", doing, done, total, unit, *divmod(left, 60))

    yield advance
