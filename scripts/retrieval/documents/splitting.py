"""Cuts a text into passages that know their first line and their heading."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

Headings = Mapping[int, str]  # by the number of a section's first line, from 1


class Piece(NamedTuple):
    line: int
    heading: str
    text: str


def lines_of(text: str) -> list[str]:
    """Each line, ending in a line feed. `str.splitlines` would also cut at form feeds, where editors do not."""
    return [f"{line}\n" for line in text.replace("\r\n", "\n").replace("\r", "\n").split("\n")]


def _within_limit(line: str, limit: int) -> Iterator[str]:
    """Cuts a line into parts of at most `limit` characters. A part ends at a space, if its second half has one."""
    start = 0
    while start < len(line):
        end = start + limit
        if end < len(line):
            end = line.rfind(" ", start + limit // 2, end) + 1 or end
        yield line[start:end]
        start = end


def _paragraphs(lines: Iterable[str], limit: int, headings: Headings) -> Iterator[tuple[Piece, bool]]:
    """Each paragraph with the blank lines after it, and whether it opens a section. A long one comes in parts."""
    first, heading, text = 1, "", ""  # the paragraph so far
    opens = after_blank = False
    for number, line in enumerate(lines, 1):
        is_blank = not line.strip()  # this reads the whole line, so it is done once, and not for each part
        for part_number, part in enumerate(_within_limit(line, limit)):
            new_section = number in headings and part_number == 0
            if new_section or len(text) + len(part) > limit or (after_blank and part.strip()):
                yield Piece(first, heading, text), opens
                first, text, opens = number, "", new_section
                heading = headings[number][:limit] if new_section else heading
            text, after_blank = text + part, is_blank
    yield Piece(first, heading, text), opens


def split_text(lines: Iterable[str], limit: int, headings: Headings | None = None) -> Iterator[Piece]:
    """Whole paragraphs, joined up to `limit` characters. Each section starts a passage."""
    held: Piece | None = None
    for piece, opens in _paragraphs(lines, limit, headings or {}):
        if held and (opens or len(held.text) + len(piece.text) > limit):
            yield held._replace(text=held.text.strip())
            held = None
        if held:
            held = held._replace(text=held.text + piece.text)
        elif piece.text.strip():
            held = piece
    if held:
        yield held._replace(text=held.text.strip())
