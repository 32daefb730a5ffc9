"""The published MobileNetV3-Large, against the features that timm computes from it."""

import numpy as np
import pytest

from mrcnn.datasets import Shapes
from mrcnn.model import MaskRCNN
from mrcnn.training import recipe
from mrcnn.weights.sources import open_weights
from tests.support import tiny_config

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore:These layers were left random")]

IMAGES = [Shapes([3], 128).load_image(0)[:64], Shapes([4], 640).load_image(0)[:, 288:352]]


def test_features_equal_timms(in_pytorch):
    folder, features = in_pytorch("features", IMAGES, "mobilenet_in_pytorch.py")
    model = MaskRCNN("inference", tiny_config(BACKBONE="torch_mobilenetv3_large_100", IMAGE_RESIZE_MODE="none"), None)
    report = model.load_weights(model.get_imagenet_weights())
    assert not report.skipped
    assert all(layer.startswith(("fpn", "rpn", "mrcnn")) for layer in report.left_random)
    dropped = {key.rpartition(".")[0] for key in report.dropped if not key.endswith("num_batches_tracked")}
    assert dropped == {"blocks.6.0.conv", "blocks.6.0.bn1", "conv_head", "classifier"}
    for image, want in zip(IMAGES, features, strict=True):
        got = model.run_graph([image], [(str(n), x) for n, x in enumerate(model.network.pyramid.stages)])
        error = max(np.abs(a[0] - b).max() / np.abs(b).max() for a, b in zip(got.values(), want, strict=True))
        print(f"largest error: {error:.1e}")
        assert error < 1e-4

    np.testing.assert_equal(open_weights(folder / "mobilenet.pth").groups, open_weights(recipe.MODELS["tiny"]).groups)
