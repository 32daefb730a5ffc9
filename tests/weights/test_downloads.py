"""Downloads, from a server on this machine."""

import hashlib
import http.server
import io
import threading
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

from mrcnn.weights import downloads, published
from mrcnn.weights.sources import locate_weights


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Serve a small HDF5 file behind a redirect, as GitHub does, and point both addresses at it."""
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        file["x"] = np.arange(100_000)
    whole = image.getvalue()
    plan = SimpleNamespace(whole=whole, body=whole, length=len(whole), status=200, stall=False, requests=0)
    finished = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/release":
                self.send_response(302)
                self.send_header("Location", "/file")
                self.end_headers()
                return
            plan.requests += 1
            self.send_response(plan.status)
            if plan.length is not None:
                self.send_header("Content-Length", str(plan.length))
            self.end_headers()
            self.wfile.write(plan.body)
            if plan.stall:
                finished.wait()

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        for address in ("COCO_MODEL_URL", "IMAGENET_URL"):
            monkeypatch.setattr(downloads, address, f"http://127.0.0.1:{httpd.server_port}/release")
        monkeypatch.setattr(downloads, "IMAGENET_MD5", hashlib.md5(whole).hexdigest())
        monkeypatch.setenv("KERAS_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield plan
        finished.set()
        httpd.shutdown()


@pytest.mark.parametrize("verbose", [0, 1])
def test_download(server, tmp_path, capsys, verbose):
    downloads.download_trained_weights(str(tmp_path / "new" / "coco.h5"), verbose=verbose)
    assert (tmp_path / "new" / "coco.h5").read_bytes() == server.whole
    output = "".join(capsys.readouterr())
    assert "100%" in output if verbose else not output


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"kept": 5000}, "5000 bytes read"),
        ({"kept": 5000, "length": None}, "damaged or cut off"),
        ({"kept": 5000, "stall": True}, "timed out"),
        ({"body": b"<html>Sign in", "length": 13}, "expected HDF5.*Sign in"),
        ({"body": b"", "length": 0, "status": 404}, "404"),
    ],
)
def test_a_failed_download_changes_nothing(server, tmp_path, monkeypatch, fault, words):
    vars(server).update({"body": server.whole[: fault.get("kept")], **fault})
    if server.stall:
        monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.2)
    path = tmp_path / "coco.h5"
    path.write_bytes(b"old")
    with pytest.raises(OSError, match=rf"Could not download .*coco\.h5: .*{words}"):
        downloads.download_trained_weights(path, verbose=0)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"old", [path])


def test_a_folder_is_refused_before_downloading(server, tmp_path):
    with pytest.raises(IsADirectoryError, match="Add a name"):
        downloads.download_trained_weights(tmp_path)
    assert server.requests == 0


def test_imagenet_weights_are_cached_and_mended(server, tmp_path):
    path = tmp_path / "models" / "resnet50_weights_tf_dim_ordering_tf_kernels_notop.h5"
    assert downloads.imagenet_weights_path() == downloads.imagenet_weights_path() == str(path)
    assert server.requests == 1
    path.write_bytes(server.whole[:100])
    downloads.imagenet_weights_path()
    assert (server.requests, path.read_bytes()) == (2, server.whole)


def test_default_cache(server, tmp_path, monkeypatch):
    monkeypatch.delenv("KERAS_HOME")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert Path(downloads.imagenet_weights_path()).parent == tmp_path / ".keras" / "models"


def test_wrong_checksum(server, tmp_path):
    server.body = server.whole[:-1] + b"\xff"
    with pytest.raises(OSError, match="MD5"):
        downloads.imagenet_weights_path()
    assert not list((tmp_path / "models").iterdir())


def test_a_published_name_is_fetched_once_and_checked_by_its_hash(server, tmp_path, monkeypatch, capsys):
    server.body, server.length, name = b"PK\x03\x04 weights", None, "torchvision/maskrcnn_resnet50_fpn"
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    record = published.PUBLISHED[name]._replace(url=downloads.IMAGENET_URL)
    monkeypatch.setitem(published.PUBLISHED, name, record)
    with pytest.raises(OSError, match="expected the SHA256 checksum bf2d0c1e"):
        locate_weights(name)
    assert "BSD" in capsys.readouterr().out

    record = published.PUBLISHED[name] = record._replace(sha256_start=hashlib.sha256(server.body).hexdigest()[:8])
    path = locate_weights("maskrcnn_resnet50_fpn")
    assert (locate_weights(name), path.parent, server.requests) == (path, tmp_path / "torch/hub/checkpoints", 2)
    assert published.recognise_published(path) == record
    assert (len(record.class_names), record.class_names[18], record.class_names[90]) == (91, "dog", "toothbrush")
