"""The byte model's part of `triptych demo`."""

import random
import sys
from pathlib import Path

from triptych.byte_lm.lines import score_lines
from triptych.byte_lm.pools import find_pools
from triptych.byte_lm.sampling import generate_bytes
from triptych.byte_lm.scoring import load_model
from triptych.byte_lm.settings import LineScoring, Sampling
from triptych.byte_lm.training import train
from triptych.cli.byte_lines import show
from triptych.cli.byte_pools import for_terminal
from triptych.options import Placement, RunOptions

TITLE = "The byte model finds the odd lines in a log"
NORMAL_LINES, NEW_LINES = 5000, 200
# These are model-written. A pair of braces takes a random number.
NORMAL_EVENTS = (
    "INFO  web     GET /orders/{} answered 200 in {} ms",
    "INFO  web     POST /baskets/{}/items answered 201 in {} ms",
    "INFO  worker  job {} finished after {} ms",
    "DEBUG cache   read {} keys and missed {}",
    "WARN  mail    message {} will be sent again in {} s",
)
ODD_EVENTS = (
    "INFO  web     GET /orders/../../backup.zip answered 200 in {} ms",
    "ERROR worker  job {} ran out of memory",
    "DEBUG cache   read {} keys and missed NaN",
)


def _log(events: list[str], draw: random.Random) -> list[str]:
    def line(event: str) -> str:
        time = f"{draw.randrange(24):02}:{draw.randrange(60):02}:{draw.randrange(60):02}"
        return f"{time} {event.format(draw.randrange(1000), draw.randrange(100))}"

    return sorted(map(line, events))


def demonstrate(folder: Path, pages: Path, run: RunOptions) -> None:
    draw, colour, normal = random.Random(0), sys.stdout.isatty(), pages.with_name("normal.log")
    normal.write_text("\n".join(_log(draw.choices(NORMAL_EVENTS, k=NORMAL_LINES), draw)) + "\n", encoding="utf-8")
    print(f"It starts from random weights, and learns from {NORMAL_LINES:,} normal lines of a made-up log.", flush=True)
    train(normal, folder, run=run)
    model = load_model(folder, Placement(run.device))
    new = _log([*draw.choices(NORMAL_EVENTS, k=NEW_LINES), *ODD_EVENTS], draw)
    print(f"\nAmong {len(new)} new lines, {len(ODD_EVENTS)} were planted. These are the five that it finds oddest:\n")
    show(score_lines(model, new, LineScoring(top=5)), as_json=False, colour=colour, page=None)
    text = b"".join(generate_bytes(model, b"\n", Sampling(max_bytes=150, temperature=0.6, ignore_eos=True, seed=0)))
    print("\nIt writes such lines too, shown here with its pools:\n")
    print(for_terminal(find_pools(model, text), colour))
