"""MobileNetV3's quicker forms and its conversion to ONNX, against its plain Keras layers."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from mrcnn.inference.export.converting import converted
from mrcnn.model import MaskRCNN
from mrcnn.network.variables import flat_variables
from tests.support import tiny_config

IMAGE = np.random.default_rng(0).normal(0, 60, (1, 64, 96, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def model():
    built = MaskRCNN("inference", tiny_config(BACKBONE="torch_mobilenetv3_large_100"), None)
    rng = np.random.default_rng(0)
    # With the initial weights, batch norm would do nothing, and the image would fade within a few blocks.
    for variable in flat_variables(built.inner_model).values():
        shape = tuple(variable.shape)
        values = rng.uniform(0.5, 1, shape) if len(shape) == 1 else rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape)
        variable.assign(values.astype(np.float32))
    return built


def assert_close(got, want):
    assert np.abs(tf.convert_to_tensor(got) - want).max() < 1e-3 * np.abs(want).max()


def fused_p2(network, target, image, detecting=False):
    with dataclasses.replace(network, target=target).fused_layers(False, detecting):
        return network.pyramid.model(image, training=False)[0]


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_folded_batch_norm_gives_the_same_features_and_gradients(model, target):
    network, variables = model.network, flat_variables(model.inner_model)
    keys = ["mobilenet3_0_depthwise/kernel", "mobilenet5_2_depthwise/kernel", "mobilenet5_1_depthwise_bn/gamma"]
    assert len(network.pyramid.foldable()) == sum(key.startswith("mobilenet") and "/gamma" in key for key in variables)

    def with_gradients(compute):
        with tf.GradientTape() as tape:
            level = compute()
        return [level, *tape.gradient(level, [variables[key] for key in keys])]

    plain = with_gradients(lambda: network.pyramid.model(IMAGE, training=False)[0])
    for got, want in zip(with_gradients(lambda: fused_p2(network, target, IMAGE)), plain, strict=True):
        assert_close(got, want)
    assert_close(fused_p2(network, target, IMAGE, detecting=True), plain[0])


@pytest.mark.full
def test_its_pyramid_converts_to_onnx_with_no_transposing_between_the_layers(model):
    import onnxruntime

    network, specs = model.network, {"image": tf.TensorSpec([1, None, None, 3])}
    result = converted(lambda inputs: {"p2": fused_p2(network, "portable", inputs["image"], True)}, specs)[0]
    operators = [node.op_type for node in result.graph.node]
    assert operators.count("Transpose") <= 3
    assert "HardSigmoid" in operators
    session = onnxruntime.InferenceSession(result.SerializeToString())
    for image in (IMAGE, IMAGE.transpose(0, 2, 1, 3)):
        assert_close(session.run(None, {"image": image})[0], network.pyramid.model(image, training=False)[0])
