"""`mrcnn serve` from its start to its end."""

import re
import signal
import socket
import sys

import pytest

from mrcnn.cli import main
from tests.serving.clients import assert_refused, begin, encoded, post, reply_to, wait_for_queue, wait_until
from tests.support import TRAINED, finish, start_python

# The model says when it is called, and waits while there is a file named "hold".
HOLDING = """
import pathlib, time
from mrcnn import Model

def held(*arguments, find=Model.find, **options):
    pathlib.Path("called").touch()
    while pathlib.Path("hold").exists():
        time.sleep(0.02)
    return find(*arguments, **options)

Model.find = held
"""


def is_open(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_a_taken_port_is_reported_before_the_model_is_opened(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", "missing.h5", "--port", str(port)]) == 1
    assert re.search(rf"127.0.0.1, port {port}: .*in use.*--port", capsys.readouterr().err)


@pytest.mark.parametrize("name", ["fastapi", "uvicorn", "python_multipart"])
def test_a_missing_extra_is_reported_before_the_model_is_opened(capsys, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    assert main(["serve", "missing.h5", "--port", "0"]) == 1
    assert "pip install '.[serve]'" in capsys.readouterr().err


@pytest.mark.slow
def test_it_opens_warm_and_sigterm_lets_requests_finish(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    hold, photo = tmp_path / "hold", encoded()
    hold.touch()
    (tmp_path / "holding.py").write_text(HOLDING)
    flags = ["--port", port, "--import", "holding.py", "--device", "cpu", "--transfer-seconds", 3]
    flags += ["--class-names", "a,b,c", "--min-score", 0.2, "--set", "DETECTION_MAX_INSTANCES=1"]
    server = start_python("-m", "mrcnn", "serve", TRAINED, *flags, cwd=tmp_path)
    try:
        wait_until(lambda: (tmp_path / "called").exists() or server.poll() is not None)
        assert not is_open(port)
        hold.unlink()
        assert any(f"Serving at http://127.0.0.1:{port}/" in line for line in server.stdout)
        answer = post(port, photo).json
        assert ([x["class"] in "abc" for x in answer["objects"]], answer["capped"]) == ([True], True)
        assert post(port, photo, "/a%0Aforged%1B?b%0Aforged").status == 404

        hold.touch()
        accepted = [begin(port, photo) for _ in range(3)]
        wait_for_queue(port, 3)
        stalled = begin(port, photo[:9], headers={"Content-Length": "99"})
        wait_for_queue(port, 4)
        with socket.create_connection(("127.0.0.1", port)):  # and never says a word
            server.send_signal(signal.SIGTERM)
            wait_until(lambda: not is_open(port))
            assert_refused(reply_to(stalled), 408, "--transfer-seconds")
            hold.unlink()
            assert [reply_to(each)[:2] for each in accepted] == [(200, answer)] * 3
            status, log = finish(server, 60)
    finally:
        server.kill()
    assert status == 0, log
    assert "a%0Aforged" in log
    assert not re.search(r"Traceback|^forged|\x1b", log, re.MULTILINE)
