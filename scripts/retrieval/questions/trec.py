"""The files that evaluation tools exchange: judgements (qrels), and runs, which are a system's hits."""

import math
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from urllib.parse import quote, unquote

from triptych.errors import UserError, checking
from triptych.files.tables import Table
from triptych.files.text import PathLike, format_suffix, place, read_lines
from triptych.options import FileOptions
from triptych.retrieval.documents.tables.columns import DOCUMENT_IDS, ColumnRoles
from triptych.retrieval.questions.roles import LABELS, QUERY_IDS

RUN_TAG = "triptych"
QRELS_COLUMNS = {"question": QUERY_IDS, "passage": ("docid", *DOCUMENT_IDS), "grade": ("score", *LABELS)}

# White space would end a field, so in an id it is percent-encoded. A percent sign is encoded only where it would be
# taken for one of these codes. So no two ids are written alike, and an id such as a URL is mostly left as it is.
_SPACES = [character for character in map(chr, range(0x3001)) if character.isspace()]
_CODE = re.compile("|".join(map(quote, ["%", *_SPACES])))
_NEEDS_A_CODE = re.compile(rf"\s|(?={_CODE.pattern})%")

Run = dict[str, dict[str, float]]  # by question id and then passage id, the score
Qrels = dict[str, dict[str, int]]  # by question id and then passage id, the grade; above 0 is relevant


def encode_id(name: str) -> str:
    return _NEEDS_A_CODE.sub(lambda match: quote(match[0]), name)


def decode_id(written: str) -> str:
    return _CODE.sub(lambda match: unquote(match[0]), written)


def id_in_run(written: str, known: Container[str]) -> str:
    """The id that a run file means. Other systems encode nothing, so it is taken as written if only that is known."""
    decoded = decode_id(written)
    return written if decoded not in known and written in known else decoded


def _fields(path: PathLike, files: FileOptions, names: str) -> Iterator[tuple[int, list[str]]]:
    for line, text in enumerate(read_lines(path, files.encoding), 1):
        if fields := text.split():
            if len(fields) != len(names.split(", ")):
                raise UserError(f"{place(path, line)}: expected {names}, but there are {len(fields)} fields")
            yield line, fields


def _number(text: str, path: PathLike, line: int) -> float:
    with checking(f"{place(path, line)}: the score {text!r} is not a number"):
        if not math.isfinite(number := float(text)):
            raise ValueError("it is not finite")
    return number


def _judgements(path: PathLike, files: FileOptions) -> Iterator[tuple[int, list[str]]]:
    """The file's name does not tell its format: MS MARCO's judgements are in TREC's, and end in .tsv like BEIR's."""
    if format_suffix(path) not in (".xlsx", ".parquet"):
        first = next(filter(str.strip, read_lines(path, files.encoding)), "")
        if re.fullmatch(r"\s*\S+\s+\S+\s+\S+\s+-?\d+\s*", first):
            rows = _fields(path, files, "query, 0, document, grade")
            return ((line, [query, name, grade]) for line, (query, _, name, grade) in rows)
    table = Table(path, (), files, likely=QRELS_COLUMNS["grade"])
    columns = ColumnRoles(path, table.columns)
    names = [columns.require(role, known, "--columns") for role, known in QRELS_COLUMNS.items()]
    if columns.unused():  # BEIR's three need no explaining
        columns.report()
    return ((line, [row[name] for name in names]) for line, row in table.rows())


def read_qrels(path: PathLike, files: FileOptions) -> Qrels:
    """TREC's four fields a line, or a table with BEIR's columns query-id, corpus-id and score."""
    qrels: Qrels = defaultdict(dict)
    for line, (question, passage, text) in _judgements(path, files):
        grade = _number(text, path, line)
        if not grade.is_integer() or qrels[str(question)].setdefault(str(passage), int(grade)) != grade:
            raise UserError(f"{place(path, line)}: a question and a passage must have one grade, a whole number")
    if not qrels:
        raise UserError(f"{path} has no judgements")
    return dict(qrels)


def read_run(path: PathLike, files: FileOptions) -> Run:
    """The ids are as the file writes them; see `id_in_run`."""
    run: Run = defaultdict(dict)
    for line, (question, _, passage, _, score, _) in _fields(path, files, "query, Q0, document, rank, score, tag"):
        if passage in run[question]:
            raise UserError(f"{place(path, line)}: the question {question!r} has the passage {passage!r} twice")
        run[question][passage] = _number(score, path, line)
    return dict(run)


def run_lines(question: str, scores: Mapping[str, float]) -> Iterator[str]:
    """`scores` is best first. Nine digits are enough to give a float32 back exactly."""
    for rank, (passage, score) in enumerate(scores.items(), 1):
        yield f"{encode_id(question)} Q0 {encode_id(passage)} {rank} {score:.9g} {RUN_TAG}\n"
