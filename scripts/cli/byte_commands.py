"""The `triptych byte-mamba` commands."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from triptych.byte_lm.settings import CorpusOptions, LineScoring, Recipe, Sampling
from triptych.cli.flags import Commands, add_command, add_placement, read_options, read_placement, run_function
from triptych.cli.start_up import importing, keep_freed_memory
from triptych.cli.terminal import in_colour, print_figures, printable
from triptych.errors import UserError
from triptych.files.writing import check_report, write_text
from triptych.options import ConfigOptions, RunOptions

SUMMARY = "train the byte model, score lines and files, generate, and see its pools"


def _train(arguments: Namespace) -> None:
    keep_freed_memory()
    print_figures(run_function("byte_lm.training:train", arguments))


def _generate(arguments: Namespace) -> None:
    sampling, prompt = read_options(arguments, Sampling), os.fsencode(arguments.prompt)
    with importing():
        from triptych.byte_lm.sampling import as_characters, generate_bytes
        from triptych.byte_lm.scoring import load_model

    pieces = generate_bytes(load_model(arguments.model, read_placement(arguments)), prompt, sampling)
    if arguments.raw:
        for piece in pieces:
            sys.stdout.buffer.write(piece)
            sys.stdout.buffer.flush()
        return
    print(printable(arguments.prompt), end="")
    for text in as_characters(pieces):
        print(printable(text), end="", flush=True)
    print()


def _score(arguments: Namespace) -> None:
    settings, file = read_options(arguments, LineScoring), arguments.file
    if not arguments.lines:
        if settings != LineScoring(adapt=settings.adapt) or arguments.rank_by or arguments.html:
            raise UserError("--top, --rank-by, --in-context, --digits-alike and --html go only with --lines")
        figures = run_function("byte_lm.scoring:score", arguments, path=file, adapt=settings.adapt)
        return print_figures(figures, arguments.json)
    if arguments.text_column:
        raise UserError("--lines scores a file's own lines, so it does not go with --text-column")
    if arguments.html:
        check_report(arguments.html, [file], arguments.overwrite)
    scores = run_function("byte_lm.lines:score_lines", arguments, source=file)
    from triptych.byte_lm.sources import name_of
    from triptych.cli.byte_views import show_lines

    title = f"{'The oddest' if settings.top else 'The'} lines of {name_of(file)}"
    show_lines(scores, arguments.json, in_colour(), arguments.html, title)


def _pools(arguments: Namespace) -> None:
    from triptych.byte_lm.pools import MOST_BYTES, check_length, find_pools
    from triptych.byte_lm.scoring import load_model
    from triptych.byte_lm.sources import blocks_of, check_exists
    from triptych.cli.byte_views import pools_for_terminal, pools_page

    data = os.fsencode(arguments.text)
    if os.path.isfile(arguments.text):
        check_exists(arguments.text)
        data = next(blocks_of(Path(arguments.text), MOST_BYTES + 1), b"")
    check_length(data)
    if arguments.html:
        check_report(arguments.html, [arguments.text], arguments.overwrite)
    pools = find_pools(load_model(arguments.model, read_placement(arguments)), data)
    if arguments.html:
        write_text(arguments.html, pools_page(pools))
    print(pools_for_terminal(pools, colour=in_colour()))


def add_commands(commands: Commands) -> None:
    summary = "train on the bytes of files, or on the texts of a data set"
    train = add_command(commands, "train", summary, _train, CorpusOptions, Recipe, ConfigOptions, RunOptions)
    train.add_argument("data", nargs="+", metavar="FILES_OR_DIRS", help="files or shards, or folders of them")
    train.add_argument("--out", required=True, metavar="DIR", help="the folder to save the model in")
    train.add_argument("--from", dest="start", metavar="DIR", help="a byte model to go on training")
    train.add_argument("--eval", dest="eval_data", metavar="DATA", help="data to measure during the run and after it")

    generate = add_command(commands, "generate", "continue a prompt", _generate, Sampling)
    summary = "count the bits per byte that a file takes, beside xz and bzip2, or find its odd lines"
    score = add_command(commands, "score", summary, _score, CorpusOptions, LineScoring)
    pools = add_command(commands, "pools", "show the three levels' pools and each byte's surprise", _pools)
    for parser in (generate, score, pools):
        parser.add_argument("model", metavar="DIR", help="a byte model's folder, or its repo id")
        add_placement(parser, "that of the weights")
    generate.add_argument("prompt", metavar="PROMPT", help="the text to continue")
    generate.add_argument("--raw", action="store_true", help="write only the new bytes, as they are")
    score.add_argument("file", metavar="FILE", help="a file, data set or folder, or - for standard input")
    score.add_argument("--lines", action="store_true", help="score each line, as soon as it arrives")
    score.add_argument("--json", action="store_true", help="print one JSON object, or with --lines one for each line")
    score.add_argument("--html", metavar="FILE", help="with --lines, also write a page that shades each byte")
    pools.add_argument("text", metavar="TEXT_OR_FILE", help="read as a file if there is one of that name")
    pools.add_argument("--html", metavar="FILE", help="also write them as a web page")
    for parser in (score, pools):
        parser.add_argument("--overwrite", action="store_true", help="replace the --html file if it exists")
