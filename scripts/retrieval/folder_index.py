"""The index of `triptych search`, which is published before its passages have vectors, and embeds them bit by bit.

Vectors are computed with no lock held, and stored in a short write. So other commands can use the index meanwhile.
"""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from triptych.files.cache import in_turn
from triptych.files.locks import Busy
from triptych.files.progress import progress
from triptych.retrieval.index.encoders import Encoder
from triptych.retrieval.index.fingerprint import require_same_model
from triptych.retrieval.index.ranking import Request
from triptych.retrieval.index.staging import writing
from triptych.retrieval.index.vector_cache import VectorCache, key_of
from triptych.retrieval.index.writer import batch_size, embedded, for_passages
from triptych.retrieval.searching import Index

SHARE_SECONDS = 1.0  # how long a search spends on embedding, unless its own candidates take longer
SHARE_STEP = 8  # in passages
KEYS_AT_ONCE = 2**14
PATIENCE_SECONDS = 2  # how long a search waits for another writer


class FolderIndex(Index):
    @cached_property
    def _cache(self) -> VectorCache:
        return VectorCache(key_of(self.encoder.facts.fingerprint, self.encoder.placement.precision), self.folder.name)

    def _count_waiting(self) -> int:
        with self.reading() as store:
            return store.count_waiting()

    def _store(self, vectors: Mapping[int, bytes], patience: float) -> int:
        def write() -> int:
            with writing(self.folder) as store:
                require_same_model(self.folder, store.settings, self.encoder.facts.fingerprint)
                return store.put_awaited(vectors, self.encoder.facts.size)

        return in_turn(write, patience) if vectors else 0

    def _take_cached(self, patience: float) -> int:
        """Returns how many passages are still without vectors."""
        with self.reading() as store:
            keys = store.waiting_keys()
        for start in range(0, len(keys), KEYS_AT_ONCE):
            self._store(self._cache.get(keys[start : start + KEYS_AT_ONCE]), patience)
        return len(keys) and self._count_waiting()

    def _embed(self, encoder: Encoder, count: int, patience: float, rows: Sequence[int] | None = None) -> int:
        """Embeds the next `count` waiting passages, or those among `rows`. Returns how many gained their vectors."""
        with self.reading() as store:
            passages = store.waiting(count, rows)
        computed, _ = embedded(passages.values(), encoder)
        vectors = {key: own.astype("<f4").tobytes() for key, own in zip(passages, computed)}
        with self.reading():  # which fails if the folder was forgotten meanwhile
            self._cache.put(vectors)
        return self._store(vectors, patience)

    def _prepare_for(self, questions: list[str], request: Request) -> None:
        """Embeds the keywords' best passages, and then others for a bounded time."""
        with suppress(Busy):  # the vectors are then in the cache, for the next search
            if not self._take_cached(PATIENCE_SECONDS):
                return
            with self.reading() as store:
                rows = [row for text in questions for row in self._ranker_of(store).candidates(store, text, request)]
            deadline = time.monotonic() + SHARE_SECONDS
            self._embed(self.encoder, len(rows), PATIENCE_SECONDS, rows)
            while time.monotonic() < deadline and self._embed(self.encoder, SHARE_STEP, PATIENCE_SECONDS):
                pass

    def embed_all(self, in_background: bool = False) -> None:
        """In the background it takes short steps, and does not stop to load a faster backend."""
        count = self._take_cached(math.inf)
        encoder = self.encoder if in_background else for_passages(self.encoder, count)
        with progress("Embedding", count, "passages") as advance:
            while self._count_waiting():
                advance(self._embed(encoder, SHARE_STEP if in_background else batch_size(encoder), math.inf))
