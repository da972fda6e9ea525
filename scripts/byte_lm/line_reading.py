"""Splits a file or a stream into lines of bytes, in bounded memory, and hands each on as soon as it is whole.

A line ends at LF or CRLF, or at the end of the input. So lines have the numbers that `grep -n` gives them.
Where the first 64 KiB have a CR and no LF, a CR alone ends a line too.
"""

import codecs
import io
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from typing import NamedTuple

from triptych.byte_lm.sources import name_of
from triptych.errors import UserError
from triptych.files.text import PathLike, marked_encoding, open_bytes

READ_BYTES = 65_536
LONGEST_LINE = 2**20  # a longer line is cut off here
GROUP_LINES = 512  # how many lines are taken from a Python iterable at a time
# Input that starts in one of these ways would split into nonsense, and every line of that would look odd.
NOT_LINES = {
    rb"\x1f\x8b\x08": "is packed with gzip; unpack it, or name a file that ends in .gz",
    rb"BZh\d1AY&SY": "is packed with bzip2; unpack it, or name a file that ends in .bz2",
    rb"\xfd7zXZ\0": "is packed with xz; unpack it, or name a file that ends in .xz",
    rb"\x28\xb5\x2f\xfd|PK\x03\x04|7z\xbc\xaf|(?s:.){256}\0ustar[\0 ]": "is an archive; unpack it",
    # There every ASCII character, such as a space, a digit or a line's end, has a NUL beside it.
    rb"(?:[^\0]{0,200}[\t-~]\0{1,3}(?!\0)){4}|\0{1,3}[\t-~]\0": (
        "has a NUL beside its characters, as UTF-16 or UTF-32 with no byte-order mark has; "
        "convert it, as with `iconv -f utf-16le -t utf-8`"
    ),
}

logger = logging.getLogger(__name__)


class Line(NamedTuple):
    number: int  # the first is 1
    data: bytes  # without its line end
    unscored_bytes: int  # how many were cut off


def _line(number: int, data: bytes, dropped: int = 0) -> Line:
    """`dropped` bytes are missing from `data`, somewhere past what is scored."""
    data = data.removesuffix(b"\r")
    if (size := len(data) + dropped) > LONGEST_LINE:
        logger.warning("Line %d has %d bytes; only its first %d are scored.", number, size, LONGEST_LINE)
    return Line(number, data[:LONGEST_LINE], max(0, size - LONGEST_LINE))


def split_lines(blocks: Iterable[bytes]) -> Iterator[list[Line]]:
    """For each block, the lines that it completes. It never waits for more input while it holds a whole line."""
    numbers, rest, dropped = count(1), b"", 0
    for block in blocks:
        *whole, rest = (rest + block).split(b"\n")
        if whole:
            yield [_line(next(numbers), data, 0 if at else dropped) for at, data in enumerate(whole)]
            dropped = 0
        if (excess := len(rest) - LONGEST_LINE - 1) > 0:  # its last byte stays, since that may be the CR of its end
            rest, dropped = rest[:LONGEST_LINE] + rest[-1:], dropped + excess
    if rest:
        yield [_line(next(numbers), rest, dropped)]


def _utf8_blocks(path: PathLike) -> Iterator[bytes]:
    with open_bytes(path) as file:
        # `read1` returns what a pipe holds now, where `read` would wait for a full block.
        blocks = iter(lambda: file.read1(READ_BYTES), b"")
        if (encoding := marked_encoding(file)) in ("utf-16", "utf-32"):
            blocks = (text.encode() for text in codecs.iterdecode(blocks, str(encoding), "backslashreplace"))
        yield from blocks


def arriving_blocks(path: PathLike) -> Iterator[bytes]:
    blocks, start = _utf8_blocks(path), b""
    for block in blocks:  # the first line is taken whole, since a pipe may deliver even a byte-order mark in pieces
        start += block
        if b"\n" in block or len(start) >= READ_BYTES:
            break
    for pattern, problem in NOT_LINES.items():
        if re.match(pattern, start):
            raise UserError(f"{name_of(path)} {problem}")
    if not (start := start.removeprefix(codecs.BOM_UTF8)):
        logger.warning("There are no lines in %s.", name_of(path))
    blocks = chain([start], blocks)
    if b"\r" in start and b"\n" not in start:
        line_ends = io.IncrementalNewlineDecoder(None, translate=True)
        blocks = (line_ends.decode(block.decode("latin-1")).encode("latin-1") for block in blocks)
    yield from blocks


def lines_of_items(items: Iterable[str | bytes]) -> Iterator[list[Line]]:
    """Each item is one line, with or without its line end."""
    as_bytes = (item.encode("utf-8", "surrogateescape") if isinstance(item, str) else item for item in items)
    lines = (_line(number, data.removesuffix(b"\n")) for number, data in enumerate(as_bytes, 1))
    return iter(lambda: list(islice(lines, GROUP_LINES)), [])
