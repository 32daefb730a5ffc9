"""What matterport's users do that cannot work here gets a message that says what does."""

import keras
import numpy as np
import pytest
import skimage.draw

from mrcnn import model as modellib
from mrcnn.network.backbones.resnet import tiny_graph
from tests.support import TRAINED, Data, tiny_config


def test_a_replaced_loss_is_refused_in_training_only(monkeypatch):
    early = modellib.MaskRCNN("training", tiny_config(), None)
    monkeypatch.setattr(modellib, "mrcnn_mask_loss_graph", lambda *_: 0)
    modellib.MaskRCNN("inference", tiny_config(), None)
    message = "mrcnn_mask_loss_graph has been replaced.*MaskHead.*MASK_HEAD"
    with pytest.raises(RuntimeError, match=message):
        modellib.MaskRCNN("training", tiny_config(), None)
    with pytest.raises(RuntimeError, match=message):
        early.train(Data(), None, 0.01, 1, "heads")


@pytest.mark.parametrize("name", [x for x in modellib.__all__ if x.endswith(("_graph", "Layer"))])
def test_every_replaced_graph_function_is_refused(monkeypatch, name):
    monkeypatch.setattr(modellib, name, lambda *_: 0)
    with pytest.raises(RuntimeError, match=name):
        modellib.MaskRCNN("training", tiny_config(), None)


def test_a_replaced_mold_image_is_warned_of_in_detection(monkeypatch):
    monkeypatch.setattr(modellib, "mold_image", lambda images, config: images / 255)
    with pytest.warns(UserWarning, match="mold_image has been replaced.*mold_inputs"):
        modellib.MaskRCNN("inference", tiny_config(), None)


def test_an_overridden_build_is_warned_of_and_another_graph_refused(tmp_path):
    class Logging(modellib.MaskRCNN):
        def build(self, mode, config):
            return super().build(mode, config)

    class Rewired(modellib.MaskRCNN):
        def build(self, mode, config):
            model = super().build(mode, config)
            return keras.Model(model.inputs, model.outputs)

    with pytest.warns(UserWarning) as caught:  # noqa: PT030 (the second says that there is nothing to train)
        Logging("training", tiny_config(), tmp_path).train(Data(), None, 0.01, 0, "heads")
    assert "Logging overrides build()" in str(caught[0].message)
    with pytest.raises(TypeError, match=r"cannot run another Keras graph.*register a part"):
        Rewired("training", tiny_config(), tmp_path).train(Data(), None, 0.01, 1, "heads")


def test_detect_leaves_the_anchors_and_warns_of_a_float_image_up_to_1():
    model, image = modellib.MaskRCNN.from_checkpoint(TRAINED, DEVICE="cpu"), Data().load_image(0)
    with pytest.warns(UserWarning, match="0 to 255 are expected"):
        model.detect([image / 255])
    np.testing.assert_allclose(modellib.utils.norm_boxes(model.anchors, (64, 64)), model.get_anchors((64, 64, 3)))


@pytest.mark.parametrize("strides", [[8, 16, 32, 64, 128], [4, 8, 16, 32, 32]])
def test_strides_are_checked_against_a_callable_backbone_even_where_its_shapes_are_given(strides):
    config = tiny_config(BACKBONE_STRIDES=strides, RPN_ANCHOR_SCALES=(8, 16, 24, 32, 48))
    config.BACKBONE = lambda image, stage5, train_bn: tiny_graph(image, train_bn)
    config.COMPUTE_BACKBONE_SHAPE = lambda shape: np.array([[shape[0] // 2**n, shape[1] // 2**n] for n in range(2, 7)])
    with pytest.raises(ValueError, match=r"set BACKBONE_STRIDES = \[4, 8, 16, 32, 64\]"):
        modellib.MaskRCNN("inference", config, None)


def test_a_polygon_on_the_border_names_the_fix(tmp_path):
    class Outlined(Data):
        def load_mask(self, image_id):
            mask = np.zeros((64, 64, 1), bool)
            mask[(*skimage.draw.polygon([10, 64, 64], [10, 10, 64]), 0)] = True
            return mask, np.array([1])

    message = r"skimage\.draw\.polygon\(ys, xs, shape="
    with pytest.raises(IndexError, match=message):
        modellib.load_image_gt(Outlined(), tiny_config(), 0)
    with pytest.raises(modellib.LoaderError, match=message):
        modellib.MaskRCNN("training", tiny_config(DATA_WORKERS=1), tmp_path).train(Outlined(), None, 0.01, 1, "heads")
