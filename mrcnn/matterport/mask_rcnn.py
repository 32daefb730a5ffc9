"""MaskRCNN: matterport's class, over the network, the Trainer and the detector."""

import os
import re
import threading
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mrcnn.config import Config, validate
from mrcnn.conventions import conventions_of
from mrcnn.inference import predictor
from mrcnn.inference.counting import Counting
from mrcnn.inference.detector import Detections, Detector, Molded
from mrcnn.inference.export.writing import check_request, export_config, input_type_for, write_export
from mrcnn.inference.oversize import OversizeWatch
from mrcnn.inference.predictor import Predictor
from mrcnn.inference.unmolding import unmolder_for
from mrcnn.io.pixels.settings import scaling_of
from mrcnn.keypoint_layout import KeypointLayout, layout_of
from mrcnn.loader.contract import check_finite
from mrcnn.loader.placement import tile_side
from mrcnn.matterport import fit, inspection
from mrcnn.matterport.inspection import log
from mrcnn.matterport.keras_model import KerasModel, build_keras_model
from mrcnn.matterport.parallel_model import ParallelModel
from mrcnn.matterport.replacements import refuse_replaced_functions
from mrcnn.network.backbones.declaration import layers_from_stage
from mrcnn.network.distribute.cluster import training_replicas
from mrcnn.network.distribute.replicas import Replicas, local_replicas
from mrcnn.network.model import FilePath
from mrcnn.network.pretrained import imagenet_weights_for
from mrcnn.network.pyramid import normalised_anchors
from mrcnn.network.rcnn import RCNN
from mrcnn.network.variables import copy_weights, flat_variables, leaf_layers, top_layers
from mrcnn.structures.anchors import image_anchors
from mrcnn.structures.patches import check_form, in_form
from mrcnn.training import runs
from mrcnn.training.folder import OfRunFolder, RunFolder, Saving
from mrcnn.training.keras_optimizers import keras_optimizer
from mrcnn.training.optimizers import Schedule
from mrcnn.training.state import TrainingState
from mrcnn.training.trainer import Trainer
from mrcnn.weights.h5 import read_training_state
from mrcnn.weights.inferred_config import with_background
from mrcnn.weights.matching import LoadReport, abbreviate
from mrcnn.weights.sources import open_weights
from mrcnn.weights.stored import HEAD_LAYERS, StoredWeights
from mrcnn.weights.stored_config import config_of, warn_of_other_scaling

LAYER_GROUPS = {"heads": HEAD_LAYERS, **{f"{n}+": f"(res|bn)[{n}-5].*|{HEAD_LAYERS}" for n in (3, 4, 5)}, "all": ".*"}

_UNTRAINED = (
    "No weights have been loaded, so this model's are random and its detections mean nothing. "
    "Call load_weights first, or open a checkpoint with MaskRCNN.from_checkpoint."
)
_INSTEAD_OF_BUILD = (
    "To change the network, register a part and name it in the Config, as with EXTRA_HEADS or MASK_HEAD. "
    'See "Extending the network" in the manual.'
)


class MaskRCNN:
    """A Mask R-CNN for one purpose.

    Args:
        mode: "training" or "inference".
        config: an instance of a Config subclass.
        model_dir: where run folders, with checkpoints and TensorBoard logs, are made and looked for.

    Attributes:
        class_names: those of the training set or of the loaded checkpoint, the background first, if known.
        counting: None gives matterport's results. `mrcnn.load` sets it, so that no limit of ours cuts a count.
        given_settings: the names of the settings that were passed to `from_checkpoint`; None for a user's own Config.
    """

    counting: Counting | None = None
    given_settings: tuple[str, ...] | None = None
    class_names: list[str] | None = None
    training_state: TrainingState | None = None
    model_dir = OfRunFolder[str]("model_dir")
    log_dir = OfRunFolder[str]("path")
    checkpoint_path = OfRunFolder[str]("checkpoint_path")
    epoch = OfRunFolder[int]("epoch")
    last_good_checkpoint = OfRunFolder[str | None]("last_good_checkpoint")

    def __init__(self, mode: str, config: Config, model_dir: FilePath | None) -> None:
        self.mode = mode
        self.config = config
        self.run_folder = RunFolder(os.fspath(model_dir) if model_dir is not None else "logs", runs.run_name(config))
        self._predictor: Predictor | None = None
        self._warned: set[str] = set()
        self._oversize = OversizeWatch()
        self._predictor_lock = threading.Lock()
        self.set_log_dir()
        self.keras_model = self.build(mode=mode, config=config)
        if mode == "training":
            self.keras_model.fit = self.keras_model.fit_generator = self._fit_generator

    @classmethod
    def from_checkpoint(
        cls,
        path: FilePath,
        mode: str = "inference",
        model_dir: FilePath | None = None,
        *,
        class_names: Sequence[str] | None = None,
        **settings: Any,
    ) -> "MaskRCNN":
        """Rebuild a model from the config in a checkpoint, changed by `settings` such as GPU_COUNT=2, and load it.

        For a file without a config, as matterport's code writes, it reads what the weights' shapes tell and prints
        what it assumed. `class_names`, with or without the background first, replace any that the file has.
        `model_dir` defaults to the one that holds the checkpoint's run folder, or else to the file's own folder.
        """
        stored = open_weights(path)
        if model_dir is None:
            model_dir = os.path.dirname(os.path.abspath(path))
            model_dir = os.path.dirname(model_dir) if runs.parse_checkpoint_path(os.path.abspath(path)) else model_dir
        defaults = {"IMAGES_PER_GPU": 1, "PRECISION": "float32"} if mode == "inference" else {}
        if mode == "inference" and (stored.config or {}).get("IMAGE_RESIZE_MODE") == "crop":
            defaults["IMAGE_RESIZE_MODE"] = "pad64"
        config = config_of(stored, defaults | settings)
        if class_names is not None:
            stored.class_names = with_background(class_names, config.NUM_CLASSES, stored.source)
        model = cls(mode, config, model_dir)
        model.given_settings = tuple(settings)
        model._load(stored, path, None)
        return model

    @property
    def inner_model(self) -> KerasModel:
        """`keras_model`, without the ParallelModel around it where there are several replicas."""
        model = getattr(self.keras_model, "inner_model", self.keras_model)
        if not isinstance(model, KerasModel) or not hasattr(model, "network"):
            raise TypeError(
                "keras_model is not the one that MaskRCNN.build made, and training and detection cannot run another "
                f"Keras graph. {_INSTEAD_OF_BUILD}"
            )
        return model

    @property
    def network(self) -> RCNN:
        """The forward pass that trains, detects and is exported. It shares its layers with `keras_model`."""
        return self.inner_model.network

    @property
    def replicas(self) -> Replicas:
        return self.inner_model.replicas

    @property
    def keypoint_layout(self) -> KeypointLayout | None:
        """The keypoints' names, flip pairs, skeleton and sigmas, by number; None without keypoints."""
        return layout_of(self.config)

    def known_class_names(self) -> list[str]:
        """`class_names` or, where they are not known, the class ids as text."""
        return self.class_names or ["BG", *map(str, range(1, self.config.NUM_CLASSES))]

    def build(self, mode: str, config: Config) -> Any:
        """Return a new Keras model for `mode`, inside a ParallelModel if there are several replicas."""
        if mode not in ("training", "inference"):
            raise ValueError(f"Expected the mode 'training' or 'inference', received {mode!r}.")
        validate(config)
        scaling_of(config)  # refuses one that cannot work
        refuse_replaced_functions(mode)
        if not tf.executing_eagerly():
            raise RuntimeError(
                "MaskRCNN cannot be built in TensorFlow 1's graph mode. Delete disable_eager_execution() or "
                "disable_v2_behavior(), and build it outside `with graph.as_default()` and `with Session()`."
            )
        replicas = training_replicas(config) if mode == "training" else local_replicas(config.GPU_COUNT, config.DEVICE)
        model = build_keras_model(mode, config, replicas)
        return model if replicas.count == 1 else ParallelModel(model, len(replicas.devices), replicas=replicas)

    # Weights and runs

    def find_last(self) -> str:
        """The path of the latest checkpoint of the latest run with this NAME. Raises FileNotFoundError if none."""
        return runs.last_checkpoint(self.model_dir, runs.run_name(self.config))

    def load_weights(
        self, filepath: FilePath, by_name: bool = False, exclude: Sequence[str] | None = None
    ) -> LoadReport:
        """Load a .h5, PyTorch or Detectron file, or a name like "timm/resnet18.a1_in1k". Prints and returns a report.

        Weights are always matched by name, whatever `by_name` says. `exclude` names layers to leave as they are.
        A checkpoint in a run folder makes `train` continue that run.
        """
        stored = self.inner_model.open_weights(filepath)
        warn_of_other_scaling(stored, self.config)
        return self._load(stored, filepath, exclude)

    def _load(self, stored: StoredWeights, filepath: FilePath, exclude: Sequence[str] | None) -> LoadReport:
        path = os.path.abspath(filepath) if os.path.exists(filepath) else os.fspath(filepath)
        same_name = (stored.config or {}).get("NAME", ...) == self.config.NAME
        saved = read_training_state(path) if same_name and self.mode == "training" else None
        if saved and not runs.parse_checkpoint_path(path):
            log("This checkpoint is not in its run folder under its own name, so train() starts a new run at epoch 0.")
            saved = None
        report = self.inner_model.assign(stored, exclude)
        self.class_names = list(self.inner_model.class_names or ()) or self.class_names
        self.set_log_dir(path)
        self.last_good_checkpoint = os.fspath(filepath)
        if saved and not report.left_random:
            self.training_state = TrainingState.from_stored(*saved)
            self.epoch = self.training_state.epoch
        return report

    def get_imagenet_weights(self) -> str:
        """Download the backbone's ImageNet weights if they are not cached, and return their path."""
        return imagenet_weights_for(self.config)

    def set_log_dir(self, model_path: FilePath | None = None) -> None:
        """Start a new run, or take the folder and epoch of the checkpoint `model_path` if it lies in a run folder."""
        checkpoint = os.fspath(model_path) if model_path else None
        self.run_folder.choose(runs.run_name(self.config), checkpoint)
        self.training_state = None

    def claim_run_folder(self) -> None:
        """Give a new run a folder of its own, the same on every machine. Paths that the user has set stay."""
        self.run_folder.claim(runs.run_name(self.config), self.replicas)

    def checkpoint_for(self, epoch: int) -> str:
        """`checkpoint_path` with the epoch filled in. Other braces in it are part of a folder's name."""
        return self.run_folder.checkpoint_for(epoch)

    # Training

    def compile(self, learning_rate: float | Schedule, momentum: float) -> None:
        """Set `keras_model.optimizer`, whose learning rate and momentum each step reads."""
        optimizer = keras_optimizer(self.config.OPTIMIZER, learning_rate, momentum)
        self.keras_model.optimizer = self.inner_model.optimizer = optimizer

    def set_trainable(self, layer_regex: str, keras_model: Any = None, indent: int = 0, verbose: int = 1) -> None:
        """Train the layers whose whole name matches `layer_regex`, and freeze the others."""
        model = self.inner_model if keras_model is None else getattr(keras_model, "inner_model", keras_model)
        # A frozen model hides its layers' weights, whatever they say.
        model.trainable = True
        layers = [layer for layer in leaf_layers(model) if layer.weights]
        for layer in layers:
            layer.trainable = bool(re.fullmatch(layer_regex, layer.name))
        if verbose:
            names = [layer.name for layer in layers if layer.trainable]
            log(f"{' ' * indent}Training {len(names)} of {len(layers)} layers: {abbreviate(names)}")

    def train(
        self,
        train_dataset: Any,
        val_dataset: Any,
        learning_rate: float | Schedule,
        epochs: int,
        layers: str,
        augmentation: Any = None,
        custom_callbacks: Sequence[Any] | None = None,
        no_augmentation_sources: Sequence[str] | None = None,
    ) -> None:
        """Train until `epochs` epochs are complete, those of earlier calls and of a resumed run included.

        Args:
            train_dataset, val_dataset: prepared Datasets. With None for the second, nothing is validated.
            learning_rate: a number, or a Keras schedule, whose steps count from this stage's first.
            layers: "heads", "3+", "4+", "5+", "all", or a regular expression for whole layer names.
            augmentation: see docs/augmentation.md.
            custom_callbacks: Keras callbacks. An epoch's checkpoint is on disk before their `on_epoch_end`.
            no_augmentation_sources: the sources whose images are not augmented.
        """
        self._require_mode("training", "train")
        self.set_trainable(self._layer_regex(layers))
        if not self.inner_model.trainable_weights:
            raise ValueError(
                f"layers={layers!r} matches no layer. Use {', '.join(LAYER_GROUPS)} or a regular expression."
            )
        self.compile(learning_rate, self.config.LEARNING_MOMENTUM)
        options = {"augmentation": augmentation, "no_augmentation_sources": no_augmentation_sources}
        self._fit(self.config, (train_dataset, val_dataset), epochs, custom_callbacks or (), **options)

    def trainer(self, config: Config, state: TrainingState) -> Trainer:
        """A Trainer of the compiled model, which saves to this run's folder."""
        model = self.inner_model

        def write(path: str, state: TrainingState) -> None:
            model.write(path, state.to_stored())

        saving = Saving(self.run_folder, self.claim_run_folder, self.checkpoint_for, write)
        return Trainer(self.keras_model, model.network, model.replicas, config, state, saving)

    def _fit(
        self, config: Config, datasets: Sequence[Any], epochs: int, callbacks: Sequence[Any], **options: Any
    ) -> None:
        network, replicas = self.network, self.replicas
        refuse_replaced_functions("training")
        if type(self).build is not MaskRCNN.build:
            warnings.warn(
                f"{type(self).__name__} overrides build(). Training uses that model's layers and weights, but not its "
                f"Keras graph, so outputs and losses that are added there have no effect. {_INSTEAD_OF_BUILD}",
                stacklevel=3,
            )
        by_role = fit.checked_datasets(network, replicas, config, datasets, options.get("augmentation"))
        self.inner_model.settings = config
        if epochs <= self.epoch:
            warnings.warn(
                f"Nothing to train: epochs={epochs} counts from the start, and the run has completed {self.epoch}. "
                f"For {epochs} more, pass epochs={self.epoch + epochs}.",
                stacklevel=3,
            )
            return
        self.class_names = self.inner_model.class_names = [str(name) for name in datasets[0].class_names]
        state = self.training_state = fit.state_to_continue(self.training_state, self.epoch, config, replicas)
        sources = fit.example_sources(network, config, by_role, state.seed, replicas.machines, **options)
        self.trainer(config, state).fit(sources["training"], sources.get("validation"), epochs, callbacks)
        self.epoch = max(self.epoch, epochs)

    def _fit_generator(self, *args: Any, **kwargs: Any) -> keras.callbacks.History | None:
        """`keras_model.fit`, for subclasses with a `train` of their own."""
        call = fit.read_fit_call(self.config, *args, **kwargs)
        if getattr(self.keras_model, "optimizer", None) is None:
            raise ValueError("The model has no optimizer yet. Call MaskRCNN.compile(learning_rate, momentum) first.")
        self.epoch = call.initial_epoch
        self._fit(call.config, call.datasets, call.epochs, call.callbacks, **call.options)
        return getattr(self.keras_model, "history", None)

    def _layer_regex(self, layers: str) -> str:
        """A stage is known by the backbone's graph, whatever its layers are called."""
        if layers not in ("3+", "4+", "5+"):
            return LAYER_GROUPS.get(layers, layers)
        names = layers_from_stage(self.network.pyramid.image, self.network.pyramid.stages, int(layers[0]))
        return "|".join([LAYER_GROUPS[layers], *map(re.escape, sorted(names))])

    def _require_mode(self, mode: str, method: str) -> None:
        if self.mode != mode:
            raise ModeError(f"{method}() needs a model built with mode={mode!r}, and this one is for {self.mode}.")

    # Detection

    def mold_inputs(self, images: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Scale, resize and subtract the mean. Returns images [N, H, W, C], metas, and pixel windows [N, 4]."""
        return predictor.mold_inputs(images, self.config)

    def unmold_detections(
        self, detections: np.ndarray, mrcnn_mask: np.ndarray, original_image_shape: Any, image_shape: Any, window: Any
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """From one image's network outputs to pixel boxes [N, 4], class ids [N], scores [N] and masks [H, W, N]."""
        found = unmolder_for(conventions_of(self.network.config))(detections, original_image_shape, image_shape, window)
        placed = found.masks(mrcnn_mask[found.rows, :, :, found.class_ids])
        return found.boxes, found.class_ids, found.scores, in_form("full", found.size, found.boxes, placed)

    def detect(
        self,
        images: Sequence[np.ndarray],
        verbose: int = 0,
        *,
        masks: str | None = "full",
        tile: int | None = None,
        overlap: int | None = None,
    ) -> list[Detections]:
        """Find the objects in any number of images, of any sizes, from 0 to 255 unless INTENSITY_SCALING is set.

        Returns a dict for each image, best first: "rois" int32 [N, (y1, x1, y2, x2)] in pixels, "class_ids" [N],
        "scores" [N] and "masks" bool [H, W, N], or None without USE_MASKS. With NUM_KEYPOINTS it also has
        "keypoints" [N, K, (x, y, 1 or 0 if absent)] in pixels, "keypoint_scores" [N, K] from 0 to 1 and, if it was
        learned, "keypoint_visibility" [N, K]. A head of your own adds its outputs, each [N, ...].

        Args:
            masks: "rle" gives a list of COCO's run-length dicts, "crop" a list of bool arrays of the boxes' sizes,
                and None no masks.
            tile: cut each image into squares with this many pixels a side, and join the objects across the seams.
                With IMAGE_SCALE, large images are cut unasked.
            overlap: the fewest pixels that neighbouring tiles share. A quarter of `tile` by default.
        """
        self._require_mode("inference", "detect")
        channels = self.config.IMAGE_CHANNEL_COUNT
        if isinstance(images, str) or (isinstance(images, np.ndarray) and predictor.is_one_image(images, channels)):
            raise ValueError("Expected a list of images, received one image or a path. Call detect([image]).")
        if self.config.IMAGE_RESIZE_MODE == "crop":
            raise ValueError("IMAGE_RESIZE_MODE 'crop' looks at a random part of the image. Detect with 'pad64'.")
        check_form(masks)
        if (tile := tile_side(self.config) if tile is None else tile) is not None:
            return self._detector(masks, verbose).tiled(images, tile, overlap)
        if overlap is not None:
            raise ValueError("overlap is that of tiles. Give their side too, as in tile=1024.")
        return self._detector(masks, verbose).whole(images)

    def detect_molded(
        self, molded_images: Sequence[np.ndarray], image_metas: Any, verbose: int = 0
    ) -> list[Detections]:
        """`detect` for images that are resized and have the mean subtracted already. Results keep that size."""
        self._require_mode("inference", "detect_molded")
        if len(molded_images) != len(image_metas):
            raise ValueError(f"Expected a meta for each of {len(molded_images)} images, received {len(image_metas)}.")
        pairs = zip(molded_images, image_metas, strict=True)
        molded = (Molded(image, meta, (0, 0, *image.shape[:2]), image.shape) for image, meta in pairs)
        return self._detector("full", verbose).molded(molded, "full")

    def _warn_if_untrained(self, stacklevel: int) -> None:
        if _UNTRAINED not in self._warned and self.inner_model.is_untrained():
            self._warned.add(_UNTRAINED)
            warnings.warn(_UNTRAINED, stacklevel=stacklevel + 1)

    def _detector(self, masks: str | None, verbose: int) -> Detector:
        self._warn_if_untrained(stacklevel=3)
        rules = self.counting.rules(self.network.config) if self.counting else None
        with self._predictor_lock:
            if self._predictor is None or self._predictor.network is not self.network or self._predictor.rules != rules:
                self._predictor = Predictor(self.network, self.replicas, rules)

        def observe(molded: Molded) -> None:
            self.anchors = image_anchors(self.network.config, molded.image.shape)
            if verbose:
                log("molded_image", molded.image)
                log("image_meta", molded.meta)

        hooks = self.mold_inputs, self.unmold_detections, observe
        return Detector(self._predictor, self.config, *hooks, masks, self._warned, self.counting, self._oversize)

    def export(self, path: FilePath, *, masks: str | None = "full", input_type: str | None = None) -> None:
        """Write a SavedModel folder, or ONNX if `path` ends in .onnx, that does what `detect` does to one image.

        `masks` is "full" for bool [N, H, W], "small" for each box's probabilities [N, *MASK_SHAPE], or None.
        `input_type` is "uint8", "uint16", "int16" or "float32", for a model with INTENSITY_SCALING.
        """
        for name in ("mold_inputs", "unmold_detections"):
            if getattr(type(self), name) is not getattr(MaskRCNN, name):
                warnings.warn(f"An export holds no Python, so it does not follow your own {name}.", stacklevel=2)
        # From a twin in float32 on one CPU, so that the graph holds nothing of this machine or of training.
        config, target = export_config(self.network.config, self.config, self.mode), Path(path).expanduser()
        rules = self.counting.rules(config) if self.counting else None
        check_request(target, config, masks, rules)
        input_type = input_type_for(config, input_type)
        self._warn_if_untrained(stacklevel=2)
        twin = self.build("inference", config)
        copy_weights(self.inner_model, twin)
        twin.network.target = "portable"
        names = {"class_names": self.known_class_names()}
        if self.keypoint_layout and self.keypoint_layout.names:
            names["keypoint_names"] = list(self.keypoint_layout.names)
        write_export(target, twin.network, list(flat_variables(twin).values()), masks, names, input_type, rules)

    # Inspection

    def get_anchors(self, image_shape: Sequence[int]) -> np.ndarray:
        """Normalised anchors [A, 4] for a molded image of this shape. `self.anchors` gets them in pixels."""
        self.anchors = np.ascontiguousarray(image_anchors(self.config, image_shape))
        return normalised_anchors(self.config, image_shape)

    def ancestor(self, tensor: Any, name: Any, checked: Any = None) -> Any:
        """A tensor that `tensor` is computed from, for `run_graph`, or None.

        `name` is a regular expression for a layer's name, or for "ROI/pre_nms_anchors:0", "ROI/refined_anchors:0",
        "ROI/refined_anchors_clipped:0" or "ROI/rpn_non_max_suppression:0".
        """
        return inspection.find_ancestor(self.inner_model, tensor, name)

    def find_trainable_layer(self, layer: Any) -> Any:
        """The layer that holds the weights: the one inside a TimeDistributed wrapper, or else `layer` itself."""
        return self.find_trainable_layer(layer.layer) if isinstance(layer, keras.layers.TimeDistributed) else layer

    def get_trainable_layers(self) -> list[Any]:
        """The layers that have weights, frozen or not."""
        return [layer for layer in map(self.find_trainable_layer, top_layers(self.inner_model)) if layer.weights]

    def run_graph(self, images: Sequence[np.ndarray], outputs: Any, image_metas: Any = None) -> dict[str, np.ndarray]:
        """Evaluate `outputs`, (name, tensor of `keras_model`) pairs. With `image_metas`, `images` are molded."""
        self._require_mode("inference", "run_graph")
        tensors = OrderedDict(outputs)
        if missing := [name for name, tensor in tensors.items() if tensor is None]:
            raise ValueError(f"The outputs {missing} are None. ancestor() returns that for a name it does not find.")
        molded, metas = self.mold_inputs(images)[:2] if image_metas is None else (np.asarray(images), image_metas)
        for index, image in enumerate(molded):
            check_finite(image, f"molded image {index}")
        inputs = [molded, metas, np.stack([self.get_anchors(molded[0].shape)] * len(molded))]
        values = inspection.evaluate_tensors(self.inner_model, list(tensors.values()), inputs)
        for name, value in zip(tensors, values, strict=True):
            log(name, value)
        return OrderedDict(zip(tensors, values, strict=True))


class ModeError(AssertionError, ValueError):
    """A method was called on a model built for the other mode. matterport's code raised AssertionError."""
