"""Fixtures: tiny byte models of each design, and some ids."""

import pytest
import torch
from support import randomise

from triptych.byte_mamba.modeling_byte_mamba import ByteMambaConfig, ByteMambaForCausalLM

SIZES = {
    "hidden_size": 16, "blocks": [2, 1, 1], "headdim": 8, "d_state": 4, "chunk_size": 8, "position_period": 50,
    "min_pool": [1, 2, 2], "max_pool": [9, 4, 3], "quota_window": 8, "quota_limit": 4, "quota_length": 3,
}  # fmt: skip
ADDITIONS = {
    "ngram_lengths": [2, 3, 5], "ngram_rows": 31, "ngram_size": 4, "light_context": True, "head_size": 6,
    "light_decoder": True, "byte_blocks": 1, "controller_gain": 0.0, "level_sizes": [24, 8, 12],
}  # fmt: skip
DESIGNS = {
    "published": {},
    "two levels, with n-grams": {"levels_used": 2, "ngram_lengths": [4], "ngram_rows": 31, "ngram_size": 4},
    "one level": {"levels_used": 1},
    "light": ADDITIONS | {"levels_used": 1, "quota_window": 1, "quota_length": 1, "context_conv_width": 2},
    "light with three levels": ADDITIONS,
    "flat": ADDITIONS | {"levels_used": 0},
}


def random_model(design):
    """So small that a short text meets every limit, and in float64, where rounding flips no close decision."""
    torch.manual_seed(0)
    model = randomise(ByteMambaForCausalLM(ByteMambaConfig(**SIZES | DESIGNS[design])), 0.2).double().eval()
    if model.controller is not None:
        randomise(model.controller, 2.0)
    return model


@pytest.fixture
def model():
    return random_model("published")


@pytest.fixture
def light():
    return random_model("light")


@pytest.fixture(params=DESIGNS)
def each_design(request):
    return random_model(request.param)


@pytest.fixture
def ids():
    return torch.randint(4, 260, (2, 70), generator=torch.Generator().manual_seed(1))
