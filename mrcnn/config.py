"""Config: the declaration of each setting, the values derived from them, and their validation."""

import difflib
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import NoneType
from typing import Any

import numpy as np

from mrcnn.conventions import MATTERPORT, conventions_of
from mrcnn.keypoint_layout import COCO_PERSON, layout_of
from mrcnn.setting import Computed, PartChoice, Scope, alternatives, brief, plain, take_declarations, topic

LOSS_NAMES = ("rpn_class_loss", "rpn_bbox_loss", "mrcnn_class_loss", "mrcnn_bbox_loss", "mrcnn_mask_loss")
KEYPOINT_LOSS, VISIBILITY_LOSS = "mrcnn_keypoint_loss", "mrcnn_keypoint_visibility_loss"
# The coarsest pyramid level has this stride, so the network's input must be a multiple of it.
SIZE_MULTIPLE = 64
RGB_MEAN = np.array([123.7, 116.8, 103.9])


def _image_shape(config: "Config") -> np.ndarray:
    side = config.IMAGE_MIN_DIM if config.IMAGE_RESIZE_MODE == "crop" else config.IMAGE_MAX_DIM
    return np.array([side, side, config.IMAGE_CHANNEL_COUNT])


def default_mean_pixel(channels: int) -> np.ndarray:
    if channels == 3:
        return RGB_MEAN
    return (
        np.append(RGB_MEAN, [RGB_MEAN.mean()] * (channels - 3)) if channels > 3 else np.full(channels, RGB_MEAN.mean())
    )


_DERIVED: dict[str, Callable[["Config"], Any]] = {
    "BATCH_SIZE": lambda config: config.IMAGES_PER_GPU * max(config.GPU_COUNT, 1),
    "IMAGE_SHAPE": _image_shape,
    "IMAGE_META_SIZE": lambda config: 12 + config.NUM_CLASSES,
}

MACHINE, WEIGHTS, LAYERS = Scope.MACHINE, Scope.WEIGHTS, Scope.LAYERS
_run, _images, _network, _parts = topic("Run and devices"), topic("Images"), topic("Network"), topic("Parts")
_keypoints, _detection = topic("Keypoints"), topic("Detection")
_targets, _training = topic("Training data and targets"), topic("Optimizer and checkpoints")


class Config:
    """Subclass this and override what differs. docs/settings.md describes every setting.

    Each declaration gives a default, a meaning and the rules of a `Setting`. The attribute then holds the default.
    BATCH_SIZE, IMAGE_SHAPE and IMAGE_META_SIZE follow the other settings until one is assigned on an instance.
    """

    # fmt: off
    NAME: str | None = _run(None, "The name of the run folder and the checkpoints")
    NUM_CLASSES: int = _run(
        1, "The number of classes, including the background", least=1, limit=1_000_000, scope=LAYERS)
    GPU_COUNT: int = _run(
        1, "The number of replicas on each machine. 0 means one replica on the CPU",
        least=0, scope=MACHINE, built_in=True)
    IMAGES_PER_GPU: int = _run(2, "The number of images that each replica takes in a step", least=1, limit=16_384)
    DEVICE: Any = _run(
        Computed(lambda _: os.environ.get("MRCNN_DEVICE") or "auto", on_class="auto"),
        '"auto" uses GPUs, or the CPU if there is no GPU and `GPU_COUNT` is 1. "cpu" runs all replicas on logical '
        "CPU devices",
        kind=str, choices=("auto", "cpu"), scope=MACHINE, added=True)
    PRECISION: str = _run(
        "float32", "The number type in which the layers compute. Boxes and losses stay in float32",
        choices=("float32", "mixed_float16", "mixed_bfloat16"), built_in=True, added=True)
    CLUSTER_TIMEOUT: float = _run(
        600, "How many seconds to wait for another machine", above=0, most=math.inf, added=True)
    SEED: int | None = _run(
        None, "The seed of the initial weights, the data's order, augmentation and sampling", least=0, added=True)

    IMAGE_RESIZE_MODE: str = _images(
        "square",
        '"square" resizes an image and pads it to a square of `IMAGE_MAX_DIM`. "fit", which matterport lacks, '
        "resizes in the same way but pads only to a multiple of 64. Its batches are padded to one size, and hold "
        'images of similar shape if `image_info` has their `width` and `height`. "pad64" only enlarges, and pads '
        'to a multiple of 64. "crop" cuts out a random square of `IMAGE_MIN_DIM`. It is for training only, so '
        '`from_checkpoint` detects with "pad64" instead',
        choices=("square", "fit", "pad64", "crop", "none"))
    IMAGE_MIN_DIM: int = _images(
        800, "An image is enlarged until its short side has this many pixels", also=float | None, least=0)
    IMAGE_MAX_DIM: int = _images(
        1024, 'The longest side, in pixels, in "fit" and "square" mode. For "square" it must be a multiple of 64',
        also=float | None, least=0)
    IMAGE_MIN_SCALE: float = _images(0, "The smallest factor by which an image is enlarged", also=NoneType, least=0)
    IMAGE_SCALE: float | None = _images(
        None,
        'In "fit" mode, every image is resized by this factor, if it is set. Detection then cuts an image into '
        "[tiles](deploying.md#large-images) if it comes out larger than `IMAGE_MAX_DIM`",
        above=0, most=16, added=True)
    TRAIN_CROP_DIM: int | None = _images(
        None, 'In "fit" mode, training takes a random crop of each resized image, of at most this many pixels a side',
        least=SIZE_MULTIPLE, limit=32_768, added=True)
    IMAGE_CHANNEL_COUNT: int = _images(
        3,
        "The number of input channels. With 1 or 3, grey and RGB images are converted, with or without alpha. "
        "With any other number, images must have that many channels",
        least=1, limit=16_384, scope=LAYERS)
    MEAN_PIXEL: Any = _images(
        Computed(lambda config: default_mean_pixel(config.IMAGE_CHANNEL_COUNT), on_class=RGB_MEAN),
        "The value that is subtracted from each channel. The default adapts to the number of channels",
        kind=np.ndarray, limit=2**32, scope=WEIGHTS)
    # `scaling_of` checks this setting.
    INTENSITY_SCALING: Any = _images(
        None,
        "How 16-bit and float images are brought to [the scale of 0 to 255](microscopy.md#intensity-scaling): by "
        "each image's \"percentiles\", by a fixed range [black, white], by the range of its \"type\", or by the "
        '"bit_depth" that its values show. None leaves the values unchanged. `mrcnn train` chooses this setting, '
        'and `mrcnn.load` uses "bit_depth" for a model that was trained on 8-bit images',
        kind=str | np.ndarray | dict | None, scope=WEIGHTS, added=True)
    TRAINED_UNSCALED: bool = _images(
        False,
        "Training sets this if it used images outside the scale of 0 to 255 without scaling them. `mrcnn.load` "
        "then does not scale images either",
        choices=(True, False), added=True)

    BACKBONE: Any = _network(
        "resnet101", "The backbone, as a [name or a function](backbones.md)", kind=str | Callable, scope=LAYERS)
    COMPUTE_BACKBONE_SHAPE: Any = _network(
        None,
        "A function from the image's shape to each level's (height, width). It is read only if `BACKBONE` is a "
        "function, and is never required",
        kind=Callable | None, also=bool)
    CONVENTIONS: Any = _network(
        MATTERPORT,
        "The [rules for resizing, anchors and ROIs](foreign-weights.md#conventions) that trained weights depend "
        'on: "matterport", "torchvision", "subpixel" or a `Conventions` object',
        also=object, scope=LAYERS, added=True)
    BACKBONE_STRIDES: Sequence[int] = _network(
        [4, 8, 16, 32, 64], "The strides of P2 to P6", least=1, limit=4096, longest=16)
    TOP_DOWN_PYRAMID_SIZE: int = _network(
        256, "The number of channels in each level of the pyramid", least=1, limit=8192, scope=LAYERS)
    TRAIN_BN: bool | None = _network(
        False,
        "Which statistics batch norm uses. False uses the stored ones, None uses the batch's while training, and "
        "True always uses the batch's",
        choices=(None, False, True), built_in=True)
    HEAD_INIT: str = _network(
        "glorot",
        "How the heads' weights start. \"fine_tuning\" starts the output layers near zero, which short runs on a "
        "pretrained backbone need",
        choices=("glorot", "fine_tuning"), added=True)
    RPN_ANCHOR_SCALES: Sequence[float] = _network(
        (32, 64, 128, 256, 512),
        "The side of the anchors on each level, in pixels. With fewer than five, the coarsest levels get no anchors",
        above=0, limit=1_000_000, scope=WEIGHTS)
    RPN_ANCHOR_RATIOS: Sequence[float] = _network(
        [0.5, 1, 2], "The anchors' shapes, as width / height", above=0, limit=10_000, longest=1000, scope=WEIGHTS)
    RPN_ANCHOR_STRIDE: int = _network(
        1, "The step from one anchor position to the next, in cells of the feature map",
        least=1, limit=1024, scope=LAYERS)
    RPN_HEAD_WIDTH: int = _network(
        512, "The number of filters in the RPN's convolution", least=1, limit=8192, scope=LAYERS, added=True)
    RPN_BBOX_STD_DEV: Any = _network(
        np.array([0.1, 0.1, 0.2, 0.2]), "The standard deviations by which the RPN's box deltas are divided",
        kind=np.ndarray, above=0, limit=10_000, scope=WEIGHTS)
    BBOX_STD_DEV: Any = _network(
        np.array([0.1, 0.1, 0.2, 0.2]), "The standard deviations by which the box head's deltas are divided",
        kind=np.ndarray, above=0, limit=10_000, scope=WEIGHTS)
    PRE_NMS_LIMIT: int = _network(
        6000, "The number of anchors that are kept before non-maximum suppression", least=1, limit=2**31 - 1)
    RPN_NMS_THRESHOLD: float = _network(
        0.7, "The IoU above which a proposal is suppressed", least=0, most=1, built_in=True)
    POST_NMS_ROIS_TRAINING: int = _network(
        2000, "The number of proposals that are kept in training", least=1, limit=1_000_000, built_in=True)
    POST_NMS_ROIS_INFERENCE: int = _network(
        1000, "The number of proposals that are kept in detection", least=1, limit=1_000_000)
    RPN_MIN_OBJECTNESS: float = _network(
        0.0, "Detection drops the anchors whose objectness is lower, except for the best 128", least=0, most=1,
        added=True)
    SECOND_PASS_MIN_SCORE: float = _network(
        0.0, 'In detection, "two_pass_box" drops the boxes that its first pass gives a lower chance of being an object',
        least=0, most=1, added=True)
    POOL_SIZE: int = _network(7, "The side of an ROI's crop for the box head", least=1, limit=256, scope=LAYERS)
    FPN_CLASSIF_FC_LAYERS_SIZE: int = _network(
        1024, "The width of the box head's fully connected layers", least=1, limit=32_768, scope=LAYERS)
    USE_MASKS: bool = _network(True, "False leaves the mask head out", choices=(True, False), scope=LAYERS, added=True)
    MASK_POOL_SIZE: int = _network(14, "The side of an ROI's crop for the mask head", least=1, limit=512, scope=LAYERS)
    MASK_HEAD_WIDTH: int = _network(
        256, "The number of filters in the mask head's convolutions", least=1, limit=8192, scope=LAYERS, added=True)
    MASK_SHAPE: Sequence[int] = _network(
        [28, 28], "The (height, width) of a predicted mask. It must be 2, 4 or 8 times `MASK_POOL_SIZE`", scope=LAYERS)

    NECK: Any = _parts(
        "fpn", "The part that makes the pyramid from the backbone's stages", kind=PartChoice, scope=LAYERS, added=True)
    RPN_HEAD: Any = _parts(
        "rpn", "The part that scores and refines the anchors", kind=PartChoice, scope=LAYERS, added=True)
    BOX_STAGE: Any = _parts(
        "box", "The part that classifies and refines the proposals", kind=PartChoice, scope=LAYERS, added=True)
    MASK_HEAD: Any = _parts(
        "mask", "The part that predicts masks, if `USE_MASKS` is True", kind=PartChoice, scope=LAYERS, added=True)
    KEYPOINT_HEAD: Any = _parts(
        "keypoint", "The part that predicts keypoints, if `NUM_KEYPOINTS` is above 0",
        kind=PartChoice, scope=LAYERS, added=True)
    EXTRA_HEADS: Sequence[Any] = _parts(
        (), "Further heads that run on each ROI", kind=Sequence[PartChoice], longest=100, scope=LAYERS, added=True)

    # `layout_of` checks the names, flip pairs, skeleton and sigmas.
    NUM_KEYPOINTS: int = _keypoints(
        0, "The number of keypoints of an object. Any number above 0 adds the [keypoint head](keypoints.md)",
        also=NoneType, least=0, limit=10_000, scope=LAYERS, added=True)
    KEYPOINT_NAMES: Any = _keypoints(
        None, "The name of each keypoint", kind=Sequence[str] | None, also=object, added=True)
    KEYPOINT_FLIP_PAIRS: Any = _keypoints(
        None,
        "The pairs of keypoints that swap when an image is mirrored, by name or by index from 0. By default, "
        'names that differ by "left" and "right", or by "l" and "r", are paired',
        also=object, added=True)
    KEYPOINT_SKELETON: Any = _keypoints(
        None, "The pairs of keypoints that are joined by a line in pictures", also=object, added=True)
    KEYPOINT_SIGMAS: Any = _keypoints(
        None,
        "Each keypoint's tolerance in OKS. The default is COCO's values if its 17 names are present, and "
        "otherwise 0.05",
        kind=Sequence[float] | None, also=object, added=True)
    KEYPOINT_POOL_SIZE: int = _keypoints(
        14, "The side of an ROI's crop for the keypoint head. A heatmap's side is four times that",
        least=1, limit=512, scope=LAYERS, added=True)
    KEYPOINT_HEAD_WIDTH: int = _keypoints(
        512, "The number of filters in the keypoint head's convolutions", least=1, limit=8192, scope=LAYERS, added=True)
    KEYPOINT_HEAD_DEPTH: int = _keypoints(
        8, "The number of convolutions in the keypoint head", least=1, limit=256, scope=LAYERS, added=True)
    KEYPOINT_VISIBILITY: bool = _keypoints(
        False, "True also learns [whether each point is present](keypoints.md#visibility). `mrcnn train` turns it on",
        choices=(True, False), scope=LAYERS, added=True)
    KEYPOINT_MIN_VISIBILITY: float = _keypoints(
        0.5, "With `KEYPOINT_VISIBILITY`, a point whose visibility is below this is marked as absent, and is not drawn",
        least=0, most=1, added=True)
    KEYPOINT_CLASSES: Sequence[int] | None = _keypoints(
        None,
        "The ids of the classes that have keypoints, or None for all. The points of other classes are marked as absent",
        least=1, added=True)

    DETECTION_MIN_CONFIDENCE: float = _detection(
        0.7, "The lowest score that a detection may have", also=NoneType, least=0, most=1)
    DETECTION_NMS_THRESHOLD: float = _detection(
        0.3, "The IoU above which a detection of the same class is suppressed", also=NoneType, least=0, most=1)
    DETECTION_MAX_INSTANCES: int = _detection(
        100,
        "The largest number of detections in an image. Unless you set it, `mrcnn.load` [raises the "
        "limit](deploying.md) for an image that holds more",
        least=1, limit=1_000_000)
    DETECTION_CLASSES: str = _detection(
        "best",
        'With "best", an ROI gives one detection of its likeliest class, or none if that is the background. With '
        '"every", it gives one for each class that reaches `DETECTION_MIN_CONFIDENCE`. The AP figures of '
        'Detectron and torchvision assume "every"',
        choices=("best", "every"), added=True)
    DETECTION_EXTRA_SCALES: Sequence[float] = _detection(
        (),
        "Detection also searches each image at these multiples of its usual size, such as [0.7, 1.4], and [merges the "
        "results](detection.md#slower-and-more-exact)",
        least=0.25, most=4, longest=8, added=True)
    OUTLINES: str | None = _detection(
        None, 'With "sam", SAM 2.1 [redraws the mask](detection.md#slower-and-more-exact) in each detected box',
        choices=(None, "sam"), added=True)

    MAX_GT_INSTANCES: int = _targets(
        100, "The largest number of an image's objects that the heads learn from. If it has more, they are sampled",
        least=1, limit=2**31 - 1)
    USE_MINI_MASK: bool = _targets(
        True, "True stores each training mask cropped to its box and resized to `MINI_MASK_SHAPE`")
    MINI_MASK_SHAPE: Sequence[int] = _targets(
        (56, 56), "The (height, width) of a mini mask", also=NoneType, least=0, limit=8192, longest=3)
    RPN_TRAIN_ANCHORS_PER_IMAGE: int = _targets(
        256, "The number of each image's anchors in the RPN's losses", least=1, limit=10_000_000)
    TRAIN_ROIS_PER_IMAGE: int = _targets(
        200, "The number of each image's ROIs in the heads' losses", least=1, limit=1_000_000)
    ROI_POSITIVE_RATIO: float = _targets(
        0.33, "The largest share of `TRAIN_ROIS_PER_IMAGE` that may lie on objects", least=0, most=1)
    USE_RPN_ROIS: bool = _targets(True, "False trains the heads on random boxes instead of the RPN's proposals")
    USE_GT_ROIS: bool = _targets(
        False, "True adds the objects' true boxes to the proposals, so the heads can learn while the RPN is still poor",
        added=True)
    TRAIN_ON_REFINED_ROIS: bool = _targets(
        False, 'True also trains the second pass of "two_pass_box", on the boxes that the first has refined',
        choices=(True, False), added=True)
    COPY_PASTE: float = _targets(
        0,
        "The probability that [objects of other images](augmentation.md#copy-paste) are pasted into an augmented one",
        least=0, most=1, added=True)
    TRAIN_ON_EMPTY_IMAGES: bool = _targets(
        False, "True trains on images without objects instead of leaving them out", added=True)
    DATA_WORKERS: int | None = _targets(
        None, "The number of loader processes. None chooses it from the usable cores, and 0 loads in the main process",
        least=0, scope=MACHINE, added=True)
    DATA_START_METHOD: str | None = _targets(
        None, 'How loader processes start. None means "fork" on Linux',
        choices=(None, "fork", "spawn"), scope=MACHINE, added=True)
    DATA_TIMEOUT: float = _targets(
        300, "How many seconds the loader may take for one image", above=0, most=math.inf, added=True)
    MAX_UNREADABLE_IMAGES: int = _targets(
        10, "The number of unreadable images that are skipped before training stops", least=0, added=True)

    STEPS_PER_EPOCH: int = _training(1000, "The number of steps between checkpoints", also=float | None, least=0)
    VALIDATION_STEPS: int = _training(
        50, "The number of validation batches after each epoch", also=float | None, least=0)
    OPTIMIZER: str = _training(
        "sgd",
        "In a short run Adam learns more than SGD, at about a twentieth of its learning rate, and Muon learns "
        "more still. See [optimizers](optimizers.md)",
        choices=("sgd", "adam", "adamw", "muon"), added=True)
    WHITENING: bool = _training(
        False, 'True [whitens](optimizers.md#whitening) the steps of "muon", so that a large batch learns quickly',
        choices=(True, False), added=True)
    FREEZE_BN: bool = _training(
        False, "True leaves the scale and the offset untrained wherever batch norm uses its stored statistics",
        choices=(True, False), added=True)
    LEARNING_RATE: float = _training(
        0.001, "The learning rate. `MaskRCNN.train` takes the rate, or a Keras schedule, as an argument", also=object)
    LEARNING_MOMENTUM: float = _training(
        0.9, "The optimizer's momentum. For Adam, this is beta 1", also=Callable | None)
    LR_WARMUP_STEPS: int = _training(
        0, "The learning rate rises linearly over this many steps at the start of the run", least=0, added=True)
    LR_SCHEDULE: str = _training(
        "steps",
        '"steps" drops the learning rate at `LR_DECAY_STEPS`. "cosine" lowers it smoothly to 0 at the last step',
        choices=("steps", "cosine"), added=True)
    LR_DECAY_STEPS: Sequence[int] = _training(
        (), 'The steps of the run at which the "steps" schedule drops the learning rate',
        also=Sequence[float], added=True)
    LR_DECAY_FACTOR: float = _training(
        0.1, "The factor by which each drop multiplies the learning rate", also=NoneType, added=True)
    BACKBONE_LR_FACTOR: float = _training(
        1.0, "The backbone's learning rate is this times that of the other layers", least=0, added=True)
    WEIGHT_DECAY: float = _training(
        0.0001,
        'The loss gains this times mean(w ** 2) for each trained tensor w, except gamma and beta. With "adamw" or '
        '"muon", each step instead shrinks each kernel by the fraction `WEIGHT_DECAY` times the learning rate',
        also=NoneType)
    EMA_DECAY: float | None = _training(
        None,
        "The decay, such as 0.999, of a moving average of the weights. If it is set, the average is validated and "
        "saved",
        least=0, below=1, added=True)
    GRADIENT_CLIP_NORM: float | None = _training(5.0, "The limit of the norm of all gradients together", most=math.inf)
    GRADIENT_ACCUMULATION_STEPS: int = _training(
        1, "The number of batches whose gradients are averaged in one step", least=1, limit=100_000, added=True)
    LOSS_WEIGHTS: dict[str, float] = _training(
        dict.fromkeys(LOSS_NAMES, 1.0),
        "The weight of each loss, by name. A loss that is left out has the weight 1. The losses of your own parts "
        "can be named too",
        )
    MAX_SKIPPED_STEPS: int = _training(
        10, "Training stops after this many non-finite steps in a row", least=1, added=True)
    KEEP_CHECKPOINTS: int | None = _training(
        None, "The number of a run's newest checkpoints to keep, or None for all. `mrcnn train` keeps one",
        least=1, added=True)
    # fmt: on

    BATCH_SIZE: Any = Computed(_DERIVED["BATCH_SIZE"])
    IMAGE_SHAPE: Any = Computed(_DERIVED["IMAGE_SHAPE"])
    IMAGE_META_SIZE: Any = Computed(_DERIVED["IMAGE_META_SIZE"])

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # matterport's constructor overwrites a derived value given in a class body, and scripts rely on that.
        for name, compute in _DERIVED.items():
            if name in vars(cls) and not hasattr(vars(cls)[name], "__get__"):
                setattr(cls, name, Computed(compute, on_class=vars(cls)[name]))

    def __init__(self) -> None:
        """Drop any values assigned to the derived settings, so that they are computed again."""
        for name in _DERIVED:
            vars(self).pop(name, None)

    def to_dict(self) -> dict[str, Any]:
        """Return every upper-case attribute, a subclass's own among them."""
        return {name: getattr(self, name) for name in dir(self) if name.isupper() and not name.startswith("_")}

    def display(self) -> None:
        """Print the settings, one a line."""
        names = [name for name in dir(self) if not name.startswith("_") and not callable(getattr(self, name))]
        print("\nConfigurations:", *(f"{name:30} {getattr(self, name)}" for name in names), "", sep="\n")


SETTINGS = take_declarations(Config)
DERIVED_NAMES = tuple(_DERIVED)
# These settings decide how an image becomes the network's input.
SIZE_NAMES = ("IMAGE_RESIZE_MODE", "IMAGE_MIN_DIM", "IMAGE_MAX_DIM", "IMAGE_MIN_SCALE", "IMAGE_SCALE")
RESIZING_NAMES = (*SIZE_NAMES, "MEAN_PIXEL", "INTENSITY_SCALING")
# These settings add steps to detection that are no part of the network. These values turn the steps off.
UNREFINED: dict[str, object] = {"DETECTION_EXTRA_SCALES": [], "OUTLINES": None}
REFINING_NAMES = tuple(UNREFINED)
# These settings save time by dropping boxes early. A value of 0 keeps them all.
PRUNING_NAMES = ("RPN_MIN_OBJECTNESS", "SECOND_PASS_MIN_SCORE")
SETTING_NAMES = (*SETTINGS, *DERIVED_NAMES)
PART_NAMES = tuple(name for name, setting in SETTINGS.items() if setting.kind in (PartChoice, Sequence[PartChoice]))
# These settings decide the shapes of a model's layers.
LAYOUT_NAMES = tuple(name for name, setting in SETTINGS.items() if setting.scope is LAYERS)
# A change to one of these settings has no effect on a model that is already built.
BUILT_IN_NAMES = tuple(name for name, setting in SETTINGS.items() if setting.built_in or setting.scope is LAYERS)
# Trained weights work only with the values of these settings that they were trained with.
ARCHITECTURE_NAMES = tuple(name for name, setting in SETTINGS.items() if setting.scope in (WEIGHTS, LAYERS))


class CocoKeypointConfig(Config):
    """COCO's people, with their 17 keypoints."""

    NUM_CLASSES = 2
    NUM_KEYPOINTS = COCO_PERSON.count
    KEYPOINT_NAMES = COCO_PERSON.names
    KEYPOINT_FLIP_PAIRS = COCO_PERSON.flip_pairs
    KEYPOINT_SKELETON = COCO_PERSON.skeleton
    KEYPOINT_SIGMAS = COCO_PERSON.sigmas


def loss_names(config: Config) -> tuple[str, ...]:
    """Return the names of the losses of the built-in heads that `config` has."""
    names = LOSS_NAMES if config.USE_MASKS else LOSS_NAMES[:4]
    return (*names, *keypoint_loss_names(config)) if config.NUM_KEYPOINTS else names


def keypoint_loss_names(config: Config) -> tuple[str, ...]:
    return (KEYPOINT_LOSS, VISIBILITY_LOSS) if config.KEYPOINT_VISIBILITY else (KEYPOINT_LOSS,)


def changed_parts(settings: Mapping[str, object]) -> list[str]:
    """Return the part settings among `settings` that are not at their defaults."""

    def is_default(name: str) -> bool:
        value, default = plain(settings[name]), SETTINGS[name].default
        return (tuple(value) if isinstance(value, list) else value) in (default, {"name": default})

    return [name for name in PART_NAMES if name in settings and not is_default(name)]


def validate(config: Config) -> None:
    """Raise a ValueError for a setting that cannot work, and warn of a name that looks misspelt.

    If the config is valid, its values are replaced by those of `usual_spellings`, since the package reads only those.
    """
    if isinstance(config, type):
        raise ValueError(f"Expected a Config instance, received the class. Pass {config.__name__}() instead.")
    for name in config.to_dict():
        if name not in SETTING_NAMES and (nearest := difflib.get_close_matches(name, SETTING_NAMES, n=1, cutoff=0.88)):
            warnings.warn(f"Config.{name} is not a setting and has no effect. Did you mean {nearest[0]}?", stacklevel=3)
    check_settings(config)
    for name, value in usual_spellings(config).items():
        setattr(config, name, value)


def usual_spellings(config: Config) -> dict[str, object]:
    """Return the standard form of values that scripts for matterport and its forks spell otherwise.

    For example, "ADAM" becomes "adam", "/gpu:0" becomes "auto", and a count of 16.0 becomes 16.
    """
    words = {name: str(getattr(config, name)).lower() for name in ("OPTIMIZER", "DEVICE")}
    if device := re.fullmatch(r"/?(?:device:)?([cg]pu):0", words["DEVICE"]):
        words["DEVICE"] = "cpu" if device[1] == "cpu" else "auto"
    usual: dict[str, object] = {
        name: word for name, word in words.items() if word in SETTINGS[name].choices and word != getattr(config, name)
    }
    for name, setting in SETTINGS.items():
        value = getattr(config, name) if int in alternatives(setting.kind) else None
        if isinstance(value, float | np.floating) and float(value).is_integer():
            usual[name] = int(value)
    return usual


def check_settings(config: Config) -> None:
    """Raise a ValueError for a setting that cannot work. It changes nothing."""
    usual = Config()
    vars(usual).update(usual_spellings(config))
    for name, setting in SETTINGS.items():
        # Settings are read in order, since MEAN_PIXEL's default needs a valid channel count.
        if name not in vars(usual):
            vars(usual)[name] = getattr(config, name)
        if not setting.accepts(getattr(usual, name)):
            source = " (MRCNN_DEVICE sets its default)" if name == "DEVICE" else ""
            raise ValueError(
                f"Config.{name} is {brief(getattr(config, name))}. Set it to {setting.expected()}{source}."
            )
    conventions_of(usual)
    for name, expected in _conflicts(usual):
        raise ValueError(f"Config.{name} is {brief(getattr(config, name))}. Set it to {expected}.")
    layout_of(usual)


def _conflicts(config: Config) -> Iterator[tuple[str, str]]:
    """Yield (setting, what it should be) where a value does not suit the others, or a list has the wrong length."""
    if config.TRAIN_ROIS_PER_IMAGE * config.ROI_POSITIVE_RATIO < 1:
        count = config.TRAIN_ROIS_PER_IMAGE
        yield "ROI_POSITIVE_RATIO", f"a share of TRAIN_ROIS_PER_IMAGE ({count}) of one ROI or more"
    side = "IMAGE_MIN_DIM" if config.IMAGE_RESIZE_MODE in ("crop", "pad64") else "IMAGE_MAX_DIM"
    length = getattr(config, side) or 0
    fixed_size = config.IMAGE_RESIZE_MODE in ("square", "crop")
    if config.IMAGE_RESIZE_MODE == "fit" and length < 1:
        yield side, "the limit of the long side, in pixels"
    if config.IMAGE_RESIZE_MODE not in ("none", "fit") and (length % SIZE_MULTIPLE or (fixed_size and length <= 0)):
        nearest = max(round(length / SIZE_MULTIPLE), 1) * SIZE_MULTIPLE
        yield side, f"a multiple of {SIZE_MULTIPLE}, such as {nearest}, so that the pyramid's levels line up"
    if len(config.DETECTION_EXTRA_SCALES) and config.IMAGE_RESIZE_MODE not in ("fit", "square"):
        yield "DETECTION_EXTRA_SCALES", f"[], since IMAGE_RESIZE_MODE {config.IMAGE_RESIZE_MODE!r} sets no size"
    for name in ("IMAGE_SCALE", "TRAIN_CROP_DIM"):
        if getattr(config, name) and config.IMAGE_RESIZE_MODE != "fit":
            yield name, f"None, since IMAGE_RESIZE_MODE is {config.IMAGE_RESIZE_MODE!r} and not 'fit'"
    if (config.TRAIN_CROP_DIM or 0) % SIZE_MULTIPLE:
        yield "TRAIN_CROP_DIM", f"a multiple of {SIZE_MULTIPLE}, so that the pyramid's levels line up"
    channels = config.IMAGE_CHANNEL_COUNT
    if not _has_size(config.MEAN_PIXEL, channels):
        yield "MEAN_PIXEL", f"one mean for each of the {channels} channels of IMAGE_CHANNEL_COUNT"
    if config.INTENSITY_SCALING is not None and np.max(config.MEAN_PIXEL) > 255:
        yield "MEAN_PIXEL", "means from 0 to 255, since it is subtracted after INTENSITY_SCALING"
    for name in ("RPN_BBOX_STD_DEV", "BBOX_STD_DEV"):
        if not _has_size(getattr(config, name), 4):
            yield name, "four numbers, for (dy, dx, log(dh), log(dw))"
    if not 1 <= len(config.RPN_ANCHOR_SCALES) <= 5:
        yield "RPN_ANCHOR_SCALES", "one to five sizes in pixels, one for each pyramid level"
    if len(config.BACKBONE_STRIDES) < len(config.RPN_ANCHOR_SCALES):
        yield "BACKBONE_STRIDES", f"a stride for each of the {len(config.RPN_ANCHOR_SCALES)} RPN_ANCHOR_SCALES"
    if not len(config.RPN_ANCHOR_RATIOS):
        yield "RPN_ANCHOR_RATIOS", "one or more ratios of width to height"
    if config.LR_SCHEDULE == "cosine" and len(config.LR_DECAY_STEPS):
        yield "LR_DECAY_STEPS", "[], since LR_SCHEDULE is 'cosine', which has no drops"
    mask_shapes = [[config.MASK_POOL_SIZE * 2**doublings] * 2 for doublings in (1, 2, 3)]
    if np.asarray(config.MASK_SHAPE).tolist() not in mask_shapes:
        yield "MASK_SHAPE", f"one of {mask_shapes}: each layer of the mask head doubles MASK_POOL_SIZE"
    if config.KEYPOINT_CLASSES is not None and max(config.KEYPOINT_CLASSES, default=0) >= config.NUM_CLASSES:
        yield "KEYPOINT_CLASSES", f"class ids below NUM_CLASSES ({config.NUM_CLASSES}), or None for all"
    # If the config has other parts, only the network knows their losses, so it checks the names itself.
    losses = (*LOSS_NAMES, *keypoint_loss_names(config))
    if not changed_parts(vars(config)) and not set(config.LOSS_WEIGHTS) <= set(losses):
        yield "LOSS_WEIGHTS", f"a dict with keys among {', '.join(losses)}"


def _has_size(numbers: Any, size: int) -> bool:
    """Return whether `numbers` holds `size` values, or a single value that stands for all of them."""
    try:
        return np.asarray(numbers, float).size in (1, size)
    except ValueError:
        return False
