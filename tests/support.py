"""A model and data small enough to train in a test. Importing this does not load TensorFlow."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from mrcnn.config import Config
from mrcnn.datasets import Shapes
from mrcnn.weights.h5 import read_h5

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
# TinyConfig after 400 steps on `Data`'s shapes.
TRAINED = ROOT / "tests/weights/stored/format1/tiny20261225T1200/mask_rcnn_tiny_0002.h5"
# The parts and the optimizer that `mrcnn train` gives a new model.
RECIPE = {"CONVENTIONS": "subpixel", "BOX_STAGE": "two_pass_box", "MASK_HEAD": "fine_mask", "OPTIMIZER": "muon"}
RECIPE |= {"IMAGE_RESIZE_MODE": "fit", "HEAD_INIT": "fine_tuning", "TRAIN_ON_REFINED_ROIS": True}
# TinyConfig with those, after 800 steps on generated shapes.
TRAINED_BY_RECIPE = ROOT / "tests/weights/stored/format2_recipe/mask_rcnn_tiny.h5"
# No test that is marked `gpu` uses more replicas than this.
MOST_REPLICAS = 6


class TinyConfig(Config):
    NAME = "tiny"
    NUM_CLASSES = 4
    DEVICE = "cpu"
    SEED = 1
    BACKBONE = "tiny"
    IMAGES_PER_GPU = 1
    IMAGE_MIN_DIM = IMAGE_MAX_DIM = 64
    TOP_DOWN_PYRAMID_SIZE = RPN_HEAD_WIDTH = MASK_HEAD_WIDTH = FPN_CLASSIF_FC_LAYERS_SIZE = 16
    RPN_ANCHOR_SCALES = (14, 24)
    RPN_TRAIN_ANCHORS_PER_IMAGE = 32
    POST_NMS_ROIS_TRAINING = 400
    POST_NMS_ROIS_INFERENCE = 30
    TRAIN_ROIS_PER_IMAGE = 16
    MASK_POOL_SIZE = 7
    MASK_SHAPE = [14, 14]
    DETECTION_MIN_CONFIDENCE = 0
    DETECTION_MAX_INSTANCES = 7
    STEPS_PER_EPOCH = 2
    VALIDATION_STEPS = 1
    DATA_WORKERS = 0


def tiny_config(**settings):
    return type("Settings", (TinyConfig,), settings)()


def use_real_gpus():
    """Put every TinyConfig on this machine's GPUs, if it has any, and return a line that says where tests will run.

    The last GPU is split until there are MOST_REPLICAS logical ones. Replicas that fit on the physical GPUs therefore
    get one each, and use NCCL. A model also leaves split GPUs visible, so a later test may use more than the first.
    """
    import tensorflow as tf

    from mrcnn.network.distribute.devices import card_of
    from mrcnn.startup import why_no_gpu

    # The tolerances are for float32, and an exact resume needs kernels that add in a fixed order.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    tf.config.experimental.enable_op_determinism()
    tf.random.set_seed(0)
    gpus = tf.config.list_physical_devices("GPU")
    if not gpus:
        return f"TensorFlow has no GPU, so these tests ran on logical CPU devices. {why_no_gpu() or ''}"
    # Memory is taken as it is needed, so the limits may add up to more than a GPU has.
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    for gpu in gpus:
        parts = max(MOST_REPLICAS - len(gpus), 0) + 1 if gpu == gpus[-1] else 1
        tf.config.set_logical_device_configuration(gpu, [tf.config.LogicalDeviceConfiguration(4096)] * parts)
    TinyConfig.DEVICE = "auto"
    return f"These tests ran on: {', '.join(str(card_of(gpu) or gpu.name) for gpu in gpus)}."


class Data(Shapes):
    """64-pixel shapes. `faults` maps an image id to "empty", "nan", "unreadable", "dies", "stalls" or "bug"."""

    def __init__(self, count=12, faults=None):
        super().__init__(range(count), 64)
        self.faults = faults or {}

    def load_image(self, image_id):
        fault, image = self.faults.get(image_id), super().load_image(image_id)
        if fault == "unreadable":
            raise OSError("truncated file")
        if fault == "dies":
            os._exit(7)
        if fault == "stalls":
            time.sleep(600)
        return np.full(image.shape, np.nan, np.float32) if fault == "nan" else image

    def load_mask(self, image_id):
        masks, class_ids = super().load_mask(image_id)
        if self.faults.get(image_id) == "bug":
            raise KeyError("polygons")
        return (masks[..., :0], class_ids[:0]) if self.faults.get(image_id) == "empty" else (masks, class_ids)


def weights_of(model):
    from mrcnn.network.variables import flat_variables, read_variable

    return {key: read_variable(variable) for key, variable in flat_variables(model.inner_model).items()}


def training_step(model, optimizer=None):
    """The compiled step of a MaskRCNN for training, for `mrcnn.training.feed.step_once`."""
    from mrcnn.training.keras_optimizers import keras_optimizer, options_of
    from mrcnn.training.step import TrainingStep

    options = options_of(optimizer or keras_optimizer(model.config.OPTIMIZER, 1, 0), model.config)
    return TrainingStep(model.inner_model, model.network, model.replicas, model.config, options)


def weights_in(path):
    return {key: array for group in read_h5(path).groups.values() for key, array in group.items()}


def update_error(start, got, want):
    """How far the change from `start` to `got` is from the change to `want`, as a share of the latter's size."""

    def distance(a, b):
        return np.sqrt(sum(np.square(a[key] - b[key], dtype=float).sum() for key in start))

    assert distance(want, start) > 0
    return distance(got, want) / distance(want, start)


def start_python(*arguments, env=None, **options):
    """A Python process that can import `tests`, with both output streams on one pipe."""
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)
    env = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", **(env or {})}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finish(process, seconds=600):
    """(exit code, output). A process that hangs is killed and fails the test."""
    try:
        output = process.communicate(timeout=seconds)[0]
    finally:
        process.kill()
    return process.returncode, output


def run_python(*arguments, **options):
    code, output = finish(start_python(*arguments, **options))
    assert code == 0, output
    return output
