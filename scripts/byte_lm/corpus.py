"""Files and data sets as one endless sequence of ids.

A *document* is a plain file, or one row's text. Each stands between BOS and EOS, and the first follows the last.
Training reads at random places, so packed files and the texts of rows are first copied into one temporary file.
"""

import hashlib
import logging
import weakref
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np

from triptych.byte_lm.settings import CORPUS_DEFAULTS, CorpusOptions
from triptych.byte_lm.sources import blocks_of, find_files, row_texts, text_column_of
from triptych.byte_mamba.configuration_byte_mamba import BYTE_OFFSET
from triptych.errors import UserError
from triptych.files.shards import TRAINING_SPLITS, report
from triptych.files.text import PathLike, is_packed

BOS, EOS = 1, 2
# UTF-8 never has these two bytes, so between the texts of rows they can stand for EOS and BOS. No list of the rows'
# places is then needed, and memory does not grow with their number.
BETWEEN_ROWS = b"\xff\xfe"
IDENTITY_SAMPLES = 64
IDENTITY_SAMPLE_BYTES = 1024
COPIED_BYTES = 2**20

logger = logging.getLogger(__name__)


def byte_ids(data: bytes | np.ndarray) -> np.ndarray:
    return np.frombuffer(data, np.uint8).astype(np.int64) + BYTE_OFFSET


class CorpusFile(NamedTuple):
    path: Path
    size: int  # of its content, with the marks between rows
    copied_at: int | None = None  # where its content starts in the temporary file, if it is there
    rows: int = 0  # none for a plain file

    def ids(self, content: bytes) -> np.ndarray:
        """Of some part of its content."""
        ids = byte_ids(content)
        for mark, special in zip(BETWEEN_ROWS, (EOS, BOS)) if self.rows else ():
            ids[ids == mark + BYTE_OFFSET] = special
        return ids


class ByteCorpus:
    def __init__(
        self,
        paths: Sequence[PathLike],
        outputs: Sequence[Path] = (),
        options: CorpusOptions = CORPUS_DEFAULTS,
        splits: Sequence[str] = TRAINING_SPLITS,
    ) -> None:
        """`outputs` are the run's own folders, which are left out. `splits` chooses among a folder's shards."""
        self._copies = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._copies.close)
        found = find_files(paths, outputs, () if options.raw else splits)
        files = [self._add(path, name, text_column_of(name, options)) for path, name in found.items()]
        report("Left out, as empty", [file.path for file in files if not file.size])
        self.files = [file for file in files if file.size]
        if not self.files:
            raise UserError(f"there are no bytes to read in {', '.join(map(str, paths))}")
        if rows := sum(file.rows for file in self.files):
            logger.info("Read the column %s of %s rows, and no other.", options.text_column or "text", f"{rows:,}")
        self.bytes = sum(file.size - len(BETWEEN_ROWS) * max(0, file.rows - 1) for file in self.files)
        self._starts = [0, *accumulate(file.size + 2 for file in self.files)]

    def _add(self, path: Path, name: Path, column: str | None) -> CorpusFile:
        start, rows = self._copies.tell(), 0
        if column is not None:
            for rows, text in enumerate(row_texts(name, column), 1):
                self._copies.write(BETWEEN_ROWS + text if rows > 1 else text)
        elif is_packed(name):
            self._copies.writelines(blocks_of(name, COPIED_BYTES))
        else:
            path.open("rb").close()  # an unreadable file should stop the run now, and not an hour in
            return CorpusFile(path, path.stat().st_size)
        return CorpusFile(path, self._copies.tell() - start, start, rows)

    def __len__(self) -> int:
        return self._starts[-1]

    def content(self, file: CorpusFile, start: int, end: int) -> bytes:
        """It is read and not mapped, since mapped pages would count as the process's memory."""
        count = min(end, file.size) - start
        if file.copied_at is not None:
            self._copies.seek(file.copied_at + start)
            return self._copies.read(count)
        with file.path.open("rb") as stored:  # a corpus may have more files than a process may keep open
            stored.seek(start)
            if len(content := stored.read(count)) < count:
                raise UserError(f"{file.path} has become shorter since the run began")
            return content

    def read(self, start: int, count: int) -> np.ndarray:
        """`count` ids from position `start`, which may be any number of times round the corpus."""
        pieces = []
        while count:
            position = start % len(self)
            number = bisect_right(self._starts, position) - 1
            file = self.files[number]
            # Within a file, BOS is at 0, the content is at 1 to size, and EOS is at size + 1.
            first = position - self._starts[number]
            end = min(first + count, file.size + 2)
            if first == 0:
                pieces.append(np.array([BOS], np.int64))
            pieces.append(file.ids(self.content(file, max(0, first - 1), end - 1)))
            if end == file.size + 2:
                pieces.append(np.array([EOS], np.int64))
            start, count = start + end - first, count - (end - first)
        return np.concatenate(pieces)

    def blocks(self, size: int) -> Iterator[np.ndarray]:
        """All ids once, but for the first BOS and the last EOS."""
        return (self.read(start, min(size, len(self) - 1 - start)) for start in range(1, len(self) - 1, size))

    def identity(self) -> str:
        """A digest of the files' sizes and of some samples. Reading all of a large corpus would take too long."""
        starts = (len(self) * number // IDENTITY_SAMPLES for number in range(IDENTITY_SAMPLES))
        samples = [self.read(start, IDENTITY_SAMPLE_BYTES) for start in starts]
        return hashlib.sha256(np.concatenate([self._starts, *samples]).tobytes()).hexdigest()
