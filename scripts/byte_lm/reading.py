"""Runs the model over a text in blocks, with its state carried on, so that the text's size costs no memory."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.byte_lm.corpus import BOS, byte_ids
from triptych.byte_mamba.configuration_byte_mamba import BYTE_OFFSET
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM
from triptych.errors import UserError

Block = bytes | np.ndarray  # some bytes, or their ids with EOS and BOS between documents


class Reading(NamedTuple):
    data: bytes
    bits: Tensor  # each byte's surprise: minus log2 of the probability that the model gave it
    closes: Tensor  # bytes x levels: true where a pool closed after the byte


def check_finite(results: Tensor) -> None:
    if not results.isfinite().all():
        raise UserError(
            "the model's outputs are not finite; its weights are damaged, or come from a training that diverged"
        )


class Reader:
    """Reads blocks as consecutive parts of one text, which begins with BOS."""

    def __init__(self, model: ByteMambaForCausalLM) -> None:
        with torch.no_grad():
            output = model(torch.tensor([[BOS]], device=model.device), use_cache=True)
        self.model, self.cache = model, output.cache
        self.for_first_byte = output.logits[0, -1:]  # a block's first byte is predicted at the end of the one before

    def read_block(self, block: Block) -> tuple[Reading, Tensor]:
        """Also gives each byte's loss, in nats, to learn from. EOS and BOS are read, but are not in the `Reading`."""
        numbers = torch.from_numpy(byte_ids(block) if isinstance(block, bytes) else block).long()
        ids, is_byte = numbers.to(self.model.device), numbers >= BYTE_OFFSET
        output = self.model(ids[None], cache=self.cache)
        nats = F.cross_entropy(torch.cat([self.for_first_byte, output.logits[0, :-1]]), ids, reduction="none")
        self.for_first_byte = output.logits[0, -1:].detach()
        check_finite(nats)
        data, bits = bytes((numbers[is_byte] - BYTE_OFFSET).tolist()), nats.detach().cpu().double() / math.log(2)
        return Reading(data, bits[is_byte], output.closes[0].cpu()[is_byte]), nats


@torch.inference_mode()
def read_blocks(model: ByteMambaForCausalLM, blocks: Iterable[Block]) -> Iterator[Reading]:
    reader = Reader(model)
    for block in blocks:
        yield reader.read_block(block)[0]
