"""Ranks a repository's passages as a developer expects. An index with little code in it is not touched.

A passage's hybrid score gains a bonus if it defines the name that is asked for, if one of its lines would give the
question as an error message, or if its path has the question's words. The score is then weighted by the file's role.
Last, a file's hits are weighed together. `benchmarks/code_search.py` measures the rules.
"""

import re
import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from typing import Self

import numpy as np

from triptych.retrieval.index.file_roles import CODE, GENERATED, TESTS, Role, asked_roles, is_program, roles_of
from triptych.retrieval.index.keywords import Term, occurrences
from triptych.retrieval.index.store import IS_LISTED, listed, numbers_in
from triptych.retrieval.index.terms import passage_terms, question_words

LEAST_CODE = 0.15  # the share of an index's passages that must lie in programs
ASKED_WEIGHT = 1.6  # of a role that the question asks for
DEFINITION, MESSAGE, PATH = 1.5, 1.0, 0.3  # the bonuses
SPREAD = 0.25  # a word that n files' paths have counts n to this power times less
REPEAT = 0.7  # multiplies the score of a file's second hit, and again that of its third
SUPPORT = 0.3  # the share of those two scores that the file's best hit gains
PROPOSED = 20  # how many passages a name or a path may add to those that the vectors and the keywords propose
READ = 50  # the texts of this many of the best passages are read
HEADER_LINES = 20
SHORTEST_MESSAGE = 3  # in words

_ASKED_NAME = re.compile(
    r"\W*(?:(?:where|what) is |definition of )?(?:the )?(?:(?:class|def|fn|func|function|method|struct|type) )?"
    r"`?(?P<name>\w+(?:(?:\.|::|#)\w+)*)(?:\(\))?`?(?: (?:class|function|method|struct|type))?"
    r"(?: (?:defined|declared|implemented|definition))?\W*",
    re.IGNORECASE,
)
_ASKING = re.compile(r"(?:how|where|which|what) (?!.*['\"`])")  # such a question is no message, unless it quotes one
_WORD, _QUOTED = re.compile(r"[^\W\d_]+"), re.compile(r"(?<!\w)(['\"`]).*?\1(?!\w)")


def _names(question: str) -> list[tuple[str, float]]:
    """Each name in the question, and how far the question is about it."""
    if whole := _ASKED_NAME.fullmatch(question):
        return [(re.sub("::|#", ".", whole["name"]), 1.0)]
    found = re.findall(r"\b(?:\w{0,99}(?:[a-z][A-Z]|[A-Z]{2}[a-z]{2}|[a-zA-Z]_)\w*|\w+(?=\(\)|`))\b(?!: )", question)
    return [(name, 1 / max(1, len(question_words(question)))) for name in dict.fromkeys(found)][:3]


def _defines(name: str, title: str, text: str) -> float:
    """A section's title is the name that it defines. A constant or a C type has none, and is known by its line."""
    last = name.rpartition(".")[2]
    if last not in text:
        return 0.5 * f".{title}".casefold().endswith(f".{name}".casefold())
    if f".{title}".endswith(f".{name}"):
        return 1.0 if title == name else 0.9
    line = rf"^(?:\w+ )*{last}\b *(?::[^=\n]*)?=[^=]|(?:\b(?:const|type|static|define) |^\}} ){last}\b"
    return 0.8 * (title.rpartition(".")[2] == last or bool(re.search(line, text, re.MULTILINE)))


def _message_words(question: str) -> set[str]:
    """The words that the line which raises such a message would have. Quoted values and numbers are filled in later."""
    if _ASKING.match(question := question.strip().lower()):
        return set()
    whole = _QUOTED.fullmatch(question)
    return set(_WORD.findall(question if whole else _QUOTED.sub(" ", question)))


def _message_share(words: set[str], text: str) -> float:
    """The most of the words that one line with a string in it has."""
    lines = (line for line in text.lower().split("\n") if '"' in line or "'" in line or "`" in line)
    most = max((len(words.intersection(_WORD.findall(line))) for line in lines), default=0)
    return most / len(words) if most >= SHORTEST_MESSAGE or most == len(words) > 1 else 0.0


def _by_file(scores: np.ndarray, files: Sequence[int]) -> np.ndarray:
    """A file's further hits count less, and lend their weight to its best one."""
    places = defaultdict(list)
    for place in np.argsort(-scores, kind="stable").tolist():
        places[files[place]].append(place)
    for best, *further in (own for file, own in places.items() if file >= 0 and len(own) > 1):
        scores[further] *= REPEAT ** np.arange(1, len(further) + 1).clip(max=3)
        scores[best] += SUPPORT * scores[further[:2]].sum()
    return scores


class Repository:
    """The files of one revision of an index. `rows` has each file's passages, and `programs` the numbers of some."""

    def __init__(self, rows: dict[str, np.ndarray], programs: set[int], generated: set[str], last_row: int) -> None:
        self.rows, self.programs = list(rows.values()), programs
        self.file_of = np.full(last_row + 1, -1)  # by row. A row of no file takes the last of `roles`
        for number, own in enumerate(self.rows):
            self.file_of[own] = number
        self.roles = [*(GENERATED if path in generated else role for path, role in zip(rows, roles_of(rows))), CODE]
        self._weights: dict[tuple[Role, ...], np.ndarray] = {}
        self._files_under = defaultdict(list)  # by the name of a folder or a file
        for number, path in enumerate(rows):
            for name in path.split("/"):
                self._files_under[name].append(number)

    @classmethod
    def of(cls, connection: sqlite3.Connection, words: sqlite3.Connection, live: np.ndarray) -> Self | None:
        query = "SELECT file, count(*), group_concat(row) FROM passages WHERE file NOT NULL AND live GROUP BY file"
        files = connection.execute(query).fetchall()
        programs = {number for number, (path, _, _) in enumerate(files) if is_program(path)}
        if sum(files[number][1] for number in programs) <= LEAST_CODE * len(live):
            return None
        # A generator usually says at the top of its files that they are generated, and must not be edited.
        query = f"SELECT file FROM passages WHERE row {IS_LISTED} AND line <= ? AND text LIKE '%do not edit%'"
        marked = connection.execute(query, (listed(occurrences(words, "generat").tolist()), HEADER_LINES))
        rows = {path: numbers_in(own) for path, _, own in files}
        return cls(rows, programs, {path for (path,) in marked}, live.max())

    def weights(self, asked: tuple[Role, ...]) -> np.ndarray:
        """By row."""
        if asked not in self._weights:
            by_file = np.array([ASKED_WEIGHT if role in asked else role.weight for role in self.roles], np.float32)
            self._weights[asked] = by_file[self.file_of]
        return self._weights[asked]

    def files_with(self, term: str) -> list[int]:
        start = term[: max(3, len(term) - 2)]  # a stem may end otherwise than its word does
        names = [name for name in self._files_under if start in name.lower() and term in passage_terms("", name)]
        return list({number for name in names for number in self._files_under[name]})


class CodeRanking:
    """The rules, for one question."""

    def __init__(self, repository: Repository, question: str, terms: Sequence[Term]) -> None:
        self._repository, self._names, self._words = repository, _names(question), _message_words(question)
        self._asked = asked_roles(question)
        self.weights = repository.weights(self._asked)
        self._path_shares = np.zeros(len(repository.roles), np.float32)  # by file
        for term in terms:
            files = repository.files_with(term.text)
            self._path_shares[files] += term.share / max(1, len(files)) ** SPREAD

    def proposals(self, connection: sqlite3.Connection, words: sqlite3.Connection) -> np.ndarray:
        """A path is in no passage, and a name's definition may be lost among its many uses."""
        files = np.argsort(-self._path_shares, kind="stable")[:PROPOSED]
        rows = [self._repository.rows[file].min() for file in files if self._path_shares[file]]
        query = f"SELECT min(row) FROM passages WHERE row {IS_LISTED} AND '.' || title GLOB ? GROUP BY file, title"
        for name in (name.rpartition(".")[2] for name, _ in self._names):
            uses = listed(occurrences(words, "".join(passage_terms("", name)[:1])).tolist())
            found = [row for (row,) in connection.execute(query, (uses, f"*.{name}"))]
            rows += sorted(found, key=lambda row: -self.weights[row])[:PROPOSED]
        return np.array(rows, np.int64)

    def rescore(self, connection: sqlite3.Connection, rows: np.ndarray, scores: np.ndarray) -> np.ndarray:
        repository, weights = self._repository, self.weights[rows]
        files = repository.file_of[rows].tolist()
        scores = scores + PATH * self._path_shares[files]
        best = np.argsort(-scores * weights)[: None if self._names else READ].tolist()
        places = {int(rows[place]): place for place in best if files[place] in repository.programs}
        query = f"SELECT row, file, title, text FROM passages WHERE row {IS_LISTED} ORDER BY row"
        defined = set()  # of a long definition's passages, only the first gains
        for row, file, title, text in connection.execute(query, (listed(places),)):
            place = places[row]
            scores[place] += MESSAGE * _message_share(self._words, text) ** 3
            definition = max((share * _defines(name, title, text) for name, share in self._names), default=0)
            if definition and (file, title) not in defined:
                defined.add((file, title))
                scores[place] += DEFINITION * definition
            if title.startswith(("tests.", "test.")):  # Rust keeps them in the code's own file
                weights[place] = ASKED_WEIGHT if TESTS in self._asked else TESTS.weight
        return _by_file(scores * weights, files)
