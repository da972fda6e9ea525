"""What a trained retriever's card says that it is for. No question or passage is quoted, since a card is published."""

from triptych.dpr.configuration_dpr import DPRConfig, Side
from triptych.hub.cards import Purpose, as_code, as_text

# The source card's examples are about bees. A tuned model's ask for texts of the kind that it was trained on.
EXAMPLE_SWAPS = {
    '"What do bees make?"': '"Your question"',
    '"Bees make honey."': '"A passage"',
    '"Tides"': '"A title"',
    '"The moon moves the sea."': '"Its text"',
}


def _reading(config: DPRConfig, side: Side) -> str:
    limit, prefix = config.max_length_for(side), config.prefix_for(side)
    steps = [f"given the prefix {as_code(prefix)}"] if prefix else []
    steps += [f"cut to {limit:,} tokens"] if limit else []
    return f" A {side} is {' and '.join(steps)}." if steps else ""


def purpose_of(config: DPRConfig, data: str) -> Purpose:
    """`data` is the name of the training data."""
    towers = "two towers" if config.use_biencoder else "one tower"
    summary = (
        f"This one is tuned for questions and passages like those of {as_text(data)}, and may do worse on others. It "
        f"has {towers}, and its vectors have {config.embedding_size:,} numbers.{_reading(config, 'question')}"
        f"{_reading(config, 'passage')}"
    )
    return Purpose(f"DPR for {as_text(data)}", summary, swaps=EXAMPLE_SWAPS)
