"""One request as token rows, and many such records as the network's tensors."""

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


class Candidate(NamedTuple):
    tokens: Tokens  # prefix, option, [SEP]
    text_start: int


class PlacedValue(NamedTuple):
    value: Value
    chunk: int
    position: int


@dataclass
class Record:
    decision: Decision
    segments: list[Segment]
    chunks: list[Tokens]
    question_length: int
    question_tokens_cut: int
    key_segments: list[int]  # the segment of each key; len(segments) for [CLS] and separators
    values: list[PlacedValue]
    candidates: Sequence[Candidate]
    crossed: bool

    @property
    def own_tokens(self) -> int:
        """The tokens that no other record of a batch can share."""
        crossed = sum(len(candidate.tokens) for candidate in self.candidates) if self.crossed else 0
        return sum(map(len, self.chunks)) + crossed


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
        positions = [[0, *range(record.question_length + 2, len(chunk) - 1)] for chunk in record.chunks]
        key_position.append([position for row in positions for position in row])
        key_chunk.append([len(chunks) + number for number, row in enumerate(positions) for _ in row])
        values += [value._replace(chunk=len(chunks) + value.chunk) for value in record.values]
        chunks += record.chunks
        chunk_record += [index] * len(record.chunks)
        question_length += [record.question_length] * len(record.chunks)

    rows = distinct_candidates(records) or {Candidate((cls_id, sep_id), 1): 0}
    candidate_ids, candidate_mask = _padded([row.tokens for row in rows], pad_id)
    position = torch.arange(candidate_ids.shape[1])
    text_start = torch.tensor([row.text_start for row in rows])
    return Inputs(
        *_padded(chunks, pad_id),
        torch.tensor(chunk_record),
        torch.tensor(question_length),
        _padded(key_chunk)[0],
        *_padded(key_position),
        candidate_ids,
        candidate_mask,
        (position >= text_start[:, None]) & (position < candidate_mask.sum(1, keepdim=True) - 1),
        *_padded([[rows[candidate] for candidate in record.candidates] for record in records]),
        torch.tensor([DECISION_TYPES.index(record.decision.network_type) for record in records]),
        *typed_columns([placed.value for placed in values]),
        *torch.tensor([placed[1:] for placed in values], dtype=torch.long).view(-1, 2).T.contiguous(),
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
