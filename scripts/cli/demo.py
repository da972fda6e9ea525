"""`triptych demo`: builds all three models, round-trips each, and runs each on real text.

The example messages, their labels and the log's events are model-written.
"""

import random
import tempfile
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import cast

from triptych.byte_lm.findings import examine
from triptych.byte_lm.pools import find_pools
from triptych.byte_lm.sampling import generate_bytes
from triptych.byte_lm.scoring import load_model
from triptych.byte_lm.settings import Sampling
from triptych.byte_lm.training import train as train_bytes
from triptych.check_round_trip import check
from triptych.cli import byte_views, log_report
from triptych.cli.ask_command import shown
from triptych.cli.dpr_search import print_hits
from triptych.cli.start_up import keep_freed_memory
from triptych.cli.terminal import in_colour
from triptych.decisions.calibration import calibrate
from triptych.decisions.folder.cache import default_model
from triptych.decisions.presets import NO_READER
from triptych.decisions.serving import load_pipeline
from triptych.decisions.settings import Guarantee, Recipe, TableTask
from triptych.decisions.training import train as train_decisions
from triptych.files.tables import Table
from triptych.files.text import PathLike
from triptych.files.writing import check_output
from triptych.initialising import initialise
from triptych.mimir.pipeline_answers import Result
from triptych.options import FILE_DEFAULTS, Placement, RunOptions
from triptych.retrieval.indexing import build_index
from triptych.retrieval.searching import Index

SEARCHES = (
    "How do I write a small anonymous function?",
    "__set_name__",
    "How do I run clean-up code whether or not an exception was raised?",
)
EXAMPLES = Path(__file__).with_name("support_messages.csv")
QUESTION = "Which team takes this?"
TEAMS = ["account", "billing", "delivery", "technical"]
LABELS_A_TEAM = 5
RISK = 0.25  # the few held-out messages cannot prove a lower error rate
UNSEEN = (
    "You took 40 pounds from my card and I never ordered anything.",
    "The postman still hasn't brought my shoes.",
    "I can't get in, it says my password is wrong.",
    "Every time I press print, the whole window closes.",
    "Do you have any jobs going in Lisbon?",
)
ASKED: tuple[tuple[dict[str, object], tuple[str, ...]], ...] = (
    (
        {"type": "yes_no", "question": "Is the customer angry?"},
        ("This is outrageous, I want my money back now!", "Could you tell me when my order ships?"),
    ),
    ({"type": "choice", "question": QUESTION, "options": TEAMS}, UNSEEN[:2]),
    (
        {"type": "rate", "question": "How positive is this review?", "levels": ["negative", "neutral", "positive"]},
        ("The boots fell apart in a week.", "Lovely boots, and they came a day early."),
    ),
)
LOG_LINES = 5000
# A pair of braces takes a random number.
NORMAL_EVENTS = (
    "INFO  web     GET /orders/{} answered 200 in {} ms",
    "INFO  web     POST /baskets/{}/items answered 201 in {} ms",
    "INFO  worker  job {} finished after {} ms",
    "DEBUG cache   read {} keys and missed {}",
    "INFO  worker  backup ended with exit code 0",
    "WARN  mail    message {} will be sent again in {} s",
)
ODD_EVENTS = (
    "INFO  web     GET /orders/../../backup.zip answered 200 in {} ms",
    "ERROR worker  job {} ran out of memory",
    "DEBUG cache   read {} keys and missed NaN",
    "INFO  worker  backup ended with exit code 137",
)


def _search(folder: Path, pages: Path, run: RunOptions) -> None:
    initialise("dpr", folder, overwrite=run.overwrite)
    print("The weights are a pretrained sentence encoder's; nothing has trained them on this text.", flush=True)
    counts = build_index(folder, pages, pages.with_name("index"))
    print(f"Indexed {counts['passages']} passages, as `triptych dpr index DIR FOLDER --out INDEX` would.")
    with Index(pages.with_name("index")) as index:
        for question in SEARCHES:
            print(f"\n{question}")
            print_hits(index.search(question, k=1))


def _show(messages: Sequence[str], results: object) -> None:
    for message, result in zip(messages, cast(list[Result], results)):
        status = "out of scope" if result.get("out_of_scope") else result["status"]
        print(f"  {shown(result['answer']):10} {result['confidence']:.2f}  {status:12}  {message}", flush=True)


def _decide(folder: Path, pages: Path, run: RunOptions) -> None:
    print("With no labels, it reads the question. All messages here are model-written.", flush=True)
    decide = load_pipeline(default_model(), Placement(run.device))
    for decision, messages in ASKED:
        print(f"\n{decision['question']}")
        _show(messages, decide([{"context": message, "decision": decision} for message in messages]))

    print(f"\nNow a small, quick model learns from {LABELS_A_TEAM} labelled messages a team.", flush=True)
    rows = [row for _, row in Table(EXAMPLES, (), FILE_DEFAULTS).rows()]
    teams = [[row for row in rows if row["team"] == team] for team in TEAMS]
    few = [row for team in teams for row in team[:LABELS_A_TEAM]]
    held_out = [row for row in rows if row not in few]
    table = TableTask(label="team", text=("message",), question=QUESTION)
    recipe = Recipe(quick=True, holdout=0, reader=NO_READER)
    metrics = train_decisions(few, folder, eval_data=held_out, table=table, recipe=recipe, run=run)
    print(f"Accuracy on {metrics['rows']} held-out messages: {metrics['accuracy']:.2f}. They now calibrate it.")
    calibrate(folder, held_out, guarantee=Guarantee(risk=RISK), device=run.device)
    print()
    _show(UNSEEN, load_pipeline(folder, Placement(run.device))(UNSEEN))
    print("\nNo team fits the last one. A message that is unlike the examples is out of scope, and is never decided.")


def _write_log(path: Path, events: list[str], draw: random.Random) -> Path:
    def line(event: str) -> str:
        time = f"{draw.randrange(24):02}:{draw.randrange(60):02}:{draw.randrange(60):02}"
        return f"{time} {event.format(draw.randrange(1000), draw.randrange(100))}\n"

    path.write_text("".join(sorted(map(line, events))), encoding="utf-8")
    return path


def _read_logs(folder: Path, pages: Path, run: RunOptions) -> None:
    draw, colour = random.Random(0), in_colour()
    normal = _write_log(pages.with_name("normal.log"), draw.choices(NORMAL_EVENTS, k=LOG_LINES), draw)
    today = _write_log(pages.with_name("today.log"), [*draw.choices(NORMAL_EVENTS, k=LOG_LINES), *ODD_EVENTS], draw)
    print(f"Two days of a made-up log. In the second, {len(ODD_EVENTS)} faults were planted.\n", flush=True)
    report = examine(today, normal=normal)
    for incident in report.incidents:
        print(log_report.for_terminal(incident, True, False, colour), end="\n\n")
    print(log_report.summary(report))

    print("\nA byte model now learns the first day from random weights.", flush=True)
    train_bytes(normal, folder, run=run)
    model = load_model(folder, Placement(run.device))
    text = b"".join(generate_bytes(model, b"\n", Sampling(max_bytes=150, temperature=0.6, ignore_eos=True, seed=0)))
    print("\nIt writes such lines, shown here with its pools:\n")
    print(byte_views.pools_for_terminal(find_pools(model, text), colour))


PARTS = (
    ("dpr", "DPR searches a folder by meaning and by keyword: Python's language reference", _search),
    ("mimir", "MIMIR answers questions with no training, and then learns to route messages from a few labels", _decide),
    ("byte-mamba", "What went wrong in a log, and a byte model that learns it", _read_logs),
)


def run_demo(out: PathLike | None, minutes: float, overwrite: bool = False) -> None:
    """Each part's `demonstrate` writes a model to the folder that it is given, and shows it at work."""
    keep_freed_memory()
    for folder in [Path(out, name) for name, _, _ in PARTS] if out else []:
        check_output(folder, overwrite)
    run = RunOptions(max_minutes=minutes, overwrite=True)
    with tempfile.TemporaryDirectory(prefix="triptych-demo-") as scratch:
        (pages := Path(scratch, "reference")).mkdir()
        for topic, text in topics.items():  # the pages behind Python's `help`: real text that every installation has
            (pages / f"{topic}.txt").write_text(text, encoding="utf-8")
        for number, (name, title, demonstrate) in enumerate(PARTS, 1):
            folder = Path(out or scratch) / name
            print(f"\n== {number} of 3: {title} ==\n", flush=True)
            demonstrate(folder, pages, run)
            report = check(folder)
            print(f"\nRound trip: {report.tensors} tensors and all outputs came back the same.", flush=True)
    print(f"\nThe three folders are in {out}." if out else "\nTo keep the three folders, pass --out DIR.")
