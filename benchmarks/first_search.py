"""Times `triptych search` on each FOLDER from its first search on, with the model ready and nothing embedded.

With --earlier, it times searches of a folder that is wholly embedded instead, in turns with the last release.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUNS = Path(__file__).resolve().parent / "runs"
QUESTIONS = (
    "where are redirects followed",
    "how is the help text wrapped",
    "parse the options of a command",
    "where is a request's timeout enforced",
)


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def search(question: str, folder: str, cache: str | Path | None, *flags: str, python: str = "") -> dict[str, float]:
    command = [python or sys.executable, "-P", "-m", "triptych", "search", question, folder, "--json", *flags]
    started, used = time.perf_counter(), cpu_seconds()
    hits = json.loads(
        subprocess.check_output(command, env=os.environ | ({"XDG_CACHE_HOME": str(cache)} if cache else {}))
    )
    figures = {
        "seconds": time.perf_counter() - started,
        "cpu": cpu_seconds() - used,
        "embedded": hits[0].get("embedded", 1),
    }
    return {name: round(value, 4) for name, value in figures.items()}


def first_searches(folders: list[str]) -> None:
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as trial:
        Path(trial, "trial.txt").write_text("A trial, which prepares the model.")
        print("preparing", search("trial", trial, cache), flush=True)
        for folder in folders:
            print(folder, [search(question, folder, cache) for question in QUESTIONS], flush=True)


def warm_searches(folder: str, earlier: str) -> None:
    """The first turn embeds, and is not counted."""
    turns = [
        (
            search(question, folder, None, "--embed-all"),
            search(question, folder, RUNS / "earlier-cache", python=earlier),
        )
        for question in (QUESTIONS[0], *QUESTIONS * 2)
    ]
    for name, own in zip(("now", "earlier"), zip(*turns[1:])):
        print(folder, name, {key: statistics.median(turn[key] for turn in own) for key in ("seconds", "cpu")})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", metavar="FOLDER")
    parser.add_argument("--earlier", metavar="PYTHON", help="a Python that has the last release")
    given = parser.parse_args()
    if given.earlier:
        for folder in given.folders:
            warm_searches(folder, given.earlier)
    else:
        first_searches(given.folders)
