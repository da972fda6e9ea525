"""The small layers that several parts of the network share."""

import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_byte_mamba import ByteMambaConfig
from .precision import plain_class


def is_plain(layer: nn.Module, kind: type[nn.Module] = nn.Module) -> bool:
    """Whether `layer` is a `kind` of torch's or ours, with nothing added. Only then may a fast path read its weights.

    An adapter or a quantiser replaces the layer or its weight. Hooks on all modules at once are for profilers, and do
    not count.
    """
    own, packages = plain_class(layer), ("torch.nn.modules", __name__.rpartition(".")[0])
    hooks = (layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks)
    is_stock = issubclass(own, kind) and own.__module__.rpartition(".")[0] in packages
    is_wrapped = any(hooks) or "forward" in vars(layer) or layer._compiled_call_impl is not None
    return is_stock and not is_wrapped and all(type(one) is nn.Parameter for one in layer.parameters(recurse=False))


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
