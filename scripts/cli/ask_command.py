"""`triptych ask`, and `triptych mimir decide`, which answers in the same way."""

import logging
import shutil
from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from importlib import import_module
from typing import TYPE_CHECKING

from triptych.cli.flags import Commands, add_command, add_placement, read_options, read_placement
from triptych.cli.start_up import importing
from triptych.cli.terminal import one_line, print_json, stop_printing
from triptych.decisions.settings import Answers, Asking, Question, Teaching
from triptych.options import FileOptions

if TYPE_CHECKING:
    from triptych.decisions.serving import Job, Reply

ANSWER_WIDTH = 28
SHORTEST_TEXT = 30

logger = logging.getLogger(__name__)


def shown(answer: object, separator: str = ", ") -> str:
    if isinstance(answer, bool):
        return "yes" if answer else "no"
    if isinstance(answer, list):
        return separator.join(answer[:10]) or "(none)"
    return "(none)" if answer is None else str(answer)


def _shown(reply: "Reply") -> str:
    is_ranking = getattr(reply.row, "decision", {}).get("type") == "rank"
    return shown(reply.result.get("answer", "error"), " > " if is_ranking else ", ")


def _cut(text: object, width: int) -> str:
    line = one_line(text)
    return line if len(line) <= width else line[: width - 1] + "…"


def _printed(rows: Iterable[list["Reply"]]) -> Iterator[list["Reply"]]:
    width = names = 0
    for row in rows:
        if not width:
            ids = [name for reply in row for name in reply.result.get("probabilities", ())]
            is_one_word = ids and not any(isinstance(reply.result.get("answer"), list) for reply in row)
            width = min(ANSWER_WIDTH, max(6, *map(len, ids))) if is_one_word else ANSWER_WIDTH
            names = max(len(reply.name or "") for reply in row) + 2 if row[0].name else 0
            print(f"{'line':>5}  {'':{names}}{'answer':{width}}  confidence  text")
        room = max(SHORTEST_TEXT, shutil.get_terminal_size((120, 0)).columns - width - names - 22)
        for reply in row:
            result = reply.result
            text = result.get("error") or getattr(reply.row, "text", "").replace("\n", " | ")
            sure = result.get("answered_by", "") if result.get("confidence") is None else f"{result['confidence']:.2f}"
            answer = f"{one_line(reply.name or ''):{names}}{one_line(_shown(reply)):{width}}"
            print(f"{reply.row.line:>5}  {answer}  {sure:>10}  {_cut(text, room)}", flush=True)
        yield row


def _report(rows: Iterable[list["Reply"]], out: str | None, as_json: bool, counted: Callable[["Reply"], str]) -> int:
    """Goes through the rows, and sums them up. The exit status is 1 if any has an error."""
    from triptych.decisions.serving import as_result

    failures, counts = 0, defaultdict[str | None, Counter[str]](Counter)
    for row in rows if out or as_json else _printed(rows):
        try:
            if as_json:
                print_json(as_result(row))
        except BrokenPipeError:
            if out is None:
                raise
            stop_printing()  # `head` has had enough, but the file is still wanted
        for reply in row:
            failures += "error" in reply.result
            if "error" in reply.result and failures == 1:
                logger.error("triptych: %s", one_line(reply.result.get("error")))
            counts[reply.name][counted(reply)] += 1
    summaries = (
        f"{name}: " * bool(name) + ", ".join(f"{n} {_cut(answer, ANSWER_WIDTH)}" for answer, n in own.most_common(10))
        for name, own in counts.items()
    )
    logger.info("%s.%s", "; ".join(summaries) or "No rows", f" Wrote {one_line(out)}." if out else "")
    return int(failures > 0)


def _job(arguments: Namespace) -> "Job":
    files = read_options(arguments, FileOptions)
    with importing():
        from triptych.decisions.serving import Job
    return Job(arguments.out, arguments.overwrite, arguments.evidence, read_placement(arguments), files)


def _ask(arguments: Namespace) -> int:
    flags, teaching, job = read_options(arguments, Asking), read_options(arguments, Teaching), _job(arguments)
    from triptych.decisions.asking import ask_rows

    person = import_module("triptych.cli.review").review if arguments.review else None
    with closing(ask_rows(flags, arguments.data, arguments.model, job, teaching, person)) as rows:
        return _report(rows, arguments.out, arguments.json, _shown)


def run_decide(arguments: Namespace) -> int:
    question, job = read_options(arguments, Question), _job(arguments)
    from triptych.decisions.serving import answer_rows

    with closing(answer_rows(arguments.model, arguments.input, arguments.task, {None: question}, job)) as rows:
        return _report(rows, arguments.out, not arguments.out, lambda reply: str(reply.result.get("status", "error")))


def add_output(parser: ArgumentParser) -> None:
    parser.add_argument("--out", metavar="FILE", help="write the rows and their answers as .csv, .tsv, .xlsx or .jsonl")
    parser.add_argument("--overwrite", action="store_true", help="replace an output that is there already")
    parser.add_argument("--evidence", type=int, default=5, metavar="N", help="parts of a context in JSON (default: 5)")


def add_commands(commands: Commands) -> None:
    summary = "ask a question of every row of a file, and learn from any answers"
    ask = add_command(commands, "ask", summary, _ask, Answers, Teaching, FileOptions)
    ask.add_argument("question", metavar="QUESTION", help="or a .yaml file of several; with --type verify, the claim")
    ask.add_argument("data", metavar="FILE", help="a table, a .txt file with a text a line, or JSON Lines")
    ask.add_argument("--label", metavar="COLUMN", help="learn from the filled cells here, and answer the other rows")
    ask.add_argument("--review", action="store_true", help="first answer the rows that teach most, in the terminal")
    ask.add_argument("--model", metavar="DIR", help="a MIMIR model (default: one that is built on first use)")
    ask.add_argument("--json", action="store_true", help="print a result a line, as `mimir decide` does")
    add_output(ask)
    add_placement(ask, "bfloat16 where the hardware has it, else float32", "torch")
