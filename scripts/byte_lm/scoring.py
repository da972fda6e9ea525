"""How many bits the model needs for each byte of a file. The whole file is one context."""

import bz2
import lzma
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Self, TypedDict

import torch
from torch import Tensor

from triptych.byte_lm.corpus import ByteCorpus
from triptych.byte_lm.kind import BYTE_MAMBA
from triptych.byte_lm.reading import Block, Learner, read_blocks
from triptych.byte_lm.settings import CORPUS_DEFAULTS, CorpusOptions
from triptych.byte_lm.sources import blocks_of, check_exists, name_of, text_column_of
from triptych.byte_mamba.configuration_byte_mamba import BYTE_IDS, LEVELS
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM
from triptych.errors import UserError
from triptych.files.shards import EVALUATION_SPLITS
from triptych.files.text import PathLike
from triptych.hub import checkpoints
from triptych.hub.devices import place_model
from triptych.options import OPEN_PLACEMENT, Placement

BLOCK_BYTES = 16_384
LEVEL_NAMES = ("fine", "second", "third")


class Score(TypedDict, total=False):
    bytes: int
    trained_bytes: int  # only from `train`: so many more were left out, because the model was trained on them
    bits_per_byte: float
    xz_bits_per_byte: float
    bzip2_bits_per_byte: float
    mean_pool_lengths: dict[str, float | None]  # by level, in the level's items; None if it closed no pool


class PoolTally:
    """Counts each level's pools over readings that follow each other."""

    def __init__(self) -> None:
        self.items = [0] * LEVELS
        self.pooled_items = [0] * LEVELS  # those in closed pools
        self.pools = [0] * LEVELS

    def add(self, closes: Tensor) -> Self:
        # The fine level has an item at every byte, and a higher level wherever the one below closed a pool.
        for level, (items, ends) in enumerate(pairwise([torch.ones_like(closes[:, 0]), *closes.T])):
            if ends.any():
                self.pooled_items[level] = self.items[level] + int(items.cumsum(0)[ends][-1])
            self.items[level] += int(items.sum())
            self.pools[level] += int(ends.sum())
        return self

    def mean_lengths(self) -> list[float | None]:
        """For each level, how many items its closed pools hold on average."""
        return [items / pools if pools else None for items, pools in zip(self.pooled_items, self.pools)]


def score_blocks(model: ByteMambaForCausalLM, blocks: Iterable[Block], adapt: bool = False) -> Score:
    """The blocks are consecutive parts of one text. Without any, the score is an empty dict."""
    xz, bzip2 = lzma.LZMACompressor(), bz2.BZ2Compressor()
    size, xz_size, bzip2_size, bits, pools = 0, 0, 0, 0.0, PoolTally()
    for reading in Learner(model).read(blocks) if adapt else read_blocks(model, blocks):
        size += len(reading.data)
        xz_size += len(xz.compress(reading.data))
        bzip2_size += len(bzip2.compress(reading.data))
        bits += reading.bits.sum().item()
        pools.add(reading.closes)
    if not size:
        return {}
    return Score(
        bytes=size,
        bits_per_byte=bits / size,
        xz_bits_per_byte=8 * (xz_size + len(xz.flush())) / size,
        bzip2_bits_per_byte=8 * (bzip2_size + len(bzip2.flush())) / size,
        mean_pool_lengths=dict(zip(LEVEL_NAMES, pools.mean_lengths())),
    )


def score_file(
    model: ByteMambaForCausalLM, path: PathLike, adapt: bool = False, corpus: CorpusOptions = CORPUS_DEFAULTS
) -> Score:
    blocks: Iterable[Block] = blocks_of(path, BLOCK_BYTES)
    if Path(path).is_dir() or (Path(path).is_file() and text_column_of(Path(path), corpus)):
        blocks = ByteCorpus([path], (), corpus, EVALUATION_SPLITS).blocks(BLOCK_BYTES)
    if not (figures := score_blocks(model, blocks, adapt)):
        raise UserError(f"{name_of(path)} is empty")
    return figures


def check_vocabulary(model: ByteMambaForCausalLM, name: PathLike) -> None:
    if model.config.vocab_size < BYTE_IDS:
        raise UserError(f"{name} has a vocab_size of {model.config.vocab_size}, but any byte may need up to {BYTE_IDS}")


def load_model(name: PathLike, placement: Placement = OPEN_PLACEMENT) -> ByteMambaForCausalLM:
    """The weights keep the type that they are stored in, because float32 would double the release size's 5 GB."""
    model = checkpoints.load(BYTE_MAMBA, name, dtype="auto").model
    check_vocabulary(model, name)
    place_model(model, placement)
    return model


def score(
    model: PathLike,
    path: PathLike,
    *,
    adapt: bool = False,
    precision: str | None = None,
    device: str | None = None,
    corpus: CorpusOptions = CORPUS_DEFAULTS,
) -> Score:
    """Scores the file, data set or folder at `path` with the model in the folder or repository `model`.

    A packed file is unpacked, and `-` is standard input. With `adapt`, a copy of the model learns as it reads.
    """
    check_exists(path, corpus)
    return score_file(load_model(model, Placement(device, precision)), path, adapt, corpus)
