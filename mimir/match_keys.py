"""Recognises questions, options and fields by their tokens, so that the match path can find what it learned of each.

A *key* is a hash of a run of tokens. It is computed from the network's own 21 inputs, so an exported graph needs no
others. Keys are stored with the weights: changing any number here would make every saved model forget its tasks.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .inputs import Inputs
from .typed_values import DATE, days_since_1970

PRIME = 2**31 - 1
VARIANTS = 8  # a hash is a multiple of this, which leaves room to add a decision type or a part of a date
PERIODS = (365.25, 7.0, 1.0)  # in days: a date also gives its place in the year, the week and the day
LARGEST_NUMBER = 1e30


def _hash(ids: Tensor, mask: Tensor) -> Tensor:
    """One key for each row, of the tokens that the mask marks, wherever in the row they start. No token gives 0."""
    place = mask.long().cumsum(1)
    first = (ids * 1_103_515_245 + place * 214_013_011 + 12_345) % PRIME
    second = (first * first + ids) % PRIME
    third = (second * second + place) % PRIME
    high, low = (second * mask).sum(1) % PRIME, (third * mask).sum(1) % 2**28
    return (high * 2**28 + low) * VARIANTS


def _positions(ids: Tensor) -> Tensor:
    return torch.arange(ids.shape[1], device=ids.device)


def _last_token(ids: Tensor, mask: Tensor) -> Tensor:
    """Rows x 1: the id that ends each row, which is [SEP]."""
    return ids.gather(1, (mask.long().sum(1, keepdim=True) - 1).clamp(min=0))


def task_keys(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """R each: the key of a record's type with its question, and of its type with any question."""
    position = _positions(inputs.chunk_ids)
    questions = _hash(inputs.chunk_ids, (position >= 1) & (position <= inputs.question_length[:, None]))
    kind = inputs.decision_type.clamp(min=1)  # a choice between two is the same task as one among more
    return questions[inputs.key_chunk[:, 0]] + kind, -kind


def option_keys(inputs: Inputs) -> Tensor:
    """U: the key of each candidate row's option, which is what follows the row's first [SEP]."""
    ids, mask = inputs.candidate_ids, inputs.candidate_mask
    is_separator = ids == _last_token(ids, mask)
    return _hash(ids, mask & ~is_separator & (is_separator.long().cumsum(1) > 0))


def typed_columns(inputs: Inputs, line_feed: int) -> tuple[Tensor, Tensor]:
    """V x 7 each: the keys and values of the columns that each typed value fills. An unused place has the key 0.

    A value is known by the tokens before it on its line, such as `weight:`. A number fills one column. A date fills
    one with its day, and six with the sines and cosines of PERIODS.
    """
    ids = F.embedding(inputs.typed_chunk, inputs.chunk_ids)
    position = _positions(ids)
    before = position < inputs.typed_position[:, None]
    breaks = before & ((ids == line_feed) | (position == inputs.question_length[inputs.typed_chunk][:, None] + 1))
    breaks_so_far = breaks.long().cumsum(1)
    names = _hash(ids, before & ~breaks & (breaks_so_far == breaks_so_far[:, -1:]))[:, None]

    days = days_since_1970(inputs.typed_year, inputs.typed_month, inputs.typed_day).float()
    time_of_day = inputs.typed_second.float() / 86_400
    turns = torch.stack([(days % period + time_of_day) / period for period in PERIODS], dim=1)
    is_date = (inputs.typed_kind == DATE)[:, None]
    number = inputs.typed_number.float().nan_to_num(0.0, 0.0, 0.0).clamp(-LARGEST_NUMBER, LARGEST_NUMBER)
    plain = torch.where(is_date, (days + time_of_day)[:, None], number[:, None])
    values = torch.cat([plain, (2 * math.pi * turns).sin(), (2 * math.pi * turns).cos()], dim=1)
    part = torch.arange(values.shape[1], device=values.device)
    return (names + part + is_date.long()) * ((names != 0) & (is_date | (part == 0))), values
