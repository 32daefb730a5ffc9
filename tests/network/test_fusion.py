"""The quicker forms of convolution, against TensorFlow's own and against the unfused Keras graph."""

import contextlib
from functools import partial

import numpy as np
import pytest
import tensorflow as tf

from mrcnn.model import MaskRCNN, resnet_graph
from mrcnn.network.fast.bands import convolve_in_bands, project_in_bands
from mrcnn.network.fast.winograd import winograd_convolution
from mrcnn.network.layers import convolution
from mrcnn.network.variables import flat_variables
from tests.support import tiny_config


def assert_close(got, want, share):
    assert np.abs(tf.convert_to_tensor(got) - want).max() <= share * np.abs(want).max()


@pytest.mark.parametrize("shape", [(1, 8, 12), (3, 14, 14), (2, 5, 7), (1, 1, 2)])
@pytest.mark.parametrize("touched", [1, 0.03, 0])
def test_winograd_gives_the_convolution_and_its_gradients(shape, touched):
    rng = np.random.default_rng(0)
    x, kernel, upstream = (
        tf.constant(rng.normal(size=s), tf.float32) for s in [(*shape, 6), (3, 3, 6, 5), (*shape, 5)]
    )
    upstream *= rng.random((*shape, 1)) < touched

    def with_gradients(convolve):
        with tf.GradientTape() as tape:
            tape.watch([x, kernel])
            result = convolve(x, kernel)
        return [result, *tape.gradient(result, [x, kernel], upstream)]

    any_size = tf.function(winograd_convolution, [tf.TensorSpec([None] * 3 + [6]), tf.TensorSpec(kernel.shape)])
    plain = with_gradients(lambda *arguments: tf.nn.conv2d(*arguments, 1, "SAME"))
    for got, want in zip(with_gradients(any_size if touched == 1 else winograd_convolution), plain, strict=True):
        assert_close(got, want, 1e-5)


# The cases: one band; many bands of a map; groups of ROIs with a remainder; a row that is wider than a band.
@pytest.mark.parametrize("shape", [(1, 1, 2), (2, 5, 7), (2, 150, 131), (70, 14, 14), (1, 9, 2100)])
def test_bands_give_the_convolution(shape):
    rng = np.random.default_rng(0)
    x, kernel, bias, projection = (
        tf.constant(rng.normal(size=s), tf.float32) for s in [(*shape, 6), (3, 3, 6, 5), (5,), (5, 2)]
    )
    plain = tf.nn.conv2d(x, kernel, 1, "SAME").numpy()
    assert_close(convolve_in_bands(x, kernel), plain, 1e-5)
    assert_close(
        project_in_bands(x, kernel, bias, projection), (plain + bias).numpy().clip(0) @ projection.numpy(), 1e-5
    )


def test_a_part_may_convolve_inside_a_branch_while_detecting():
    network = MaskRCNN("inference", tiny_config(), None).network
    x, kernel = tf.ones([1, 8, 8, 128]), tf.fill([3, 3, 128, 128], 1 / 128)

    @tf.function(autograph=False)
    def twice(wanted):
        with network.fused_layers(training=False, detecting=True):
            once = partial(convolution.convolve, kernel=kernel, stride=1, padding="SAME", large=True)
            return once(tf.cond(wanted, lambda: once(x), lambda: x))

    assert twice(tf.constant(True))[0, 4, 4, 0].numpy() == pytest.approx(81, rel=1e-4)


def test_a_gradient_that_is_not_finite_is_not_taken_for_none():
    x, kernel = tf.ones([1, 8, 8, 2]), tf.Variable(tf.ones([3, 3, 2, 2]))
    with tf.GradientTape() as tape:
        loss = winograd_convolution(x, tf.convert_to_tensor(kernel))[0, 5, 5, 0] * np.nan
    assert np.isnan(tape.gradient(loss, kernel)).any()


@pytest.mark.parametrize(
    ("backbone", "train_bn", "quick"), [("torch_resnet18", None, 9), ("resnet50", False, 13), (resnet_graph, False, 3)]
)
def test_the_pyramid_and_its_gradients_are_the_same_with_fused_layers(backbone, train_bn, quick, monkeypatch):
    backbone = backbone if isinstance(backbone, str) else partial(backbone, architecture="resnet50")
    config = tiny_config(BACKBONE=backbone, TOP_DOWN_PYRAMID_SIZE=128, TRAIN_BN=train_bn)
    network, rng = MaskRCNN("training", config, None).network, np.random.default_rng(0)
    # Whether a map is large enough for Winograd depends on the configured image size.
    pyramid, network.config.IMAGE_SHAPE = network.pyramid.model, [1024, 1024, 3]
    for key, variable in flat_variables(pyramid).items():
        if len(variable.shape) == 1:
            variable.assign(rng.uniform(0.5, 1, variable.shape) * (0.1 if key.endswith(("beta", "mean")) else 1))
    image, variables, calls = (
        tf.constant(rng.normal(0, 50, (2, 64, 64, 3)), tf.float32),
        flat_variables(pyramid, True),
        [],
    )
    monkeypatch.setattr(convolution, "winograd_convolution", lambda *x: calls.append(1) or winograd_convolution(*x))

    def run(context):
        with tf.GradientTape() as tape, context():
            levels = pyramid(image, training=True)
            loss = sum(tf.nn.l2_loss(level) for level in levels)
        return levels, tape.gradient(loss, variables)

    want_levels, want = run(contextlib.nullcontext)
    assert not calls
    with network.fused_layers(training=False, detecting=True):
        detecting = pyramid(image, training=False)
    for a, b in zip(detecting, pyramid(image, training=False), strict=True):
        assert_close(a, b, 1e-4)
    for network.target in ("cpu", "gpu"):
        levels, got = run(partial(network.fused_layers, training=True))
        assert len(calls) == quick
        for a, b in zip(levels, want_levels, strict=True):
            assert_close(a, b, 1e-4)
        for key in variables:
            assert np.linalg.norm(got[key] - want[key]) <= 1e-2 * np.linalg.norm(want[key]), key
