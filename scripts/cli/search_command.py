"""`triptych search`: its flags, and how it prints a hit's matching lines."""

import os
import sys
import textwrap
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from triptych.cli.dpr_commands import add_filters, add_optional_argument, add_ranking
from triptych.cli.flags import Commands, add_backend, add_command, add_device_and_precision, call_with
from triptych.cli.start_up import choose_progress_bars, importing, no_progress_bars
from triptych.cli.terminal import in_colour, one_line, print_json, printable
from triptych.errors import UserError
from triptych.options import FileOptions
from triptych.retrieval.settings import FolderFiles

if TYPE_CHECKING:
    from triptych.retrieval.documents.passages import Passage
    from triptych.retrieval.searching import Hit

SHOWN_LINES, WIDTH = 4, 110
KINDS_WITH_LINES = ("text", "Markdown", "source code", "plain source")  # a passage has these files' own lines
BOLD, PLAIN = "\x1b[1m", "\x1b[0m"


def _excerpt(passage: "Passage", asked: set[str]) -> Iterator[str]:
    """The lines with the most of the `asked` terms, each marked, and as many of the first lines as then fit."""
    from triptych.retrieval.documents.file_kinds import kind_of
    from triptych.retrieval.index.terms import passage_terms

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


def _print_places(question: str, hits: Sequence[tuple[str, "Hit"]]) -> None:
    """Each path starts at the working directory, so that a terminal or an editor can open it."""
    from triptych.cli.dpr_search import heading_of
    from triptych.retrieval.index.terms import question_words

    asked = {term for word in question_words(question) for term in word.terms}
    bold, plain = (BOLD, PLAIN) if in_colour() else ("", "")
    for number, (folder, hit) in enumerate(hits):
        start = "" if Path(folder) == Path() else os.path.join(folder, "")
        place = printable(start + hit.passage.place).replace("\n", "\\n")
        print("\n" * bool(number) + f"{bold}{place}{plain}  {heading_of(hit)}".rstrip())
        print(*_excerpt(hit.passage, asked), sep="\n")


def _forget(folders: Sequence[str]) -> None:
    from triptych.retrieval.folder_search import forget

    if len(folders) > 1 and not os.path.isdir(folders[0]):
        raise UserError("--forget takes folders, and no question")
    for folder in folders:
        print(f"Removed the index of {one_line(folder)}." if forget(folder) else f"{one_line(folder)} has no index.")


def _search(arguments: Namespace) -> None:
    with importing():
        from triptych.cli.dpr_search import read_where, report_misses
        from triptych.retrieval.folder_search import mending, merged, open_folder
        from triptych.retrieval.user_cache import index_of

    question, folders = arguments.question, arguments.folders or []
    if arguments.forget or (arguments.embed_all and (question is None or os.path.isdir(question))):
        question, folders = None, [question or ".", *folders]  # the first word has gone to the first argument
    elif not (question or "").strip():
        raise UserError('give a question, as in `triptych search "how are keys rotated?" docs`')
    if arguments.forget:
        return _forget(folders)
    folders = list(dict.fromkeys(folders)) or ["."]
    is_new = not all(index_of(Path(folder)).exists() for folder in folders)
    may_download = is_new or arguments.model or arguments.multilingual or arguments.rerank
    choose_progress_bars() if may_download else no_progress_bars()
    where, embedded = read_where(arguments.where), {}

    def ask(folder: str) -> list["Hit"]:
        with call_with(open_folder, arguments, folder=folder) as index:
            hits = [] if question is None else call_with(index.search, arguments, where=where)
            done, total = index.embedded()
        if done < total or question is None:
            advice = " Each search adds some, and --embed-all adds the rest." * (done < total)
            print(f"{done:,} of {total:,} passages in {one_line(folder)} are embedded.{advice}", file=sys.stderr)
        embedded[folder] = done / total if total else 1.0
        return hits

    hits = merged({folder: mending(folder, partial(ask, folder)) for folder in folders}, arguments.k)
    if question is not None and arguments.json:
        ranked = enumerate(hits, 1)
        print_json(
            [{"rank": n, **hit.as_json(), "folder": name, "embedded": embedded[name]} for n, (name, hit) in ranked]
        )
    elif question is not None:
        _print_places(question, hits)
        report_misses([hit for _, hit in hits])


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands, "search", "search a folder by meaning and by keyword", _search, FolderFiles, FileOptions
    )
    parser.set_defaults(chooses_bars=True)
    add_optional_argument(parser, "question", "in plain words, or a code or a name")
    folders = parser.add_argument("folders", nargs="+", metavar="FOLDER", help="(default: the working directory)")
    folders.required = False  # as for the question
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--forget", action="store_true", help="remove the folder's index, and search nothing")
    parser.add_argument("--embed-all", action="store_true", help="first embed every passage; this needs no question")
    add_filters(parser)
    add_ranking(parser)
    parser.add_argument("--model", metavar="DIR", help="a DPR model of your own; the folder's index then keeps it")
    parser.add_argument(
        "--multilingual",
        action=BooleanOptionalAction,
        help="use a model for many languages; the folder's index then keeps it",
    )
    add_device_and_precision(parser, "the index's, or int8 on a CPU")
    add_backend(parser, "the fastest here")
