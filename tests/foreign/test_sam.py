"""The published SAM 2.1, against the masks that transformers computes from it."""

import numpy as np
import pytest

from mrcnn.datasets import Shapes
from mrcnn.outlining.outliner import SAM
from mrcnn.outlining.sam import Sam
from mrcnn.weights.sam import read_sam

pytestmark = pytest.mark.full


def test_logits_and_estimated_ious_equal_the_sources(in_pytorch):
    noise = np.random.default_rng(0).integers(0, 40, (1024, 1024, 3))
    image = (Shapes([4], 1024).load_image(0) * 0.8 + noise).astype(np.uint8)
    boxes = np.array([[100, 200, 500, 450], [0, 0, 1024, 1024], [700.5, 30.25, 730, 90]], np.float32)
    want_logits, want_ious = in_pytorch("masks", (SAM, image, boxes), "sam_in_pytorch.py")[1]

    sam = Sam(read_sam())
    every_cell = np.tile([0, 0, 64, 64], (len(boxes), 1))
    logits, ious = sam.decode(sam.encode(image), boxes, every_cell)
    errors = np.abs(logits - want_logits).max() / np.abs(want_logits).max(), np.abs(ious - want_ious).max()
    print("largest errors: {:.1e} of the largest logit, {:.1e} in IoU".format(*errors))
    assert max(errors) < 1e-4
