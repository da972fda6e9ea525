import platform
import re
from pathlib import Path

import pytest

from triptych.server.served import _give_back_memory


def resident_mb():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_between_living_blocks_goes_back_to_the_system():
    blocks = [b"x" * 2**16 for _ in range(2048)]  # 128 MB, in pieces that are too small to be mapped by themselves
    blocks[:] = blocks[::16]
    before = resident_mb()
    _give_back_memory()
    assert before - resident_mb() > 64
