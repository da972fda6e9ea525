"""Keeps clients that connect, and then send or read nothing, from using up the server's sockets."""

import asyncio
import sys

from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_SECONDS = 10
KEEP_ALIVE_SECONDS = 75  # longer than a load balancer's usual 60, so that it is the one to close an idle connection
MOST_CONNECTIONS = 4096
ACCEPTED_AT_ONCE = 8  # each takes a file descriptor before an old connection is closed for it


def _most_connections() -> int:
    """A quarter of the process's file descriptors stays free for models and indexes."""
    if sys.platform == "win32":
        return MOST_CONNECTIONS
    import resource

    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    spare = files * 3 // 4 - 3 * ACCEPTED_AT_ONCE  # it takes three turns of the loop to close one
    return MOST_CONNECTIONS if files == resource.RLIM_INFINITY else min(spare, MOST_CONNECTIONS)


class Connection(H11Protocol):
    """uvicorn's own waits for ever for a request's headers, and takes any number of connections."""

    _timers: dict["Connection", asyncio.TimerHandle] = {}  # of all open connections, the longest silent first

    def _awaits_client(self, for_body: bool) -> bool:
        """Whether the client has yet to send a request, or to read an answer. `Guard` times a body itself."""
        cycle = self.cycle
        return not cycle or cycle.response_complete or self.flow.write_paused or (for_body and cycle.more_body)

    def _forget(self) -> None:
        if timer := self._timers.pop(self, None):
            timer.cancel()

    def _allow(self, seconds: float) -> None:
        self._forget()
        self._timers[self] = self.loop.call_later(seconds, self._time_out)

    def _time_out(self) -> None:
        if self._awaits_client(for_body=False):
            self.transport.abort()
        else:
            self._allow(KEEP_ALIVE_SECONDS)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._allow(HEADER_SECONDS)
        if len(self._timers) > _most_connections():  # refusing the new one would let silent clients lock others out
            oldest = next(one for one in self._timers if one._awaits_client(for_body=True))
            oldest._forget()
            oldest.transport.abort()

    def on_response_complete(self) -> None:
        if self in self._timers:
            self._allow(KEEP_ALIVE_SECONDS + HEADER_SECONDS)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        super().connection_lost(exc)
