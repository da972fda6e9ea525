"""`triptych logs`: its flags and its exit status."""

import gc
import logging
import os
from argparse import Namespace
from itertools import chain
from pathlib import Path

from triptych.cli.flags import Commands, add_command
from triptych.cli.terminal import in_colour, print_json, stop_printing
from triptych.errors import UserError
from triptych.files.text import STANDARD_INPUT
from triptych.files.writing import check_report, write_text

NOTHING_FOUND, FOUND, FAILED = 0, 1, 2  # as diff has them

logger = logging.getLogger(__name__)


def _logs(arguments: Namespace) -> int:
    from triptych.byte_lm.findings import examine, learn, watch_groups
    from triptych.byte_lm.sources import name_of
    from triptych.cli.log_report import as_page, for_terminal, summary
    from triptych.logs.incidents import Finding, Incident, incidents_of

    def listed(findings: list[Finding]) -> list[Incident]:
        return incidents_of(findings) + [Incident(own) for own in findings if arguments.all and not own.is_odd]

    gc.set_threshold(100_000)  # the counts are many small objects, none of them garbage
    logs, normal, model, save = arguments.logs or [STANDARD_INPUT], arguments.normal, arguments.model, arguments.save
    if not arguments.logs and normal and save and not (model or arguments.html):
        learn(normal, save, overwrite=arguments.overwrite)
        return NOTHING_FOUND
    if not arguments.logs and os.isatty(0):
        raise UserError("name the log first, as in `triptych logs today.log --normal yesterday.log`")
    if arguments.html:
        in_folders = (path for folder in (*logs, *normal) for path in Path(folder).rglob("*"))
        check_report(arguments.html, chain(logs, normal, in_folders), arguments.overwrite)
    report, status, are_several = None, NOTHING_FOUND, len(logs) > 1 or os.path.isdir(logs[0])
    if are_several or os.path.isfile(logs[0]) or not model or normal or save or arguments.html:
        report = examine(logs, normal=normal, model=model, save=save, overwrite=arguments.overwrite)
        if not report.lines and not arguments.logs:
            raise UserError("standard input is empty; name the log before --normal, which takes all that follows it")
        if arguments.html:
            title = ", ".join(map(name_of, logs))
            write_text(arguments.html, as_page(report, listed(report.kinds), title, are_several))
    try:
        for incident in chain.from_iterable(map(listed, [report.kinds] if report else watch_groups(logs[0], model))):
            if incident.lead.is_odd:
                status = FOUND
            if arguments.json:
                print_json(incident.as_json())
            else:
                print(for_terminal(incident, bool(normal or model), are_several, in_colour()), end="\n\n", flush=True)
    except BrokenPipeError:  # the status still has to say what was found
        stop_printing()
    if report:
        logger.info("%s", summary(report))
    return status


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "logs", "find what went wrong in a log", _logs)
    parser.epilog = (
        f"The exit status is {FOUND} for an incident, {NOTHING_FOUND} for none, and {FAILED} after an error."
    )
    parser.set_defaults(error_status=FAILED, chooses_bars=True)
    parser.add_argument("logs", nargs="*", metavar="LOG", help="files or folders to examine (default: standard input)")
    parser.add_argument("--normal", action="extend", nargs="+", default=[], metavar="PATH", help="logs of good times")
    parser.add_argument("--save", metavar="DIR", help="keep what was learned from --normal")
    parser.add_argument("--model", metavar="DIR", help="use what --save kept; a pipe is then answered as it arrives")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each incident")
    parser.add_argument("--all", action="store_true", help="print every kind of line, odd or not")
    parser.add_argument("--html", metavar="FILE", help="also write a page that shows where the incidents lie")
    parser.add_argument("--overwrite", action="store_true", help="replace what --save or --html holds")
