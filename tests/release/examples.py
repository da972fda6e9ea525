"""The examples that each release stored, and what they give, seen through the public interface alone.

`make_examples.py` runs these functions on a release's code and records the results. The tests run them on today's.
Each takes the folder that an archive was unpacked into.
"""

import io
import json
import tarfile
from contextlib import closing, redirect_stdout
from pathlib import Path

import torch

from triptych.cli import main

HERE = Path(__file__).resolve().parent
RELEASES = ("0.1.0", "0.2.0", "0.3.0")

# The model folders of every release. From 0.2.0, MIMIR has the match path, DPR is adapted, and the byte model is light.
MIMIR, DPR, BYTE_MAMBA = "released-mimir", "released-dpr", "released-byte-mamba"
# From 0.2.0: a MIMIR whose two tasks are decided by percentages, numbers and dates, and one that learned every type.
COLUMNS, ALL_TYPES = "released-columns", "released-all-types"
COLUMN_TASKS = ("tier", "price")
# From 0.3.0: a MIMIR with a reader, a byte model that knows what it was trained on, and what `logs --save` kept.
READING, TRAINED_BYTES, NORMAL_LOG = "released-reading", "released-trained-bytes", "released-normal-log"
INDEXES = dict.fromkeys(RELEASES, ("exact", "approximate", "compressed"))
INDEXES["0.1.0"] += ("int8",)
RUN_STEPS, STOPPED_AT = 6, 3
RUNS = {
    "mimir": "mimir train {data}/tickets.csv --label team --text message",
    "dpr": "dpr train {data}/pairs.jsonl",
    "byte-mamba": "byte-mamba train {data}/prose.txt --window 32",
}

QUESTIONS = ["Where do bees live?", "what the miller sells", "7 ferries"]
PASSAGES = ["Bees live in hives.", {"title": "Tides", "text": "The moon moves the sea."}]
PROMPT = "The miller sells flour, and the café buys it."
STATE = {"note": "Charged twice.", "amount": 12.5, "opened": "March 4, 1998", "items": ["tea", 2]}
REQUESTS = [
    {"context": STATE, "decision": decision, "label": label}
    for decision, label in (
        ({"type": "choice", "question": "Which team?", "options": ["billing", "security"]}, "billing"),
        ({"type": "multi_choice", "question": "Which tags?", "options": ["card", "tea", "fraud"]}, ["card"]),
        ({"type": "yes_no", "question": "Is it urgent?"}, True),
        ({"type": "verify", "claim": "It was charged twice."}, "supported"),
        ({"type": "rank", "question": "Which reply?", "candidates": ["Sorry.", "Refunded.", "No."]}, ["Refunded."]),
        ({"type": "rate", "question": "How angry?", "levels": ["calm", "cross", "furious"]}, "cross"),
        ({"type": "estimate", "question": "What refund?", "low": 0, "high": 50}, 12.5),
    )
]


def unpack(release, folder):
    with tarfile.open(HERE / f"{release}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def command(*arguments, status=0):
    """Runs a command in this process, and returns each line of its output as JSON."""
    with redirect_stdout(io.StringIO()) as output:
        assert main([str(argument) for argument in arguments]) == status
    return [json.loads(line) for line in output.getvalue().splitlines() if line.startswith(("{", "["))]


def training_command(release, root, name):
    own = [part.format(data=root / "data") for part in RUNS[name].split()]
    if name == "mimir":
        own += ["--holdout", 0] if release == "0.1.0" else ["--holdout", 0.3, "--risk", 0.5]
    folders = ["--from", root / "runs" / f"{name}-start", "--out", root / "runs" / name]
    return [*own, *folders, "--max-steps", RUN_STEPS, "--batch-size", 4, "--no-mixed-precision"]


def table_decisions(root):
    """The table has two-digit years and zoned times, and the evidence shows how each was read."""
    return command("mimir", "decide", root / MIMIR, root / "data" / "requests.csv")


def column_decisions(root, task):
    return command("mimir", "decide", root / COLUMNS, root / "data" / "new-orders.csv", "--task", task)


def request_decisions(root, model):
    return command("mimir", "decide", root / model, root / "data" / "requests.jsonl", "--evidence", 0)


def read_decisions(root):
    """The learned task's rows, and then requests that only the reader can answer."""
    from transformers import AutoTokenizer

    from triptych.mimir.modeling_mimir import MimirModel
    from triptych.mimir.pipeline_mimir import DecisionPipeline

    model = MimirModel.from_pretrained(root / READING)
    tokenizer = AutoTokenizer.from_pretrained(root / READING, config=model.config, trust_remote_code=False)
    unlearned = DecisionPipeline(model, tokenizer, device="cpu")(REQUESTS[:-1], max_evidence=0)
    return command("mimir", "decide", root / READING, root / "data" / "requests.csv", "--evidence", 0) + unlearned


def first_finding(root):
    from triptych.byte_lm.findings import examine

    return examine(root / "data" / "today.log", model=root / NORMAL_LOG).findings[0].first_line


def table_figures(root):
    return command("mimir", "eval", root / MIMIR, root / "data" / "unseen.csv", "--json")[0]


def byte_score(root):
    figures = command("byte-mamba", "score", root / BYTE_MAMBA, root / "data" / "prose.txt", "--json")[0]
    return {name: figures[name] for name in ("bytes", "bits_per_byte", "mean_pool_lengths")}


def hits(root, index, k=5, **how):
    from triptych.retrieval.searching import Index

    with closing(Index(root / "indexes" / index, root / DPR)) as opened:
        return [{hit.passage.id: hit.score for hit in opened.search(question, k, **how)} for question in QUESTIONS]


def index_update(root, index):
    """The new corpus changes one document and adds one, and one more is removed by its id."""
    corpus, out = root / "data" / "new-corpus.jsonl", root / "indexes" / index
    return command("dpr", "index", root / DPR, corpus, "--out", out, "--remove", "doc-2", "--json")[0]


@torch.no_grad()
def mimir_outputs(model, processor):
    output = model(**processor(REQUESTS, with_labels=True))
    return {"loss": output.loss.item(), "abstain": output.abstain.tolist(), "workspace": output.workspace.tolist()}


def dpr_outputs(model, tokenizer):
    return {
        "questions": model.encode_questions(QUESTIONS, tokenizer).tolist(),
        "passages": model.encode_passages(PASSAGES, tokenizer).tolist(),
    }


@torch.no_grad()
def byte_outputs(model, tokenizer):
    inputs = tokenizer(PROMPT, return_tensors="pt")
    output = model(**inputs)
    return {
        "logits": output.logits[0, ::9, ::20].tolist(),
        "closes": output.closes[0].sum(-1).tolist(),
        "generated": model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, -8:].tolist(),
    }


def outputs_of_remote_code(root, name):
    """Runs the code that the folder itself holds, as a Hub user does."""
    from transformers import AutoModel, AutoProcessor, AutoTokenizer

    reader = (AutoProcessor if name == MIMIR else AutoTokenizer).from_pretrained(root / name, trust_remote_code=True)
    model = AutoModel.from_pretrained(root / name, trust_remote_code=True)
    assert not type(model).__module__.startswith("triptych")
    return OUTPUTS[name](model, reader)


OUTPUTS = {MIMIR: mimir_outputs, DPR: dpr_outputs, BYTE_MAMBA: byte_outputs}
