"""Lays rows of tokens end to end, so that an encoder's linear layers spend nothing on padding.

Attention still needs rectangles. It gathers G *groups* of Q queries and K keys from the N packed tokens. A group is a
row, or where attention has a window, a block of a row with the keys in its reach.
"""

from typing import NamedTuple

import numpy as np

FULL, SLIDING = "full_attention", "sliding_attention"  # the kinds of attention
MASKED = -1e4  # added to a score. It leaves no weight after the softmax, and stays finite in every number format


class Groups(NamedTuple):
    queries: np.ndarray  # G x Q: each one's place among the packed tokens
    keys: np.ndarray  # G x K
    bias: np.ndarray  # G x 1 x (1 or Q) x K: 0, or MASKED where a query may not read a key
    order: np.ndarray  # N: each packed token's place among the G x Q queries


def starts_of(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths


def positions_in_rows(lengths: np.ndarray) -> np.ndarray:
    """N: each packed token's position in its own row."""
    return np.arange(lengths.sum()) - starts_of(lengths).repeat(lengths)


def attention_groups(lengths: np.ndarray, window: int | None) -> Groups:
    """`window` is how far a token reaches to either side, if there is a limit."""
    longest = int(lengths.max())
    # A block of w queries has 3w keys in reach. For a row that is little longer than that, blocks would save nothing.
    block, reach = (window, window) if window and longest > 3.5 * window else (longest, 0)
    blocks = -(-lengths // block)
    row, first = np.arange(len(lengths)).repeat(blocks), positions_in_rows(blocks)[:, None] * block
    query_at, key_at = first + np.arange(block), first + np.arange(-reach, block + reach)  # positions in their rows
    start, length = starts_of(lengths)[row, None], lengths[row, None]
    allowed = ((key_at >= 0) & (key_at < length))[:, None]
    if window is not None and longest > window + 1:
        allowed = allowed & (np.abs(query_at[0, :, None] - key_at[0]) <= window)
    return Groups(
        queries=start + query_at.clip(max=length - 1),
        keys=start + key_at.clip(0, length - 1),
        bias=np.where(allowed, np.float32(0), np.float32(MASKED))[:, None],
        order=np.flatnonzero(query_at < length),
    )
