"""run.json: what a run was asked to do, its recipe and its split. It is written when the run's folder is made."""

import json
from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np

from mrcnn.config import Config
from mrcnn.datasets.records import OPTION_NAMES
from mrcnn.io.files import write_json
from mrcnn.training.recipe import Recipe
from mrcnn.training.recipe.format_1 import FORMAT_1_DEFAULTS
from mrcnn.weights.sources import open_weights

RECORD_FILE = "run.json"
# Format 2 added `unlabelled`, `flips`, `patience`, `samples` and `recipe`, into which format 1's `schedule` moved.
# Format 3 added `model`, `folds`, `fold_splits`, and the recipe's defaults for long runs, several objects, outlines,
# tuning and batches. Its `head_sizes` replaced `narrow_backbones` and `narrow_heads`.
FORMAT_VERSION = 3
# These are not stored, as a run may continue on another machine. IMAGES_PER_GPU follows from the batch size.
OF_THE_MACHINE = ("DEVICE", "GPU_COUNT", "IMAGES_PER_GPU", "DATA_WORKERS", "DATA_START_METHOD")


class ImageDigests(msgspec.Struct, array_like=True):
    """The fingerprint of one of a run's images, and a digest of its labels. Each is empty if it could not be read."""

    fingerprint: str
    labels: str


class RunRecord(msgspec.Struct, kw_only=True):
    """Enough to start the run again and, with its last checkpoint, to continue it.

    Attributes:
        model, weights, size, seed, layers, epochs, patience, folds, flips: the arguments of `mrcnn.train`.
        class_attribute, label_values, masks, run_order, stack, unlabelled: those that it passes to `datasets.load`.
        batch_size: the number of images in a step on one machine. It is None until the recipe has chosen it.
        least_images_in_an_epoch: an epoch repeats a small dataset until it has shown this many images.
        settings: the Config settings that were asked for, as JSON values.
        python_objects: the arguments and settings that a file cannot hold, and that have to be passed again.
        finished_epochs: the epochs after which the final scores were written. It is 0 while the run is unfinished.
        recipe: the defaults with which the run began, and what was chosen from them.
        split: the names of the "train" and the "val" images, in order. It is None until the data has been read.
        fold_splits: such a split for each fold, whose "val" images are the ones that it holds out.
        samples: by name, the images by which resuming recognises the data. A run that began in format 1 has None.
    """

    format: int = FORMAT_VERSION
    model: str | None = None
    weights: str | None = None
    size: int | None
    seed: int = 0
    layers: str
    epochs: int
    patience: int | None = None
    folds: int | None = None
    flips: str | None = None
    class_attribute: str | None = None
    label_values: str | None = None
    masks: str | None = None
    run_order: str | None = None
    stack: str | None = None
    unlabelled: str | None = None
    batch_size: int | None
    least_images_in_an_epoch: int = 0
    settings: dict[str, object] = {}
    python_objects: list[str] = []
    finished_epochs: int = 0
    recipe: Recipe
    split: dict[str, list[str]] | None = None
    fold_splits: list[dict[str, list[str]]] = []
    samples: dict[str, ImageDigests] | None = None

    def data_options(self) -> dict[str, str | None]:
        """Return the keywords for `datasets.load`."""
        options = {name: getattr(self, name) for name in OPTION_NAMES}
        if self.split and self.samples is None:
            # Format 1 could take photos without a label file for background. The split says which ones it took.
            options["unlabelled"] = self.unlabelled or "background"
        return options

    def add_settings(self, settings: Mapping[str, object]) -> None:
        for name, value in settings.items():
            if name in OF_THE_MACHINE:
                continue
            try:
                self.settings[name] = json.loads(json.dumps(value, default=_from_numpy))
            except TypeError:
                self.settings.pop(name, None)
                self.python_objects = sorted({*self.python_objects, name})

    def config_settings(self) -> dict[str, object]:
        """Return `settings`, with arrays where Config has arrays."""
        arrays = [name for name in self.settings if isinstance(getattr(Config, name, None), np.ndarray)]
        return self.settings | {name: np.array(self.settings[name]) for name in arrays}


def _from_numpy(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(value)


def write_record(folder: Path, record: RunRecord) -> None:
    write_json(folder / RECORD_FILE, msgspec.to_builtins(record, enc_hook=_from_numpy))


def read_record(folder: Path) -> RunRecord | None:
    """Read the record in today's format. The runs of `MaskRCNN.train` and of the first release have none."""
    file = folder / RECORD_FILE
    if not file.exists():
        return None
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] == 1:
            recipe = {"defaults": msgspec.to_builtins(FORMAT_1_DEFAULTS), "schedule": stored.get("schedule")}
            stored |= {"format": FORMAT_VERSION, "recipe": recipe}
        if stored["format"] == 2:
            stored["format"], defaults = FORMAT_VERSION, stored["recipe"]["defaults"]
            defaults |= {"long_run_augmentation": defaults["subpixel_augmentation"], "long_run_copy_paste": 0}
            defaults |= {"box_stage_for_several": defaults["box_stage"], "outlines_boxes": False}
            defaults |= {"tunes_detection": False, "batch": None}
            defaults["head_sizes"] = [{"backbones": defaults["narrow_backbones"], "settings": defaults["narrow_heads"]}]
        if stored["format"] == FORMAT_VERSION:
            return msgspec.convert(stored, RunRecord)
    except (ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
        raise ValueError(
            f"{file} is damaged: {error!r}. Restore it, or delete it to continue from the last checkpoint with the "
            "images divided as they are now."
        ) from None
    raise ValueError(
        f"{file} has format {stored['format']}, and this version reads {FORMAT_VERSION}. Upgrade mask-rcnn."
    )


def record_from_checkpoint(checkpoint: Path, plan: Mapping[str, object]) -> RunRecord:
    """Make a record for a run that has none. `plan` may have its "epochs" and "layers".

    The run's starting weights and its split are not known.
    """
    config = open_weights(checkpoint).config
    if not config:
        raise ValueError(f"{checkpoint} holds no settings. To start from it, pass it as --weights, without --resume.")
    epochs = plan.get("epochs")
    return RunRecord(
        size=config["IMAGE_MAX_DIM"],
        seed=config["SEED"] or 0,
        # Both earlier releases had these two defaults.
        layers=str(plan.get("layers", "3+")),
        epochs=epochs if isinstance(epochs, int) else 12,
        batch_size=config["IMAGES_PER_GPU"] * max(config["GPU_COUNT"], 1),
        # An empty schedule leaves the checkpoint's own, which was made for the planned epochs.
        recipe=Recipe(defaults=FORMAT_1_DEFAULTS, schedule={} if epochs else None),
    )
