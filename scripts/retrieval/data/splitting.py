"""Cuts a text or Markdown file into passages that know their first line."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_HEADING = re.compile(r" {0,3}#{1,6}[ \t]+(\S.*)")
_FENCE = re.compile(r" {0,3}(```|~~~)")


class Piece(NamedTuple):
    line: int
    heading: str
    text: str


def _within_limit(line: str, limit: int) -> Iterator[str]:
    """Cuts a line into parts of at most `limit` characters. A part ends at a space, if its second half has one."""
    start = 0
    while start < len(line):
        end = start + limit
        if end < len(line):
            end = line.rfind(" ", start + limit // 2, end) + 1 or end
        yield line[start:end]
        start = end


def _paragraphs(lines: Iterable[str], limit: int, markdown: bool) -> Iterator[tuple[Piece, bool]]:
    """Each paragraph with the blank lines after it, and whether it opens a section. A long one comes in parts."""
    first, heading, text = 1, "", ""  # the paragraph so far
    opens = in_code = after_blank = False
    for number, line in enumerate(lines, 1):
        # Whatever reads the whole line is done here, and not once for each of its parts.
        in_code ^= bool(markdown and _FENCE.match(line))
        title = _HEADING.match(line) if markdown and not in_code else None
        new_heading = title[1].rstrip("# \t")[:limit] if title else None
        is_blank = not line.strip()
        for part_number, part in enumerate(_within_limit(line, limit)):
            new_section = new_heading is not None and part_number == 0
            if new_section or len(text) + len(part) > limit or (after_blank and part.strip()):
                yield Piece(first, heading, text), opens
                first, text, opens = number, "", new_section
                heading = heading if new_heading is None else new_heading
            text, after_blank = text + part, is_blank
    yield Piece(first, heading, text), opens


def split_text(lines: Iterable[str], limit: int, markdown: bool) -> Iterator[Piece]:
    """Whole paragraphs, joined up to `limit` characters. A Markdown heading starts a passage, and is its title."""
    held: Piece | None = None
    for piece, opens in _paragraphs(lines, limit, markdown):
        if held and (opens or len(held.text) + len(piece.text) > limit):
            yield held._replace(text=held.text.strip())
            held = None
        if held:
            held = held._replace(text=held.text + piece.text)
        elif piece.text.strip():
            held = piece
    if held:
        yield held._replace(text=held.text.strip())
