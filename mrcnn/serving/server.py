"""Running the app under uvicorn, and stopping without losing a request."""

import asyncio
import contextlib
import logging
import signal
import socket
import threading
import warnings

import uvicorn
from fastapi import FastAPI

from mrcnn.serving.connections import Connections, reporting_to_connections
from mrcnn.serving.limits import Limits
from mrcnn.serving.queue import Queue

# These loggers would quote a damaged upload's own bytes, so they are silenced. The client is told instead.
_DECODER_LOGS = ("tifffile", "python_multipart", "PIL")


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, queue: Queue, limits: Limits) -> None:
        super().__init__(config)
        self._queue, self._limits, self._accepting = queue, limits, list[asyncio.Task[None]]()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # uvicorn gets no socket, since it would accept any number of connections
        connections = Connections(self.config, self.server_state, self._limits)
        for listener in sockets or ():
            listener.listen(self.config.backlog)
            self._accepting.append(asyncio.create_task(connections.accept_from(listener)))
            host, port = listener.getsockname()[:2]
            print(f"Serving at http://{f'[{host}]' if ':' in host else host}:{port}/ (Ctrl-C stops)", flush=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Wait for the model without a time limit, but for clients with one. uvicorn has a single limit for both."""
        for task in self._accepting:
            task.cancel()
            await asyncio.wait([task])
        closing = asyncio.ensure_future(super().shutdown(sockets))
        while self._queue.length and not closing.done():
            await asyncio.wait([closing], timeout=0.1)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(closing, self._limits.transfer_seconds)


def run_server(app: FastAPI, listener: socket.socket, limits: Limits) -> None:
    config = uvicorn.Config(reporting_to_connections(app), lifespan="off", ws="none", server_header=False)
    server = _Server(config, app.state.queue, limits)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Connections inherit this timeout. Linux then drops a client that does not read, and its answer is freed.
        milliseconds = min(int(limits.transfer_seconds * 1000), 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)

    with contextlib.ExitStack() as restoring:
        for log in map(logging.getLogger, _DECODER_LOGS):
            restoring.callback(log.setLevel, log.level)
            log.setLevel(logging.CRITICAL)
        restoring.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"PIL\.")
        if threading.current_thread() is threading.main_thread():
            # uvicorn raises the signal again once it has stopped, which would end the process with 143.
            previous = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
            restoring.callback(signal.signal, signal.SIGTERM, previous)
        server.run([listener])
