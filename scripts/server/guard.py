"""Stands before every route: checks who asks, reads the body within its limits, and drops work that nobody awaits."""

import asyncio
import codecs
import hmac
import ipaddress
import logging
import time
import traceback
from collections.abc import Sequence
from urllib.parse import urlsplit

from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych.server.metrics import Metrics
from triptych.server.refusals import Refusal, only_text, overloaded

PROBES = ("/healthz", "/readyz")  # a load balancer has no key
BODY_SECONDS = 30
HELD_BODIES = 32  # the bodies in memory may together be as large as this many of the largest
GONE = 499  # stands in the metrics for a client that left before its answer

logger = logging.getLogger(__name__)


def _names_loopback(url: str) -> bool:
    try:
        return (host := urlsplit(url).hostname) == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _unpacked(body: bytes, encoding: str, most: int) -> bytes:
    """At most one byte past the limit, however far it would grow."""
    import pyarrow

    try:
        return bytes(pyarrow.CompressedInputStream(pyarrow.BufferReader(body), encoding).read(most + 1))
    except (OSError, ValueError):
        raise Refusal(400, f"the body is not valid {encoding}") from None


class Guard:
    def __init__(self, app: ASGIApp, is_local: bool, keys: Sequence[str], most_bytes: int, metrics: Metrics) -> None:
        self.app, self.is_local, self.most_bytes, self.metrics = app, is_local, most_bytes, metrics
        self._keys = [key.encode() for key in keys]
        self._held_bytes = 0

    def _check_caller(self, path: str, headers: Headers) -> None:
        # A web page can make a browser call loopback, also under the page's own host name.
        named = [*(f"//{host}" for host in headers.getlist("host")), *headers.getlist("origin")]
        if self.is_local and not all(map(_names_loopback, named)):
            raise Refusal(403, "this server is on loopback, and takes only a Host and an Origin that are too")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_known = any(hmac.compare_digest(given.strip().encode("latin-1"), key) for key in self._keys)
        if self._keys and path not in PROBES and not (is_known and scheme.lower() == "bearer"):
            message = "send one of this server's keys, as Authorization: Bearer KEY"
            raise Refusal(401, message, headers={"WWW-Authenticate": "Bearer"})

    def _hold(self, scope: Scope, size: int) -> None:
        """Counts a request's body as `size` bytes from now on."""
        if size > self.most_bytes:
            raise Refusal(413, f"the body is larger than the limit of {self.most_bytes:,} bytes")
        self._held_bytes += size - scope["body_bytes"]
        scope["body_bytes"] = size
        if self._held_bytes > HELD_BODIES * self.most_bytes:
            raise overloaded(1)

    async def _json_body(self, request: Request) -> bytes:
        headers, received = request.headers, bytearray()
        if headers.get("content-type", "").lower().startswith("multipart/"):
            raise only_text()
        if (encoding := headers.get("content-encoding", "identity").lower()) not in ("identity", "gzip", "zstd"):
            raise Refusal(415, "a body may be compressed with gzip or zstd only")
        if (stated := int(headers.get("content-length", 0))) > self.most_bytes:
            self._hold(request.scope, stated)
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for part in request.stream():
                    received += part
                    self._hold(request.scope, len(received))
        except TimeoutError:
            raise Refusal(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
        body = bytes(received) if encoding == "identity" else _unpacked(bytes(received), encoding, self.most_bytes)
        self._hold(request.scope, len(body))
        body = body.removeprefix(codecs.BOM_UTF8)
        try:  # unlike Python's own parser, this one refuses NaN, half a surrogate pair and endless nesting
            from_json(body, allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise Refusal(422, f"the body is not JSON in UTF-8: {error}", ["body"]) from None
        return body

    async def _post(self, request: Request, send: Send) -> None:
        body, scope = await self._json_body(request), request.scope
        # curl calls every body a form, unless it is told otherwise.
        scope["headers"] = [pair for pair in scope["headers"] if pair[0] != b"content-type"]
        scope["headers"].append((b"content-type", b"application/json"))

        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        answering = asyncio.ensure_future(self.app(scope, replay, send))
        leaving = asyncio.ensure_future(request.receive())  # the only message left is that the client has gone
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, status, start = Request(scope, receive), GONE, time.perf_counter()
        scope["body_bytes"] = 0

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check_caller(scope["path"], request.headers)
            if scope["method"] == "POST":
                await self._post(request, noting_status)
            else:
                await self.app(scope, receive, noting_status)
        except Refusal as refusal:
            await refusal.response()(scope, receive, noting_status)
        except ClientDisconnect:
            pass
        except Exception as error:  # the app has answered 500. uvicorn would log the message, which may quote a request
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("A request failed with %s, which is a fault in Triptych:\n%s", type(error).__name__, frames)
        finally:
            self._held_bytes -= scope["body_bytes"]
            self.metrics.record(scope["path"], status, time.perf_counter() - start)
