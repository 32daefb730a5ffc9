"""Muon against a singular value decomposition, and against Adam where it is Adam."""

import numpy as np
import pytest
import tensorflow as tf

from mrcnn.training.muon import orthogonalised
from mrcnn.training.optimizers import Optimizer, OptimizerOptions

SHAPES = {
    "fpn_a/kernel": (3, 3, 24, 32),
    "fpn_b/kernel": (1, 1, 32, 40),
    "fpn_a/bias": (32,),
    "mrcnn_out/kernel": (1, 1, 32, 4),
    "res1/kernel": (3, 3, 24, 32),
}
TURNED = ("fpn_a/kernel", "fpn_b/kernel")


def uneven(shape, rng):
    """A kernel whose singular values span a factor of 100."""
    left, values, right = np.linalg.svd(rng.normal(size=(np.prod(shape[:-1], dtype=int), shape[-1])), False)
    return np.float32(left * np.geomspace(1, 0.01, len(values)) @ right).reshape(shape)


@pytest.mark.parametrize("pads", [False, True])
@pytest.mark.parametrize("scale", [1e-8, 1, 1e6])
def test_the_singular_vectors_stay_and_the_values_come_near_to_one(scale, pads):
    kernels = {key: uneven(SHAPES[key], np.random.default_rng(0)) * np.float32(scale) for key in TURNED}
    for key, result in orthogonalised(tf.nest.map_structure(tf.constant, kernels), pads).items():
        left, _, right = np.linalg.svd(kernels[key].reshape(-1, SHAPES[key][-1]), False)
        values = left.T @ result.numpy().reshape(len(left), -1) @ right.T
        assert 0.65 < np.diag(values).min() < np.diag(values).max() < 1.25
        np.testing.assert_allclose(values, np.diag(np.diag(values)), atol=5e-3)


def test_a_gpus_rounding_to_ten_bits_leaves_a_kernel_of_low_rank_bounded(monkeypatch):
    def rounded(values):
        return ((values.numpy().view(np.uint32) + 2**12) >> 13 << 13).view(np.float32)

    matmul, rng = tf.matmul, np.random.default_rng(0)
    monkeypatch.setattr(tf, "matmul", lambda a, b, *flags, **named: matmul(rounded(a), rounded(b), *flags, **named))
    kernels = {rank: rng.normal(size=(3, 3, 128, rank)) @ rng.normal(size=(rank, 128)) for rank in (1, 3, 20)}
    for rank, result in orthogonalised({key: tf.constant(x, tf.float32) for key, x in kernels.items()}, True).items():
        values = np.linalg.svd(result.numpy().reshape(-1, 128), compute_uv=False)
        assert 0.65 < values[rank - 1] <= values[0] < 1.25
        assert values[rank] < 0.1


def steps(rule, gradients):
    weights = {key: tf.Variable(np.zeros(shape, np.float32)) for key, shape in SHAPES.items()}
    optimizer, taken = Optimizer(weights, OptimizerOptions(rule)), []
    for gradient in gradients:
        before = {key: variable.numpy() for key, variable in weights.items()}
        numbers = tf.constant(0.1), tf.constant(0.9), tf.constant(True)
        optimizer.apply(optimizer.layout.join(weights), optimizer.layout.join(gradient), *numbers)
        taken.append({key: before[key] - variable.numpy() for key, variable in weights.items()})
    return taken


def test_only_the_heads_hidden_kernels_turn_and_each_step_is_about_as_long_as_adams():
    rng = np.random.default_rng(0)
    first, second = ({key: uneven(shape, rng) for key, shape in SHAPES.items()} for _ in range(2))
    zeros, broken = ({key: np.full(shape, x, np.float32) for key, shape in SHAPES.items()} for x in (0, np.nan))
    gradients = [zeros, first, broken, second, *[zeros] * 30]
    ours, adams = steps("muon", gradients), steps("adamw", gradients)
    assert not any(step.any() for index in (0, 2) for step in ours[index].values())
    for key, shape in SHAPES.items():
        if key not in TURNED:
            np.testing.assert_allclose(ours[3][key], adams[3][key], atol=1e-7)
            continue
        for index in (1, 3, -1):
            assert np.linalg.norm(ours[index][key]) == pytest.approx(np.linalg.norm(adams[index][key]), rel=0.15)
        # Nesterov's momentum.
        left, _, right = np.linalg.svd((0.81 * first[key] + 1.9 * second[key]).reshape(-1, shape[-1]), False)
        assert np.corrcoef(ours[3][key].ravel(), (left @ right).ravel())[0, 1] > 0.97
