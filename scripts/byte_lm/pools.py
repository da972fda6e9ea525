"""Finds where the three levels close their pools in a short text, and how surprising each byte is."""

from typing import NamedTuple

from triptych.byte_lm.reading import read_blocks
from triptych.byte_lm.scoring import PoolTally
from triptych.byte_lm.sources import characters_of
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM
from triptych.errors import UserError

MOST_BYTES = 100_000


class Character(NamedTuple):
    text: str  # a byte that belongs to no UTF-8 character is written as \xNN
    bits: list[float]  # the surprise of each of its bytes
    closed: int  # the most levels that closed a pool after any one of its bytes


class Pools(NamedTuple):
    characters: list[Character]
    bits_per_byte: float
    lengths: list[float | None]  # each level's mean pool length; None if it closed no pool


def check_length(data: bytes) -> None:
    if not 0 < len(data) <= MOST_BYTES:
        raise UserError(f"pools are shown for 1 to {MOST_BYTES:,} bytes; `score` takes a file of any size")


def find_pools(model: ByteMambaForCausalLM, data: bytes) -> Pools:
    check_length(data)
    ((_, bits, closes),) = read_blocks(model, [data])
    byte_bits, closed = bits.tolist(), closes.sum(1).tolist()
    characters = [Character(text, byte_bits[own], max(closed[own])) for text, own in characters_of(data)]
    return Pools(characters, bits.mean().item(), PoolTally().add(closes).mean_lengths())
