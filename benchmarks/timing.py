"""Times contestants, each in a process of its own so that its peak memory is its own."""

import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

Timing = dict[str, Any]


def peak_mb() -> int:
    """getrusage would count the parent's memory too."""
    return round(int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024)


def time_calls(call: Callable[[Any], object], items: Iterable[Any]) -> Timing:
    """The first item is the cold call."""
    seconds = []
    for item in items:
        started = time.perf_counter()
        call(item)
        seconds.append(time.perf_counter() - started)
    return {"cold_seconds": seconds[0], "seconds": seconds[1:], "peak_mb": peak_mb()}


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


class Contestant(NamedTuple):
    """What contestant.py is to run."""

    module: str
    function: str
    arguments: Sequence[object]
    python: str = sys.executable
    items: Sequence[object] | None = None  # its own form of the race's items, if it needs one


def race(contestants: Mapping[str, Contestant], items: Sequence[object]) -> dict[str, Timing]:
    """They take turns at each item, so that a machine whose speed drifts slows them all alike. The first is cold."""

    def reply(name: str) -> str:
        if not (line := processes[name].stdout.readline()):
            raise SystemExit(f"{name} has failed")
        return line

    processes: dict[str, Any] = {}
    results: dict[str, list[list[float]]] = {name: [] for name in contestants}
    with ExitStack() as stack:
        for name, (module, function, arguments, python, _) in contestants.items():
            words = [python, str(Path(__file__).with_name("contestant.py")), module, function, json.dumps(arguments)]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            processes[name] = stack.enter_context(subprocess.Popen(words, **pipes))
        for name in contestants:
            reply(name)
        for number in range(len(items)):
            for name, contestant in contestants.items():
                print(json.dumps((contestant.items or items)[number]), file=processes[name].stdin)
                results[name].append(json.loads(reply(name)))
    return {
        name: {"cold_seconds": own[0][0], "seconds": [seconds for seconds, _ in own[1:]], "peak_mb": own[-1][1]}
        for name, own in results.items()
    }


def compared(timings: dict[str, Timing]) -> dict[str, Any]:
    """The first is the peer. `times_faster` is over all the warm calls together, and `range` is call by call."""
    peer, figures = next(iter(timings.values()))["seconds"], {}
    for name, timing in timings.items():
        ratios = [theirs / ours for theirs, ours in zip(peer, timing["seconds"], strict=True)]
        figures[name] = {
            "times_faster": round(sum(peer) / sum(timing["seconds"]), 2),
            "range": f"{min(ratios):.2f} to {max(ratios):.2f}",
            "seconds": round(statistics.mean(timing["seconds"]), 4),
            "cold_seconds": round(timing["cold_seconds"], 4),
            "peak_mb": timing["peak_mb"],
        }
    return figures
