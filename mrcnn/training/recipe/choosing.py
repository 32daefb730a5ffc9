"""`choose`: from the data, the weights, the devices and what the user asked for, to a Config and its Recipe."""

import copy
import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec

from mrcnn.config import SETTINGS, Config, changed_parts, validate
from mrcnn.datasets.dataset import known_first
from mrcnn.datasets.problems import some
from mrcnn.keypoint_layout import layout_of
from mrcnn.loader.augmentation import BUILT_IN, ColourJitter, Flip, ScaleJitter
from mrcnn.setting import Scope
from mrcnn.training.checking import Report
from mrcnn.training.recipe import batch, scale
from mrcnn.training.recipe.data import RunData
from mrcnn.training.recipe.defaults import (
    DEFAULTS,
    FLIPS,
    LONG_RUN_REPEATS,
    TUNED_NAMES,
    AugmentationStep,
    Choice,
    Defaults,
    Recipe,
)
from mrcnn.training.recipe.keypoints import for_keypoint_classes, for_keypoints
from mrcnn.training.recipe.mirroring import reason_not_to_mirror
from mrcnn.training.recipe.network import for_new_heads, for_weights, has_heads, is_subpixel
from mrcnn.training.recipe.pixels import describe_pixels, for_pixels
from mrcnn.weights.stored import StoredWeights
from mrcnn.weights.stored_config import config_from_json, config_of, config_to_json

# An average image with more objects than this is crowded.
_MANY_OBJECTS = 25
# An average image with more objects than this has enough of them for `Defaults.box_stage_for_several`.
_SEVERAL_OBJECTS = 8
_MOST_VALIDATION_STEPS = 50
Step = Flip | ScaleJitter | ColourJitter
_AUGMENTATIONS: dict[str, type[Step]] = {step.__name__: step for step in BUILT_IN}
_OF_THE_MACHINE = {name for name, setting in SETTINGS.items() if setting.scope is Scope.MACHINE}


@dataclass(frozen=True)
class Request:
    """What the user asked for, and on which devices.

    Attributes:
        settings: those that win over the recipe's. They include GPU_COUNT and DEVICE.
        size, seed, epochs, flips: the arguments of `mrcnn.train`.
        least_images: an epoch repeats a small dataset until it has shown this many images.
        has_augmentation: whether the user passed an augmentation in place of the recipe's.
        on_gpus: whether the replicas are GPUs.
    """

    settings: Mapping[str, object]
    size: int | None
    epochs: int
    seed: int = 0
    flips: str | None = None
    least_images: int = 0
    has_augmentation: bool = False
    machines: int = 1
    on_gpus: bool = False


def choose(
    data: RunData, weights: StoredWeights, request: Request, stored: Recipe, resumes: bool = False
) -> tuple[Config, Recipe]:
    """Return the Config that a run trains by, and the Recipe that it stores. Whatever `stored` has chosen stays.

    `weights` are the starting weights or, if the run `resumes`, its last checkpoint. `data` loses the images that
    cannot be loaded, and its classes get the model's ids.
    """
    asked, defaults = dict(request.settings), stored.defaults
    if asked.get("LR_SCHEDULE") == "cosine":
        asked.setdefault("LR_DECAY_STEPS", [])
    recipe, basis_for = copy.copy(stored), _basis(data, weights, request)
    if resumes:
        if defaults.tunes_detection and stored.settings and weights.config:
            weights = replace(weights, config=weights.config | {name: stored.settings[name] for name in TUNED_NAMES})
        config = config_of(weights, asked)
        data.check(config)
        data.renumber(weights.class_names or data.train.class_names)
    elif stored.settings is not None and stored.basis == basis_for(asked.get("IMAGES_PER_GPU", 1)):
        # The run stopped before its first checkpoint, and starts again as it did.
        config = config_from_json(stored.settings, asked, "the run's recipe")
        data.check(config)
        _keep_known_ids(data, weights)
    else:
        config, choices = _choose_settings(data, weights, request, asked, defaults)
        settings = {name: value for name, value in config_to_json(config).items() if name not in _OF_THE_MACHINE}
        recipe = Recipe(defaults=defaults, settings=settings, choices=choices, basis=basis_for(config.IMAGES_PER_GPU))
        names = [name for name in ("LR_WARMUP_STEPS", "LR_DECAY_STEPS") if name not in asked]
        choices.append(Choice("The warm-up and the decay take fixed shares of the run's steps.", names))

    if recipe.schedule is None:
        rule = batch.schedule_for(config, request.machines, defaults)
        recipe.schedule = rule.settings_for(math.ceil(config.STEPS_PER_EPOCH) * request.epochs)
    vars(config).update({name: asked.get(name, value) for name, value in recipe.schedule.items()})

    if recipe.augmentation is None and not request.has_augmentation:
        recipe.augmentation = defaults.subpixel_augmentation if is_subpixel(config) else defaults.augmentation
        if _needs_more_variety(config, data, request):
            recipe.augmentation = defaults.long_run_augmentation
        if defaults.checks_mirroring and not request.flips and (reason := reason_not_to_mirror(data.train, config)):
            _stop_mirroring(recipe, reason)
    if recipe.augmentation and request.flips:
        recipe.augmentation = _with_flips(recipe.augmentation, request.flips)
    return config, recipe


def _choose_settings(
    data: RunData, weights: StoredWeights, request: Request, asked: Mapping[str, object], defaults: Defaults
) -> tuple[Config, list[Choice]]:
    """Choose a new run's settings: its network, then its scale, then its limits, and last its length and rate."""
    config, new_heads = Config(), not has_heads(weights)
    choices = [
        Choice("These settings were asked for.", sorted(asked.keys() - {*_OF_THE_MACHINE, "IMAGES_PER_GPU"})),
        Choice("The replicas share a step's images.", ["IMAGES_PER_GPU"]),
    ]
    vars(config).update({"IMAGES_PER_GPU": 1} | dict(asked))

    def take(reason: str, settings: Mapping[str, object]) -> None:
        """Give the config those `settings` that the user has not asked for. A later choice replaces an earlier."""
        if chosen := {name: copy.copy(value) for name, value in settings.items() if name not in asked}:
            vars(config).update(chosen)
            choices[:] = [Choice(x.reason, [name for name in x.names if name not in chosen]) for x in choices]
            choices.append(Choice(reason, list(chosen)))

    take("These suit fine-tuning on few images.", defaults.settings | {"SEED": request.seed})
    take(f"Images are fitted to a long side of {request.size or scale.SIZE}.", vars(scale.sized_config(request.size)))
    inherited = for_weights(weights, defaults, asked.get("BACKBONE"))
    take("The network follows from the starting weights.", inherited)
    take("The channels and their scaling follow from the images.", for_pixels(data.train, asked, inherited))
    keypoints = for_keypoints(data.train, asked.get("NUM_KEYPOINTS") != 0)
    take("The outputs follow from the labels.", {"NUM_CLASSES": max(len(data.train.class_names), 2)} | keypoints)
    if new_heads:
        take("New heads of this design learn quickly from few images.", for_new_heads(config, defaults, asked))
    if is_subpixel(config):
        take("Heads of the recipe's own design train best with these.", defaults.subpixel_settings)
        if weights.groups:
            factor = config.BACKBONE_LR_FACTOR / 4
            take("A pretrained backbone learns at a quarter of the rate.", {"BACKBONE_LR_FACTOR": factor})
    # A keypoint head of the user's own may have no output for visibility.
    if config.NUM_KEYPOINTS and "KEYPOINT_HEAD" not in changed_parts(vars(config)):
        take("The built-in keypoint head learns which points are visible.", {"KEYPOINT_VISIBILITY": True})
    validate(config)
    print(describe_pixels(config), flush=True)

    is_scale_given = scale.is_scale_given(request.size, asked)
    sizes = scale.measure(data.train, config) if config.TRAIN_CROP_DIM or not is_scale_given else None
    if sizes and not is_scale_given:
        resizing = scale.for_objects(sizes)
        if not new_heads:  # A trained RPN has learned its anchors.
            resizing.pop("RPN_ANCHOR_SCALES", None)
        take("The scale makes most objects 32 pixels or larger, as far as the images allow.", resizing)
        print(scale.describe_scale(config), flush=True)

    report = data.check(config)
    take("The images are crowded.", _for_crowds(report, scale.most_in_a_tile(sizes, config)))
    if defaults.box_stage == config.BOX_STAGE and report.total.instances > _SEVERAL_OBJECTS * report.total.images:
        take("The box stage suits images that have several objects.", {"BOX_STAGE": defaults.box_stage_for_several})
    fit = report.anchors
    if new_heads and fit.unmatched - fit.unmatched_with_suggested > fit.objects / 10:
        take("These anchors match a tenth more of the objects.", {"RPN_ANCHOR_SCALES": fit.suggested_scales})
    _keep_known_ids(data, weights)
    if "KEYPOINT_CLASSES" not in asked:
        take("Only these classes have labelled keypoints.", for_keypoint_classes(data.train, config))
    validate(config)

    rule = defaults.batch
    if rule and request.on_gpus and batch.can_whiten(config):
        each = batch.images_for_a_gpu(config, request.machines, rule)
        take("This many images give a GPU enough to do, and fit in its memory.", {"IMAGES_PER_GPU": each})
    step_size = batch.images_in_a_step(config, request.machines)
    if request.on_gpus or step_size > 1:
        each = config.IMAGES_PER_GPU
        print(f"A step takes {step_size} image(s), {each} on each device. --set IMAGES_PER_GPU=N changes that.")
    if rule and step_size >= rule.least_whitened and batch.can_whiten(config):
        take("With whitened steps, a large batch learns about as much from each image.", {"WHITENING": True})
    if rule and config.WHITENING:
        take("The momentum and the average span fewer steps.", batch.for_whitened_steps(config, step_size, rule))

    images = scale.images_in_an_epoch(data.train.num_images, sizes, config, request.least_images)
    if rule and request.least_images:
        images += batch.extra_steps(step_size, rule) * step_size
    validation_steps = math.ceil(data.val.num_images / (config.BATCH_SIZE * request.machines))
    take(
        f"An epoch shows {images} images, {step_size} in each step.",
        {
            "STEPS_PER_EPOCH": math.ceil(images / step_size),
            "VALIDATION_STEPS": min(validation_steps, _MOST_VALIDATION_STEPS),
        },
    )
    can_paste = config.USE_MASKS and not (request.has_augmentation or config.NUM_KEYPOINTS)
    if can_paste and _needs_more_variety(config, data, request):
        take("The run shows each image many times.", {"COPY_PASTE": defaults.long_run_copy_paste})
    rate = defaults.learning_rates[config.OPTIMIZER] / (1 if new_heads else 4)
    take(
        "The optimizer's rate is divided by 4 for trained heads, and rises with the root of the batch.",
        {"LEARNING_RATE": rate * batch.rate_factor(config, step_size, rule)},
    )
    return config, [choice for choice in choices if choice.names]


def _needs_more_variety(config: Config, data: RunData, request: Request) -> bool:
    """Tell whether the run is one for the stronger augmentation, which would only slow a short run's learning.

    Data of several classes never gets it, since those may differ by their size, their brightness or their place.
    The same holds for the labels of a head of the user's own.
    """
    shown = request.epochs * config.STEPS_PER_EPOCH * batch.images_in_a_step(config, request.machines)
    is_long = shown >= LONG_RUN_REPEATS * data.train.num_images
    return is_long and is_subpixel(config) and config.NUM_CLASSES == 2 and not config.EXTRA_HEADS


def _for_crowds(report: Report, most_in_a_tile: int | None) -> dict[str, object]:
    """Return limits with room for the fullest image or tile, and more positive ROIs if most images are crowded."""
    settings: dict[str, object] = {}
    most = most_in_a_tile or report.total.most_in_one_image
    if most > Config.MAX_GT_INSTANCES:
        settings |= {"MAX_GT_INSTANCES": most, "DETECTION_MAX_INSTANCES": most * 5 // 4}
        settings |= {"PRE_NMS_LIMIT": max(16 * most, 3000), "POST_NMS_ROIS_INFERENCE": max(4 * most, 500)}
    if report.total.instances > _MANY_OBJECTS * report.total.images:
        settings |= {"ROI_POSITIVE_RATIO": 0.33}
    return settings


def _keep_known_ids(data: RunData, weights: StoredWeights) -> None:
    """Put the classes that the starting weights know first, in the weights' order."""
    if has_heads(weights):
        data.renumber(known_first(data.train.class_names, weights.class_names or []))


def _basis(data: RunData, weights: StoredWeights, request: Request) -> Callable[[object], str]:
    """Return a function from IMAGES_PER_GPU to a digest of what the settings are chosen from, as that is now.

    The same batch on other devices gives the same digest.
    """
    config = Config()
    vars(config).update(request.settings)
    asked = {x: request.settings[x] for x in sorted(request.settings.keys() - {*_OF_THE_MACHINE, "IMAGES_PER_GPU"})}
    arguments = vars(request) | {"settings": asked, "machines": None}
    del arguments["on_gpus"]
    of_weights = [weights.backbone, weights.config, weights.class_names, has_heads(weights)]
    of_data = [list(data.train.class_names), data.train.num_images, data.val.num_images]

    def digest(images_per_gpu: object) -> str:
        vars(config).update(IMAGES_PER_GPU=images_per_gpu)
        facts = arguments, config.BATCH_SIZE * request.machines, of_weights, of_data
        text = json.dumps(facts, skipkeys=True, default=_described)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    return digest


def _described(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def _with_flips(steps: Sequence[AugmentationStep], flips: str) -> list[AugmentationStep]:
    return [msgspec.structs.replace(x, arguments=FLIPS[flips]) if x.name == "Flip" else x for x in steps]


def _stop_mirroring(recipe: Recipe, reason: str) -> None:
    sentence = f"Images are not mirrored, as {reason}."
    print(f"{sentence} --flips horizontal would mirror them.", flush=True)
    recipe.augmentation = _with_flips(recipe.augmentation or (), "none")
    recipe.choices = [*recipe.choices, Choice(sentence, [])]


def allow_for_own_labels(recipe: Recipe, labels: Sequence[str]) -> None:
    """Turn the recipe's flips off if a user's own head reads `labels`. Only the built network can name those."""
    mirrors = any(step.name == "Flip" and any(step.arguments) for step in recipe.augmentation or ())
    if labels and mirrors and recipe.defaults.checks_mirroring:
        _stop_mirroring(recipe, f"nothing says how the labels of your own head change in a mirror: {some(labels)}")


def augmentation(
    config: Config, steps: Sequence[AugmentationStep] | None = None, flips: str | None = None
) -> list[Step]:
    """Make the augmentation of a Recipe's `steps`, or of a new run.

    Keypoints whose sides are unknown are mirrored only if the user asked for `flips`.
    """
    if steps is None:
        steps = DEFAULTS.subpixel_augmentation if is_subpixel(config) else DEFAULTS.augmentation
    made = [_AUGMENTATIONS[step.name](*step.arguments) for step in steps if any(step.arguments)]
    unmirrored: list[Step] = [step for step in made if not isinstance(step, Flip)]
    layout = layout_of(config)
    if flips is None and unmirrored != made and layout and layout.flip_pairs is None and layout.count > 1:
        print("Images are not mirrored, as the keypoints' sides are unknown. Set KEYPOINT_FLIP_PAIRS to turn that on.")
        return unmirrored
    return made
