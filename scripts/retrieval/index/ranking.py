"""Ranks the passages of one revision of an index: by their vectors, or by vectors and keywords together."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from triptych.errors import UserError
from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.index.filters import Allowed, Filter, allowed_rows
from triptych.retrieval.index.keywords import Keywords, Matches
from triptych.retrieval.index.kinds import open_vectors
from triptych.retrieval.index.store import Store
from triptych.retrieval.index.terms import TERMS_VERSION
from triptych.retrieval.settings import KEYWORD_WEIGHT

FUSION_DEPTH = 100  # how many passages the vectors propose, and how many the keywords do
FILTERS_KEPT = 32


class Hit(NamedTuple):
    score: float
    passage: Passage


class Request(NamedTuple):
    """How to search, whatever the question."""

    k: int
    probes: int | None = None
    hybrid: bool | None = None  # None: as the index has it
    filter: Filter | None = None
    by_document: bool = False  # k then counts rows, each of which may have been cut into several passages
    keyword_weight: float | None = None  # None: the default


def fuse(vector_scores: np.ndarray, vector_rows: np.ndarray, matches: Matches, weight: float) -> np.ndarray:
    """A score for each of `matches`, whose rows include `vector_rows`. Those come best first.

    Each side's scores are scaled so that its best passage has 1, since neither has a scale that holds across models and
    questions. A passage that has all of the question in whole identifiers gains 1, which no other can make up for.
    """
    best, last = vector_scores[0], vector_scores[:FUSION_DEPTH][-1]
    by_vector = np.zeros(len(matches.rows), np.float32)
    scaled = ((vector_scores - last) / (best - last)).clip(0) if best > last else vector_scores == best
    by_vector[np.searchsorted(matches.rows, vector_rows)] = scaled
    by_keyword = matches.scores / (matches.scores.max() or 1)
    return (1 - weight) * by_vector + weight * by_keyword + matches.identifiers**2


def check_keyword_weight(weight: float | None, is_hybrid: bool) -> None:
    if weight is not None and not (is_hybrid and 0 < weight < 1):
        raise UserError("--keyword-weight must lie between 0 and 1, and needs a hybrid search")


class Ranker:
    """What a search keeps in memory: the vectors, the passages' lengths, and the rows that recent filters allow."""

    def __init__(self, store: Store, metric: str) -> None:
        self.revision = store.settings["revision"]
        self._vectors = open_vectors(store, metric)
        self._keywords: Keywords | None = None
        self._filters: OrderedDict[Filter, Allowed] = OrderedDict()

    def _allowed(self, store: Store, wanted: Filter) -> Allowed:
        if wanted not in self._filters:
            self._filters[wanted] = allowed_rows(store.connection, wanted)
        self._filters.move_to_end(wanted)
        if len(self._filters) > FILTERS_KEPT:
            self._filters.popitem(last=False)
        return self._filters[wanted]

    def _hits(self, store: Store, questions: list[str], queries: np.ndarray, request: Request) -> list[list[Hit]]:
        allowed = None if request.filter is None else self._allowed(store, request.filter)
        is_hybrid = store.settings["hybrid"] if request.hybrid is None else request.hybrid
        check_keyword_weight(request.keyword_weight, is_hybrid)
        if is_hybrid and self._keywords is None:
            if store.settings.get("terms") != TERMS_VERSION:
                raise UserError(
                    f"{store.folder} has no keyword index yet. `triptych dpr index DIR --out {store.folder} --hybrid`, "
                    "where DIR is its model, adds one without embedding anything"
                )
            self._keywords = Keywords(store.connection)
        depth = max(request.k, FUSION_DEPTH) if is_hybrid else request.k
        results = []
        for question, scores, rows in zip(questions, *self._vectors.search(queries, depth, request.probes, allowed)):
            if is_hybrid and self._keywords is not None and len(rows):
                mask = None if allowed is None else allowed.mask
                matches = self._keywords.search(store.connection, question, depth, mask, rows)
                fused = fuse(scores, rows, matches, request.keyword_weight or KEYWORD_WEIGHT)
                best = np.argsort(fused, kind="stable")[::-1][: request.k]  # a tie goes to the newer passage
                scores, rows = fused[best], matches.rows[best]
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
