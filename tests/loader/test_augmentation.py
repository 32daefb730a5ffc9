"""Objects are painted into the image, so the image itself says where their masks belong."""

import contextlib
import os
import random

# Or importing albumentations asks PyPI for a newer release, here and in every spawned loader process.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import albumentations as A
import cv2
import imgaug
import imgaug.augmenters as iaa
import numpy as np
import pytest

from mrcnn.loader.augmentation import Flip, ScaleJitter, augment
from mrcnn.loader.example import ExampleSource, load_image_gt, seed_for
from mrcnn.loader.loader import Loader
from mrcnn.loader.workers import WorkerPool
from tests.support import Data, run_python, tiny_config

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore::FutureWarning:imgaug")

SIZE = 96
COUNTS = pytest.mark.parametrize("count", [0, 1, 300])


def each(cases):
    return pytest.mark.parametrize("augmentation", cases.values(), ids=cases.keys())


def scene(count, height=SIZE, width=SIZE):
    """Three overlapping rectangles, each lighting one colour channel. Instance i is the rectangle of channel i % 3."""
    planes = np.zeros((height, width, 3), bool)
    planes[14:50, 18:62, 0] = planes[38:82, 12:40, 1] = planes[30:74, 52:84, 2] = True
    return np.where(planes, 220, 20).astype(np.uint8), planes[..., np.arange(count) % 3]


def run(augmentation, image, masks, seed=0):
    np.random.seed(seed)
    random.seed(seed)
    given = image.copy(), masks.copy()
    result = augment(augmentation, *given)
    assert np.array_equal(given[0], image)
    assert np.array_equal(given[1], masks)
    assert (result[0].shape, result[1].shape, result[1].dtype) == (image.shape, masks.shape, bool)
    return result


def assert_on_their_objects(image, masks):
    """Resampling may move an edge by one pixel, and no further."""
    painted, square = (image > 120).astype(np.uint8), np.ones((3, 3), np.uint8)
    channels = np.arange(masks.shape[2]) % 3
    inner = cv2.erode(painted, square, borderValue=0)[..., channels] > 0
    outer = cv2.dilate(painted, square, borderValue=1)[..., channels] > 0
    assert not (inner & ~masks).any()
    assert not (masks & ~outer).any()


def roll(image, masks):
    shift = np.random.randint(5, 30), random.randint(5, 30)
    return np.roll(image, shift, (0, 1)), np.roll(masks, shift, (0, 1))


class OwnImgaug(iaa.Augmenter):
    """Draws from NumPy's global generator, and treats a mask as zeros and ones."""

    def _augment_batch_(self, batch, random_state, parents, hooks):
        shift = np.random.randint(5, 30)
        batch.images = [np.roll(image, shift, 0) for image in batch.images]
        for maps in batch.segmentation_maps:
            maps.arr = np.roll(maps.arr == 1, shift, 0).astype(np.int32)
        return batch

    def get_parameters(self):
        return []


class OwnAlbumentations(A.DualTransform):
    def get_params(self):
        return {"shift": self.py_random.randint(5, 30)}

    def apply(self, img, shift, **params):
        return np.roll(img, shift, 0)

    def apply_to_mask(self, mask, shift, **params):
        return np.roll(mask == 1, shift, 0).astype(np.uint8)


def upside_down(array, **params):
    return array[::-1]


def negative(image, **params):
    return 255 - image


GEOMETRIC = {
    "Flip": Flip(1, 1),
    "ScaleJitter": ScaleJitter(1.2, 1.5),
    "function": roll,
    "list": [iaa.Rot90(1), roll, A.HorizontalFlip(p=1), Flip(0, 1)],
    "iaa.Fliplr": iaa.Fliplr(1),
    "iaa.Rot90": iaa.Rot90((1, 3)),
    "iaa.Rotate": iaa.Rotate((20, 70)),
    "iaa.Crop": iaa.Crop(px=(6, 14)),
    "iaa.Pad": iaa.Pad(px=(6, 14), pad_cval=90),
    "iaa.Affine": iaa.Affine(scale=(0.6, 0.8), shear=(10, 20), order=3, cval=90),
    "iaa.Perspective": iaa.PerspectiveTransform(0.1),
    "iaa.Piecewise": iaa.PiecewiseAffine(0.08),
    "iaa.Elastic": iaa.ElasticTransformation(alpha=150, sigma=12),
    "iaa.Jigsaw": iaa.Jigsaw(4, 4, max_steps=3),
    "iaa.KeepSize": iaa.KeepSizeByResize(iaa.CropToFixedSize(70, 70)),
    "iaa.nested": iaa.Sequential([iaa.Sometimes(1, iaa.OneOf([iaa.Rot90(1), iaa.Rotate(40)])), iaa.Add((-15, 15))]),
    "iaa.SomeOf": iaa.SomeOf(2, [iaa.Flipud(1), iaa.Rot90(1), iaa.TranslateX(px=9)], random_order=True),
    "iaa.own": OwnImgaug(),
    "A.HorizontalFlip": A.HorizontalFlip(p=1),
    "A.Transpose": A.Compose([A.Transpose(p=1)]),
    "A.Rotate": A.Compose([A.Rotate((20, 70), p=1)]),
    "A.Rotate-linear": A.Compose([A.Rotate((20, 70), p=1)], mask_interpolation=cv2.INTER_LINEAR),
    "A.Crop": A.Compose([A.RandomCrop(70, 70), A.Resize(SIZE, SIZE)]),
    "A.Crop-linear": A.Compose([A.RandomCrop(70, 70), A.Resize(SIZE, SIZE, mask_interpolation=cv2.INTER_LINEAR)]),
    "A.CropNonEmpty": A.Compose([A.CropNonEmptyMaskIfExists(70, 70), A.PadIfNeeded(SIZE, SIZE)]),
    "A.Affine": A.Compose([A.Affine(scale=(0.6, 0.8), shear=(10, 20), fill=90, p=1)]),
    "A.Affine-reflect": A.Affine(scale=0.5, border_mode=cv2.BORDER_REFLECT, p=1),
    "A.Elastic": A.Compose([A.ElasticTransform(alpha=300, sigma=12, p=1)]),
    "A.GridShuffle": A.Compose([A.RandomGridShuffle((4, 4), p=1)]),
    "A.nested": A.Compose([A.OneOf([A.VerticalFlip(), A.Transpose()], p=1), A.RGBShift(p=1)]),
    "A.OneOf": A.OneOf([A.VerticalFlip(), A.Transpose()], p=1),
    "A.Replay": A.ReplayCompose([A.Rotate((20, 70), p=1)]),
    "A.Lambda": A.Compose([A.Lambda(image=upside_down, mask=upside_down)]),
    "A.own": A.Compose([OwnAlbumentations(p=1)]),
}
PHOTOMETRIC = {
    "iaa.Add": iaa.Add(30),
    "iaa.Invert": iaa.Invert(1),
    "iaa.GaussianBlur": iaa.GaussianBlur(3),
    "iaa.Noise": iaa.AdditiveGaussianNoise(scale=30),
    "iaa.CoarseDropout": iaa.CoarseDropout(0.5, size_px=8),
    "iaa.Cutout": iaa.Cutout(3),
    "iaa.TotalDropout": iaa.TotalDropout(1),
    "iaa.Dropout2d": iaa.Sequential([iaa.Dropout2d(1, nb_keep_channels=0)]),
    "iaa.Pooling": iaa.AveragePooling(5),
    "iaa.Blend": iaa.BlendAlphaSimplexNoise(iaa.Invert(1)),
    "iaa.Colorspace": iaa.WithColorspace("HSV", children=iaa.WithChannels(0, iaa.Add(40))),
    "A.InvertImg": A.InvertImg(p=1),
    "A.Blur": A.Compose([A.Blur((5, 7), p=1)]),
    "A.GaussNoise": A.Compose([A.GaussNoise(p=1)]),
    "A.ColorJitter": A.Compose([A.ColorJitter(p=1)]),
    "A.Downscale": A.Compose([A.Downscale((0.2, 0.2), p=1)]),
    "A.CoarseDropout": A.Compose([A.CoarseDropout((4, 6), p=1)]),
    "A.PixelDropout": A.Compose([A.PixelDropout(0.3, p=1)]),
    "A.Lambda": A.Compose([A.Lambda(image=negative)]),
}
RANDOM = {
    "built-in": [Flip(), ScaleJitter(), roll],
    "imgaug": iaa.Sequential(
        [iaa.Fliplr(0.5), iaa.Sometimes(0.7, iaa.Rotate((-40, 40))), iaa.AdditiveGaussianNoise(scale=(1, 9))],
        random_order=True,
    ),
    "imgaug-own-seed": iaa.Rotate((-40, 40), seed=3),
    "albumentations": A.Compose([A.OneOf([A.Rotate(40), A.D4()], p=1), A.GaussNoise(p=1)]),
    "albumentations-own-seed": A.Compose([A.Rotate(40, p=1)], seed=3),
    "albumentations-bare": A.Rotate(40, p=1),
}


@COUNTS
@each(GEOMETRIC)
def test_a_geometric_step_takes_the_masks_along(augmentation, count):
    image, masks = scene(count)
    moved_image, moved_masks = run(augmentation, image, masks)
    assert np.mean((moved_image > 120) != (image > 120)) > 0.02
    assert_on_their_objects(moved_image, moved_masks)


def test_the_check_notices_masks_that_are_two_pixels_off():
    image, masks = scene(3)
    assert_on_their_objects(image, masks)
    with pytest.raises(AssertionError):
        assert_on_their_objects(image, np.roll(masks, 2, 1))


@COUNTS
@each(PHOTOMETRIC)
def test_a_photometric_step_leaves_the_masks_alone(augmentation, count):
    image, masks = scene(count)
    new_image, new_masks = run(augmentation, image, masks)
    assert not np.array_equal(new_image, image)
    assert np.array_equal(new_masks, masks)


@each(
    {
        "imgaug": iaa.Rot90(3),
        "imgaug-in-groups": iaa.Sequential([iaa.Rot90(3), iaa.Lambda(func_segmentation_maps=lambda maps, *_: maps)]),
        "albumentations": A.Compose([A.Transpose(p=1), A.VerticalFlip(p=1)]),
        "albumentations-by-plane": A.Compose([A.Transpose(p=1), A.Lambda(image=upside_down, mask=upside_down)]),
    }
)
def test_300_overlapping_instances_keep_every_pixel_and_their_order(augmentation):
    image, masks = scene(0)[0], np.random.default_rng(0).random((SIZE, SIZE, 300)) < 0.3
    masks[..., 7] = False
    new_image, new_masks = run(augmentation, image, masks)
    assert np.array_equal(new_image, np.rot90(image))
    assert np.array_equal(new_masks, np.rot90(masks))


@each({name: GEOMETRIC[name] for name in ("iaa.Rotate", "iaa.Crop", "iaa.Perspective", "A.Rotate", "A.Affine")})
def test_a_large_image_that_is_not_square(augmentation):
    image, masks = (part.repeat(8, 0).repeat(11, 1) for part in scene(3))
    new_image, new_masks = run(augmentation, image, masks)
    assert not np.array_equal(new_masks, masks)
    assert_on_their_objects(new_image, new_masks)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32, np.float64])
@pytest.mark.parametrize("channels", [1, 5])
@each({name: GEOMETRIC[name] for name in ("ScaleJitter", "iaa.Rotate", "A.Rotate")})
def test_other_channel_counts_and_types(augmentation, channels, dtype):
    image, masks = scene(1)
    new_image, new_masks = run(augmentation, image[..., [0] * channels].astype(dtype), masks)
    assert not np.array_equal(new_masks, masks)
    assert_on_their_objects(new_image[..., [-1] * 3], new_masks)


@each({"imgaug": iaa.TranslateX(px=30), "albumentations": A.Affine(translate_px={"x": 30, "y": 0}, p=1)})
def test_boxes_and_classes_follow_and_an_object_pushed_out_is_dropped(augmentation):
    class Two(Data):
        def load_mask(self, image_id):
            masks = np.zeros((64, 64, 2), np.uint8)
            masks[5:15, 40:60, 0] = masks[20:30, 10:20, 1] = 255
            return masks, np.array([1, 3])

    _, _, class_ids, boxes, _ = load_image_gt(Two(), tiny_config(), 0, augmentation=augmentation)
    assert (class_ids.tolist(), boxes.tolist()) == ([3], [[20, 40, 30, 50]])


def examples(augmentation, workers=0, **settings):
    """Eight draws of one picture, so that only the augmentation tells them apart."""
    config = tiny_config(**settings)
    source = ExampleSource(Data(1), config, seed_for(config), augmentation=augmentation)
    with contextlib.closing(WorkerPool([source], workers, config)) as pool:
        return [(one.image.tobytes(), one.gt_masks.tobytes()) for one in Loader(source, pool, 8).next_batch().examples]


@each(RANDOM)
def test_the_examples_follow_seed_and_nothing_else(augmentation):
    first = examples(augmentation, SEED=1)
    assert len(set(first + examples(augmentation, SEED=2))) == 16
    imgaug.seed(99)
    run(augmentation, *scene(3), seed=99)
    assert examples(augmentation, SEED=1) == first
    assert examples(augmentation, 3, SEED=1, DATA_START_METHOD="fork") == first


def test_a_spawned_worker_gives_the_same_examples():
    everything = list(RANDOM.values())
    assert examples(everything, 1, DATA_START_METHOD="spawn") == examples(everything)


def test_an_augmenter_that_was_used_directly_still_follows_seed():
    used = iaa.Rotate((-40, 40))
    used(image=scene(0)[0])
    assert examples(used) == examples(iaa.Rotate((-40, 40)))


@pytest.mark.parametrize(
    ("augmentation", "error", "message"),
    [
        ("flip", TypeError, "expected an imgaug augmenter.*'flip'"),
        (Flip, TypeError, r"class Flip.*Flip\(\)"),
        (iaa.Fliplr, TypeError, r"class Fliplr.*Fliplr\(\)"),
        (lambda image: image, TypeError, r"two arguments.*\(image\)"),
        (lambda image, masks: image, ValueError, r"must return \(image, masks\).*ndarray"),
        (iaa.Resize(0.5), ValueError, r"\(48, 48, 3\).*KeepSizeByResize"),
        (iaa.pillike.Affine(rotate=30), ValueError, "pillike.Affine moves the image.*iaa.Affine"),
        (iaa.RandAugment(), ValueError, "RandAugment contains"),
        (iaa.BlendAlphaSegMapClassIds(1, iaa.Add(9)), ValueError, "selects by class"),
        (A.RandomCrop(48, 48), ValueError, r"\(48, 48, 3\).*Resize\(96, 96\)"),
        (A.Compose([A.D4()], bbox_params=A.BboxParams("coco")), ValueError, "Compose has bbox_params"),
        (A.Compose([A.BBoxSafeRandomCrop()]), ValueError, "BBoxSafeRandomCrop needs boxes"),
        (A.Compose([A.Rotate(fill_mask=1)]), ValueError, "Rotate has fill_mask=1"),
    ],
)
def test_what_cannot_work_is_refused_with_the_fix(augmentation, error, message):
    with pytest.raises(error, match=message):
        run(augmentation, *scene(3))


def test_a_float_image_that_albumentations_clips_is_refused():
    image, masks = scene(3)
    with pytest.raises(ValueError, match="clipped a float image with values up to 220"):
        run(A.RandomBrightnessContrast(p=1), image.astype(np.float32), masks)


def test_flips_and_scale_jitter_need_neither_library():
    script = (
        "import sys, numpy as np; sys.modules.update(imgaug=None, albumentations=None, tensorflow=None);"
        "from mrcnn.loader.augmentation import Flip, ScaleJitter, augment; eye = np.eye(2, dtype='uint8')[..., None];"
        "print(*augment([Flip(1), ScaleJitter(1, 1)], eye, eye > 0)[1].ravel())"
    )
    assert run_python("-c", script).split() == ["False", "True", "True", "False"]
