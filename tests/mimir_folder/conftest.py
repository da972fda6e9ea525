import pytest
from support import randomise
from transformers import pipeline


@pytest.fixture
def decide(tiny):
    """The folder's own pipeline, on random weights."""
    decide = pipeline("decide", model=str(tiny["mimir"]), trust_remote_code=True, device="cpu")
    randomise(decide.model)
    return decide
