"""Times the first searches of each FOLDER, with the model ready and nothing embedded."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

QUESTIONS = (
    "where are redirects followed",
    "how is the help text wrapped",
    "parse the options of a command",
    "where is a request's timeout enforced",
)


def search(question: str, folder: str, cache: str) -> dict[str, float]:
    command, started = [sys.executable, "-m", "triptych", "search", question, folder, "--json"], time.perf_counter()
    hits = json.loads(subprocess.check_output(command, env=os.environ | {"XDG_CACHE_HOME": cache}))
    return {"seconds": round(time.perf_counter() - started, 2), "embedded": round(hits[0]["embedded"], 4)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as trial:
        Path(trial, "trial.txt").write_text("A trial, which prepares the model.")
        print("preparing", search("trial", trial, cache), flush=True)
        for folder in sys.argv[1:]:
            print(folder, [search(question, folder, cache) for question in QUESTIONS], flush=True)
