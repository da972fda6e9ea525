"""How many bits the model needs for each byte of a file, read as one context in bounded memory."""

import bz2
import lzma
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych import checkpoints
from triptych.byte_lm.corpus import BOS, byte_ids
from triptych.catalog import BYTE_MAMBA
from triptych.text_files import PathLike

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


def pool_lengths(items: Sequence[float]) -> list[float | None]:
    """From the counts of bytes and of each level's pools: a level's mean pool, in items of the level below."""
    return [below / pools if pools else None for below, pools in pairwise(items)]


def score_file(model: Any, path: PathLike) -> dict[str, Any]:
    compressors: dict[str, Any] = {"xz": lzma.LZMACompressor(), "bzip2": bz2.BZ2Compressor()}
    compressed = dict.fromkeys(compressors, 0)
    size, bits, pools = 0, 0.0, torch.zeros(3, dtype=torch.long)
    with Path(path).open("rb") as file:
        for reading in read_blocks(model, iter(lambda: file.read(BLOCK_BYTES), b"")):
            size, bits, pools = (
                size + len(reading.data),
                bits + reading.bits.sum().item(),
                pools + reading.closes.sum(0),
            )
            for name, compressor in compressors.items():
                compressed[name] += len(compressor.compress(reading.data))
    if not size:
        raise ValueError(f"{path} is empty")
    return {
        "bytes": size,
        "bits_per_byte": bits / size,
        **{f"{name}_bits_per_byte": 8 * (compressed[name] + len(c.flush())) / size for name, c in compressors.items()},
        "mean_pool_lengths": dict(zip(("fine", "second", "third"), pool_lengths([size, *pools.tolist()]))),
    }


def load_model(name: PathLike, precision: str | None = None) -> Any:
    model = checkpoints.load(BYTE_MAMBA, name, dtype="auto").model  # float32 would double the release's 5 GB
    checkpoints.use_precision(model, precision)
    return model


def score(model: PathLike, path: PathLike, *, precision: str | None = None) -> dict[str, Any]:
    return score_file(load_model(model, precision), path)
