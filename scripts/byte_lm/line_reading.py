"""Splits a file or a stream into lines of bytes, in bounded memory, and hands each on as soon as it is whole.

A line ends at LF or CRLF, or at the end of the input. So lines have the numbers that `grep -n` gives them.
"""

import codecs
import logging
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import NamedTuple

from triptych.byte_lm.sources import name_of
from triptych.errors import UserError
from triptych.files.text import PathLike, open_bytes

READ_BYTES = 65_536
LONGEST_LINE = 2**20  # a longer line is cut off here
GROUP_LINES = 512  # how many lines are taken from a Python iterable at a time
# Input that starts in one of these ways would split into nonsense, and every line of that would look odd.
NOT_LINES = {
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "is UTF-16 or UTF-32 text; convert it, and the training data, to UTF-8",
    (b"\x1f\x8b\x08",): "is packed with gzip; unpack it, or name a file that ends in .gz",
}

logger = logging.getLogger(__name__)


class Line(NamedTuple):
    number: int  # the first is 1
    data: bytes  # without its line end
    unscored_bytes: int  # how many were cut off


class _OpenLine:
    """The line that is being read. Of a very long one it keeps only the start, and counts the rest."""

    def __init__(self, number: int) -> None:
        self.number, self.kept, self.size, self.ends_in_cr = number, bytearray(), 0, False

    def add(self, piece: bytes) -> None:
        if piece:
            self.kept += piece[: LONGEST_LINE - len(self.kept)]
            self.size, self.ends_in_cr = self.size + len(piece), piece.endswith(b"\r")

    def close(self) -> Line:
        size = self.size - self.ends_in_cr
        data = bytes(self.kept[:size])
        if size > len(data):
            logger.warning("Line %d has %d bytes; only its first %d are scored.", self.number, size, len(data))
        return Line(self.number, data, size - len(data))


def split_lines(blocks: Iterable[bytes]) -> Iterator[list[Line]]:
    """For each block, the lines that it completes, if there are any."""
    line = _OpenLine(1)
    for block in blocks:
        *endings, rest = block.split(b"\n")
        group = []
        for ending in endings:
            line.add(ending)
            group.append(line.close())
            line = _OpenLine(line.number + 1)
        line.add(rest)
        if group:
            yield group
    if line.size:
        yield [line.close()]


def _arriving_blocks(path: PathLike) -> Iterator[bytes]:
    with open_bytes(path) as file:
        # The first line is taken whole, since a pipe may deliver even a byte-order mark in pieces.
        first = file.readline(READ_BYTES)
        for marks, problem in NOT_LINES.items():
            if first.startswith(marks):
                raise UserError(f"{name_of(path)} {problem}")
        if not (first := first.removeprefix(codecs.BOM_UTF8)):
            logger.warning("There are no lines in %s.", name_of(path))
            return
        yield first
        # `read1` returns what a pipe holds now, where `read` would wait for a full block.
        yield from iter(lambda: file.read1(READ_BYTES), b"")


def lines_of_file(path: PathLike) -> Iterator[list[Line]]:
    """The lines, in groups that arrived together. It never waits for more input while it holds a whole line."""
    return split_lines(_arriving_blocks(path))


def lines_of_items(items: Iterable[str | bytes]) -> Iterator[list[Line]]:
    """Each item is one line, with or without its line end."""

    def as_line(number: int, item: str | bytes) -> Line:
        line = _OpenLine(number)
        line.add((item.encode("utf-8", "surrogateescape") if isinstance(item, str) else item).removesuffix(b"\n"))
        return line.close()

    lines = map(as_line, count(1), items)
    return iter(lambda: list(islice(lines, GROUP_LINES)), [])
