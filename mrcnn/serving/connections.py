"""Accepting connections, and closing those that send nothing, so that they cannot crowd out real requests.

uvicorn waits for ever for a request's headers, and asyncio logs a traceback for each connection that it has no file
descriptor for.
"""

import asyncio
import contextlib
import socket
import sys
from collections.abc import Awaitable, Callable

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from mrcnn.serving.limits import Limits
from mrcnn.serving.uploads import has_body

_HEADER_SECONDS = 10
_SPARE_CONNECTIONS = 500  # This many may be open besides one for each place in the queue.
_PAUSE_SECONDS = 0.05


class Connections:
    """The open connections of one listener. When there are too many, the longest silent one is closed."""

    def __init__(self, config: uvicorn.Config, state: ServerState, limits: Limits) -> None:
        self.config, self.state = config, state
        self.header_seconds = min(_HEADER_SECONDS, limits.transfer_seconds)
        self.by_silence: dict[_Connection, None] = {}  # This ordered set ends with the latest to send data.
        self._most = limits.max_queue + _SPARE_CONNECTIONS
        if sys.platform != "win32":
            import resource

            if (files := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) != resource.RLIM_INFINITY:
                self._most = min(self._most, files // 2)

    async def accept_from(self, listener: socket.socket) -> None:
        """Accept connections until the task is cancelled."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError as error:
                if not isinstance(error, ConnectionError):  # Something else has used up the file descriptors.
                    self._close_quietest()
                    await asyncio.sleep(_PAUSE_SECONDS)
                continue
            with contextlib.ExitStack() as unless_connected, contextlib.suppress(OSError):
                unless_connected.enter_context(client)
                while len(self.by_silence) >= self._most and not self._close_quietest():
                    await asyncio.sleep(_PAUSE_SECONDS)
                await loop.connect_accepted_socket(lambda: _Connection(self), client)
                unless_connected.pop_all()

    def _close_quietest(self) -> bool:
        """Close the longest silent connection. Return False if all are waiting for an answer or receiving one."""
        for each in self.by_silence:
            if not each.complete_requests and not each.transport.get_write_buffer_size():
                del self.by_silence[each]
                each.transport.abort()
                return True
        return False


class _Connection(H11Protocol):
    """uvicorn's protocol, with a deadline for each request's headers. The app has a deadline for the body.

    Attributes:
        requests: how many of the connection's requests the app is handling.
        complete_requests: how many of those requests have their whole body.
    """

    def __init__(self, pool: Connections) -> None:
        # uvicorn gives each request a copy of the third argument, as the "state" of its scope.
        super().__init__(pool.config, pool.state, {"connection": self})
        self._pool, self.requests, self.complete_requests = pool, 0, 0
        self._header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._pool.by_silence[self] = None
        self.count_request(0)

    def data_received(self, data: bytes) -> None:
        self._pool.by_silence.pop(self, None)
        self._pool.by_silence[self] = None
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._pool.by_silence.pop(self, None)
        self.count_request(0)

    def count_request(self, change: int) -> None:
        """Count a request while the app handles it. The deadline for headers runs only while there is none."""
        self.requests += change
        if self._header_timer:
            self._header_timer.cancel()
        if not self.requests and self in self._pool.by_silence:
            self._header_timer = self.loop.call_later(self._pool.header_seconds, self.transport.close)


def reporting_to_connections(app: ASGIApp) -> Callable[[Scope, Receive, Send], Awaitable[None]]:
    """Wrap `app`, so that it tells each connection of `Connections` how far its request has come."""

    async def reporting(scope: Scope, receive: Receive, send: Send) -> None:
        connection: _Connection = scope["state"].pop("connection")
        is_complete = not has_body(scope)

        async def watched_receive() -> Message:
            nonlocal is_complete
            message = await receive()
            if not is_complete and not message.get("more_body"):
                is_complete = True
                connection.complete_requests += 1
            return message

        connection.count_request(1)
        connection.complete_requests += is_complete
        try:
            await app(scope, watched_receive, send)
        finally:
            connection.complete_requests -= is_complete
            connection.count_request(-1)

    return reporting
