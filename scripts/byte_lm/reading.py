"""Runs the model over a text in blocks, with its state carried on, so that the text's size costs no memory."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.byte_lm.corpus import BOS, byte_ids
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM
from triptych.errors import UserError


class Reading(NamedTuple):
    data: bytes
    bits: Tensor  # each byte's surprise: minus log2 of the probability that the model gave it
    closes: Tensor  # bytes x levels: true where a pool closed after the byte


def check_finite(results: Tensor) -> None:
    if not results.isfinite().all():
        raise UserError(
            "the model's outputs are not finite; its weights are damaged, or come from a training that diverged"
        )


def reading_of(block: bytes, nats: Tensor, closes: Tensor) -> Reading:
    """`closes` is the model's output for a batch of one row."""
    check_finite(nats)
    return Reading(block, nats.cpu().double() / math.log(2), closes[0].cpu())


@torch.inference_mode()
def read_blocks(model: ByteMambaForCausalLM, blocks: Iterable[bytes]) -> Iterator[Reading]:
    """Reads the blocks as consecutive parts of one text, which begins with BOS."""
    output = model(torch.tensor([[BOS]], device=model.device), use_cache=True)
    for block in blocks:
        ids = torch.from_numpy(byte_ids(block)).to(model.device)
        for_first_byte = output.logits[0, -1:]  # predicted at the end of the block before
        output = model(ids[None], cache=output.cache)
        nats = F.cross_entropy(torch.cat([for_first_byte, output.logits[0, :-1]]), ids, reduction="none")
        yield reading_of(block, nats, output.closes)
