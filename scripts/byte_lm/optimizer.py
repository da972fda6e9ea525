"""Which of the byte model's parameters learn in which way, and how fast."""

import torch
from torch import nn

from triptych.byte_lm.muon import Group, Muon
from triptych.byte_mamba.extra_light import NgramTable
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM, Decoder, PositionTable

RATE_TIMES_WIDTH = 1.0  # the default learning rate is this divided by the width, since wider layers need a lower one
# The position table learns at this share of the rate. Its gradient is mostly noise, which at the full rate would drown
# the byte embeddings that it is added to.
POSITION_RATE_SHARE = 0.02
WEIGHT_DECAY = 0.1
NGRAM_RATE_SHARE = 2.0
NGRAM_WEIGHT_DECAY = 0.1
SMALLEST_MUON_SIDE = 16  # a narrower matrix, such as a head's last layer, is left to AdamW


def optimizer_for(
    model: ByteMambaForCausalLM, rate: float | None = None, orthogonal: bool = True, dtype: torch.dtype = torch.float32
) -> Muon:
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
        groups.append({"params": list(tables), "lr": NGRAM_RATE_SHARE * rate, "weight_decay": NGRAM_WEIGHT_DECAY})
    return Muon(groups, dtype, lr=rate, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
