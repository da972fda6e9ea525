"""Runs the model over a text in blocks, with its state carried on, so that the text's size costs no memory."""

import copy
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.byte_lm.corpus import BOS, byte_ids
from triptych.byte_mamba.configuration_byte_mamba import BYTE_OFFSET
from triptych.byte_mamba.extra_light import NgramTable
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM
from triptych.errors import UserError

# For `Learner`:
STEP_BYTES = 256  # the optimiser takes a step after each block of this size
RATE_TIMES_WIDTH = 0.02  # the learning rate is this divided by the width, as in training
NGRAM_RATE = 6e-3  # a table's row concerns few bytes, so it can move much further without harming the others
BETAS = (0.0, 0.999)  # with no momentum, a row moves only when its n-gram occurs
WARMUP_STEPS = 20  # Adam's first steps are too long, since it has not yet seen how large the gradients are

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


class Learner(Reader):
    """Learns from each block after scoring it, as a compressor does. `model` is its own copy of the caller's.

    It helps because a text repeats its own names and phrases, which the training data did not have.
    """

    def __init__(self, model: ByteMambaForCausalLM) -> None:
        if model.precision != "float32" and model.precision != str(model.dtype).removeprefix("torch."):
            raise UserError(f"--adapt learns in float32, so it does not go with --precision {model.precision}")
        super().__init__(copy.deepcopy(model).set_precision("float32").eval().requires_grad_())
        tables = {module.weight: None for module in self.model.modules() if isinstance(module, NgramTable)}
        others = [parameter for parameter in self.model.parameters() if parameter not in tables]
        groups = [
            {"params": others, "lr": RATE_TIMES_WIDTH / model.config.greatest_width},
            {"params": list(tables), "lr": NGRAM_RATE},
        ]
        self.optimizer = torch.optim.Adam(groups, betas=BETAS, fused=True)
        self.warmup = torch.optim.lr_scheduler.LinearLR(self.optimizer, 1 / WARMUP_STEPS, total_iters=WARMUP_STEPS)

    @torch.enable_grad()
    def read(self, blocks: Iterable[Block]) -> Iterator[Reading]:
        for block in blocks:
            for start in range(0, len(block), STEP_BYTES):
                self.cache.detach()
                reading, nats = self.read_block(block[start : start + STEP_BYTES])
                nats.sum().backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.warmup.step()
                yield reading
