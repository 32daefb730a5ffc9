"""What `mrcnn.load` and `mrcnn.evaluate` make of pixels for a checkpoint without INTENSITY_SCALING."""

import numpy as np
import pytest
from PIL import Image

import mrcnn
from mrcnn.model import MaskRCNN
from mrcnn.weights.h5 import read_h5
from tests.support import TRAINED, Data, tiny_config


class Deep(Data):
    def load_image(self, image_id):
        return super().load_image(image_id).astype(np.uint16) * 16


def test_copies_at_other_depths_get_the_photos_results():
    model, photo = mrcnn.load(TRAINED, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0.3), Data().load_image(1)
    want = model(photo).scores.tolist()
    assert want
    for copy in (photo * np.uint16(257), photo * np.uint16(16), photo / 255, photo.astype(float)):
        assert model(copy).scores.tolist() == want
    assert model(Image.new("RGBA", (64, 64), (9, 9, 9, 255)).crop((0, 0, 80, 64))).image[0, 70].tolist() == [255] * 3


def test_evaluation_scores_a_deeper_copy_alike_and_has_nothing_to_note():
    got, want = (mrcnn.evaluate(TRAINED, data, DEVICE="cpu") for data in (Deep(2), Data(2)))
    assert (got.mask, got.notes) == (want.mask, want.notes)
    assert not any("INTENSITY_SCALING" in note for note in got.notes)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*INTENSITY_SCALING")
def test_a_model_that_learned_from_unscaled_values_keeps_them(tmp_path):
    model = MaskRCNN("training", tiny_config(STEPS_PER_EPOCH=1, VALIDATION_STEPS=1), str(tmp_path))
    model.train(Deep(2), Deep(2), 1e-6, 1, "heads")
    assert read_h5(model.find_last()).config["TRAINED_UNSCALED"]
    assert mrcnn.load(model.find_last(), DEVICE="cpu").config.INTENSITY_SCALING is None


def test_a_checkpoints_mask_rcnn_is_scored_as_the_checkpoint_is():
    got = mrcnn.evaluate(MaskRCNN.from_checkpoint(TRAINED, DEVICE="cpu"), Deep(2))
    assert got.mask == mrcnn.evaluate(TRAINED, Data(2), DEVICE="cpu").mask
