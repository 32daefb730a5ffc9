"""Registering parts, what they bring with them, and the mistakes that are refused."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from mrcnn import load
from mrcnn.cli import main
from mrcnn.extend import FPN, RPN, Loss, MaskHead, RoiHead, register_part
from mrcnn.loader.batches import collate
from mrcnn.loader.example import ExampleSource
from mrcnn.model import DatasetError, MaskRCNN, ScaleJitter
from mrcnn.network import parts
from mrcnn.network.variables import flat_variables
from tests.support import TRAINED, Data, tiny_config, weights_of


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(parts, "_PARTS", dict(parts._PARTS))
    register_part("area")(AreaHead)


class AreaHead(RoiHead):
    loss_names = ("area_loss",)
    labels = {"areas": tf.TensorSpec([], tf.float32)}

    def __init__(self, config, layer="mrcnn_area"):
        super().__init__(config)
        self.dense = keras.layers.Dense(1, name=layer)

    def losses(self, features, rois, truth):
        errors = tf.abs(self.predict(features, rois)["areas"] - truth.of(rois, "areas"))
        return {"area_loss": Loss.over(errors, rois.real)}

    def predict(self, features, rois):
        corners = features.points_in(rois.boxes, tf.constant([[[0.0, 0.0], [1.0, 1.0]]]))
        placed = {} if features.frames is None else {"corners": features.to_image(corners, rois)}
        return {"areas": self.dense(features.crop(rois, 1)[:, 0, 0])[:, 0], **placed}


class Areas(Data):
    def load_areas(self, image_id):
        return self.load_mask(image_id)[0].sum((0, 1))


def test_labels_stay_with_their_objects_when_some_are_dropped():
    class Classes(Data):
        def load_copies(self, image_id):
            return self.load_mask(image_id)[1] * 10

    data, labels = Classes(30, {3: "empty"}), {"copies": np.zeros((), np.int64)}
    config = tiny_config(MAX_GT_INSTANCES=2, TRAIN_ON_EMPTY_IMAGES=True)
    source = ExampleSource(data, config, 0, shuffle=False, augmentation=ScaleJitter(2, 3), labels=labels)
    batch = collate([source.example(draw) for draw in range(30)])
    assert np.count_nonzero(batch["gt_class_ids"]) < sum(len(data.load_copies(x)) for x in range(30))
    np.testing.assert_array_equal(batch["gt_copies"], batch["gt_class_ids"] * 10)


def test_a_head_trains_and_its_outputs_reach_results_in_the_images_pixels(tmp_path):
    model = MaskRCNN("training", tiny_config(EXTRA_HEADS=["area"], LOSS_WEIGHTS={"area_loss": 0.001}), tmp_path)
    model.load_weights(TRAINED)
    with pytest.raises(DatasetError, match="no method load_areas"):
        model.train(Data(), None, 0.01, 3, "mrcnn_area")
    before = model.keras_model.get_layer("mrcnn_area").get_weights()
    model.train(Areas(), None, 0.01, 3, "mrcnn_area")
    assert model.keras_model.get_layer("mrcnn_area").get_weights()[1] > before[1]
    assert len(model.keras_model.get_weights()) == len(weights_of(model))

    detector = MaskRCNN.from_checkpoint(model.find_last(), DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0.3)
    large = Data().load_image(0).repeat(2, 0).repeat(2, 1)
    for found in (
        detector.detect([large])[0],
        detector.detect([np.pad(large, [(96, 0), (0, 0), (0, 0)])], tile=128)[0],
    ):
        assert len(found["areas"]) == len(found["rois"]) > 0
        near = np.abs(found["corners"][..., ::-1].reshape(-1, 4) - found["rois"]).max(1) < 3
        assert near.mean() > 0.5  # an object that is joined across a seam keeps one tile's outputs

    Image.fromarray(large).save(tmp_path / "photo.png")
    flags = ["--out", tmp_path / "found", "--device", "cpu", "--set", "DETECTION_MIN_CONFIDENCE=0.3"]
    assert not main(list(map(str, ["detect", model.find_last(), tmp_path / "photo.png", *flags])))
    written = json.loads((tmp_path / "found/detections.json").read_text())["annotations"]
    loaded = load(model.find_last(), DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0.3)
    assert [x["outputs"]["areas"] for x in written] == pytest.approx(loaded(large).areas, rel=1e-4)

    del parts._PARTS["area"]
    with pytest.raises(ValueError, match=r"EXTRA_HEADS needs the part 'area', which is not registered.*import"):
        MaskRCNN.from_checkpoint(model.find_last())


def test_the_dense_backward_pass_of_another_rpn_gives_the_built_in_ones_gradients():
    @register_part("same")
    class Same(RPN):
        def head(self, level):
            return super().head(level)

    results = []
    for name in ("rpn", "same"):
        model = MaskRCNN("training", tiny_config(RPN_HEAD=name), None)
        model.load_weights(TRAINED)
        batch = {**collate([ExampleSource(Data(), model.config, 0).example(0)]), "anchors": model.get_anchors((64, 64))}
        with tf.GradientTape() as tape:
            total = sum(
                x.mean() for x in model.network.losses(tf.nest.map_structure(tf.constant, batch), True).values()
            )
        variables = flat_variables(model.keras_model)
        results.append(tape.gradient(total, [variables[f"{x}/kernel"] for x in ("rpn_bbox_pred", "fpn_p2")]))
    for got, want in zip(*results, strict=True):
        assert 0 <= np.linalg.norm(got - want) < 1e-4 * np.linalg.norm(want)


def test_a_neck_of_ones_own_is_built_into_the_pyramid():
    @register_part("normalised")
    class Normalised(FPN):
        def levels(self, stages):
            return [
                keras.layers.LayerNormalization(name=f"fpn_norm{n}")(x) for n, x in enumerate(super().levels(stages))
            ]

    model = MaskRCNN("inference", tiny_config(NECK="normalised"), None)
    assert "fpn_norm0/gamma" in weights_of(model)
    assert model.detect([Data().load_image(0)])[0]["masks"].shape[:2] == (64, 64)


class Idle(AreaHead):
    def __init__(self, config):
        super().__init__(config)
        self.spare = [keras.layers.Dense(1, name="mrcnn_spare")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"EXTRA_HEADS": [{"name": "area", "layer": "area"}]}, "'area' of AreaHead needs a name that starts with"),
        ({"EXTRA_HEADS": [{"name": "area", "width": 3}]}, "options.*width"),
        ({"EXTRA_HEADS": ["idle"]}, "'mrcnn_spare' of Idle has no weights yet"),
        ({"EXTRA_HEADS": ["area", {"name": "area", "layer": "mrcnn_other"}]}, "Two losses are named 'area_loss'"),
        ({"EXTRA_HEADS": ["area"], "LOSS_WEIGHTS": {"aera_loss": 1}}, "LOSS_WEIGHTS.*aera_loss"),
        ({"BOX_STAGE": "area"}, "needs a subclass of BoxStage"),
    ],
)
def test_mistakes_in_a_part_are_named(settings, message):
    register_part("idle")(Idle)
    with pytest.raises(ValueError, match=message):
        MaskRCNN("training", tiny_config(**settings), None)


def test_a_plain_tensor_as_a_loss_and_an_unknown_label_are_named(monkeypatch):
    model, labels = MaskRCNN("training", tiny_config(EXTRA_HEADS=["area"]), None), {"areas": np.float32(0)}
    example = ExampleSource(Areas(), model.config, 0, labels=labels).example(0)
    batch = tf.nest.map_structure(tf.constant, {**collate([example]), "anchors": model.get_anchors((64, 64))})
    for name, message in (("areas", r"Expected a Loss, as from Loss\.over"), ("aeras", "no label 'aeras', only areas")):
        monkeypatch.setattr(AreaHead, "losses", lambda _, f, rois, truth, x=name: {"area_loss": truth.of(rois, x)})
        with pytest.raises(ValueError, match=message):
            model.network.losses(batch, True)


def test_built_in_names_cannot_be_taken():
    with pytest.raises(ValueError, match="built-in"):
        register_part("mask")(type("Mine", (MaskHead,), {}))
