"""`mrcnn.load` on an ONNX file gives what it gives on the checkpoint."""

import json
import re

import numpy as np
import pytest

import mrcnn
from mrcnn.cli import main
from mrcnn.datasets import Shapes
from mrcnn.datasets.splits.stored import RunSplit
from mrcnn.model import MaskRCNN
from mrcnn.network.variables import flat_variables
from tests.export.test_export import BLANK, IMAGES, run_elsewhere
from tests.inference.test_counting import discs
from tests.network.test_pruning import PRUNED
from tests.support import TRAINED, TRAINED_BY_RECIPE, Data, weights_of

pytestmark = pytest.mark.slow
SETTINGS = {"DEVICE": "cpu", "IMAGE_MAX_DIM": 256, **PRUNED}
CROWD = discs(7, 8)[0]


@pytest.fixture(scope="module")
def checkpoint():
    return mrcnn.load(TRAINED_BY_RECIPE, **SETTINGS)


@pytest.fixture(scope="module")
def path(checkpoint, tmp_path_factory):
    checkpoint.export(path := tmp_path_factory.mktemp("export") / "model.onnx")
    return path


def assert_same(found, expected):
    assert found.names.tolist() == expected.names.tolist()
    assert found.capped == expected.capped
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=1)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-3)
    assert (found.masks != expected.masks).sum() <= 0.001 * expected.masks.sum()


def by_place(found):
    """Like objects have like scores, whose order rounding decides."""
    return found[np.lexsort((found.boxes[:, :2] // 32).T)]


def test_whole_images_and_crowds_and_tiles(path, checkpoint):
    model, images = mrcnn.load(path), [*IMAGES.values(), *BLANK.values()]
    assert model.class_names == checkpoint.class_names
    for found, expected in zip(model(images), checkpoint(images), strict=True):
        assert_same(found, expected)
    for tile in (None, 128):
        found = model(CROWD, tile=tile)
        assert len(found) == 56
        assert_same(by_place(found), by_place(checkpoint(CROWD, tile=tile)))


def test_the_threshold_and_the_size_can_still_be_set(path):
    settings, image = {"DETECTION_MIN_CONFIDENCE": 0.02, "DETECTION_CLASSES": "every", "IMAGE_MAX_DIM": 64}, CROWD[:96]
    found = mrcnn.load(path, **settings)(image)
    assert found.scores.min() < 0.3
    assert_same(by_place(found), by_place(mrcnn.load(TRAINED_BY_RECIPE, **SETTINGS | settings)(image)))


def test_evaluate_gives_the_checkpoints_scores(path, checkpoint):
    expected = mrcnn.evaluate(checkpoint, Data())
    assert expected.mask["AP"] > 0.3
    for source in (path, mrcnn.load(path)):
        assert mrcnn.evaluate(source, Data()).mask == pytest.approx(expected.mask, abs=2e-3)


@pytest.mark.full
def test_keypoints_and_the_models_own_tiles_with_matterports_heads_and_no_masks(tmp_path):
    trained = MaskRCNN.from_checkpoint(TRAINED, DEVICE="cpu")
    config = trained.config
    vars(config).update(NUM_KEYPOINTS=3, KEYPOINT_HEAD_WIDTH=16, KEYPOINT_HEAD_DEPTH=1, KEYPOINT_POOL_SIZE=4)
    vars(config).update(IMAGE_RESIZE_MODE="fit", IMAGE_SCALE=1.0, USE_MASKS=False, DETECTION_MIN_CONFIDENCE=0.5)
    network, weights = MaskRCNN("inference", config, None), weights_of(trained)
    for key, variable in flat_variables(network.inner_model).items():
        # Without the factor, the untrained heatmaps are so flat that rounding picks their peaks.
        variable.assign(weights.get(key, variable * (100 if key == "mrcnn_keypoint/kernel" else 1)))
    network.keras_model.save_weights(tmp_path / "keypoints.h5")
    # The checkpoint has no provenance, and lies in a run's folder as an earlier release's does.
    mrcnn.datasets.write(Data(4), tmp_path / "data", "coco-polygons")
    names = RunSplit(tmp_path / "data", None).names()
    (tmp_path / "run.json").write_text(json.dumps({"split": names}))
    (tmp_path / "config.yaml").write_text("data: data")
    checkpoint = mrcnn.load(tmp_path / "keypoints.h5", DEVICE="cpu")
    with pytest.warns(UserWarning, match="Outside mrcnn, the ONNX file cuts no tiles"):
        checkpoint.export(path := tmp_path / "elsewhere/keypoints.onnx")
    mosaic = np.vstack([np.hstack([Data().load_image(3 * row + column) for column in range(3)]) for row in range(2)])
    found, expected = mrcnn.load(path)(mosaic), checkpoint(mosaic)
    assert len(expected) > config.DETECTION_MAX_INSTANCES
    assert found.outputs.keys() == expected.outputs.keys() > {"keypoints"}
    for name, values in expected.outputs.items():
        np.testing.assert_allclose(found.outputs[name], values, atol=0.01)
    assert len(mrcnn.load(path).engine.provenance.images) == len(names["train"]) == 3


@pytest.mark.parametrize("setting", [{"DETECTION_NMS_THRESHOLD": 0.9}, {"DETECTION_MAX_INSTANCES": 7}])
def test_a_setting_that_is_built_in_is_refused(path, setting):
    with pytest.raises(ValueError, match=f"Export the checkpoint again with --set {next(iter(setting))}"):
        mrcnn.load(path, **setting)


def read(path):
    return pytest.importorskip("onnx").load(path)


def with_description(model, **changes):
    (entry,) = (each for each in model.metadata_props if each.key == "mrcnn")
    entry.value = json.dumps(json.loads(entry.value) | changes)
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.SerializeToString()[:100_000], "damaged or cut off"),
        (lambda _: b"", "is empty"),
        (lambda _: b"<!DOCTYPE html><html></html>", "a web page"),
        (lambda model: model.ClearField("metadata_props") or model.SerializeToString(), "holds no settings"),
        (lambda model: with_description(model, format=99), "Upgrade mask-rcnn"),
        (lambda model: with_description(model, class_names=7), "settings in .* are damaged"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_with_the_cause(path, tmp_path, change, message):
    (bad := tmp_path / "bad.onnx").write_bytes(change(read(path)))
    with pytest.raises(ValueError, match=message) as error:
        mrcnn.load(bad)
    assert str(bad) in str(error.value)


def test_int8_keeps_the_objects_and_prints_what_evaluate_gives(tmp_path, capfd):
    path = tmp_path / "int8.onnx"
    mrcnn.datasets.write({"train": Shapes(range(12, 50), 64), "val": Data()}, tmp_path / "data", "coco-polygons")
    assert main(["export", str(TRAINED_BY_RECIPE), str(path), "--int8", str(tmp_path / "data")]) == 0
    printed = capfd.readouterr()
    assert not printed.err
    rows = {name: float(ap) for name, ap in re.findall(r"(?m)^(float32|int8) +\S+ +(\S+) +\d+$", printed.out)}
    for name, source in (("float32", TRAINED_BY_RECIPE), ("int8", path)):
        assert rows[name] == pytest.approx(mrcnn.evaluate(source, tmp_path / "data").mask["AP"], abs=2e-3)
    assert rows["int8"] > rows["float32"] - 0.05
    assert sum(each.data_type == each.INT8 for each in read(path).graph.initializer) > 20
    assert run_elsewhere(path, {"crowd": CROWD[:64, :64]})["crowd/class_ids"].size == 4


def test_int8_is_refused_before_the_export_begins(checkpoint, tmp_path):
    with pytest.raises(ValueError, match="Only ONNX can be quantised"):
        mrcnn.quantise(checkpoint, Data(), tmp_path / "saved")
    with pytest.raises(FileNotFoundError, match="missing"):
        mrcnn.quantise(checkpoint, tmp_path / "missing", tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
