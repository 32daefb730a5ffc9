"""`mrcnn.load`, and the model that it returns. TensorFlow is imported by the first call."""

import gc
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np
from PIL import Image

from mrcnn.arguments import FilePath, check_setting_names
from mrcnn.config import Config
from mrcnn.detections import Detections
from mrcnn.io.animations import AnimationReader, is_animation
from mrcnn.io.images import pixels_of, planes_of
from mrcnn.io.stacks import check_stack_value
from mrcnn.startup import start_tensorflow
from mrcnn.weights.stored_config import pixel_defaults

if TYPE_CHECKING:
    from mrcnn.inference.counting import Counting
    from mrcnn.matterport.mask_rcnn import MaskRCNN

OneImage = str | os.PathLike[str] | np.ndarray | Image.Image
_SINGLE = (str, os.PathLike, np.ndarray, Image.Image)


class _Pixels(NamedTuple):
    """An image, and the file and the plane that it came from."""

    values: np.ndarray
    path: str | None = None
    page: int | None = None
    stack: str | None = None


class Model:
    """A trained model. Call it on an image, or on a list of them.

    Args:
        mask_rcnn: a MaskRCNN in inference mode, which stays available under this name.
    """

    def __init__(self, mask_rcnn: "MaskRCNN") -> None:
        self.mask_rcnn = mask_rcnn

    @property
    def config(self) -> Config:
        """The settings. To change one, pass it to `load`."""
        return self.mask_rcnn.config

    @property
    def class_names(self) -> list[str]:
        """The name of each class id, the background first. Where they are not known, they are the ids as text."""
        return self.mask_rcnn.known_class_names()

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
            overlap: the fewest pixels that neighbouring tiles share. A quarter of `tile` by default.
            stack: what a TIFF's pages are, "channels" or "images", where the file does not say.
        """
        from mrcnn.inference.counting import held_limits  # late: its package checks TensorFlow
        from mrcnn.inference.limit import report_capped

        check_stack_value(stack)
        if isinstance(images, np.ndarray) and images.ndim == 4:
            raise ValueError(f"Expected one image, received a stack of shape {images.shape}. Pass list(stack).")
        is_single = isinstance(images, (*_SINGLE, bytes)) or not isinstance(images, Iterable)
        given = images if isinstance(images, Iterable) and not is_single else [images]
        remaining = (each for image in given for each in _read(image, stack, self.config.IMAGE_CHANNEL_COUNT))
        found: list[Detections] = []
        while batch := list(itertools.islice(remaining, max(self.config.BATCH_SIZE, 1))):
            found += self._detect(batch, tile, overlap)
        limits, tiled = held_limits(self.config, self.mask_rcnn.counting), bool(tile or self.config.IMAGE_SCALE)
        report_capped([each.capped for each in found], limits, tiled=tiled, stacklevel=2)
        return found[0] if is_single and len(found) == 1 else found

    def _detect(self, images: Sequence[_Pixels], tile: int | None, overlap: int | None) -> list[Detections]:
        from mrcnn.inference.limit import for_each_image, recording_capped

        pixels = [image.values for image in images]
        with recording_capped(warn=False) as capped:
            results = self.mask_rcnn.detect(pixels, masks="patches", tile=tile, overlap=overlap)
        names, layout = self.class_names, self.mask_rcnn.keypoint_layout
        return [
            Detections(image.values, found, names, layout, image.path, image.page, is_capped, image.stack)
            for image, found, is_capped in zip(images, results, for_each_image(capped, len(images)), strict=True)
        ]

    def export(self, path: FilePath, *, masks: str | None = "full", input_type: str | None = None) -> None:
        """Write a SavedModel folder, or ONNX if `path` ends in .onnx, that takes an image and needs no mrcnn.

        `masks` is "full" for bool [N, H, W], "small" for each box's probabilities [N, *MASK_SHAPE], or None.
        `input_type` is "uint8", "uint16", "int16" or "float32", for a model with INTENSITY_SCALING.
        """
        self.mask_rcnn.export(path, masks=masks, input_type=input_type)

    def __repr__(self) -> str:
        backbone = getattr(self.config.BACKBONE, "__name__", self.config.BACKBONE)
        return f"<Model: {backbone}, {len(self.class_names) - 1} class(es), from {self.mask_rcnn.last_good_checkpoint}>"


def _read(image: object, stack: str | None, model_channels: int) -> Iterator[_Pixels]:
    """The image, or each plane of a stack when it is asked for."""
    if isinstance(image, np.ndarray):
        yield _Pixels(image)
    elif isinstance(image, str | os.PathLike):
        path = os.path.expanduser(image)
        if is_animation(Path(path)):
            animation = AnimationReader(Path(path))
            yield from (_Pixels(pixels, path, number) for number, _, pixels in animation.timed_frames())
            if fault := animation.shortfall():
                raise OSError(fault)
            return
        for plane in planes_of(path, stack):
            plane.check_guess(model_channels)
            yield _Pixels(plane.read(), path, plane.page, stack)
    elif isinstance(image, Image.Image):
        yield _Pixels(pixels_of(image), os.fsdecode(getattr(image, "filename", "")) or None)
    else:
        raise TypeError(f"Expected a path, a NumPy array or a PIL image, received {type(image).__name__}.")


def load(checkpoint: FilePath, *, class_names: Sequence[str] | None = None, **settings: Any) -> Model:
    """Open a trained model for detection.

    The model makes room for a crowded image, unless DETECTION_MAX_INSTANCES, POST_NMS_ROIS_INFERENCE or PRE_NMS_LIMIT
    is set here or was given to `mrcnn.train`. It returns an object under one class only.

    Args:
        checkpoint: a .h5 file, such as `run.best`, or the name of a published detector. "coco" is one for COCO's 80
            classes, and is downloaded once. For a file from matterport's code, which stores no settings, it reads
            what the shapes tell and prints what it assumed.
        class_names: the names of the classes, with or without the background first, for a file that has none.
        settings: any of Config's, in capitals, such as DETECTION_MIN_CONFIDENCE=0.5, GPU_COUNT=2 or DEVICE="cpu".
            A BACKBONE that is a function has to be passed again, and custom parts have to be registered first.
    """
    check_setting_names("load", settings)
    start_tensorflow(settings.get("DEVICE"))
    from mrcnn.matterport.mask_rcnn import MaskRCNN

    # Keras models are full of reference cycles. Python would let several dropped ones pile up before it freed them.
    gc.collect()
    model = MaskRCNN.from_checkpoint(os.path.expanduser(checkpoint), class_names=class_names, **settings)
    model.counting = counting_of(model)
    if "INTENSITY_SCALING" not in settings:
        vars(model.config).update(pixel_defaults(model.config.to_dict()))
    return Model(model)


def counting_of(model: "MaskRCNN") -> "Counting":
    """The model's own Counting, or else one that frees each limit which the user did not set."""
    from mrcnn.inference.counting import LIMITS, Counting

    if model.counting:
        return model.counting
    config, provenance = model.config, model.inner_model.provenance
    if model.given_settings is None:
        given = [name for name in LIMITS if getattr(config, name) != getattr(Config, name)]
    elif provenance:
        given = [*model.given_settings, *provenance.given_settings]
    else:
        given = [*model.given_settings, *_given_to_its_run(Path(model.last_good_checkpoint or ""), config)]
    return Counting.of(config, given, provenance.longest_side if provenance else None)


def _given_to_its_run(checkpoint: Path, config: Config) -> list[str]:
    """The settings that the user gave to `mrcnn.train`, for a checkpoint that does not name them itself."""
    from mrcnn.training.run_record import read_record

    try:
        record = read_record(checkpoint.parent) if checkpoint.is_file() else None
    except (OSError, ValueError):  # A damaged record is no reason not to detect.
        return []
    # A setting with another value is that of a run which the checkpoint was only copied into.
    asked = record.settings if record else {}
    return [
        name for name, value in asked.items() if isinstance(value, int) and np.all(getattr(config, name, None) == value)
    ]
