"""Runs the HTTP server from start to end: listens, loads the folders, follows their changes, and stops cleanly."""

import gc
import logging
import os
import signal
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from ipaddress import ip_address

import uvicorn

from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.options import OPEN_PLACEMENT, Placement
from triptych.server.connections import ACCEPTED_AT_ONCE, KEEP_ALIVE_SECONDS, Connection
from triptych.server.guard import Guard
from triptych.server.metrics import Metrics
from triptych.server.routes import build_app
from triptych.server.served import served_folders
from triptych.server.settings import KEYS_VARIABLE, SERVING_DEFAULTS, Serving

BACKLOG = 2048  # how many connections the system may hold until they are accepted

logger = logging.getLogger(__name__)


def _listen(host: str, port: int, has_keys: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, *_, address = found[0]
        if not has_keys and not ip_address(address[0]).is_loopback:
            raise UserError(f"other machines can reach {address[0]}, so set {KEYS_VARIABLE} to one or more secret keys")
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise UserError(f"cannot listen on {host}:{port} ({error.strerror}); name another --host or --port") from None
    # An answer's head and body are written apart. Without this, the body would wait 40 ms for the head's receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(
    paths: Sequence[PathLike] = (), serving: Serving = SERVING_DEFAULTS, placement: Placement = OPEN_PLACEMENT
) -> None:
    """Returns after SIGTERM or Ctrl-C, once every accepted request has its answer. Call it from the main thread."""
    keys = os.environ.get(KEYS_VARIABLE, "").replace(",", " ").split()
    served = served_folders(paths, placement, serving.queue)
    listener, metrics = _listen(serving.host, serving.port, bool(keys)), Metrics(served)
    host, port, *_ = listener.getsockname()
    app = Guard(build_app(served, metrics), ip_address(host).is_loopback, keys, serving.max_body, metrics)
    config = uvicorn.Config(
        app,
        http=Connection,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",  # a client can cause its warnings as often as it likes
        backlog=ACCEPTED_AT_ONCE,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    # The main thread keeps the signals and the first load. The probes answer meanwhile, and other requests wait.
    server, stopping = uvicorn.Server(config), threading.Event()
    answering = threading.Thread(target=server.run, args=([listener],), daemon=True)
    watchers = [threading.Thread(target=item.watch, args=(stopping,), daemon=True) for item in served]

    def stop(number: int, _: object) -> None:
        server.force_exit = server.should_exit and number == signal.SIGINT  # a second Ctrl-C does not wait
        server.should_exit = True

    earlier = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    signal.signal(signal.SIGTERM, stop)
    try:
        answering.start()
        while answering.is_alive() and not server.started:
            answering.join(0.01)
        with suppress(OSError):  # SIGTERM may have closed it already
            listener.listen(BACKLOG)  # asyncio has just lowered it to the number that it accepts at once
        logger.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        for item in served:
            import_module(item.kind.module)
        gc.freeze()  # or each full collection would go through torch's objects, and hold up the probes for a second
        for item, watcher in zip(served, watchers):
            item.load()
            watcher.start()
            logger.info("Serving the %s %s.", item.kind.noun, item.name)
        signal.signal(signal.SIGINT, stop)
        while answering.is_alive():
            answering.join(0.2)  # on Windows, Ctrl-C cannot interrupt a wait
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        server.should_exit = server.force_exit = True
        stopping.set()
        gc.unfreeze()
        for item, watcher in zip(served, watchers):  # a thread that is still inside torch would abort the exit
            if watcher.is_alive():
                watcher.join()
            item.batcher.close()
