"""Training and exporting ConvNeXt and the vision transformer, in narrow forms of the same layers."""

import dataclasses
import functools
import re

import cv2
import numpy as np
import pytest
import tensorflow as tf

from mrcnn.inference.export.converting import converted
from mrcnn.model import MaskRCNN, register_backbone
from mrcnn.network.backbones import backbone_of
from mrcnn.network.backbones.vit import bicubic_matrix
from mrcnn.network.variables import flat_variables
from mrcnn.weights.foreign.key_plans import ConvNeXtDesign, ViTDesign
from tests.support import Data, tiny_config, weights_in, weights_of

NARROW = {"torch_convnext_tiny": ConvNeXtDesign((1, 1, 1, 1), (8, 8, 16, 16)), "dinov2_small": ViTDesign(4, 16, 2)}


def narrow_config(name, **settings):
    built_in = backbone_of(tiny_config(BACKBONE=name))
    features = functools.partial(built_in.features, design=NARROW[name])
    register_backbone(f"narrow_{name}", dataclasses.replace(built_in, features=features))
    return tiny_config(BACKBONE=f"narrow_{name}", IMAGE_RESIZE_MODE="fit", IMAGE_MAX_DIM=128, **settings)


@pytest.mark.parametrize("outputs", [1, 4, 37, 50])
def test_positions_are_resized_as_opencv_resizes(outputs):
    """OpenCV is the reference, since its cubic kernel is the same as PyTorch's."""
    want = cv2.resize(np.eye(37, dtype=np.float32), (37, outputs), interpolation=cv2.INTER_CUBIC)
    np.testing.assert_allclose(bicubic_matrix(tf.constant(outputs), 37), want, atol=1e-5)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "frozen"),
    [("torch_convnext_tiny", ("convnext_stem", "convnext2")), ("dinov2_small", ("vit_", "vit0"))],
    ids=list(NARROW),
)
def test_it_trains_on_two_replicas_in_mixed_precision(name, frozen, tmp_path):
    settings = {"USE_GT_ROIS": True, "HEAD_INIT": "fine_tuning"}
    # Without decay, a weight moves only if a gradient reaches it.
    settings |= {"OPTIMIZER": "adam", "WEIGHT_DECAY": 0, "GPU_COUNT": 2, "PRECISION": "mixed_bfloat16"}
    model = MaskRCNN("training", narrow_config(name, **settings), tmp_path)
    start = weights_of(model)
    model.train(Data(), None, 0.001, 1, "3+")
    end = weights_of(model)
    # The softmax cancels a key's bias, so that has no gradient.
    watched = [key for key in start if re.match("convnext|vit|fpn_c|fpn_detail", key) and "_key/bias" not in key]
    assert {key for key in watched if (start[key] == end[key]).all()} == {k for k in watched if k.startswith(frozen)}

    stored = weights_in(model.find_last())
    assert all(np.array_equal(stored[key], end[key]) for key in end)


@pytest.mark.full
@pytest.mark.parametrize("name", NARROW)
def test_its_pyramid_converts_to_onnx_for_any_size(name):
    """Only the pyramid is converted. The rest takes most of a minute, and the export tests cover it."""
    import onnxruntime

    model, rng = MaskRCNN("inference", narrow_config(name), None), np.random.default_rng(0)
    # With their initial weights, the blocks and the positions would hardly show in the result.
    for variable in flat_variables(model.inner_model).values():
        variable.assign(rng.normal(0, 0.3, variable.shape).astype(np.float32))
    pyramid, specs = model.network.pyramid.model, {"image": tf.TensorSpec([1, None, None, 3])}
    result = converted(lambda inputs: {"p2": pyramid(inputs["image"])[0]}, specs)[0]
    session = onnxruntime.InferenceSession(result.SerializeToString())
    for size in [(64, 128), (192, 64)]:
        image = rng.normal(0, 60, (1, *size, 3)).astype(np.float32)
        want = pyramid(image)[0].numpy()
        np.testing.assert_allclose(session.run(None, {"image": image})[0], want, atol=1e-4 * np.abs(want).max())
