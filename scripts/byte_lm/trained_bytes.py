"""Knows again the bytes that a model was trained on, so that they can be left out of its figures.

A model's folder keeps a digest of each block of its training files. A test file is searched for those blocks at every
offset. That finds a copy under any name, packed or not, and any excerpt of two blocks or more.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from triptych.byte_lm.corpus import ByteCorpus
from triptych.errors import checking

FILE = "trained_bytes.safetensors"  # it is not published
VERSION = "1"
BLOCK = 1024  # a shorter text may well recur by itself, as the lines of a log do
# A digest is the sum of a block's bytes, each times its own factor, modulo 2 ** 64. Stored digests depend on these.
FACTORS = np.frombuffer(hashlib.shake_128(b"triptych").digest(8 * BLOCK), "<u8")
BLOCKS_AT_ONCE = 1024


def _digests(data: np.ndarray, step: int) -> Iterator[np.ndarray]:
    """Of the blocks that start at every `step`th byte. Data of less than a block is one block, filled with zeros."""
    if len(data) < BLOCK:
        data = np.pad(data, (0, BLOCK - len(data)))
    for start in range(0, len(data) - BLOCK + 1, BLOCKS_AT_ONCE * BLOCK):
        part = data[start : start + (BLOCKS_AT_ONCE + 1) * BLOCK - 1].astype(np.uint64)
        yield sliding_window_view(part, BLOCK)[::step] @ FACTORS


def trained_digests(corpus: ByteCorpus, start: Path | None) -> np.ndarray:
    """Those of the corpus, and of what the model in `start` was trained on before. They are sorted."""
    parts = [digests for file in corpus.files for digests in _digests(corpus.content(file), BLOCK)]
    if start is not None and (start / FILE).exists():
        with checking(f"{start / FILE} is damaged, and you may delete it", (SafetensorError, KeyError)):
            parts.append(load_file(start / FILE)["digests"])
    return np.unique(np.concatenate(parts))


def save_digests(digests: np.ndarray, folder: Path) -> None:
    save_file({"digests": digests}, folder / FILE, {"version": VERSION})


def unseen_bytes(text: bytes, trained: np.ndarray) -> bytes:
    """`text` without the trained blocks in it. A copy need not end with a block, so the bytes next to one go too."""
    data, is_unseen = np.frombuffer(text, np.uint8), np.ones(len(text), bool)
    found = (trained[trained.searchsorted(digests) % len(trained)] == digests for digests in _digests(data, 1))
    for start in np.flatnonzero(np.concatenate(list(found))):
        is_unseen[max(0, start - BLOCK + 1) : start + 2 * BLOCK - 1] = False
    return data[is_unseen].tobytes()
