"""`triptych search` on source packages: how high the right file ranks, and whether a question with no answer is marked.

The questions in `code_questions.tsv` are model-written and model-labelled. A line has the package, the question's kind,
the question, and the right files. DATA/code_questions/httpx.tsv has those about httpx's code. Unpack these into the
folder that --packages names:

    pip download --no-deps --no-binary httpx,click httpx==0.28.1 click==8.1.7
    apt-get source --download-only golang-github-go-chi-chi node-commander jansson     # Debian 12's .orig.tar.gz files
    apt-get download librust-ureq-dev                                                  # usr/share/cargo/registry/
"""

import json
import os
import shutil
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from common import RUNS, arguments, record

from triptych.retrieval.evaluation import bm25_hits
from triptych.retrieval.folder_search import FolderIndex, open_folder
from triptych.retrieval.index.encoders import Encoder
from triptych.retrieval.index.store import STORE_FILE
from triptych.retrieval.searching import Hit
from triptych.retrieval.user_cache import index_of

PACKAGES = {
    "choosing": {"httpx": "httpx-0.28.1", "chi": "chi-5.0.7", "commander": "commander.js-9.4.1"},
    "unseen": {"jansson": "jansson-2.14", "ureq": "ureq-2.6.2", "click": "click-8.1.7"},
}
# Run by the last release. It prints the files of every question's ten best hits.
EARLIER_SEARCH = """
import json, sys
from triptych.retrieval.folder_search import open_folder
results = open_folder(sys.argv[1]).search_all(sys.argv[2:])
print(json.dumps([[hit.passage.file for hit in hits] for hits in results]))
"""


class Question(NamedTuple):
    kind: str
    text: str
    files: list[str]

    def reciprocal_rank(self, files: Sequence[str | None]) -> float:
        return next((1 / rank for rank, file in enumerate(files, 1) if file in self.files), 0.0)


class AsIfUncached(FolderIndex):
    """Gains only the vectors of a search's own candidates, as on a slow machine. It looks them up, to save time."""

    def _take_cached(self, patience: float) -> int:
        return self._count_waiting()

    def _embed(self, encoder: Encoder, count: int, patience: float, rows: Sequence[int] | None = None) -> int:
        with self.reading() as store:
            keys = store.waiting(count, rows or [])
        return self._store(self._cache.get(keys), patience)


def questions_about(package: str, data: Path) -> list[Question]:
    lines = Path(__file__).with_name("code_questions.tsv").read_text().splitlines()
    lines += [f"httpx\t{line}" for line in (data / "code_questions/httpx.tsv").read_text().splitlines()]
    rows = (f"{line}\t".split("\t") for line in lines)
    return [Question(kind, text, files.split()) for name, kind, text, files, *_ in rows if name == package]


def first_searches(folder: Path, texts: Sequence[str]) -> Iterator[list[Hit]]:
    """Each on an index that has no vectors."""
    shutil.rmtree(index_of(folder))
    index = AsIfUncached(index_of(folder), open_folder(folder, embed_all=False).encoder)
    bare = shutil.copy(index.folder / STORE_FILE, RUNS / "bare.sqlite")
    for text in texts:
        yield index.search(text)
        shutil.copy(bare, index.folder / STORE_FILE)


def earlier_files(python: str, folder: Path, texts: Sequence[str]) -> list[list[str | None]]:
    environment = os.environ | {"XDG_CACHE_HOME": str(RUNS / "earlier-cache")}
    return json.loads(subprocess.check_output([python, "-c", EARLIER_SEARCH, folder, *texts], env=environment))


def measure(packages: Mapping[str, Path], data: Path, earlier: str | None) -> dict[str, float]:
    values: dict[str, list[float]] = defaultdict(list)
    for package, folder in packages.items():
        questions = questions_about(package, data)
        texts = [question.text for question in questions]
        with open_folder(folder) as index:
            ours, bm25 = {"whole": list(index.search_all(texts))}, list(bm25_hits(index.passages(), texts, 10))
        ours["first"] = list(first_searches(folder, texts))
        files = {run: [[hit.passage.file for hit in hits] for hits in ours.get(run, bm25)] for run in (*ours, "bm25s")}
        if earlier:
            files["earlier"] = earlier_files(earlier, folder, texts)
        for number, question in enumerate(questions):
            for run in files if question.files else ():
                kind = "code" if question.kind == "code" else "docs or tests"
                values[f"MRR@10, {kind}: {run}"].append(question.reciprocal_rank(files[run][number]))
            for run, results in ours.items():
                kind = "with an answer" if question.files else "with none"
                values[f"all hits weak, {kind}: {run}"].append(all(hit.weak for hit in results[number]))
    return {name: round(statistics.mean(own), 3) for name, own in sorted(values.items())}


if __name__ == "__main__":
    given = arguments(
        __doc__,
        list(PACKAGES),
        packages="the folder with the unpacked packages",
        earlier="a Python that has the last release, to compare with",
    )
    for half in given.only:
        folders = {package: Path(given.packages, name) for package, name in PACKAGES[half].items()}
        record(f"code-search-{half}", measure(folders, given.data, given.earlier))
