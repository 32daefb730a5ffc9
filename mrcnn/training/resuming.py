"""What `--resume` has to notice: a finished run, other data, and arguments that come too late to have an effect."""

import contextlib
import hashlib
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from mrcnn.config import Config
from mrcnn.datasets.annotated import draws_on_demand
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.problems import some
from mrcnn.datasets.regions import at_full_size
from mrcnn.datasets.splits.fingerprints import fingerprints, seen_images
from mrcnn.datasets.splits.names import name_of
from mrcnn.datasets.splits.stored import subset
from mrcnn.loader import contract
from mrcnn.training.folder import RunFolder
from mrcnn.training.recipe import Recipe
from mrcnn.training.results import BEST_FILE
from mrcnn.training.run_record import ImageDigests, RunRecord
from mrcnn.weights.sources import open_weights

# This many training images are compared, and as many validation images.
_SAMPLED_IMAGES = 500
_NEW_RUN = "For a new run, leave --resume out or choose another --out"


def is_finished(folder: RunFolder, checkpoint: Path | None, earlier: RunRecord, record: RunRecord) -> bool:
    """Tell whether the run has nothing left to do. `record` is the stored `earlier` with this call's changes.

    Raises:
        FileNotFoundError: the run would have to start again, and that would replace its best weights.
    """
    # A run that ran out of patience goes on if it is given more.
    has_more_patience = checkpoint and earlier.patience and (record.patience or 0) > earlier.patience
    finished = record.epochs <= record.finished_epochs and folder.has_results() and not has_more_patience
    if checkpoint is None and not finished and (best := folder.file(BEST_FILE)).exists():
        raise FileNotFoundError(
            f"The checkpoints of the run in {folder.path} are gone, and starting it again would replace its best.h5. "
            f"To go on from there in a new run, leave --resume out and pass --weights {best}."
        )
    return finished


def say_what_resumes(folder: RunFolder, checkpoint: Path | None, finished: bool) -> None:
    if folder.is_new:
        text = f"There is no run to resume, so one starts in {folder.path}."
    elif finished:
        text = f"The run in {folder.path} is finished, and stays as it is. More epochs (or patience) would continue it."
    elif checkpoint:
        text = f"Resuming from {checkpoint}."
    else:
        text = f"The run in {folder.path} has no checkpoint, so it starts again. Delete it to resume an earlier one."
    print(text, flush=True)


def warn_of_unused(earlier: RunRecord, record: RunRecord, finished: bool) -> None:
    """Warn of the changed arguments that have no effect on a run that has a checkpoint, or is `finished`."""

    def value(source: RunRecord, name: str) -> object:
        if name == "weights":
            return source.weights or source.recipe.defaults.weights
        return source.settings.get(name) if name.isupper() else getattr(source, name)

    names = ("weights", "seed", *(("size", "layers", "flips", *record.settings) if finished else ()))
    changed = [name for name in names if value(earlier, name) != value(record, name)]
    if finished and "augmentation" in {*record.python_objects} - {*earlier.python_objects}:
        changed.append("augmentation")
    if changed:
        reason = "is finished" if finished else "has begun"
        warnings.warn(
            f"The run {reason}, so the new {', '.join(changed)} will have no effect. {_NEW_RUN}.", stacklevel=3
        )


def check_objects(folder: RunFolder, record: RunRecord, passed: Collection[str]) -> None:
    """Raise a ValueError unless the Python objects that the run was given are among those `passed`."""
    if missing := [name for name in record.python_objects if name not in passed]:
        raise ValueError(f"The run in {folder.path} was given {', '.join(missing)} from Python. Pass the same again.")


def take_over(
    folder: RunFolder,
    checkpoint: Path | None,
    earlier: RunRecord,
    record: RunRecord,
    passed: Collection[str],
    settings: Mapping[str, object],
) -> None:
    """Make `record` that of the run from here on. This call `passed` some Python objects, and gave `settings`."""
    check_objects(folder, record, passed)
    if record.epochs != earlier.epochs:
        record.recipe.schedule = None
    if checkpoint:
        warn_of_unused(earlier, record, finished=False)
        record.model, record.weights, record.seed = earlier.model, earlier.weights, earlier.seed
        # A new size only resizes the images, as the network keeps the anchors that it has learned.
        if record.size != earlier.size:
            sides = dict.fromkeys(("IMAGE_MIN_DIM", "IMAGE_MAX_DIM"), record.size)
            record.add_settings({**sides, "IMAGE_SCALE": None, "TRAIN_CROP_DIM": None, **settings})


def check_data(
    folder: RunFolder,
    checkpoint: Path | None,
    record: RunRecord,
    splits: Mapping[str, Dataset],
    finished: bool,
    is_generated: bool,
) -> None:
    """Refuse data that the run cannot go on with. If it can go on with changed data, `record` describes that."""
    path = Path(folder.path)
    _check_same_classes(path, checkpoint, splits["train"].class_names)
    if record.samples is None or _is_same_data(path, record.samples, splits, finished, is_generated):
        return
    record.samples = samples_of(splits)
    if checkpoint is None:  # Nothing has been learned yet, so the settings are chosen anew for this data.
        record.recipe = Recipe(defaults=record.recipe.defaults)


def _check_same_classes(folder: Path, checkpoint: Path | None, names: Sequence[str]) -> None:
    """Raise a ValueError unless the run's weights have the classes `names`, in any order."""
    if (weights := checkpoint or folder / BEST_FILE).exists():
        stored = open_weights(weights)
        if not stored.config or not stored.class_names or sorted(stored.class_names) != sorted(names):
            raise ValueError(
                f"{weights} has the classes {stored.class_names}, and the data has {list(names)}. "
                "To start a new run from it, pass it as --weights, without --resume."
            )


def samples_of(splits: Mapping[str, Dataset]) -> dict[str, ImageDigests]:
    """Record what some of a run's images show and how they are labelled, by their split and name."""
    samples = {}
    for side, dataset in splits.items():
        keys = _keys(side, dataset)
        chosen = sorted(keys, key=_digest)[:_SAMPLED_IMAGES]
        own = subset(dataset, map(keys.__getitem__, chosen))
        for image_id, (key, fingerprint) in enumerate(zip(chosen, fingerprints(own), strict=True)):
            samples[key] = ImageDigests(fingerprint, _labels_digest(own, image_id))
    return samples


def _is_same_data(
    folder: Path, samples: Mapping[str, ImageDigests], splits: Mapping[str, Dataset], finished: bool, is_generated: bool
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
        raise ValueError(f"{message} {_NEW_RUN}. To build on this one, add --weights {folder / BEST_FILE}.")
    warnings.warn(f"{message} The run goes on with them, so its scores may not be comparable.", stacklevel=3)
    return False


def _keys(side: str, dataset: Dataset) -> dict[str, int]:
    """Map a name that survives moving the data to each image's id. Images of one name are numbered in order."""
    stems = [name_of(info).stem for info in dataset.image_info]
    keys, counts, seen = {}, Counter(stems), Counter[str]()
    for image_id, stem in enumerate(stems):
        seen[stem] += 1
        # If one of several images with the same name is gone, their count changes, so none of them is compared.
        keys[f"{side}/{stem}, {seen[stem]} of {counts[stem]}"] = image_id
    return keys


def _labels_digest(dataset: Dataset, image_id: int) -> str:
    """Return a digest of each object's class name, box and area, or "" if the labels cannot be read."""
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
