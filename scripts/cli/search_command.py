"""`triptych search`: its flags, and how it prints a hit's matching lines."""

import os
import textwrap
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from triptych.cli.dpr_commands import add_filters, add_optional_argument, add_ranking
from triptych.cli.flags import Commands, add_backend, add_command, add_device_and_precision, read_options
from triptych.cli.start_up import choose_progress_bars, importing, no_progress_bars
from triptych.cli.terminal import in_colour, one_line, printable
from triptych.errors import UserError
from triptych.options import FileOptions
from triptych.retrieval.settings import FolderFiles

if TYPE_CHECKING:
    from triptych.retrieval.searching import Hit

SHOWN_LINES, WIDTH = 4, 110
BOLD, PLAIN = "\x1b[1m", "\x1b[0m"


def _excerpt(text: str, asked: set[str]) -> list[tuple[bool, str]]:
    """The lines with the most of the `asked` terms, each marked True, and as many of the first lines as then fit."""
    from triptych.retrieval.index.terms import passage_terms

    lines = [part for line in textwrap.dedent(text).splitlines() for part in textwrap.wrap(line, WIDTH)]
    counts = [len(asked.intersection(passage_terms("", line))) for line in lines]
    shown = sorted(range(len(lines)), key=lambda number: -counts[number])[:SHOWN_LINES]
    return [(counts[number] > 0, lines[number]) for number in sorted(shown)]


def print_places(folder: str, question: str, hits: Sequence["Hit"]) -> None:
    """Each path starts at the working directory, so that a terminal or an editor can open it."""
    from triptych.retrieval.index.terms import question_words

    asked = {term for word in question_words(question) for term in word.terms}
    bold, plain = (BOLD, PLAIN) if in_colour() else ("", "")
    start = "" if Path(folder) == Path() else os.path.join(folder, "")
    for number, (_, passage) in enumerate(hits):
        place = printable(start + passage.place).replace("\n", "\\n")
        print("\n" * bool(number) + f"{bold}{place}{plain}  {one_line(passage.title)}".rstrip())
        for is_match, line in _excerpt(passage.text, asked):
            print(f"  {'>' if is_match else ' '} {printable(line)}")


def _forget(arguments: Namespace) -> None:
    from triptych.retrieval.folder_search import forget

    if arguments.question is not None and arguments.folder is not None:
        raise UserError("--forget takes a FOLDER, and no question")
    folder = arguments.question or "."  # the one word of the command line has gone to the first argument
    print(f"Removed the index of {one_line(folder)}." if forget(folder) else f"{one_line(folder)} has no index.")


def _search(arguments: Namespace) -> None:
    with importing():
        from triptych.cli.dpr_search import answer, flags_of, search_with_flags
        from triptych.retrieval.folder_search import mending, open_folder
        from triptych.retrieval.user_cache import index_of

    if arguments.forget:
        return _forget(arguments)
    question, folder = arguments.question, arguments.folder or "."
    if not (question or "").strip():
        raise UserError('give a question, as in `triptych search "how are keys rotated?" docs`')
    may_download = arguments.model or arguments.multilingual or arguments.rerank or not index_of(Path(folder)).exists()
    choose_progress_bars() if may_download else no_progress_bars()
    search = search_with_flags(arguments)
    loading = flags_of(arguments, "multilingual", "precision", "backend", "device", "rerank", "rerank_depth")
    chosen, files = read_options(arguments, FolderFiles), read_options(arguments, FileOptions)

    def ask() -> None:
        with open_folder(folder, arguments.model, chosen=chosen, files=files, **loading) as index:
            answer(partial(search, index), question, arguments.json, partial(print_places, folder, question))

    mending(folder, ask)


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands, "search", "search a folder by meaning and by keyword", _search, FolderFiles, FileOptions
    )
    parser.set_defaults(chooses_bars=True, probes=None)
    add_optional_argument(parser, "question", "in plain words, or a code or a name")
    add_optional_argument(parser, "folder", "the folder to search (default: the working directory)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--forget", action="store_true", help="remove the folder's index, and search nothing")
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
