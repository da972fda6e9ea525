"""The controller: it reads the decoder's output at one byte, and nudges the close decisions at the next.

For each level it scores three actions. Hold leaves the decision alone, refresh makes a close likelier, and compress
makes it less likely. The functions take the layer as an argument, because an adapter library may replace it.
"""

from torch import Tensor, nn

from .configuration_byte_mamba import LEVELS
from .rows import wide

ACTIONS = 3
HOLD, REFRESH, COMPRESS = range(ACTIONS)


class Controller(nn.Linear):
    """Its weights start at zero, where the three actions are equally likely and nothing is nudged."""


def action_logits(controller: nn.Module, hidden: Tensor) -> Tensor:
    """B x T x D gives B x T x levels x actions. The input is detached, so that their loss trains only this layer."""
    return wide(controller(hidden.detach())).unflatten(-1, (LEVELS, ACTIONS))


def nudges(controller: nn.Module, hidden: Tensor, gain: float) -> Tensor:
    """B x T x D gives B x T x levels: what is added to the close logits at the byte after each."""
    actions = action_logits(controller, hidden).detach().softmax(-1)
    return gain * (actions[..., REFRESH] - actions[..., COMPRESS])
