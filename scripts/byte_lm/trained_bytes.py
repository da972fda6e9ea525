"""Knows again the bytes that a model was trained on, so that they can be left out of its figures.

A model's folder keeps a digest of each block of its training data, and of each row. Test data is searched for those
blocks at every offset. That finds a copy under any name and in any container, and any excerpt of two blocks or more.
The digests stay on disk, so that memory does not grow with the corpus.
"""

import hashlib
import json
import shutil
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors import SafetensorError, safe_open

from triptych.byte_lm.corpus import BETWEEN_ROWS, BOS, EOS, ByteCorpus, CorpusFile
from triptych.errors import checking

FILE = "trained_bytes.safetensors"  # it is not published
VERSION = "2"  # version 1 has no digests of rows, and is sorted
BLOCK = 1024  # a shorter text may well recur by itself, as the lines of a log do
# A digest is the sum of a block's bytes, each times its own factor, modulo 2 ** 64. Stored digests depend on these.
FACTORS = np.frombuffer(hashlib.shake_128(b"triptych").digest(8 * BLOCK), "<u8")
BYTES_AT_ONCE = 2**20  # a multiple of BLOCK


def _block_digests(data: bytes, step: int) -> np.ndarray:
    """Of the blocks that start at every `step`th byte. Data of less than a block is one block, filled with zeros."""
    numbers = np.frombuffer(data.ljust(BLOCK, b"\0"), np.uint8).astype(np.uint64)
    return sliding_window_view(numbers, BLOCK)[::step] @ FACTORS


def _row_digests(rows: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.sha256(row).digest()[:8] for row in rows), "<u8")


def _digests_of(corpus: ByteCorpus, file: CorpusFile) -> Iterator[np.ndarray]:
    open_row = b""
    for start in range(0, file.size, BYTES_AT_ONCE):
        part = corpus.content(file, start, start + BYTES_AT_ONCE)
        yield _block_digests(part, BLOCK)
        if file.rows:
            *rows, open_row = (open_row + part).split(BETWEEN_ROWS)
            yield _row_digests(rows)
    yield _row_digests([open_row] if file.rows else [])


class TrainedBytes:
    def __init__(self, corpus: ByteCorpus, start: Path | None = None) -> None:
        """The digests of the corpus, and of what the model in `start` was trained on before."""
        self._file = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.writelines(digests.tobytes() for file in corpus.files for digests in _digests_of(corpus, file))
        if start is not None and (start / FILE).exists():
            with checking(f"{start / FILE} is damaged, and you may delete it", SafetensorError):
                stored = safe_open(start / FILE, "numpy").get_slice("digests")
            (count,) = stored.get_shape()
            for first in range(0, count, BYTES_AT_ONCE):
                self._file.write(stored[first : min(count, first + BYTES_AT_ONCE)].tobytes())

    def save(self, folder: Path) -> None:
        """safetensors' own writer wants the whole tensor in memory. A file is a length, a header and the data."""
        size = self._file.seek(0, 2)
        tensor = {"dtype": "U64", "shape": [size // 8], "data_offsets": [0, size]}
        header = json.dumps({"__metadata__": {"version": VERSION}, "digests": tensor}).encode()
        self._file.seek(0)
        with (folder / FILE).open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            shutil.copyfileobj(self._file, file)

    def _are_known(self, digests: np.ndarray) -> np.ndarray:
        known = np.zeros(len(digests), bool)
        self._file.seek(0)
        while part := self._file.read(BYTES_AT_ONCE):
            own = np.sort(np.frombuffer(part, "<u8"))
            known |= own[own.searchsorted(digests) % len(own)] == digests
        return known

    def _unseen_in(self, content: bytes, has_rows: bool) -> bytes:
        """A copy need not end with a block, so the bytes next to a trained one go too."""
        if has_rows:
            rows = content.split(BETWEEN_ROWS)
            content = BETWEEN_ROWS.join(row for row, seen in zip(rows, self._are_known(_row_digests(rows))) if not seen)
        is_unseen = np.ones(len(content), bool)
        for first in range(0, max(1, len(content) - BLOCK + 1), BYTES_AT_ONCE):
            digests = _block_digests(content[first : first + BYTES_AT_ONCE + BLOCK - 1], 1)
            for start in first + np.flatnonzero(self._are_known(digests)):
                is_unseen[max(0, start - BLOCK + 1) : start + 2 * BLOCK - 1] = False
        return np.frombuffer(content, np.uint8)[is_unseen].tobytes()

    def unseen_ids(self, test: ByteCorpus) -> np.ndarray:
        """What `test.blocks` gives, in one piece, and without the trained rows and blocks."""
        parts = [np.empty(0, np.int16)]
        for file in test.files:
            if unseen := self._unseen_in(test.content(file, 0, file.size), file.rows > 0):
                parts += [np.array([EOS, BOS], np.int16), file.ids(unseen).astype(np.int16)]
        return np.concatenate(parts)[2:]
