"""`triptych search` and `triptych dpr search`: where their questions come from, and how they print the hits."""

import os
import sys
import textwrap
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

from triptych.cli.flags import call_with, read_options
from triptych.cli.start_up import choose_progress_bars, no_progress_bars
from triptych.cli.terminal import in_colour, one_line, print_json, printable
from triptych.errors import UserError
from triptych.files.text import STANDARD_INPUT, read_lines
from triptych.options import FileOptions
from triptych.retrieval.documents.file_kinds import kind_of
from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.index.ranking import listed
from triptych.retrieval.index.terms import passage_terms, question_words
from triptych.retrieval.searching import Hit, Index
from triptych.retrieval.settings import Sources
from triptych.retrieval.user_cache import index_of

EXCERPT_CHARACTERS = 300
SHOWN_LINES, WIDTH = 4, 110
KINDS_WITH_LINES = ("text", "Markdown", "source code", "plain source")  # a passage has these files' own lines
BOLD, PLAIN = "\x1b[1m", "\x1b[0m"

Search = Callable[..., Iterator[list[Hit]]]  # `Index.search_all`, with the flags' settings


def _heading_of(hit: Hit) -> str:
    return f"{one_line(hit.passage.title)}{'  (weak match)' * hit.weak}".strip()


def _report_misses(hits: Sequence[Hit]) -> None:
    if all(hit.weak for hit in hits):
        print("Nothing matches the question well." if hits else "No passage was found.", file=sys.stderr)


def print_hits(hits: Sequence[Hit]) -> None:
    for rank, hit in enumerate(hits, 1):
        score, passage = hit
        print(f"{rank:2}. {score:.3f}  {one_line(passage.place)}  {_heading_of(hit)}".rstrip())
        excerpt = one_line(passage.text[:EXCERPT_CHARACTERS]) + "…" * (len(passage.text) > EXCERPT_CHARACTERS)
        print(textwrap.indent(textwrap.fill(excerpt, 100), "    "))


def _read_where(conditions: Sequence[str] | None) -> dict[str, list[str]]:
    where: dict[str, list[str]] = {}
    for condition in conditions or ():
        key, equals, value = condition.partition("=")
        if not key or not equals:
            raise UserError(f"--where takes KEY=VALUE, such as team=billing, not {condition!r}")
        where.setdefault(key, []).append(value)
    return where


def _answer(search: Search, question: str, as_json: bool) -> None:
    (hits,) = search(questions=[question])
    if as_json:
        print_json(listed(hits))
    else:
        print_hits(hits)
        _report_misses(hits)


def _answer_file(search: Search, questions: Mapping[str, str], as_json: bool) -> None:
    """`questions` has each one's text, by its id."""
    from triptych.retrieval.questions.trec import run_lines

    results = search(questions=list(questions.values()), by_document=not as_json, truncate=True)
    for name, hits in zip(questions, results):
        if as_json:
            print_json({"id": name, "hits": listed(hits)})
        else:
            sys.stdout.writelines(map(printable, run_lines(name, {hit.passage.ranked_id: hit.score for hit in hits})))


def _answer_standard_input(search: Search, encoding: str, as_json: bool) -> None:
    """Answers each line before it reads the next. In JSON a blank line is answered too, so that the lines pair up."""
    if is_typed := sys.stdin.isatty():
        print("Type a question on each line. Ctrl-D ends.", file=sys.stderr)
    for line in map(str.strip, read_lines(STANDARD_INPUT, encoding)):
        if as_json:
            _answer(search, line, as_json)
        elif line:
            if not is_typed:
                print(one_line(line))
            _answer(search, line, as_json)
            print(flush=True)


def search_index(flags: Namespace) -> None:
    choose_progress_bars() if flags.rerank or flags.model else no_progress_bars()
    if flags.query is not None and flags.queries is not None:
        raise UserError("give either a QUERY or --queries FILE")
    if flags.query is not None and not flags.query.strip():
        raise UserError("the QUERY is empty")
    files, where, questions = read_options(flags, FileOptions), _read_where(flags.where), {}
    if flags.queries is not None:
        from triptych.retrieval.questions.records import read_questions  # the readers of tables take long to import

        named = Sources(query_column=flags.query_column, query_id_column=flags.query_id_column)
        questions = {one.id: one.text for one in read_questions(flags.queries, files, "nothing", named).questions}
    with call_with(Index, flags, folder=flags.index) as index:
        search = partial(call_with, index.search_all, flags, where=where)
        if flags.query is not None:
            _answer(search, flags.query, flags.json)
        elif flags.queries is not None:
            _answer_file(search, questions, flags.json)
        else:
            _answer_standard_input(search, files.encoding, flags.json)


def _excerpt(passage: Passage, asked: set[str]) -> Iterator[str]:
    """The lines with the most of the `asked` terms, each marked, and as many of the first lines as then fit."""
    kind = kind_of(Path(passage.file or "").name)
    has_own_lines = passage.document == passage.file and (kind is None or kind.name in KINDS_WITH_LINES)
    lines = [
        (number if has_own_lines else "", part)
        for number, line in enumerate(passage.text.split("\n"), passage.line or 1)
        for part in textwrap.wrap(line, WIDTH, tabsize=4)
    ]
    counts = [len(asked.intersection(passage_terms("", part))) for _, part in lines]
    shown = sorted(sorted(range(len(lines)), key=lambda place: -counts[place])[:SHOWN_LINES])
    for before, place in pairwise([-1, *shown]):
        if place > before + 1:
            yield f"{'…':>5}"
        yield f"{lines[place][0]:>5} {'>' if counts[place] else ' '} {printable(lines[place][1])}"


def _print_places(question: str, hits: Sequence[tuple[str, Hit]]) -> None:
    """Each path starts at the working directory, so that a terminal or an editor can open it."""
    asked = {term for word in question_words(question) for term in word.terms}
    bold, plain = (BOLD, PLAIN) if in_colour() else ("", "")
    for number, (folder, hit) in enumerate(hits):
        start = "" if Path(folder) == Path() else os.path.join(folder, "")
        place = printable(start + hit.passage.place).replace("\n", "\\n")
        print("\n" * bool(number) + f"{bold}{place}{plain}  {_heading_of(hit)}".rstrip())
        print(*_excerpt(hit.passage, asked), sep="\n")


def search_folders(flags: Namespace) -> None:
    from triptych.retrieval.folder_search import forget, mending, merged, open_folder  # `dpr search` starts without it

    question, folders = flags.question, flags.folders or []
    if flags.forget or (flags.embed_all and (question is None or os.path.isdir(question))):
        question, folders = None, [question or ".", *folders]  # the first word has gone to the first argument
    elif not (question or "").strip():
        raise UserError('give a question, as in `triptych search "how are keys rotated?" docs`')
    if flags.forget:
        if len(folders) > 1 and not os.path.isdir(folders[0]):
            raise UserError("--forget takes folders, and no question")
        for folder in folders:
            print(("Removed the index of {}." if forget(folder) else "{} has no index.").format(one_line(folder)))
        return
    folders = list(dict.fromkeys(folders)) or ["."]
    is_new = not all(index_of(Path(folder)).exists() for folder in folders)
    may_download = is_new or flags.model or flags.multilingual or flags.rerank
    choose_progress_bars() if may_download else no_progress_bars()
    where, embedded = _read_where(flags.where), {}

    def ask(folder: str) -> list[Hit]:
        with call_with(open_folder, flags, folder=folder) as index:
            hits = [] if question is None else call_with(index.search, flags, where=where)
            done, total = index.embedded()
        if done < total or question is None:
            advice = " Each search adds some, and --embed-all adds the rest." * (done < total)
            print(f"{done:,} of {total:,} passages in {one_line(folder)} are embedded.{advice}", file=sys.stderr)
        embedded[folder] = done / total if total else 1.0
        return hits

    hits = merged({folder: mending(folder, partial(ask, folder)) for folder in folders}, flags.k)
    if question is not None and flags.json:
        ranked = zip(hits, listed([hit for _, hit in hits]))
        print_json([fields | {"folder": name, "embedded": embedded[name]} for (name, _), fields in ranked])
    elif question is not None:
        _print_places(question, hits)
        _report_misses([hit for _, hit in hits])
