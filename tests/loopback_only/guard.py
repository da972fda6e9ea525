"""Refuses every connection and name look-up beyond loopback, before anything is sent, and notes it in a file.

It listens to Python's audit events, so it does not see a socket that a compiled library opens by itself.
"""

import atexit
import ipaddress
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

REFUSALS = "TRIPTYCH_TEST_REFUSALS"  # the variable that names that file
SENDING = ("socket.connect", "socket.sendto", "socket.sendmsg")
LOOKING_UP = ("socket.getaddrinfo", "socket.gethostbyname")


def is_local(host):
    host = os.fsdecode(host or "localhost")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host in ("localhost", socket.gethostname())
    return address.is_unspecified or (getattr(address, "ipv4_mapped", None) or address).is_loopback


def watch_this_process():
    inherited, start = os.environ[REFUSALS], subprocess.Popen.__init__

    def refusals():
        """A worker of xdist is watched from its start, as its parent's child, and then names a file of its own."""
        return os.environ.get(REFUSALS, inherited)

    def refuse_other_hosts(event, arguments):
        if event in SENDING and isinstance(arguments[1], tuple):  # a Unix socket's address is a path
            host = arguments[1][0]
        elif event in LOOKING_UP:
            host = arguments[0]
        else:
            return
        if isinstance(host, str | bytes) and not is_local(host):
            message = f"{event} to {host}, which is beyond loopback"
            with open(refusals(), "a", encoding="utf-8") as file:
                print(message, file=file)
            raise RuntimeError(message)  # an OSError would be retried

    def start_watched(self, args, *others, env=None, **settings):
        """Also where the caller gives an environment of its own, or passes -E to hide PYTHONPATH."""
        env = {**(os.environ if env is None else env), REFUSALS: refusals()}
        if isinstance(args, list) and args[0] == sys.executable and "-E" in args[1:3]:
            env = {name: value for name, value in env.items() if not name.startswith("PYTHON")}
            args = [word for word in args[:3] if word != "-E"] + args[3:]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), env.get("PYTHONPATH")]))
        start(self, args, *others, env=env, **settings)

    sys.addaudithook(refuse_other_hosts)
    subprocess.Popen.__init__ = start_watched


def watch_this_test_run():
    """Each pytest process has a file of its own, so that a refusal fails the test that caused it."""
    descriptor, os.environ[REFUSALS] = tempfile.mkstemp(prefix="triptych-refusals-")
    os.close(descriptor)
    atexit.register(os.unlink, os.environ[REFUSALS])
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]  # a proxy on loopback would carry a request further
    watch_this_process()


def take_refusals():
    path = Path(os.environ[REFUSALS])
    if refused := path.read_text(encoding="utf-8"):
        path.write_text("")
    return refused
