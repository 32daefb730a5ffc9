"""Other sites, and connections that say nothing. Each name below is only a header's text, sent to our own server."""

import asyncio
import contextlib
import re
import socket

import pytest
from starlette.responses import Response

from mrcnn.serving import Limits, create_app
from mrcnn.serving.sites import OwnSiteOnly, host_names
from tests.serving.clients import assert_refused, begin, encoded, post, reply_to, running, wait_for_queue
from tests.support import TRAINED, finish, start_python

PNG = encoded()


@pytest.mark.parametrize("name", ["localhost", "LocalHost.:9", "127.0.0.1:80", "[::1]:8443", "coins.localhost"])
def test_loopback_names_work_on_any_port(port, name):
    assert post(port, PNG, headers={"Host": name, "Origin": f"http://{name}"}).status == 200


@pytest.mark.parametrize("name", ["shop.test", "localhost.shop.test", "127.0.0.1.shop.test:80", "localhost@shop.test"])
def test_another_site_is_refused_with_the_cause_and_the_flag(port, name):
    assert_refused(post(port, None, "/health", {"Host": name}, "GET"), 403, "Host header")
    assert_refused(post(port, bytes(900_000), headers={"Origin": f"https://{name}"}), 403, "--allow-host")


def status_of(headers, allowed=(), is_public=False):
    """Of a request that arrives on loopback. No socket is involved."""
    sent = []

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "server": ("127.0.0.1", 80), "headers": [(k.encode(), v.encode()) for k, v in headers]}
    asyncio.run(OwnSiteOnly(Response(), host_names(allowed), is_public)(scope, None, send))
    return sent[0]["status"]


def test_allowed_names_and_a_server_for_other_machines():
    own, foreign = [("host", "lab.test:81"), ("origin", "http://lab.test:81")], [("origin", "http://shop.test")]
    for allowed in ("lab.test", ["https://LAB.test/"], ["*"]):
        assert status_of(own, allowed) == 200
    assert [status_of(own), status_of(foreign, "lab.test"), status_of([("origin", "null")])] == [403] * 3
    assert status_of(own, is_public=True) == 200
    assert [status_of(own[:1] + foreign, is_public=True), status_of(own, "localhost", is_public=True)] == [403] * 2
    with pytest.raises(ValueError, match="--allow-host"):
        host_names(["a.test, b.test"])


def test_stalled_uploads_take_no_place_but_count_by_their_bytes(model):
    with running(create_app(model, Limits(max_queue=1, max_megabytes=0.2))) as port:
        stalled = [begin(port, PNG[:50], headers={"Content-Length": "9999"}) for _ in range(3)]
        wait_for_queue(port, 3)
        assert post(port, PNG).status == 200
        large = [begin(port, bytes(150_000), headers={"Content-Length": "160000"}) for _ in range(2)]
        wait_for_queue(port, 4)
        for each in large:
            each.send(bytes(10_000))
        assert sorted(reply_to(each).status for each in large) == [415, 503]
        for each in stalled:
            each.close()
        wait_for_queue(port, 0)


@pytest.mark.slow
def test_idle_connections_neither_stall_the_server_nor_fill_its_log(tmp_path):
    (tmp_path / "few_files.py").write_text("import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))")
    flags = ["--port", 0, "--import", "few_files.py", "--device", "cpu", "--transfer-seconds", 4]
    server = start_python("-m", "mrcnn", "serve", TRAINED, *flags, "--allow-host", "lab.test", cwd=tmp_path)
    headers = b"POST /detect HTTP/1.1\r\nHost: localhost\r\nContent-Length: 500\r\n"
    try:
        port = next(int(x[1]) for line in server.stdout if (x := re.search(r"Serving at .*:(\d+)/", line)))
        with contextlib.ExitStack() as closing:
            idle = []
            for start in [b"", headers, headers + b"\r\nsome"] * 100:
                idle.append(closing.enter_context(socket.create_connection(("127.0.0.1", port), timeout=60)))
                idle[-1].sendall(start)
            assert post(port, PNG, headers={"Host": "lab.test"}).status == 200
            for each in idle:  # a connection that stayed open would time out here
                with contextlib.suppress(ConnectionError):
                    while each.recv(4096):
                        pass
        server.terminate()
        status, log = finish(server, 60)
    finally:
        server.kill()
    assert (status, "Traceback" in log) == (0, False), log
    assert len(log) < 10_000
