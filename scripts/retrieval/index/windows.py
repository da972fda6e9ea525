"""Cuts a passage that is too long for the model into windows. Each gets a vector, and the best one counts."""

from collections.abc import Iterator

from triptych.retrieval.index.encoders import Encoder

# In tokens. Some models read far more at once, but one sentence is then lost in the vector, and attention's memory
# grows with the square of the length.
LONGEST_WINDOW = 512
OVERLAP = 80  # in characters, on either side of a cut, so that most sentences stand whole in some window
SHORTEST_TEXT = 16  # in characters. Where even this does not fit, the prefix has taken all the room

Window = dict[str, str]


def _halves(window: Window) -> list[Window]:
    title, text = window["title"], window["text"]
    if len(title) > len(text):  # such a title cannot go with every window
        title, text = "", f"{title} {text}"
    middle, overlap = len(text) // 2, min(OVERLAP, len(text) // 16)
    end, start = (
        text.find(" ", middle + overlap, middle + 2 * overlap),
        text.rfind(" ", middle - 2 * overlap, middle - overlap),
    )
    parts = text[: middle + overlap if end < 0 else end], text[middle - overlap if start < 0 else start :]
    return [{"title": title, "text": part} for part in parts]


def window_rows(window: Window, encoder: Encoder) -> Iterator[list[int]]:
    """The token ids of a passage's windows. Nearly every passage is one window."""
    (row,), is_cut = encoder.tokenize(window, "passage", min(encoder.facts.limits["passage"], LONGEST_WINDOW))
    if is_cut and len(window["title"]) + len(window["text"]) > SHORTEST_TEXT:
        for half in _halves(window):
            yield from window_rows(half, encoder)
    else:
        yield row
