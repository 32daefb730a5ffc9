import json

import numpy as np
import pytest
from pycocotools import mask as rle

from mrcnn.model import MaskRCNN
from mrcnn.utils import compute_overlaps
from tests.support import TRAINED, Data, tiny_config

IMAGES = [Data().load_image(index) for index in range(5)]


def assert_same_detections(got, want):
    assert len(got) == len(want)
    for found, expected in zip(got, want, strict=True):
        assert len(expected["scores"])
        for key in expected:
            np.testing.assert_allclose(found[key].astype(float), expected[key].astype(float), atol=1e-5)


@pytest.fixture(scope="module")
def model():
    return MaskRCNN("inference", tiny_config(IMAGE_RESIZE_MODE="pad64"), None)


@pytest.fixture(scope="module")
def on_three():
    return MaskRCNN("inference", tiny_config(IMAGE_RESIZE_MODE="pad64", GPU_COUNT=3, IMAGES_PER_GPU=2), None)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 2, 5, 7])
def test_detect_over_replicas_equals_detect_on_one(model, on_three, count):
    images = [*IMAGES, np.tile(IMAGES[0], (1, 2, 1)), IMAGES[1][:50]][:count]
    assert_same_detections(on_three.detect(images), model.detect(images))


def test_predict_over_replicas_equals_predict_on_one(model, on_three):
    molded, metas, _ = model.mold_inputs(IMAGES[:4])
    inputs = [molded, metas, np.stack([model.get_anchors((64, 64))] * 4)]
    for got, want in zip(*(x.keras_model.predict(inputs, verbose=0) for x in (on_three, model)), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


def test_one_trace_serves_every_size_and_count(monkeypatch):
    model = MaskRCNN("inference", tiny_config(IMAGE_RESIZE_MODE="pad64", IMAGES_PER_GPU=2), None)
    network, traces = model.network, []
    detect = network.predict
    monkeypatch.setattr(network, "predict", lambda *arguments: traces.append(1) or detect(*arguments))
    for images in (IMAGES[:1], IMAGES[:3], [np.tile(IMAGES[0], (2, 3, 1))]):
        assert model.detect(images)[0]["masks"].shape[:2] == images[0].shape[:2]
    assert len(traces) == 1


def test_no_detections_give_empty_arrays_of_the_right_shapes():
    found = MaskRCNN("inference", tiny_config(DETECTION_MIN_CONFIDENCE=1), None).detect([IMAGES[0][:40]])[0]
    assert {key: x.shape for key, x in found.items()} == {
        "rois": (0, 4), "class_ids": (0,), "scores": (0,), "masks": (40, 64, 0)
    }  # fmt: skip


def test_detect_molded_equals_detect_where_nothing_is_resized(model):
    molded, metas, _ = model.mold_inputs(IMAGES[:2])
    assert_same_detections(model.detect_molded(molded, metas), model.detect(IMAGES[:2]))


@pytest.mark.parametrize("tile", [None, 48])
@pytest.mark.parametrize("bad", [0, 2])
def test_the_image_with_nan_is_named(model, bad, tile):
    images = [IMAGES[0].astype(np.float32) for _ in range(3)]
    images[bad][-1, -1] = np.nan
    with pytest.raises(ValueError, match=f"^Image {bad}: Found NaN"):
        model.detect(images, tile=tile)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_molded_image_that_is_not_finite_is_refused(model, value):
    molded, metas, _ = model.mold_inputs(IMAGES[:2])
    molded[1, 30, 30, 0] = value
    with pytest.raises(ValueError, match="NaN or infinite pixels in molded image 1"):
        model.detect_molded(molded, metas)
    with pytest.raises(ValueError, match="NaN or infinite pixels in molded image 1"):
        model.run_graph(molded, [("detections", model.keras_model.outputs[0])], metas)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (IMAGES[0], r"detect\(\[image\]\)"),
        ([None], "read succeeded"),
        (["a.jpg"], "Read the file"),
        ([IMAGES[0] * np.nan], "NaN"),
    ],
)
def test_what_is_not_a_list_of_images_is_explained(model, images, message):
    with pytest.raises(ValueError, match=message):
        model.detect(images)


def test_the_wrong_mode_is_explained(model):
    with pytest.raises(AssertionError, match="mode='training'"):
        model.train(Data(), Data(), 0.1, 1, "all")


@pytest.fixture(scope="module")
def trained():
    return MaskRCNN.from_checkpoint(TRAINED, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0.5)


def test_every_form_of_masks_holds_the_full_ones(trained):
    image = np.kron(IMAGES[1], np.ones((3, 2, 1), np.uint8))
    full, coded, cropped, bare = (trained.detect([image], masks=x)[0] for x in ("full", "rle", "crop", None))
    assert full["masks"].any()
    np.testing.assert_array_equal(rle.decode(json.loads(json.dumps(coded["masks"]))), full["masks"])
    for index, (y1, x1, y2, x2) in enumerate(full["rois"]):
        np.testing.assert_array_equal(cropped["masks"][index], full["masks"][y1:y2, x1:x2, index])
    np.testing.assert_equal(bare, full | {"masks": None})
    with pytest.raises(ValueError, match='"rle", "crop" or None'):
        trained.detect([image], masks=False)


def test_tiles_find_what_the_separate_images_show(trained):
    data = Data(16)
    images = [data.load_image(index) for index in range(16)]
    mosaic = np.vstack([np.hstack(images[row : row + 4]) for row in range(0, 16, 4)])
    apart = [x["rois"] + 64 * np.tile(divmod(i, 4), 2) for i, x in enumerate(trained.detect(images))]
    tiled, shrunk = (trained.detect([mosaic], masks="crop", **x)[0] for x in ({"tile": 64, "overlap": 30}, {}))

    def refound(found):
        return np.mean(compute_overlaps(np.vstack(apart), found["rois"]).max(1, initial=0) > 0.5)

    assert refound(tiled) > 0.7 > 2 * refound(shrunk)
    assert_same_detections(trained.detect(images[:1], tile=64), trained.detect(images[:1]))
