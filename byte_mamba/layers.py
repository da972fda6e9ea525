"""The small layers that several parts of the network share."""

import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_byte_mamba import ByteMambaConfig
from .precision import plain_class


def is_hooked(layer: nn.Module) -> bool:
    """Whether it has hooks or a new `forward`. Hooks on all modules at once are for profilers, and do not count."""
    hooks = (layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks)
    return any(hooks) or "forward" in vars(layer)


def is_plain(layer: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `layer` would do nothing but what torch's `kind` does with its `weight`.

    Only then may a fast path read the weight itself. An adapter or a quantiser replaces the layer or its weight.
    """
    return plain_class(layer) is kind and type(layer.weight) is nn.Parameter and not is_hooked(layer)


class QuietLinear(nn.Linear):
    """A linear layer whose weights start small.

    It ends a residual branch, which should add little at first, or a head, which should start undecided.
    """


class FeedForward(nn.Module):
    def __init__(
        self, config: ByteMambaConfig, width: int, hidden: int | None = None, outputs: int | None = None
    ) -> None:
        super().__init__()
        hidden = hidden or config.ffn_expand * width
        self.norm = nn.LayerNorm(width, config.norm_eps)
        self.up = nn.Linear(width, hidden)
        self.down = QuietLinear(hidden, outputs or width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(self.norm(x))))
