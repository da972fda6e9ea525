"""An encoder that computes in another runtime: rows of token ids in, their last states out."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from triptych.mimir.batching import batches_by_length
from triptych.runtimes.encoder_graphs import FULL, MODERNBERT, SLIDING, design_of, encoder_graph
from triptych.runtimes.packing import attention_groups, positions_in_rows, starts_of
from triptych.runtimes.sessions import SESSIONS, Session

BATCH_TOKENS = 512  # larger batches fall out of a core's cache


class Row(NamedTuple):
    ids: Sequence[int] | np.ndarray
    wanted: slice | np.ndarray = slice(None)  # the positions whose states are returned, or a mask of them
    added: tuple[np.ndarray, np.ndarray] | None = None  # some positions, and a vector for each at the injection layer


def _table(embedding: torch.nn.Embedding) -> np.ndarray:
    return embedding.weight.detach().float().numpy()


class RuntimeEncoder:
    """It computes with the weights that `encoder` had when it was made. Several threads may share one."""

    def __init__(
        self, encoder: PreTrainedModel, backend: str, precision: str, injection_layer: int | None = None
    ) -> None:
        self.design, self.encoder, self.has_injection = design_of(encoder), encoder, injection_layer is not None
        self.words = _table(encoder.get_input_embeddings())
        self.windows: dict[str, int | None] = {FULL: None}  # by kind of attention
        if self.design == MODERNBERT:
            window = encoder.config.local_attention // 2
            self.windows = {kind: window if kind == SLIDING else None for kind in encoder.config.layer_types}
        else:
            self.positions = _table(encoder.embeddings.position_embeddings)
            if hasattr(encoder.embeddings, "token_type_embeddings"):  # every token is of the first type
                self.positions = self.positions + _table(encoder.embeddings.token_type_embeddings)[0]
        self._open = partial(SESSIONS[backend], encoder_graph(encoder, precision == "int8", injection_layer), precision)
        self._threads, self._lock = torch.get_num_threads(), threading.Lock()
        self._sessions: dict[int, Session] = {}
        self._workers = ThreadPoolExecutor(self._threads, "triptych-runtime")

    def _session(self, streams: int) -> Session:
        with self._lock:
            if streams not in self._sessions:
                self._sessions[streams] = self._open(streams, self._threads)
            return self._sessions[streams]

    def _embeddings(self, ids: np.ndarray, lengths: np.ndarray, positions: np.ndarray) -> np.ndarray:
        if self.design == MODERNBERT:
            return self.words[ids]
        if (padding := self.encoder.embeddings.position_embeddings.padding_idx) is not None:
            # RoBERTa's family counts positions on from its padding id, and does not count a token that has that id.
            is_counted = ids != padding
            counted = is_counted.cumsum()
            positions = (counted - (counted - is_counted)[starts_of(lengths)].repeat(lengths)) * is_counted + padding
        return self.words[ids] + self.positions[positions]

    def _inputs(self, rows: Sequence[Row]) -> tuple[dict[str, np.ndarray], list[int]]:
        """The graph's inputs, and how many of its output's states belong to each row."""
        lengths = np.array([len(row.ids) for row in rows])
        starts, positions = starts_of(lengths), positions_in_rows(lengths)
        inputs = {"embeddings": self._embeddings(np.concatenate([row.ids for row in rows]), lengths, positions)}
        for kind, window in self.windows.items():
            inputs |= {f"{kind}.{name}": part for name, part in attention_groups(lengths, window)._asdict().items()}
        if self.design == MODERNBERT:
            inputs["positions"] = positions
        if self.design == "mpnet":  # each head adds a learned number for each distance
            with torch.no_grad():
                by_distance = self.encoder.encoder.compute_position_bias(torch.empty(1, int(lengths.max()), 0))
            inputs[f"{FULL}.bias"] = inputs[f"{FULL}.bias"] + by_distance.float().numpy()
        if self.has_injection:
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
        plan = batches_by_length([len(row.ids) for row in filled], BATCH_TOKENS)
        streams = self._threads if len(plan) >= 2 * self._threads else 1
        session = self._session(streams)

        def run(batch: list[int]) -> list[tuple[int, np.ndarray]]:
            inputs, counts = self._inputs([filled[index] for index in batch])
            return list(zip(batch, map(reduce, np.split(session(inputs), np.cumsum(counts)[:-1]))))

        by_index = dict(chain.from_iterable(self._workers.map(run, plan) if streams > 1 else map(run, plan)))
        in_order = (by_index[index] for index in range(len(filled)))
        return [next(in_order) if len(row.ids) else reduce(self.words[:0]) for row in rows]
