"""Keeping other web sites away from the server.

Any page in a browser can post to 127.0.0.1, which the Origin header then shows. A site can also point its own name at
127.0.0.1 and so read the answers, which the Host header shows.
"""

import ipaddress
import re
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

ANY_HOST = "*"
_HOST_AND_PORT = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?", re.ASCII)


def _name_in(address: str) -> str | None:
    """Return the host of "host:port" in lower case and without brackets, or None if the text is malformed."""
    match = _HOST_AND_PORT.fullmatch(address.lower())
    return (match[1] or match[2]) if match else None


def host_names(given: str | Iterable[str]) -> frozenset[str]:
    """Return the bare names in the user's `allow_hosts`, where each may come with a scheme and a port."""
    names = set()
    for each in [given] if isinstance(given, str) else given:
        address = each.rpartition("://")[2].rstrip("/")
        name = each if each == ANY_HOST else _name_in(address) or _name_in(f"[{address}]")
        if name is None:
            raise ValueError(f"allow_hosts (--allow-host): expected a name such as example.org, received {each!r}.")
        names.add(name)
    return frozenset(names)


def is_loopback(name: str | None) -> bool:
    try:
        address = ipaddress.ip_address(name or "")
    except ValueError:
        return f".{name}".endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@dataclass
class OwnSiteOnly:
    """Middleware that refuses requests from other sites with 403.

    Attributes:
        allowed: the names that are accepted beside the loopback ones. If there are any, other Hosts are refused.
        is_public: whether the server is known to listen for other machines, which reach it under names that we cannot
            know. Otherwise a request's Host is checked if the request arrived on a loopback address.
    """

    app: "ASGIApp"
    allowed: frozenset[str]
    is_public: bool

    async def __call__(self, scope: "Scope", receive: "Receive", send: "Send") -> None:
        from starlette.responses import JSONResponse  # late, so that the flags can be checked without the extra

        cause = self._fault(scope) if scope["type"] == "http" and ANY_HOST not in self.allowed else None
        await (JSONResponse({"detail": cause}, 403) if cause else self.app)(scope, receive, send)

    def _fault(self, scope: "Scope") -> str | None:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        host, origin = headers.get("host"), headers.get("origin")
        checks_host = self.allowed or (not self.is_public and is_loopback((scope.get("server") or [None])[0]))
        if checks_host and host and not self._is_known(host):
            return (
                f"The Host header names {reprlib.repr(host)}, and this server answers only to localhost, 127.0.0.1, "
                "[::1] and the names that it was given. Use one of those, or start it with --allow-host NAME."
            )
        if origin is None or self._is_known(site := origin.partition("://")[2]):
            return None
        # A proxy may have changed the Host, and then only the browser knows that the page is the server's own.
        if not checks_host and (site == host or headers.get("sec-fetch-site") == "same-origin"):
            return None
        return (
            f"The Origin header says that a page of another site, {reprlib.repr(origin)}, sent this request. "
            "Use the server's own page, or start the server with --allow-host NAME if that site is yours."
        )

    def _is_known(self, address: str) -> bool:
        return (name := _name_in(address)) in self.allowed or is_loopback(name)
