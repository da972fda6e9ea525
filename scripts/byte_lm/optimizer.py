"""The byte model's optimiser: Muon for the parameter groups that are marked `orthogonal`, and AdamW for the rest.

Muon's update is a matrix's momentum with all its singular values brought near 1. torch has a Muon, but that takes only
matrices, and Trainer takes only one optimiser.

A group may also set `parts`. Each of its weights is then cut into that many blocks of columns, and every block is
treated as a matrix of its own.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from triptych.byte_mamba.extra_light import NgramTable
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM, Decoder, PositionTable

RATE_TIMES_WIDTH = 1.0  # the default learning rate is this divided by the width, since wider layers need a lower one
# The position table learns at this share of the rate. Its gradient is mostly noise, which at the full rate would drown
# the byte embeddings that it is added to.
POSITION_RATE_SHARE = 0.02
WEIGHT_DECAY = 0.1
NGRAM_RATE_SHARE = 2.0
SMALLEST_MUON_SIDE = 16  # a narrower matrix, such as a head's last layer, is left to AdamW

MOMENTUM = 0.95
# Each step applies a x + b x ** 3 + c x ** 5 to the singular values. Each polynomial is the one that most narrows the
# range left by the one before, so four do the work of Muon's usual five. Like those, they end near 0.9.
NEWTON_SCHULZ = (
    (7.2182, -19.547, 13.7314), (4.0758, -3.5193, 0.7883), (3.6334, -2.9879, 0.6592), (2.2348, -1.6034, 0.3756),
)  # fmt: skip
# The other way applies SLOPE x, plus weight x / (x ** 2 + shift) for each fraction. These are fitted to take every
# singular value from 0.002 to 1 to within 0.16 of 0.9, which Muon's usual five steps do less evenly.
SLOPE, FRACTIONS = 0.88, ((0.00843, 1.98e-5), (0.165, 0.00915))
# The usual root mean square of AdamW's update. Muon's is scaled to match, so that both can use one learning rate.
ADAMW_UPDATE_SIZE = 0.2
LARGEST_STACKED = 2**20  # matrices of one shape and up to this many numbers are stacked, which is a third quicker

Group = dict[str, Any]  # torch's parameter group: `params`, and any settings


def _by_iteration(x: Tensor) -> Tensor:
    for a, b, c in NEWTON_SCHULZ:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _by_inverses(x: Tensor) -> Tensor:
    """Two inverses replace ten of the iteration's twelve products. That needs float32, and pays only on a CPU."""
    gram, identity = x @ x.mT, torch.eye(x.shape[1])
    factor = SLOPE * identity
    for weight, shift in FRACTIONS:
        root, _ = torch.linalg.cholesky_ex(gram + shift * identity, upper=True)  # a NaN passes, and the loss shows it
        factor = torch.add(factor, torch.cholesky_inverse(root, upper=True).mT, alpha=weight)
    return factor @ x


def orthogonalised(matrices: Tensor) -> Tensor:
    """Evens out the singular values of each matrix in a stack. The entries come out with a root mean square near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if tall else matrices) / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = _by_inverses(x) if x.is_cpu and x.dtype == torch.float32 else _by_iteration(x)
    return (x.mT if tall else x) * x.shape[2] ** 0.5


class Muon(torch.optim.AdamW):
    def __init__(self, groups: list[Group], dtype: torch.dtype, **settings: Any) -> None:
        """`dtype` is the type to orthogonalise in, and `settings` are AdamW's."""
        super().__init__(groups, **settings)
        self.dtype = dtype

    def _direction(self, parameter: Tensor) -> Tensor:
        """Nesterov's momentum, as a matrix."""
        state, gradient = self.state[parameter], cast(Tensor, parameter.grad)
        if not state:
            state["momentum"] = torch.zeros_like(parameter)
            state["step"] = torch.zeros(())  # never read, but AdamW's `load_state_dict` expects it
        momentum = state["momentum"].lerp_(gradient, 1 - MOMENTUM)
        direction = gradient.lerp(momentum, MOMENTUM).to(self.dtype)
        # Under FSDP each process has only some rows, and needs them all.
        return (direction.full_tensor() if isinstance(direction, DTensor) else direction).flatten(1)

    def _update(self, parameters: list[Tensor], group: Group) -> None:
        parts = group.get("parts", 1)
        stack = torch.stack([part for one in parameters for part in self._direction(one).chunk(parts, dim=1)])
        for parameter, own in zip(parameters, orthogonalised(stack).split(parts)):
            update = own.transpose(0, 1).reshape(parameter.shape).contiguous()
            if isinstance(parameter, DTensor):
                update = distribute_tensor(update, parameter.device_mesh, parameter.placements, src_data_rank=None)
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            parameter.add_(update, alpha=-group["lr"] * ADAMW_UPDATE_SIZE)
            parameter.grad = None  # AdamW skips a parameter that has no gradient

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        for group in self.param_groups:
            stacks = defaultdict(list)
            for parameter in group["params"] if group.get("orthogonal") else ():
                if parameter.grad is not None:
                    is_small = parameter.numel() <= LARGEST_STACKED
                    stacks[parameter.shape if is_small else id(parameter)].append(parameter)
            for parameters in stacks.values():
                self._update(parameters, group)
        return super().step(closure)


def optimizer_for(model: ByteMambaForCausalLM, rate: float | None, orthogonal: bool, dtype: torch.dtype) -> Muon:
    """Without `orthogonal`, it is AdamW for the matrices too. `dtype` is the type to orthogonalise in."""
    # These dicts serve as ordered sets. A checkpoint matches its optimiser state to the parameters by their order.
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv1d)]
    matrices = {
        layer.weight: None
        for layer in layers
        if layer is not model.lm_head and min(layer.weight.shape[:2]) >= SMALLEST_MUON_SIDE
    }
    positions = {module.weight: None for module in model.modules() if isinstance(module, PositionTable)}
    rate = rate or RATE_TIMES_WIDTH / model.config.greatest_width
    # The decoder's first layer is up to five matrices side by side. Taken as one, it would use 40% of Muon's time.
    joined = {module.up.weight: None for module in model.modules() if isinstance(module, Decoder)}
    as_matrices = {"orthogonal": orthogonal, "weight_decay": WEIGHT_DECAY}
    tables = {module.weight: None for module in model.modules() if isinstance(module, NgramTable)}
    groups: list[Group] = [
        {"params": [p for p in matrices if p not in joined], **as_matrices},
        {"params": list(joined), "parts": 2 + model.config.levels_used, **as_matrices},
        {"params": list(positions), "lr": POSITION_RATE_SHARE * rate},
        {"params": [p for p in model.parameters() if p not in matrices | positions | tables]},
    ]
    if tables:
        groups.append({"params": list(tables), "lr": NGRAM_RATE_SHARE * rate, "weight_decay": WEIGHT_DECAY})
    return Muon(groups, dtype, lr=rate, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
