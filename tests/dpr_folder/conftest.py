import pytest
from support import randomise

from triptych.retrieval.presets import build


@pytest.fixture
def retriever():
    """A model whose two towers and two prefixes differ, with its tokenizer."""
    model, tokenizer, _ = build("tiny", use_biencoder=True, question_prefix="ask: ", passage_prefix="read: ")
    return randomise(model), tokenizer
