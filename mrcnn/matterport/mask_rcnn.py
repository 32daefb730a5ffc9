"""MaskRCNN: matterport's class, which wraps a Model for detection and a Trainer for training."""

import copy
import os
import threading
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, cast

import keras
import numpy as np

from mrcnn.config import Config
from mrcnn.conventions import conventions_of
from mrcnn.inference import molding
from mrcnn.inference.counting import Counting
from mrcnn.inference.loading import detection_defaults
from mrcnn.inference.model import Model
from mrcnn.inference.oversize import OversizeWatch
from mrcnn.inference.tensorflow_engine import TensorFlowEngine, check_buildable, weights_of
from mrcnn.inference.unmolding import unmolder_for
from mrcnn.keypoint_layout import KeypointLayout, layout_of
from mrcnn.loader.contract import check_finite
from mrcnn.matterport import fit, inspection
from mrcnn.matterport.as_model import MaskRCNNModel, Result
from mrcnn.matterport.fit import OfRunFolder
from mrcnn.matterport.inspection import log
from mrcnn.matterport.keras_model import KerasModel, build_keras_model, keras_model_over
from mrcnn.matterport.parallel_model import ParallelModel
from mrcnn.matterport.replacements import refuse_replaced_functions
from mrcnn.network.distribute.cluster import training_replicas
from mrcnn.network.distribute.replicas import Replicas, local_replicas
from mrcnn.network.model import FilePath
from mrcnn.network.pretrained import imagenet_weights_for
from mrcnn.network.rcnn import RCNN
from mrcnn.network.variables import top_layers
from mrcnn.structures.anchors import image_anchors, normalised_anchors
from mrcnn.structures.patches import check_form, in_form
from mrcnn.training import runs
from mrcnn.training.folder import RunFolder
from mrcnn.training.loop import TrainingLoop
from mrcnn.training.optimizers import Schedule
from mrcnn.training.state import TrainingState
from mrcnn.training.trainer import Trainer, set_trainable
from mrcnn.weights.h5 import read_training_state
from mrcnn.weights.inferred_config import with_background
from mrcnn.weights.matching import LoadReport
from mrcnn.weights.sources import open_weights
from mrcnn.weights.stored import StoredWeights
from mrcnn.weights.stored_config import config_of, warn_of_other_scaling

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
        class_names: those of the training set or of the loaded checkpoint, the background first, if they are known.
        counting: None gives matterport's results. The `mask_rcnn` of a model from `mrcnn.load` has that model's.
        given_settings: the names of the settings that were passed to `from_checkpoint`; None for a user's own Config.
    """

    counting: Counting | None = None
    given_settings: tuple[str, ...] | None = None
    anchors: np.ndarray
    training_state = OfRunFolder[TrainingState | None]("state")
    model_dir = OfRunFolder[str]("model_dir")
    log_dir = OfRunFolder[str]("path")
    checkpoint_path = OfRunFolder[str]("checkpoint_path")
    epoch = OfRunFolder[int]("epoch")
    last_good_checkpoint = OfRunFolder[str | None]("last_good_checkpoint")
    class_names: list[str] | None = None

    def __init__(self, mode: str, config: Config, model_dir: FilePath | None) -> None:
        self._set_up(mode, config, model_dir)
        self.keras_model = self.build(mode=mode, config=config)
        if mode == "training":
            self.keras_model.fit = self.keras_model.fit_generator = self._fit_generator

    def _set_up(self, mode: str, config: Config, model_dir: FilePath | None) -> None:
        self.mode = mode
        self.config = config
        self.run_folder = RunFolder(os.fspath(model_dir) if model_dir is not None else "logs", runs.run_name(config))
        self._engine: TensorFlowEngine | None = None
        self._engine_lock = threading.Lock()
        self._warned: set[str] = set()
        self._oversize = OversizeWatch()
        self.set_log_dir()

    @staticmethod
    def over(model: Model) -> "MaskRCNN":
        """Return a MaskRCNN with the layers, the traces and the results of a model from `mrcnn.load`."""
        weights, engine = weights_of(model.engine), cast(TensorFlowEngine, model.engine)
        refuse_replaced_functions("inference")
        self = MaskRCNN.__new__(MaskRCNN)
        self._set_up("inference", model.config, _model_dir_of(model.checkpoint) if model.checkpoint else None)
        # The engine takes the new Keras model too, so that weights loaded through either class bring their provenance.
        engine.weights = keras_model_over(weights)
        self.keras_model = _on_all_replicas(engine.weights)
        self.set_log_dir(model.checkpoint and os.path.abspath(model.checkpoint))
        self.class_names, self.last_good_checkpoint = model.known_names, model.checkpoint
        self.counting, self.given_settings = model.counting, model.given_settings
        self._engine, self._warned, self._oversize = engine, model.warned, model.oversize
        return self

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

        A file from matterport's code has no config, so the settings are inferred from the shapes of its weights, and
        what was assumed is printed. `class_names`, with or without the background first, replace the file's own.
        `model_dir` defaults to the folder that holds the checkpoint's run folder, or else to the file's own folder.
        """
        stored = open_weights(path)
        defaults = {"IMAGES_PER_GPU": 1, **detection_defaults(stored.config or {})} if mode == "inference" else {}
        config = config_of(stored, defaults | settings)
        if class_names is not None:
            stored.class_names = with_background(class_names, config.NUM_CLASSES, stored.source)
        model = cls(mode, config, _model_dir_of(path) if model_dir is None else model_dir)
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
        """The keypoints' names, flip pairs, skeleton and sigmas, or None without keypoints."""
        return layout_of(self.config)

    def known_class_names(self) -> list[str]:
        """Return `class_names` or, where they are not known, the class ids as text."""
        return self.as_model().class_names

    def build(self, mode: str, config: Config) -> Any:
        """Return a new Keras model for `mode`, inside a ParallelModel if there are several replicas."""
        if mode not in ("training", "inference"):
            raise ValueError(f"Expected the mode 'training' or 'inference', received {mode!r}.")
        check_buildable(config)
        refuse_replaced_functions(mode)
        replicas = training_replicas(config) if mode == "training" else local_replicas(config.GPU_COUNT, config.DEVICE)
        return _on_all_replicas(build_keras_model(mode, config, replicas))

    # Weights and runs

    def find_last(self) -> str:
        """Return the path of the latest checkpoint of the latest run with this NAME, or raise FileNotFoundError."""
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
            self.run_folder.restore(saved)
        return report

    def get_imagenet_weights(self) -> str:
        """Download the backbone's ImageNet weights if they are not cached, and return their path."""
        return imagenet_weights_for(self.config)

    def set_log_dir(self, model_path: FilePath | None = None) -> None:
        """Start a new run, or take the folder and epoch of the checkpoint `model_path` if it lies in a run folder."""
        checkpoint = os.fspath(model_path) if model_path else None
        self.run_folder.choose(runs.run_name(self.config), checkpoint)

    def claim_run_folder(self) -> None:
        """Give a new run a folder of its own, the same on every machine. Paths that the user has set stay."""
        self.run_folder.claim(runs.run_name(self.config), self.replicas)

    def checkpoint_for(self, epoch: int) -> str:
        """`checkpoint_path` with the epoch filled in. Other braces in it are part of a folder's name."""
        return self.run_folder.checkpoint_for(epoch)

    # Training

    def compile(self, learning_rate: float | Schedule, momentum: float) -> None:
        """Set `keras_model.optimizer`, whose learning rate and momentum each step reads."""
        self._trainer(self.config).compile(learning_rate, momentum)

    def set_trainable(self, layer_regex: str, keras_model: Any = None, indent: int = 0, verbose: int = 1) -> None:
        """Train the layers whose whole name matches `layer_regex`, and freeze the others."""
        model = self.inner_model if keras_model is None else getattr(keras_model, "inner_model", keras_model)
        summary = set_trainable(model, layer_regex, self.config.FREEZE_BN)
        if verbose:
            log(" " * indent + summary)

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
        trainer = self._trainer(self.config)
        self.set_trainable(trainer.layer_regex(layers))
        trainer.check_trainable(layers)
        self.compile(learning_rate, self.config.LEARNING_MOMENTUM)
        options = {"augmentation": augmentation, "no_augmentation_sources": no_augmentation_sources}
        self._fit(
            fit.FitCall(self.config, train_dataset, val_dataset, self.epoch, epochs, custom_callbacks or (), options)
        )

    def trainer(self, config: Config, state: TrainingState) -> TrainingLoop:
        """Return a training loop for the compiled model, which saves to this run's folder."""
        return self._trainer(config).loop(state)

    def _trainer(self, config: Config) -> Trainer:
        return Trainer(self.inner_model, config, self.run_folder, self.keras_model)

    def _fit(self, call: fit.FitCall) -> None:
        trainer = self._trainer(call.config)
        refuse_replaced_functions("training")
        if type(self).build is not MaskRCNN.build:
            warnings.warn(
                f"{type(self).__name__} overrides build(). Training uses that model's layers and weights, but not its "
                f"Keras graph, so outputs and losses that are added there have no effect. {_INSTEAD_OF_BUILD}",
                stacklevel=3,
            )
        self.epoch = call.initial_epoch
        try:
            trainer.fit(call.training, call.validation, call.epochs, call.callbacks, **call.options)
        finally:
            self.class_names = list(self.inner_model.class_names or ()) or self.class_names
        # matterport's code counts the epochs that an early stop left out.
        self.epoch = max(self.epoch, call.epochs)

    def _fit_generator(self, *args: Any, **kwargs: Any) -> keras.callbacks.History | None:
        """This serves as `keras_model.fit`, for subclasses with a `train` of their own."""
        call = fit.read_fit_call(self.config, *args, **kwargs)
        if getattr(self.keras_model, "optimizer", None) is None:
            raise ValueError("The model has no optimizer yet. Call MaskRCNN.compile(learning_rate, momentum) first.")
        self._fit(call)
        return getattr(self.keras_model, "history", None)

    def _require_mode(self, mode: str, method: str) -> None:
        if self.mode != mode:
            raise ModeError(f"{method}() needs a model built with mode={mode!r}, and this one is for {self.mode}.")

    # Detection

    def mold_inputs(self, images: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Scale, resize and subtract the mean. Returns images [N, H, W, C], metas, and pixel windows [N, 4]."""
        return molding.mold_inputs(images, self.config)

    def unmold_detections(
        self, detections: np.ndarray, mrcnn_mask: np.ndarray, original_image_shape: Any, image_shape: Any, window: Any
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Turn one image's outputs into pixel boxes [N, 4], class ids [N], scores [N] and masks [H, W, N]."""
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
    ) -> list[Result]:
        """Find the objects in any number of images, of any sizes, from 0 to 255 unless INTENSITY_SCALING is set.

        Returns a dict for each image, best first: "rois" int32 [N, (y1, x1, y2, x2)] in pixels, "class_ids" [N],
        "scores" [N] and "masks" bool [H, W, N], or None without USE_MASKS. With NUM_KEYPOINTS it also has
        "keypoints" [N, K, (x, y, 1 or 0 if absent)] in pixels, "keypoint_scores" [N, K] from 0 to 1 and, if it was
        learned, "keypoint_visibility" [N, K]. A head of your own adds its outputs, each [N, ...].

        Args:
            masks: "rle" gives a list of COCO's run-length dicts, "crop" a list of bool arrays of the boxes' sizes,
                and None no masks.
            tile: cut each image into squares with this many pixels a side, and join the objects across the seams.
                With IMAGE_SCALE, large images are cut even without it.
            overlap: the fewest pixels that neighbouring tiles share. The default is a quarter of `tile`.
        """
        self.check_can_detect("detect")
        if isinstance(images, str) or _is_one_image(images, self.config.IMAGE_CHANNEL_COUNT):
            raise ValueError("Expected a list of images, received one image or a path. Call detect([image]).")
        check_form(masks)
        return MaskRCNNModel.of(self, verbose=verbose, full_masks=masks == "full").detect(images, masks, tile, overlap)

    def detect_molded(self, molded_images: Sequence[np.ndarray], image_metas: Any, verbose: int = 0) -> list[Result]:
        """`detect` for images that are resized and have the mean subtracted already. Results keep that size."""
        self.check_can_detect("detect_molded")
        if len(molded_images) != len(image_metas):
            raise ValueError(f"Expected a meta for each of {len(molded_images)} images, received {len(image_metas)}.")
        pairs = zip(molded_images, image_metas, strict=True)
        molded = (molding.Molded(image, meta, (0, 0, *image.shape[:2]), image.shape) for image, meta in pairs)
        return MaskRCNNModel.of(self, verbose=verbose, full_masks=True).detect_molded(molded)

    def export(self, path: FilePath, *, masks: str | None = "full", input_type: str | None = None) -> None:
        """Write a SavedModel folder, or ONNX if `path` ends in .onnx, that does what `detect` does to one image.

        `masks` is "full" for bool [N, H, W], "small" for each box's probabilities [N, *MASK_SHAPE], or None.
        `input_type` is "uint8", "uint16", "int16" or "float32", for a model with INTENSITY_SCALING.
        """
        for name in ("mold_inputs", "unmold_detections"):
            if self.overrides(name):
                warnings.warn(f"An export holds no Python, so it does not follow your own {name}.", stacklevel=2)
        self._warn_if_untrained(stacklevel=2)
        Model.export(self.as_model(), path, masks=masks, input_type=input_type)

    # What the Model behind this class uses

    def as_model(self) -> Model:
        """Return the Model that detects as this MaskRCNN does. It follows later changes to this object."""
        return MaskRCNNModel.of(self)

    @property
    def engine(self) -> TensorFlowEngine:
        """The engine that runs the layers of `keras_model`."""
        with self._engine_lock:
            if self._engine is None or self._engine.weights is not self.inner_model:
                self._engine = TensorFlowEngine(self.inner_model)
            return self._engine

    @engine.setter
    def engine(self, engine: TensorFlowEngine) -> None:
        self._engine = engine

    def overrides(self, method: str) -> bool:
        """Whether a subclass or a script has replaced one of the methods of detection."""
        return getattr(getattr(self, method), "__func__", None) is not _DETECTION_METHODS[method]

    def rebuilt(self, config: Config) -> "MaskRCNN":
        """Return a copy for inference, with a new network for `config`."""
        # It is a copy and not a new instance, since a subclass's constructor may take other arguments.
        twin = copy.copy(self)
        MaskRCNN.__init__(twin, "inference", config, self.model_dir)
        return twin

    def check_can_detect(self, method: str) -> None:
        self._require_mode("inference", method)
        self._warn_if_untrained(stacklevel=3)

    def _warn_if_untrained(self, stacklevel: int) -> None:
        if _UNTRAINED not in self._warned and self.inner_model.is_untrained():
            self._warned.add(_UNTRAINED)
            warnings.warn(_UNTRAINED, stacklevel=stacklevel + 1)

    # Inspection

    def get_anchors(self, image_shape: Sequence[int]) -> np.ndarray:
        """Return normalised anchors [A, 4] for a molded image of this shape. `self.anchors` gets them in pixels."""
        self.anchors = np.ascontiguousarray(image_anchors(self.config, image_shape))
        return normalised_anchors(self.config, image_shape)

    def ancestor(self, tensor: Any, name: Any, checked: Any = None) -> Any:
        """Return a tensor that `tensor` is computed from, for `run_graph`, or None.

        `name` is a regular expression for a layer's name, or for "ROI/pre_nms_anchors:0", "ROI/refined_anchors:0",
        "ROI/refined_anchors_clipped:0" or "ROI/rpn_non_max_suppression:0".
        """
        return inspection.find_ancestor(self.inner_model, tensor, name)

    def find_trainable_layer(self, layer: Any) -> Any:
        """Return the layer that holds the weights: the one inside a TimeDistributed wrapper, or else `layer` itself."""
        return self.find_trainable_layer(layer.layer) if isinstance(layer, keras.layers.TimeDistributed) else layer

    def get_trainable_layers(self) -> list[Any]:
        """Return the layers that have weights, frozen or not."""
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


_DETECTION_METHODS = {name: getattr(MaskRCNN, name) for name in ("detect", "mold_inputs", "unmold_detections")}


def _on_all_replicas(model: KerasModel) -> KerasModel | ParallelModel:
    replicas = model.replicas
    return model if replicas.count == 1 else ParallelModel(model, len(replicas.devices), replicas=replicas)


def _model_dir_of(checkpoint: FilePath) -> str:
    """Return the folder that holds the checkpoint's run folder, or the file's own folder if it is in no run."""
    folder = os.path.dirname(path := os.path.abspath(checkpoint))
    return os.path.dirname(folder) if runs.parse_checkpoint_path(path) else folder


def _is_one_image(images: object, channels: int) -> bool:
    """Whether `images` is an array [H, W] or [H, W, C], where C is at most 4 or is the model's `channels`."""
    if not isinstance(images, np.ndarray):
        return False
    return images.ndim == 2 or (images.ndim == 3 and (images.shape[2] <= 4 or images.shape[2] == channels))


class ModeError(AssertionError, ValueError):
    """A method was called on a model built for the other mode. matterport's code raised AssertionError."""
