"""Tunes the C allocator. That affects the whole process, so the command line does it and the library never does."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Stops glibc from handing freed memory back to the system.

    Otherwise each training step has to fault its activations' pages in again, which is a fifth of a small step's time.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 2**30)
        mallopt(M_MMAP_THRESHOLD, 2**25)  # the most that it allows
