"""Hybrid search for identifiers, and the models and indexes that the retriever's other benchmarks share."""

import json
import random
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from common import RUNS, arguments, record

from triptych.hub.encoders import MULTILINGUAL_ENCODER
from triptych.initialising import initialise
from triptych.options import FILE_DEFAULTS
from triptych.retrieval.indexing import build_index
from triptych.retrieval.presets import SMALL_ENCODER
from triptych.retrieval.questions.datasets import read_evaluation_set
from triptych.retrieval.searching import Index
from triptych.retrieval.settings import Indexing, Sources

ENCODERS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "granite": SMALL_ENCODER,
    "multilingual": MULTILINGUAL_ENCODER,
}
AS_PUBLISHED = Indexing(hybrid=False, truncate=True)  # how papers measure an encoder
PASSAGES = 10_000
IDENTIFIERS = 200
VERBS = ("NO", "BAD", "LOST", "STALE", "LOCKED", "EMPTY", "DOUBLE")
NOUNS = ("KEY", "FILE", "USER", "TOKEN", "TABLE", "BUCKET", "ROUTE", "LEASE")


def model(name: str) -> Path:
    return RUNS / name if (RUNS / name).exists() else initialise("dpr", RUNS / name, encoder=ENCODERS[name])


def minilm() -> Path:
    return model("minilm")


def default_index(corpus: Path) -> Path:
    """With the default model, and no flags."""
    build_index(model("granite"), corpus, RUNS / f"{corpus.name}-index")
    return RUNS / f"{corpus.name}-index"


def xquad_index(questions: Path) -> Path:
    passages, corpus = read_evaluation_set(questions, Sources(), FILE_DEFAULTS).passages, RUNS / "data/xquad.jsonl"
    corpus.write_text("".join(json.dumps(item.for_model() | {"id": item.id}) + "\n" for item in passages.values()))
    build_index(minilm(), corpus, RUNS / "xquad-index", precision="float32", indexing=AS_PUBLISHED)
    return RUNS / "xquad-index"


def _identifiers(draw: random.Random) -> Iterator[tuple[str, list[str]]]:
    """Four kinds of identifier, each with two look-alikes: one that extends it, and one made of its parts."""
    each = IDENTIFIERS // 4
    for code in draw.sample(range(20_000, 99_999), each):
        yield f"{code}", [f"{code}1", f"{code // 100} {code % 100}"]
    for verb, noun in draw.sample([(verb, noun) for verb in VERBS for noun in NOUNS], each):
        yield f"ERR_{verb}_{noun}", [f"ERR_{verb}_{noun}_FOUND", f"ERR_{noun}_{verb}"]
    for number in draw.sample(range(100, 1000), each):
        major, minor, last = number // 100, number // 10 % 10, number % 10
        yield f"v{major}.{minor}.{last}", [f"v{major}.{minor}.{last}0", f"v{major}.{minor} {last}"]
    for number in draw.sample(range(1000, 10_000), each):
        yield f"CVE-2024-{number}", [f"CVE-2024-{number}5", f"CVE-2023-{number}"]


def identifiers(data: Path) -> Mapping[str, object]:
    """Each is put inside one of SciFact's abstracts. Lines of a book fill the corpus up, and hold the look-alikes."""
    draw, folder = random.Random(0), RUNS / "identifiers-index"
    if not folder.exists():
        shutil.copytree(default_index(data / "scifact"), folder)
    with Index(default_index(data / "scifact")) as original:
        abstracts = original.passages()
    book = (data / "books/moby_dick_2701-0.txt").read_text(encoding="utf-8-sig").splitlines()
    lines = draw.sample([line for line in book if len(line.split()) >= 3], PASSAGES - len(abstracts))
    homes, changed = {}, []
    for number, ((name, look_alikes), home) in enumerate(zip(_identifiers(draw), draw.sample(abstracts, IDENTIFIERS))):
        words = home.text.split()
        words.insert(draw.randrange(len(words)), name)
        changed.append({"id": home.id, "title": home.title, "text": " ".join(words)})
        homes[name] = home.id
        for place, other in enumerate(look_alikes, 2 * number):
            lines[place] += f" {other}"
    with Index(folder) as index:
        change = index.add(changed + [{"id": f"line {n}", "text": line} for n, line in enumerate(lines)])
        first = {
            name: sum(
                hit.passage.id == home
                for (hit,), home in zip(index.search_all(list(homes), 1, hybrid=hybrid), homes.values())
            )
            for name, hybrid in (("hybrid", True), ("vectors", False))
        }
    return {"passages": change["passages"], "identifiers": len(homes), "first": first}


if __name__ == "__main__":
    benchmarks = {f.__name__: f for f in (identifiers,)}
    given = arguments(__doc__, list(benchmarks))
    for name in given.only:
        record(f"dpr-hybrid-{name}", dict(benchmarks[name](given.data)))
