"""Files of any kind as one ring of ids, each file between BOS and EOS. Only what is read is in memory."""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from triptych.byte_mamba.configuration_byte_mamba import BYTE_OFFSET
from triptych.errors import UserError
from triptych.files.text import PathLike

BOS, EOS = 1, 2
IDENTITY_SAMPLES = 64


def byte_ids(data: bytes | np.ndarray) -> np.ndarray:
    return np.frombuffer(data, np.uint8).astype(np.int64) + BYTE_OFFSET


def _files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = (file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts))
    return sorted(file for file in visible if file.is_file())


class ByteCorpus:
    def __init__(self, paths: Sequence[PathLike]) -> None:
        sizes = {file.resolve(): file.stat().st_size for path in paths for file in _files_under(Path(path))}
        self.files = [(file, size) for file, size in sizes.items() if size]
        if not self.files:
            raise UserError(f"there are no bytes to train on in {', '.join(map(str, paths))}")
        for file, _ in self.files:
            file.open("rb").close()  # an unreadable file should stop the run now, not an hour in
        self.bytes = sum(sizes.values())
        self._starts = [0, *accumulate(size + 2 for _, size in self.files)]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, count: int) -> np.ndarray:
        pieces = []
        while count:
            number = bisect_right(self._starts, start % len(self)) - 1
            (file, size), first = self.files[number], start % len(self) - self._starts[number]
            end = min(first + count, size + 2)
            body = byte_ids(np.memmap(file, np.uint8, "r", shape=size)[max(0, first - 1) : end - 1])
            pieces += [np.full(int(first == 0), BOS), body, np.full(int(end == size + 2), EOS)]
            start, count = start + end - first, count - (end - first)
        return np.concatenate(pieces)

    def identity(self) -> str:
        """From the files' sizes and from samples, since reading all of a large corpus would take too long."""
        samples = [self.read(len(self) * n // IDENTITY_SAMPLES, 1024) for n in range(IDENTITY_SAMPLES)]
        return hashlib.sha256(np.concatenate([self._starts, *samples]).tobytes()).hexdigest()
