import dataclasses
import json
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import tensorflow as tf

from mrcnn import load
from mrcnn.cli import main
from mrcnn.conventions import TORCHVISION
from mrcnn.inference.export.molding import anchors_for, mold
from mrcnn.inference.molding import mold_inputs
from mrcnn.model import MaskRCNN
from mrcnn.network.variables import flat_variables
from mrcnn.structures.anchors import normalised_anchors
from tests.support import TRAINED, TRAINED_BY_RECIPE, Data, run_python, tiny_config, weights_of

SIZES = [(64, 64), (200, 151), (47, 90), (333, 500)]
IMAGES = {f"{h}x{w}": cv2.resize(Data().load_image(i), (w, h)) for i, (h, w) in enumerate(SIZES)}
BLANK = {"blank": np.full((50, 70, 3), 128, np.uint8), "dot": np.zeros((1, 1, 3), np.uint8)}
ONNX = pytest.param("model.onnx", marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "settings",
    [
        {"IMAGE_RESIZE_MODE": "square", "IMAGE_MIN_DIM": 100, "IMAGE_MAX_DIM": 128},
        {"IMAGE_RESIZE_MODE": "fit", "IMAGE_MIN_DIM": 90, "IMAGE_MAX_DIM": 200, "RPN_ANCHOR_STRIDE": 2},
        {"IMAGE_RESIZE_MODE": "pad64", "IMAGE_MIN_SCALE": 1.5, "IMAGE_CHANNEL_COUNT": 1},
        {"IMAGE_RESIZE_MODE": "fit", "IMAGE_MIN_DIM": 100, "IMAGE_MAX_DIM": 167, "CONVENTIONS": "torchvision"},
        {"IMAGE_RESIZE_MODE": "square", "CONVENTIONS": "torchvision"},
        {"IMAGE_RESIZE_MODE": "fit", "IMAGE_MIN_DIM": 100, "IMAGE_MAX_DIM": 100, "CONVENTIONS": "subpixel"},
        {"IMAGE_RESIZE_MODE": "fit", "IMAGE_SCALE": 0.37, "CONVENTIONS": "subpixel", "IMAGE_CHANNEL_COUNT": 6},
        {"IMAGE_RESIZE_MODE": "fit", "IMAGE_SCALE": 0.37},
        {"IMAGE_RESIZE_MODE": "fit", "IMAGE_SCALE": 1.7},
    ],
)
def test_the_graph_resizes_and_places_anchors_as_numpy_does(settings):
    config, rng = tiny_config(**settings, RPN_ANCHOR_SCALES=(9, 14, 24, 33, 70)), np.random.default_rng(0)
    for size in [(64, 64), (1, 1), (3, 200), *rng.integers(8, 300, (12, 2))]:
        image = rng.integers(40, 256, (*size, config.IMAGE_CHANNEL_COUNT), np.uint8)
        (want,), (meta,), (window,) = mold_inputs([image], config)
        got = mold(tf.constant(image), config)
        assert got.window.numpy().tolist() == window.tolist()
        np.testing.assert_array_equal(got.meta[:11], meta[:11])
        # Rounding can put a value on either side of a whole grey level.
        errors = np.abs(got.image - want)
        assert errors.max() < 1.01
        assert np.mean(errors > 0.02) < 0.005
        anchors = anchors_for(tf.shape(got.image)[:2], config)
        np.testing.assert_allclose(anchors, normalised_anchors(config, want.shape), atol=1e-6)


def run_elsewhere(path, images):
    np.savez(given := path.with_name("images.npz"), **images)
    run_python(Path(__file__).with_name("without_mrcnn.py"), path, given, out := path.with_name("out.npz"))
    return np.load(out)


def assert_agrees(model, exported, images):
    counts = []
    for name, image in images.items():
        want = model.detect([image])[0]
        got = {key.split("/")[1]: values for key, values in exported.items() if key.startswith(f"{name}/")}
        assert got.keys() == want.keys() - {"rois"} | {"boxes"}
        assert got["class_ids"].tolist() == want["class_ids"].tolist()
        np.testing.assert_allclose(got["boxes"], want["rois"], atol=1)
        np.testing.assert_allclose(got["scores"], want["scores"], atol=2e-3)
        masks = want["masks"].transpose(2, 0, 1)
        assert (got["masks"].shape, got["masks"].dtype) == (masks.shape, bool)
        assert ((got["masks"] & masks).sum((1, 2)) >= 0.98 * (got["masks"] | masks).sum((1, 2))).all()
        if "keypoints" in want:
            np.testing.assert_allclose(got["keypoints"], want["keypoints"], atol=0.01)
            np.testing.assert_allclose(got["keypoint_scores"], want["keypoint_scores"], atol=2e-3)
            np.testing.assert_allclose(got["keypoint_visibility"], want["keypoint_visibility"], atol=2e-3)
        counts.append(int(masks.any((1, 2)).sum()))
    return counts


@pytest.mark.parametrize(
    ("name", "checkpoint"),
    [
        pytest.param("model", TRAINED, id="saved_model-matterport"),
        pytest.param("model", TRAINED_BY_RECIPE, id="saved_model-recipe"),
        pytest.param("model.onnx", TRAINED, id="onnx-matterport", marks=pytest.mark.full),
        pytest.param("model.onnx", TRAINED_BY_RECIPE, id="onnx-recipe", marks=pytest.mark.slow),
    ],
)
def test_an_export_runs_without_mrcnn_and_agrees_with_detect(tmp_path, name, checkpoint):
    assert main(["export", str(checkpoint), str(tmp_path / name), "--min-score", "0.5"]) == 0
    exported = run_elsewhere(tmp_path / name, IMAGES | BLANK)
    model = load(checkpoint, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0.5).mask_rcnn
    assert exported["class_names"].tolist() == Data().class_names
    counts = assert_agrees(model, exported, IMAGES | BLANK)
    assert sum(counts) >= 4
    assert 0 in counts


@pytest.mark.full
@pytest.mark.parametrize("name", ["model", ONNX])
def test_torchvisions_conventions_and_keypoints_export_from_a_model_on_two_replicas(tmp_path, name):
    trained = MaskRCNN.from_checkpoint(TRAINED, DEVICE="cpu")
    config = trained.config
    vars(config).update(CONVENTIONS=dataclasses.replace(TORCHVISION, head_batch_norm=True), IMAGE_RESIZE_MODE="fit")
    vars(config).update(NUM_KEYPOINTS=3, KEYPOINT_HEAD_WIDTH=16, KEYPOINT_HEAD_DEPTH=1, KEYPOINT_POOL_SIZE=4)
    vars(config).update(KEYPOINT_VISIBILITY=True, KEYPOINT_CLASSES=[1, 3])
    vars(config).update(GPU_COUNT=2, DETECTION_MIN_CONFIDENCE=0.3, DETECTION_CLASSES="every")
    model = MaskRCNN("inference", config, None)
    variables = flat_variables(model.inner_model)
    for key, values in weights_of(trained).items():
        variables[key].assign(values)
    # Or the untrained heatmaps are so flat that rounding picks their peaks.
    variables["mrcnn_keypoint/kernel"].assign(variables["mrcnn_keypoint/kernel"] * 100)
    evidence = variables["mrcnn_keypoint_visibility/kernel"]
    evidence.assign(np.random.default_rng(0).normal(0, 0.05, evidence.shape))
    model.export(tmp_path / name)
    assert sum(assert_agrees(model, run_elsewhere(tmp_path / name, IMAGES | BLANK), IMAGES | BLANK)) >= 4


@pytest.mark.full
def test_small_masks_unmold_to_the_full_ones_and_an_export_replaces_an_earlier_one(tmp_path):
    from mrcnn.utils import unmold_mask

    model, image = MaskRCNN.from_checkpoint(TRAINED, "training", tmp_path, DEVICE="cpu"), IMAGES["200x151"]
    model.export(tmp_path / "out/1", masks=None)
    assert tf.saved_model.load(str(tmp_path / "out/1"))(image).keys() == {"boxes", "class_ids", "scores"}
    model.export(tmp_path / "out/1", masks="small")
    got, want = (
        tf.saved_model.load(str(tmp_path / "out/1"))(image),
        MaskRCNN.from_checkpoint(TRAINED).detect([image])[0],
    )
    np.testing.assert_array_equal(unmold_mask(got["masks"][0], got["boxes"][0], image.shape), want["masks"][..., 0])
    (tmp_path / "out/1/assets.extra/tf_serving_warmup_requests").touch()
    with pytest.raises(FileExistsError):
        model.export(tmp_path / "out/1")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["1"]
    assert json.loads((tmp_path / "out/1/assets.extra/names.json").read_text()) == {"class_names": Data().class_names}


@pytest.mark.full
def test_a_backbone_with_gelu_converts_to_onnx(tmp_path, caplog):
    def backbone(image, **_):
        layers = (tf.keras.layers.Conv2D(8, 2**n, 2**n, activation="gelu", name=f"c{n}") for n in range(2, 6))
        return [layer(image / 50) for layer in layers]

    model, images = MaskRCNN("inference", tiny_config(BACKBONE=staticmethod(backbone)), None), {"one": IMAGES["64x64"]}
    model.export(tmp_path / "model.onnx")
    assert "not supported" not in caplog.text
    assert sum(assert_agrees(model, run_elsewhere(tmp_path / "model.onnx", images), images))


def test_an_export_never_replaces_other_files_and_explains_what_it_cannot_do(tmp_path, monkeypatch):
    model = MaskRCNN("inference", tiny_config(), None)
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(OSError, match=r"notes\.txt (was not written by mrcnn|is a file)"):
            model.export(path)
    with pytest.raises(ValueError, match=r"ends in \.onnx"):
        model.export(tmp_path / "model.h5")
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    with pytest.raises(ImportError, match="pip install tf2onnx"):
        model.export(tmp_path / "model.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
