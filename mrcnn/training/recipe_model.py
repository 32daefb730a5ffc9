"""The training model of a fine-tuning run: a new one by the recipe, or that of a checkpoint."""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mrcnn.config import Config, changed_parts, validate
from mrcnn.datasets.dataset import Dataset, known_first
from mrcnn.datasets.problems import summarise
from mrcnn.datasets.splits.stored import subset
from mrcnn.matterport.mask_rcnn import MaskRCNN
from mrcnn.network.backbones import backbone_of
from mrcnn.network.pretrained import imagenet_weights_for, open_weights_for
from mrcnn.network.variables import flat_variables, read_variable
from mrcnn.training import recipe, runs
from mrcnn.training.checking import Report, check
from mrcnn.training.renumbering import with_class_order
from mrcnn.training.run_record import RunRecord
from mrcnn.training.validation import read_history
from mrcnn.weights.classes import carry_over_classes, describe_classes
from mrcnn.weights.sources import open_weights
from mrcnn.weights.stored import StoredWeights, by_layer

_CHECKED_IMAGES = 2000
# The recipe provides for these.
_HARMLESS = ("no_objects", "too_many")


def _update(config: Config, *layers: Mapping[str, Any]) -> None:
    for settings in layers:
        for name, value in settings.items():
            setattr(config, name, value)


def _check_data(splits: dict[str, Dataset], config: Config) -> Report:
    """Report what is wrong before the first step, and take the images that cannot be loaded out of `splits`.

    The validation images as they were are added under "scored", so that the final scores count those as missed.
    """
    report = check(splits, config, limit=_CHECKED_IMAGES)
    for line in summarise(problem for problem in report.problems if problem.kind not in _HARMLESS):
        warnings.warn(line, stacklevel=1)
    scored = splits["val"]
    for split, dataset in splits.items():
        if unusable := set(report.unusable[split]):
            splits[split] = subset(dataset, (x for x in range(dataset.num_images) if x not in unusable))
            print(f"Left out {len(unusable)} image(s) of {split} that cannot be loaded. See mrcnn check.")
    splits["scored"] = scored
    if report.splits["train"].instances == report.splits["train"].crowds:
        raise ValueError("The training images have no objects. See mrcnn check; a Caffe database holds no masks.")
    return report


def _starting_weights(name: str | None, asked: Mapping[str, Any]) -> StoredWeights:
    if name == recipe.NO_WEIGHTS:
        backbone = asked.get("BACKBONE", recipe.BACKBONE)
        return StoredWeights(name, {}, backbone=None if callable(backbone) else backbone)
    if "BACKBONE" not in asked:
        return open_weights(name or recipe.WEIGHTS)
    config = Config()
    config.BACKBONE = asked["BACKBONE"]
    backbone_of(config)  # an unknown name has another fix
    try:
        name = name or imagenet_weights_for(config)
    except ValueError as error:
        raise ValueError(f"{error} To train it from scratch, give the weights as {recipe.NO_WEIGHTS!r}.") from None
    return open_weights_for(config.BACKBONE, name)


def build_model(
    folder: Path, checkpoint: Path | None, record: RunRecord, splits: dict[str, Dataset], settings: Mapping[str, Any]
) -> MaskRCNN:
    """The model of the run in `folder`, at `checkpoint` or else at its start.

    `settings` have GPU_COUNT and DEVICE, and override the record's. Images that cannot be loaded are taken out of
    `splits`, whose classes get the model's ids, and a record without a schedule gets one.
    """
    images_per_gpu = math.ceil(record.batch_size / max(settings["GPU_COUNT"], 1))
    asked = {**record.config_settings(), "IMAGES_PER_GPU": images_per_gpu, **settings}
    if asked.get("LR_SCHEDULE") == "cosine":
        asked.setdefault("LR_DECAY_STEPS", [])
    model = _resumed(checkpoint, splits, asked) if checkpoint else _started(folder, record, splits, asked)
    if record.schedule is None:
        record.schedule = recipe.schedule(math.ceil(model.config.STEPS_PER_EPOCH) * record.epochs)
    _update(model.config, {name: asked.get(name, value) for name, value in record.schedule.items()})
    return model


def _started(folder: Path, record: RunRecord, splits: dict[str, Dataset], asked: Mapping[str, Any]) -> MaskRCNN:
    config, names = recipe.sized_config(record.size), splits["train"].class_names
    weights = _starting_weights(record.weights, asked)
    new_heads = not recipe.has_heads(weights)
    inherited = recipe.for_weights(weights, asked.get("BACKBONE"))
    _update(config, recipe.FINE_TUNING, inherited, recipe.for_pixels(splits["train"], asked, inherited))
    _update(config, {"NUM_CLASSES": max(len(names), 2), "SEED": record.seed})
    _update(config, recipe.for_keypoints(splits["train"], asked.get("NUM_KEYPOINTS") != 0), asked)
    if new_heads:
        _update(config, recipe.for_new_heads(config, asked), asked)
    _update(config, recipe.for_design(config, pretrained=bool(weights.groups)), asked)
    # A head of the user's own may not provide for it.
    if config.NUM_KEYPOINTS and "KEYPOINT_HEAD" not in changed_parts(vars(config)):
        _update(config, {"KEYPOINT_VISIBILITY": True}, asked)
    validate(config)
    print(recipe.describe_pixels(config), flush=True)
    scale_given = recipe.is_scale_given(record.size, asked)
    sizes = recipe.measure(splits["train"], config) if config.TRAIN_CROP_DIM or not scale_given else None
    if sizes and not scale_given:
        # A trained RPN has learned its anchors.
        _update(
            config,
            recipe.for_objects(sizes),
            {} if new_heads else {"RPN_ANCHOR_SCALES": config.RPN_ANCHOR_SCALES},
            asked,
        )
        print(recipe.describe_scale(config), flush=True)
    _update(
        config, recipe.for_data(_check_data(splits, config), new_heads, recipe.most_in_a_tile(sizes, config)), asked
    )
    if not new_heads:
        _renumber(splits, known_first(names, weights.class_names or []))
    if "KEYPOINT_CLASSES" not in asked:
        _update(config, recipe.for_keypoint_classes(splits["train"], config))

    model = MaskRCNN("training", config, folder.parent)
    # Not load_weights: a checkpoint from a run folder is a starting point here, not a run to continue.
    if weights.groups:
        _assign(model, weights, list(splits["train"].class_names))
    else:
        print("No weights are loaded, so the network starts as it was built.", flush=True)
    model.set_log_dir(folder / f"mask_rcnn_{runs.run_name(config)}_0000.h5")
    images = {split: dataset.num_images for split, dataset in splits.items()}
    images["train"] = recipe.images_in_an_epoch(images["train"], sizes, config, record.least_images_in_an_epoch)
    batch_size = config.BATCH_SIZE * model.replicas.machines
    _update(config, recipe.for_length(images, batch_size, config, new_heads), asked)
    return model


def _renumber(splits: dict[str, Dataset], class_names: list[str]) -> None:
    if list(splits["train"].class_names) != class_names:
        splits.update({split: with_class_order(dataset, class_names) for split, dataset in splits.items()})


def _assign(model: MaskRCNN, weights: StoredWeights, class_names: list[str]) -> None:
    """Load `weights`, of whose outputs by class those stay that belong to one of `class_names`."""
    restarted: list[str] = []
    if recipe.has_heads(weights):
        if weights.class_names != class_names:
            print(describe_classes(weights, class_names), flush=True)
        by_class = {*weights.layers_by_class(), *(name for part in model.network.all_parts for name in part.by_class)}
        layers = by_layer(flat_variables(model.inner_model))
        initial = {x: {role: read_variable(v) for role, v in layers[x].items()} for x in layers if x in by_class}
        weights, restarted = carry_over_classes(weights, class_names, model.config.NUM_CLASSES, initial)
    model.inner_model.assign(weights, [*restarted, *recipe.keypoint_layers_to_restart(weights, model.config)])


def _resumed(checkpoint: Path, splits: dict[str, Dataset], asked: Mapping[str, Any]) -> MaskRCNN:
    model = MaskRCNN.from_checkpoint(checkpoint, "training", checkpoint.parent.parent, **asked)
    _check_data(splits, model.config)
    _renumber(splits, model.known_class_names())
    return model


def record_from_checkpoint(checkpoint: Path) -> RunRecord:
    """For a run folder without a record. Its starting weights and its split are not known."""
    config, plan = open_weights(checkpoint).config, read_history(checkpoint.parent).get("plan", {})
    if not config:
        raise ValueError(f"{checkpoint} holds no settings. To start from it, pass it as --weights, without --resume.")
    return RunRecord(
        size=config["IMAGE_MAX_DIM"],
        seed=config["SEED"] or 0,
        layers=plan.get("layers", recipe.LAYERS),
        epochs=plan.get("epochs", recipe.EPOCHS),
        batch_size=config["IMAGES_PER_GPU"] * max(config["GPU_COUNT"], 1),
        # The checkpoint's own schedule stays, as long as the planned length does.
        schedule={} if "epochs" in plan else None,
        mirrors=True,
    )
