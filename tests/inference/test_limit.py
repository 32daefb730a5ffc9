import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mrcnn
from mrcnn.inference.limit import InstanceLimitWarning
from mrcnn.model import MaskRCNN
from tests.support import TRAINED, Data

FULL, EMPTY = Data().load_image(0), np.zeros((64, 64, 3), np.uint8)


@pytest.fixture(scope="module")
def model():
    return mrcnn.load(TRAINED, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0.5, DETECTION_MAX_INSTANCES=1)


@pytest.mark.parametrize("tile", [None, 64])
def test_a_full_list_warns_and_its_image_is_marked(model, tile):
    with pytest.warns(InstanceLimitWarning, match=r"DETECTION_MAX_INSTANCES \(1\)") as caught:
        (result,) = model.mask_rcnn.detect([FULL], tile=tile)
    assert [x.filename for x in caught if x.category is InstanceLimitWarning] == [__file__]
    assert set(result) == {"rois", "class_ids", "scores", "masks"}
    with pytest.warns(InstanceLimitWarning) as caught:
        found = model([EMPTY, FULL], tile=tile)
    assert [x.filename for x in caught if x.category is InstanceLimitWarning] == [__file__]
    assert [(len(each), each.capped, each[:0].capped) for each in found] == [(0, False, False), (1, True, True)]


class Rebuilding(MaskRCNN):
    """As a script for matterport's code would write it. Its dicts are new, and it knows none of our keywords."""

    def detect(self, images, verbose=0):
        return [dict(found, scores=found["scores"] / 2) for found in super().detect(images, verbose)]


def test_threads_learn_only_of_their_own_images_through_a_subclass(model):
    own = Rebuilding.from_checkpoint(TRAINED, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0.5, DETECTION_MAX_INSTANCES=1)
    wrapped = mrcnn.Model(own)
    with warnings.catch_warnings(), ThreadPoolExecutor(4) as threads:
        warnings.simplefilter("error", InstanceLimitWarning)
        found = [each for (each,) in threads.map(wrapped.find, [[FULL], [EMPTY]] * 4)]
    assert [each.capped for each in found] == [True, False] * 4
    np.testing.assert_allclose(found[0].scores, model.find([FULL])[0].scores / 2)
    assert wrapped.mask_rcnn is own
