"""An encoder that computes in another runtime: rows of token ids in, their last states out. It needs no torch.

The rows are *packed*: laid end to end, so that the linear layers spend nothing on padding. Attention still needs
rectangles. It gathers G *groups* of Q queries and K keys from the N packed tokens. A group is a row, or where attention
has a window, a block of a row with the keys in its reach.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from triptych.dpr.processing_dpr import batches_by_length
from triptych.runtimes.sessions import SESSIONS, GraphSource

BATCH_TOKENS = 512  # larger batches fall out of a core's cache
FULL, SLIDING = "full_attention", "sliding_attention"  # the kinds of attention
MASKED = -1e4  # added to a score. It leaves no weight after the softmax, and stays finite in every number format


class Row(NamedTuple):
    ids: Sequence[int] | np.ndarray
    wanted: slice | np.ndarray = slice(None)  # the positions whose states are returned, or a mask of them
    added: tuple[np.ndarray, np.ndarray] | None = None  # some positions, and a vector for each at the injection layer


class Layout(NamedTuple):
    """What the graph's inputs are, apart from the tables that they are looked up in."""

    windows: dict[str, int | None]  # by kind of attention, how far a token reaches
    padding: int | None = None  # RoBERTa's family counts positions on from this id
    has_injection: bool = False


class Parts(NamedTuple):
    """`tables` has the embeddings of the `words`. It has those of the `positions` too, unless the graph rotates by
    position itself. For MPNet it has `distances`: each head's bias, by a key's position minus its query's.
    """

    graph: GraphSource
    layout: Layout
    tables: Mapping[str, np.ndarray]
    singly: bool = False  # whether the graph takes one row at a time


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


class PackedEncoder:
    """Several threads may share one."""

    def __init__(self, parts: Parts, backend: str, precision: str, threads: int) -> None:
        graph, self.layout, self.tables, self._singly = parts
        self.session = cache(partial(SESSIONS[backend], graph, precision, threads=threads))  # by the number of streams
        self._threads, self._workers = threads, ThreadPoolExecutor(threads, "triptych-runtime")

    def _embeddings(self, ids: np.ndarray, lengths: np.ndarray, positions: np.ndarray) -> np.ndarray:
        words = np.asarray(self.tables["words"][ids], np.float32)
        if "positions" not in self.tables:
            return words
        if (padding := self.layout.padding) is not None:
            is_counted = ids != padding  # a token that has the padding's id takes no position
            counted = is_counted.cumsum()
            positions = (counted - (counted - is_counted)[starts_of(lengths)].repeat(lengths)) * is_counted + padding
        return words + self.tables["positions"][positions]

    def _inputs(self, rows: Sequence[Row]) -> tuple[dict[str, np.ndarray], list[int]]:
        """The graph's inputs, and how many of its output's states belong to each row."""
        lengths = np.array([len(row.ids) for row in rows])
        starts, positions = starts_of(lengths), positions_in_rows(lengths)
        inputs = {"embeddings": self._embeddings(np.concatenate([row.ids for row in rows]), lengths, positions)}
        for kind, window in self.layout.windows.items():
            inputs |= {f"{kind}.{name}": part for name, part in attention_groups(lengths, window)._asdict().items()}
        if "positions" not in self.tables:
            inputs["positions"] = positions
        if (by_distance := self.tables.get("distances")) is not None:
            places = np.arange(lengths.max())
            inputs[f"{FULL}.bias"] = inputs[f"{FULL}.bias"] + by_distance[:, places - places[:, None]]
        if self.layout.has_injection:
            inputs["added"] = np.zeros_like(inputs["embeddings"])
            for start, row in zip(starts, rows):
                if row.added is not None:
                    np.add.at(inputs["added"], start + row.added[0], row.added[1])
        wanted = [np.arange(start, start + len(row.ids))[row.wanted] for start, row in zip(starts, rows)]
        return inputs | {"wanted": np.concatenate(wanted)}, [len(own) for own in wanted]

    def __call__(
        self, rows: Sequence[Row], reduce: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> list[np.ndarray]:
        """Each row's wanted states, tokens x width, after `reduce`.

        Threads that share a batch have to wait for each other at every operator. So where there are batches enough,
        each thread takes whole ones.
        """
        filled = [row for row in rows if len(row.ids)]
        plan = batches_by_length([len(row.ids) for row in filled], 0 if self._singly else BATCH_TOKENS)
        streams = self._threads if len(plan) >= 2 * self._threads else 1
        session = self.session(streams)

        def run(batch: list[int]) -> list[tuple[int, np.ndarray]]:
            inputs, counts = self._inputs([filled[index] for index in batch])
            return list(zip(batch, map(reduce, np.split(session(inputs), np.cumsum(counts)[:-1]))))

        by_index = dict(chain.from_iterable(self._workers.map(run, plan) if streams > 1 else map(run, plan)))
        in_order = (by_index[index] for index in range(len(filled)))
        return [next(in_order) if len(row.ids) else reduce(self.tables["words"][:0].astype(np.float32)) for row in rows]
