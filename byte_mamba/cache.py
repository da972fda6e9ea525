"""All that the model remembers of the bytes so far. Its size does not depend on how many there were."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from .configuration_byte_mamba import ByteMambaConfig
from .decoder import Memo
from .levels import LevelState, OpenPool
from .mixer import MixerState

Tree = TypeVar("Tree")


class State(NamedTuple):
    """Every tensor in it has the batch as its first dimension."""

    position: Tensor  # B: how many real bytes the row has read
    embeddings: Tensor  # B x (context_conv_width - 1) x D: the local convolution's latest inputs
    levels: tuple[LevelState, ...]
    used_fine: Tensor  # B x D: the fine readout that the last byte read
    control: Tensor  # B x levels: what the controller adds to the close logits at the next byte
    memo: Memo | None  # the decoder's saved work; None if it has to be done again, as after the weights have changed


def map_tensors(function: Callable[..., Tensor], tree: Tree, *others: Tree) -> Tree:
    """Applies `function` to each tensor of some nested tuples, together with the same tensor of each of `others`."""
    if isinstance(tree, Tensor):
        return cast(Tree, function(tree, *others))
    if not isinstance(tree, tuple):
        return tree
    branches = [map_tensors(function, *group) for group in zip(tree, *cast(tuple[tuple, ...], others))]
    return cast(Tree, type(tree)(*branches) if hasattr(tree, "_fields") else tuple(branches))


def state_layout(config: ByteMambaConfig) -> State:
    """A state whose tensors are all empty, to be filled in. Making it needs no model."""
    empty = torch.empty(0)
    pool, mixer = OpenPool(empty, empty, empty, empty), MixerState(empty, empty)
    levels = tuple(LevelState(pool, (mixer,) * blocks, empty, empty) for blocks in config.blocks)
    return State(empty, empty, levels, empty, empty, memo=None)


class ByteMambaCache:
    """Holds the state from one call of `forward` to the next, and each call updates it in place.

    The tensors in it are replaced and never written to, so `copy.copy` gives an independent cache.
    """

    is_compileable = False

    def __init__(self, state: State | None = None) -> None:
        self.state = state
        self.length = 0  # the columns of input seen so far, padding included

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, rows: Tensor) -> None:
        self.state = map_tensors(lambda tensor: tensor[rows.to(tensor.device)], self.state)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.state = map_tensors(lambda tensor: tensor.repeat_interleave(repeats, dim=0), self.state)

    def detach(self) -> None:
        """Call this to keep the cache past an optimiser step. It drops autograd's graph and the decoder's memo."""
        if self.state is not None:
            self.state = map_tensors(Tensor.detach, self.state._replace(memo=None))
