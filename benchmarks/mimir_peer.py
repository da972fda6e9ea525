"""Loads a release-size checkpoint of ours in the mimir-decisions package, and compares the two networks' outputs.

That package lives in an environment of its own: python benchmarks/mimir_peer.py PATH/TO/ITS/python
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import record
from safetensors.torch import save_file
from transformers import ModernBertConfig

from triptych.decisions.building import build
from triptych.mimir.processing_mimir import MimirProcessor

PEER = """
import sys, pathlib, numpy
from mimir.runtime.session import load_model, run
work = pathlib.Path(sys.argv[1])
model = load_model(work / "model.safetensors", work / "encoder_config.json", "cpu")
numpy.savez(work / "theirs.npz", **run(model, dict(numpy.load(work / "inputs.npz")), int(sys.argv[2])))
"""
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


@torch.no_grad()
def compare(python: str, work: Path) -> dict[str, float]:
    torch.manual_seed(0)
    model, tokenizer, _ = build("release")
    for parameter in model.head.parameters():  # so that the layers which start at zero take part
        parameter.add_(0.02 * torch.randn_like(parameter))
    inputs = MimirProcessor(tokenizer, model.config)([{"context": CONTEXT, "decision": one} for one in DECISIONS])
    save_file(model.state_dict(), work / "model.safetensors")
    encoder = {
        name: getattr(model.config, name)
        for name in ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
    }
    (work / "encoder_config.json").write_text(json.dumps(ModernBertConfig(**encoder).to_dict()))
    np.savez(work / "inputs.npz", **{name: tensor.numpy() for name, tensor in inputs.items()})
    subprocess.run([python, "-c", PEER, str(work), str(model.config.question_cap)], check=True, cwd=work)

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
