"""The retriever on SciFact, beside sentence-transformers: its vectors, its score untrained, and after training."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from common import LOWER_PRECISIONS, RUNS, arguments, record
from datasets import Dataset
from deadline import Deadline
from dpr_hybrid import AS_PUBLISHED, ENCODERS, minilm
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from triptych.dpr.extra_precision import has_bfloat16
from triptych.initialising import initialise
from triptych.options import FILE_DEFAULTS, RunOptions
from triptych.retrieval.documents.corpus import Corpus
from triptych.retrieval.evaluation import evaluate
from triptych.retrieval.indexing import build_index
from triptych.retrieval.mining import mine
from triptych.retrieval.presets import build
from triptych.retrieval.questions.trec import read_qrels
from triptych.retrieval.settings import Mining, Recipe, Sources
from triptych.retrieval.training import train

MINILM, MODERNBERT = ENCODERS["minilm"], ENCODERS["granite"]
MINUTES = 15
BATCH_SIZE = 32
LEARNING_RATE = 1e-4
NEGATIVES = 16


def vectors(data: Path) -> Mapping[str, object]:
    """The largest difference in any number of the unit vectors, over 32 passages and their titles as questions."""
    passages = [document.passages[0] for document in islice(Corpus(data / "scifact", FILE_DEFAULTS), 32)]
    questions, figures = [passage.title for passage in passages], {}
    for name, asks, reads in (
        (MINILM, "", ""),
        ("intfloat/e5-small-v2", "query: ", "passage: "),
        (MODERNBERT, "", ""),
    ):
        model, tokenizer, _ = build("small", name)
        ours = [
            model.encode_questions(questions, tokenizer),
            model.encode_passages([p.for_model() for p in passages], tokenizer),
        ]
        texts = [asks + text for text in questions] + [f"{reads}{p.title} {p.text}" for p in passages]
        peer = SentenceTransformer(name, model_kwargs={"dtype": "float32"})
        theirs = peer.encode(texts, convert_to_tensor=True, normalize_embeddings=True)  # all three score by cosine
        figures[name] = (torch.cat(ours) - theirs).abs().max().item()
    return figures


def rankings(data: Path) -> Mapping[str, object]:
    """Each of 32 titles ranks 32 passages. Counts the places that agree, for encoders with no Normalize module."""
    passages = [document.passages[0] for document in islice(Corpus(data / "scifact", FILE_DEFAULTS), 32)]
    questions, texts, figures = [p.title for p in passages], [p.text for p in passages], {}
    for name in (MODERNBERT, "sentence-transformers/paraphrase-MiniLM-L6-v2"):
        model, tokenizer, _ = build("small", name)
        ours = model.similarity(model.encode_questions(questions, tokenizer), model.encode_passages(texts, tokenizer))
        peer = SentenceTransformer(name, model_kwargs={"dtype": "float32"})
        theirs = peer.similarity(peer.encode_query(questions), peer.encode_document(texts))
        figures[name] = {"same": int((ours.argsort() == theirs.argsort()).sum()), "of": ours.numel()}
    return figures


def indexed(name: str, data: Path, precision: str = "float32") -> Path:
    folder = RUNS / f"{name}-{precision}-index"
    build_index(RUNS / name, data / "scifact", folder, precision=precision, indexing=AS_PUBLISHED)
    return folder


def untrained(data: Path) -> Mapping[str, object]:
    return evaluate(minilm(), data / "scifact", index=indexed("minilm", data))


def precisions(data: Path) -> Mapping[str, object]:
    plain = partial(evaluate, minilm(), data / "scifact", bm25=False, hybrid=False, sources=Sources(truncate=True))
    return {name: plain(precision=name, backend="torch") for name in LOWER_PRECISIONS}


def mined(data: Path) -> Path:
    """The train split with the untrained model's hard negatives, which both trainers get."""
    path = RUNS / "data/scifact_mined.jsonl"
    if not path.exists():
        model = minilm()
        mine(model, data / "scifact", path, index=indexed("minilm", data), mining=Mining(negatives=NEGATIVES))
    return path


def trained(name: str, pairs: Path, recipe: Recipe, epochs: float, minutes: float | None = None) -> Path:
    if not (RUNS / name).exists():
        run = RunOptions(max_minutes=minutes, epochs=epochs, batch_size=BATCH_SIZE, learning_rate=LEARNING_RATE)
        train(pairs, RUNS / name, encoder=MINILM, recipe=recipe, run=run)
    return RUNS / name


def ours(data: Path) -> Mapping[str, object]:
    """The trainer alone: all the pairs, and no blend."""
    model = trained("scifact", mined(data), Recipe(holdout=0), 100, MINUTES)
    return evaluate(model, data / "scifact", index=indexed("scifact", data), bm25=False)


def unshared(data: Path) -> Mapping[str, object]:
    """Before and after training, on all test queries and on those whose documents no train query shares."""
    train_qrels, test_qrels = (
        read_qrels(data / f"scifact/qrels/{split}.tsv", FILE_DEFAULTS) for split in ("train", "test")
    )
    seen = {name for grades in train_qrels.values() for name in grades}
    kept = {query: grades for query, grades in test_qrels.items() if seen.isdisjoint(grades)}
    path = RUNS / "data/scifact_unshared.qrels"
    path.write_text("".join(f"{query} 0 {name} {kept[query][name]}\n" for query in kept for name in kept[query]))
    models = {"before": minilm(), "after": trained("blended", data / "scifact", Recipe(), epochs=1)}
    return {
        f"{name} {part}": evaluate(
            model, data / "scifact", index=indexed(model.name, data, "int8"), hybrid=True, bm25=False, sources=sources
        )
        for name, model in models.items()
        for part, sources in (("all", Sources()), ("unshared", Sources(qrels=str(path))))
    }


def _train_peer(data: Path, folder: Path) -> None:
    """With our batch size, rate, number format and attention kernel, and the rest as sentence-transformers has it."""
    triples = [
        {"anchor": row["query"], "positive": "{title} {text}".format(**pos), "negative": "{title} {text}".format(**neg)}
        for row in map(json.loads, mined(data).read_text().splitlines())
        for pos in row["pos"]
        for neg in row["neg"]
    ]
    deadline = Deadline(MINUTES, LEARNING_RATE)
    model = SentenceTransformer(MINILM, model_kwargs={"attn_implementation": "eager"})
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    settings = SentenceTransformerTrainingArguments(
        output_dir=str(RUNS / "peer-scratch"), per_device_train_batch_size=BATCH_SIZE, num_train_epochs=100,
        batch_sampler="no_duplicates", bf16=has_bfloat16(torch.device("cpu")), use_cpu=True, save_strategy="no",
        logging_steps=10, disable_tqdm=True, report_to=[],
    )  # fmt: skip
    SentenceTransformerTrainer(
        model, settings, Dataset.from_list(triples), loss=MultipleNegativesRankingLoss(model), callbacks=[deadline],
        optimizers=(optimizer, None),
    ).train()  # fmt: skip
    model.save(str(folder), create_model_card=False)


def peer(data: Path) -> Mapping[str, object]:
    if not (RUNS / "peer-encoder").exists():
        _train_peer(data, RUNS / "peer-encoder")
    model = initialise("dpr", RUNS / "peer", encoder=str(RUNS / "peer-encoder"), overwrite=True)
    return evaluate(model, data / "scifact", index=indexed("peer", data), bm25=False)


if __name__ == "__main__":
    benchmarks: dict[str, Callable[[Path], Mapping[str, object]]] = {
        f.__name__: f for f in (vectors, rankings, untrained, precisions, ours, unshared, peer)
    }
    given = arguments(__doc__, list(benchmarks))
    for name in given.only:
        record(f"dpr-{name}", dict(benchmarks[name](given.data)))
