"""Whitened steps against NumPy, and a whitened run that is stopped and continued."""

from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import scipy.linalg
import tensorflow as tf

from mrcnn.loader.example import ExampleSource
from mrcnn.model import MaskRCNN
from mrcnn.training.optimizers import Optimizer, OptimizerOptions
from mrcnn.training.whitening import measure_whitening
from tests.support import RECIPE, Data, tiny_config, update_error, weights_in, weights_of

SETTINGS = RECIPE | {"WHITENING": True, "EMA_DECAY": 0.9, "IMAGES_PER_GPU": 4}
# This run was stopped after its first epoch. Never write it again.
STORED = Path(__file__).with_name("stored") / "whitened/mask_rcnn_tiny.h5"


def inverse_root(covariance):
    scaled = covariance / np.diag(covariance).mean()
    return scipy.linalg.fractional_matrix_power(scaled + 0.1 * np.eye(len(scaled)), -0.5).real


def test_a_kernels_matrix_whitens_what_its_layer_gets():
    model = MaskRCNN("training", tiny_config(**SETTINGS), None)
    examples = list(map(ExampleSource(Data(), model.config, 0).example, range(3)))
    keys = ["fpn_c3p3/kernel", "mrcnn_mask_fine1/kernel", "rpn_bbox_pred/kernel", "mrcnn_mask_to_fine/kernel"]
    matrices = measure_whitening(model.inner_model, examples, keys)
    assert sorted(matrices) == keys[:3]  # The last is a transposed convolution.
    pyramid, images = model.network.pyramid, np.float32([x.image - model.config.MEAN_PIXEL for x in examples])
    stage = np.asarray(keras.Model(pyramid.image, pyramid.stages[1])(images), float)
    rows = stage.reshape(-1, stage.shape[-1])
    np.testing.assert_allclose(matrices[keys[0]], inverse_root(rows.T @ rows), atol=1e-3)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_first_step_is_adams_length_in_the_whitened_direction(on_gpu):
    shapes = {"res1/kernel": (3, 3, 6, 5), "res2/kernel": (3, 3, 6, 5), "mrcnn_out/kernel": (7, 2)}
    shapes |= {"fpn_a/kernel": (3, 3, 24, 32), "fpn_b/kernel": (1, 1, 40, 24), "res3/kernel": (1, 1, 4, 4)}
    rng, along = np.random.default_rng(0), scipy.linalg.toeplitz(0.7 ** np.arange(3))
    gradient = {key: np.float32(rng.normal(size=shape)) for key, shape in shapes.items()}
    inputs = {key: rng.normal(1, size=(50, shapes[key][-2])) for key in list(shapes)[:-1]}
    matrices = {key: np.float32(inverse_root(x.T @ x)) for key, x in inputs.items()}
    weights = {key: tf.Variable(np.zeros(shape, np.float32)) for key, shape in shapes.items()}
    optimizer = Optimizer(weights, OptimizerOptions("muon"), matrices, on_gpu)
    join = optimizer.layout.join
    optimizer.apply(join(weights), join(gradient), tf.constant(0.1), tf.constant(0.9), tf.constant(True))

    np.testing.assert_allclose(weights["res3/kernel"], -0.1 * np.sign(gradient["res3/kernel"]), rtol=1e-3)
    for key, matrix in matrices.items():
        whole = np.kron(inverse_root(np.kron(along, along)), matrix) if shapes[key][0] == 3 else matrix
        direction = whole @ gradient[key].reshape(len(whole), -1)
        taken = -np.linalg.solve(whole, weights[key].numpy().reshape(len(whole), -1))
        length = 0.1 * np.sqrt(direction.size)
        if key.startswith("fpn"):
            assert np.corrcoef(taken.ravel(), scipy.linalg.polar(direction)[0].ravel())[0, 1] > 0.97
            assert 0.7 < np.linalg.norm(taken) / length < 1.2  # This is the range of the singular values.
        else:
            np.testing.assert_allclose(taken, direction * length / np.linalg.norm(direction), atol=1e-3)


def trained(folder, epochs, checkpoint=None, settings=SETTINGS):
    model = MaskRCNN("training", tiny_config(**settings), folder)
    if checkpoint:
        model.load_weights(checkpoint)
    start = weights_of(model)
    model.train(Data(), None, 0.002, epochs, "heads")
    return model, start


@pytest.mark.gpu
def test_a_resumed_run_keeps_the_matrices_that_it_began_with(tmp_path):
    unbroken, start = trained(tmp_path / "unbroken", 2)
    resumed, _ = trained(tmp_path / "resumed", 2, unbroken.checkpoint_for(1))
    assert update_error(start, weights_of(resumed), weights_of(unbroken)) < 1e-5
    # An older release could not read the training state, but it can read the weights alone.
    unbroken.keras_model.save_weights(tmp_path / "weights.h5")
    with h5py.File(unbroken.find_last()) as whole, h5py.File(tmp_path / "weights.h5") as bare:
        assert (whole.attrs["mrcnn_format_version"], bare.attrs["mrcnn_format_version"]) == (3, 2)


def test_a_stored_run_continues_with_its_matrices_and_its_moments(tmp_path):
    (folder := tmp_path / "tiny20270102T1200").mkdir()
    (checkpoint := folder / "mask_rcnn_tiny_0001.h5").write_bytes(STORED.read_bytes())
    model, _ = trained(tmp_path, 2, checkpoint, {"OPTIMIZER": "muon", "WHITENING": True})
    state = model.training_state.optimizer
    with h5py.File(STORED) as file:
        first = next(iter(state.whitening.values()))
        np.testing.assert_array_equal(first.ravel(), file["mrcnn_training_state/vector"][: first.size])
    assert state.updates == 4
    assert (weights_of(model)["fpn_p2/kernel"] != weights_in(STORED)["fpn_p2/kernel"]).any()


def test_only_muon_is_whitened(tmp_path):
    with pytest.raises(ValueError, match="WHITENING needs OPTIMIZER = 'muon', not 'sgd'"):
        MaskRCNN("training", tiny_config(WHITENING=True), tmp_path).train(Data(), None, 0.01, 1, "heads")


@pytest.mark.parametrize(("train_bn", "moves"), [(False, False), (None, True)])
def test_freezing_leaves_only_the_batch_norm_with_stored_statistics_untrained(train_bn, moves):
    model = MaskRCNN("training", tiny_config(FREEZE_BN=True, TRAIN_BN=train_bn), None)
    model.set_trainable(".*")
    layers = map(model.keras_model.get_layer, ("bn2_conv1", "mrcnn_mask_bn1", "fpn_p2"))
    assert [layer.trainable for layer in layers] == [moves, moves, True]
