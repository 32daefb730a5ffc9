"""Model: from an image, through an engine, to Detections. Nothing here needs TensorFlow."""

import contextlib
import copy
import itertools
import operator
import os
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar, overload

import numpy as np
from PIL import Image

from mrcnn.arguments import FilePath
from mrcnn.config import Config
from mrcnn.datasets.dataset import DatasetError
from mrcnn.detections import Detections
from mrcnn.inference import streaming
from mrcnn.inference.counting import Counting, Rules
from mrcnn.inference.engine import Engine, Prediction
from mrcnn.inference.limit import warn_of_limits
from mrcnn.inference.molding import Molded, mold_inputs
from mrcnn.inference.oversize import SURE, OversizeWatch
from mrcnn.inference.provenance import trained_on
from mrcnn.inference.redrawing import redrawn
from mrcnn.inference.repeats import without_repeats
from mrcnn.inference.unmolding import unmold
from mrcnn.inference.voting import merge_sizes
from mrcnn.io.animations import AnimationReader, is_animation
from mrcnn.io.images import pixels_of, planes_of
from mrcnn.io.pixels.scaling import ScaledImage
from mrcnn.io.stacks import check_stack_value
from mrcnn.keypoint_layout import layout_of
from mrcnn.loader.contract import check_finite, conform_image, range_warning, scaled_once
from mrcnn.loader.placement import resized_by, tile_side
from mrcnn.structures.masks import SAME_BOX_IOU, SAME_MASK_IOU
from mrcnn.structures.tiles import merge_tiles, tile_boxes
from mrcnn.weights.stored import Provenance

if TYPE_CHECKING:
    from mrcnn.matterport.mask_rcnn import MaskRCNN

OneImage = str | os.PathLike[str] | np.ndarray | Image.Image
Item = TypeVar("Item")
_SINGLE = (str, bytes, os.PathLike, np.ndarray, Image.Image)


class Model:
    """A trained model. Call it on an image, or on a list of them.

    `mrcnn.load` returns one. `Model(mask_rcnn)` makes one that detects as a MaskRCNN in inference mode does.
    """

    engine: Engine
    known_names: list[str] | None  # The class names, or None if the checkpoint has none.
    checkpoint: str | None  # The file that the weights came from.
    given_settings: tuple[str, ...] | None  # The settings passed to `load`, or None for a user's own Config.
    counting: Counting | None  # Without one, the results are matterport's.
    in_training: bool  # Whether `config` holds the settings of training, with which the model cannot detect.
    warned: set[str]  # The warnings that this model has given, and does not repeat.
    oversize: OversizeWatch
    _config: Config
    _mask_rcnn: "MaskRCNN | None" = None

    def __init__(self, mask_rcnn: "MaskRCNN") -> None:
        self.mask_rcnn = mask_rcnn

    @staticmethod
    def around(engine: Engine, config: Config) -> "Model":
        """Return a model that prepares images as `config` says, and finds their objects with `engine`."""
        model = Model.__new__(Model)
        model.engine, model._config, model.warned, model.oversize = engine, config, set(), OversizeWatch()
        model.known_names = model.checkpoint = model.given_settings = model.counting = None
        model.in_training = False
        return model

    @property
    def config(self) -> Config:
        """The settings. To change one, pass it to `load`."""
        return self._config

    @property
    def class_names(self) -> list[str]:
        """The name of each class id, the background first. Where they are not known, they are the ids as text."""
        return self.known_names or ["BG", *map(str, range(1, self.config.NUM_CLASSES))]

    @property
    def rules(self) -> Rules | None:
        """What `counting` asks of the engine."""
        return self.counting.rules(self.engine.config) if self.counting else None

    @property
    def concurrency(self) -> int:
        """How many threads should call `find` at once, to keep the devices busy."""
        return self.engine.concurrency if self._mask_rcnn is None else self._mask_rcnn.as_model().concurrency

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, images: OneImage, *, tile: int | None = None, overlap: int | None = None, stack: str | None = None
    ) -> Detections: ...

    @overload
    def __call__(
        self,
        images: Iterable[OneImage],
        *,
        tile: int | None = None,
        overlap: int | None = None,
        stack: str | None = None,
    ) -> list[Detections]: ...

    def __call__(
        self,
        images: OneImage | Iterable[OneImage],
        *,
        tile: int | None = None,
        overlap: int | None = None,
        stack: str | None = None,
    ) -> Detections | list[Detections]:
        """Find the objects in one image, or return a list of Detections for a list of images.

        A TIFF stack or an animation counts as a list of its planes or frames, and each result has its `page`.

        Args:
            images: a path, a PIL image, or an array [H, W, C] or [H, W], with values from 0 to 255 unless the model
                has INTENSITY_SCALING. Files and PIL images are turned upright by their EXIF tag. The images of a list
                may differ in size.
            tile: cut each image into squares with this many pixels a side, and join the objects across the seams.
            overlap: the fewest pixels that neighbouring tiles share. The default is a quarter of `tile`.
            stack: what a TIFF's pages are, "channels" or "images", where the file does not say.
        """
        check_stack_value(stack)
        if isinstance(images, np.ndarray) and images.ndim == 4:
            raise ValueError(f"Expected one image, received a stack of shape {images.shape}. Pass list(stack).")
        is_single = isinstance(images, _SINGLE) or not isinstance(images, Iterable)
        given = images if isinstance(images, Iterable) and not is_single else [images]
        read = (each for image in given for each in _read(image, stack, self.config.IMAGE_CHANNEL_COUNT))
        results: list[Detections] = []
        for batch in self._batches(read):
            found = self.find([image.pixels for image in batch], tile=tile, overlap=overlap)
            for each, image in zip(found, batch, strict=True):
                each.path, each.page, each.stack = image.path, image.page, stack
            results += found
        self.warn_if_capped(results, tiled=bool(tile or self.config.IMAGE_SCALE), stacklevel=2)
        return results[0] if is_single and len(results) == 1 else results

    def stream(
        self,
        source: FilePath | int,
        *,
        tile: int | None = None,
        overlap: int | None = None,
        stack: str | None = None,
        split: str | None = None,
        track: bool = False,
        track_gap: int | None = None,
        track_min_frames: int | None = None,
    ) -> Generator[Detections, None, None]:
        """Yield the Detections of each image of a video, a camera, an address or a folder, and write nothing.

        The arguments are those of `mrcnn.detect`. Each result has its `image_name`, its frame's number as `page`, its
        `frame_time`, and with `track` its `track_ids`. A live source drops the frames that arrive while you are busy.
        The source is opened for the first result, and released when the generator ends or is closed.
        """
        options = streaming.SearchOptions(
            source=source,
            split=split,
            stack=stack,
            tile=tile,
            overlap=overlap,
            track=track,
            track_gap=track_gap,
            track_min_frames=track_min_frames,
        )
        return streaming.stream(self, options)

    def find(
        self, images: Iterable[np.ndarray], *, tile: int | None = None, overlap: int | None = None, paste: bool = True
    ) -> list[Detections]:
        """Find the objects in arrays. A result that reached a limit is marked as `capped`, without a warning.

        With `paste=False`, the masks stay at the network's small size until they are read.
        """
        if self._mask_rcnn is not None:
            return self._mask_rcnn.as_model().find(images, tile=tile, overlap=overlap, paste=paste)
        if self.config.IMAGE_RESIZE_MODE == "crop":
            raise ValueError("IMAGE_RESIZE_MODE 'crop' looks at a random part of the image. Detect with 'pad64'.")
        side, several = tile_side(self.config) if tile is None else tile, operator.length_hint(images) > 1
        if side is None and overlap is not None:
            raise ValueError("overlap is that of tiles. Give their side too, as in tile=1024.")
        results: list[Detections] = []
        if side is not None:
            for number, image in enumerate(images):
                with _naming(number, several):
                    results.append(self._with_outlines(self._find_in_tiles(image, side, overlap)))
            return results
        for batch in self._batches(images):
            molded = []
            for number, image in enumerate(batch, len(results)):
                with _naming(number, several):
                    molded.append(self._mold(scaled_once(image, self.config, "the image")))
                self._warn_of_range(np.asarray(image))
            for image, each, prediction in zip(batch, molded, self._predict(molded, len(results)), strict=True):
                found = self._with_extra_scales(self._unmold(prediction, each, np.asanyarray(image), paste), each)
                found.size_warning = self._check_size(found, each)
                results.append(self._with_outlines(found))
        return results

    def warn_if_capped(self, results: Sequence[Detections], *, tiled: bool, stacklevel: int) -> None:
        """Give one InstanceLimitWarning for all `results`. `stacklevel` counts from the caller."""
        # Under the rules for AP, unsure detections always fill the slots, so a warning would say nothing.
        if any(each.capped for each in results) and not (self.counting and self.counting.for_ap):
            warn_of_limits(self.engine.config, self.rules, tiled=tiled, stacklevel=stacklevel + 1)

    def _mold(self, image: np.ndarray) -> Molded:
        pixels, metas, windows = mold_inputs([image], self.config)
        return Molded(pixels[0], metas[0], windows[0], np.shape(image))

    def _predict(self, batch: Sequence[Molded], first_number: int) -> list[Prediction]:
        for number, molded in enumerate(batch, first_number):
            check_finite(molded.image, f"molded image {number}")
        predictions = self.engine.run(batch, self.rules)
        return list(map(without_repeats, predictions)) if self._tidies else predictions

    def _unmold(self, prediction: Prediction, molded: Molded, image: np.ndarray, paste: bool) -> Detections:
        outputs, masks = unmold(prediction, molded, self.engine.config, to_borders=self._tidies)
        found = {**outputs, "masks": masks.pasted() if masks and paste else masks}
        return Detections(image, found, self.class_names, layout_of(self.config), capped=prediction.capped)

    def _with_extra_scales(self, found: Detections, molded: Molded) -> Detections:
        """Search the image or tile of `found` at each of DETECTION_EXTRA_SCALES too, and merge the results."""
        if not len(self.config.DETECTION_EXTRA_SCALES):
            return found
        views = [found]
        for factor in self.config.DETECTION_EXTRA_SCALES:
            config = copy.copy(self.config)
            vars(config).update(resized_by(config, factor))
            pixels, meta, window = (each[0] for each in mold_inputs([found.image], config))
            other = molded._replace(image=pixels, meta=meta, window=window)
            views.append(self._unmold(self._predict([other], 0)[0], other, found.image, paste=True))
        merged = merge_sizes(views, self._min_score, self._repeat_iou(found))
        rules, limit = self.rules, self.engine.config.DETECTION_MAX_INSTANCES
        if len(merged) > limit and not (rules and "DETECTION_MAX_INSTANCES" in rules.free):
            merged = merged[:limit]
            merged.capped = True
        return merged

    def _repeat_iou(self, found: Detections) -> float | None:
        """Return the IoU from which detections of two classes are one object, or None if repeats are kept."""
        return (SAME_BOX_IOU if found.mask_source is None else SAME_MASK_IOU) if self._tidies else None

    def _with_outlines(self, found: Detections) -> Detections:
        if not self.config.OUTLINES:
            return found
        pixels = conform_image(found.image, self.config, "the image")
        return redrawn(found, pixels, self._min_score, self.config.DEVICE)

    def _find_in_tiles(self, image: np.ndarray, side: int, overlap: int | None) -> Detections:
        if np.ndim(image) not in (2, 3) or not np.size(image):
            conform_image(image, self.config, "the image")  # This raises an error that says what is wrong.
        # The intensities are scaled before the image is cut, or each tile would have percentiles of its own.
        pixels = scaled_once(image if isinstance(image, ScaledImage) else np.asarray(image), self.config, "the image")
        self._warn_of_range(pixels)
        size = pixels.shape[0], pixels.shape[1]
        tiles = tile_boxes(size, side, overlap)
        parts = self._search_tiles(pixels, tiles, paste=True)
        outputs = [{**each.outputs, "masks": each.patches} for each in parts]
        merged = merge_tiles(size, tiles, outputs, "patches", self._repeat_iou(parts[0]))
        capped = any(each.capped for each in parts)
        return Detections(np.asanyarray(image), merged, self.class_names, layout_of(self.config), capped=capped)

    def _search_tiles(self, pixels: np.ndarray, tiles: np.ndarray, paste: bool) -> list[Detections]:
        """Return the objects in each of `tiles` [T, 4], in that tile's pixels."""
        results: list[Detections] = []
        for batch in self._batches(tiles):
            crops = [pixels[y1:y2, x1:x2] for y1, x1, y2, x2 in batch]
            molded = [
                self._mold(crop)._replace(origin=tuple(box[:2]), whole_size=pixels.shape[:2])
                for crop, box in zip(crops, batch, strict=True)
            ]
            for prediction, each, crop in zip(self._predict(molded, len(results)), molded, crops, strict=True):
                results.append(self._with_extra_scales(self._unmold(prediction, each, crop, paste), each))
        return results

    def _check_size(self, found: Detections, molded: Molded) -> str | None:
        """Return a sentence of advice if the image was shrunk so far that its objects may have vanished."""

        def search(tiles: np.ndarray) -> list[np.ndarray]:
            parts = self._search_tiles(scaled_once(found.image, self.config, "the image"), tiles, paste=False)
            return [each.boxes[each.scores >= SURE] for each in parts]

        if not (self.counting and self._tidies) or self.counting.for_ap:
            return None
        borders, sure = molded.borders, found.boxes[found.scores >= SURE]
        return self.oversize.check(self.config, self.counting.trained_side, borders.size, borders.pixel, sure, search)

    def _warn_of_range(self, pixels: np.ndarray) -> None:
        if (message := range_warning(pixels, self.config)) and message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=1)

    @property
    def _min_score(self) -> float:
        return self.engine.config.DETECTION_MIN_CONFIDENCE or 0

    @property
    def _tidies(self) -> bool:
        return bool((rules := self.rules) and rules.tidy)

    def _batches(self, items: Iterable[Item]) -> Iterator[list[Item]]:
        remaining = iter(items)
        while batch := list(itertools.islice(remaining, max(self.config.BATCH_SIZE, 1))):
            yield batch

    def export(self, path: FilePath, *, masks: str | None = "full", input_type: str | None = None) -> None:
        """Write a SavedModel folder, or ONNX if `path` ends in .onnx, that takes an image and needs no mrcnn.

        `mrcnn.load` opens the ONNX file too, without TensorFlow.

        `masks` is "full" for bool [N, H, W], "small" for each box's probabilities [N, *MASK_SHAPE], or None.
        `input_type` is "uint8", "uint16", "int16" or "float32", for a model with INTENSITY_SCALING.
        """
        if self._mask_rcnn is not None:
            return self._mask_rcnn.export(path, masks=masks, input_type=input_type)
        from mrcnn.inference.export import writing
        from mrcnn.inference.tensorflow_engine import weights_of

        weights, target = weights_of(self.engine), Path(path).expanduser()
        config = writing.export_config(self.engine.config, self.config, self.in_training)
        rules = self.counting.rules(config) if self.counting else None
        writing.check_request(target, config, masks, rules)
        input_type = writing.input_type_for(config, input_type)
        names = {"class_names": self.class_names}
        if (layout := layout_of(self.config)) and layout.names:
            names["keypoint_names"] = list(layout.names)
        # The export is traced from a copy in float32 on one CPU, so that it holds nothing of this machine.
        twin = weights_of(self.rebuilt(config).engine)
        # An earlier release's checkpoint needs its run's folder for this, which the export will not have beside it.
        provenance = weights.provenance or Provenance(tuple(trained_on(None, self.checkpoint)))
        description = writing.describe(config, self.known_names, provenance, rules)
        writing.write_export(target, weights, twin, masks, names, description, input_type, rules)

    def with_config(self, config: Config) -> "Model":
        """Return a copy that shares this model's network, and prepares images and refines results as `config` says."""
        if self._mask_rcnn is not None:
            return self._mask_rcnn.as_model().with_config(config)
        model = copy.copy(self)
        model._config = config
        return model

    def rebuilt(self, config: Config) -> "Model":
        """Return a model of the same kind with a new network for `config`, whose weights still have to be assigned."""
        from mrcnn.inference.tensorflow_engine import TensorFlowEngine

        if self._mask_rcnn is not None:
            return self._mask_rcnn.rebuilt(config).as_model()
        return Model.around(TensorFlowEngine.build(config), config)

    @property
    def mask_rcnn(self) -> "MaskRCNN":
        """matterport's class over this model's own layers. It is built when first read.

        From then on the model follows it, so weights that you load into it and methods that you replace apply to both.
        """
        from mrcnn.matterport.mask_rcnn import MaskRCNN

        if self._mask_rcnn is None:
            self.mask_rcnn = built = MaskRCNN.over(self)
            return built
        return self._mask_rcnn

    @mask_rcnn.setter
    def mask_rcnn(self, mask_rcnn: "MaskRCNN") -> None:
        as_model(mask_rcnn)  # This refuses whatever is no model.
        self._mask_rcnn = mask_rcnn
        for name in _STATE:
            vars(self).pop(name, None)

    def __getattr__(self, name: str) -> object:
        """Read the state from the MaskRCNN, which holds it once there is one."""
        if name in _STATE and self._mask_rcnn is not None:
            return getattr(self._mask_rcnn.as_model(), name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __repr__(self) -> str:
        backbone = getattr(self.config.BACKBONE, "__name__", self.config.BACKBONE)
        return f"<Model: {backbone}, {len(self.class_names) - 1} class(es), from {self.checkpoint}>"


_STATE = Model.__annotations__.keys() - {"_mask_rcnn"}


class HasModel(Protocol):
    """A MaskRCNN, which this package does not import."""

    def as_model(self) -> Model: ...


def as_model(model: object) -> Model:
    """Return a Model itself, or the Model that detects as a MaskRCNN does."""
    if isinstance(model, Model):
        return model
    if not hasattr(model, "as_model"):
        raise TypeError(f"Expected a model, received {type(model).__name__}. Pass what mrcnn.load returns.")
    return model.as_model()


class _ReadImage(NamedTuple):
    pixels: np.ndarray
    path: str | None = None
    page: int | None = None


def _read(image: object, stack: str | None, model_channels: int) -> Iterator[_ReadImage]:
    """Yield the image, or each plane of a stack or frame of an animation. Each is read when it is asked for."""
    if isinstance(image, np.ndarray):
        yield _ReadImage(image)
    elif isinstance(image, str | os.PathLike):
        path = os.path.expanduser(image)
        if is_animation(Path(path)):
            animation = AnimationReader(Path(path))
            yield from (_ReadImage(pixels, path, number) for number, _, pixels in animation.timed_frames())
            if fault := animation.shortfall():
                raise OSError(fault)
            return
        for plane in planes_of(path, stack):
            plane.check_guess(model_channels)
            yield _ReadImage(plane.read(), path, plane.page)
    elif isinstance(image, Image.Image):
        yield _ReadImage(pixels_of(image), os.fsdecode(getattr(image, "filename", "")) or None)
    else:
        raise TypeError(f"Expected a path, a NumPy array or a PIL image, received {type(image).__name__}.")


@contextlib.contextmanager
def _naming(number: int, several: bool) -> Iterator[None]:
    """Put the image's number before an error's message. Images are molded one by one, so the error cannot know it."""
    try:
        yield
    except DatasetError as error:
        if several:
            error.args = (f"Image {number}: {error}",)
        raise
