"""`mrcnn.compare`: scoring several models on the same images. TensorFlow is imported only for a checkpoint."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from mrcnn import datasets
from mrcnn.arguments import FilePath, check_setting_names
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.loading import PATHS, UNSPLIT, Paths
from mrcnn.evaluation.comparison import Comparison
from mrcnn.evaluation.scoring import score
from mrcnn.inference.evaluate import images_to_score, notes_on_labels
from mrcnn.inference.model import HasModel, Model
from mrcnn.inference.provenance import trained_on, validation_of, without_seen
from mrcnn.inference.scoring_model import as_detect_runs, scoring_model, threshold_of

_BEST_FILE = "best.h5"


def compare(
    *models: Model | HasModel | FilePath,
    data: Dataset | Mapping[str, Dataset] | Paths | None = None,
    split: str | None = None,
    **settings: object,
) -> Comparison:
    """Score two or more models on the same images, and say whether each differs from the first by more than noise.

    Each model detects from its own threshold. The images that any of them was trained on are left out.

    Args:
        models: run folders, checkpoints, ONNX exports, or what `load` returns. A run's folder stands for its best.h5,
            and a folder of runs for the latest of them.
        data: as for `evaluate`. By default it is the validation images of the run that has the most to offer.
        split: of `data`, "train", "val", "test" or "all". By default it is "val", or all of data without splits.
        settings: any of Config's, in capitals, for all the models.
    """
    check_setting_names("compare", settings)
    if len(models) < 2:
        raise ValueError(f"Expected two or more models to compare, received {len(models)}. For one, use evaluate.")
    if split and data is None:
        raise ValueError(f"The split {split!r} is a part of a dataset. Name that dataset with --data (data=).")
    sources = [_checkpoint_in(each) if isinstance(each, str | os.PathLike) else each for each in models]
    splits = datasets.load_splits(data) if isinstance(data, PATHS) else data
    scorers = [scoring_model(each, settings) for each in sources]
    names = _names(models, scorers)
    trained = [trained_on(each.engine.provenance, each.checkpoint) for each in scorers]
    # Data without splits needs no part held out if the images that the models know can be left out.
    if not split and all(trained) and isinstance(splits, Mapping) and set(splits) == {UNSPLIT}:
        split = UNSPLIT
    offered = _validation_sets(names, scorers) if splits is None else {"": images_to_score(splits, split)}
    dataset, notes = _unseen(offered, [x for own in trained for x in own])
    notes += notes_on_labels(dataset)
    if unknown := [name for name, own in zip(names, trained, strict=True) if not own]:
        notes.append(f"No training images are recorded for {', '.join(unknown)}, so none could be left out.")

    results = {}
    for name, source, scorer in zip(names, sources, scorers, strict=True):
        min_score, classes = threshold_of(source, settings)
        as_used, known = as_detect_runs(scorer, min_score, classes), scorer.known_names
        results[name] = score(
            scorer, dataset, as_used=as_used, class_names=known, config=scorer.config, min_score=min_score
        )
    return Comparison(results, notes)


def _checkpoint_in(path: FilePath) -> FilePath:
    """Return a file's path as it is, and for a folder the best checkpoint of its latest run."""
    if not (folder := Path(path).expanduser()).is_dir():
        return path
    if (folder / _BEST_FILE).is_file():
        return folder / _BEST_FILE
    # The name of a run's folder ends in the time at which the run began.
    runs = sorted(folder.glob(f"*{'[0-9]' * 8}T{'[0-9]' * 4}/{_BEST_FILE}"), key=lambda x: x.parent.name[-13:])
    if not runs:
        raise FileNotFoundError(f"{folder} holds no run with a {_BEST_FILE}. Name a run's folder, or a model's file.")
    return runs[-1]


def _names(models: Sequence[object], scorers: Sequence[Model]) -> list[str]:
    """Call each model as the user did, and number those that would share a name."""
    given = (x if isinstance(x, str | os.PathLike) else y.checkpoint for x, y in zip(models, scorers, strict=True))
    names = [str(each or "model") for each in given]
    return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]


def _validation_sets(names: Sequence[str], scorers: Sequence[Model]) -> dict[str, Dataset]:
    """Return the validation images of each model's run, by the model's name."""
    found, causes = {}, []
    for name, scorer in zip(names, scorers, strict=True):
        try:
            if scorer.checkpoint and (dataset := validation_of(scorer.checkpoint)):
                found[name] = dataset
        except (OSError, ValueError) as error:
            causes.append(f"The data of {name} cannot be read: {error}")
    if not found:
        cause = causes[0] if causes else "None of the models lies in the folder of a run that names its data."
        raise ValueError(f"{cause} Name the images to compare on with --data (data=).")
    return found


def _unseen(offered: Mapping[str, Dataset], trained: Sequence[str]) -> tuple[Dataset, list[str]]:
    """Return the `offered` dataset that keeps the most images without the `trained` ones, and notes on that choice.

    A dataset's key is the model whose validation set it is, or "" for the user's own data.
    """
    choices = ((name, *without_seen(dataset, trained)) for name, dataset in offered.items())
    name, unseen, seen = max(choices, key=lambda choice: choice[1].num_images if choice[1] else 0)
    if unseen is None:
        raise ValueError(
            f"The models were trained on {seen}, so none is left to score. Name others with --data (data=)."
        )
    notes = [f"At least one model was trained on {seen}, which were left out."] if seen else []
    if name:
        notes.append(
            f"These are the validation images of {name}. A run chooses its epoch and threshold on its own, so other "
            "images, given with --data, are a fairer test."
        )
    return unseen, notes
