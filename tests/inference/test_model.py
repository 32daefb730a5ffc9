"""Model stands on its engine alone, and MaskRCNN on Model."""

import pickle

import numpy as np
import pytest
from PIL import Image

import mrcnn
from mrcnn.inference.scoring_model import scoring_model
from mrcnn.model import MaskRCNN
from mrcnn.weights.h5 import read_h5, write_h5
from tests.support import TRAINED, TRAINED_BY_RECIPE, Data, run_python

IMAGE = Data().load_image(2)

ANOTHER_ENGINE = """
import sys, numpy as np, mrcnn, mrcnn.serving.answers
from mrcnn.inference.engine import Prediction
from tests.support import tiny_config

class LeftHalf:
    config, provenance, memory_errors, concurrency = tiny_config(), None, (MemoryError,), 1

    def run(self, images, rules):
        detections = np.float32([[0, 0, 1, 31 / 63, 2, 0.75]])
        return [Prediction(detections, np.ones((1, 14, 14), "f"), {}, False)] * len(images)

model, image = mrcnn.Model.around(LeftHalf(), LeftHalf.config), np.zeros((64, 64, 3), np.uint8)
assert model(image).boxes.tolist() == [[0, 0, 64, 32]] and model(image).masks.sum() == 64 * 32
assert mrcnn.detect(model, *sys.argv[1:]).objects == len(mrcnn.serving.answers.answer_for(model, image).objects) == 1
assert callable(mrcnn.evaluate) and "tensorflow" not in sys.modules
"""

WITHOUT_MATTERPORT = """
import sys, mrcnn, mrcnn.serving.answers
from tests.support import TRAINED, Data

model = mrcnn.load(TRAINED, DEVICE="cpu")
assert len(model(sys.argv[1])) and mrcnn.detect(model, sys.argv[1], sys.argv[2] + "/found").objects
assert mrcnn.evaluate(model, Data(1)).mask["AP"]
mrcnn.serving.answers.warm_up(model)
model.export(sys.argv[2] + "/saved")
assert not [name for name in sys.modules if name.startswith(("mrcnn.matterport", "mrcnn.training"))]
"""


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "a.png")
    return tmp_path / "a.png"


def test_another_engine_needs_no_tensorflow(photo, tmp_path):
    pytest.importorskip("pydantic")
    run_python("-c", ANOTHER_ENGINE, photo, tmp_path / "out")


@pytest.mark.slow
def test_a_loaded_model_imports_neither_matterports_code_nor_training(photo, tmp_path):
    pytest.importorskip("pydantic")
    run_python("-c", WITHOUT_MATTERPORT, photo, tmp_path)


@pytest.mark.parametrize("checkpoint", [TRAINED, TRAINED_BY_RECIPE])
def test_the_mask_rcnn_of_a_loaded_model_has_its_layers_and_writes_the_same_groups(checkpoint, tmp_path):
    model = mrcnn.load(checkpoint, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0.5)
    before = model(IMAGE)
    assert len(before)
    np.testing.assert_equal(model.mask_rcnn.detect([IMAGE])[0], before.to_dict())
    model.mask_rcnn.keras_model.save_weights(tmp_path / "saved.h5")
    stored = read_h5(tmp_path / "saved.h5")
    np.testing.assert_equal(stored.groups, read_h5(checkpoint).groups)

    stored.class_names = ["BG", "a", "b", "c"]
    stored.groups["mrcnn_class_logits"]["mrcnn_class_logits/bias"] = np.float32([0, 0, 99, 0])
    write_h5(tmp_path / "other.h5", stored)
    model.mask_rcnn.load_weights(tmp_path / "other.h5")
    assert set(model.find([IMAGE])[0].names) == {"b"}
    assert "other.h5" in repr(model)


def test_a_subclasss_mold_inputs_serves_calls_and_scores():
    class Inverted(MaskRCNN):
        def mold_inputs(self, images):
            return super().mold_inputs([255 - image for image in images])

    class Negatives(Data):
        def load_image(self, image_id):
            return 255 - super().load_image(image_id)

    own, plain = (x.from_checkpoint(TRAINED, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0.5) for x in (Inverted, MaskRCNN))
    np.testing.assert_equal(mrcnn.Model(own)(255 - IMAGE).to_dict(), plain.detect([IMAGE])[0])
    assert mrcnn.evaluate(own, Negatives(2)).mask == mrcnn.evaluate(TRAINED, Data(2), DEVICE="cpu").mask


def test_a_model_follows_its_mask_rcnn_when_that_is_patched_or_replaced():
    model = mrcnn.load(TRAINED, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0.5)
    before, mold_inputs = model(IMAGE).to_dict(), model.mask_rcnn.mold_inputs
    assert len(before["rois"])
    model.mask_rcnn.mold_inputs = lambda images: mold_inputs([255 - image for image in images])
    np.testing.assert_equal(model(255 - IMAGE).to_dict(), before)
    model.mask_rcnn = other = MaskRCNN.from_checkpoint(TRAINED, DEVICE="cpu", DETECTION_MAX_INSTANCES=7)
    assert model.config is other.config
    np.testing.assert_equal(model(IMAGE).to_dict(), other.detect([IMAGE])[0])


def test_a_subclass_of_model_keeps_its_constructor_and_its_methods():
    class Counter(mrcnn.Model):
        def __init__(self, path, least):
            super().__init__(MaskRCNN.from_checkpoint(path, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=least))

        def count(self, image):
            return len(self(image))

    counter = Counter(TRAINED, 0.5)
    assert counter.count(IMAGE) == len(counter.mask_rcnn.detect([IMAGE])[0]["rois"]) > 0


def test_a_network_in_training_is_scored_as_its_checkpoint_is():
    network = MaskRCNN.from_checkpoint(TRAINED, "training", DEVICE="cpu").inner_model
    found = scoring_model(network, {})(IMAGE)
    assert len(found)
    np.testing.assert_equal(found.to_dict(), scoring_model(TRAINED, {"DEVICE": "cpu"})(IMAGE).to_dict())
    assert scoring_model(network, {}).engine is scoring_model(network, {}).engine
    unpasted = scoring_model(network, {}).find([IMAGE], paste=False)[0]
    np.testing.assert_equal(pickle.loads(pickle.dumps(unpasted))[:2].masks, found.masks[:2])
