import random

import numpy as np
import pytest

from mrcnn import datasets, utils
from mrcnn.datasets import regions as polygons
from mrcnn.datasets.regions import CocoOutline, Outline, Regions, Runs, at_full_size
from mrcnn.loader.augmentation import Flip, ScaleJitter
from mrcnn.loader.example import load_image_gt
from mrcnn.structures.patches import Patches
from tests.datasets import exports
from tests.support import tiny_config


def random_indices(rng, length):
    """Any scaling, with a margin outside, and mirrored half of the time."""
    return np.sort(rng.integers(-3, length + 3, rng.integers(1, 3 * length)))[:: rng.choice([1, -1])]


@pytest.mark.parametrize("seed", range(25))
def test_sampling_equals_indexing_the_whole_masks(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(1, 40, 2).tolist()
    outlines, noise = rng.uniform(-9, 49, (3, 6, 2)), rng.random((height, width)) < rng.random()
    parts = [[Outline.through(outlines[0]), Outline.through(outlines[1])], [Runs.of(noise)], [Runs.of(noise & False)]]
    regions = Regions((height, width), [*parts, [CocoOutline.through(outlines[2])]])
    whole = at_full_size(regions).dense()
    np.testing.assert_array_equal(whole[..., 0], polygons.rasterise(outlines[:2], height, width).any(2))
    np.testing.assert_array_equal(whole[..., 1], noise)
    rows, columns = random_indices(rng, height), random_indices(rng, width)
    want = np.pad(whole, [(3, 3), (3, 3), (0, 0)])[rows + 3][:, columns + 3]
    for masks in (regions, Patches.from_dense(whole)):
        got = masks.take(rows, columns)
        np.testing.assert_array_equal(got.dense(), want)
        np.testing.assert_array_equal(got.boxes, utils.extract_bboxes(want))


@pytest.mark.parametrize("mode", ["square", "pad64", "crop"])
@pytest.mark.parametrize("size", [64, 192])
def test_a_reader_trains_on_the_masks_that_load_mask_gives(tmp_path, mode, size):
    exports.coco(tmp_path, "all", exports.scenes(0))
    config = tiny_config(IMAGE_RESIZE_MODE=mode, IMAGE_MIN_DIM=size, IMAGE_MAX_DIM=size)
    dataset = datasets.load(tmp_path)
    random.seed(0)
    masks = load_image_gt(dataset, config, 0)[4]
    random.seed(0)
    _, _, *geometry = utils.resize_image(dataset.load_image(0), size, size, 0, mode)
    want = utils.resize_mask(dataset.load_mask(0)[0], *geometry)
    np.testing.assert_array_equal(masks, want[..., want.any((0, 1))])


def test_a_replaced_load_mask_is_used(tmp_path):
    exports.coco(tmp_path, "all", exports.scenes(0))
    dataset = datasets.load(tmp_path)
    masks, class_ids = dataset.load_mask(0)
    dataset.load_mask = lambda _: (masks[..., :1], class_ids[:1])
    assert len(load_image_gt(dataset, tiny_config(), 0)[2]) == 1


@pytest.mark.parametrize("step", [Flip(0.5, 0.5), ScaleJitter(0.3, 4)])
def test_masks_move_in_their_boxes_as_a_picture_of_them_does(step):
    rng = np.random.default_rng(0)
    for seed in range(30):
        masks = polygons.rasterise(rng.uniform(-5, 60, (3, 4, 2)), 48, 64)
        np.random.seed(seed)
        picture, moved = step(masks.astype(np.float32), masks)
        # OpenCV places samples to a 32nd of a pixel.
        assert np.abs(picture[moved != (picture > 0.5)] - 0.5).max(initial=0) <= 1 / 16
