"""No test here aims at another host: each raises the audit event by hand, or connects to a server of its own."""

import socket
import subprocess
import sys
from contextlib import suppress

import pytest
from loopback_only import guard


@pytest.mark.parametrize(
    ("event", "arguments"),
    [
        ("socket.connect", (None, ("192.0.2.1", 443))),
        ("socket.sendto", (None, ("2001:db8::1", 53, 0, 0))),
        ("socket.getaddrinfo", (b"hub.invalid", 443, 0, 0, 0)),
        ("socket.gethostbyname", ("hub.invalid",)),
    ],
)
def test_another_host_is_refused(event, arguments):
    with pytest.raises(RuntimeError, match="beyond loopback"):
        sys.audit(event, *arguments)
    assert event in guard.take_refusals()


def test_a_real_connection_is_refused_before_it_is_made(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
        server.setblocking(False)
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="beyond loopback"):
            patch.setattr(guard, "is_local", lambda _: False)
            client.connect(server.getsockname())
        assert "socket.connect" in guard.take_refusals()
        with pytest.raises(BlockingIOError):
            server.accept()
        client.connect(server.getsockname())


def test_a_test_fails_though_it_catches_the_error(request):
    def catch():
        with suppress(RuntimeError):
            sys.audit("socket.gethostbyname", "hub.invalid")

    call = pytest.CallInfo.from_call(catch, "call")
    report = request.node.ihook.pytest_runtest_makereport(item=request.node, call=call)
    assert report.failed and "hub.invalid" in report.longrepr


@pytest.mark.parametrize("flags", [[], ["-P", "-E"]])
def test_a_grandchild_with_an_empty_environment_is_watched(flags):
    grandchild = [sys.executable, *flags, "-c", "import sys; sys.audit('socket.gethostbyname', 'hub.invalid')"]
    child = f"import subprocess; subprocess.run({grandchild!r}, env={{}})"
    subprocess.run([sys.executable, *flags, "-c", child], env={}, capture_output=True, timeout=60)
    assert "hub.invalid" in guard.take_refusals()
