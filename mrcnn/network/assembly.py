"""Making an RCNN from the parts that a config names."""

import contextlib
import copy
import random
import re
import warnings
from collections import Counter
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from mrcnn.config import BUILT_IN_NAMES, KEYPOINT_LOSS, LOSS_NAMES, Config
from mrcnn.network.fpn import FPN
from mrcnn.network.heads import fine_mask, two_pass_box  # noqa: F401  # they register themselves
from mrcnn.network.heads.box import BoxStage
from mrcnn.network.heads.keypoint import KeypointHead
from mrcnn.network.heads.mask import MaskHead
from mrcnn.network.parts import RoiHead, make_part
from mrcnn.network.pyramid import Pyramid
from mrcnn.network.rcnn import RCNN
from mrcnn.network.rpn import RPN
from mrcnn.network.structures import Features, Rois
from mrcnn.network.variables import leaf_layers
from mrcnn.structures.image_meta import compose_image_meta
from mrcnn.weights.stored import HEAD_LAYERS


@contextlib.contextmanager
def building(config: Config) -> Iterator[None]:
    """Give new layers the configured precision and seed, and leave the user's own settings as they were."""
    mixed_precision = tf.keras.mixed_precision
    policy, python_state, numpy_state = mixed_precision.global_policy(), random.getstate(), np.random.get_state()
    mixed_precision.set_global_policy(config.PRECISION)
    if config.SEED is not None:
        tf.keras.utils.set_random_seed(int(config.SEED) % 2**31)
    try:
        yield
    finally:
        mixed_precision.set_global_policy(policy)
        if config.SEED is not None:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def assemble(config: Config, target: str) -> RCNN:
    """Make the parts that `config` names, and join them into an RCNN.

    Call this inside `building`. The built-in layers get their weights when they are first called.
    """
    # Parts read settings when they are traced, which may be long after the user has reused the object.
    config = copy.copy(config)
    pyramid = Pyramid(config, make_part(config, "NECK", config.NECK, FPN))
    rpn = make_part(config, "RPN_HEAD", config.RPN_HEAD, RPN)
    box_stage = make_part(config, "BOX_STAGE", config.BOX_STAGE, BoxStage)
    chosen = [("MASK_HEAD", config.MASK_HEAD)] if config.USE_MASKS else []
    chosen += [("KEYPOINT_HEAD", config.KEYPOINT_HEAD)] if config.NUM_KEYPOINTS else []
    for setting, switch in (("MASK_HEAD", "USE_MASKS"), ("KEYPOINT_HEAD", "NUM_KEYPOINTS")):
        if getattr(config, setting) != getattr(Config, setting) and not getattr(config, switch):
            warnings.warn(f"Config.{setting} has no effect, since {switch} is {getattr(config, switch)}.", stacklevel=2)
    chosen += [("EXTRA_HEADS", choice) for choice in config.EXTRA_HEADS]
    network = RCNN(config, pyramid, rpn, box_stage, [make_part(config, *x, RoiHead) for x in chosen], target)
    if has_own_parts(network):
        make_weights(network)
        _check_names(network)
    return network


def has_own_parts(network: RCNN) -> bool:
    """Return whether the network has a part that matterport's Keras graph lacks."""
    return any(type(part) not in (FPN, RPN, BoxStage, MaskHead, KeypointHead) for part in network.all_parts)


def make_weights(network: RCNN) -> None:
    """Run the box stage and the heads on one blank ROI, unless their layers have weights already."""
    if all(layer.built for part in network.all_parts for layer in part.held_layers()):
        return
    config, pyramid, side = network.config, network.pyramid, 64
    shape, window = (side, side, config.IMAGE_CHANNEL_COUNT), (0, 0, side, side)
    maps = [tf.zeros([1, 16 >> n, 16 >> n, x.shape[-1]], x.dtype) for n, x in enumerate(pyramid.levels)]
    metas = tf.constant([compose_image_meta(0, shape, shape, window, 1, np.ones(config.NUM_CLASSES))], tf.float32)
    frames, boxes = tf.constant([[*window, side, side, 0, 0]], tf.float32), tf.constant([[[0.0, 0.0, 1.0, 1.0]]])
    rules, size = (pyramid.coordinates, pyramid.pooler), tf.constant([side, side])
    features = Features(tf.zeros([1, *shape]), maps, size, metas, boxes[0], False, False, *rules, frames)
    network.box_stage.predict(features, boxes)
    ids = tf.zeros([1], tf.int64)
    for head in network.heads:
        head.predict(features, Rois(boxes[0], ids, ids, ids, tf.constant([True]), fixed_shapes=False))


def _check_names(network: RCNN) -> None:
    """Check the names of the layers, labels and losses.

    Layer names decide how weights are stored and which are trained.
    """
    backbone = {id(layer) for layer in leaf_layers(keras.Model(network.pyramid.image, network.pyramid.stages))}
    in_neck = [layer for layer in leaf_layers(network.pyramid.model) if id(layer) not in backbone]
    for part in network.all_parts:
        held = in_neck if part is network.pyramid.neck else part.held_layers()
        for layer in (leaf for each in held for leaf in leaf_layers(each)):
            whose = f"The layer {layer.name!r} of {type(part).__name__}"
            if not layer.built:
                raise ValueError(f"{whose} has no weights yet. Call it in `predict`, or call its `build` in __init__.")
            if layer.weights and not re.fullmatch(HEAD_LAYERS, layer.name):
                raise ValueError(f'{whose} needs a name that starts with mrcnn_, rpn_ or fpn_, as the "heads" have.')
    if taken := {"boxes", "class_ids", "masks", "keypoints"} & set(network.labels):
        raise ValueError(f"A head has the label {min(taken)!r}, which is the name of a built-in one. Choose another.")
    if repeated := [name for name, count in Counter(["loss", *network.loss_names]).items() if count > 1]:
        raise ValueError(f"Two losses are named {repeated[0]!r}. Change the `loss_names` of one of the parts.")
    check_loss_weights(network)


def check_loss_weights(network: RCNN) -> None:
    if unknown := set(network.config.LOSS_WEIGHTS) - {*network.loss_names, *LOSS_NAMES, KEYPOINT_LOSS}:
        raise ValueError(f"Config.LOSS_WEIGHTS has {min(unknown)!r}. The losses are {', '.join(network.loss_names)}.")


def follow(network: RCNN, config: Config) -> None:
    """Copy the changed settings of `config` into `network`, and warn of changes that a built network cannot take."""
    built = {name: getattr(network.config, name) for name in BUILT_IN_NAMES}
    for name in built:
        # A BACKBONE method is bound anew to each copy of the config, so the functions behind it are compared.
        if not np.array_equal(*(getattr(x, "__func__", x) for x in (getattr(config, name), built[name]))):
            warnings.warn(
                f"Config.{name} was {built[name]!r} when the model was built, and stays so. "
                "Change it before building the model.",
                stacklevel=3,
            )
    vars(network.config).update(config.to_dict() | built)
    check_loss_weights(network)
