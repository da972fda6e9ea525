"""Files of any kind as one endless sequence of ids.

Each file stands between BOS and EOS, and the first file follows the last. The files are memory-mapped, so only the
parts being read are in memory.
"""

import hashlib
import logging
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np

from triptych.byte_lm.sources import blocks_of, find_files, report
from triptych.byte_mamba.configuration_byte_mamba import BYTE_OFFSET
from triptych.errors import UserError
from triptych.files.text import PathLike, is_packed

BOS, EOS = 1, 2
IDENTITY_SAMPLES = 64
IDENTITY_SAMPLE_BYTES = 1024
UNPACKED_BLOCK_BYTES = 2**20

logger = logging.getLogger(__name__)


def byte_ids(data: bytes | np.ndarray) -> np.ndarray:
    return np.frombuffer(data, np.uint8).astype(np.int64) + BYTE_OFFSET


class CorpusFile(NamedTuple):
    path: Path
    size: int
    unpacked_at: int | None  # for a packed file: where its content starts in the corpus's temporary file


class ByteCorpus:
    def __init__(self, paths: Sequence[PathLike], outputs: Sequence[Path] = ()) -> None:
        """`outputs` are folders that the run writes, which are left out.

        A packed file cannot be read at random places, so it is unpacked into a temporary file.
        """
        files = []
        with TemporaryFile() as unpacked:
            for path, name in find_files(paths, outputs).items():
                if is_packed(name):
                    start = unpacked.tell()
                    unpacked.writelines(blocks_of(name, UNPACKED_BLOCK_BYTES))
                    files.append(CorpusFile(path, unpacked.tell() - start, start))
                else:
                    path.open("rb").close()  # an unreadable file should stop the run now, and not an hour in
                    files.append(CorpusFile(path, path.stat().st_size, None))
            unpacked.flush()
            # The mapping outlives the closing of the file, and the system frees the space when the process ends.
            self._unpacked = np.memmap(unpacked, np.uint8, "r") if unpacked.tell() else np.empty(0, np.uint8)
        report("Left out, as empty", [file.path for file in files if not file.size])
        self.files = [file for file in files if file.size]
        if not self.files:
            raise UserError(f"there are no bytes to train on in {', '.join(map(str, paths))}")
        if count := sum(file.unpacked_at is not None for file in self.files):
            logger.info("Unpacked %d of the %d files.", count, len(self.files))
        self.bytes = sum(file.size for file in self.files)
        self._starts = [0, *accumulate(file.size + 2 for file in self.files)]

    def __len__(self) -> int:
        return self._starts[-1]

    def content(self, file: CorpusFile) -> np.ndarray:
        if file.unpacked_at is not None:
            return self._unpacked[file.unpacked_at :][: file.size]
        # Mapped anew for each read, because a corpus may have more files than a process may keep open.
        return np.memmap(file.path, np.uint8, "r", shape=file.size)

    def read(self, start: int, count: int) -> np.ndarray:
        """`count` ids from position `start`, which may be any number of times round the corpus."""
        pieces = []
        while count:
            position = start % len(self)
            number = bisect_right(self._starts, position) - 1
            file = self.files[number]
            # Within a file, BOS is at 0, the bytes are at 1 to size, and EOS is at size + 1.
            first = position - self._starts[number]
            end = min(first + count, file.size + 2)
            if first == 0:
                pieces.append(np.array([BOS], np.int64))
            pieces.append(byte_ids(self.content(file)[max(0, first - 1) : end - 1]))
            if end == file.size + 2:
                pieces.append(np.array([EOS], np.int64))
            start, count = start + end - first, count - (end - first)
        return np.concatenate(pieces)

    def identity(self) -> str:
        """A digest of the files' sizes and of some samples. Reading all of a large corpus would take too long."""
        starts = (len(self) * number // IDENTITY_SAMPLES for number in range(IDENTITY_SAMPLES))
        samples = [self.read(start, IDENTITY_SAMPLE_BYTES) for start in starts]
        return hashlib.sha256(np.concatenate([self._starts, *samples]).tobytes()).hexdigest()
