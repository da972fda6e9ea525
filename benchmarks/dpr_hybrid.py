"""Hybrid search with all-MiniLM-L6-v2 and no labels: the keywords' weight, SciFact's test queries, and identifiers."""

import json
import random
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from common import RUNS, arguments, record

from triptych.initialising import initialise
from triptych.options import FILE_DEFAULTS
from triptych.retrieval.evaluation import evaluate
from triptych.retrieval.indexing import build_index
from triptych.retrieval.questions.datasets import read_evaluation_set
from triptych.retrieval.searching import Index
from triptych.retrieval.settings import Sources

WEIGHTS = (0.3, 0.5, 0.7)
PASSAGES = 10_000
IDENTIFIERS = 200
VERBS = ("NO", "BAD", "LOST", "STALE", "LOCKED", "EMPTY", "DOUBLE")
NOUNS = ("KEY", "FILE", "USER", "TOKEN", "TABLE", "BUCKET", "ROUTE", "LEASE")


def minilm() -> Path:
    return RUNS / "minilm" if (RUNS / "minilm").exists() else initialise("dpr", RUNS / "minilm")


def _scifact_index(data: Path) -> Path:
    build_index(minilm(), data / "scifact", RUNS / "minilm-index")
    return RUNS / "minilm-index"


def xquad_index(questions: Path) -> Path:
    passages, corpus = read_evaluation_set(questions, Sources(), FILE_DEFAULTS).passages, RUNS / "data/xquad.jsonl"
    corpus.write_text("".join(json.dumps(item.for_model() | {"id": item.id}) + "\n" for item in passages.values()))
    build_index(minilm(), corpus, RUNS / "xquad-index")
    return RUNS / "xquad-index"


def fusion(data: Path) -> Mapping[str, object]:
    """The two sets that the fusion is chosen on, at several weights of the keywords."""
    xquad, figures = data / "squad/xquad.en.json", {}
    for name, questions, index, sources in (
        ("scifact_train", data / "scifact", _scifact_index(data), Sources(split="train")),
        ("xquad", xquad, xquad_index(xquad), Sources()),
    ):
        for weight in WEIGHTS:
            figures[f"{name}_{weight}"] = evaluate(
                minilm(), questions, index=index, hybrid=True, keyword_weight=weight, sources=sources
            )
    return figures


def scifact(data: Path) -> Mapping[str, object]:
    return evaluate(minilm(), data / "scifact", index=_scifact_index(data), hybrid=True)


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
        shutil.copytree(_scifact_index(data), folder)
    with Index(_scifact_index(data)) as original:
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
    benchmarks = {f.__name__: f for f in (fusion, scifact, identifiers)}
    given = arguments(__doc__, list(benchmarks))
    for name in given.only:
        record(f"dpr-hybrid-{name}", dict(benchmarks[name](given.data)))
