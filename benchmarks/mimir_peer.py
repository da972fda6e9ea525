"""Loads a release-size checkpoint of ours in the mimir-decisions package, and compares the two networks' outputs.

That package lives in an environment of its own: python benchmarks/mimir_peer.py PATH/TO/ITS/python
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import record
from transformers import ModernBertConfig

from triptych.decisions.presets import build
from triptych.hub.checkpoints import Checkpoint
from triptych.mimir.modeling_mimir import MimirModel
from triptych.mimir.processing_mimir import MimirProcessor

CONTEXT = {"passages": [{"text": "The parcel left on time."}], "state": {"kg": 2.5, "sent": "2026-03-04"}}
DECISIONS = [
    {"type": "choice", "question": "Which team?", "options": ["billing", "delivery", "account"]},
    {"type": "multi_choice", "question": "Which apply?", "options": ["late", "heavy", "lost"]},
    {"type": "verify", "claim": "It was late."},
    {"type": "yes_no", "question": "Heavy?"},
    {"type": "rank", "question": "Best carrier?", "candidates": ["post", "courier", "freight"]},
    {"type": "rate", "question": "How late?", "levels": ["not", "a bit", "very"]},
    {"type": "estimate", "question": "Cost?", "low": 0, "high": 50},
]


def ask_peer(python: str, action: str, work: Path, number: int) -> Any:
    words = [python, str(Path(__file__).with_name("mimir_peer_worker.py")), action, str(work), str(number)]
    return json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)


@torch.no_grad()
def write_release(work: Path) -> Checkpoint[MimirModel]:
    """A folder that both sides load."""
    torch.manual_seed(0)
    model, tokenizer, _ = checkpoint = build("release")
    for parameter in model.head.parameters():  # so that the layers which start at zero take part
        parameter.add_(0.02 * torch.randn_like(parameter))
    save_for_peer(model, work)
    tokenizer.save_pretrained(work)
    return checkpoint


def save_for_peer(model: MimirModel, work: Path) -> None:
    model.save_pretrained(work)
    sizes = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
    encoder = ModernBertConfig(**{name: getattr(model.config, name) for name in sizes})
    (work / "encoder_config.json").write_text(json.dumps(encoder.to_dict()))


@torch.no_grad()
def compare(python: str, work: Path) -> dict[str, float]:
    model, tokenizer, _ = write_release(work)
    inputs = MimirProcessor(tokenizer, model.config)([{"context": CONTEXT, "decision": one} for one in DECISIONS])
    np.savez(work / "inputs.npz", **{name: tensor.numpy() for name, tensor in inputs.items()})
    ask_peer(python, "outputs", work, model.config.question_cap)

    output, present = model(**inputs), inputs["candidate_present"].numpy()
    counted = {"utilities": present, "thresholds": present[:, 1:]}
    differences = {}
    for name, theirs in np.load(work / "theirs.npz").items():
        ours = output[name] if name == "workspace" else output[name][model.config.serving_step]
        differences[name] = float(np.abs(ours.numpy() - theirs)[counted.get(name, ...)].max())
    return differences


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the Python of an environment with mimir-decisions[local]==1.2.0")
    with tempfile.TemporaryDirectory() as scratch:
        record("mimir-peer", {"largest_difference": compare(parser.parse_args().python, Path(scratch))})
