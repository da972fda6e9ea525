"""`triptych search` on a folder: how soon it answers, and searches during an update.

Linux only. Each file holds two lines of a book, so it is one short passage.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import RUNS, arguments, record
from dpr_hybrid import ENCODERS
from reportlab.pdfgen.canvas import Canvas
from sentence_transformers import SentenceTransformer

from triptych.initialising import initialise
from triptych.retrieval.index.store import reading
from triptych.retrieval.indexing import build_index
from triptych.retrieval.searching import Index
from triptych.retrieval.user_cache import index_of

FILES, FILES_A_FOLDER, LINES_A_FILE, ROUNDS = 5000, 25, 2, 5
PDFS, PAGES, LINES_A_PAGE = 400, 5, 50
QUESTION = "who hunts the white whale?"
TRIPTYCH = [sys.executable, "-m", "triptych"]
# What a user of sentence-transformers would write. It loads from the disk, asks the Hub nothing, and checks no file.
PEER_SEARCH = """
import json, sys
import numpy as np
from sentence_transformers import SentenceTransformer
folder, query = sys.argv[1:]
scores = np.load(f"{folder}/vectors.npy") @ SentenceTransformer(folder, local_files_only=True).encode(query)
texts = json.load(open(f"{folder}/texts.json"))
for row in np.argsort(-scores)[:10]:
    print(scores[row], texts[row][:300], flush=True)
"""
# A process's peak memory starts from its parent's, so the parent has to be a small one.
MEASURE = """
import os, subprocess, sys, time
started = time.perf_counter()
process = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
assert process.stdout.readline(), "it printed nothing"
seconds = time.perf_counter() - started
process.stdout.read()
usage = os.wait4(process.pid, 0)[2]
print([seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024])
"""


class Run(NamedTuple):
    seconds_to_first_line: float
    cpu_seconds: float  # to the end
    peak_mb: float


def _run(words: list[str]) -> Run:
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled, as the peer's is
    return Run(*json.loads(subprocess.check_output([sys.executable, "-c", MEASURE, *words], env=environment)))


def _book_lines(data: Path) -> list[str]:
    books = sorted((data / "books").glob("*.txt"))
    return [line for path in books for line in path.read_text("utf-8-sig").splitlines() if len(line.split()) >= 8]


def _folder(data: Path, count: int) -> Path:
    folder, lines = RUNS / f"data/folder-{count}", _book_lines(data)
    if not folder.exists():
        for number in range(count):
            path, first = folder / f"part{number // FILES_A_FOLDER}/note{number}.md", number * (len(lines) // count)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("\n".join(lines[first : first + LINES_A_FILE]) + "\n", encoding="utf-8")
        (folder / ".gitignore").write_text("*.log\nbuild/\n.venv/\n__pycache__/\n*.py[cod]\n")
    return folder


def _search(folder: Path, *words: str) -> list[str]:
    return [*TRIPTYCH, "search", *(words or [QUESTION]), str(folder)]


def start(data: Path) -> Mapping[str, object]:
    """Medians. The three take turns, and their first round is left out."""
    folder, peer = _folder(data, FILES), RUNS / "peer-search"
    _run(_search(folder, "--embed-all", QUESTION))
    SentenceTransformer(ENCODERS["granite"], model_kwargs={"dtype": "float32"}).save_pretrained(str(peer))
    with reading(index_of(folder)) as store:
        np.save(peer / "vectors.npy", store.live_vectors()[1])
        (peer / "texts.json").write_text(json.dumps([passage.text for passage in store.passages()]))
    rounds = []
    for _ in range(1 + ROUNDS):
        theirs, unchanged = _run([sys.executable, "-c", PEER_SEARCH, str(peer), QUESTION]), _run(_search(folder))
        (folder / "part0/note0.md").write_text(f"At {time.time()}, the captain wrote in his log.\n" * 10)
        time.sleep(0.1)
        rounds.append((theirs, unchanged, _run(_search(folder))))
    return {
        name: Run(*map(statistics.median, zip(*runs)))._asdict()
        for name, runs in zip(("sentence-transformers", "nothing changed", "one file changed"), zip(*rounds[1:]))
    }


def update(data: Path) -> Mapping[str, object]:
    """A tiny model embeds, since no lock is held for that. Reading and publishing take as long as with any other."""
    folder, index, lines = RUNS / "data/pdfs", RUNS / "pdfs-index", iter(_book_lines(data))
    tiny = initialise("dpr", RUNS / "tiny", preset="tiny", overwrite=True)
    for path in (folder, index):
        shutil.rmtree(path, ignore_errors=True)
    build_index(tiny, _folder(data, 10), index)
    folder.mkdir()
    for number in range(PDFS):
        canvas = Canvas(str(folder / f"{number}.pdf"))
        for _ in range(PAGES):
            for line in range(LINES_A_PAGE):
                canvas.drawString(50, 800 - 15 * line, next(lines))
            canvas.showPage()
        canvas.save()
    seconds, began = [], time.perf_counter()
    with Index(index) as opened:
        opened.search(QUESTION)
        with subprocess.Popen([*TRIPTYCH, "dpr", "index", str(tiny), str(folder), "--out", str(index)]) as writer:
            while writer.poll() is None:
                started = time.perf_counter()
                opened.search(QUESTION)
                seconds.append(time.perf_counter() - started)
                time.sleep(0.05)
        return {
            "passages": len(opened.passages()),
            "update_seconds": time.perf_counter() - began,
            "searches": len(seconds),
            "median_seconds": statistics.median(seconds),
            "longest_seconds": max(seconds),
        }


if __name__ == "__main__":
    benchmarks: dict[str, Callable[[Path], Mapping[str, object]]] = {f.__name__: f for f in (start, update)}
    given = arguments(__doc__, list(benchmarks))
    for part in given.only:
        record(f"dpr-fresh-{part}", dict(benchmarks[part](given.data)))
