"""The flags of `triptych search`."""

from argparse import BooleanOptionalAction, Namespace

from triptych.cli.dpr_commands import add_filters, add_optional_argument, add_ranking
from triptych.cli.flags import Commands, add_command, add_placement, run_function
from triptych.options import FileOptions
from triptych.retrieval.settings import FolderFiles


def _search(arguments: Namespace) -> None:
    run_function("cli.dpr_search:search_folders", arguments, flags=arguments)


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
    add_placement(parser, "the index's, or int8 on a CPU", "the fastest here")
