"""Starting, keys, new versions of a folder, and stopping."""

import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from running_server import eventually, running_server
from support import edit_json, edit_weights, read_json

from triptych.retrieval.searching import Index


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
            assert decide().json() == first and found() == set("abcd")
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
            long = pool.submit(http.post, "/v1/decide", json=["xxx " * 100] * 1024)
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
