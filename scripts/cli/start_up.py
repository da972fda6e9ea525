"""Makes a command start and end sooner. That affects the whole process, so the library never does it."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from triptych.options import DOWNLOAD_BARS

NO_BARS = "HF_HUB_DISABLE_PROGRESS_BARS"


def choose_progress_bars(shows_uploads: bool = False) -> None:
    """transformers would draw a bar for each load and save. It follows the Hub's setting, once it is imported."""
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

    if not shows_uploads and NO_BARS not in os.environ:
        disable_progress_bars()
        enable_progress_bars(DOWNLOAD_BARS)


def no_progress_bars() -> None:
    """For a search that expects no download, and would take a fifth longer if it imported the Hub's client."""
    if "huggingface_hub.utils" in sys.modules:
        choose_progress_bars()
    else:
        os.environ.setdefault(NO_BARS, "1")


@contextmanager
def importing() -> Iterator[None]:
    """Keeps the garbage collector away from what the block imports, both now and at exit.

    torch and transformers make about a million objects that live as long as the process. Going through them again and
    again takes a second on the way in, and another on the way out.
    """
    if "torch" in sys.modules or not gc.isenabled():  # then the process is another program's
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
