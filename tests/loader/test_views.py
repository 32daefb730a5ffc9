"""Zooming and cropping as part of resizing."""

import numpy as np
import pytest
from PIL import Image

from mrcnn.config import validate
from mrcnn.datasets.dataset import Dataset
from mrcnn.loader.augmentation import Flip, Zoom
from mrcnn.loader.example import load_image_gt
from tests.support import tiny_config

FIT = {"IMAGE_RESIZE_MODE": "fit", "CONVENTIONS": "subpixel", "IMAGE_MIN_DIM": 192, "IMAGE_MAX_DIM": 192}


class Squares(Dataset):
    """One dark image with a bright square at each of `corners`, and a keypoint at each square's centre."""

    def __init__(self, size, corners, side=41):
        super().__init__()
        self.masks, self.centres = np.zeros((*size, len(corners)), bool), np.add(corners, side // 2)
        for index, (top, left) in enumerate(corners):
            self.masks[top : top + side, left : left + side, index] = True
        self.pixels = np.uint8(np.dstack([self.masks.any(2) * 255] * 3))
        self.add_class("squares", 1, "square")
        self.add_image("squares", 0, None)
        self.prepare()

    def load_image(self, image_id):
        return self.pixels

    def load_mask(self, image_id):
        return self.masks, np.ones(len(self.centres), np.int32)

    def load_keypoints(self, image_id):
        return np.float32([[[x, y, 2]] for y, x in self.centres])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"TRAIN_CROP_DIM": 128},
        {"IMAGE_SCALE": 1.3, "TRAIN_CROP_DIM": 128},
        {"IMAGE_SCALE": 0.8, "TRAIN_CROP_DIM": 128, "CONVENTIONS": "matterport"},
    ],
)
def test_masks_and_keypoints_stay_on_their_objects(settings):
    data, config = Squares((230, 310), [(5, 5), (60, 100), (150, 260)]), tiny_config(**FIT | settings, NUM_KEYPOINTS=1)
    np.random.seed(0)
    shapes, sides = set(), []
    for _ in range(30):
        image, _, _, boxes, masks, points = load_image_gt(
            data, config, 0, augmentation=[Zoom(0.6, 1.5), Flip(0.5, 0.5)], with_keypoints=True
        )
        shapes.add(image.shape[:2])
        assert (image[..., 0][masks.any(2)] > 60).all()
        assert (image[..., 0][~masks.any(2)] < 195).all()
        for box, (point,) in zip(boxes, points, strict=True):
            # Not cut by the crop, which rounding may leave two pixels short of the canvas.
            if (box[:2] > 2).all() and (box[2:] + 2 < image.shape[:2]).all():
                sides.append(box[2] - box[0])
                np.testing.assert_allclose(point[1::-1], (box[:2] + box[2:] - 1) / 2, atol=1)
    usual = 41 * settings.get("IMAGE_SCALE", 192 / 310)
    assert shapes == {(128, 128) if settings else (160, 192)}
    assert 0.55 < min(sides) / usual < 0.75
    assert 1.25 < max(sides) / usual < 1.55


def test_zooming_in_shows_detail_that_the_resized_image_has_lost():
    data = Squares((384, 384), [(0, 0)])
    data.pixels[:] = np.arange(384)[:, None] % 2 * 200
    plain, zoomed = (load_image_gt(data, tiny_config(**FIT), 0, augmentation=x)[0] for x in (None, Zoom(2, 2)))
    assert (np.unique(plain).tolist(), np.unique(zoomed).tolist()) == ([100], [0, 200])


def test_shrinking_averages_as_pillows_box_filter_does():
    data = Squares((576, 576), [(0, 0)])
    data.pixels[:] = np.random.default_rng(0).integers(0, 256, data.pixels.shape)
    want = Image.fromarray(data.pixels).resize((192, 192), Image.Resampling.BOX)
    np.testing.assert_allclose(load_image_gt(data, tiny_config(**FIT), 0)[0], want, atol=1)


@pytest.mark.parametrize(
    ("limits", "size", "want"),
    [
        ((512, 1024, 0), (900, 1200), (768, 1024)),
        ((0, 1024, 0), (64, 96), (64, 96)),
        ((64, 1024, 2), (64, 96), (128, 192)),
    ],
)
def test_the_limits_of_the_size_mean_what_they_do_for_matterport(limits, size, want):
    settings = dict(zip(("IMAGE_MIN_DIM", "IMAGE_MAX_DIM", "IMAGE_MIN_SCALE"), limits, strict=True))
    assert load_image_gt(Squares(size, [(0, 0)]), tiny_config(**FIT | settings), 0)[0].shape[:2] == want


def test_padding_is_the_mean_pixel():
    image = load_image_gt(Squares((100, 192), [(0, 0)]), tiny_config(**FIT, MEAN_PIXEL=[1, 2, 3]), 0)[0]
    assert np.unique(image[100:].reshape(-1, 3), axis=0).tolist() == [[1, 2, 3]]


def test_most_crops_of_a_sparse_image_hold_an_object_and_the_rest_lie_anywhere():
    data, config = Squares((900, 900), [(700, 80)]), tiny_config(**FIT, IMAGE_SCALE=1, TRAIN_CROP_DIM=64)
    np.random.seed(0)
    assert load_image_gt(data, config, 0)[0].shape == (928, 928, 3)
    crops = [load_image_gt(data, config, 0, augmentation=Flip(0))[3] for _ in range(60)]
    corners = {tuple(boxes[0, :2]) for boxes in crops if len(boxes) and (boxes[0, 2:] - boxes[0, :2] == 41).all()}
    assert 35 < len(corners) < 55


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"IMAGE_SCALE": 2}, "IMAGE_SCALE is 2. Set it to None, since IMAGE_RESIZE_MODE is 'square'"),
        (FIT | {"TRAIN_CROP_DIM": 100}, "TRAIN_CROP_DIM is 100. Set it to a multiple of 64"),
        (FIT | {"IMAGE_SCALE": 0}, "IMAGE_SCALE is 0"),
    ],
)
def test_settings_that_cannot_work_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        validate(tiny_config(**settings))
