"""`triptych search` on source packages: how high the right file ranks, and whether a question with no answer is marked.

The questions in `code_questions.tsv` are model-written and model-labelled. A line has the package, the question's kind,
the question, and the right files. DATA/code_questions/httpx.tsv has those about httpx's code. Unpack these into the
folder that --packages names:

    pip download --no-deps --no-binary httpx,click httpx==0.28.1 click==8.1.7
    apt-get source --download-only golang-github-go-chi-chi node-commander jansson     # Debian 12's .orig.tar.gz files
    apt-get download librust-ureq-dev                                                  # usr/share/cargo/registry/
"""

import shutil
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from common import RUNS, arguments, record

from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.evaluation import bm25_hits
from triptych.retrieval.folder_search import open_folder
from triptych.retrieval.index.backlog import Backlog
from triptych.retrieval.index.encoders import Encoder
from triptych.retrieval.index.store import STORE_FILE
from triptych.retrieval.searching import Hit
from triptych.retrieval.user_cache import index_of

PACKAGES = {
    "choosing": {"httpx": "httpx-0.28.1", "chi": "chi-5.0.7", "commander": "commander.js-9.4.1"},
    "unseen": {"jansson": "jansson-2.14", "ureq": "ureq-2.6.2", "click": "click-8.1.7"},
}


class Question(NamedTuple):
    kind: str
    text: str
    files: list[str]


class AsIfUncached(Backlog):
    """Looks up the vectors that a first search would compute, and no others. That spares computing them each time."""

    def _take_cached(self, patience: float) -> None:
        pass

    def _compute(self, passages: Mapping[int, Passage], encoder: Encoder) -> dict[int, bytes]:
        return self._cache.get(passages)


def questions_about(package: str, data: Path) -> list[Question]:
    lines = Path(__file__).with_name("code_questions.tsv").read_text().splitlines()
    lines += [f"httpx\t{line}" for line in (data / "code_questions/httpx.tsv").read_text().splitlines()]
    rows = (f"{line}\t".split("\t") for line in lines)
    return [Question(kind, text, files.split()) for name, kind, text, files, *_ in rows if name == package]


def reciprocal_rank(question: Question, hits: Sequence[Hit]) -> float:
    return next((1 / rank for rank, hit in enumerate(hits, 1) if hit.passage.file in question.files), 0.0)


def first_searches(folder: Path, texts: Sequence[str]) -> Iterator[list[Hit]]:
    """Each on an index with no vectors, and on a machine so slow that it embeds as few as a search ever does."""
    shutil.rmtree(index_of(folder))
    with open_folder(folder, embed_all=False) as index:
        index.backlog = AsIfUncached(index_of(folder), index._engine.encoder, share_seconds=0)
        bare = shutil.copy(index_of(folder) / STORE_FILE, RUNS / "bare.sqlite")
        for text in texts:
            shutil.copy(bare, index_of(folder) / STORE_FILE)
            yield index.search(text)


def measure(packages: Mapping[str, str], data: Path, downloads: Path) -> dict[str, float]:
    values = defaultdict(list)
    for package, name in packages.items():
        questions, folder = questions_about(package, data), downloads / name
        texts = [question.text for question in questions]
        with open_folder(folder) as index:
            runs = {"whole": list(index.search_all(texts)), "bm25s": list(bm25_hits(index.passages(), texts, 10))}
        for run, results in (runs | {"first": list(first_searches(folder, texts))}).items():
            for question, hits in zip(questions, results):
                if question.files:
                    kind = "code" if question.kind == "code" else "docs or tests"
                    values[f"{run}: MRR@10, {kind}"].append(reciprocal_rank(question, hits))
                if run != "bm25s":
                    kind = "with an answer" if question.files else "with none"
                    values[f"{run}: all hits weak, {kind}"].append(all(hit.weak for hit in hits))
    return {name: round(statistics.mean(own), 3) for name, own in sorted(values.items())}


if __name__ == "__main__":
    given = arguments(__doc__, list(PACKAGES), packages="the folder with the unpacked packages")
    for half in given.only:
        record(f"code-search-{half}", measure(PACKAGES[half], given.data, Path(given.packages)))
