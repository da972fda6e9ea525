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
    """Parts that join up to the line again, each ending at a space where there is one in its second half."""
    start = 0
    while start < len(line):
        end = start + limit
        if end < len(line):
            end = line.rfind(" ", start + limit // 2, end) + 1 or end
        yield line[start:end]
        start = end


def _paragraphs(lines: Iterable[str], limit: int, markdown: bool) -> Iterator[tuple[Piece, bool]]:
    """Each paragraph, or part of a long one, with the blank lines after it, and whether it opens a section."""
    first, heading, text, opens, fenced, after_blank = 1, "", "", False, False, False
    for number, line in enumerate(lines, 1):
        fenced ^= bool(markdown and _FENCE.match(line))
        title = _HEADING.match(line) if markdown and not fenced else None
        for offset, part in enumerate(_within_limit(line, limit)):
            new_section = bool(title) and not offset
            if new_section or len(text) + len(part) > limit or (after_blank and part.strip()):
                yield Piece(first, heading, text), opens
                first, text, opens = number, "", new_section
                heading = title[1].rstrip("# \t")[:limit] if title else heading
            text, after_blank = text + part, not line.strip()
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
