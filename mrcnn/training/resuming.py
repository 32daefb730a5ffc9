"""What `--resume` has to notice: other data, and arguments that come too late to have an effect."""

import contextlib
import hashlib
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from mrcnn.config import Config
from mrcnn.datasets.annotated import draws_on_demand
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.problems import some
from mrcnn.datasets.regions import at_full_size
from mrcnn.datasets.splits.fingerprints import fingerprints, seen_images
from mrcnn.datasets.splits.stored import subset
from mrcnn.datasets.splits.thumbnails import name_of
from mrcnn.loader import contract
from mrcnn.training import recipe, runs
from mrcnn.training.run_record import RunRecord, Sample
from mrcnn.weights.sources import open_weights

_SAMPLED_IMAGES = 500  # of each side
_NEW_RUN = "For a new run, leave --resume out or choose another --out"


def say_what_resumes(folder: Path, is_new: bool, checkpoint: Path | None, finished: bool) -> None:
    if is_new:
        text = f"There is no run to resume, so one starts in {folder}."
    elif finished:
        text = f"The run in {folder} is finished, and stays as it is. More epochs (or patience) would continue it."
    elif checkpoint:
        text = f"Resuming from {checkpoint}."
    else:
        text = f"The run in {folder} has no checkpoint, so it starts again. Delete it to resume an earlier one."
    print(text, flush=True)


def warn_of_unused(earlier: RunRecord, record: RunRecord, names: Sequence[str], reason: str) -> None:
    def value(source: RunRecord, name: str) -> object:
        if name == "weights":
            return source.weights or recipe.WEIGHTS
        return source.settings.get(name) if name.isupper() else getattr(source, name)

    if changed := [name for name in names if value(earlier, name) != value(record, name)]:
        warnings.warn(
            f"The run {reason}, so the new {', '.join(changed)} will have no effect. {_NEW_RUN}.", stacklevel=3
        )


def keep_the_start(earlier: RunRecord, record: RunRecord, settings: Mapping[str, object]) -> None:
    """Once there is a checkpoint, the starting weights and the seed are past, and a new size only resizes."""
    warn_of_unused(earlier, record, ("weights", "seed"), "has begun")
    record.weights, record.seed = earlier.weights, earlier.seed
    if record.size != earlier.size:
        sides = dict.fromkeys(("IMAGE_MIN_DIM", "IMAGE_MAX_DIM"), record.size)
        record.add_settings({**sides, "IMAGE_SCALE": None, "TRAIN_CROP_DIM": None, **settings})


def check_same_classes(folder: Path, checkpoint: Path | None, names: Sequence[str]) -> None:
    """Raise a ValueError unless the run's weights have the classes `names`, in any order."""
    if (weights := checkpoint or folder / runs.BEST_FILE).exists():
        stored = open_weights(weights)
        if not stored.config or not stored.class_names or sorted(stored.class_names) != sorted(names):
            raise ValueError(
                f"{weights} has the classes {stored.class_names}, and the data has {list(names)}. "
                "To start a new run from it, pass it as --weights, without --resume."
            )


def samples_of(splits: Mapping[str, Dataset]) -> dict[str, Sample]:
    """What some of a run's images show and how they are labelled, by their side and name."""
    samples = {}
    for side, dataset in splits.items():
        keys = _keys(side, dataset)
        chosen = sorted(keys, key=_digest)[:_SAMPLED_IMAGES]
        own = subset(dataset, map(keys.__getitem__, chosen))
        for image_id, (key, fingerprint) in enumerate(zip(chosen, fingerprints(own), strict=True)):
            samples[key] = Sample(fingerprint, _labels_digest(own, image_id))
    return samples


def check_same_data(
    folder: Path, samples: Mapping[str, Sample], splits: Mapping[str, Dataset], *, finished: bool, is_generated: bool
) -> bool:
    """Compare the data with a run's `samples`, and return whether it is the same.

    Other pictures under the same names are an error, and so is any change to the data of a finished run, whose scores
    would not describe it. Otherwise the run goes on with a warning, so that labels can be corrected on the way, and a
    Dataset without files (`is_generated`) can make new images each time.
    """
    replaced, relabelled, compared = list[str](), list[str](), 0
    for side, dataset in splits.items():
        keys = {key: image_id for key, image_id in _keys(side, dataset).items() if key in samples}
        own, stored = subset(dataset, keys.values()), [samples[key] for key in keys]
        now, compared = fingerprints(own), compared + len(keys)
        # Another JPEG decoder gives other fingerprints, so those that differ get a closer look.
        differing = [n for n, sample in enumerate(stored) if now[n] and sample.fingerprint not in ("", now[n])]
        alike = seen_images(subset(own, differing), [stored[n].fingerprint for n in differing]) if differing else []
        other = set(differing) - {differing[place] for place in alike}
        for image_id, sample in enumerate(stored):
            name = str(own.image_info[image_id]["id"])
            if image_id in other:
                replaced.append(name)
            elif sample.labels and _labels_digest(own, image_id) not in ("", sample.labels):
                relabelled.append(name)
    changes = [
        f"{len(names)} of the {compared} images that were compared {what} ({some(names)})"
        for names, what in ((replaced, "are other pictures now"), (relabelled, "have other labels now"))
        if names
    ]
    if not changes:
        return True
    message = f"The data is not what the run in {folder} began with: {', and '.join(changes)}."
    if finished or (2 * len(replaced) > compared and not is_generated):
        raise ValueError(f"{message} {_NEW_RUN}. To build on this one, add --weights {folder / runs.BEST_FILE}.")
    warnings.warn(f"{message} The run goes on with them, so its scores may not be comparable.", stacklevel=3)
    return False


def _keys(side: str, dataset: Dataset) -> dict[str, int]:
    """Each image's id, by a name that stays when the data is moved. Namesakes are numbered in the run's order."""
    stems = [name_of(info).stem for info in dataset.image_info]
    keys, counts, seen = {}, Counter(stems), Counter[str]()
    for image_id, stem in enumerate(stems):
        seen[stem] += 1
        # If one of several namesakes is gone, their count changes, so that none of them is compared.
        keys[f"{side}/{stem}, {seen[stem]} of {counts[stem]}"] = image_id
    return keys


def _labels_digest(dataset: Dataset, image_id: int) -> str:
    """A digest of each object's class name, box and area, or "" if the labels cannot be read."""
    config = Config()
    config.NUM_CLASSES = len(dataset.class_names)
    with contextlib.suppress(Exception):  # The check of the data reports the cause.
        shape = () if draws_on_demand(dataset) else dataset.load_image(image_id).shape
        masks, class_ids = contract.read_instances(dataset, config, image_id, shape)
        patches = at_full_size(masks)
        facts = zip(class_ids.tolist(), patches.boxes.tolist(), patches.pieces, strict=True)
        return _digest(
            repr(sorted((str(dataset.class_names[abs(x)]), box, int(piece.sum())) for x, box, piece in facts))
        )
    return ""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
