"""A real `triptych serve` process on loopback."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx

# A process of its own has to pretend too.
PROGRAM = [sys.modules["pretend_gpu"].__file__] if "pretend_gpu" in sys.modules else ["-m", "triptych"]


def eventually(condition, seconds=90):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "it did not happen in time"
        time.sleep(0.05)
    return result


@contextmanager
def running_server(*arguments, **variables):
    with tempfile.TemporaryDirectory() as scratch:
        log, temporary = Path(scratch, "log"), Path(scratch, "temporary")
        temporary.mkdir()
        command = [sys.executable, *PROGRAM, "serve", "--port", "0", *map(str, arguments)]
        with log.open("w") as output:
            environment = os.environ | variables | {"TMPDIR": str(temporary)}
            process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)

        def alive():
            assert process.poll() is None, log.read_text()
            return True

        try:
            url = eventually(lambda: alive() and re.search(r"http://\S+(?=\n)", log.read_text()))[0]
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                eventually(lambda: alive() and http.get("/readyz").status_code == 200)
                yield SimpleNamespace(url=url, http=http, process=process, log=log, temporary=temporary)
        finally:
            process.kill()
            process.wait()
