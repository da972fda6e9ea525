"""Keyword search: BM25 over an FTS5 index of the live passages' terms, in the store's own file.

FTS5 keeps the lists of where each term occurs, and numpy computes BM25 from them. FTS5's own `bm25()` would look up
every passage that has any of the terms, cannot take a filter from memory, and gives no weight to a term that half of a
small index has. A term is only ever compared as a value, so nothing in a question is FTS syntax.
"""

import math
import sqlite3
import unicodedata
from collections import Counter
from itertools import chain
from typing import NamedTuple

import numpy as np
import Stemmer

from triptych.files.progress import progress
from triptych.retrieval.index.store import IS_LISTED, listed, numbers_in
from triptych.retrieval.index.terms import JOINERS, TERMS_VERSION, passage_terms, question_words

# All that decides a text's terms. An index that records anything else has its words listed again.
TERMS = f"{TERMS_VERSION}, stemmer {Stemmer.version()}, Unicode {unicodedata.unidata_version}"
# `terms` is a passage's terms with spaces between them. FTS5 needs exactly these again in order to forget a passage.
SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS passage_terms (row INTEGER PRIMARY KEY, length INTEGER, terms TEXT);
    CREATE INDEX IF NOT EXISTS by_length ON passage_terms (length);
    CREATE TABLE IF NOT EXISTS term_counts (term TEXT PRIMARY KEY, passages INTEGER, occurrences INTEGER) WITHOUT ROWID;
    CREATE VIRTUAL TABLE IF NOT EXISTS keywords USING fts5 (
        terms, content = '', columnsize = 0, tokenize = "ascii tokenchars '{JOINERS}'");
    CREATE VIRTUAL TABLE IF NOT EXISTS occurrences USING fts5vocab (keywords, instance);
"""
K1, B = 1.2, 0.75  # BM25's usual constants: how soon a term's repeats stop counting, and how much length does
PASSAGES_AT_ONCE = 4096
# A search reads the lists of a question's rarest terms, up to the larger of these two numbers of occurrences.
OCCURRENCES_READ = 10_000
OCCURRENCES_READ_A_PASSAGE = 0.1


def _count(connection: sqlite3.Connection, texts: list[list[str]], sign: int) -> None:
    passages, occurrences = Counter(chain.from_iterable(map(set, texts))), Counter(chain.from_iterable(texts))
    connection.executemany(
        "INSERT INTO term_counts VALUES (?1, ?2, ?3) "
        "ON CONFLICT (term) DO UPDATE SET passages = passages + ?2, occurrences = occurrences + ?3",
        ((term, sign * passages[term], sign * occurrences[term]) for term in sorted(passages)),
    )
    if sign < 0:
        connection.executemany("DELETE FROM term_counts WHERE term = ? AND NOT passages", zip(passages))


def update(connection: sqlite3.Connection, anew: bool) -> None:
    """Makes the keyword index agree with the table of passages, within the caller's transaction."""
    execute = connection.execute
    if anew:
        execute("INSERT INTO keywords (keywords) VALUES ('delete-all')")
        execute("DELETE FROM passage_terms")
        execute("DELETE FROM term_counts")
    dropped = execute("SELECT row, terms FROM passage_terms WHERE row IN dropped")
    while gone := dropped.fetchmany(PASSAGES_AT_ONCE):
        connection.executemany("INSERT INTO keywords (keywords, rowid, terms) VALUES ('delete', ?, ?)", gone)
        _count(connection, [terms.split() for _, terms in gone], -1)
    execute("DELETE FROM passage_terms WHERE row IN dropped")
    # Rows are never reused, so the new passages are those after the last one that has terms.
    (last,) = execute("SELECT ifnull(max(row), 0) FROM passage_terms").fetchone()
    _add(connection, connection, last)


def private_copy(source: sqlite3.Connection) -> sqlite3.Connection:
    """The keyword index of the `source`'s passages, in a temporary file that goes when the connection does."""
    connection = sqlite3.connect("", check_same_thread=False)
    connection.executescript(SCHEMA)
    with connection:
        _add(connection, source, 0)
    return connection


def _add(connection: sqlite3.Connection, source: sqlite3.Connection, last: int) -> None:
    """Lists the terms of the `source`'s live passages after the row `last`."""
    (count,) = source.execute("SELECT count(*) FROM passages WHERE row > ? AND live", (last,)).fetchone()
    unlisted = source.execute("SELECT row, title, text FROM passages WHERE row > ? AND live ORDER BY row", (last,))
    with progress("Listing words", count, "passages") as advance:
        while batch := unlisted.fetchmany(PASSAGES_AT_ONCE):
            texts = [passage_terms(title, text) for _, title, text in batch]
            rows = [(row, len(terms), " ".join(terms)) for (row, _, _), terms in zip(batch, texts)]
            connection.executemany("INSERT INTO passage_terms VALUES (?, ?, ?)", rows)
            connection.executemany("INSERT INTO keywords (rowid, terms) VALUES (?1, ?3)", rows)
            _count(connection, texts, 1)
            advance(len(batch))


def occurrences(connection: sqlite3.Connection, term: str) -> np.ndarray:
    """A passage's row, for each time that it has the term."""
    query = "SELECT group_concat(doc) FROM occurrences WHERE term = ?"
    return numbers_in(connection.execute(query, (term,)).fetchone()[0])


class Matches(NamedTuple):
    """One number for each of some passages."""

    rows: np.ndarray  # in rising order
    scores: np.ndarray  # BM25
    identifiers: np.ndarray  # the share of the question's weight that lies in identifiers which the passage has whole
    coverage: np.ndarray  # the share that lies in any terms which it has


class Term(NamedTuple):
    occurrences: int
    text: str
    weight: float  # its inverse document frequency
    identifier_share: float  # these two are what it adds to `Matches.identifiers` and `Matches.coverage`
    share: float


class Keywords:
    """Scores passages for questions. Of the index, it holds only the passages' lengths in memory."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        query = "SELECT group_concat(row), group_concat(length) FROM passage_terms INDEXED BY by_length"
        rows, lengths = map(numbers_in, connection.execute(query).fetchone())
        self.rows, self.passages = np.sort(rows), len(rows)
        self.damping = np.zeros(rows.max(initial=0) + 1, np.float32)  # by row
        self.damping[rows] = K1 * (1 - B + B * lengths * len(rows) / max(1, lengths.sum()))

    def terms(self, connection: sqlite3.Connection, question: str) -> list[Term]:
        """The question's terms, rarest first."""
        words = question_words(question)
        counts = {term: (0, 0) for word in words for term in word.terms}
        known = connection.execute(f"SELECT * FROM term_counts WHERE term {IS_LISTED}", (listed(counts),))
        counts |= {term: (passages, occurrences) for term, passages, occurrences in known}
        weights = {term: math.log((self.passages + 1) / (passages + 0.5)) for term, (passages, _) in counts.items()}
        whole = {word.terms[0]: word.is_identifier for word in words if counts[word.terms[0]][0]}
        total, of_whole = sum(weights.values()), sum(weights[term] for term in whole)
        return sorted(
            Term(counts[term][1], term, weight, weight / of_whole if whole.get(term) else 0.0, weight / total)
            for term, weight in weights.items()
        )

    def _add(self, by_row: np.ndarray, term: Term, rows: np.ndarray, repeats: np.ndarray) -> None:
        by_row[0, rows] += term.weight * repeats / (repeats + self.damping[rows])
        by_row[1, rows] += term.identifier_share * (repeats > 0)
        by_row[2, rows] += term.share * (repeats > 0)

    def search(
        self, connection: sqlite3.Connection, terms: list[Term], k: int, weights: np.ndarray | None, others: np.ndarray
    ) -> Matches:
        """The best `k` rows, with the rows `others`. `weights` is by row: how much it counts in that choice, if at all.

        The rarer terms choose the best rows. Terms whose lists are too long to read are then counted in the chosen
        passages' own terms, so every score is complete.
        """
        by_row = np.zeros((3, len(self.damping)), np.float32)
        budget = max(OCCURRENCES_READ, OCCURRENCES_READ_A_PASSAGE * self.passages)
        rare = int(np.searchsorted(np.cumsum([term.occurrences for term in terms]), budget, side="right"))
        for term in terms[:rare]:
            self._add(by_row, term, *np.unique(occurrences(connection, term.text), return_counts=True))
        found = np.flatnonzero(by_row[0] > 0)
        found = found if weights is None else found[weights[found] > 0]
        if len(found) > k:
            # A short passage with an identifier's parts can outscore the long one that has it whole, which must stay.
            merit = by_row[0, found] + by_row[0].max() * by_row[1, found]
            found = found[np.argpartition(merit if weights is None else merit * weights[found], -k)[-k:]]
        rows = np.array(sorted({*found.tolist(), *others.tolist()}), np.int64)  # np.union1d would import numpy.ma
        if common := terms[rare:]:
            query = f"SELECT terms FROM passage_terms WHERE row {IS_LISTED} ORDER BY row"
            # With two spaces between terms, neighbours do not share one, and `count` sees each of them.
            texts = [f" {text.replace(' ', '  ')} " for (text,) in connection.execute(query, (listed(rows.tolist()),))]
            for term in common:
                self._add(by_row, term, rows, np.array([text.count(f" {term.text} ") for text in texts]))
        return Matches(rows, *by_row[:, rows])
