"""COPY_PASTE and ColourJitter, on images whose pixels tell which object they show."""

import colorsys

import numpy as np
import pytest

from mrcnn.datasets import Dataset
from mrcnn.loader.example import ExampleSource
from mrcnn.model import ColourJitter, Flip, Zoom
from mrcnn.utils import extract_bboxes
from tests.support import tiny_config


class Squares(Dataset):
    """Image i has one square of class i + 1, whose pixels are 60 times that. The last image's square is a crowd."""

    def __init__(self, unreadable=None):
        super().__init__()
        self.unreadable = unreadable
        for number in range(4):
            self.add_class("squares", number + 1, f"class {number + 1}")
            self.add_image("squares", number, None)
        self.prepare()

    def load_mask(self, image_id):
        mask = np.zeros((64, 64, 1), bool)
        mask[20:40, 10:30] = True
        return mask, np.int32([-4 if image_id == 3 else image_id + 1])

    def load_image(self, image_id):
        if image_id == self.unreadable:
            raise OSError("truncated file")
        return np.repeat(self.load_mask(image_id)[0] * np.uint8(60 * (image_id + 1)), 3, 2)


def examples(dataset=None, probability=1, **options):
    config = tiny_config(NUM_CLASSES=5, USE_MINI_MASK=False, IMAGE_RESIZE_MODE="fit", COPY_PASTE=probability)
    source = ExampleSource(dataset or Squares(), config, 0, **{"augmentation": [Zoom(1, 1), Flip()]} | options)
    return [source.example(index, image_id=0) for index in range(60)]


def test_each_mask_shows_its_own_object_and_none_overlap_or_are_mostly_hidden():
    made = examples()
    for example in made:
        masks = example.gt_masks
        assert masks.sum(0).max() == 1
        assert masks.sum((1, 2)).min() >= 0.8**2 * 400
        assert np.array_equal(example.gt_boxes, extract_bboxes(masks.transpose(1, 2, 0)))
        assert not example.image[~masks.any(0)].any()
        for mask, class_id in zip(masks, example.gt_class_ids, strict=True):
            assert np.median(example.image[mask]) == pytest.approx(60 * class_id, abs=1)
    assert {x for example in made for x in example.gt_class_ids[1:]} == {1, 2, 3}
    assert any(example.gt_masks[0].sum() < 400 for example in made)
    np.testing.assert_array_equal([x.image for x in examples()], [x.image for x in made])


def test_only_some_augmented_images_get_objects_and_an_unreadable_donor_is_passed_over():
    def pasted(made):
        return sum(len(example.gt_class_ids) > 1 for example in made)

    assert 0 < pasted(examples(probability=0.3)) < pasted(examples()) / 2
    assert pasted(examples(augmentation=None)) == pasted(examples(no_augmentation_sources=["squares"])) == 0
    assert {x for example in examples(Squares(unreadable=1)) for x in example.gt_class_ids} == {1, 3}


def test_colour_jitter_changes_light_and_saturation_but_neither_hues_nor_masks():
    image, masks = np.full((4, 4, 3), (120, 90, 70), np.uint8), np.eye(4, dtype=bool)[..., None]
    np.random.seed(0)
    results = [ColourJitter()(image, masks) for _ in range(100)]
    hues, saturations, values = np.transpose([colorsys.rgb_to_hsv(*pixels[0, 0] / 255) for pixels, _ in results])
    assert hues == pytest.approx(colorsys.rgb_to_hsv(120, 90, 70)[0], abs=0.01)
    assert min(saturations.max() / saturations.min(), values.max() / values.min()) > 1.6
    assert all(np.array_equal(moved, masks) for _, moved in results)
    deep = ColourJitter()(np.full((4, 4, 5), 4000.0), masks)[0]
    assert 4000 * np.exp(-0.3) <= deep.min() == deep.max() <= 4000 * np.exp(0.3)
