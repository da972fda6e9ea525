"""`triptych dpr search`: where its questions come from, and how it prints their hits."""

import sys
import textwrap
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from triptych.cli.flags import call_with, read_options
from triptych.cli.terminal import one_line, print_json, printable
from triptych.errors import UserError
from triptych.files.text import STANDARD_INPUT, read_lines
from triptych.options import FileOptions
from triptych.retrieval.index.ranking import listed
from triptych.retrieval.searching import Hit, Index
from triptych.retrieval.settings import Sources

if TYPE_CHECKING:
    from triptych.retrieval.questions.records import Question

EXCERPT_CHARACTERS = 300

Search = Callable[..., Iterator[list[Hit]]]  # `Index.search_all`, with the flags' settings


def heading_of(hit: Hit) -> str:
    return f"{one_line(hit.passage.title)}{'  (weak match)' * hit.weak}".strip()


def report_misses(hits: Sequence[Hit]) -> None:
    if all(hit.weak for hit in hits):
        print("Nothing matches the question well." if hits else "No passage was found.", file=sys.stderr)


def print_hits(hits: Sequence[Hit]) -> None:
    for rank, hit in enumerate(hits, 1):
        score, passage = hit
        print(f"{rank:2}. {score:.3f}  {one_line(passage.place)}  {heading_of(hit)}".rstrip())
        excerpt = one_line(passage.text[:EXCERPT_CHARACTERS]) + "…" * (len(passage.text) > EXCERPT_CHARACTERS)
        print(textwrap.indent(textwrap.fill(excerpt, 100), "    "))


def read_where(conditions: Sequence[str] | None) -> dict[str, list[str]]:
    where: dict[str, list[str]] = {}
    for condition in conditions or ():
        key, equals, value = condition.partition("=")
        if not key or not equals:
            raise UserError(f"--where takes KEY=VALUE, such as team=billing, not {condition!r}")
        where.setdefault(key, []).append(value)
    return where


def answer(search: Search, question: str, as_json: bool) -> None:
    (hits,) = search(questions=[question])
    if as_json:
        print_json(listed(hits))
    else:
        print_hits(hits)
        report_misses(hits)


def _answer_file(search: Search, questions: Sequence["Question"], as_json: bool) -> None:
    from triptych.retrieval.questions.trec import run_lines

    results = search(questions=[question.text for question in questions], by_document=not as_json, truncate=True)
    for question, hits in zip(questions, results):
        if as_json:
            print_json({"id": question.id, "hits": listed(hits)})
        else:
            scores = {hit.passage.ranked_id: hit.score for hit in hits}
            sys.stdout.writelines(map(printable, run_lines(question.id, scores)))


def _answer_standard_input(search: Search, encoding: str, as_json: bool) -> None:
    """Answers each line before it reads the next. In JSON a blank line is answered too, so that the lines pair up."""
    if is_typed := sys.stdin.isatty():
        print("Type a question on each line. Ctrl-D ends.", file=sys.stderr)
    for line in map(str.strip, read_lines(STANDARD_INPUT, encoding)):
        if as_json:
            answer(search, line, as_json)
        elif line:
            if not is_typed:
                print(one_line(line))
            answer(search, line, as_json)
            print(flush=True)


def run_search(arguments: Namespace) -> None:
    if arguments.query is not None and arguments.queries is not None:
        raise UserError("give either a QUERY or --queries FILE")
    if arguments.query is not None and not arguments.query.strip():
        raise UserError("the QUERY is empty")
    files, where, questions = read_options(arguments, FileOptions), read_where(arguments.where), []
    if arguments.queries is not None:
        from triptych.retrieval.questions.records import read_questions  # the readers of tables take long to import

        named = Sources(query_column=arguments.query_column, query_id_column=arguments.query_id_column)
        questions = read_questions(arguments.queries, files, "nothing", named).questions
    with call_with(Index, arguments, folder=arguments.index) as index:
        search = partial(call_with, index.search_all, arguments, where=where)
        if arguments.query is not None:
            answer(search, arguments.query, arguments.json)
        elif arguments.queries is not None:
            _answer_file(search, questions, arguments.json)
        else:
            _answer_standard_input(search, files.encoding, arguments.json)
