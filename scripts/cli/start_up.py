"""What a command sets up for its whole process, and the library therefore never does: bars, imports and memory."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from triptych.options import DOWNLOAD_BARS

NO_BARS = "HF_HUB_DISABLE_PROGRESS_BARS"
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")  # oneDNN's own, and torch's in front of it
KEPT_KERNELS = 16  # a batch has only a few shapes, which every layer repeats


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


def keep_freed_memory() -> None:
    """Stops glibc from handing freed memory back to the system.

    Otherwise each training step has to fault its activations' pages in again, which is a fifth of a small step's time.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 2**30)
        mallopt(M_MMAP_THRESHOLD, 2**25)  # the most that it allows


def keep_few_kernels() -> None:
    """Call this before torch computes anything.

    oneDNN prepares a kernel for each shape of input, and keeps 1,024 of them. In a server nearly every batch has a new
    shape, so they would fill and fragment a gigabyte.
    """
    for name in KERNEL_CACHES:
        os.environ.setdefault(name, str(KEPT_KERNELS))
