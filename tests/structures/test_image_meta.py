from types import SimpleNamespace

import numpy as np
import pytest

from mrcnn.structures.image_meta import compose_image_meta, mold_image, parse_image_meta, unmold_image

RGB = SimpleNamespace(MEAN_PIXEL=np.array([123.7, 116.8, 103.9]))


def test_meta_layout():
    meta = compose_image_meta(7, (30, 50, 3), (128, 128, 3), (34, 14, 94, 114), 2.5, [1, 0, 1])
    assert meta.tolist() == [7, 30, 50, 3, 128, 128, 3, 34, 14, 94, 114, 2.5, 1, 0, 1]
    assert {name: (value.tolist(), value.dtype.name) for name, value in parse_image_meta(meta[None]).items()} == {
        "image_id": ([7], "int32"),
        "original_image_shape": ([[30, 50, 3]], "int32"),
        "image_shape": ([[128, 128, 3]], "int32"),
        "window": ([[34, 14, 94, 114]], "int32"),
        "scale": ([2.5], "float32"),
        "active_class_ids": ([[1, 0, 1]], "int32"),
    }


@pytest.mark.parametrize(
    ("mean", "shape", "dtype"),
    [
        (RGB.MEAN_PIXEL, (2, 16, 16, 3), np.uint8),
        (RGB.MEAN_PIXEL, (3,), np.uint8),
        (100.3, (16, 16), np.uint8),
        ([30000.7, 20000.2, 9.5, 1], (16, 16, 4), np.uint16),
    ],
)
def test_molding_subtracts_the_mean_and_is_undone_exactly(mean, shape, dtype):
    config = SimpleNamespace(MEAN_PIXEL=mean)
    image = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)[..., ::-1]
    molded = mold_image(image, config)
    assert molded.dtype == np.float32
    np.testing.assert_allclose(molded, image - np.array(mean), rtol=0, atol=1e-7 * np.iinfo(dtype).max)
    np.testing.assert_array_equal(unmold_image(molded, config), image, strict=True)


def test_molding_leaves_a_float_image_alone():
    image = np.zeros((2, 2, 3), np.float32)
    mold_image(image, RGB)
    assert not image.any()


def test_bad_input_is_explained():
    with pytest.raises(ValueError, match=r"3 channels.*\(2, 2, 4\)"):
        mold_image(np.zeros((2, 2, 4)), RGB)
    with pytest.raises(ValueError, match=r"original_image_shape: .*\(8, 8\)"):
        compose_image_meta(0, (8, 8), (8, 8, 1), (0, 0, 8, 8), 1, [1])
    with pytest.raises(ValueError, match="image_id: expected a number"):
        compose_image_meta("cat", (8, 8, 1), (8, 8, 1), (0, 0, 8, 8), 1, [1])
    with pytest.raises(ValueError, match=r"meta\[None\]"):
        parse_image_meta(np.zeros(14))
