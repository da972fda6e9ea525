"""Times contestants in turn, each in a fresh process so that its peak memory is its own."""

import re
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

Timing = dict[str, Any]


def time_calls(call: Callable[[Any], object], items: Iterable[Any]) -> Timing:
    """The first item is the cold call."""
    seconds = []
    for item in items:
        started = time.perf_counter()
        call(item)
        seconds.append(time.perf_counter() - started)
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]  # getrusage counts the parent's too
    return {"cold_seconds": seconds[0], "seconds": seconds[1:], "peak_mb": round(int(peak) / 1024)}


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compared(timings: dict[str, Timing]) -> dict[str, Any]:
    """The first is the peer. `times_faster` is the least, the median and the greatest ratio, call by call."""
    peer, figures = next(iter(timings.values()))["seconds"], {}
    for name, timing in timings.items():
        ratios = [theirs / ours for theirs, ours in zip(peer, timing["seconds"], strict=True)]
        figures[name] = {
            "times_faster": " / ".join(f"{pick(ratios):.2f}" for pick in (min, statistics.median, max)),
            "times_faster_in_all": round(sum(peer) / sum(timing["seconds"]), 2),
            "seconds": round(statistics.median(timing["seconds"]), 4),
            "cold_seconds": round(timing["cold_seconds"], 4),
            "peak_mb": timing["peak_mb"],
        }
    return figures
