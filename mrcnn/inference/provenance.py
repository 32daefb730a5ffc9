"""Which images a model was trained on, so that they can be kept out of its scores."""

import contextlib
import warnings
from collections.abc import Sequence
from pathlib import Path

from mrcnn.arguments import FilePath
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.problems import some
from mrcnn.datasets.splits.fingerprints import fingerprints, seen_images
from mrcnn.datasets.splits.stored import Division, subset
from mrcnn.training import run_config
from mrcnn.training.run_record import read_record
from mrcnn.weights.stored import Provenance


def trained_on(
    provenance: Provenance | None, checkpoint: FilePath | None, data: Dataset | None = None
) -> Sequence[str]:
    """The fingerprints of the images that trained a model, as far as they are known.

    Checkpoints of earlier releases store none. While such a file lies in its run's folder, the run's record has the
    images' names. They are looked for in the run's own data, or in `data` if that has moved.
    """
    if provenance is not None:
        return provenance.images
    folder = Path(checkpoint or "").parent
    # The record or the data may be damaged or gone, and then nothing is known.
    with contextlib.suppress(OSError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if checkpoint and Path(checkpoint).is_file() and (record := read_record(folder)) and record.split:
            paths = run_config.read_config(folder / run_config.CONFIG_FILE).get("data")
            with contextlib.suppress(OSError, ValueError):
                if paths:
                    division = Division(paths, None, **record.data_options())
                    return fingerprints(division.keep_to(record.split)[0]["train"])
            if paths and data:
                return fingerprints(Division(data, None).keep_to(record.split)[0]["train"])
    return ()


def without_seen(dataset: Dataset, trained: Sequence[str]) -> tuple[Dataset | None, str | None]:
    """The images that are not among the `trained` ones, or None if there are none, and words that name the others."""
    if not (seen := seen_images(dataset, trained)):
        return dataset, None
    unseen = sorted(set(range(dataset.num_images)) - set(seen))
    names = some([str(dataset.image_info[image_id]["id"]) for image_id in seen])
    words = f"{len(seen)} of the {dataset.num_images} images ({names})"
    return subset(dataset, unseen) if unseen else None, words
