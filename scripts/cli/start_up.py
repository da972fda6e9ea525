"""Makes a command start and end sooner. That affects the whole process, so the library never does it."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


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
