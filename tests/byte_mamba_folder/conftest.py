import pytest
import torch
from support import randomise

from triptych.byte_mamba.modeling_byte_mamba import ByteMambaConfig, ByteMambaForCausalLM

SIZES = {
    "hidden_size": 16, "blocks": [2, 1, 1], "headdim": 8, "d_state": 4, "chunk_size": 8, "position_period": 50,
    "min_pool": [1, 2, 2], "max_pool": [9, 4, 3], "quota_window": 8, "quota_limit": 4, "quota_length": 3,
}  # fmt: skip


@pytest.fixture
def model():
    """So small that a short text meets every limit, and in float64, where rounding flips no close decision."""
    torch.manual_seed(0)
    model = randomise(ByteMambaForCausalLM(ByteMambaConfig(**SIZES)), 0.2).double().eval()
    randomise(model.controller, 2.0)
    return model


@pytest.fixture
def ids():
    return torch.randint(4, 260, (2, 70), generator=torch.Generator().manual_seed(1))
