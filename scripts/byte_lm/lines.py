"""Scores each line of a file of records with a trained byte model."""

import heapq
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from triptych.byte_lm.line_reading import Line, arriving_blocks, lines_of_items, split_lines
from triptych.byte_lm.reading import STEP_BYTES, Learner, check_finite
from triptych.byte_lm.scoring import load_model
from triptych.byte_lm.settings import LINE_DEFAULTS, LineScoring
from triptych.byte_lm.sources import as_text, check_exists
from triptych.byte_mamba.extra_lines import LineReader
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM
from triptych.files.text import PathLike
from triptych.options import Placement

# By bits per byte, a shorter line ranks as if it had this many bytes. A mean over a few bytes is mostly noise: one
# unexpected byte would put a blank line or a lone bracket above a whole sentence that the model has never seen.
SHORT_LINE_BYTES = 16
MOST_CONTINUATION_BYTES = 3  # in UTF-8, after a character's first byte


class Span(NamedTuple):
    start: int  # in bytes, from 0
    end: int  # the first byte after it
    bits: float
    text: str


@dataclass(frozen=True)
class LineScore:
    line: int  # its number; the first is 1
    bits: float
    bits_per_byte: float
    oddness: float  # what ranks it; see LineScoring.rank_by
    span: Span  # its most surprising part
    unscored_bytes: int  # how many were cut off a very long line
    data: bytes  # the bytes that were scored: the line, then LF whatever its own line end was
    byte_bits: np.ndarray = field(repr=False, compare=False)  # the surprise of each byte of `data`

    @property
    def text(self) -> str:
        return as_text(self.data[:-1])

    def as_json(self) -> dict[str, object]:
        plain = {name: getattr(self, name) for name in ("bits", "bits_per_byte", "oddness", "text", "unscored_bytes")}
        return {"line": self.line, "bytes": len(self.data), **plain, "span": self.span._asdict()}


def whole_characters(data: bytes, start: int, end: int) -> tuple[int, int]:
    """Widens a range of bytes so that it cuts no UTF-8 character in two."""

    def is_inside_character(at: int) -> bool:
        return 0 < at < len(data) and 0x80 <= data[at] < 0xC0

    for _ in range(MOST_CONTINUATION_BYTES):
        start, end = start - is_inside_character(start), end + is_inside_character(end)
    return start, end


def _most_surprising_span(data: bytes, bits: np.ndarray) -> Span:
    """The run whose bits exceed the mean by the most in total. So it is as long as the odd part is."""
    excess = np.concatenate([[0.0], np.cumsum(bits - bits.mean())])  # the total before each byte, and after the last
    # The best run that ends at a byte starts where the total so far was lowest.
    end = 1 + int(np.argmax(excess[1:] - np.minimum.accumulate(excess[:-1])))
    start, end = whole_characters(data, int(np.argmin(excess[:end])), end)
    return Span(start, end, float(bits[start:end].sum()), as_text(data[start:end]))


def summarise(line: Line, byte_bits: np.ndarray, rank_by: str) -> LineScore:
    data, bits = line.data + b"\n", float(byte_bits.sum())
    span = _most_surprising_span(data, byte_bits)
    oddness = {"bits_per_byte": bits / max(len(data), SHORT_LINE_BYTES), "bits": bits, "span": span.bits}[rank_by]
    # The copy lets go of the array that the line shares with those that were read with it.
    return LineScore(line.number, bits, bits / len(data), oddness, span, line.unscored_bytes, data, byte_bits.copy())


def _learning_from(groups: Iterable[list[Line]], learner: Learner, reader: LineReader) -> Iterator[list[Line]]:
    """Hands the lines on, and learns from them once they have been scored.

    It learns after every so many bytes, so the scores do not depend on how the lines happened to arrive.
    """
    unlearned = bytearray()
    for group in groups:
        waiting = []
        for line in group:
            waiting.append(line)
            unlearned += line.data + b"\n"
            if len(unlearned) >= STEP_BYTES:
                yield waiting
                whole = len(unlearned) // STEP_BYTES * STEP_BYTES
                list(learner.read([bytes(unlearned[:whole])]))
                reader.follow_weights()
                waiting, unlearned = [], unlearned[whole:]
        if waiting:
            yield waiting


def _scores(model: ByteMambaForCausalLM, groups: Iterable[list[Line]], settings: LineScoring) -> Iterator[LineScore]:
    learner = Learner(model) if settings.adapt else None
    reader = LineReader(learner.model if learner else model, settings.digits_alike)
    if learner:
        groups = _learning_from(groups, learner, reader)
    read = reader.in_context if settings.in_context else reader.alone
    for group in groups:
        for line, byte_bits in zip(group, read([line.data for line in group])):
            check_finite(byte_bits)
            yield summarise(line, byte_bits.numpy(), settings.rank_by)


def score_lines(
    model: PathLike | ByteMambaForCausalLM,
    source: PathLike | Iterable[str | bytes],
    settings: LineScoring = LINE_DEFAULTS,
    *,
    precision: str | None = None,
    device: str | None = None,
) -> Iterator[LineScore]:
    """Yields each line's score in order, or with `settings.top` those of the oddest lines, the oddest first.

    `model` is a folder or a repository, to be loaded with `precision` on `device`, or else a model in eval mode.
    `source` is a file's path, `-` for standard input, or the lines themselves. A packed file is unpacked.
    """
    if isinstance(source, str | os.PathLike):
        check_exists(source)
        groups = split_lines(arriving_blocks(source))
    else:
        groups = lines_of_items(source)
    if isinstance(model, str | os.PathLike):
        model = load_model(model, Placement(device, precision))
    elif precision or device:
        raise TypeError("precision and device are for loading a folder; a loaded model runs as it is")
    scores = _scores(model, groups, settings)
    # `nlargest` holds only the best so far, and puts the earlier of two equal lines first.
    return iter(heapq.nlargest(settings.top, scores, key=attrgetter("oddness"))) if settings.top else scores
