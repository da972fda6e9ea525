"""One request as token rows, which is a record, and many records as the network's tensors.

A candidate row is a prefix, an option and [SEP]. A record is *crossed* when that prefix is its whole first chunk, so
that the encoder reads each option together with the context. That costs one pass over the context for each option.
Otherwise the prefix is only `[CLS] question [SEP]`, so all records with that question can share the row, and only the
head brings context and option together. inputs.py explains the other terms.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .configuration_mimir import DECISION_TYPES
from .decisions import Decision
from .inputs import Inputs
from .segments import Segment, Value
from .typed_values import DATE, NUMBER

Tokens = tuple[int, ...]


class Piece(NamedTuple):
    """The part of a segment that lies in one chunk: its tokens from `start` up to `end`."""

    segment: int
    start: int
    end: int


class Candidate(NamedTuple):
    tokens: Tokens  # prefix, option, [SEP]
    text_start: int  # the position of the option's first token


class PlacedValue(NamedTuple):
    """A number or date, and the token that carries its vector."""

    value: Value
    chunk: int
    position: int


@dataclass
class Record:
    decision: Decision
    segments: list[Segment]
    chunks: list[Tokens]
    question_length: int  # in tokens, after the cut
    question_tokens_cut: int  # how many lay beyond question_cap
    key_segments: list[int]  # the segment of each key; len(segments) for [CLS] and separators
    values: list[PlacedValue]
    candidates: Sequence[Candidate]
    crossed: bool

    @property
    def is_blank(self) -> bool:
        """Whether the context has no text, and no field with a value."""
        return all(segment.is_null for segment in self.segments)

    @property
    def own_tokens(self) -> int:
        """How many tokens the encoder reads for this record alone. Uncrossed candidate rows are shared."""
        crossed = sum(len(candidate.tokens) for candidate in self.candidates) if self.crossed else 0
        return sum(map(len, self.chunks)) + crossed


def fill_chunks(lengths: Sequence[int], heads: Sequence[int | None], room: int) -> list[list[Piece]]:
    """Deals segments of these token `lengths` into chunks, greedily and in order.

    A chunk's pieces, with one separator token between neighbours, take at most `room` tokens. `heads` gives each table
    row the index of its table's head, which is repeated in every chunk where it fits together with the row.
    """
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
        if head is not None:
            together = lengths[head] + 1 + length
            joins_its_head = head in in_chunk and length + 1 <= free
            if together <= room and not joins_its_head:
                make_room(together)
                add(head, 0, lengths[head])
        for start in range(0, length, room):
            add(segment, start, min(start + room, length))
    return chunks


def _padded(rows: Sequence[Sequence[int]], fill: int = 0) -> tuple[Tensor, Tensor]:
    """The rows, at least one column wide, and their mask."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(max(1, lengths.max())) < lengths[:, None]
    values = np.full(mask.shape, fill, dtype=np.int64)
    values[mask] = [value for row in rows for value in row]
    return torch.from_numpy(values), torch.from_numpy(mask)


def distinct_candidates(records: Sequence[Record]) -> dict[Candidate, int]:
    """Each candidate row of a batch, numbered in order of first use."""
    rows = dict.fromkeys(candidate for record in records for candidate in record.candidates)
    return {row: index for index, row in enumerate(rows)}


def typed_columns(values: Sequence[Value]) -> tuple[Tensor, ...]:
    """Kind, number, year, month, day and second of each value."""
    numbers = [np.nan if isinstance(value, datetime) else value for value in values]
    integers = [
        (DATE, value.year, value.month, value.day, value.hour * 3600 + value.minute * 60 + value.second)
        if isinstance(value, datetime)
        else (NUMBER, 0, 0, 0, 0)
        for value in values
    ]
    kind, *calendar = torch.tensor(integers, dtype=torch.long).view(-1, 5).T.contiguous()
    return kind, torch.tensor(numbers, dtype=torch.float64).float(), *calendar


def collate(records: Sequence[Record], cls_id: int, sep_id: int, pad_id: int) -> Inputs:
    chunks: list[Tokens] = []
    chunk_record, question_length, key_chunk, key_position = [], [], [], []
    values: list[PlacedValue] = []
    for index, record in enumerate(records):
        # The keys of a chunk are [CLS] and the context's tokens, but neither the question nor a [SEP].
        positions = [[0, *range(record.question_length + 2, len(chunk) - 1)] for chunk in record.chunks]
        key_position.append([position for row in positions for position in row])
        key_chunk.append([len(chunks) + number for number, row in enumerate(positions) for _ in row])
        values += [value._replace(chunk=len(chunks) + value.chunk) for value in record.values]
        chunks += record.chunks
        chunk_record += [index] * len(record.chunks)
        question_length += [record.question_length] * len(record.chunks)

    # The network needs at least one candidate row, even in a batch of estimates, which have no options.
    rows = distinct_candidates(records) or {Candidate((cls_id, sep_id), 1): 0}
    candidate_ids, candidate_mask = _padded([row.tokens for row in rows], pad_id)
    position = torch.arange(candidate_ids.shape[1])
    text_start = torch.tensor([row.text_start for row in rows])[:, None]
    text_end = candidate_mask.sum(1, keepdim=True) - 1  # before the last [SEP]
    candidate_index, candidate_present = _padded([[rows[row] for row in record.candidates] for record in records])
    chunk_ids, chunk_mask = _padded(chunks, pad_id)
    key_chunks, key_mask = _padded(key_chunk)
    kind, number, year, month, day, second = typed_columns([placed.value for placed in values])
    return Inputs(
        chunk_ids=chunk_ids,
        chunk_mask=chunk_mask,
        chunk_record=torch.tensor(chunk_record),
        question_length=torch.tensor(question_length),
        key_chunk=key_chunks,
        key_position=_padded(key_position)[0],
        key_mask=key_mask,
        candidate_ids=candidate_ids,
        candidate_mask=candidate_mask,
        candidate_text_mask=(position >= text_start) & (position < text_end),
        candidate_index=candidate_index,
        candidate_present=candidate_present,
        decision_type=torch.tensor([DECISION_TYPES.index(record.decision.network_type) for record in records]),
        typed_kind=kind,
        typed_number=number,
        typed_year=year,
        typed_month=month,
        typed_day=day,
        typed_second=second,
        typed_chunk=torch.tensor([placed.chunk for placed in values], dtype=torch.long),
        typed_position=torch.tensor([placed.position for placed in values], dtype=torch.long),
    )


def collate_labels(records: Sequence[Record], labels: Sequence[object]) -> dict[str, Tensor]:
    """The label tensors that `MimirModel.forward` takes."""
    options = torch.zeros(len(records), max(1, *(len(record.candidates) for record in records)), dtype=torch.bool)
    values = torch.full((len(records),), torch.nan)
    for index, (record, label) in enumerate(zip(records, labels)):
        if record.decision.type == "estimate":
            values[index] = record.decision.label_position(label)
        else:
            options[index, record.decision.label_indices(label)] = True
    return {"option_labels": options, "value_labels": values}
