"""Deals a context's segments into encoder rows. The rules are part of the release's text layout."""

from collections.abc import Sequence
from typing import NamedTuple


class Piece(NamedTuple):
    """Tokens `start` to `end` of a segment."""

    segment: int
    start: int
    end: int


def fill_chunks(lengths: Sequence[int], heads: Sequence[int | None], room: int) -> list[list[Piece]]:
    """Greedy and in order. Pieces in a chunk are one separator token apart, and with those take at most `room`."""
    chunks: list[list[Piece]] = [[]]
    free = room + 1  # every piece pays for a separator, which the first one doesn't need
    in_chunk: set[int] = set()

    def make_room(needed: int) -> None:
        nonlocal free
        if needed + 1 > free and chunks[-1]:
            chunks.append([])
            in_chunk.clear()
            free = room + 1

    def add(segment: int, start: int, end: int) -> None:
        nonlocal free
        make_room(end - start)
        chunks[-1].append(Piece(segment, start, end))
        in_chunk.add(segment)
        free -= end - start + 1

    for segment, (length, head) in enumerate(zip(lengths, heads)):
        if head is not None and lengths[head] + 1 + length <= room and (head not in in_chunk or length + 1 > free):
            make_room(lengths[head] + 1 + length)
            add(head, 0, lengths[head])
        for start in range(0, length, room):
            add(segment, start, min(start + room, length))
    return chunks
