"""How a model was trained: on which images, and with which of the user's own settings.

A checkpoint stores this as its Provenance. Those of earlier releases do not, but while such a file lies in its run's
folder, run.json and config.yaml tell.
"""

import contextlib
import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import yaml

from mrcnn.arguments import FilePath
from mrcnn.config import Config
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.problems import some
from mrcnn.datasets.records import OPTION_NAMES
from mrcnn.datasets.splits.fingerprints import fingerprints, seen_images
from mrcnn.datasets.splits.stored import RunSplit, subset
from mrcnn.io.text import read_text
from mrcnn.weights.stored import Provenance


class _EarlierRun(NamedTuple):
    """What the run.json of an earlier release says.

    Attributes:
        settings: the settings that the user gave to `mrcnn.train`.
        split: the names of the "train" and the "val" images.
        data_options: the keywords of `datasets.load`.
    """

    settings: dict[str, object]
    split: dict[str, list[str]] | None
    data_options: dict[str, str | None]


def _run_beside(checkpoint: FilePath | None) -> _EarlierRun | None:
    """Read the run.json in the checkpoint's folder. Return None if there is none, or if it is damaged."""
    if not (checkpoint and os.path.isfile(checkpoint)):
        return None
    try:
        record = msgspec.convert(json.loads(Path(checkpoint).with_name("run.json").read_bytes()), dict[str, object])
        options = {name: record.get(name) for name in OPTION_NAMES}
        if record.get("samples") is None:
            # Format 1 could take photos without a label file for background. The split says which ones it took.
            options["unlabelled"] = options["unlabelled"] or "background"
        return msgspec.convert((record.get("settings", {}), record.get("split"), options), _EarlierRun)
    except (OSError, ValueError, msgspec.ValidationError):
        return None


def _data_of_run(folder: Path) -> list[str]:
    """Return the paths under "data" in the run's config.yaml. Relative paths count from the run's folder."""
    try:
        data = yaml.safe_load(read_text(folder / "config.yaml"))["data"]
    except (yaml.YAMLError, KeyError, TypeError):
        return []
    paths = data if isinstance(data, list) else [data]
    return [str(folder / os.path.expanduser(path)) for path in paths if isinstance(path, str)]


def settings_given_to_run(checkpoint: FilePath | None, config: Config) -> list[str]:
    """Return the names of the counts that the user gave to `mrcnn.train`, for a checkpoint without a Provenance."""
    given = run.settings if (run := _run_beside(checkpoint)) else {}
    # If the value is not the checkpoint's, the checkpoint was only copied into this run's folder.
    return [name for name, x in given.items() if isinstance(x, int) and np.all(getattr(config, name, None) == x)]


def trained_on(
    provenance: Provenance | None, checkpoint: FilePath | None, data: Dataset | None = None
) -> Sequence[str]:
    """Return the fingerprints of the images that trained a model, as far as they are known.

    Without a `provenance`, the run's record has only the images' names. Those names are looked up in the run's own
    data, or in `data` if that has moved.
    """
    if provenance is not None:
        return provenance.images
    # The data may be damaged or gone, and then nothing is known.
    with contextlib.suppress(OSError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (run := _run_beside(checkpoint)) and run.split and (paths := _data_of_run(Path(checkpoint or "").parent)):
            with contextlib.suppress(OSError, ValueError):
                run_split = RunSplit(paths if len(paths) > 1 else paths[0], None, **run.data_options)
                return fingerprints(run_split.keep_to(run.split)[0]["train"])
            if data:
                return fingerprints(RunSplit(data, None).keep_to(run.split)[0]["train"])
    return ()


def validation_of(checkpoint: FilePath) -> Dataset | None:
    """Return the validation images of the run in whose folder `checkpoint` lies, or None if no run names any."""
    if not ((run := _run_beside(checkpoint)) and run.split and (paths := _data_of_run(Path(checkpoint).parent))):
        return None
    return RunSplit(paths if len(paths) > 1 else paths[0], None, **run.data_options).keep_to(run.split)[0]["val"]


def without_seen(dataset: Dataset, trained: Sequence[str]) -> tuple[Dataset | None, str | None]:
    """Return the images that are not among the `trained` ones, and a phrase that names those that are.

    The first is None if every image was trained on, and the second if none was.
    """
    if not (seen := seen_images(dataset, trained)):
        return dataset, None
    unseen = sorted(set(range(dataset.num_images)) - set(seen))
    names = some([str(dataset.image_info[image_id]["id"]) for image_id in seen])
    words = f"{len(seen)} of the {dataset.num_images} images ({names})"
    return subset(dataset, unseen) if unseen else None, words
