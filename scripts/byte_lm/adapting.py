"""Keeps a model learning while it is scored, as a compressor does. A block is scored first, and only then learned from.

It helps because a text repeats its own names and phrases, which the training data did not have.
"""

import copy
from collections.abc import Iterable, Iterator

import torch

from triptych.byte_lm.reading import Block, Reader, Reading
from triptych.byte_mamba.extra_light import NgramTable
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM
from triptych.errors import UserError

STEP_BYTES = 256  # the optimiser takes a step after each block of this size
RATE_TIMES_WIDTH = 0.02  # the learning rate is this divided by the width, as in training
NGRAM_RATE = 6e-3  # a table's row concerns few bytes, so it can move much further without harming the others
BETAS = (0.0, 0.999)  # with no momentum, a row moves only when its n-gram occurs
WARMUP_STEPS = 20  # Adam's first steps are too long, since it has not yet seen how large the gradients are


class Learner(Reader):
    """Learns from what it reads. `model` is its own copy, so the caller's stays as it is."""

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
