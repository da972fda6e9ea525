"""Starting, keys, new versions of a folder, and stopping."""

import re
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from running_server import eventually, running_server
from support import edit_json, edit_weights, read_json

from triptych.decisions.decider import Decider
from triptych.retrieval.searching import Index
from triptych.server import connections
from triptych.server.serving import serve
from triptych.server.settings import Serving


@contextmanager
def asking_all_along(ask):
    stop, statuses = threading.Event(), set()

    def loop():
        while not stop.wait(0.01):
            statuses.add(ask().status_code)

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(loop)
        try:
            yield
        finally:
            stop.set()
        asking.result()
    assert statuses == {200}


def test_what_cannot_be_served_is_refused_at_once(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("TRIPTYCH_API_KEYS", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in [
            ([tiny["dpr"], "--host", "0.0.0.0"], "TRIPTYCH_API_KEYS"),
            ([tiny["dpr"], "--port", taken.getsockname()[1]], "another --host or --port"),
            ([tmp_path / "gone"], "no such folder"),
            ([tiny["byte-mamba"]], "not a MIMIR model, a DPR model or an index"),
            ([tiny["dpr"], tiny["dpr"]], "two folders are called dpr"),
        ]:
            status, _, error = cli("serve", *arguments)
            assert status == 1 and cause in error


@pytest.mark.slow
def test_a_folder_that_does_not_load_ends_the_start(cli, tiny, tmp_path):
    broken = shutil.copytree(tiny["mimir"], tmp_path / "broken")
    edit_weights(broken, lambda tensors: {name: own * float("nan") for name, own in tensors.items()})
    status, _, error = cli("serve", broken, "--port", 0)
    assert status == 1 and "not finite" in error


@pytest.mark.slow
def test_new_versions_arrive_without_a_failed_request_and_sigterm_finishes_the_work(folders, tmp_path):
    router, notes = (shutil.copytree(folders[name], tmp_path / name) for name in ("router", "notes"))
    with running_server(router, notes, TRIPTYCH_API_KEYS="one, two") as server:
        http = server.http
        for key in ("", "Bearer", "Bearer three", "Basic one"):
            assert http.get("/metrics", headers={"Authorization": key}).status_code == 401
        http.headers["Authorization"] = "Bearer two"

        def decide():
            return http.post("/v1/decide", json="xxx 1")

        def search():
            return http.post("/v1/search", json={"question": "zebra"})

        def found():
            return {hit["id"] for hit in search().json()["hits"]}

        with asking_all_along(decide), asking_all_along(search):
            first, whole = (
                decide().json(),
                {path: path.read_bytes() for path in (router / "model.safetensors", notes / "passages.sqlite")},
            )
            for path, content in whole.items():
                path.write_bytes(content[:1000])  # in place, as cp does it
            eventually(lambda: server.log.read_text().count("the old one still serves") == 2)
            # The other client's rows may share its batch, which changes the rounding.
            assert decide().json()["probabilities"] == pytest.approx(first["probabilities"], abs=1e-5)
            assert found() == set("abcd")
            assert 'triptych_stale{model="router"} 1' in http.get("/metrics").text

            for path, content in whole.items():
                path.write_bytes(content)
            tasks = read_json(router / "config.json")["tasks"]
            del tasks["team"]["calibration"]
            edit_json(router / "config.json", tasks=tasks)
            with Index(notes) as index:
                index.add({"id": "z", "text": "zebra"})
            eventually(lambda: decide().json()["status"] == "uncalibrated" and "z" in found())
        eventually(lambda: len(list(server.temporary.glob("triptych-*"))) == 1)

        with ThreadPoolExecutor(1) as pool:
            long = pool.submit(http.post, "/v1/decide", json=["xxx " * 25] * 1024)
            eventually(lambda: 'triptych_waiting_rows{model="router"} 64' in http.get("/metrics").text)
            server.process.send_signal(signal.SIGTERM)
            assert len(long.result().json()) == 1024
        assert server.process.wait(30) == 0 and not list(server.temporary.glob("triptych-*"))


@pytest.mark.slow
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_it(folders):
    with running_server(folders["router"], "--queue", 8) as server:
        body = ("[" + ",".join([f'"{"xxx " * 400}"'] * 1024) + "]").encode()
        with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as leaving:
            leaving.sendall(
                b"POST /v1/decide HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body) + body
            )
            eventually(lambda: 'triptych_waiting_rows{model="router"} 64' in server.http.get("/metrics").text)
            refused = server.http.post("/v1/decide", json="xxx")
            assert refused.status_code == 429 and int(refused.headers["Retry-After"]) >= 1
        eventually(lambda: server.http.post("/v1/decide", json="xxx").is_success)
        lines = server.http.get("/metrics").text.splitlines()
        (rows,) = (float(line.split()[-1]) for line in lines if line.startswith("triptych_rows_total"))
        assert rows < 1024


@pytest.mark.slow
def test_one_thread_decides_while_another_is_inside_the_model(folders):
    decider, inside, may_end = Decider(folders["router"]), threading.Event(), threading.Event()

    def answer(text):
        return decider.answer([decider.prepare(text)[0]])

    def hold_the_first(*_):
        if not inside.is_set():
            inside.set()
            assert may_end.wait(9)

    alone = answer("xxx 1"), answer("ooo 2")
    decider._pipeline.model.encoder.final_norm.register_forward_hook(hold_the_first)
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(answer, "xxx 1")
        assert inside.wait(9)
        other = answer("ooo 2")
        may_end.set()
        assert (held.result(), other) == alone and other[0]["status"] == "decided"


def is_closed(connection, seconds):
    connection.settimeout(seconds)
    try:
        return not connection.recv(1)
    except OSError as error:
        return not isinstance(error, TimeoutError)


@pytest.mark.slow
def test_silent_clients_lock_nobody_out_and_ctrl_c_needs_no_interruptible_wait(folders, monkeypatch, caplog):
    monkeypatch.setattr(connections, "MOST_CONNECTIONS", 20)
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.7)
    caplog.set_level("INFO", "triptych")
    post = b"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"

    def clients(stack):
        eventually(lambda: "Serving the" in caplog.text)
        port = int(re.search(r"127.0.0.1:(\d+)", caplog.text)[1])

        def sending(start):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.sendall(start)
            return connection

        without_bodies = [sending(post) for _ in range(40)]
        assert httpx.get(f"http://127.0.0.1:{port}/healthz", trust_env=False).is_success
        assert is_closed(without_bodies[0], 5) and not is_closed(without_bodies[-1], 0.01)
        assert all(is_closed(one, 5) for one in [sending(b""), sending(post[:20])])
        for _ in range(30):
            assert sending(b"not HTTP\r\n\r\n").recv(12) == b"HTTP/1.1 400"

    def run_clients():
        try:
            with ExitStack() as stack:
                clients(stack)
        finally:  # as on Windows, the signal reaches another thread than the main one, and interrupts nothing
            signal.raise_signal(signal.SIGINT)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_clients)
        serve([folders["retriever"]], Serving(port=0))
    running.result()
    assert "Invalid HTTP" not in caplog.text
