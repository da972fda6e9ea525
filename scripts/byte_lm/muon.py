"""AdamW, except that groups marked `orthogonal` take Muon's update: momentum with its singular values evened out.

Trainer takes one optimiser, and torch's own Muon takes only matrices.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # the published coefficients, for five steps
ADAMW_UPDATE_SIZE = 0.2  # its usual root mean square; matching that lets both kinds of group share a rate


def orthogonalised(matrix: Tensor) -> Tensor:
    if isinstance(matrix, DTensor):  # under FSDP each process has only some rows, and needs them all
        whole = orthogonalised(matrix.full_tensor()).contiguous()
        return distribute_tensor(whole, matrix.device_mesh, matrix.placements, src_data_rank=None)
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix) / matrix.norm().clamp(min=1e-7)
    a, b, c = NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if tall else x


class Muon(torch.optim.AdamW):
    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype, **settings: Any) -> None:
        super().__init__(groups, **settings)
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"] if group.get("orthogonal") else ():
                if (gradient := parameter.grad) is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                    state["step"] = torch.zeros(())  # AdamW's loader wants one
                direction = gradient.lerp(state["momentum"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM).flatten(1)
                update = orthogonalised(direction.to(self.dtype)).reshape(parameter.shape)
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.add_(update, alpha=-group["lr"] * ADAMW_UPDATE_SIZE * max(direction.shape) ** 0.5)
                parameter.grad = None  # so that AdamW passes it by
        return super().step(closure)
