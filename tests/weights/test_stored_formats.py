"""Files that released versions wrote. Never write them again: add a folder for each new format version."""

from pathlib import Path

import h5py
import numpy as np
import pytest

from mrcnn.config import LOSS_NAMES
from mrcnn.model import MaskRCNN
from mrcnn.weights.h5 import FORMAT_VERSION
from tests.matrix import exchange
from tests.support import Data

FOLDERS = [Path(__file__).with_name("stored") / f"format{version}" for version in range(1, FORMAT_VERSION + 1)]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_stored_checkpoint_detects_what_it_did(folder):
    exchange.compare(folder)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_stored_run_continues_with_its_momentum(folder, tmp_path):
    """Without any loss, a step moves the weights by their stored velocity times the momentum."""
    (checkpoint,) = folder.rglob("*.h5")
    still = {"LOSS_WEIGHTS": dict.fromkeys(LOSS_NAMES, 0), "WEIGHT_DECAY": 0, "STEPS_PER_EPOCH": 1}
    model = MaskRCNN.from_checkpoint(checkpoint, "training", tmp_path, **still)
    assert (model.epoch, model.training_state.step) == (2, 402)
    layer = model.keras_model.get_layer("mrcnn_mask")
    before = layer.get_weights()
    model.train(Data(), None, 0.01, 3, "mrcnn_mask")
    moved = np.concatenate([(new - old).ravel() for new, old in zip(layer.get_weights(), before, strict=True)])
    with h5py.File(checkpoint) as file:
        velocity = file["mrcnn_training_state/vector"][()]
    assert np.abs(velocity).max() > 1e-4
    np.testing.assert_allclose(moved, 0.9 * velocity, atol=1e-6)
