"""Embeds the passages of an index that was published before they had vectors, as `triptych search` does it.

Vectors are computed with no lock held, and stored in a short write. So other commands can use the index meanwhile.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from triptych.files.cache import in_turn
from triptych.files.locks import Busy
from triptych.files.progress import progress
from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.index.encoders import Encoder
from triptych.retrieval.index.fingerprint import require_same_model
from triptych.retrieval.index.staging import writing
from triptych.retrieval.index.store import Store, reading
from triptych.retrieval.index.vector_cache import VectorCache, key_of
from triptych.retrieval.index.writer import batch_size, embedded, for_passages

SHARE_SECONDS = 1.0  # how long a search spends on embedding, its own candidates included
SHARE_STEP = 16  # in passages. A search takes at least one step
KEYS_AT_ONCE = 2**14
PATIENCE_SECONDS = 2  # how long a search waits for another writer


class Backlog:
    def __init__(self, index: Path, encoder: Encoder, share_seconds: float) -> None:
        self.index, self.encoder, self.share_seconds = index, encoder, share_seconds
        self._cache = VectorCache(key_of(encoder.facts.fingerprint, encoder.placement.precision), index.name)

    def _require_own_model(self, store: Store) -> None:
        """Another command may have given the folder another model."""
        stored = store.settings
        require_same_model(self.index, stored["model"], stored["fingerprint"], self.encoder.facts.fingerprint)

    @contextmanager
    def _reading(self) -> Iterator[Store]:
        with reading(self.index) as store:
            self._require_own_model(store)
            yield store

    def count(self) -> int:
        with self._reading() as store:
            return store.count_waiting()

    def _store(self, vectors: Mapping[int, bytes], patience: float) -> int:
        def write() -> int:
            with writing(self.index) as store:
                self._require_own_model(store)
                return store.put_awaited(vectors, self.encoder.facts.size)

        return in_turn(write, patience) if vectors else 0

    def _take_cached(self, patience: float) -> None:
        with self._reading() as store:
            keys = store.waiting_keys()
        for start in range(0, len(keys), KEYS_AT_ONCE):
            self._store(self._cache.get(keys[start : start + KEYS_AT_ONCE]), patience)

    def _compute(self, passages: Mapping[int, Passage], encoder: Encoder) -> dict[int, bytes]:
        own_vectors, _ = embedded(passages.values(), encoder)
        vectors = {key: own.astype("<f4").tobytes() for key, own in zip(passages, own_vectors)}
        with self._reading():  # which fails if the folder was forgotten meanwhile
            self._cache.put(vectors)
        return vectors

    def _next(self, count: int, rows: Sequence[int] | None = None) -> dict[int, Passage]:
        with self._reading() as store:
            return store.waiting(count, rows)

    def embed_share(self, candidates: Sequence[int]) -> None:
        """First the rows that a search needs, and then others for a bounded time."""
        deadline = time.monotonic() + self.share_seconds
        with suppress(Busy):  # the vectors are then in the cache, for the next search
            self._take_cached(PATIENCE_SECONDS)
            self._store(self._compute(self._next(len(candidates), candidates), self.encoder), PATIENCE_SECONDS)
            while passages := self._next(SHARE_STEP):
                self._store(self._compute(passages, self.encoder), PATIENCE_SECONDS)
                if time.monotonic() > deadline:
                    break

    def embed_all(self, in_background: bool = False) -> None:
        """In the background it takes short steps, and does not stop to load a faster backend."""
        self._take_cached(math.inf)
        count = self.count()
        encoder = self.encoder if in_background else for_passages(self.encoder, count, self.index)
        step = SHARE_STEP if in_background else batch_size(encoder)
        with progress("Embedding", count, "passages") as advance:
            while passages := self._next(step):
                advance(self._store(self._compute(passages, encoder), math.inf))
