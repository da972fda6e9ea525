"""Times us and each peer in turn, on the same weights, inputs and threads. Linux only, for the peak memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import byte_speed
import dpr_speed
import mimir_speed
import router_speed
from common import SETTINGS, arguments, record

MIMIR_PARTS = {f"mimir-{part}": part for part in ("77", "4", "mixed", "padded")}
DPR_PARTS = [f"dpr-{name}{part}" for name in dpr_speed.BATCHES_A_CALL for part in ("", "-query", "-quality")]
ROUTER_PARTS = ["router-batches", "router-singly", "router-quality"]
BYTE_PARTS = ["mixer", "byte-decoding", "byte-small", "byte-scoring"]

if __name__ == "__main__":
    given = arguments(
        __doc__,
        [*MIMIR_PARTS, *ROUTER_PARTS, *DPR_PARTS, *BYTE_PARTS],
        ours="words such as int8 or openvino, joined by commas: only our settings that have one of them are timed",
        peer="the Python of an environment with mimir-decisions",
        onnx="the Python of an environment with sentence-transformers' ONNX and OpenVINO extras, to list their int8",
    )
    if given.peer is None and MIMIR_PARTS.keys() & set(given.only):
        raise SystemExit("MIMIR's rows need --peer")
    if given.ours:
        SETTINGS[:] = [setting for setting in SETTINGS if set(setting) & set(given.ours.split(","))]
    rows: dict[str, Callable[[], dict[str, Any]]] = {
        "router-batches": partial(router_speed.stream, False, given.data),
        "router-singly": partial(router_speed.stream, True, given.data),
        "router-quality": partial(router_speed.quality, given.data),
        "mixer": byte_speed.mixer,
        "byte-decoding": byte_speed.decoding,
        "byte-small": partial(byte_speed.small_decoding, given.data),
        "byte-scoring": partial(byte_speed.scoring, given.data),
    }
    for name, part in MIMIR_PARTS.items():
        rows[name] = partial(mimir_speed.run, part, given.data, given.peer)
    for name in dpr_speed.BATCHES_A_CALL:
        rows[f"dpr-{name}"] = partial(dpr_speed.encoding, name, "passage", given.data, given.onnx)
        rows[f"dpr-{name}-query"] = partial(dpr_speed.encoding, name, "question", given.data, given.onnx)
        rows[f"dpr-{name}-quality"] = partial(dpr_speed.quality, name, given.data)
    for name in given.only:
        record(f"speed-{name}", rows[name]())
