"""The two ways to serve a model: inside an app of the user's own, or on a port."""

import contextlib
import errno
import importlib
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from mrcnn.inference.model import Model, as_model
from mrcnn.serving.heap import keep_large_blocks_out_of_heap
from mrcnn.serving.limits import Limits
from mrcnn.serving.sites import host_names, is_loopback

if TYPE_CHECKING:
    from fastapi import FastAPI

HOST, PORT = "127.0.0.1", 8000


def create_app(model: Model, limits: Limits | None = None, *, allow_hosts: Sequence[str] = ()) -> "FastAPI":
    """Warm up a model from `mrcnn.load`, and return the ASGI app that serves it, to run or to mount in another.

    `allow_hosts` is as for `serve`. The app checks the Host of the requests that arrive on a loopback address.
    """
    _require_extra()
    return _app_for(model, limits or Limits(), host_names(allow_hosts), is_public=False)


def _app_for(model: Model, limits: Limits, allowed_hosts: frozenset[str], is_public: bool) -> "FastAPI":
    from mrcnn.serving.app import build_app

    return build_app(as_model(model), limits, allowed_hosts, is_public)


def serve(
    model: Model | Callable[[], Model],
    host: str = HOST,
    port: int = PORT,
    limits: Limits | None = None,
    *,
    allow_hosts: Sequence[str] = (),
) -> None:
    """Serve a model until SIGTERM or Ctrl-C, and then finish the requests that were accepted.

    Args:
        model: a model from `mrcnn.load`, or a function that returns one and is called only if the port is free.
        host: the address to listen on. By default only this machine can connect; "0.0.0.0" lets any machine.
        port: 0 takes a free port, which is printed. Connections are refused until the model is warm.
        allow_hosts: names beside localhost that a request's Host and Origin may have, such as a reverse proxy's.
            "*" allows any. Without this, a server that other machines can reach takes any Host.
    """
    _require_extra()
    from mrcnn.serving.server import run_server

    limits, allowed = limits or Limits(), host_names(allow_hosts)
    with _explaining(host, port):
        listener = _bound(host, port)
    with listener:
        keep_large_blocks_out_of_heap()
        is_public = not is_loopback(listener.getsockname()[0])
        if allowed or not is_public:
            allowed |= host_names(host or ())
        loaded = model() if callable(model) and not isinstance(model, Model) else model
        app = _app_for(loaded, limits, allowed, is_public)
        # Two servers that start together can both bind a port. The later one fails here.
        with _explaining(host, port):
            listener.listen()
        run_server(app, listener, limits)


def _require_extra() -> None:
    for name in ("fastapi", "uvicorn", "python_multipart"):
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise ImportError(f"Serving needs {name} ({error}). In a clone, run: pip install '.[serve]'") from error


def _bound(host: str, port: int) -> socket.socket:
    """Return a socket that is bound to the port, and does not listen yet."""
    if not 0 <= port < 2**16:
        raise ValueError(f"port (--port): expected 0 to 65535, received {port}.")
    addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
    family, kind, protocol, _, address = min(addresses, key=lambda each: each[0] != socket.AF_INET)
    listener = socket.socket(family, kind, protocol)
    try:
        # SO_REUSEADDR allows a restart at once. On Windows it would also share a port that is in use.
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError:
        listener.close()
        raise
    return listener


@contextlib.contextmanager
def _explaining(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "Choose another --port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "Check --host"
        raise OSError(f"Cannot listen on {host}, port {port}: {error.strerror or error}. {fix}.") from error
