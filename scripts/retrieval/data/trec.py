"""Judgements and runs, in the files that evaluation tools exchange."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from urllib.parse import quote

from triptych.errors import UserError
from triptych.files.tables import Table
from triptych.files.text import PathLike, place, read_lines
from triptych.options import FileOptions

BEIR_COLUMNS = ("query-id", "corpus-id", "score")
RUN_TAG = "triptych"

Run = dict[str, dict[str, float]]  # question id, passage id, score


def _fields(path: PathLike, files: FileOptions, names: str) -> Iterator[tuple[int, list[str]]]:
    for line, text in enumerate(read_lines(path, files.encoding), 1):
        if fields := text.split():
            if len(fields) != len(names.split(", ")):
                raise UserError(f"{place(path, line)}: expected {names}, but there are {len(fields)} fields")
            yield line, fields


def _number(text: str, path: PathLike, line: int) -> float:
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", text):
        raise UserError(f"{place(path, line)}: the score {text!r} is not a number")
    return float(text)


def read_qrels(path: PathLike, files: FileOptions) -> dict[str, dict[str, int]]:
    with closing(read_lines(path, files.encoding)) as lines:
        first = next((text for text in lines if text.strip()), "")
    if re.fullmatch(r"\s*\S+\s+\S+\s+\S+\s+-?\d+\s*", first):
        rows = ((line, [q, d, s]) for line, (q, _, d, s) in _fields(path, files, "query, 0, document, grade"))
    else:
        header = Table(path, ("score",), files).columns
        names = [spaced if (spaced := name.replace("-", "_")) in header else name for name in BEIR_COLUMNS]
        rows = ((line, [row[name] for name in names]) for line, row in Table(path, names, files).rows())
    qrels: dict[str, dict[str, int]] = defaultdict(dict)
    for line, (question, passage, text) in rows:
        grade = _number(text, path, line)
        if not grade.is_integer() or qrels[question].setdefault(passage, int(grade)) != grade:
            raise UserError(f"{place(path, line)}: a question and a passage must have one grade, a whole number")
    if not qrels:
        raise UserError(f"{path} has no judgements")
    return dict(qrels)


def read_run(path: PathLike, files: FileOptions) -> Run:
    run: Run = defaultdict(dict)
    for line, (question, _, passage, _, score, _) in _fields(path, files, "query, Q0, document, rank, score, tag"):
        run[question][passage] = _number(score, path, line)
    return dict(run)


def run_lines(question: str, scores: Mapping[str, float]) -> Iterator[str]:
    """`scores` is best first. White space would end a field, so in an id it is percent-encoded."""
    for rank, (passage, score) in enumerate(scores.items(), 1):
        ids = [re.sub(r"\s", lambda match: quote(match[0]), name) for name in (question, passage)]
        yield f"{ids[0]} Q0 {ids[1]} {rank} {score:.9g} {RUN_TAG}\n"
