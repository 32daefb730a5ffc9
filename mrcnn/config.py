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
from mrcnn.setting import Computed, Part, Scope, alternatives, brief, plain, take_declarations, topic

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
    NAME: str | None = _run(None, "Names the run folder and the checkpoints")
    NUM_CLASSES: int = _run(1, "Classes, with the background", least=1, limit=1_000_000, scope=LAYERS)
    GPU_COUNT: int = _run(1, "Replicas on each machine; 0 means one on the CPU", least=0, scope=MACHINE, built_in=True)
    IMAGES_PER_GPU: int = _run(2, "Images on each replica in a step", least=1, limit=16_384)
    DEVICE: Any = _run(
        Computed(lambda _: os.environ.get("MRCNN_DEVICE") or "auto", on_class="auto"),
        '"auto": GPUs, or the CPU if there is none and `GPU_COUNT` is 1. "cpu": replicas on logical CPU devices',
        kind=str, choices=("auto", "cpu"), scope=MACHINE, added=True)
    PRECISION: str = _run(
        "float32", "The layers' arithmetic. Boxes and losses stay in float32",
        choices=("float32", "mixed_float16", "mixed_bfloat16"), built_in=True, added=True)
    CLUSTER_TIMEOUT: float = _run(600, "Seconds to wait for another machine", above=0, most=math.inf, added=True)
    SEED: int | None = _run(
        None, "Fixes the initial weights, the data's order, augmentation and sampling", least=0, added=True)

    IMAGE_RESIZE_MODE: str = _images(
        "square",
        '"square": resize and pad to `IMAGE_MAX_DIM`. "fit", which matterport lacks: resize likewise, and pad only '
        "to a multiple of 64; a batch takes images of like shape, if `image_info` has their `width` and `height`, "
        'and pads them to one size. "pad64": only enlarge, and pad to a multiple of 64. "crop": a random '
        '`IMAGE_MIN_DIM` square, for training only; `from_checkpoint` detects with "pad64" instead',
        choices=("square", "fit", "pad64", "crop", "none"))
    IMAGE_MIN_DIM: int = _images(800, "The short side is enlarged to this, in pixels", also=float | None, least=0)
    IMAGE_MAX_DIM: int = _images(
        1024, 'The limit of the long side in "fit" mode and, as a multiple of 64, in "square" mode',
        also=float | None, least=0)
    IMAGE_MIN_SCALE: float = _images(0, "The least enlargement", also=NoneType, least=0)
    IMAGE_SCALE: float | None = _images(
        None,
        'In "fit" mode, resize every image by this factor instead. Detection then cuts an image into '
        "[tiles](deploying.md#large-images) if it comes out larger than `IMAGE_MAX_DIM`",
        above=0, most=16, added=True)
    TRAIN_CROP_DIM: int | None = _images(
        None, 'In "fit" mode, train on a random part of each resized image, of at most this many pixels a side',
        least=SIZE_MULTIPLE, limit=32_768, added=True)
    IMAGE_CHANNEL_COUNT: int = _images(
        3, "Grey and RGB, with or without alpha, are converted to 1 or 3; other counts must match",
        least=1, limit=16_384, scope=LAYERS)
    MEAN_PIXEL: Any = _images(
        Computed(lambda config: default_mean_pixel(config.IMAGE_CHANNEL_COUNT), on_class=RGB_MEAN),
        "Subtracted from each channel. The default has a value for any channel count",
        kind=np.ndarray, limit=2**32, scope=WEIGHTS)
    # `scaling_of` checks it.
    INTENSITY_SCALING: Any = _images(
        None,
        'Brings 16-bit and float images to [the scale of 0 to 255](microscopy.md#intensity-scaling): "percentiles" of '
        'each image, a fixed range [black, white], the range of its "type", or the "bit_depth" that its values show. '
        'None leaves them as they are. `mrcnn train` chooses it, and `mrcnn.load` gives an 8-bit model "bit_depth"',
        kind=str | np.ndarray | dict | None, scope=WEIGHTS, added=True)
    TRAINED_UNSCALED: bool = _images(
        False,
        "Training sets this when it uses images that do not run from 0 to 255 as they are. `mrcnn.load` then leaves "
        "them so too",
        choices=(True, False), added=True)

    BACKBONE: Any = _network(
        "resnet101", "A [name or a function](backbones.md)", kind=str | Callable, scope=LAYERS)
    COMPUTE_BACKBONE_SHAPE: Any = _network(
        None, "Not needed. For a function as backbone: from the image's shape to each level's (height, width)",
        kind=Callable | None, also=bool)
    CONVENTIONS: Any = _network(
        MATTERPORT,
        '"matterport", "torchvision", "subpixel" or a `Conventions` object: '
        "[what trained weights depend on](foreign-weights.md#conventions)",
        also=object, scope=LAYERS, added=True)
    BACKBONE_STRIDES: Sequence[int] = _network(
        [4, 8, 16, 32, 64], "The strides of P2 to P6", least=1, limit=4096, longest=16)
    TOP_DOWN_PYRAMID_SIZE: int = _network(256, "The pyramid's depth", least=1, limit=8192, scope=LAYERS)
    TRAIN_BN: bool | None = _network(
        False, "False: stored statistics. None: the batch's while training. True: the batch's always",
        choices=(None, False, True), built_in=True)
    HEAD_INIT: str = _network(
        "glorot", '"fine_tuning" starts the output layers near zero, which short runs on a pretrained backbone need',
        choices=("glorot", "fine_tuning"), added=True)
    RPN_ANCHOR_SCALES: Sequence[float] = _network(
        (32, 64, 128, 256, 512), "An anchor side in pixels for each level; with fewer, the coarsest levels get none",
        above=0, limit=1_000_000, scope=WEIGHTS)
    RPN_ANCHOR_RATIOS: Sequence[float] = _network(
        [0.5, 1, 2], "Width over height", above=0, limit=10_000, longest=1000, scope=WEIGHTS)
    RPN_ANCHOR_STRIDE: int = _network(1, "Cells between anchors", least=1, limit=1024, scope=LAYERS)
    RPN_HEAD_WIDTH: int = _network(
        512, "Filters of the RPN's convolution", least=1, limit=8192, scope=LAYERS, added=True)
    RPN_BBOX_STD_DEV: Any = _network(
        np.array([0.1, 0.1, 0.2, 0.2]), "The scale of the RPN's deltas",
        kind=np.ndarray, above=0, limit=10_000, scope=WEIGHTS)
    BBOX_STD_DEV: Any = _network(
        np.array([0.1, 0.1, 0.2, 0.2]), "The scale of the box head's deltas",
        kind=np.ndarray, above=0, limit=10_000, scope=WEIGHTS)
    PRE_NMS_LIMIT: int = _network(6000, "Anchors kept before suppression", least=1, limit=2**31 - 1)
    RPN_NMS_THRESHOLD: float = _network(
        0.7, "The IoU above which a proposal is suppressed", least=0, most=1, built_in=True)
    POST_NMS_ROIS_TRAINING: int = _network(2000, "Proposals kept in training", least=1, limit=1_000_000, built_in=True)
    POST_NMS_ROIS_INFERENCE: int = _network(1000, "Proposals kept in detection", least=1, limit=1_000_000)
    POOL_SIZE: int = _network(7, "The side of an ROI's crop for the box head", least=1, limit=256, scope=LAYERS)
    FPN_CLASSIF_FC_LAYERS_SIZE: int = _network(1024, "The box head's width", least=1, limit=32_768, scope=LAYERS)
    USE_MASKS: bool = _network(True, "False leaves the mask head out", choices=(True, False), scope=LAYERS, added=True)
    MASK_POOL_SIZE: int = _network(14, "The side of an ROI's crop for the mask head", least=1, limit=512, scope=LAYERS)
    MASK_HEAD_WIDTH: int = _network(256, "The mask head's width", least=1, limit=8192, scope=LAYERS, added=True)
    MASK_SHAPE: Sequence[int] = _network([28, 28], "2, 4 or 8 times `MASK_POOL_SIZE`", scope=LAYERS)

    NECK: Any = _parts("fpn", "Makes the pyramid from the backbone's stages", kind=Part, scope=LAYERS, added=True)
    RPN_HEAD: Any = _parts("rpn", "Scores and refines the anchors", kind=Part, scope=LAYERS, added=True)
    BOX_STAGE: Any = _parts("box", "Classifies and refines the proposals", kind=Part, scope=LAYERS, added=True)
    MASK_HEAD: Any = _parts("mask", "Predicts masks, with `USE_MASKS`", kind=Part, scope=LAYERS, added=True)
    KEYPOINT_HEAD: Any = _parts(
        "keypoint", "Predicts keypoints, with `NUM_KEYPOINTS`", kind=Part, scope=LAYERS, added=True)
    EXTRA_HEADS: Sequence[Any] = _parts(
        (), "Further heads on each ROI", kind=Sequence[Part], longest=100, scope=LAYERS, added=True)

    # `layout_of` checks the four that describe the points.
    NUM_KEYPOINTS: int = _keypoints(
        0, "Points of an object; any number above 0 adds the [keypoint head](keypoints.md)",
        also=NoneType, least=0, limit=10_000, scope=LAYERS, added=True)
    KEYPOINT_NAMES: Any = _keypoints(None, "One for each point", kind=Sequence[str] | None, also=object, added=True)
    KEYPOINT_FLIP_PAIRS: Any = _keypoints(
        None,
        "The pairs that change places in a mirror, by name or by number from 0. By default, those whose names differ "
        'by "left" and "right", or "l" and "r"',
        also=object, added=True)
    KEYPOINT_SKELETON: Any = _keypoints(None, "The pairs that drawing joins", also=object, added=True)
    KEYPOINT_SIGMAS: Any = _keypoints(
        None, "Each point's tolerance in OKS. By default COCO's if its 17 names are there, and otherwise 0.05",
        kind=Sequence[float] | None, also=object, added=True)
    KEYPOINT_POOL_SIZE: int = _keypoints(
        14, "The side of an ROI's crop; a heatmap's is four times that", least=1, limit=512, scope=LAYERS, added=True)
    KEYPOINT_HEAD_WIDTH: int = _keypoints(512, "The head's filters", least=1, limit=8192, scope=LAYERS, added=True)
    KEYPOINT_HEAD_DEPTH: int = _keypoints(8, "The head's convolutions", least=1, limit=256, scope=LAYERS, added=True)
    KEYPOINT_VISIBILITY: bool = _keypoints(
        False, "Also learn [whether each point is there](keypoints.md#visibility). `mrcnn train` turns it on",
        choices=(True, False), scope=LAYERS, added=True)
    KEYPOINT_MIN_VISIBILITY: float = _keypoints(
        0.5, "With `KEYPOINT_VISIBILITY`, a point below this is marked as absent, and is not drawn",
        least=0, most=1, added=True)
    KEYPOINT_CLASSES: Sequence[int] | None = _keypoints(
        None, "The ids of the classes that have keypoints; None means all. The others' points are marked as absent",
        least=1, added=True)

    DETECTION_MIN_CONFIDENCE: float = _detection(0.7, "The lowest score returned", also=NoneType, least=0, most=1)
    DETECTION_NMS_THRESHOLD: float = _detection(
        0.3, "The IoU above which a detection of the same class is suppressed", also=NoneType, least=0, most=1)
    DETECTION_MAX_INSTANCES: int = _detection(
        100, "Detections in an image. Unless you set it, `mrcnn.load` [makes room](deploying.md) for more",
        least=1, limit=1_000_000)
    DETECTION_CLASSES: str = _detection(
        "best",
        'An ROI gives its likeliest class, and nothing if that is the background. With "every" it gives each class '
        "that reaches the lowest score, as in Detectron and torchvision, whose AP figures assume that",
        choices=("best", "every"), added=True)

    MAX_GT_INSTANCES: int = _targets(
        100, "Objects of an image that the heads learn from; more are sampled", least=1, limit=2**31 - 1)
    USE_MINI_MASK: bool = _targets(True, "Keep each mask cropped to its box and resized")
    MINI_MASK_SHAPE: Sequence[int] = _targets(
        (56, 56), "The (height, width) of such a mask", also=NoneType, least=0, limit=8192, longest=3)
    RPN_TRAIN_ANCHORS_PER_IMAGE: int = _targets(256, "Anchors in the RPN's losses", least=1, limit=10_000_000)
    TRAIN_ROIS_PER_IMAGE: int = _targets(200, "ROIs in the heads' losses", least=1, limit=1_000_000)
    ROI_POSITIVE_RATIO: float = _targets(0.33, "The largest share of those that is on objects", least=0, most=1)
    USE_RPN_ROIS: bool = _targets(True, "False trains the heads on random boxes")
    USE_GT_ROIS: bool = _targets(
        False, "Add the objects' own boxes to the proposals, so the heads learn before the RPN has", added=True)
    TRAIN_ON_EMPTY_IMAGES: bool = _targets(
        False, "Train on images without objects instead of leaving them out", added=True)
    DATA_WORKERS: int | None = _targets(
        None, "Loader processes; None follows the usable cores, 0 loads in the main process",
        least=0, scope=MACHINE, added=True)
    DATA_START_METHOD: str | None = _targets(
        None, 'How loader processes start; None is "fork" on Linux',
        choices=(None, "fork", "spawn"), scope=MACHINE, added=True)
    DATA_TIMEOUT: float = _targets(300, "Seconds that one image may take", above=0, most=math.inf, added=True)
    MAX_UNREADABLE_IMAGES: int = _targets(10, "Unreadable images skipped before training stops", least=0, added=True)

    STEPS_PER_EPOCH: int = _training(1000, "Steps between checkpoints", also=float | None, least=0)
    VALIDATION_STEPS: int = _training(50, "Validation batches after each epoch", also=float | None, least=0)
    OPTIMIZER: str = _training(
        "sgd",
        "Adam learns more in a short run, at about a twentieth of SGD's rate, and Muon more still. "
        "See [optimizers](optimizers.md)",
        choices=("sgd", "adam", "adamw", "muon"), added=True)
    LEARNING_RATE: float = _training(0.001, "`train` takes the rate, or a Keras schedule, as an argument", also=object)
    LEARNING_MOMENTUM: float = _training(0.9, "For Adam this is beta 1", also=Callable | None)
    LR_WARMUP_STEPS: int = _training(0, "The rate rises linearly over the run's first steps", least=0, added=True)
    LR_SCHEDULE: str = _training(
        "steps", '"cosine" falls to 0 at the last step', choices=("steps", "cosine"), added=True)
    LR_DECAY_STEPS: Sequence[int] = _training(
        (), 'With "steps": the steps of the run at which the rate drops', also=Sequence[float], added=True)
    LR_DECAY_FACTOR: float = _training(0.1, "Multiplies the rate at each drop", also=NoneType, added=True)
    BACKBONE_LR_FACTOR: float = _training(
        1.0, "The backbone's rate, as a share of the other layers'", least=0, added=True)
    WEIGHT_DECAY: float = _training(
        0.0001,
        "Times the mean square of each trained tensor but gamma and beta, added to the loss. "
        'With "adamw" or "muon", a step instead shrinks each kernel by this times the rate',
        also=NoneType)
    EMA_DECAY: float | None = _training(
        None, "Keep a moving average of the weights, with a decay such as 0.999, and validate and save that",
        least=0, below=1, added=True)
    GRADIENT_CLIP_NORM: float | None = _training(5.0, "The limit of the whole gradient's norm", most=math.inf)
    GRADIENT_ACCUMULATION_STEPS: int = _training(
        1, "Batches averaged in one step", least=1, limit=100_000, added=True)
    LOSS_WEIGHTS: dict[str, float] = _training(
        dict.fromkeys(LOSS_NAMES, 1.0), "By loss name, 1 for those left out. Your own parts add their losses' names")
    MAX_SKIPPED_STEPS: int = _training(10, "Non-finite steps in a row that stop training", least=1, added=True)
    KEEP_CHECKPOINTS: int | None = _training(
        None, "Keep only this many of a run's newest checkpoints. `mrcnn train` keeps one", least=1, added=True)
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
        """Let the derived values follow the settings again."""
        for name in _DERIVED:
            vars(self).pop(name, None)

    def to_dict(self) -> dict[str, Any]:
        """Every upper-case attribute, a subclass's own among them."""
        return {name: getattr(self, name) for name in dir(self) if name.isupper() and not name.startswith("_")}

    def display(self) -> None:
        """Print the settings, one a line."""
        names = [name for name in dir(self) if not name.startswith("_") and not callable(getattr(self, name))]
        print("\nConfigurations:", *(f"{name:30} {getattr(self, name)}" for name in names), "", sep="\n")


SETTINGS = take_declarations(Config)


class CocoKeypointConfig(Config):
    """COCO's people, with their 17 keypoints."""

    NUM_CLASSES = 2
    NUM_KEYPOINTS = COCO_PERSON.count
    KEYPOINT_NAMES = COCO_PERSON.names
    KEYPOINT_FLIP_PAIRS = COCO_PERSON.flip_pairs
    KEYPOINT_SKELETON = COCO_PERSON.skeleton
    KEYPOINT_SIGMAS = COCO_PERSON.sigmas


def loss_names(config: Config) -> tuple[str, ...]:
    """The losses of the heads that `config` has."""
    names = LOSS_NAMES if config.USE_MASKS else LOSS_NAMES[:4]
    return (*names, *keypoint_loss_names(config)) if config.NUM_KEYPOINTS else names


def keypoint_loss_names(config: Config) -> tuple[str, ...]:
    return (KEYPOINT_LOSS, VISIBILITY_LOSS) if config.KEYPOINT_VISIBILITY else (KEYPOINT_LOSS,)


DERIVED_NAMES = tuple(_DERIVED)
# These turn an image into the network's input.
SIZE_NAMES = ("IMAGE_RESIZE_MODE", "IMAGE_MIN_DIM", "IMAGE_MAX_DIM", "IMAGE_MIN_SCALE", "IMAGE_SCALE")
RESIZING_NAMES = (*SIZE_NAMES, "MEAN_PIXEL", "INTENSITY_SCALING")
SETTING_NAMES = (*SETTINGS, *DERIVED_NAMES)
PART_NAMES = tuple(name for name, setting in SETTINGS.items() if setting.kind in (Part, Sequence[Part]))
# These shape a model's layers.
LAYOUT_NAMES = tuple(name for name, setting in SETTINGS.items() if setting.scope is LAYERS)
# A change to one of these reaches no model that is built already.
BUILT_IN_NAMES = tuple(name for name, setting in SETTINGS.items() if setting.built_in or setting.scope is LAYERS)
# What trained weights mean depends on these.
ARCHITECTURE_NAMES = tuple(name for name, setting in SETTINGS.items() if setting.scope in (WEIGHTS, LAYERS))


def changed_parts(settings: Mapping[str, object]) -> list[str]:
    """The part settings among `settings` that are not at their defaults."""

    def is_default(name: str) -> bool:
        value, default = plain(settings[name]), SETTINGS[name].default
        return (tuple(value) if isinstance(value, list) else value) in (default, {"name": default})

    return [name for name in PART_NAMES if name in settings and not is_default(name)]


def validate(config: Config) -> None:
    """Raise a ValueError for a setting that cannot work, and warn of a name that looks misspelt.

    A config that passes has the spellings of `usual_spellings` assigned, since the package reads only those.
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
    """The usual form of what scripts for matterport and its forks write: "ADAM", "/gpu:0", and 16.0 for a count."""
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
        # Read in order, since MEAN_PIXEL's default needs a sound channel count.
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
    # The network knows the losses of other parts, and checks those names.
    losses = (*LOSS_NAMES, *keypoint_loss_names(config))
    if not changed_parts(vars(config)) and not set(config.LOSS_WEIGHTS) <= set(losses):
        yield "LOSS_WEIGHTS", f"a dict with keys among {', '.join(losses)}"


def _has_size(numbers: Any, size: int) -> bool:
    """Whether `numbers` make an array of `size` values, or one value that stands for all."""
    try:
        return np.asarray(numbers, float).size in (1, size)
    except ValueError:
        return False
