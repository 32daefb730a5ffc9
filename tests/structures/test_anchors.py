from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from mrcnn.structures.anchors import compute_backbone_shapes, generate_anchors, image_anchors


@pytest.fixture
def config():
    return SimpleNamespace(
        BACKBONE="resnet50",
        COMPUTE_BACKBONE_SHAPE=None,
        BACKBONE_STRIDES=[4, 8, 16, 32, 64],
        RPN_ANCHOR_SCALES=(8, 16, 32, 64, 128),
        RPN_ANCHOR_RATIOS=[0.5, 1, 2],
        RPN_ANCHOR_STRIDE=1,
    )


def test_anchors_run_by_row_column_ratio_and_scale():
    anchors = generate_anchors([32, 40], [0.25, 1, 3], (3, 5), 16, 2)
    heights, widths = (anchors[:, 2:] - anchors[:, :2]).T
    described = np.column_stack([(anchors[:, :2] + anchors[:, 2:]) / 2, widths / heights, np.sqrt(widths * heights)])
    np.testing.assert_allclose(described, list(product([0, 32], [0, 32, 64], [0.25, 1, 3], [32, 40])), atol=1e-12)


def test_backbone_shapes_round_up_unless_a_callable_backbone_brings_its_own(config):
    rounded_up = [[25, 17], [13, 9], [7, 5], [4, 3], [2, 2]]
    config.BACKBONE = lambda image: image
    assert compute_backbone_shapes(config, (100, 65, 3)).tolist() == rounded_up
    config.COMPUTE_BACKBONE_SHAPE = lambda shape: [shape[:2]]
    assert compute_backbone_shapes(config, (100, 65, 3)).tolist() == [[100, 65]]
    config.BACKBONE = "resnet50"
    assert compute_backbone_shapes(config, (100, 65, 3)).tolist() == rounded_up


def test_image_anchors_are_shared_and_read_only(config):
    anchors = image_anchors(config, (64, 128, 3))
    assert anchors.shape == (3 * (512 + 128 + 32 + 8 + 2), 4)
    assert anchors.dtype == np.float64
    assert not anchors.flags.writeable
    assert image_anchors(config, np.array([64, 128])) is anchors


@pytest.mark.parametrize(
    "change",
    [
        {"RPN_ANCHOR_SCALES": [[8, 9], 16, 32, 64, 128]},
        {"RPN_ANCHOR_RATIOS": [1]},
        {"RPN_ANCHOR_STRIDE": 2},
        {"BACKBONE_STRIDES": [4, 8, 16, 32, 65]},
    ],
)
def test_the_cache_follows_a_changed_config(config, change):
    before = image_anchors(config, (128, 128))
    vars(config).update(change)
    assert not np.array_equal(image_anchors(config, (128, 128)), before)


def test_fewer_scales_use_the_first_levels(config):
    every_level = image_anchors(config, (64, 64))
    config.RPN_ANCHOR_SCALES = (8, 16)
    np.testing.assert_array_equal(image_anchors(config, (64, 64)), every_level[: 3 * (256 + 64)])


@pytest.mark.parametrize(
    ("name", "value"),
    [("RPN_ANCHOR_SCALES", [8] * 6), ("RPN_ANCHOR_SCALES", []), ("RPN_ANCHOR_RATIOS", [0]), ("RPN_ANCHOR_STRIDE", 0)],
)
def test_a_bad_setting_is_named(config, name, value):
    setattr(config, name, value)
    with pytest.raises(ValueError, match=name):
        image_anchors(config, (64, 64))
