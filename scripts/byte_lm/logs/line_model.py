"""A small byte model that learns a log's kinds of line in seconds.

It learns each kind once, however often that occurs, and reads the lines folded. So it spends no bits on times and ids.
"""

import logging
import random
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import get_wsd_schedule

from triptych.byte_lm.logs.folding import PLACEHOLDER
from triptych.byte_lm.logs.slots import SLOT
from triptych.byte_lm.optimizer import optimizer_for
from triptych.byte_lm.presets import build
from triptych.byte_lm.reading import check_finite
from triptych.byte_mamba.extra_lines import BOS, line_ids
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM
from triptych.hub.kinds import Checkpoint

SIZES = {"hidden_size": 64, "level_sizes": (96, 96, 96), "blocks": (1, 1, 1), "d_state": 16, "ngram_rows": 16_381}
STEP_BYTES = 2048
LEAST_STEPS, MOST_STEPS = 30, 150
PASSES = 8  # over the kinds, as far as the steps allow
PIECE_BYTES = 256  # a longer line is learned in pieces
SCORED_CHARACTERS = 1024
SEED = 0

logger = logging.getLogger(__name__)


def _as_bytes(name: str) -> bytes:
    return name[:SCORED_CHARACTERS].replace(SLOT, PLACEHOLDER).encode("utf-8", "replace")


def _batches(lines: Sequence[bytes]) -> list[Tensor]:
    """Lines of like length share a batch. Each row starts as a line does when it is scored."""
    pieces = [piece for line in lines for piece in line_ids(line).split(PIECE_BYTES)]
    rows = iter(sorted((torch.cat([torch.tensor([BOS]), piece]) for piece in pieces), key=len, reverse=True))
    return [pad_sequence([row, *islice(rows, STEP_BYTES // len(row) - 1)], batch_first=True) for row in rows]


def _shuffled_forever(batches: list[Tensor]) -> Iterator[Tensor]:
    draw = random.Random(SEED)
    while batches:
        yield from draw.sample(batches, len(batches))


class LineModel:
    def __init__(self, checkpoint: Checkpoint[ByteMambaForCausalLM]) -> None:
        self.checkpoint = checkpoint

    def __call__(self, names: Sequence[str]) -> list[np.ndarray]:
        """The surprise of each character of each kind's name, in bits. That of its end is added to the last."""
        lines, result = list(map(_as_bytes, names)), []
        for line, bits in zip(lines, self.checkpoint.model.score_lines(lines)):
            check_finite(bits)
            starts = np.flatnonzero(np.frombuffer(line, np.uint8) >> 6 != 0b10)  # in UTF-8, these begin a character
            result.append(np.add.reduceat(bits.numpy(), starts))
        return result


@torch.enable_grad()
def learn_lines(names: Sequence[str]) -> LineModel:
    """The same kinds give the same model. The caller's random numbers are left alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(SEED)
        checkpoint = build("small", None, **SIZES)
    logger.info("Learning %s kinds of line.", f"{len(names):,}")
    batches, model = _batches(list(map(_as_bytes, names))), checkpoint.model.train()
    steps = min(max(LEAST_STEPS, PASSES * len(batches)), MOST_STEPS)
    optimizer = optimizer_for(model)
    schedule = get_wsd_schedule(optimizer, steps // 10, steps // 2, steps, decay_type="linear")
    for ids in islice(_shuffled_forever(batches), steps):
        is_real = ids != model.config.pad_token_id
        model(ids, is_real, labels=ids.where(is_real, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.eval()
    return LineModel(checkpoint)
