"""Which examples each process gets at each step.

A batch is a function of the step number, so a resumed run is at the same place in the data without replaying it.
"""

import math
import os
from functools import lru_cache
from itertools import count

import numpy as np

from triptych.options import RunOptions

MOST_SHUFFLED = 2**22  # examples; a list of more would take memory that matters


def rank() -> int:
    """This process's number under torchrun, from 0."""
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    """How many processes train together."""
    return int(os.environ.get("WORLD_SIZE", 1))


def planned_steps(run: RunOptions, examples: int, batch_size: int, default_epochs: float) -> int:
    return run.max_steps or math.ceil((run.epochs or default_epochs) * examples / (batch_size * world_size()))


@lru_cache(maxsize=2)
def _shuffled(examples: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(examples)


def _example_at(examples: int, seed: int, epoch: int, offset: int) -> int:
    if examples <= MOST_SHUFFLED:
        return int(_shuffled(examples, seed, epoch)[offset])
    # A stride that shares no factor with the count meets each example once. The golden ratio spreads them most evenly.
    stride = next(stride for stride in count(int(0.618034 * examples)) if math.gcd(stride, examples) == 1)
    return (offset * stride + int(np.random.default_rng([seed, epoch]).integers(examples))) % examples


def step_indices(examples: int, batch_size: int, seed: int, step: int) -> list[int]:
    """The examples that all processes together take at a step. Each pass over the data has its own order."""
    size = batch_size * world_size()
    places = (divmod(position, examples) for position in range(step * size, (step + 1) * size))
    return [_example_at(examples, seed, epoch, offset) for epoch, offset in places]


def batch_indices(examples: int, batch_size: int, seed: int, step: int) -> list[int]:
    """This process's share of a step."""
    return step_indices(examples, batch_size, seed, step)[rank() * batch_size :][:batch_size]
