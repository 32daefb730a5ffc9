"""What the server answers and what it refuses. The right answers come from the model, called on a file."""

import contextlib
import gc
import io
import json
import runpy
import struct
import sys
import threading
import tracemalloc
import zlib

import cv2
import jsonschema
import numpy as np
import pytest
import tifffile
from fastapi import FastAPI, HTTPException
from PIL import Image
from pycocotools import mask as rle

import mrcnn
from mrcnn.serving import Limits, create_app
from mrcnn.serving.images import check_image
from tests.serving.clients import (
    FORM,
    HEIC,
    NAMES,
    PIXELS,
    assert_refused,
    begin,
    encoded,
    form,
    get,
    post,
    reply_to,
    running,
    sideways,
    wait_for_queue,
)
from tests.support import ROOT, TRAINED, tiny_config

pytestmark = pytest.mark.filterwarnings("ignore::mrcnn.inference.limit.InstanceLimitWarning")
PNG, GREY = encoded(), PIXELS[..., 0]


def tiff(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, **options)
    return file.getvalue()


def claiming(width, height):
    """A PNG whose pixels cannot be decoded at the size that its header gives."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def overfull_tiff():
    file = io.BytesIO(tiff(np.zeros((2000, 64), np.uint16), compression="zlib", rowsperstrip=2000, metadata=None))
    with tifffile.TiffFile(file) as opened:
        opened.pages[0].tags["ImageLength"].overwrite(64)
    return file.getvalue()


def assert_same(answer, found):
    objects = answer["objects"]
    assert (answer["height"], answer["width"], answer["capped"]) == (*found.image.shape[:2], found.capped)
    assert [(x["class"], x["class_id"]) for x in objects] == list(zip(found.names, found.class_ids, strict=True))
    assert [x["box"] for x in objects] == found.boxes[:, [1, 0, 3, 2]].tolist()
    np.testing.assert_allclose([x["score"] for x in objects], found.scores, atol=1e-5)
    np.testing.assert_array_equal([rle.decode(x["mask"]) for x in objects], found.masks)


FILES = {
    **{kind: encoded(kind) for kind in ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP")},
    "sideways JPEG": sideways(),
    "sideways TIFF": sideways("TIFF"),
    "JPEG with a second picture": encoded("MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))]),
    "16-bit PNG": cv2.imencode(".png", PIXELS.astype(np.uint16) * 250 + 100)[1].tobytes(),
    "LZW TIFF": encoded("TIFF", compression="tiff_lzw"),
    "tiled 16-bit TIFF": tiff(PIXELS.astype(np.uint16), compression="zlib", tile=(80, 80)),
    "TIFF of channels": tiff(np.moveaxis(PIXELS, 2, 0), imagej=True, metadata={"axes": "CYX"}, compression="zlib"),
}


@pytest.mark.parametrize("name", FILES)
def test_the_answer_is_the_models(model, port, tmp_path, name):
    (tmp_path / "photo").write_bytes(FILES[name])
    reply = post(port, FILES[name])
    assert reply.status == 200, reply.json
    assert len(reply.json["objects"]) > 0
    assert (reply.json["width"], reply.json["height"]) == (128, 96)
    assert_same(reply.json, model(tmp_path / "photo"))


def test_every_way_to_send_it_gives_the_same(port):
    kinds = ("application/x-www-form-urlencoded", "image/jpeg", "application/json", "multipart/form-data")
    replies = [post(port, PNG, headers={"Content-Type": kind}) for kind in kinds]
    replies.append(post(port, iter([PNG[:5], PNG[5:]])))
    for names in ('name="image"; filename="a.png"', 'name="写真"; filename="../b.jpg"', 'name="x"; filename=""'):
        replies.append(post(port, form((names, PNG)), headers=FORM))
    assert [reply[:2] for reply in replies] == [(200, post(port, PNG).json)] * 8


def test_a_deeper_copy_gets_the_answer_of_the_8_bit_image(port):
    for copy in (PIXELS.astype(np.uint16) * 257, PIXELS.astype(np.float32) / 255):
        assert post(port, tiff(copy)).json == post(port, PNG).json


def test_min_score_keeps_the_surer_objects(port):
    every = post(port, PNG).json["objects"]
    assert len(every) > 1
    assert post(port, PNG, f"/detect?min_score={every[0]['score']}").json["objects"] == every[:1]


ONE = ('name="image"; filename="a.png"', PNG)
REFUSED = {
    "empty": (b"", {}, 400, "empty. Send an image, as in curl"),
    "HEIC": (HEIC, {}, 415, "HEIC photo, which is not read. Export it as JPEG"),
    "HEIC as a second brand": (HEIC.replace(b"ftypheic", b"ftypmif1"), {}, 415, "HEIC photo"),
    "a video": (b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom", {}, 415, "If it is a picture, save it as JPEG"),
    "JSON": (b'{\n  "image": "photo.jpg"\n}', {}, 415, "not a URL, a path or JSON"),
    "junk": (bytes(range(256)), {}, 415, "JPEG, PNG"),
    "EPS": (encoded("EPS"), {}, 415, "JPEG, PNG"),
    "a path": (str(ROOT / "docs/pictures/coins.jpg").encode(), {}, 415, "not a URL, a path"),
    **{f"half a {name}": (data[: len(data) // 2], {}, 422, "cut off") for name, data in FILES.items()},
    "only a signature": (PNG[:8], {}, 422, "header is unreadable"),
    "two files": (form(ONE, ONE), FORM, 400, "one image"),
    "an option in the form": (form(ONE, ('name="min_score"', b"0.9")), FORM, 400, "options in the URL"),
    "a form without a file": (form(), FORM, 400, "one image"),
    "an empty file": (form((ONE[0], b"")), FORM, 400, "empty"),
    "a broken form": (b"hello", FORM, 400, "form"),
    "half a form": (form(ONE)[:2000], FORM, 400, "cut off"),
    "one channel of three": (tiff(np.stack([GREY] * 3), imagej=True)[: 2 * GREY.size], {}, 422, "last page"),
    "a stack": (tiff(np.stack([GREY] * 9), imagej=True, metadata={"axes": "ZYX"}), {}, 422, "stack of 9"),
    "unnamed pages": (tiff(np.stack([GREY] * 9)), {}, 422, "stack of 9"),
    "an animation": (encoded("GIF", save_all=True, append_images=[Image.new("RGB", (8, 8))]), {}, 422, "animation"),
    "other channels": (tiff(np.stack([GREY] * 5), imagej=True, metadata={"axes": "CYX"}), {}, 422, "CHANNEL_COUNT"),
    "NaN": (tiff(np.full((64, 64), np.nan, np.float32)), {}, 422, "NaN"),
    "LZMA": (tiff(GREY, compression="lzma"), {}, 415, "LZMA"),
    "a strip that outgrows its header": (overfull_tiff(), {}, 422, "more pixels than its header"),
    "many pixels": (claiming(1001, 1000), {}, 413, "1001 x 1000"),
    "more pixels than Pillow opens": (claiming(60_000, 60_000), {}, 413, "limit is 1 megapixels"),
    "many channels": (tiff(np.zeros((300, 300, 40), np.uint8), compression="zlib"), {}, 413, "40 channels"),
    "a thin strip": (claiming(3, 301), {}, 413, "--max-aspect-ratio"),
    "many bytes": (bytes(20 * 10**6), {"Connection": "close"}, 413, "1 MB"),
    "many bytes in chunks": ([bytes(10**5)] * 200, {"Connection": "close"}, 413, "1 MB"),
    "a length that is never sent": (PNG, {"Content-Length": str(10**12)}, 413, "1 MB"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_gives_its_cause(port, name):
    body, headers, status, cause = REFUSED[name]
    assert_refused(post(port, body, headers=headers), status, cause)
    wait_for_queue(port, 0)


def test_unusable_parameters_and_routes_are_refused(port):
    causes = {"minscore=0.5": "not a parameter", "min_score=0.5&min_score=0.6": "once", "min_score=0.1": "--min-score"}
    causes |= {f"min_score={text}": "min_score" for text in ("nan", "1.5", "high", "")} | {"preview=2": "preview"}
    for query, cause in causes.items():
        assert_refused(post(port, PNG, f"/detect?{query}"), 422, cause)
    assert_refused(get(port, "/detect"), 405, "POST /detect")
    assert_refused(post(port, PNG, "/predict"), 404, "POST /detect")


def test_a_file_that_an_ome_tiff_names_is_not_opened(port, tmp_path):
    other = tmp_path / "other.tif"
    other.write_bytes(tiff(GREY))
    planes = "".join(
        f'<TiffData FirstC="{c}" IFD="0"><UUID FileName="{other}">urn:uuid:2</UUID></TiffData>' for c in range(3)
    )
    sizes = 'DimensionOrder="XYCZT" Type="uint8" SizeX="128" SizeY="96" SizeC="3" SizeZ="1" SizeT="1"'
    xml = f'<?xml version="1.0"?><OME UUID="urn:uuid:1"><Image><Pixels {sizes}>{planes}</Pixels></Image></OME>'
    (tmp_path / "first.tif").write_bytes(data := tiff(GREY * 0, description=xml, metadata=None))
    opened, name = [], str(other.resolve())
    sys.addaudithook(lambda event, details: event == "open" and details[0] == name and opened.append(name))
    assert post(port, data).status < 500
    assert not opened
    # From a file on disk, it is.
    assert tifffile.imread(tmp_path / "first.tif").any()
    assert opened


@pytest.mark.parametrize(
    ("settings", "largest", "cause"),
    [
        ({"IMAGE_SCALE": 1, "IMAGE_RESIZE_MODE": "fit"}, (496, 496), "110 tiles"),
        ({"IMAGE_RESIZE_MODE": "pad64", "IMAGE_MIN_DIM": 1024}, (400, 100), "--max-canvas-megapixels"),
    ],
)
def test_the_cost_of_a_model_that_does_not_shrink_images_is_limited(settings, largest, cause):
    config, (width, height) = tiny_config(**settings), largest
    check_image(io.BytesIO(claiming(width, height)), config, Limits())
    with pytest.raises(HTTPException, match=f"413.*{cause}"):
        check_image(io.BytesIO(claiming(width + 1, height)), config, Limits())


def test_refused_uploads_are_freed_without_the_garbage_collector(port):
    noise = encoded(pixels=np.random.default_rng(0).integers(0, 256, (500, 500, 3), np.uint8))
    channels = tiff(np.zeros((5, 400, 400), np.uint8), imagej=True, metadata={"axes": "CYX"})
    uploads = [(noise[:-9000], {}), (noise[1:], {}), (noise * 2, {}), (channels, {}), (channels[:-9000], {})]
    uploads.append((form((ONE[0], noise), ONE), FORM))
    gc.disable()
    tracemalloc.start()
    try:
        assert all(400 <= post(port, body, headers=headers).status < 500 for body, headers in uploads * 8)
        assert tracemalloc.get_traced_memory()[0] < 5 * len(noise)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_openapi_describes_what_is_sent(port):
    document = get(port, "/openapi.json").json
    operation = document["paths"]["/detect"]["post"]
    assert set(operation["requestBody"]["content"]) == {"application/octet-stream", "multipart/form-data"}
    assert {str(case[2]) for case in REFUSED.values()} < set(operation["responses"])
    replies = [(operation, post(port, body, "/detect?preview=true")) for body in (PNG, b"", b"junk", PNG[:99])]
    for described, reply in [*replies, (document["paths"]["/health"]["get"], get(port, "/health"))]:
        schema = described["responses"][str(reply.status)]["content"]["application/json"]["schema"]
        jsonschema.validate(reply.json, document | schema)
        assert not jsonschema.Draft202012Validator(document | schema).is_valid({})
    assert get(port, "/health").json["classes"] == NAMES


def test_keypoints_custom_heads_and_a_capped_list_in_a_mounted_app():
    from mrcnn.model import MaskRCNN

    settings = runpy.run_path(str(ROOT / "samples/extending/attribute_head.py"))["SETTINGS"]
    points = {"NUM_KEYPOINTS": 2, "KEYPOINT_POOL_SIZE": 4, "KEYPOINT_HEAD_WIDTH": 8, "KEYPOINT_HEAD_DEPTH": 1}
    config = tiny_config(**settings, **points, KEYPOINT_VISIBILITY=True, DETECTION_MAX_INSTANCES=2)
    model = mrcnn.Model(MaskRCNN("inference", config, None))
    model.mask_rcnn.load_weights(TRAINED, by_name=True)
    own, found = FastAPI(), model(PIXELS)
    own.mount("/shapes", create_app(model))
    with running(own) as port:
        answer, fewer = (post(port, PNG, f"/shapes/detect{query}").json for query in ("", "?min_score=1"))
    assert_same(answer, found)
    assert (answer["capped"], fewer["capped"]) == (True, False)
    for key in ("keypoints", "keypoint_scores", "keypoint_visibility"):
        np.testing.assert_allclose([x[key] for x in answer["objects"]], found.outputs[key], atol=1e-3)
    assert answer["objects"][0]["outputs"]
    for key in answer["objects"][0]["outputs"]:
        np.testing.assert_allclose([x["outputs"][key] for x in answer["objects"]], found.outputs[key])


@contextlib.contextmanager
def held(model, monkeypatch):
    """Keep the model busy within the block. Yields the widths of the images that it is given."""
    gate, widths, detect = threading.Event(), [], model.find

    def waiting(images, **options):
        widths.append(images[0].shape[1])
        gate.wait()
        return detect(images, **options)

    monkeypatch.setattr(model, "find", waiting)
    try:
        yield widths
    finally:
        gate.set()


def test_the_queue_is_bounded_and_skips_those_who_left(model, monkeypatch):
    with running(create_app(model, Limits(max_queue=3))) as port:
        with held(model, monkeypatch) as widths:
            waiting = []
            for width in (100, 101, 102):
                assert_refused(post(port, claiming(9000, 9000)), 413, "megapixels")
                waiting.append(begin(port, encoded(pixels=PIXELS[:, :width])))
                wait_for_queue(port, len(waiting))
            full = post(port, bytes(20 * 10**6), headers={"Connection": "close"})
            assert_refused(full, 503, "queue is full")
            assert int(full.headers["Retry-After"]) >= 1
            waiting.pop(1).close()
            wait_for_queue(port, 2)
        assert [reply_to(each).json["width"] for each in waiting] == widths == [100, 102]
        assert post(port, PNG).status == 200


def test_a_stalled_or_abandoned_upload_gives_its_place_back(model):
    with running(create_app(model, Limits(max_queue=1, transfer_seconds=1))) as port:
        stalled, length = PNG[:100], {"Content-Length": str(len(PNG))}
        assert_refused(post(port, stalled, headers=length), 408, "Only 100 bytes")
        begin(port, stalled, headers=length).close()
        wait_for_queue(port, 0)
        assert post(port, PNG).status == 200


def test_a_fault_of_the_model_is_logged_and_not_shown(model, port, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(model, "find", lambda *_, **__: {}["/private/path"])
        reply = post(port, PNG)
    assert_refused(reply, 500, "log")
    assert "private" not in json.dumps(reply.json)
    assert post(port, PNG).status == 200
    assert "/private/path" in caplog.text


@pytest.mark.parametrize("wrong", [{"max_queue": 0}, {"max_tiles": 1.5}, {"max_megabytes": float("nan")}])
def test_a_limit_has_to_be_a_positive_number(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        Limits(**wrong)
