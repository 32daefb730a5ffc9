"""`mrcnn.train`: fine-tuning by the recipe, in a run that survives being stopped at any moment.

TensorFlow is imported late, so that the run has its folder, its record and its lock from the first second.
"""

import contextlib
import copy
import math
import os
import textwrap
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mrcnn.arguments import FilePath, check_counts, check_setting_names
from mrcnn.config import Config
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.loading import PATHS, Paths
from mrcnn.datasets.splits.fingerprints import fingerprints
from mrcnn.datasets.splits.stored import Division, subset
from mrcnn.inference import evaluate
from mrcnn.inference.provenance import trained_on, without_seen
from mrcnn.io.outputs.folder import SECONDS_TO_WAIT, OutputFolder
from mrcnn.startup import start_tensorflow
from mrcnn.training import recipe, results, resuming, run_config, runs
from mrcnn.training.results import Run
from mrcnn.training.run_lock import own_run_folder
from mrcnn.training.run_record import RunRecord, read_record, write_record
from mrcnn.training.threshold import detection_settings, store_settings
from mrcnn.weights.sources import is_local
from mrcnn.weights.stored import Provenance

if TYPE_CHECKING:
    import keras

    from mrcnn.matterport.mask_rcnn import MaskRCNN
    from mrcnn.network.distribute.replicas import Replicas

Callbacks = Sequence["keras.callbacks.Callback"]
_TRACKED_IMAGES = 200


def train(
    data: Dataset | Paths | None = None,
    validation: Dataset | None = None,
    *,
    config: FilePath | None = None,
    out: FilePath | None = None,
    resume: bool = False,
    model: str | None = None,
    weights: FilePath | None = None,
    size: int | None = None,
    epochs: int | None = None,
    patience: int | None = None,
    layers: str | None = None,
    flips: str | None = None,
    seed: int | None = None,
    replicas: int | None = None,
    device: str | None = None,
    augmentation: Any = None,
    callbacks: Callbacks | None = None,
    class_attribute: str | None = None,
    label_values: str | None = None,
    masks: str | None = None,
    run_order: str | None = None,
    stack: str | None = None,
    unlabelled: str | None = None,
    **settings: Any,
) -> Run:
    """Fine-tune a model on `data`, as `mrcnn train` does, and return the run's folder, checkpoints and scores.

    An argument left at None takes its value from `config`, then from the resumed run, then from the recipe.
    The recipe takes the classes and keypoints from the data, and the network from the weights. Unless you give a
    DETECTION_MIN_CONFIDENCE, the best and the last checkpoint get the one with their best F1 on the validation images.

    Args:
        data: a path that `datasets.load` opens, a list of such paths, or a prepared Dataset.
        validation: goes with a Dataset. Without it, a fifth of `data` is held out.
        config: a run's config.yaml, to repeat that run, or any YAML file of these arguments and settings.
        out: the folder in which the run gets its own; "runs/train" by default.
        resume: continue the latest run in `out`, or start one if there is none. A finished run is left as it is.
        model: a preset in place of `weights`: "fast" (the default) or "accurate".
        weights: a checkpoint, a foreign file or a name such as "coco", to start from. "none" trains all layers from
            scratch, and is the default for a BACKBONE that is a function. The data's classes that the weights know by
            name keep their outputs and their order, and new ones follow.
        size: the images' long side, in pixels. By default the scale is chosen from the objects' sizes.
        epochs: counted from the start of the run. By default 12, each of which repeats a small dataset.
        patience: stop once the validation AP has not risen for this many epochs.
        layers: "heads", "3+" (the default), "4+", "5+", "all", or a regular expression for whole layer names.
        flips: "none", "horizontal", "vertical" or "both". By default images are mirrored horizontally, unless that
            would turn one class into another.
        seed: fixes the start and the data's order; 0 by default.
        replicas: the devices of this machine to train on; 1 by default.
        device: "cpu" runs the replicas on the CPU, and "auto" on GPUs if there are any.
        augmentation: replaces the recipe's flips and scaling; `[]` turns them off. Pass it again to resume.
        callbacks: Keras callbacks. Their logs hold each epoch's AP, as in "val_mask_AP".
        class_attribute, label_values, masks, run_order, stack, unlabelled: as for `datasets.load`.
        settings: any of Config's, in capitals, custom parts among them. They override the recipe's.

    Raises:
        RunInUseError: another process is training the run.
        SystemExit, KeyboardInterrupt: a signal stopped the run, which has been saved.
    """
    check_setting_names("train", settings)
    arguments: dict[str, Any] = {
        "data": data,
        "validation": validation,
        "out": out,
        "replicas": replicas,
        "device": device,
    }
    arguments |= {"model": model, "weights": weights, "size": size, "epochs": epochs, "layers": layers, "seed": seed}
    arguments |= {"class_attribute": class_attribute, "label_values": label_values}
    arguments |= {"masks": masks, "run_order": run_order, "stack": stack, "unlabelled": unlabelled}
    arguments |= {"patience": patience, "flips": flips, "augmentation": augmentation, "callbacks": callbacks}
    given = {name: value for name, value in arguments.items() if value is not None} | settings
    if config is not None:
        given = run_config.completed(given, config)
    if "model" in given:
        given["weights"] = _weights_of_preset(given.pop("model"), given)
    if "data" not in given:
        raise ValueError(f"There is no data to train on. Give a dataset, or a run's {run_config.CONFIG_FILE}.")
    check_counts(**{name: given.get(name) for name in ("size", "epochs", "patience", "replicas")})
    if flips not in (None, *recipe.FLIPS):
        raise ValueError(f"flips: expected one of {', '.join(recipe.FLIPS)}, received {flips!r}.")
    if flips is not None and augmentation is not None:
        raise ValueError("flips= changes the recipe's augmentation, which augmentation= replaces. Give one of them.")
    given = {name: value.item() if isinstance(value, np.generic) else value for name, value in given.items()}
    settings = {name: given.pop(name) for name in list(given) if name.isupper()}
    return _fine_tune(resume=resume, settings=settings, **given)


def _fine_tune(
    *,
    data: Dataset | Paths,
    resume: bool,
    settings: dict[str, Any],
    validation: Dataset | None = None,
    out: FilePath = "runs/train",
    replicas: int = 1,
    device: str | None = None,
    augmentation: Any = None,
    callbacks: Callbacks = (),
    **given: Any,
) -> Run:
    """`given` has the arguments that the run's record holds."""
    if "weights" in given:
        given["weights"] = _lasting_name(given["weights"])
    unrecorded = {"data": data, "validation": validation, "augmentation": augmentation, "callbacks": callbacks or None}
    unrecorded |= {"device": settings.get("DEVICE", device), "replicas": max(settings.get("GPU_COUNT", replicas), 1)}
    settings = {"GPU_COUNT": replicas, "DEVICE": device or Config().DEVICE} | settings
    name = (settings.get("NAME", recipe.FINE_TUNING["NAME"]) or "model").lower()

    record = RunRecord(size=None, layers=recipe.LAYERS, epochs=recipe.EPOCHS, batch_size=0)
    record.least_images_in_an_epoch = 0 if "epochs" in given else recipe.LEAST_IMAGES_IN_AN_EPOCH
    if given.get("weights", recipe.NO_WEIGHTS if callable(settings.get("BACKBONE")) else None) == recipe.NO_WEIGHTS:
        record.weights, record.layers = recipe.NO_WEIGHTS, "all"
    record.batch_size = math.ceil(recipe.BATCH_SIZE / replicas) * max(settings["GPU_COUNT"], 1)
    record = _amended(record, given, settings, augmentation)
    cluster = _join_cluster(settings)
    with _shared_run_folder(Path(out).expanduser(), name, resume, record, cluster) as (folder, is_new):
        checkpoint = None if is_new else _last_checkpoint(folder, name)
        earlier = record if is_new else _stored_record(folder, checkpoint)
        record = _amended(earlier, given, settings, augmentation)
        finished = record.epochs <= record.finished_epochs and (folder / results.RESULT_FILE).exists()
        # A run that ran out of patience goes on if it is given more.
        finished &= not (checkpoint and earlier.patience and (record.patience or 0) > earlier.patience)
        if checkpoint is None and not finished and (folder / runs.BEST_FILE).exists():
            raise FileNotFoundError(
                f"The checkpoints of the run in {folder} are gone, and starting it again would replace its best.h5. "
                f"To go on from there in a new run, leave --resume out and pass --weights {folder / runs.BEST_FILE}."
            )
        splits = _divide(data, validation, record, say_if_unknown=checkpoint is not None)
        resuming.check_same_classes(folder, checkpoint, splits["train"].class_names)
        is_same = record.samples is None or resuming.check_same_data(
            folder, record.samples, splits, finished=finished, is_generated=not isinstance(data, PATHS)
        )
        if resume:
            resuming.say_what_resumes(folder, is_new, checkpoint, finished)
        if finished:
            unused = ("weights", "seed", "size", "layers", "flips", *record.settings)
            resuming.warn_of_unused(earlier, record, unused, "is finished")
            return results.read_run(folder)
        if not is_same or (earlier.split is None and checkpoint is None):
            record.samples = resuming.samples_of(splits)
        passed = {*settings, *(() if augmentation is None else ("augmentation",))}
        if missing := [each for each in record.python_objects if each not in passed]:
            raise ValueError(f"The run in {folder} was given {', '.join(missing)} from Python. Pass the same again.")
        if checkpoint:
            resuming.keep_the_start(earlier, record, settings)
        if record.epochs != earlier.epochs or checkpoint is None:
            record.schedule = None

        is_chief = cluster is None or cluster.is_chief
        with _claimed_results(folder) if is_chief else contextlib.nullcontext() as own:
            start_tensorflow(settings["DEVICE"])
            from mrcnn.training.recipe_model import build_model

            model = build_model(folder, checkpoint, record, splits, settings)
            notes = _record_provenance(model, record, splits)
            if own:
                return _train_and_score(model, own, record, splits, augmentation, callbacks, unrecorded, notes)
            _train(model, record, splits, augmentation, callbacks)
            return Run(folder, Path(model.last_good_checkpoint or folder))


def _weights_of_preset(model: object, given: Mapping[str, object]) -> str:
    if not isinstance(model, str) or model not in recipe.MODELS:
        raise ValueError(
            f"Expected {' or '.join(map(repr, recipe.MODELS))} as the model, received {model!r}. "
            "Give a checkpoint or another name as the weights."
        )
    if given.keys() & {"weights", "BACKBONE"}:
        raise ValueError(f"The model {model!r} has its own weights and BACKBONE. Give either the model or those.")
    return recipe.MODELS[model]


def _lasting_name(weights: FilePath) -> str:
    """A file's absolute path, since the run may be resumed from another folder."""
    name = os.path.expanduser(weights)
    return os.path.abspath(name) if is_local(name) else name


def _amended(record: RunRecord, given: Mapping[str, Any], settings: Mapping[str, Any], augmentation: Any) -> RunRecord:
    record = copy.copy(record)
    record.settings = dict(record.settings)
    for name, value in given.items():
        setattr(record, name, value)
    record.add_settings(settings)
    if "IMAGES_PER_GPU" in settings:
        record.batch_size = settings["IMAGES_PER_GPU"] * max(settings["GPU_COUNT"], 1)
    if augmentation is not None:
        record.python_objects = sorted({*record.python_objects, "augmentation"})
    return record


def _join_cluster(settings: Mapping[str, Any]) -> "Replicas | None":
    """None on a single machine."""
    if not os.environ.get("TF_CONFIG") and os.environ.get("SLURM_STEP_NUM_TASKS", "1") == "1":
        return None
    start_tensorflow(settings["DEVICE"])
    from mrcnn.network.distribute.cluster import find_cluster, training_replicas

    config = Config()
    for name, value in settings.items():
        setattr(config, name, value)
    return training_replicas(config) if find_cluster() else None


@contextlib.contextmanager
def _shared_run_folder(
    out: Path, name: str, resume: bool, record: RunRecord, cluster: "Replicas | None"
) -> Iterator[tuple[Path, bool]]:
    """`own_run_folder` on the first machine, which tells the others its choice."""
    with contextlib.ExitStack() as stack:
        choice = [0, 0, 0]  # the folder's day and minute, and whether it is new
        try:
            if cluster is None or cluster.is_chief:
                folder, is_new = stack.enter_context(own_run_folder(out, name, resume, record))
                choice = [*map(int, folder.name[len(name) :].split("T")), is_new]
        finally:
            day, minute, new = choice if cluster is None else cluster.from_chief(choice)
        if not day:
            raise RuntimeError(f"The first machine could not open a run in {out}. Its own log has the cause.")
        yield out / f"{name}{day:08.0f}T{minute:04.0f}", bool(new)


def _last_checkpoint(folder: Path, name: str) -> Path | None:
    if not folder.is_dir():
        raise FileNotFoundError(f"This machine does not see {folder}. To resume, all machines need the same --out.")
    found = runs.checkpoints(folder, name)
    return found[-1][1] if found else None


def _stored_record(folder: Path, checkpoint: Path | None) -> RunRecord:
    if record := read_record(folder):
        return record
    if checkpoint is None:
        raise FileNotFoundError(f"{folder} has neither a record nor a checkpoint. Leave --resume out to start anew.")
    start_tensorflow()
    from mrcnn.training.recipe_model import record_from_checkpoint

    return record_from_checkpoint(checkpoint)


def _divide(
    data: Dataset | Paths, validation: Dataset | None, record: RunRecord, say_if_unknown: bool
) -> dict[str, Dataset]:
    """The record's "train" and "val" images. A record without a split gets today's."""
    division = Division(data, validation, **record.data_options())
    is_first = record.split is None
    record.split = record.split or division.names(has_begun=say_if_unknown)
    splits, changes = division.keep_to(record.split)
    how = ", held out as `mrcnn evaluate --split val` does" if division.held_out and not changes else ""
    counts = f"{splits['train'].num_images} training and {splits['val'].num_images} validation images{how}"
    print(f"{counts}. Classes: {', '.join(splits['train'].class_names[1:])}", flush=True)
    if is_first and say_if_unknown:
        changes.append(
            "The run did not store its split, so it is divided as it was when it began, if the images are the same."
        )
    for change in changes:
        warnings.warn(change, stacklevel=3)
    return splits


def _record_provenance(model: "MaskRCNN", record: RunRecord, splits: dict[str, Dataset]) -> list[str]:
    """Tell the checkpoints what trains them, and take the images that do, or did, out of the validation set.

    Returns the notes that belong with the run's scores.
    """
    inherited = model.inner_model.provenance
    earlier = trained_on(inherited, record.weights)
    images = tuple(filter(None, dict.fromkeys([*earlier, *fingerprints(splits["train"])])))
    sides = [max(info.get("height") or 0, info.get("width") or 0) for info in splits["train"].image_info]
    longest = int(max(sides)) if all(sides) else None
    model.inner_model.provenance = Provenance(images, tuple(sorted(record.settings)), longest)
    if record.samples is None:  # A run of an earlier release keeps the images on which its epochs were compared.
        return []
    unseen, seen = without_seen(splits["val"], images)
    if not seen:
        return []
    if unseen is None:
        note = f"The model was trained on {seen} of validation, so these scores are higher than new images would give."
        warnings.warn(note, stacklevel=4)
    else:
        note = f"Validation leaves out {seen}, as this run or its starting weights trained on them."
        print(note, flush=True)
        splits.update(val=unseen, scored=without_seen(splits["scored"], images)[0] or unseen)
    return [note]


def _augmentation(model: "MaskRCNN", record: RunRecord, training: Dataset) -> Sequence[object]:
    """The recipe's augmentation, with the flips that were asked for or else those that suit the classes."""
    if record.mirrors is None and record.flips is None:
        labels = [name for name in model.network.labels if name != "keypoints"]
        record.mirrors = not (reason := recipe.reason_not_to_mirror(training, model.config, labels))
        if reason:
            print(f"Images are not mirrored, as {reason}. --flips horizontal would mirror them.", flush=True)
    return recipe.augmentation(model.config, record.flips or (None if record.mirrors else "none"))


def _train(
    model: "MaskRCNN", record: RunRecord, splits: Mapping[str, Dataset], augmentation: Any, callbacks: Callbacks
) -> None:
    if model.epoch < record.epochs:
        augmentation = _augmentation(model, record, splits["train"]) if augmentation is None else augmentation
        print(f"Augmentation: {textwrap.shorten(str(augmentation), 300)}", flush=True)
        started, rate = time.perf_counter(), model.config.LEARNING_RATE
        model.train(splits["train"], splits["val"], rate, record.epochs, record.layers, augmentation, callbacks)
        # As in matterport's code, `train` counts the epochs that an early stop left out.
        model.epoch = model.training_state.epoch if model.training_state else model.epoch
        print(f"Trained in {time.perf_counter() - started:.0f} s.", flush=True)


def _train_and_score(
    model: "MaskRCNN",
    out: OutputFolder,
    record: RunRecord,
    splits: Mapping[str, Dataset],
    augmentation: Any,
    callbacks: Callbacks,
    unrecorded: Mapping[str, Any],
    notes: Sequence[str],
) -> Run:
    """The first machine's part. The record says "finished" only when all results have been written."""
    import keras

    from mrcnn.training.validation import TrackValidation

    folder, validation = out.path, splits["scored"]
    runs.remove_partial_files(str(folder))
    record.finished_epochs = 0
    if record.least_images_in_an_epoch and record.epochs != recipe.EPOCHS:
        # config.yaml has to give the epochs, which would otherwise be of one pass each.
        record.add_settings({"STEPS_PER_EPOCH": model.config.STEPS_PER_EPOCH})

    def store_arguments(logs: object) -> None:
        write_record(folder, record)
        # Runs from format 1 have no config.yaml, and their record is too short to write one.
        if model.last_good_checkpoint is None or (folder / run_config.CONFIG_FILE).exists():
            with out.writing(run_config.CONFIG_FILE) as path:
                run_config.write_config(path, record, unrecorded)

    # Not sooner, or a mistyped argument that `train` refuses would be stored as the run's.
    recorder = keras.callbacks.LambdaCallback(on_train_begin=store_arguments)
    count = validation.num_images
    tracked = subset(validation, range(0, count, math.ceil(count / _TRACKED_IMAGES) or 1))
    tracker = TrackValidation(model, tracked, out, record)
    _train(model, record, splits, augmentation, [recorder, tracker, *callbacks])

    tracker.catch_up()
    if not (tracker.epochs and model.last_good_checkpoint):
        raise RuntimeError(f"A callback stopped the run in {folder} before an epoch ended, so nothing can be scored.")
    epoch, last = model.epoch, Path(model.last_good_checkpoint)
    best, best_epoch, detector = folder / runs.BEST_FILE, tracker.best["epoch"], tracker.detector_for(last)
    metrics = best_metrics = evaluate.score_with_pictures(detector, validation, out, title=last.name, notes=notes)
    last_settings = best_settings = detection_settings(detector, validation, metrics, record.settings)
    if best_epoch != epoch:
        best_metrics = evaluate.score(detector := tracker.detector_for(best), validation, notes=notes)[0]
        best_settings = detection_settings(detector, validation, best_metrics, record.settings)
    # A run that began without that file may have been given a threshold, of which only its checkpoints know.
    if (folder / run_config.CONFIG_FILE).exists():
        store_settings(last, last_settings)
        store_settings(best, best_settings, out)
    run = Run(folder, last, metrics, best_epoch, best_metrics)
    results.write_run(out, run, epoch)
    record.finished_epochs = max(model.epoch, record.epochs)
    write_record(folder, record)
    return run


@contextlib.contextmanager
def _claimed_results(folder: Path) -> Iterator[OutputFolder]:
    """Claim a run's results, and refuse to go on if that would replace one that somebody has changed."""
    # An earlier release's copies are recognised only while their run has no manifest, so their folder comes first.
    with OutputFolder(folder.parent, "train").claimed(SECONDS_TO_WAIT):
        pass
    with OutputFolder(folder, "train", "start a new run without --resume").claimed() as out:
        out.check(
            [*results.SCORE_FILES, results.CURVES_FILE, results.RESULT_FILE, runs.BEST_FILE, run_config.CONFIG_FILE]
        )
        yield out
