"""Fits a context into the reader's window, by keeping the parts that bear most on the question."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from .segments import Segment

PART_CHARACTERS = 300
_RUN = f".{{1,{PART_CHARACTERS}}}"
# The most text that ends a sentence or a line, or else a word, or else anywhere.
_PART = re.compile(rf"{_RUN}(?:\Z|(?<=[.!?])\s|(?<=[。！？\n]))|{_RUN}\s|{_RUN}", re.DOTALL)


class Part(NamedTuple):
    segment: int
    text: str


def parts_of(segments: Sequence[Segment], is_long: bool) -> list[Part]:
    """The segments as they are, or for a long context cut into runs of a few sentences."""
    return [
        Part(index, text.strip())
        for index, segment in enumerate(segments)
        for text in (_PART.findall(segment.text) if is_long else [segment.text])
        if text.strip()
    ]


def excerpt(
    segments: Sequence[Segment], parts: Sequence[Part], lengths: Sequence[int], ranked: Sequence[int], room: int
) -> str:
    """The best parts that fit in `room` tokens, in the context's order. A table's row brings its header.

    `lengths` are the parts' in tokens, and `ranked` has their indices, the most relevant first.
    """
    kept = set[int]()
    first_part = {part.segment: index for index, part in reversed(list(enumerate(parts)))}
    for index in ranked:
        head = segments[parts[index].segment].head
        needed = {index, *([] if head is None else [first_part[head]])} - kept
        if (tokens := sum(lengths[each] for each in needed)) <= room or not kept:
            kept, room = kept | needed, room - tokens
    return "\n".join(parts[index].text for index in sorted(kept))
