"""A small network for generated shapes, which `mrcnn demo`, `mrcnn doctor` and the notebooks train."""

from mrcnn.config import Config


class DemoConfig(Config):
    """A network small enough to learn `datasets.Shapes` from scratch on a CPU."""

    NAME = "demo"
    NUM_CLASSES = 4
    BACKBONE = "tiny"
    TRAIN_BN = None
    IMAGE_MIN_DIM = IMAGE_MAX_DIM = 128
    TOP_DOWN_PYRAMID_SIZE = 32
    FPN_CLASSIF_FC_LAYERS_SIZE = 128
    RPN_HEAD_WIDTH = MASK_HEAD_WIDTH = 64
    RPN_ANCHOR_SCALES = (20, 32, 48, 64, 128)
    RPN_TRAIN_ANCHORS_PER_IMAGE = 64
    PRE_NMS_LIMIT = 600
    POST_NMS_ROIS_TRAINING = 150
    POST_NMS_ROIS_INFERENCE = 100
    TRAIN_ROIS_PER_IMAGE = 24
    DETECTION_MAX_INSTANCES = 20
    LEARNING_RATE = 0.01
    VALIDATION_STEPS = 5
    KEEP_CHECKPOINTS = 1
