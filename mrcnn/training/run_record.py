"""run.json: what a run was asked to do, written when its folder is made."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from mrcnn.config import Config
from mrcnn.datasets.records import OPTION_NAMES
from mrcnn.io.files import write_json

RECORD_FILE = "run.json"
# Format 2 added `unlabelled`, `flips`, `mirrors`, `patience` and `samples`.
FORMAT_VERSION = 2
# A run may continue on another machine. IMAGES_PER_GPU follows from the record's batch size.
_OF_THE_MACHINE = ("DEVICE", "GPU_COUNT", "IMAGES_PER_GPU", "DATA_WORKERS", "DATA_START_METHOD")


class Sample(NamedTuple):
    """One of a run's images. A string is empty if the file could not be read."""

    fingerprint: str
    labels: str  # a digest


class RunRecord(msgspec.Struct, kw_only=True):
    """Enough to start the run again and, with its last checkpoint, to continue it.

    Attributes:
        weights, size, seed, layers, epochs, patience, flips: the arguments of `mrcnn.train`.
        class_attribute, label_values, masks, run_order, stack, unlabelled: those that it passes to `datasets.load`.
        batch_size: the images of a step on one machine.
        least_images_in_an_epoch: an epoch repeats fewer images until it has shown this many.
        settings: the Config settings that were asked for, as JSON values.
        python_objects: the arguments and settings that a file cannot hold, and that have to be passed again.
        schedule: the warm-up and decay that the recipe chose for `epochs`; None until it has.
        finished_epochs: the epochs after which the final scores were written; 0 while the run is unfinished.
        split: the names of the "train" and the "val" images, in order; None until the data has been read.
        mirrors: whether the recipe found that the classes may be mirrored; None until it has looked.
        samples: by name, the images by which resuming recognises the data. A run that began in format 1 has None.
    """

    format: int = FORMAT_VERSION
    weights: str | None = None
    size: int | None
    seed: int = 0
    layers: str
    epochs: int
    patience: int | None = None
    flips: str | None = None
    class_attribute: str | None = None
    label_values: str | None = None
    masks: str | None = None
    run_order: str | None = None
    stack: str | None = None
    unlabelled: str | None = None
    batch_size: int
    least_images_in_an_epoch: int = 0
    settings: dict[str, Any] = {}
    python_objects: list[str] = []
    schedule: dict[str, Any] | None = None
    finished_epochs: int = 0
    split: dict[str, list[str]] | None = None
    mirrors: bool | None = None
    samples: dict[str, Sample] | None = None

    def data_options(self) -> dict[str, str | None]:
        """The keywords of `datasets.load`."""
        options = {name: getattr(self, name) for name in OPTION_NAMES}
        if self.split and self.samples is None:
            # Format 1 could take photos without a label file for background. The split says which ones it took.
            options["unlabelled"] = self.unlabelled or "background"
        return options

    def add_settings(self, settings: Mapping[str, Any]) -> None:
        for name, value in settings.items():
            if name in _OF_THE_MACHINE:
                continue
            try:
                self.settings[name] = json.loads(json.dumps(value, default=_from_numpy))
            except TypeError:
                self.settings.pop(name, None)
                self.python_objects = sorted({*self.python_objects, name})

    def config_settings(self) -> dict[str, Any]:
        """`settings`, with arrays where Config has them."""
        arrays = [name for name in self.settings if isinstance(getattr(Config, name, None), np.ndarray)]
        return self.settings | {name: np.array(self.settings[name]) for name in arrays}


def _from_numpy(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(value)


def write_record(folder: Path, record: RunRecord) -> None:
    write_json(folder / RECORD_FILE, msgspec.structs.asdict(record))


def read_record(folder: Path) -> RunRecord | None:
    """None if the folder has none, as those of `MaskRCNN.train` and of earlier versions do not."""
    file = folder / RECORD_FILE
    if not file.exists():
        return None
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] == 1:  # Such a run mirrored the images of any classes.
            stored |= {"format": FORMAT_VERSION, "mirrors": True}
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
