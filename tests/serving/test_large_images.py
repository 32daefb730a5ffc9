"""A client cannot read the server's log, so the answer has to say when objects may have vanished."""

import cv2
import numpy as np

import mrcnn
from mrcnn.serving.answers import answer_for
from tests.support import TRAINED_BY_RECIPE, Data


def test_every_client_is_told_of_an_image_whose_objects_vanish():
    model = mrcnn.load(TRAINED_BY_RECIPE, DEVICE="cpu")
    mosaic = np.vstack([np.hstack([Data(100).load_image(10 * y + x) for x in range(10)]) for y in range(7)])
    assert "640 x 448" in answer_for(model, mosaic).warning
    assert "576 x 448" in answer_for(model, mosaic[:, :576]).warning
    assert not answer_for(model, Data().load_image(1)).warning
    assert not answer_for(model, cv2.resize(Data().load_image(1), (640, 640))).warning
