"""Ranks the passages of one revision of an index: by their vectors, or by vectors and keywords together."""

import sqlite3
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from triptych.errors import UserError
from triptych.files.text import Json
from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.index.filters import Allowed, Filter, allowed_rows
from triptych.retrieval.index.fingerprint import field_of
from triptych.retrieval.index.fusion import FUSION_DEPTH, by_keywords, fuse, fuse_by_evidence
from triptych.retrieval.index.keywords import TERMS, Keywords, private_copy
from triptych.retrieval.index.kinds import open_vectors
from triptych.retrieval.index.store import IndexSettings, Store
from triptych.retrieval.index.vectors import Nearest

MEAN_SAMPLE = 1024  # the index's mean vector is taken from at most this many passages
FILTERS_KEPT = 32


class Hit(NamedTuple):
    score: float
    passage: Passage


def listed(hits: Sequence[Hit]) -> list[Json]:
    """As `--json` and the server give them."""
    return [{"rank": rank, "score": hit.score} | hit.passage.as_json() for rank, hit in enumerate(hits, 1)]


class Request(NamedTuple):
    """How to search, whatever the question."""

    k: int
    probes: int | None = None
    hybrid: bool | None = None  # None: as the index has it
    filter: Filter | None = None
    by_document: bool = False  # k then counts rows, each of which may have been cut into several passages
    keyword_weight: float | None = None  # None: as the index has it
    only_keywords: bool = False  # for measuring that side of a hybrid search
    may_cut: bool = True  # a question that is too long; otherwise it is refused

    def is_hybrid(self, settings: IndexSettings) -> bool:
        return settings["hybrid"] if self.hybrid is None else self.hybrid


def check_keyword_weight(weight: float | None, is_hybrid: bool) -> None:
    if weight is not None and not (is_hybrid and 0 < weight < 1):
        raise UserError("--keyword-weight must lie between 0 and 1, and needs a hybrid search")


class Ranker:
    """What a search keeps in memory: the vectors, the passages' lengths, and the rows that recent filters allow."""

    def __init__(self, store: Store, metric: str) -> None:
        self.revision = store.settings["revision"]
        self._vectors = open_vectors(store, metric)
        self._keywords: Keywords | None = None
        self._own_words: sqlite3.Connection | None = None  # if the index's were listed by other rules
        self._mean: np.ndarray | None = None
        self._filters: OrderedDict[Filter, Allowed] = OrderedDict()

    def _allowed(self, store: Store, wanted: Filter) -> Allowed:
        if wanted not in self._filters:
            self._filters[wanted] = allowed_rows(store.connection, wanted)
        self._filters.move_to_end(wanted)
        if len(self._filters) > FILTERS_KEPT:
            self._filters.popitem(last=False)
        return self._filters[wanted]

    def _typicality(self, store: Store, everyone: np.ndarray, rows: np.ndarray) -> np.ndarray | float:
        """A mean says little of a few passages, and its scores are comparable only among vectors of length 1."""
        made_by = store.settings["fingerprint"]
        similarity = field_of(made_by, "similarity")
        if len(everyone) < FUSION_DEPTH or not (
            similarity == "cosine" or (similarity == "dot" and made_by["normalize"])
        ):
            return 0.0
        if self._mean is None:
            self._mean = store.vectors(everyone[:: -(-len(everyone) // MEAN_SAMPLE)]).mean(0)
        return store.vectors(rows) @ self._mean

    def _fused(
        self,
        store: Store,
        keywords: Keywords,
        question: str,
        nearest: Nearest,
        depth: int,
        allowed: Allowed | None,
        request: Request,
    ) -> Nearest:
        """`nearest` is what the vectors propose for this one question."""
        mask, others = None if allowed is None else allowed.mask, nearest.rows[: 0 if request.only_keywords else None]
        matches = keywords.search(self._own_words or store.connection, question, depth, mask, others)
        if request.only_keywords:
            fused = by_keywords(matches, 1)
        elif weight := request.keyword_weight or store.settings["keyword_weight"]:
            fused = fuse(*nearest, matches, weight)
        else:
            fused = fuse_by_evidence(*nearest, matches, self._typicality(store, keywords.rows, nearest.rows))
        best = np.argsort(fused, kind="stable")[::-1][: request.k]  # a tie goes to the newer passage
        return Nearest(fused[best], matches.rows[best])

    def _hits(self, store: Store, questions: list[str], queries: np.ndarray, request: Request) -> list[list[Hit]]:
        allowed = None if request.filter is None else self._allowed(store, request.filter)
        is_hybrid = request.is_hybrid(store.settings)
        check_keyword_weight(request.keyword_weight, is_hybrid)
        if is_hybrid and self._keywords is None:
            self._own_words = None if store.settings.get("terms") == TERMS else private_copy(store.connection)
            self._keywords = Keywords(self._own_words or store.connection)
        depth = max(request.k, FUSION_DEPTH) if is_hybrid else request.k
        results = []
        for question, scores, rows in zip(questions, *self._vectors.search(queries, depth, request.probes, allowed)):
            if is_hybrid and self._keywords is not None and len(rows):
                scores, rows = self._fused(
                    store, self._keywords, question, Nearest(scores, rows), depth, allowed, request
                )
            results.append([Hit(score, store.passage(row)) for score, row in zip(scores.tolist(), rows.tolist())])
        return results

    def rank(self, store: Store, questions: list[str], queries: np.ndarray, request: Request) -> list[list[Hit]]:
        """`queries` are the questions' vectors. With `by_document`, there are enough hits to come from k rows."""
        results = self._hits(store, questions, queries, request)
        for number, hits in enumerate(results if request.by_document else ()):
            deeper = request
            while len(hits) == deeper.k and len({hit.passage.ranked_id for hit in hits}) < request.k:
                deeper = deeper._replace(k=3 * deeper.k)
                (hits,) = self._hits(store, [questions[number]], queries[number, None], deeper)
            results[number] = hits
        return results


def best_of_each_document(hits: list[Hit]) -> list[Hit]:
    best: dict[str, Hit] = {}
    for hit in hits:
        best.setdefault(hit.passage.ranked_id, hit)
    return list(best.values())
