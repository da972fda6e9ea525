"""Logs of real programs: two good runs and a failed one of each. The projects that they work on are model-written.

Each run has a temporary folder of its own, and the later ones have one more source file, as after a commit.
"""

import json
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

RUNS = ("good", "again", "failed")
PARTS = "parser lexer table queue cache router session token stream buffer matrix logger signal ledger"
C_FILES = """for p in $PARTS; do echo "int $p(int x) { return x + 1; }" > src_$p.c; done
echo 'int main(void) { return 0; }' > main.c; [ $FAILS ] && echo 'int cache(int x) { return y; }' > src_cache.c
"""
# In each script, PARTS names the source files, and FAILS is set for the failed run.
CHOOSING = {
    "pip": '"$PYTHON" -m pip install --target site requests click ${FAILS:+idna==0.0.99}',
    "git": """git init -b main first; cd first; git config user.name Someone; git config user.email someone@example.org
for p in $PARTS; do seq $RANDOM > $p.txt; git add .; git commit -m "Add the $p"; done; cd ..
git clone --progress "file://$PWD/first" second; cd second; git checkout -b work origin/main${FAILS:+line} && git gc""",
    "make": C_FILES
    + r"""printf 'app: $(patsubst %%.c,%%.o,$(wildcard *.c))\n\tgcc -o $@ $^\n' > Makefile; make -w -j2 CFLAGS=-Wall""",
    "pytest": r"""for p in $PARTS; do printf "def test_$p():\n    assert len('$p') > 2\n" > test_$p.py; done
[ $FAILS ] && echo "    assert {}['size']" >> test_cache.py
PYTEST_ADDOPTS= PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$PYTHON" -m pytest -v --durations 3""",
}
HELD_OUT = {
    "cmake": C_FILES
    + r"""printf 'cmake_minimum_required(VERSION 3.10)\nproject(app C)\nfile(GLOB own *.c)\nadd_executable(app ${own})
enable_testing()\nadd_test(NAME runs COMMAND app)\n' > CMakeLists.txt
cmake -B build && cmake --build build -j2 -v && ctest --test-dir build""",
    "cargo": """cargo init --lib --name app --vcs none
for p in $PARTS; do echo "#[test] fn $p() { assert_eq!(1, 1); }" >> src/lib.rs; done
[ $FAILS ] && echo '#[test] fn sums() { assert_eq!(1 + 1, 3); }' >> src/lib.rs; cargo test --offline -v""",
    "node": """for p in $PARTS; do echo "require('node:test')('$p works', () => {});" >> app.test.js; done
[ $FAILS ] && echo "require('node:test')('sums', () => { null.size });" >> app.test.js; node --test""",
    "unittest": r"""for p in $PARTS; do printf "import unittest\nclass T(unittest.TestCase):
    def test_$p(self):\n        pass\n" > test_$p.py; done
[ $FAILS ] && echo "        self.assertEqual(2, 3)" >> test_cache.py; "$PYTHON" -m unittest -v""",
    "java": """for p in $PARTS; do echo "System.out.println(\\"$p is ready\\");"; done > body
echo "class App { public static void main(String[] a) { $(cat body) ${FAILS:+a[1].length();} } }" > App.java
java -Xlog:gc*:stdout:time,level,tags -Xmn2m App.java""",
}
NGINX = """daemon off; pid nginx.pid; error_log error.log; events {}
http { client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
  log_format plain '$remote_addr - - [$time_local] '
    '"$request" $status $body_bytes_sent "$http_user_agent" $request_time';
  log_format json escape=json '{"time":"$time_iso8601","request":"$request","status":$status,'
    '"bytes":$body_bytes_sent,"agent":"$http_user_agent","request_time":"$request_time"}';
  server { listen 127.0.0.1:%d; access_log plain.log plain; access_log json.log json;
    location / { proxy_pass http://127.0.0.1:%d; } } }"""
ROUTES = ("/api/orders/{}", "/api/users/{}", "/api/search?page={}", "/health", "/static/app.js", "/login")
AGENTS = ("curl/8.5.0", "python-requests/2.32.3", "Mozilla/5.0 (X11; Linux x86_64) Firefox/128.0")
DAYS = ("good", "again", "stray", "outage", "slow")
REQUESTS, CLIENTS = 2000, 20


def run_program(script: str, run: str, log: Path) -> None:
    parts = PARTS + " archive" * (run != "good")
    settings = f"PYTHON='{sys.executable}'; PARTS='{parts}'; FAILS={'yes' * (run == 'failed')}\n"
    with tempfile.TemporaryDirectory() as folder, log.open("wb") as file:
        subprocess.run(["bash", "-c", settings + script], cwd=folder, stdout=file, stderr=file, check=False)


class _Backend(BaseHTTPRequestHandler):
    """It answers with the status that the client asks for, and as late."""

    def do_GET(self) -> None:
        status, seconds = json.loads(self.headers["Wanted"])
        time.sleep(seconds)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(b"x" * (random.randrange(200, 900) if status == 200 else 21))

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def _nginx(folder: Path) -> Iterator[int]:
    with ThreadingHTTPServer(("127.0.0.1", 0), _Backend) as backend:
        backend.socket.listen(CLIENTS)
        threading.Thread(target=backend.serve_forever, daemon=True).start()
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        (folder / "nginx.conf").write_text(NGINX % (port, backend.server_port))
        with subprocess.Popen(["nginx", "-p", folder, "-e", "error.log", "-c", "nginx.conf"]) as nginx:
            while nginx.poll() is None and not (folder / "nginx.pid").exists():
                time.sleep(0.05)
            try:
                yield port
            finally:
                nginx.terminate()
                backend.shutdown()


def run_nginx(day: str, logs: Path) -> None:
    """`stray` has one status of 500, `outage` has 31% of them, and in `slow` one route takes 2 seconds."""

    def client(port: int, number: int) -> None:
        draw = random.Random(f"{day} {number}")
        for turn in range(REQUESTS // CLIENTS):
            route = draw.choice(ROUTES)
            fails = (day == "outage" and 40 <= turn < 71) or (day, number, turn) == ("stray", 0, 50)
            seconds = 2 if day == "slow" and route == ROUTES[2] else draw.uniform(0.02, 0.04)
            headers = {"User-Agent": draw.choice(AGENTS), "Wanted": json.dumps([500 if fails else 200, seconds])}
            connection = HTTPConnection("127.0.0.1", port)
            connection.request("GET", route.format(draw.randrange(5000)), headers=headers)
            connection.getresponse().read()

    with tempfile.TemporaryDirectory() as folder:
        with _nginx(Path(folder)) as port:
            clients = [threading.Thread(target=client, args=(port, number)) for number in range(CLIENTS)]
            for step in (threading.Thread.start, threading.Thread.join):
                for thread in clients:
                    step(thread)
        for form in ("plain", "json"):
            (logs / f"nginx-{form}.{day}.log").write_bytes(Path(folder, f"{form}.log").read_bytes())


def make_logs(logs: Path) -> None:
    """Writes each `PROGRAM.RUN.log` that is not there yet."""
    logs.mkdir(parents=True, exist_ok=True)
    for program, script in (CHOOSING | HELD_OUT).items():
        for run in RUNS:
            if not (log := logs / f"{program}.{run}.log").exists():
                run_program(script, run, log)
    for day in DAYS:
        if not (logs / f"nginx-json.{day}.log").exists():
            run_nginx(day, logs)
