"""Keypoints on their way from a dataset to the network."""

import random

import albumentations
import cv2
import imgaug.augmenters as iaa
import numpy as np
import pytest

from mrcnn.config import CocoKeypointConfig, validate
from mrcnn.datasets.dataset import DatasetError
from mrcnn.keypoint_layout import layout_of, make_layout
from mrcnn.loader.augmentation import Flip, ScaleJitter, plain_steps
from mrcnn.loader.example import load_image_gt
from mrcnn.matterport.generator import data_generator
from mrcnn.training.checking import check
from mrcnn.utils import Dataset
from tests.support import tiny_config

NAMES = ("nose", "left_paw", "right_paw")


class Spots(Dataset):
    """One object, known by its box, with a spot of its own channel at each point."""

    def __init__(self, points=((70, 25, 2), (40, 60, 1), (100, 70, 2))):
        super().__init__()
        self.points = [points]
        self.add_class("spots", 1, "cat")
        self.add_image("spots", 0, None)
        self.prepare()

    def load_image(self, image_id):
        ys, xs = np.mgrid[:90, :150]
        spots = [np.exp(-((xs - x) ** 2 + (ys - y) ** 2) / 8) for x, y, _ in Spots().points[0]]
        return (255 * np.dstack(spots)).astype(np.uint8)

    def load_boxes(self, image_id):
        return np.array([[-5, 30, 80, 400]]), np.array([1])

    def load_keypoints(self, image_id):
        return self.points


def config_for(**settings):
    sizes = {"IMAGE_MIN_DIM": 128, "IMAGE_MAX_DIM": 128}
    return tiny_config(**{"NUM_KEYPOINTS": 3, "KEYPOINT_NAMES": NAMES, **sizes, **settings})


def spots_in(image):
    """[3, (x, y)], NaN for one that is not there whole."""
    ys, xs, heat = *np.indices(image.shape[:2]), image.transpose(2, 0, 1).astype(float)
    whole = [plane.max() > 100 and max(plane[[0, -1]].max(), plane[:, [0, -1]].max()) < 10 for plane in heat]
    return np.array(
        [
            np.divide([(p * xs).sum(), (p * ys).sum()], p.sum()) if w else [np.nan] * 2
            for p, w in zip(heat, whole, strict=True)
        ]
    )


def turn(image, masks):
    return np.rot90(image), np.rot90(masks)


@pytest.mark.parametrize(
    ("settings", "augmentation", "mirrored"),
    [
        ({}, None, False),
        ({"IMAGE_RESIZE_MODE": "crop"}, None, False),
        ({"IMAGE_RESIZE_MODE": "fit", "CONVENTIONS": "torchvision"}, None, False),
        ({}, Flip(1), True),
        ({}, Flip(0, 1), True),
        ({}, [Flip(1, 1), ScaleJitter(0.6, 1.6)], False),
        ({}, turn, False),
        ({}, lambda image, masks: (image.swapaxes(0, 1), masks.swapaxes(0, 1)), True),
        ({}, iaa.Sequential([iaa.Fliplr(1), iaa.Affine(rotate=(-60, 60), scale=(0.6, 1.5)), iaa.Multiply(0.9)]), True),
        ({}, [Flip(1), iaa.Fliplr(1), iaa.Crop(percent=(0, 0.2))], False),
        ({}, albumentations.Compose([albumentations.VerticalFlip(p=1), albumentations.Rotate(50, p=1)]), True),
    ],
)
def test_points_stay_on_their_spots(settings, augmentation, mirrored):
    order, compared = [0, 2, 1] if mirrored else [0, 1, 2], 0
    # A library resizes masks, and so the points, to the nearest pixel, and images otherwise.
    uses_nearest_pixels = not all(isinstance(step, Flip | ScaleJitter) for step in plain_steps(augmentation))
    for seed in range(6):
        np.random.seed(seed), random.seed(seed)
        loaded = load_image_gt(Spots(), config_for(**settings), 0, augmentation=augmentation, with_keypoints=True)
        # Padding may be grey.
        spots, points = spots_in(loaded[0] * (loaded[0].min(2, keepdims=True) < 100))[order], loaded[5][0]
        seen = ~np.isnan(spots[:, 0])
        assert np.abs(points[seen, :2] - spots[seen]).max(initial=0) < (
            0.7 if uses_nearest_pixels or "CONVENTIONS" in settings else 0.1
        )
        assert points[seen, 2].tolist() == np.array([2, 1, 2])[order][seen].tolist()
        gone = loaded[0].max((0, 1))[order] < 100
        assert not points[gone].any()
        compared += seen.sum()
    assert compared >= 10


def test_a_point_that_leaves_becomes_unlabelled():
    def shift(image, masks):
        return tuple(np.pad(x, [(0, 0), (45, 0), (0, 0)])[:, :128] for x in (image, masks))

    for augmentation in (shift, iaa.Affine(translate_px={"x": 45})):
        points = load_image_gt(Spots(), config_for(), 0, augmentation=augmentation, with_keypoints=True)[5]
        assert points[0, :, 2].tolist() == [2, 1, 0]
        assert not points[0, 2].any()


@pytest.mark.filterwarnings("ignore:An augmentation copies keypoints")
@pytest.mark.parametrize("border", [cv2.BORDER_REFLECT_101, cv2.BORDER_REPLICATE])
def test_a_border_that_copies_pixels_misplaces_no_point(border):
    config, kept = config_for(), 0
    for seed in range(15):
        both = []
        for mode in (cv2.BORDER_CONSTANT, border):
            np.random.seed(seed)
            step = albumentations.Affine(0.8, translate_percent=(-0.3, 0.3), rotate=(-30, 30), border_mode=mode, p=1)
            both.append(load_image_gt(Spots(), config, 0, augmentation=step, with_keypoints=True)[5][0])
        labelled = (both[0][:, 2] > 0) & (both[1][:, 2] > 0)
        assert np.abs(both[0] - both[1])[labelled].max(initial=0) < 1.5
        kept += labelled.sum()
    assert kept > 15


@pytest.mark.parametrize(
    ("names", "pairs"),
    [
        ("LEFT_EYE RIGHT_EYE LEFT_LEG RIGHT_LEG tail", ((0, 1), (2, 3))),
        ("L_LIP R_LIP lwrist rwrist earR earL", ((0, 1), (2, 3), (5, 4))),
        ("left_eye right_eye left_ear rihgt_ear", None),
        ("head tail", None),
    ],
)
def test_flip_pairs_from_names(names, pairs):
    assert make_layout(len(names.split()), names.split()).flip_pairs == pairs


def test_a_function_may_move_the_points_itself():
    def own(image, masks, keypoints):
        return image, masks, keypoints + np.array([1, 0, 0])

    before, after = (load_image_gt(Spots(), config_for(), 0, False, x, with_keypoints=True)[5] for x in (None, own))
    np.testing.assert_allclose(after - before, [[[1, 0, 0]] * 3], atol=1e-5)


def test_mirroring_needs_the_pairs():
    with pytest.raises(ValueError, match="KEYPOINT_FLIP_PAIRS"):
        load_image_gt(Spots(), config_for(KEYPOINT_NAMES=None), 0, augmentation=iaa.Fliplr(1))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"KEYPOINT_NAMES": ["a", "a", "b"]}, "KEYPOINT_NAMES .* 3 different names"),
        ({"KEYPOINT_FLIP_PAIRS": [(1, 3)]}, r"KEYPOINT_FLIP_PAIRS holds \(1, 3\).* 0 to 2"),
        ({"KEYPOINT_FLIP_PAIRS": [(0, 1), (1, 2)]}, "one pair at most"),
        ({"KEYPOINT_SKELETON": [("nose", "tail")]}, "KEYPOINT_SKELETON holds"),
        ({"KEYPOINT_SIGMAS": [0.1, 0, 0.1]}, "KEYPOINT_SIGMAS .* above 0"),
        ({"NUM_KEYPOINTS": -1}, "NUM_KEYPOINTS"),
    ],
)
def test_a_layout_is_checked_up_front(settings, words):
    with pytest.raises(ValueError, match=words):
        validate(config_for(**settings))


def test_the_preset_has_pycocotools_sigmas_and_pairs_left_with_right():
    from pycocotools.cocoeval import Params

    layout = layout_of(CocoKeypointConfig())
    np.testing.assert_allclose(layout.sigmas, Params("keypoints").kpt_oks_sigmas)
    other_side = [name.replace("left", "*").replace("right", "left").replace("*", "right") for name in layout.names]
    assert [layout.names[index] for index in layout.mirror_order()] == other_side


@pytest.mark.parametrize(
    ("points", "kind"),
    [
        (((70, 25, 2), (40, 60, 3), (0, 0, 0)), "bad_keypoints"),
        (((70, 25), (40, 60), (0, 0)), "bad_keypoints"),
        (((np.nan, 25, 2), (40, 60, 1), (0, 0, 0)), "bad_keypoints"),
        (((70, 95, 2), (40, 60, 1), (np.nan, 0, 0)), "keypoints_outside"),
    ],
)
def test_bad_points_are_reported(points, kind):
    assert [problem.kind for problem in check(Spots(points), config_for()).problems] == [kind]
    if kind == "bad_keypoints":
        with pytest.raises(DatasetError, match=r"image 0.*load_keypoints"):
            next(data_generator(Spots(points), config_for()))
