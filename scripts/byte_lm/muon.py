"""AdamW, except that groups marked `orthogonal` take Muon's update: momentum with its singular values evened out.

Trainer takes one optimiser, and torch's own Muon takes only matrices. A group's `parts` says how many matrices lie
side by side in each of its weights.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # the published coefficients, for five steps
ADAMW_UPDATE_SIZE = 0.2  # its usual root mean square; matching that lets both kinds of group share a rate
LARGEST_STACKED = 2**20  # numbers; smaller matrices of one shape are a third quicker together


def orthogonalised(matrices: Tensor) -> Tensor:
    """For a stack of matrices. The entries come out with a root mean square near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if tall else matrices) / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x) * x.shape[2] ** 0.5


class Muon(torch.optim.AdamW):
    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype, **settings: Any) -> None:
        super().__init__(groups, **settings)
        self.dtype = dtype

    def _direction(self, parameter: Any) -> Tensor:
        state = self.state[parameter]
        if not state:
            state["momentum"] = torch.zeros_like(parameter)
            state["step"] = torch.zeros(())  # AdamW's loader wants one
        momentum = state["momentum"].lerp_(parameter.grad, 1 - MOMENTUM)
        direction = parameter.grad.lerp(momentum, MOMENTUM).to(self.dtype)
        # Under FSDP each process has only some rows, and needs them all.
        return (direction.full_tensor() if isinstance(direction, DTensor) else direction).flatten(1)

    def _update(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        parts = group.get("parts", 1)
        stack = torch.stack([part for one in parameters for part in self._direction(one).chunk(parts, dim=1)])
        for parameter, own in zip(parameters, orthogonalised(stack).split(parts)):
            update = own.transpose(0, 1).reshape(parameter.shape).contiguous()
            if isinstance(parameter, DTensor):
                update = distribute_tensor(update, parameter.device_mesh, parameter.placements, src_data_rank=None)
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            parameter.add_(update, alpha=-group["lr"] * ADAMW_UPDATE_SIZE)
            parameter.grad = None  # so that AdamW passes it by

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            stacks = defaultdict(list)
            for parameter in group["params"] if group.get("orthogonal") else ():
                if parameter.grad is not None:
                    stacks[parameter.shape if parameter.numel() <= LARGEST_STACKED else id(parameter)].append(parameter)
            for parameters in stacks.values():
                self._update(parameters, group)
        return super().step(closure)
