"""The small model that the notebooks share: trained on generated shapes once, then loaded.

MRCNN_NOTEBOOK_RUNS names the folder for its checkpoints, and MRCNN_NOTEBOOK_STEPS sets how long it trains.
Delete the folder to train again.
"""

import math
import os
from pathlib import Path

# Hides TensorFlow's notices and warnings, if it is not loaded yet. Errors still show.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

from mrcnn.datasets import Shapes
from mrcnn.demo import DemoConfig
from mrcnn.model import MaskRCNN

RUNS = Path(os.environ.get("MRCNN_NOTEBOOK_RUNS") or Path(__file__).resolve().parents[1] / "runs" / "notebooks")
STEPS = int(os.environ.get("MRCNN_NOTEBOOK_STEPS") or 300)
EPOCHS = 5


class ShapesConfig(DemoConfig):
    """The network of `mrcnn demo`, with a schedule that spreads STEPS over EPOCHS."""

    NAME = "shapes"
    SEED = 0
    IMAGES_PER_GPU = 4
    STEPS_PER_EPOCH = math.ceil(STEPS / EPOCHS)
    LR_WARMUP_STEPS = STEPS // 20
    LR_DECAY_STEPS = (STEPS * 4 // 5,)


def training_set() -> Shapes:
    return Shapes(range(100, 2100))


def validation_set() -> Shapes:
    return Shapes(range(100))


def checkpoint() -> Path:
    """Return the newest checkpoint under RUNS, after training a model if there is none."""
    if saved := sorted(RUNS.glob("shapes*/mask_rcnn_shapes_*.h5")):
        return saved[-1]
    print(f"No checkpoint in {RUNS}, so training one for {STEPS} steps.")
    config = ShapesConfig()
    model = MaskRCNN("training", config, RUNS)
    model.train(training_set(), None, config.LEARNING_RATE, EPOCHS, "all")
    return Path(model.find_last())


def load(**settings: object) -> MaskRCNN:
    """Return the shared model, ready to detect. `settings` override its config, as in GPU_COUNT=2."""
    return MaskRCNN.from_checkpoint(checkpoint(), **settings)
