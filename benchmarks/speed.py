"""Times us and each peer in turn, on the same weights, inputs and threads. Linux only, for the peak memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import byte_speed
import dpr_speed
import mimir_speed
import torch
from common import arguments, record

from triptych.decisions.presets import SMALL_ENCODER as GRANITE
from triptych.dpr.hardware import has_bfloat16
from triptych.retrieval.presets import SMALL_ENCODER as MINILM

PRECISIONS = ["float32", *["bfloat16"] * has_bfloat16(torch.device("cpu")), "int8"]
MIMIR_PARTS = {f"mimir-{part}": part for part in ("77", "4", "mixed", "padded")}
DPR_PARTS = {"dpr-minilm": (MINILM, 4), "dpr-granite": (GRANITE, 2)}  # the encoder, and the peer's batches a call

if __name__ == "__main__":
    given = arguments(
        __doc__,
        [*MIMIR_PARTS, *DPR_PARTS, "mixer", "byte-decoding", "byte-small", "byte-scoring"],
        peer="the Python of an environment with mimir-decisions",
        onnx="the Python of an environment with sentence-transformers and optimum-onnx, to list its int8 too",
    )
    if given.peer is None and MIMIR_PARTS.keys() & set(given.only):
        raise SystemExit("MIMIR's rows need --peer")
    rows: dict[str, Callable[[], dict[str, Any]]] = {
        "mixer": byte_speed.mixer,
        "byte-decoding": partial(byte_speed.decoding, PRECISIONS),
        "byte-small": partial(byte_speed.small_decoding, given.data),
        "byte-scoring": partial(byte_speed.scoring, given.data),
    }
    for name, part in MIMIR_PARTS.items():
        rows[name] = partial(mimir_speed.run, part, given.data, given.peer, PRECISIONS)
    for name, (encoder, batches) in DPR_PARTS.items():
        rows[name] = partial(dpr_speed.run, encoder, batches, given.data, given.onnx, PRECISIONS)
    for name in given.only:
        record(f"speed-{name}", rows[name]())
