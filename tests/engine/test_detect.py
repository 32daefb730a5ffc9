import numpy as np
import pytest

from mrcnn.model import MaskRCNN
from tests.support import Data, tiny_config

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
    network, traces = model.keras_model.parts.network, []
    detect = network.detect
    monkeypatch.setattr(network, "detect", lambda *arguments: traces.append(1) or detect(*arguments))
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
