"""`triptych serve` with the Banking77 router: its throughput, what it adds to one call, and ten minutes of overload.

Run those parts with OMP_NUM_THREADS=1, so that the server has one core and its clients another. The part `waiting` has
the default models, and times short requests while long ones run. `idle` opens connections that send nothing.
`--earlier PYTHON` names an interpreter that has another release, which `releases` and `idle` compare with this one.
"""

import asyncio
import http.client
import json
import os
import random
import re
import resource
import select
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
from common import RUNS, arguments, record
from fastapi import FastAPI
from mimir_labels import QUICK, as_table, rows_of, trained

from triptych.decisions.folder.cache import default_model
from triptych.decisions.serving import decide, load_pipeline
from triptych.retrieval import user_cache

CLIENTS, ROUNDS, SOAK_SECONDS = 32, 3, 600
MALFORMED = [b"{", b'{"context": 3}', b'""', b"[" * 999, b'{"context": "a", "task": "none"}', b'"\xff"']
OVERSIZED = b" " * 3 * 2**20


def plain_app() -> FastAPI:
    """What a team would write for itself. FastAPI runs the first handler in threads, and the second in its loop."""
    app, pipeline = FastAPI(), load_pipeline(os.environ["MODEL"])

    @app.post("/threads")
    def in_threads(request: dict[str, Any]) -> Any:
        return pipeline(request, max_evidence=5)

    @app.post("/loop")
    async def in_the_loop(request: dict[str, Any]) -> Any:
        return pipeline(request, max_evidence=5)

    app.get("/readyz")(lambda: {})
    return app


@contextmanager
def started(model: Path, is_plain: bool = False, python: str = sys.executable, **how: Any) -> Iterator[tuple[int, int]]:
    """The server's port and process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    plain = ["uvicorn", "--factory", "serving:plain_app", "--app-dir", str(Path(__file__).parent), "--no-access-log"]
    command = [python, "-m", *(plain if is_plain else ["triptych", "serve", str(model)]), "--port", str(port)]
    with subprocess.Popen(command, env=os.environ | {"MODEL": str(model)}, **how) as process:
        try:
            while process.poll() is None:
                time.sleep(0.2)
                with suppress(OSError):
                    connection = http.client.HTTPConnection("127.0.0.1", port)
                    connection.request("GET", "/readyz")
                    if connection.getresponse().status == 200:
                        break
            yield port, process.pid
        finally:
            process.terminate()


def on_a_file(model: Path, texts: Sequence[str]) -> float:
    """Rows a second, once the model is loaded and has answered its first group of rows."""
    results = decide(model, as_table("served", [[text] for text in [*texts[:256], *texts]], ["text"]))
    for _ in range(256):
        next(results)
    start = time.perf_counter()
    return len([json.dumps(result) for result in results]) / (time.perf_counter() - start)


async def with_clients(url: str, texts: Sequence[str]) -> float:
    """Rows a second. Each client sends one row, and its next when that is answered."""
    waiting = iter(texts)

    async def client(session: aiohttp.ClientSession) -> None:
        for text in waiting:
            async with session.post(url, json={"text": text}) as response:
                await response.json()

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        start = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
        return len(texts) / (time.perf_counter() - start)


def throughput(model: Path, texts: Sequence[str]) -> dict[str, Any]:
    with started(model) as (ours, _), started(model, is_plain=True) as (plain, _):
        routes = {"ours": f"{ours}/v1/decide", "plain, threads": f"{plain}/threads", "plain, loop": f"{plain}/loop"}
        rates: dict[str, list[float]] = {name: [] for name in ["file", *routes]}
        for number in range(ROUNDS):
            some = texts[number::ROUNDS]
            rates["file"].append(on_a_file(model, some))
            for name, route in routes.items():
                asked = some if name == "ours" else some[:200]  # the plain ones answer row by row, so fewer will do
                rates[name].append(asyncio.run(with_clients(f"http://127.0.0.1:{route}", asked)))
    usual = {name: statistics.median(own) for name, own in rates.items()}
    return {
        "rows_a_second": {name: [round(rate, 1) for rate in own] for name, own in rates.items()},
        "share_of_file": round(usual["ours"] / usual["file"], 2),
        "times_plain": round(usual["ours"] / max(usual["plain, threads"], usual["plain, loop"]), 2),
    }


def router_of(python: str, rows: Path) -> Path:
    """An earlier release cannot open a later one's model, so the oldest trains it."""
    model = RUNS / "banking77-of-the-oldest"
    if not model.exists():
        train = ["-m", "triptych", "mimir", "train", str(rows), "--label", "category", "--quick", "--out", str(model)]
        subprocess.run([python, *train], check=True)
    return model


def releases(model: Path, pythons: dict[str, str], texts: Sequence[str]) -> dict[str, Any]:
    """Rows a second, in turns."""
    rates: dict[str, list[float]] = {name: [] for name in pythons}
    with ExitStack() as stack:
        ports = {name: stack.enter_context(started(model, python=python))[0] for name, python in pythons.items()}
        for first in range(0, 2000, 400):
            for name, port in ports.items():
                url = f"http://127.0.0.1:{port}/v1/decide"
                rates[name].append(round(asyncio.run(with_clients(url, texts[first : first + 400])), 1))
    return {name: {"turns": own, "median": statistics.median(own)} for name, own in rates.items()}


def idle(model: Path, python: str, text: str) -> dict[str, Any]:
    """The server may have 1,024 open files, as is usual on Linux. Each step adds connections that send nothing."""
    log, figures = RUNS / "idle.log", dict[str, Any]()
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with log.open("w") as file, started(model, python=python, stderr=file) as (port, pid), ExitStack() as silent:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (1024, 1024))
        for opened, total in ((0, 1000), (1000, 1100)):
            for _ in range(total - opened):
                silent.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection, start = http.client.HTTPConnection("127.0.0.1", port, timeout=3), time.perf_counter()
            seconds = None  # if there is no answer
            with suppress(TimeoutError):
                connection.request("POST", "/v1/decide", json.dumps(text).encode())
                assert "answer" in json.load(connection.getresponse())
                seconds = round(time.perf_counter() - start, 2)
            files = len(os.listdir(f"/proc/{pid}/fd"))
            figures[str(total)] = {"answer_seconds": seconds, "open_files": files, "log_bytes": log.stat().st_size}
    return figures


def latency(model: Path, texts: Sequence[str]) -> dict[str, float]:
    """The two take turns, twenty rows at a time."""
    pipeline, seconds = load_pipeline(model), {"in_process": list[float](), "served": []}
    with started(model) as (port, _):
        connection = http.client.HTTPConnection("127.0.0.1", port)

        def served(text: str) -> object:
            connection.request("POST", "/v1/decide", json.dumps(text).encode())
            return json.load(connection.getresponse())["answer"]

        for first in range(0, 600, 20):
            for name, call in (("in_process", lambda text: pipeline(text, max_evidence=5)), ("served", served)):
                for text in texts[first : first + 20]:
                    start = time.perf_counter()
                    call(text)
                    seconds[name].append(time.perf_counter() - start)
    seconds["added"] = [theirs - own for own, theirs in zip(*seconds.values())]
    return {f"{name}_ms": round(1000 * statistics.median(own), 2) for name, own in seconds.items()}


async def overload(
    port: int, pid: int, folder: Path, models: Sequence[Path], expected: dict[str, Any]
) -> dict[str, Any]:
    """Requests arrive by the clock, whether or not earlier ones are answered. One in twenty is bad."""
    url, texts, draw, outcomes = f"http://127.0.0.1:{port}", list(expected), random.Random(0), Counter[str]()
    rate, probes, memory = 2 * await with_clients(f"{url}/v1/decide", texts), list[float](), list[int]()

    async def ask(number: int) -> None:
        text, kind = draw.choice(texts), draw.random()
        good = json.dumps({"id": number, "text": text}).encode()
        body = OVERSIZED if kind < 0.005 else draw.choice(MALFORMED) if kind < 0.05 else good
        try:
            async with session.post(f"{url}/v1/decide", data=body) as response:
                given = await response.json()
        except (aiohttp.ClientError, TimeoutError) as error:
            outcomes[f"failed: {type(error).__name__}"] += 1
            return
        outcome = f"{'good' if body is good else 'bad'} request: {response.status}"
        if response.status == 200:
            fits = [a == given["answer"] and abs(c - given["confidence"]) < 1e-3 for a, c in expected[text]]
            outcome = f"right, by model {fits.index(True) + 1}" if any(fits) and given["id"] == number else "wrong"
        outcomes[outcome] += 1

    async def observe() -> None:
        while True:
            for route in ("healthz", "readyz"):
                start = time.perf_counter()
                async with session.get(f"{url}/{route}", raise_for_status=True):
                    probes.append(time.perf_counter() - start)
            memory.append(int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) // 1024)
            await asyncio.sleep(0.5)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        observing, start, total = asyncio.create_task(observe()), time.perf_counter(), round(rate * SOAK_SECONDS)
        async with asyncio.TaskGroup() as group:
            for number in range(total):
                await asyncio.sleep(start + number / rate - time.perf_counter())
                group.create_task(ask(number))
                if number in (total // 3, 2 * total // 3):
                    replace(folder, models[number == total // 3])
        assert not observing.done(), observing.exception()
        observing.cancel()
    tenth = len(memory) // 10
    return {
        "requests_a_second": round(rate),
        "outcomes": dict(sorted(outcomes.items())),
        "slowest_probe_seconds": round(max(probes), 2),
        "mb_by_minute": [statistics.median_low(memory[n * tenth : (n + 1) * tenth]) for n in range(10)],
        "peak_mb": max(memory),
    }


def replace(folder: Path, model: Path) -> None:
    """In the roughest way: cp writes over the files that are being served."""
    subprocess.Popen(["cp", "-r", f"{model}/.", folder])


def soak(models: Sequence[Path], texts: Sequence[str]) -> dict[str, Any]:
    answers = [[(own["answer"], own["confidence"]) for own in load_pipeline(m)(texts)] for m in models]  # type: ignore
    folder = Path(shutil.copytree(models[0], RUNS / "served", dirs_exist_ok=True))
    with started(folder) as (port, pid):
        return asyncio.run(overload(port, pid, folder, models, dict(zip(texts, zip(*answers)))))


def behind_long_ones(model: Path, route: str, short: object, long: dict[str, object]) -> dict[str, float]:
    """The slowest of five seconds of short requests: alone, and after each long one has joined those that still run."""
    slowest, held = {}, []
    with started(model) as (port, pid):
        connection = http.client.HTTPConnection("127.0.0.1", port)

        def seconds() -> float:
            start = time.perf_counter()
            connection.request("POST", route, json.dumps(short).encode())
            assert "error" not in json.load(connection.getresponse())
            return time.perf_counter() - start

        seconds()
        for name, body in {"alone": None, **long}.items():
            if body is not None:
                held.append(http.client.HTTPConnection("127.0.0.1", port))
                held[-1].request("POST", route, json.dumps(body).encode())
            end, times = time.perf_counter() + (5 if held else 1), list[float]()
            while time.perf_counter() < end:
                times.append(seconds())
            slowest[name] = round(max(times), 2)
            assert not held or not select.select([held[-1].sock], [], [], 0)[0], f"{name} has ended too soon"
        os.kill(pid, signal.SIGKILL)  # it would finish the long ones first
    return slowest


def waiting(texts: Sequence[str], labels: Sequence[str]) -> dict[str, Any]:
    def asking(context: str, kind: str = "choice", options: int = 4) -> dict[str, object]:
        return {"context": context, "decision": {"type": kind, "question": "Which?", "options": labels[:options]}}

    words = [word for text in texts for word in text.lower().split() if word.isalpha()]
    usual = dict(Counter(words).most_common(100))  # each is one token, so that the context is within the limit
    decisions: dict[str, object] = {
        "a context of 32,000 words": asking(" ".join(([word for word in words if word in usual] * 2)[:32_000])),
        "and a multi_choice of 16 options": asking(" ".join(words[:250]), "multi_choice", 16),
        "and a list of 30 requests": [asking(text) for text in texts[:30]],
    }
    embeddings: dict[str, object] = {"200 long texts": {"input": [" ".join(words[:1500])] * 200, "truncate": True}}
    return {
        "decide": behind_long_ones(default_model(), "/v1/decide", asking(texts[0]), decisions),
        "embed": behind_long_ones(user_cache.default_model(), "/v1/embeddings", {"input": texts[0]}, embeddings),
    }


def main() -> None:
    parts = ["throughput", "latency", "soak", "waiting", "releases", "idle"]
    given = arguments(__doc__, parts, earlier="an interpreter that has an earlier release")
    texts = [text for text, _ in rows_of(given.data, "banking77", "test")]
    random.Random(0).shuffle(texts)

    def router(split: str) -> Path:
        rows = as_table(f"banking77-{split}", rows_of(given.data, "banking77", split))
        return trained(f"banking77-{split}-quick", rows, recipe=QUICK)[0]

    if "throughput" in given.only:
        record("serving-throughput", throughput(router("train_5"), texts))
    if "latency" in given.only:
        record("serving-latency", latency(router("train_5"), texts))
    if "soak" in given.only:
        record("serving-soak", soak([router("train_5"), router("train_10")], texts[:1000]))
    if "waiting" in given.only:
        labels = sorted({label for _, label in rows_of(given.data, "banking77", "test")})
        record("serving-waiting", waiting(texts, labels))
    pythons = ({"earlier": given.earlier} if given.earlier else {}) | {"ours": sys.executable}
    few_rows = as_table("banking77-train_5", rows_of(given.data, "banking77", "train_5"))
    oldest = partial(router_of, given.earlier or sys.executable, few_rows)
    if "releases" in given.only:
        record("serving-releases", releases(oldest(), pythons, texts))
    if "idle" in given.only:
        record("serving-idle", {name: idle(oldest(), python, texts[0]) for name, python in pythons.items()})


if __name__ == "__main__":
    main()
