"""`mrcnn.train`: fine-tuning by the recipe, in a run that survives being stopped at any moment.

    data -> recipe.choose -> Config -> Trainer -> RunFolder -> Run

TensorFlow is imported late, so that the run has its folder, its record and its lock from the first second.
"""

import contextlib
import copy
import dataclasses
import gc
import math
import os
import textwrap
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from mrcnn.arguments import FilePath, check_counts, check_setting_names
from mrcnn.config import Config
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.loading import PATHS, Paths
from mrcnn.datasets.splits.fingerprints import fingerprints
from mrcnn.datasets.splits.stored import RunSplit
from mrcnn.inference.loading import gpus_for
from mrcnn.inference.provenance import trained_on, without_seen
from mrcnn.outlining.datasets import for_training
from mrcnn.startup import start_tensorflow
from mrcnn.training import recipe, resuming, run_config
from mrcnn.training.cross_validation import cross_validate
from mrcnn.training.folder import RunFolder
from mrcnn.training.results import FOLDS_FOLDER, Run
from mrcnn.training.run_record import OF_THE_MACHINE, RunRecord
from mrcnn.training.tuning import trials_for
from mrcnn.weights.h5 import read_training_state
from mrcnn.weights.sources import is_local, open_weights
from mrcnn.weights.stored import Provenance

if TYPE_CHECKING:
    import keras

    from mrcnn.network.distribute.replicas import Replicas
    from mrcnn.network.model import NetworkModel
    from mrcnn.training.trainer import Trainer

Callbacks = Sequence["keras.callbacks.Callback"]
# On GPUs, an epoch of a small dataset is over sooner than the checkpoint and the scoring that follow it.
_PAUSE_SHARE_ON_GPUS = 0.05
_SHARED_WITH_FOLDS = (
    *("model", "weights", "size", "seed", "layers", "flips"),
    *("epochs", "patience", "batch_size", "least_images_in_an_epoch"),
)


@dataclasses.dataclass(frozen=True)
class _Call:
    """The arguments of one call of `train`.

    Attributes:
        arguments: those that the run's record holds, as far as they were given.
        settings: the Config settings that were given.
        defaults: the recipe's defaults for a new run, in place of today's.
    """

    data: Dataset | Paths
    resume: bool
    arguments: Mapping[str, object]
    settings: Mapping[str, Any]
    validation: Dataset | None = None
    out: FilePath = "runs/train"
    replicas: int = 1
    device: str | None = None
    augmentation: object = None
    callbacks: Callbacks = ()
    defaults: recipe.Defaults | None = None

    @property
    def devices(self) -> dict[str, Any]:
        """GPU_COUNT and DEVICE. A setting wins over the argument that stands for it."""
        usual = {"GPU_COUNT": self.replicas, "DEVICE": self.device or Config().DEVICE}
        return {name: self.settings.get(name, value) for name, value in usual.items()}

    @property
    def replica_count(self) -> int:
        return max(self.devices["GPU_COUNT"], 1)

    @property
    def passed(self) -> set[str]:
        """The names of the settings and the Python objects that were given."""
        return {*self.settings, *(() if self.augmentation is None else ("augmentation",))}

    def unrecorded(self) -> dict[str, object]:
        """Return the arguments that config.yaml needs and the run's record does not hold."""
        objects = {"data": self.data, "validation": self.validation, "augmentation": self.augmentation}
        devices = {"device": self.settings.get("DEVICE", self.device), "replicas": self.replica_count}
        return objects | {"callbacks": self.callbacks or None} | devices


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
    folds: int | None = None,
    layers: str | None = None,
    flips: str | None = None,
    seed: int | None = None,
    replicas: int | Literal["all"] | None = None,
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
    Objects that have only a box are outlined by SAM before training, unless you give USE_MASKS=False.

    Args:
        data: a path that `datasets.load` opens, a list of such paths, or a prepared Dataset.
        validation: goes with a Dataset. Without it, a fifth of `data` is held out.
        config: a run's config.yaml, to repeat that run, or any YAML file of these arguments and settings.
        out: the folder in which the run gets its own; "runs/train" by default.
        resume: continue the latest run in `out`, or start one if there is none. A finished run is left as it is.
        model: a preset in place of `weights`: "tiny", for small machines, "fast" (the default) or "accurate", which
            also tries merging several sizes and SAM's outlines, and keeps those that raise the AP.
        weights: a checkpoint, a foreign file or a name such as "coco", to start from. "none" trains all layers from
            scratch, and is the default for a BACKBONE that is a function. The data's classes that the weights know by
            name keep their outputs and their order, and new ones follow.
        size: the images' long side, in pixels. By default the scale for training is chosen from the objects' sizes,
            and the one for detection by its AP.
        epochs: counted from the start of the run. By default 12, each of which repeats a small dataset.
        patience: stop once the validation AP has not risen for this many epochs.
        folds: after the run, train this many more models, each without one part of the images, and score that part
            with it. The result's `cross_validation` has the scores of all parts together.
        layers: "heads", "3+" (the default), "4+", "5+", "all", or a regular expression for whole layer names.
        flips: "none", "horizontal", "vertical" or "both". By default images are mirrored horizontally, unless that
            would turn one class into another.
        seed: fixes the start and the data's order; 0 by default.
        replicas: the number of this machine's devices to train on, or "all" for every GPU; 1 by default.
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
    arguments |= {"folds": folds, "class_attribute": class_attribute, "label_values": label_values}
    arguments |= {"masks": masks, "run_order": run_order, "stack": stack, "unlabelled": unlabelled}
    arguments |= {"patience": patience, "flips": flips, "augmentation": augmentation, "callbacks": callbacks}
    given = {name: value for name, value in arguments.items() if value is not None} | settings
    if config is not None:
        given = run_config.completed(given, config)
    if "model" in given:
        given["weights"] = _weights_of_preset(given["model"], given)
    elif "weights" in given:  # A resumed run without a checkpoint starts from these, and forgets any preset.
        given["model"] = None
    if "data" not in given:
        raise ValueError(f"There is no data to train on. Give a dataset, or a run's {run_config.CONFIG_FILE}.")
    if given.get("replicas") == "all":
        given["replicas"] = max(gpus_for(given.get("DEVICE", given.get("device"))), 1)
    check_counts(**{name: given.get(name) for name in ("size", "epochs", "patience", "replicas")})
    if "folds" in given and (not isinstance(given["folds"], int | np.integer) or given["folds"] < 2):
        raise ValueError(f"folds: expected a whole number, 2 or more, received {given['folds']!r}. 5 is usual.")
    if flips not in (None, *recipe.FLIPS):
        raise ValueError(f"flips: expected one of {', '.join(recipe.FLIPS)}, received {flips!r}.")
    if flips is not None and augmentation is not None:
        raise ValueError("flips= changes the recipe's augmentation, which augmentation= replaces. Give one of them.")
    given = {name: value.item() if isinstance(value, np.generic) else value for name, value in given.items()}
    settings = {name: given.pop(name) for name in list(given) if name.isupper()}
    if "weights" in given:
        given["weights"] = _lasting_name(given["weights"])
    recorded = {name: given.pop(name) for name in RunRecord.__struct_fields__ if name in given}
    return _fine_tune(_Call(resume=resume, arguments=recorded, settings=settings, **given))


def _fine_tune(call: _Call) -> Run:
    name = (call.settings.get("NAME", recipe.FINE_TUNING["NAME"]) or "model").lower()
    first_record, cluster = _amended(_new_record(call), call), _join_cluster(call)
    with RunFolder.open(Path(call.out).expanduser(), name, first_record, call.resume, cluster) as folder:
        earlier = first_record if folder.is_new else folder.read_record()
        record = _amended(earlier, call)
        checkpoint = None if folder.is_new else folder.last_checkpoint()
        finished = resuming.is_finished(folder, checkpoint, earlier, record)

        run_split = RunSplit(call.data, call.validation, **record.data_options())
        splits = _divide(run_split, record, has_begun=checkpoint is not None)
        if record.folds and cluster:
            raise ValueError("Cross-validation runs on one machine. Leave --folds out, or start a single task.")
        if record.folds and record.split and len(record.fold_splits) != record.folds:
            record.fold_splits = run_split.fold_names(record.split, record.folds)
        resuming.check_data(folder, checkpoint, record, splits, finished, is_generated=not isinstance(call.data, PATHS))
        if call.resume:
            resuming.say_what_resumes(folder, checkpoint, finished)
        if finished:
            resuming.warn_of_unused(earlier, record, finished=True)
            run = folder.read_results()
            if not record.folds or (run.cross_validation and len(run.cross_validation.fold_thresholds) == record.folds):
                return run
            # The folds have to train as the run did, so only its own arguments count.
            earlier.folds, earlier.fold_splits = record.folds, record.fold_splits
            resuming.check_objects(folder, earlier, call.passed)
            if "augmentation" not in earlier.python_objects:
                call = dataclasses.replace(call, augmentation=None)
            with folder.claiming_results():
                folder.write_record(earlier)
                if folder.has_config():
                    folder.write_config(earlier, call.unrecorded())
                return _with_folds(run, folder, earlier, run_split, call)
        if earlier.split is None and checkpoint is None:
            record.samples = resuming.samples_of(splits)
        resuming.take_over(folder, checkpoint, earlier, record, call.passed, call.settings)

        is_chief = cluster is None or cluster.is_chief
        with folder.claiming_results() if is_chief else contextlib.nullcontext():
            if not cluster:
                _mention_idle_gpus(call)
            data = recipe.RunData(splits["train"], splits["val"], scored=splits["val"])
            settings, machines = {**call.settings, **call.devices}, cluster.machines if cluster else 1
            trainer = make_trainer(folder, checkpoint, record, data, settings, machines)
            notes = _record_provenance(trainer.model, record, data)
            if is_chief:
                run = _train_and_score(trainer, record, data, call, notes)
            else:
                _train(trainer, record, data, call.augmentation, call.callbacks)
                run = Run(Path(folder.path), Path(folder.last_good_checkpoint or folder.path))
            replicas = trainer.model.replicas
            if record.folds:
                del trainer
                run = _with_folds(run, folder, record, run_split, call)
    # A scheduler may kill a job's other tasks soon after one has ended, and the first machine has still to score.
    replicas.wait_for_all_machines()
    return run


def _with_folds(run: Run, folder: RunFolder, record: RunRecord, run_split: RunSplit, call: _Call) -> Run:
    """Cross-validate the finished `run`. Each fold is a run of its own with the same arguments, and resumes as one."""
    arguments = {name: getattr(record, name) for name in _SHARED_WITH_FOLDS}
    objects = {name: value for name, value in call.settings.items() if name in record.python_objects}
    of_machine = {name: value for name, value in call.settings.items() if name in OF_THE_MACHINE}
    settings, defaults = record.config_settings() | objects | of_machine, record.recipe.defaults

    def train_fold(images: Dataset, out: Path) -> Path:
        gc.collect()  # Keras models are full of reference cycles, so the network before this one is still in memory.
        fold = _Call(images, True, arguments, settings, None, out, call.replicas, call.device, defaults=defaults)
        return _fine_tune(dataclasses.replace(fold, augmentation=call.augmentation, callbacks=call.callbacks)).best

    folds = [run_split.keep_to(split)[0] for split in record.fold_splits]
    scores = cross_validate(folds, train_fold, folder.file(FOLDS_FOLDER), objects | {"DEVICE": call.devices["DEVICE"]})
    folder.store_results(run := dataclasses.replace(run, cross_validation=scores))
    return run


def make_trainer(
    folder: RunFolder,
    checkpoint: Path | None,
    record: RunRecord,
    data: recipe.RunData,
    settings: Mapping[str, Any],
    machines: int = 1,
) -> "Trainer":
    """Apply the recipe, and build the run's network with the weights of `checkpoint` or else the starting ones.

    `settings` have GPU_COUNT and DEVICE, and win over the record's. The record gets the recipe and the batch.
    """
    from mrcnn.training.starting_weights import load_starting_weights, open_starting_weights
    from mrcnn.training.trainer import Trainer, network_for_training

    count, asked = max(settings["GPU_COUNT"], 1), {**record.config_settings(), **settings}
    if record.batch_size:
        asked.setdefault("IMAGES_PER_GPU", math.ceil(record.batch_size / count))
    request = recipe.Request(
        asked,
        size=record.size,
        epochs=record.epochs,
        seed=record.seed,
        flips=record.flips,
        least_images=record.least_images_in_an_epoch,
        has_augmentation="augmentation" in record.python_objects,
        machines=machines,
        on_gpus=bool(settings["GPU_COUNT"] and gpus_for(settings["DEVICE"])),
    )
    defaults = record.recipe.defaults
    weights = open_weights(checkpoint) if checkpoint else open_starting_weights(record.weights, asked, defaults)
    config, record.recipe = recipe.choose(data, weights, request, record.recipe, resumes=checkpoint is not None)
    record.batch_size = record.batch_size or config.IMAGES_PER_GPU * count

    model = network_for_training(config)
    if checkpoint:
        report = model.assign(weights, None)
        folder.choose(folder.name, str(checkpoint))
        folder.last_good_checkpoint = str(checkpoint)
        # The optimizer's state is of no use if new settings have added layers.
        if not report.left_random and (saved := read_training_state(checkpoint)):
            folder.restore(saved)
    else:
        load_starting_weights(model, weights, list(data.train.class_names))
    if not record.flips:
        recipe.allow_for_own_labels(record.recipe, [name for name in model.network.labels if name != "keypoints"])
    return Trainer(model, config, folder)


def _train_and_score(
    trainer: "Trainer", record: RunRecord, data: recipe.RunData, call: _Call, notes: Sequence[str]
) -> Run:
    """Do the first machine's part. The record says that the run is finished only when all results are written."""
    import keras

    from mrcnn.training.validation import Validation

    folder, record.finished_epochs = trainer.folder, 0
    if record.least_images_in_an_epoch and record.epochs != recipe.EPOCHS:
        # config.yaml has to give the epochs, and a run that is given epochs makes only one pass in each.
        record.add_settings({"STEPS_PER_EPOCH": trainer.config.STEPS_PER_EPOCH})

    def store_arguments(logs: object) -> None:
        folder.write_record(record)
        folder.write_config(record, call.unrecorded())

    # The record waits until training begins, or an argument that the Trainer refuses would be stored as the run's.
    recorder = keras.callbacks.LambdaCallback(on_train_begin=store_arguments)
    validation = Validation(trainer.model, data.scored, folder, record.patience)
    needs_every_epoch = call.callbacks or record.patience or "KEEP_CHECKPOINTS" in record.settings
    if trainer.model.network.target == "gpu" and not needs_every_epoch:
        trainer.pause_share = _PAUSE_SHARE_ON_GPUS
    _train(trainer, record, data, call.augmentation, [recorder, validation, *call.callbacks])
    folder.write_record(record)  # A run that only had to be scored has not written it yet.
    run = validation.finish(record.settings, trials_for(record), data.train, notes)
    folder.write_results(run)
    record.finished_epochs = max(folder.epoch, record.epochs)
    folder.write_record(record)
    return run


def _train(
    trainer: "Trainer", record: RunRecord, data: recipe.RunData, augmentation: object, callbacks: Callbacks
) -> None:
    if trainer.folder.epoch < record.epochs:
        if augmentation is None:
            augmentation = recipe.augmentation(trainer.config, record.recipe.augmentation, record.flips)
        training, validation = data.train, data.val
        if record.recipe.defaults.outlines_boxes and trainer.config.USE_MASKS:
            training, validation = for_training(training, validation, trainer.config, trainer.model.replicas)
        print(f"Augmentation: {textwrap.shorten(str(augmentation), 300)}", flush=True)
        started = time.perf_counter()
        trainer.train(training, validation, record.epochs, record.layers, augmentation, callbacks)
        print(f"Trained in {time.perf_counter() - started:.0f} s.", flush=True)


def _weights_of_preset(model: object, given: Mapping[str, object]) -> str:
    if not isinstance(model, str) or model not in recipe.MODELS:
        raise ValueError(
            f"Expected one of {', '.join(map(repr, recipe.MODELS))} as the model, received {model!r}. "
            "Give a checkpoint or another name as the weights."
        )
    if given.keys() & {"weights", "BACKBONE"}:
        raise ValueError(f"The model {model!r} has its own weights and BACKBONE. Give either the model or those.")
    return recipe.MODELS[model]


def _lasting_name(weights: FilePath) -> str:
    """Make a file's path absolute, since the run may be resumed from another folder."""
    name = os.path.expanduser(weights)
    return os.path.abspath(name) if is_local(name) else name


def _new_record(call: _Call) -> RunRecord:
    """Return the record of a new run, with today's defaults for all arguments."""
    record = RunRecord(
        size=None,
        layers=recipe.LAYERS,
        epochs=recipe.EPOCHS,
        batch_size=None,
        least_images_in_an_epoch=0 if "epochs" in call.arguments else recipe.LEAST_IMAGES_IN_AN_EPOCH,
        recipe=recipe.Recipe(defaults=call.defaults or recipe.DEFAULTS),
    )
    default_weights = recipe.NO_WEIGHTS if callable(call.settings.get("BACKBONE")) else None
    if call.arguments.get("weights", default_weights) == recipe.NO_WEIGHTS:
        record.weights, record.layers = recipe.NO_WEIGHTS, "all"
    return record


def _amended(record: RunRecord, call: _Call) -> RunRecord:
    """Return a copy of `record` with the arguments and settings that this call gave."""
    record = copy.copy(record)
    record.settings, record.recipe = dict(record.settings), copy.copy(record.recipe)
    for name, value in call.arguments.items():
        setattr(record, name, value)
    record.add_settings(call.settings)
    if "IMAGES_PER_GPU" in call.settings:
        record.batch_size = call.settings["IMAGES_PER_GPU"] * call.replica_count
    if call.augmentation is not None:
        record.python_objects = sorted({*record.python_objects, "augmentation"})
        record.recipe.augmentation = None
    return record


def _join_cluster(call: _Call) -> "Replicas | None":
    """Join the cluster that the environment describes, and return its replicas, or None on a single machine."""
    if not os.environ.get("TF_CONFIG") and os.environ.get("SLURM_STEP_NUM_TASKS", "1") == "1":
        return None
    start_tensorflow()
    from mrcnn.network.distribute.cluster import find_cluster, training_replicas

    config = Config()
    vars(config).update(call.settings, **call.devices)
    if not find_cluster():
        return None
    # Tasks that share a machine see each other's GPUs.
    if os.environ.get("SLURM_STEP_NUM_TASKS") == os.environ.get("SLURM_STEP_NUM_NODES"):
        _mention_idle_gpus(call)
    return training_replicas(config)


def _mention_idle_gpus(call: _Call) -> None:
    """Call this before a model has claimed its GPUs, which hides the others."""
    if (gpus := gpus_for(call.devices["DEVICE"])) > call.replica_count:
        print(f"Using {call.replica_count} of {gpus} GPUs. --replicas all takes every one.", flush=True)


def _divide(run_split: RunSplit, record: RunRecord, has_begun: bool) -> dict[str, Dataset]:
    """Return the record's "train" and "val" images. A record without a split gets one."""
    is_first = record.split is None
    record.split = record.split or run_split.names(has_begun=has_begun)
    splits, changes = run_split.keep_to(record.split)
    how = ", held out as `mrcnn evaluate --split val` does" if run_split.held_out and not changes else ""
    counts = f"{splits['train'].num_images} training and {splits['val'].num_images} validation images{how}"
    print(f"{counts}. Classes: {', '.join(splits['train'].class_names[1:])}", flush=True)
    if is_first and has_begun:
        changes.append(
            "The run did not store its split, so it is divided as it was when it began, if the images are the same."
        )
    for change in changes:
        warnings.warn(change, stacklevel=4)
    return splits


def _record_provenance(model: "NetworkModel", record: RunRecord, data: recipe.RunData) -> list[str]:
    """Have the checkpoints list the images that trained them, and take those images out of the validation set.

    Returns the notes that belong with the run's scores.
    """
    earlier = trained_on(model.provenance, record.weights)
    images = tuple(filter(None, dict.fromkeys([*earlier, *fingerprints(data.train)])))
    sides = [max(info.get("height") or 0, info.get("width") or 0) for info in data.train.image_info]
    longest = int(max(sides)) if all(sides) else None
    model.provenance = Provenance(images, tuple(sorted(record.settings)), longest)
    if record.samples is None:  # A run of an earlier release keeps the images on which its epochs were compared.
        return []
    unseen, seen = without_seen(data.val, images)
    if not seen:
        return []
    if unseen is None:
        note = f"The model was trained on {seen} of validation, so these scores are higher than new images would give."
        warnings.warn(note, stacklevel=4)
    else:
        note = f"Validation leaves out {seen}, as this run or its starting weights trained on them."
        print(note, flush=True)
        data.val, data.scored = unseen, without_seen(data.scored, images)[0] or unseen
    return [note]
