"""Shows how far a long job has come, and the time left."""

import logging
import sys

from tqdm import tqdm

logger = logging.getLogger(__name__)


def progress(what: str, rows: int | None, is_shown: bool = True) -> tqdm:
    """Nothing is shown of a short job, and a log file gets a line only now and then."""
    is_shown, is_live = is_shown and logger.isEnabledFor(logging.INFO), sys.stderr.isatty()
    timing = {"delay": 1, "mininterval": 0.5 if is_live else 5, "smoothing": 0.05}
    return tqdm(desc=what, total=rows, unit=" rows", disable=not is_shown, leave=not is_live, **timing)
