"""Tunes how memory is kept. That affects the whole process, so the command line does it and the library never does."""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")  # oneDNN's own, and torch's in front of it
KEPT_KERNELS = 16  # a batch has only a few shapes, which every layer repeats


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
