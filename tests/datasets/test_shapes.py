import numpy as np
import pytest

from mrcnn.datasets import Shapes


def test_a_picture_depends_only_on_its_seed():
    many, one = Shapes(range(5)), Shapes(np.array([3]))
    many.load_image(3)[:] = 0
    np.testing.assert_array_equal(many.load_mask(3)[0], one.load_mask(0)[0])
    np.testing.assert_array_equal(many.load_image(3), one.load_image(0))
    assert (many.load_image(2) != many.load_image(3)).any()


@pytest.mark.parametrize("size", [32, 128])
def test_masks_are_what_the_picture_shows(size):
    dataset = Shapes(range(80), size)
    assert dataset.class_names == ["BG", "square", "circle", "triangle"]
    counts = set()
    for image_id in dataset.image_ids:
        image, (masks, class_ids) = dataset.load_image(image_id), dataset.load_mask(image_id)
        assert (image.shape, image.dtype, masks.dtype, class_ids.dtype) == ((size, size, 3), np.uint8, bool, np.int32)
        assert masks.sum(2).max() == 1
        counts.add(len(class_ids))
        for area in (~masks.any(2), *masks.transpose(2, 0, 1)):
            alike = np.linalg.norm(image - image[area].mean(0), axis=2) < 45
            np.testing.assert_array_equal(alike, area)
    assert counts == {1, 2, 3, 4}


def test_classes_have_their_shape_and_are_equally_common():
    dataset = Shapes(range(300))
    fills = {1: [], 2: [], 3: []}
    for image_id in dataset.image_ids:
        masks, class_ids = dataset.load_mask(image_id)
        for mask, class_id in zip(masks.transpose(2, 0, 1), class_ids, strict=True):
            side = max(mask.any(0).sum(), mask.any(1).sum())
            assert 22 <= side <= 57
            fills[class_id].append(mask.sum() / side**2)
    for class_id, expected in {1: 1, 2: np.pi / 4, 3: 0.5}.items():
        assert np.median(fills[class_id]) == pytest.approx(expected, abs=0.03)
        assert min(fills[class_id]) > 0.82 * expected
        assert 200 < len(fills[class_id]) < 300


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match=r"range\(500\)"):
        Shapes(500)
    with pytest.raises(ValueError, match="-1"):
        Shapes([-1])
    with pytest.raises(ValueError, match="32 pixels"):
        Shapes([1], size=8)
