"""`triptych logs`: its flags and its exit status."""

import logging
import os
from argparse import Namespace
from itertools import chain
from pathlib import Path

from triptych.cli.allocator import keep_freed_memory
from triptych.cli.flags import Commands, add_command
from triptych.cli.terminal import in_colour, print_json, stop_printing
from triptych.errors import UserError
from triptych.files.text import STANDARD_INPUT
from triptych.files.writing import check_report, write_text

NOTHING_FOUND, FOUND, FAILED = 0, 1, 2  # as diff has them

logger = logging.getLogger(__name__)


def _logs(arguments: Namespace) -> int:
    from triptych.byte_lm.findings import examine, learn, watch
    from triptych.byte_lm.sources import name_of
    from triptych.cli.log_report import as_page, for_terminal, summary

    keep_freed_memory()
    log, normal, model, save = arguments.log, arguments.normal, arguments.model, arguments.save
    if log is None and normal and save and not (model or arguments.html):
        learn(normal, save, overwrite=arguments.overwrite)
        return NOTHING_FOUND
    if log is None and os.isatty(0):
        raise UserError("name the log first, as in `triptych logs today.log --normal yesterday.log`")
    log = log or STANDARD_INPUT
    if arguments.html:
        in_folders = (path for folder in normal for path in Path(folder).rglob("*"))
        check_report(arguments.html, chain([log, *normal], in_folders), arguments.overwrite)
    is_stream = log == STANDARD_INPUT or not os.path.isfile(log)
    report = None
    if not (is_stream and model) or normal or save or arguments.html:
        report = examine(log, normal=normal, model=model, save=save, overwrite=arguments.overwrite)
        if not report.lines and arguments.log is None:
            raise UserError("standard input is empty; name the log before --normal, which takes all that follows it")
        if arguments.html:
            write_text(arguments.html, as_page(report, name_of(log), arguments.all))
    status = NOTHING_FOUND
    try:
        for finding in report.kinds if report else watch(log, model):
            if finding.is_odd:
                status = FOUND
            if finding.is_odd or arguments.all:
                if arguments.json:
                    print_json(finding.as_json())
                else:
                    print(for_terminal(finding, bool(normal or model), in_colour()), end="\n\n", flush=True)
    except BrokenPipeError:  # the status still has to say what was found
        stop_printing()
    if report:
        logger.info("%s", summary(report))
    return status


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "logs", "find what went wrong in a log", _logs)
    parser.epilog = (
        f"The exit status is {NOTHING_FOUND} if nothing was found, {FOUND} if something was, "
        f"and {FAILED} after an error."
    )
    parser.set_defaults(error_status=FAILED)
    parser.add_argument("log", nargs="?", metavar="LOG", help="the log to examine (default: standard input)")
    parser.add_argument(
        "--normal",
        action="extend",
        nargs="+",
        default=[],
        metavar="PATH",
        help="logs of good times, or folders of them",
    )
    parser.add_argument("--save", metavar="DIR", help="keep what was learned from --normal")
    parser.add_argument("--model", metavar="DIR", help="use what --save kept; a pipe is then answered as it arrives")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each finding")
    parser.add_argument("--all", action="store_true", help="print every kind of line, odd or not")
    parser.add_argument("--html", metavar="FILE", help="also write a page that shows where the findings lie")
    parser.add_argument("--overwrite", action="store_true", help="replace what --save or --html holds")
