"""What the benchmarks share: where data and results live, and the machine's name."""

import argparse
import json
import logging
import platform
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

from triptych.dpr.extra_precision import has_bfloat16

RUNS = Path(__file__).resolve().parent / "runs"
LOWER_PRECISIONS = ("bfloat16", "int8")
PRECISIONS = ["float32", *["bfloat16"] * has_bfloat16(torch.device("cpu")), "int8"]  # those that are worth timing here


class Setting(NamedTuple):
    backend: str
    precision: str

    @property
    def label(self) -> str:
        return f"ours {self.backend} {self.precision}"


SETTINGS = [*(Setting("torch", name) for name in PRECISIONS), Setting("onnx", "int8"), Setting("openvino", "int8")]


def arguments(description: str | None, parts: list[str], **flags: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder with the data sets; see docs/measurements.md")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    for name, explanation in flags.items():
        parser.add_argument(f"--{name}", help=explanation)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("triptych").setLevel(logging.INFO)
    (RUNS / "data").mkdir(parents=True, exist_ok=True)
    return parser.parse_args()


def machine() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def record(name: str, figures: dict[str, Any]) -> None:
    """Prints a result, and keeps it beside the models."""
    text = json.dumps({"benchmark": name, "machine": machine()} | figures, indent=2)
    RUNS.mkdir(exist_ok=True)
    (RUNS / f"{name}.json").write_text(text + "\n")
    print(text, flush=True)
