"""The byte model's part of `triptych demo`."""

import random
import sys
from pathlib import Path

from triptych.byte_lm.findings import examine
from triptych.byte_lm.pools import find_pools
from triptych.byte_lm.sampling import generate_bytes
from triptych.byte_lm.scoring import load_model
from triptych.byte_lm.settings import Sampling
from triptych.byte_lm.training import train
from triptych.cli import byte_views, log_report
from triptych.options import Placement, RunOptions

TITLE = "What went wrong in a log, and a byte model that learns it"
LINES = 5000
# These are model-written. A pair of braces takes a random number.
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


def _write_log(path: Path, events: list[str], draw: random.Random) -> Path:
    def line(event: str) -> str:
        time = f"{draw.randrange(24):02}:{draw.randrange(60):02}:{draw.randrange(60):02}"
        return f"{time} {event.format(draw.randrange(1000), draw.randrange(100))}\n"

    path.write_text("".join(sorted(map(line, events))), encoding="utf-8")
    return path


def demonstrate(folder: Path, pages: Path, run: RunOptions) -> None:
    draw, colour = random.Random(0), sys.stdout.isatty()
    normal = _write_log(pages.with_name("normal.log"), draw.choices(NORMAL_EVENTS, k=LINES), draw)
    today = _write_log(pages.with_name("today.log"), [*draw.choices(NORMAL_EVENTS, k=LINES), *ODD_EVENTS], draw)
    print(f"Two days of a made-up log. In the second, {len(ODD_EVENTS)} faults were planted.\n", flush=True)
    report = examine(today, normal=normal)
    for incident in report.incidents:
        print(log_report.for_terminal(incident, True, False, colour), end="\n\n")
    print(log_report.summary(report))

    print("\nA byte model now learns the first day from random weights.", flush=True)
    train(normal, folder, run=run)
    model = load_model(folder, Placement(run.device))
    text = b"".join(generate_bytes(model, b"\n", Sampling(max_bytes=150, temperature=0.6, ignore_eos=True, seed=0)))
    print("\nIt writes such lines, shown here with its pools:\n")
    print(byte_views.pools_for_terminal(find_pools(model, text), colour))
