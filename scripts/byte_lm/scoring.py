"""How many bits the model needs for each byte of a file, read as one context in bounded memory."""

import bz2
import lzma
import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.byte_lm.corpus import BOS, byte_ids
from triptych.byte_lm.kind import BYTE_MAMBA
from triptych.byte_mamba.configuration_byte_mamba import LEVELS
from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.hub import checkpoints
from triptych.hub.devices import place_model

BLOCK_BYTES = 16_384


class Reading(NamedTuple):
    data: bytes
    bits: Tensor  # each byte's surprise
    closes: Tensor  # bytes x levels: true where a pool closed after the byte


@torch.inference_mode()
def read_blocks(model: Any, blocks: Iterable[bytes]) -> Iterator[Reading]:
    """The blocks follow each other, and BOS comes before the first."""
    output = model(torch.tensor([[BOS]], device=model.device), use_cache=True)
    for block in blocks:
        ids, last = torch.from_numpy(byte_ids(block)).to(model.device), output.logits[0, -1:]
        output = model(ids[None], cache=output.cache)
        nats = F.cross_entropy(torch.cat([last, output.logits[0, :-1]]), ids, reduction="none")
        yield Reading(block, nats.cpu().double() / math.log(2), output.closes[0].cpu())


class PoolTally:
    """Counts each level's pools over readings that follow each other."""

    def __init__(self) -> None:
        self.items, self.pooled_items, self.pools = ([0] * LEVELS for _ in range(3))

    def add(self, closes: Tensor) -> Self:
        for level, (items, ends) in enumerate(pairwise([torch.ones_like(closes[:, 0]), *closes.T])):
            if ends.any():
                self.pooled_items[level] = self.items[level] + int(items.cumsum(0)[ends][-1])
            self.items[level] += int(items.sum())
            self.pools[level] += int(ends.sum())
        return self

    def mean_lengths(self) -> list[float | None]:
        """Of the closed pools, in items of the level below."""
        return [items / pools if pools else None for items, pools in zip(self.pooled_items, self.pools)]


def score_file(model: Any, path: PathLike) -> dict[str, Any]:
    compressors: dict[str, Any] = {"xz": lzma.LZMACompressor(), "bzip2": bz2.BZ2Compressor()}
    compressed = dict.fromkeys(compressors, 0)
    size, bits, pools = 0, 0.0, PoolTally()
    with Path(path).open("rb") as file:
        for reading in read_blocks(model, iter(lambda: file.read(BLOCK_BYTES), b"")):
            size, bits = size + len(reading.data), bits + reading.bits.sum().item()
            pools.add(reading.closes)
            for name, compressor in compressors.items():
                compressed[name] += len(compressor.compress(reading.data))
    if not size:
        raise UserError(f"{path} is empty")
    return {
        "bytes": size,
        "bits_per_byte": bits / size,
        **{f"{name}_bits_per_byte": 8 * (compressed[name] + len(c.flush())) / size for name, c in compressors.items()},
        "mean_pool_lengths": dict(zip(("fine", "second", "third"), pools.mean_lengths())),
    }


def load_model(name: PathLike, precision: str | None = None) -> Any:
    model = checkpoints.load(BYTE_MAMBA, name, dtype="auto").model  # float32 would double the release's 5 GB
    place_model(model, None, precision)
    return model


def score(model: PathLike, path: PathLike, *, precision: str | None = None) -> dict[str, Any]:
    return score_file(load_model(model, precision), path)
