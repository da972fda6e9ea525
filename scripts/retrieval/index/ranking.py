"""Ranks the passages of one revision of an index: by their vectors, or by vectors and keywords together."""

import sqlite3
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from triptych.errors import UserError
from triptych.files.text import Json
from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.index.code_ranking import CodeRanking, Repository
from triptych.retrieval.index.encoders import Encoder
from triptych.retrieval.index.filters import Filter, allowed_rows
from triptych.retrieval.index.fusion import FUSION_DEPTH, WEAK, by_keywords, fuse, fuse_by_evidence, strengths
from triptych.retrieval.index.keywords import TERMS, Keywords, private_copy
from triptych.retrieval.index.kinds import Vectors, open_vectors
from triptych.retrieval.index.store import Store
from triptych.retrieval.index.vectors import Allowed, Nearest

MEAN_SAMPLE = 1024  # the index's mean vector is taken from at most this many passages
FILTERS_KEPT = 32
CANDIDATES = 20  # how many of the keywords' best passages are embedded before a search of an index that is not whole
_NO_VECTORS = Nearest(np.empty(0, np.float32), np.empty(0, np.int64))


class _Scored(NamedTuple):
    score: float
    passage: Passage


class Hit(_Scored):
    """A pair, whose score only orders one question's hits. `strength` is on one scale for all questions and indexes."""

    strength = 1.0

    @classmethod
    def of(cls, score: float, passage: Passage, strength: float) -> Self:
        hit = cls(score, passage)
        hit.strength = strength
        return hit

    @property
    def weak(self) -> bool:
        """Whether the passage seems to have little to do with the question."""
        return self.strength < WEAK

    def with_score(self, score: float) -> Self:
        return self.of(score, self.passage, self.strength)

    def as_json(self) -> dict[str, Json]:
        return {"score": self.score, **self.passage.as_json(), "weak": self.weak}


def listed(hits: Sequence[Hit]) -> list[Json]:
    """As `--json` and the server give them."""
    return [{"rank": rank} | hit.as_json() for rank, hit in enumerate(hits, 1)]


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


def check_keyword_weight(weight: float | None, is_hybrid: bool) -> None:
    if weight is not None and not (is_hybrid and 0 < weight < 1):
        raise UserError("--keyword-weight must lie between 0 and 1, and needs a hybrid search")


class Ranker:
    """What a search keeps in memory: the vectors, the passages' lengths, and the rows that recent filters allow."""

    def __init__(self, store: Store, encoder: Encoder) -> None:
        self.revision, self.is_whole = store.settings["revision"], not store.count_waiting()
        self._encoder = encoder
        self._vectors: Vectors | None = None
        self._keywords: Keywords | None = None
        self._repository: Repository | None = None
        self._own_words: sqlite3.Connection | None = None  # if the index's were listed by other rules
        self._mean: np.ndarray | None = None
        self._filters: dict[Filter, np.ndarray] = {}

    def _allowed(self, store: Store, wanted: Filter | None) -> Allowed:
        if wanted is None:
            return None
        if wanted not in self._filters:
            if len(self._filters) == FILTERS_KEPT:
                del self._filters[next(iter(self._filters))]
            self._filters[wanted] = allowed_rows(store.connection, wanted)
        return self._filters[wanted]

    def _typicality(self, store: Store, everyone: np.ndarray, rows: np.ndarray) -> np.ndarray | float:
        """A mean says little of a few passages, and its scores are comparable only among vectors of length 1."""
        config = self._encoder.facts.config
        is_unit = config.similarity == "cosine" or (config.similarity == "dot" and config.normalize)
        if len(everyone) < FUSION_DEPTH or not is_unit or not self.is_whole:
            return 0.0
        if self._mean is None:
            self._mean = store.vectors(everyone[:: -(-len(everyone) // MEAN_SAMPLE)]).mean(0)
        return store.vectors(rows) @ self._mean

    def _fused(self, store: Store, question: str, nearest: Nearest, request: Request) -> tuple[Nearest, np.ndarray]:
        """`nearest` is what the vectors propose. Also returns the share of the question's words that each hit has."""
        if self._own_words is None and store.settings.get("terms") != TERMS:
            self._own_words = private_copy(store.connection)
        words = self._own_words or store.connection
        if self._keywords is None:
            self._keywords = Keywords(words)
            self._repository = Repository.of(store.connection, words, self._keywords.rows)
        terms, weights = self._keywords.terms(words, question), self._allowed(store, request.filter)
        others, rules = nearest.rows, self._repository and CodeRanking(self._repository, question, terms)
        if rules:
            weights = rules.weights if weights is None else rules.weights * weights
            proposed = rules.proposals(store.connection, words)
            others = np.concatenate([others, proposed[weights[proposed] > 0]])
        matches = self._keywords.search(words, terms, max(request.k, FUSION_DEPTH), weights, others)
        if not len(nearest.rows):
            fused = by_keywords(matches, 1)
        elif weight := request.keyword_weight or store.settings["keyword_weight"]:
            fused = fuse(*nearest, matches, weight)
        else:
            typicality = self._typicality(store, self._keywords.rows, nearest.rows)
            fused = fuse_by_evidence(*nearest, matches, typicality, len(terms))
        fused = rules.rescore(store.connection, matches.rows, fused) if rules else fused
        best = np.argsort(fused, kind="stable")[::-1][: request.k]  # a tie goes to the newer passage
        return Nearest(fused[best], matches.rows[best]), matches.coverage[best]

    def candidates(self, store: Store, question: str, request: Request) -> list[int]:
        """The rows that are most worth embedding for this question, as far as keywords can tell."""
        rows = self._fused(store, question, _NO_VECTORS, request._replace(k=CANDIDATES))[0].rows
        allowed = self._allowed(store, request.filter)
        return [*rows.tolist(), *([] if allowed is None else np.flatnonzero(allowed).tolist())][:CANDIDATES]

    def _hits(self, store: Store, questions: list[str], queries: np.ndarray, request: Request) -> list[list[Hit]]:
        is_hybrid = store.settings["hybrid"] if request.hybrid is None else request.hybrid
        check_keyword_weight(request.keyword_weight, is_hybrid)
        self._vectors = self._vectors or open_vectors(store, self._encoder.metric)
        depth = max(request.k, FUSION_DEPTH) if is_hybrid else request.k
        found = self._vectors.search(queries, depth, request.probes, self._allowed(store, request.filter))
        results = []
        for question, nearest in zip(questions, map(Nearest, *found)):
            best, coverage = nearest, np.zeros(len(nearest.rows))
            if is_hybrid:
                proposed = _NO_VECTORS if request.only_keywords else nearest
                best, coverage = self._fused(store, question, proposed, request)
            by_row = dict(zip(nearest.rows.tolist(), nearest.scores.tolist()))
            rows, lowest = best.rows.tolist(), min(by_row.values(), default=-np.inf)
            own = strengths(np.array([by_row.get(row, lowest) for row in rows]), self._encoder.scale, coverage)
            results.append(list(map(Hit.of, best.scores.tolist(), map(store.passage, rows), own.tolist())))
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
