"""One half of a round trip, run by `check_round_trip` in a process of its own. It imports nothing of ours.

    first MODEL REVISION WORK     load, run, save to WORK/saved, and run what WORK/card.json lists
    second MODEL REVISION WORK    load WORK/saved, run, and compare with the first half

A fault is written to WORK/fault.txt.
"""

import ast
import json
import sys
import traceback
from pathlib import Path
from typing import TypeAlias

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModel,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    pipeline,
)
from transformers.pipelines import get_supported_tasks

TEXTS = ["The parcel left the depot on time.", "Zwei Pakete, 東京 🚚"]
REQUESTS = [
    {"context": TEXTS, "decision": {"type": "rate", "question": "How late?", "levels": ["not", "a bit", "very"]}},
    {"context": {"kg": 2.5, "sent": "2026-03-04"}, "decision": {"type": "yes_no", "question": "Heavy?"}},
]
# What a pipeline needs besides a text, for each tag that our cards use.
PIPELINE_ARGUMENTS: dict[str, dict[str, object]] = {
    "zero-shot-classification": {"candidate_labels": ["delivery", "billing"]},
    "feature-extraction": {},
    "text-generation": {"max_new_tokens": 2},
}

TextReader: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin


class Fault(Exception):
    """Something that is wrong with the folder, worded for its owner."""


def load_and_run(name: str, hub: dict[str, object]) -> tuple[PreTrainedModel, TextReader, dict[str, torch.Tensor]]:
    model, info = AutoModel.from_pretrained(name, output_loading_info=True, ignore_mismatched_sizes=True, **hub)
    for kind in ("missing_keys", "unexpected_keys", "mismatched_keys"):
        if info[kind]:
            raise Fault(f"{kind.replace('_keys', '')} tensors: {', '.join(sorted(map(str, info[kind]))[:5])}")
    is_mimir = model.config.model_type == "mimir"
    text = (AutoProcessor if is_mimir else AutoTokenizer).from_pretrained(name, **hub)
    with torch.no_grad():
        if is_mimir:
            outputs = dict(model(**text(REQUESTS)))
        elif model.config.model_type == "dpr_dual":
            outputs = {"questions": model.encode_questions(TEXTS, text), "passages": model.encode_passages(TEXTS, text)}
        else:
            outputs = {"logits": model(**text(TEXTS, padding=True, return_tensors="pt")).logits}
    for key, tensor in outputs.items():
        if not tensor.isfinite().all():
            raise Fault(f"the output {key} is not finite")
    return model, text, {key: tensor.contiguous() for key, tensor in outputs.items()}


def stored_tensors(folder: Path) -> dict[str, safe_open]:
    """The open file that holds each tensor."""
    index = folder / "model.safetensors.index.json"
    single = (folder / "model.safetensors").exists()
    names = {"model.safetensors"} if single else set(json.loads(index.read_text())["weight_map"].values())
    files = [safe_open(folder / name, "pt") for name in names]
    return {key: file for file in files for key in list(file.keys())}


def compare_tensors(original: Path, saved: Path) -> int:
    before, after = stored_tensors(original), stored_tensors(saved)
    for name in sorted(before.keys() ^ after.keys()):
        raise Fault(f"the tensor {name} is {'lost' if name in before else 'added'} by loading and saving")
    for name in before:
        one, other = before[name].get_tensor(name), after[name].get_tensor(name)
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            raise Fault(
                f"the tensor {name} goes from {one.dtype} {list(one.shape)} to {other.dtype} {list(other.shape)}"
            )
        if not torch.equal(one.flatten().view(torch.uint8), other.flatten().view(torch.uint8)):
            raise Fault(f"the tensor {name} changes its bytes on loading and saving")
    return len(before)


def loads_the_repo(call: ast.Call) -> bool:
    arguments = map(ast.unparse, [*call.args, *(keyword.value for keyword in call.keywords)])
    return ast.unparse(call.func).endswith(("pretrained", "pipeline", "Transformer")) and "repo" in arguments


def pinned(example: str, name: str, revision: str | None) -> ast.Module:
    """The example with `repo` set to what is being checked, and every call that takes `repo` held to its commit."""
    tree = ast.parse(example, "README.md")
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and [ast.unparse(target) for target in node.targets] == ["repo"]:
            node.value = ast.Constant(name)
        elif isinstance(node, ast.Call) and revision and loads_the_repo(node):
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != "revision"]
            node.keywords.append(ast.keyword("revision", ast.Constant(revision)))
    return ast.fix_missing_locations(tree)


def run_hub_snippet(tag: str, name: str, revision: str | None) -> None:
    """The Hub's "Use this model" button builds a pipeline from the card's `pipeline_tag`."""
    try:
        pipe = pipeline(tag, model=name, revision=revision, trust_remote_code=True, device="cpu")
        if tag in PIPELINE_ARGUMENTS:
            pipe(TEXTS[0], **PIPELINE_ARGUMENTS[tag])
    except Exception as error:
        raise Fault(
            f"README.md has the pipeline_tag {tag}, whose pipeline fails: {type(error).__name__}: {error}"
        ) from None


def first_half(name: str, revision: str | None, work: Path) -> None:
    model, text, outputs = load_and_run(name, {"trust_remote_code": True, "revision": revision})
    model.save_pretrained(work / "saved", max_shard_size="2GB")
    text.save_pretrained(work / "saved")
    save_file(outputs, work / "outputs.safetensors")
    card = json.loads((work / "card.json").read_text())
    del model  # the pipeline and the examples each load it again, and it may take gigabytes
    if (tag := card["pipeline_tag"]) in PIPELINE_ARGUMENTS or tag in get_supported_tasks():  # else the Hub shows none
        run_hub_snippet(tag, name, revision)
    namespace = {"__name__": "__main__", "repo": name}
    for number, example in enumerate(card["examples"], 1):
        try:
            exec(compile(pinned(example, name, revision), "README.md", "exec"), namespace)
        except (Exception, SystemExit) as error:
            raise Fault(f"README.md, Python example {number}: {type(error).__name__}: {error}") from None


def second_half(name: str, revision: str | None, work: Path) -> None:
    original = Path(snapshot_download(name, revision=revision, allow_patterns="model*") if revision else name)
    tensors = compare_tensors(original, work / "saved")
    outputs = load_and_run(str(work / "saved"), {"trust_remote_code": True})[2]
    for key, tensor in load_file(work / "outputs.safetensors").items():
        if not torch.equal(tensor, outputs[key]):
            raise Fault(f"the output {key} changes on loading and saving")
    (work / "tensors.json").write_text(str(tensors))


if __name__ == "__main__":
    half, name, revision, work = sys.argv[1:]
    sys.modules["triptych"] = None  # type: ignore[assignment]  # makes importing our package fail
    try:
        {"first": first_half, "second": second_half}[half](name, revision or None, Path(work))
    except Exception as error:
        files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
        own = [f"{file.name}: " for file in files if "transformers_modules" in file.parts][-1:]
        message = str(error) if isinstance(error, Fault) else f"{''.join(own)}{type(error).__name__}: {error}"
        (Path(work) / "fault.txt").write_text(message, encoding="utf-8")
        sys.exit(1)
