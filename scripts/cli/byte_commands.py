"""The `triptych byte-mamba` commands."""

import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from triptych.byte_lm.settings import Recipe, Sampling
from triptych.cli.allocator import keep_freed_memory
from triptych.cli.flags import Commands, add_command, add_device_and_precision, read_options, read_settings
from triptych.cli.terminal import print_figures, printable
from triptych.files.writing import replacing_file
from triptych.options import RunOptions

SUMMARY = "train the byte model, generate, score, and see its pools"


def _model(arguments: Namespace) -> Any:
    from triptych.byte_lm.scoring import load_model

    return load_model(arguments.model, arguments.precision)


def _train(arguments: Namespace) -> None:
    settings = read_settings(arguments, "start", "eval_data", recipe=Recipe, run=RunOptions)
    from triptych.byte_lm.training import train

    keep_freed_memory()
    print_figures(train(arguments.data, arguments.out, **settings))


def _generate(arguments: Namespace) -> None:
    sampling, prompt = read_options(arguments, Sampling), os.fsencode(arguments.prompt)
    from triptych.byte_lm.sampling import as_characters, generate_bytes

    pieces = generate_bytes(_model(arguments), prompt, sampling)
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
    from triptych.byte_lm.scoring import score

    print_figures(score(arguments.model, arguments.file, precision=arguments.precision), arguments.json)


def _pools(arguments: Namespace) -> None:
    from triptych.byte_lm.pools import MOST_BYTES, as_page, find_pools, for_terminal

    data = os.fsencode(arguments.text)
    if os.path.isfile(arguments.text):
        with Path(arguments.text).open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    pools = find_pools(_model(arguments), data)
    if arguments.html:
        with replacing_file(arguments.html) as draft:
            draft.write_text(as_page(pools), encoding="utf-8")
    print(for_terminal(pools, colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR")))


def add_commands(commands: Commands) -> None:
    train = add_command(commands, "train", "train on the raw bytes of files and folders", _train, Recipe, RunOptions)
    train.add_argument("data", nargs="+", metavar="FILES_OR_DIRS")
    train.add_argument("--out", required=True, metavar="DIR")
    train.add_argument("--from", dest="start", metavar="DIR", help="a byte model to go on training")
    train.add_argument("--eval", dest="eval_data", metavar="FILE", help="a file to score the result on")

    generate = add_command(commands, "generate", "continue a prompt", _generate, Sampling)
    score = add_command(commands, "score", "bits per byte over a file, beside xz and bzip2", _score)
    pools = add_command(commands, "pools", "show the three levels' pools and each byte's surprise", _pools)
    for parser in (generate, score, pools):
        parser.add_argument("model", metavar="DIR")
        add_device_and_precision(parser, "that of the weights")
    generate.add_argument("prompt", metavar="PROMPT")
    generate.add_argument("--raw", action="store_true", help="write only the new bytes, as they are")
    score.add_argument("file", metavar="FILE")
    score.add_argument("--json", action="store_true")
    pools.add_argument("text", metavar="TEXT_OR_FILE")
    pools.add_argument("--html", metavar="FILE", help="write a page too")
