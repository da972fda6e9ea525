"""`triptych ask`."""

import logging
import shutil
from argparse import Namespace
from collections import Counter

from triptych.cli.flags import Commands, add_backend, add_command, add_device_and_precision, read_options
from triptych.cli.start_up import importing
from triptych.cli.terminal import one_line, print_json
from triptych.decisions.settings import Answers, Question
from triptych.options import FileOptions, Placement

ANSWER_WIDTH = 28
SHORTEST_TEXT = 30

logger = logging.getLogger(__name__)


def _shown(answer: object, kind: str) -> str:
    if isinstance(answer, bool):
        return "yes" if answer else "no"
    if isinstance(answer, list):
        return (" > " if kind == "rank" else ", ").join(answer[:10]) or "(none)"
    return "(none)" if answer is None else str(answer)


def _cut(text: object, width: int) -> str:
    shown = one_line(text)
    return shown if len(shown) <= width else shown[: width - 1] + "…"


def _ask(arguments: Namespace) -> int:
    question, files = read_options(arguments, Question), read_options(arguments, FileOptions)
    with importing():
        from triptych.decisions.asking import ask_rows
        from triptych.decisions.data.rows import Row

    placement = Placement(arguments.device, arguments.precision, arguments.backend)
    settings = arguments.model, arguments.out, arguments.overwrite, arguments.evidence, placement, files
    width, failures, counts = 0, 0, Counter[str]()
    for row, result in ask_rows(question, arguments.data, *settings):
        kind = row.decision["type"] if isinstance(row, Row) else ""
        answer = "error" if "error" in result else _shown(result["answer"], kind)
        if arguments.json:
            print_json(result)
        elif arguments.out is None:
            if not counts:
                ids = row.record.decision.ids if isinstance(row, Row) and kind in ("choice", "rate", "yes_no") else ()
                width = min(ANSWER_WIDTH, max(6, *map(len, ids))) if ids else ANSWER_WIDTH
                print(f"{'line':>5}  {'answer':{width}}  confidence  text")
            room = max(SHORTEST_TEXT, shutil.get_terminal_size((120, 0)).columns - width - 22)
            segments = row.record.segments if isinstance(row, Row) else []
            text = result.get("error") or " | ".join(segment.text for segment in segments)
            confidence = "" if result.get("confidence") is None else f"{result.get('confidence'):.2f}"
            print(f"{row.line:>5}  {one_line(answer):{width}}  {confidence:>10}  {_cut(text, room)}", flush=True)
        failures += "error" in result
        if "error" in result and failures == 1:
            logger.error("triptych: %s", one_line(result.get("error")))
        counts[answer] += 1
    summary = ", ".join(f"{count} {_cut(answer, ANSWER_WIDTH)}" for answer, count in counts.most_common(10))
    logger.info("%s.%s", summary or "No rows", f" Wrote {one_line(arguments.out)}." if arguments.out else "")
    return int(failures > 0)


def add_commands(commands: Commands) -> None:
    ask = add_command(
        commands, "ask", "ask a question of every row of a file, with no training", _ask, Answers, FileOptions
    )
    ask.add_argument("question", metavar="QUESTION", help="with --type verify, the claim")
    ask.add_argument("data", metavar="FILE", help="a table, a .txt file with a text a line, or JSON Lines")
    ask.add_argument("--model", metavar="DIR", help="a MIMIR model (default: one that is built on first use)")
    ask.add_argument("--json", action="store_true", help="print a result a line, as `mimir decide` does")
    ask.add_argument("--evidence", type=int, default=5, metavar="N", help="parts of the context in --json (default: 5)")
    ask.add_argument("--out", metavar="FILE", help="write the rows with their answers, as .csv, .xlsx or .jsonl")
    ask.add_argument("--overwrite", action="store_true", help="replace that file if it is there already")
    add_device_and_precision(ask, "float32")
    add_backend(ask, "torch")
