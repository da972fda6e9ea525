"""One half of a round trip, run by `check_round_trip` in a process of its own. It imports nothing of ours.

    first MODEL REVISION     load, run, save to the folder `saved`, and run what the card shows
    second MODEL REVISION    load `saved`, run, and compare with the first half

It leaves a file named after the half. That holds the fault, or else how many examples or tensors it has checked.
"""

import json
import re
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import ModelCard, snapshot_download
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoProcessor, AutoTokenizer, PreTrainedModel, pipeline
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
LOADED_FILES = ["*.json", "*.py", "*.txt", "*.model", "model*.safetensors", "README.md"]
SAVED, OUTPUTS = Path("saved"), "outputs.safetensors"
python_examples = re.compile(r"^```(?:python|py)[ \t]*\n(.*?)^```", re.MULTILINE | re.DOTALL).findall


class Fault(Exception):
    """Something that is wrong with the folder, worded for its owner."""


def load_and_run(name: str, revision: str | None) -> tuple[PreTrainedModel, Any, dict[str, torch.Tensor]]:
    hub = {"trust_remote_code": True, "revision": revision}
    saved_as = "".join(AutoConfig.from_pretrained(name, **hub).architectures or ())
    head = re.search(r"For\w+Classification$", saved_as)
    auto_class = getattr(transformers, f"AutoModel{head[0]}") if head else AutoModel
    model, info = auto_class.from_pretrained(name, output_loading_info=True, ignore_mismatched_sizes=True, **hub)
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
        if (old := f"{one.dtype} {list(one.shape)}") != (new := f"{other.dtype} {list(other.shape)}"):
            raise Fault(f"the tensor {name} goes from {old} to {new}")
        if not torch.equal(one.flatten().view(torch.uint8), other.flatten().view(torch.uint8)):
            raise Fault(f"the tensor {name} changes its bytes on loading and saving")
    return len(before)


def run_card(folder: Path) -> int:
    """Returns the number of its Python examples."""
    text = (folder / "README.md").read_text("utf-8-sig")
    examples, step = python_examples(text), "its metadata"
    try:
        tag = ModelCard(text, ignore_metadata_errors=True).data.get("pipeline_tag")
        if tag in PIPELINE_ARGUMENTS or tag in get_supported_tasks():  # the Hub's "Use this model" button shows this
            step = f"the pipeline for its pipeline_tag {tag}"
            pipe = pipeline(tag, model=str(folder), trust_remote_code=True, device="cpu")
            if tag in PIPELINE_ARGUMENTS:
                pipe(TEXTS[0], **PIPELINE_ARGUMENTS[tag])
            del pipe
        namespace = {"__name__": "__main__", "repo": str(folder)}
        for number, example in enumerate(examples, 1):
            step = f"Python example {number}"
            exec(re.sub(r"(?m)^repo *=.*", lambda _: f"repo = {str(folder)!r}", example), namespace)
    except (Exception, SystemExit) as error:
        raise Fault(f"README.md, {step}: {type(error).__name__}: {error}") from None
    return len(examples)


def local_copy(name: str, revision: str | None) -> Path:
    return Path(snapshot_download(name, revision=revision, allow_patterns=LOADED_FILES) if revision else name)


def first_half(name: str, revision: str | None) -> int:
    model, text, outputs = load_and_run(name, revision)
    model.save_pretrained(SAVED, max_shard_size="2GB")
    text.save_pretrained(SAVED)
    save_file(outputs, OUTPUTS)
    del model  # the pipeline and the examples each load it again, and it may take gigabytes
    folder = local_copy(name, revision)
    return run_card(folder) if (folder / "README.md").is_file() else 0


def second_half(name: str, revision: str | None) -> int:
    tensors = compare_tensors(local_copy(name, revision), SAVED)
    outputs = load_and_run(str(SAVED), None)[2]
    for key, tensor in load_file(OUTPUTS).items():
        if not torch.equal(tensor, outputs[key]):
            raise Fault(f"the output {key} changes on loading and saving")
    return tensors


if __name__ == "__main__":
    half, name, revision = sys.argv[1:]
    report = Path(half).resolve()  # an example may change the working directory
    sys.modules["triptych"] = None  # type: ignore[assignment]  # makes importing our package fail
    try:
        result = str({"first": first_half, "second": second_half}[half](name, revision or None))
    except Exception as error:
        files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
        own = [f"{file.name}: " for file in files if "transformers_modules" in file.parts][-1:]
        result = str(error) if isinstance(error, Fault) else f"{''.join(own)}{type(error).__name__}: {error}"
    report.write_text(result, encoding="utf-8")
