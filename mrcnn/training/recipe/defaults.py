"""The recipe's fixed values, and the Recipe that a run stores: those values and what was chosen from them."""

import math
from fractions import Fraction
from typing import Literal

import msgspec

from mrcnn.config import LOSS_NAMES, REFINING_NAMES

WEIGHTS = "timm/resnet18.a1_in1k"
# These "weights" leave the network as it is built.
NO_WEIGHTS = "none"
# Each preset starts from these weights.
MODELS = {"tiny": "timm/mobilenetv3_large_100.ra_in1k", "fast": WEIGHTS, "accurate": "timm/convnext_tiny.fb_in22k"}
# This preset also tries the slow steps of REFINING_NAMES, and keeps those that help.
REFINED_MODEL = "accurate"
# A finished run's checkpoints may have other values of these settings than it trained with.
TUNED_NAMES = ("IMAGE_MIN_DIM", "IMAGE_MAX_DIM", "IMAGE_SCALE", *REFINING_NAMES)
EPOCHS = 12
# Unless the number of epochs is given, an epoch repeats a small dataset until it has shown this many images.
LEAST_IMAGES_IN_AN_EPOCH = 150
# A run that shows each image this many times would learn them by heart without a stronger augmentation.
LONG_RUN_REPEATS = 20
LAYERS = "3+"
# Each value of --flips has these probabilities of a horizontal and of a vertical flip.
FLIPS = {"none": (0, 0), "horizontal": (0.5, 0.0), "vertical": (0, 0.5), "both": (0.5, 0.5)}

FINE_TUNING: dict[str, object] = {
    "NAME": "train",
    "KEEP_CHECKPOINTS": 1,
    "TRAIN_ON_EMPTY_IMAGES": True,
    "USE_GT_ROIS": True,
    "HEAD_INIT": "fine_tuning",
    "OPTIMIZER": "adam",
    "TRAIN_ROIS_PER_IMAGE": 128,
    "ROI_POSITIVE_RATIO": 0.125,
    # The box losses see deltas scaled up five to ten times, and at equal weights they crowd the others out.
    "LOSS_WEIGHTS": dict(zip(LOSS_NAMES, (2.0, 0.3, 2.0, 0.7, 2.0), strict=True)),
    "PRE_NMS_LIMIT": 3000,
    "POST_NMS_ROIS_TRAINING": 1000,
    "POST_NMS_ROIS_INFERENCE": 500,
    "DETECTION_NMS_THRESHOLD": 0.5,
}


class AugmentationStep(msgspec.Struct, frozen=True):
    """A built-in augmentation, by its class's name and arguments. A Flip(0, 0) only keeps the place for --flips."""

    name: Literal["Flip", "ScaleJitter", "Zoom", "ColourJitter"]
    arguments: tuple[int | float, int | float]


class HeadSizes(msgspec.Struct, frozen=True):
    """The pyramid and the new heads on each of the `backbones` get the widths and depths in `settings`."""

    backbones: list[str]
    settings: dict[str, int]


class ScheduleRule(msgspec.Struct, frozen=True):
    """The warm-up takes `warmup_share` of a run's steps, and the rate falls after `decay_share` of them."""

    warmup_share: float
    max_warmup_steps: int
    decay_share: float

    def settings_for(self, steps: int) -> dict[str, object]:
        # Fractions are exact, whereas 0.7 * 90 is 62.999... in floating point.
        warmup, decay = (math.floor(steps * Fraction(str(x))) for x in (self.warmup_share, self.decay_share))
        return {"LR_WARMUP_STEPS": min(warmup, self.max_warmup_steps), "LR_DECAY_STEPS": [decay]}


class BatchRule(msgspec.Struct, frozen=True, kw_only=True):
    """How a run adapts to a step of B images.

    Attributes:
        on_gpus: the B that GPUs get, as far as `pixels_on_a_gpu` allows. More GPUs than that take one image each.
        extra_steps: unless the epochs are given, each gets this many steps times (1 - 1 / B) on top of its images'. The
            start of training needs a number of steps, however many images each has.
        least_whitened: the B from which Muon's steps are whitened. The other values apply only then.
        fastest: the B beyond which the rate rises no further, and the momentum falls no further.
        least_warmup_steps: the limit of the warm-up's steps is divided by B, but stays this at least.
    """

    on_gpus: int
    pixels_on_a_gpu: int
    extra_steps: int
    least_whitened: int
    fastest: int
    least_warmup_steps: int


class Defaults(msgspec.Struct, frozen=True, kw_only=True):
    """The values that the recipe starts from. "Subpixel" networks are those with the recipe's own new heads.

    Attributes:
        weights: the starting weights.
        backbone: that of a network which is trained from scratch.
        settings: those of every run.
        subpixel_settings: those that a subpixel network gets on top.
        head_sizes: the sizes of new heads, by backbone. A backbone that is not listed gets Config's.
        box_stage, mask_head: the parts of a new subpixel network.
        box_stage_for_several: replaces `box_stage` if the images have several objects each.
        learning_rates: by optimizer, for new heads and up to two images a step.
        backbone_rates: the shares of the heads' rate for backbones that would forget at the full rate.
        augmentation, subpixel_augmentation: the steps for other networks, and for subpixel networks.
        long_run_augmentation, long_run_copy_paste: the steps and the COPY_PASTE of a subpixel network that learns one
            class, in a run that shows each image LONG_RUN_REPEATS times or more.
        checks_mirroring: whether flips are turned off for classes that a mirror would mix up.
        outlines_boxes: whether objects with only a box get SAM's outlines as their masks, and not rectangles.
        tunes_detection: whether the finished run chooses the values of TUNED_NAMES by measurement.
        batch: without this rule, each device takes one image, and only the rate follows the batch.
    """

    weights: str
    backbone: str
    settings: dict[str, object]
    subpixel_settings: dict[str, object]
    head_sizes: list[HeadSizes]
    box_stage: str
    box_stage_for_several: str | dict[str, object]
    mask_head: str
    learning_rates: dict[str, float]
    backbone_rates: dict[str, float]
    augmentation: list[AugmentationStep]
    subpixel_augmentation: list[AugmentationStep]
    long_run_augmentation: list[AugmentationStep]
    long_run_copy_paste: float
    checks_mirroring: bool
    outlines_boxes: bool
    tunes_detection: bool
    schedule: ScheduleRule
    batch: BatchRule | None


_NARROW_HEADS = {
    "TOP_DOWN_PYRAMID_SIZE": 128,
    "RPN_HEAD_WIDTH": 128,
    "MASK_HEAD_WIDTH": 128,
    "FPN_CLASSIF_FC_LAYERS_SIZE": 512,
    "KEYPOINT_HEAD_WIDTH": 128,
    "KEYPOINT_HEAD_DEPTH": 4,
}
DEFAULTS = Defaults(
    weights=WEIGHTS,
    backbone="torch_resnet18",
    settings=FINE_TUNING | {"ROI_POSITIVE_RATIO": 0.25, "MINI_MASK_SHAPE": [112, 112]},
    subpixel_settings={
        "OPTIMIZER": "muon",
        "POST_NMS_ROIS_TRAINING": 500,
        "TRAIN_ON_REFINED_ROIS": True,
        "FREEZE_BN": True,
        "RPN_MIN_OBJECTNESS": 0.3,
        "SECOND_PASS_MIN_SCORE": 0.03,
        "DETECTION_MIN_CONFIDENCE": 0.5,
        # The average of the weights does what a falling rate would, so the rate can stay high for longer.
        "EMA_DECAY": 0.999,
        "LR_DECAY_FACTOR": 0.5,
    },
    head_sizes=[
        HeadSizes(["torch_resnet34", "torch_convnext_tiny", "dinov2_small"], _NARROW_HEADS),
        # On this backbone an RPN of twice the width learns no better, and takes a sixth of detection's time.
        HeadSizes(["torch_resnet18"], _NARROW_HEADS | {"RPN_HEAD_WIDTH": 64}),
        HeadSizes(
            ["torch_mobilenetv3_large_100"],
            {
                "TOP_DOWN_PYRAMID_SIZE": 48,
                "RPN_HEAD_WIDTH": 48,
                "MASK_HEAD_WIDTH": 64,
                "FPN_CLASSIF_FC_LAYERS_SIZE": 256,
                "KEYPOINT_HEAD_WIDTH": 64,
                "KEYPOINT_HEAD_DEPTH": 4,
            },
        ),
    ],
    box_stage="two_pass_box",
    box_stage_for_several={"name": "two_pass_box", "head_rois": 32},
    mask_head="fine_mask",
    learning_rates={"sgd": 0.008, "adam": 0.0004, "adamw": 0.0004, "muon": 0.0015},
    backbone_rates={"torch_convnext_tiny": 0.25, "dinov2_small": 0.05},
    augmentation=[AugmentationStep("Flip", (0.5, 0.0)), AugmentationStep("ScaleJitter", (0.5, 1.25))],
    subpixel_augmentation=[AugmentationStep("Zoom", (0.7, 1.4)), AugmentationStep("Flip", (0.5, 0.0))],
    long_run_augmentation=[
        AugmentationStep("Zoom", (0.6, 1.8)),
        AugmentationStep("Flip", (0.5, 0.0)),
        AugmentationStep("ColourJitter", (0.3, 0.5)),
    ],
    long_run_copy_paste=0.5,
    checks_mirroring=True,
    outlines_boxes=True,
    tunes_detection=True,
    schedule=ScheduleRule(warmup_share=0.1, max_warmup_steps=500, decay_share=0.8),
    batch=BatchRule(
        on_gpus=8, pixels_on_a_gpu=2 * 1024**2, extra_steps=25, least_whitened=4, fastest=8, least_warmup_steps=100
    ),
)


class Choice(msgspec.Struct, frozen=True):
    """A sentence that says why the recipe chose the values of the settings `names`."""

    reason: str
    names: list[str]


class Recipe(msgspec.Struct, kw_only=True):
    """All that a run trains by. `print` shows each choice with its reason.

    A run stores its defaults from the first second, and the rest when training begins. So a later release's defaults
    do not reach it.

    Attributes:
        settings: the whole Config at the first step, as a checkpoint stores it. A run resumes by its checkpoint's.
        augmentation: the steps, in order. It is None if the user passed an augmentation.
        schedule: the warm-up and the decay for the run's epochs. Other epochs get theirs by `defaults.schedule`.
        basis: a digest of the arguments, the weights and the classes for which `settings` were chosen.
    """

    defaults: Defaults
    settings: dict[str, object] | None = None
    augmentation: list[AugmentationStep] | None = None
    schedule: dict[str, object] | None = None
    choices: list[Choice] = []
    basis: str | None = None

    def __str__(self) -> str:
        lines, values = [], (self.settings or {}) | (self.schedule or {})
        for choice in self.choices:
            lines += [choice.reason, *(f"  {name} = {values[name]!r}" for name in choice.names if name in values)]
        if self.augmentation is not None:
            steps = (f"{step.name}{step.arguments}" for step in self.augmentation if any(step.arguments))
            lines.append(f"Augmentation: {', '.join(steps)}")
        return "\n".join(lines) or "This run did not store the reasons for its settings."


def schedule(steps: int) -> dict[str, object]:
    """Return the warm-up and the decay that a new run of `steps` steps gets."""
    return DEFAULTS.schedule.settings_for(steps)
