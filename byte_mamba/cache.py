"""All that the model remembers of the bytes so far. Its size does not depend on how many there were."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .decoder import Memo
from .levels import LevelState


class State(NamedTuple):
    """Every tensor has the batch first."""

    position: Tensor  # B
    embeddings: Tensor  # B x (context_conv_width - 1) x D: the local convolution's latest inputs
    levels: tuple[LevelState, ...]
    used_fine: Tensor  # B x D: the fine readout that the last byte read
    control: Tensor  # B x levels: what the last byte adds to the next close logits
    memo: Memo | None  # None after the weights have changed


def map_tensors(function: Callable[..., Tensor], tree: Any, *others: Any) -> Any:
    """Applies `function` to the matching tensors of nested tuples."""
    if tree is None:
        return None
    if isinstance(tree, Tensor):
        return function(tree, *others)
    branches = [map_tensors(function, *group) for group in zip(tree, *others)]
    return type(tree)(*branches) if hasattr(tree, "_fields") else tuple(branches)


class ByteMambaCache:
    """`forward` updates it in place; `copy.copy` gives an independent one, since tensors in it are never written to."""

    is_compileable = False

    def __init__(self, state: State | None = None) -> None:
        self.state = state
        self.length = 0  # columns of input seen, padding included

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, rows: Tensor) -> None:
        self.state = map_tensors(lambda tensor: tensor[rows.to(tensor.device)], self.state)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.state = map_tensors(lambda tensor: tensor.repeat_interleave(repeats, dim=0), self.state)

    def detach(self) -> None:
        """Readies the cache to be carried past an optimiser step."""
        if self.state is not None:
            self.state = map_tensors(Tensor.detach, self.state._replace(memo=None))
