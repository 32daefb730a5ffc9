"""The Model behind a MaskRCNN. It follows the MaskRCNN's attributes, and calls the methods that a subclass overrides.

matterport's dicts, with their [H, W, N] stacks of masks, are made here and nowhere else.
"""

import contextlib
import copy
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

import numpy as np

from mrcnn.config import Config
from mrcnn.detections import Detections
from mrcnn.inference.counting import Counting
from mrcnn.inference.engine import Engine, Prediction
from mrcnn.inference.model import Model
from mrcnn.inference.molding import Molded
from mrcnn.inference.oversize import OversizeWatch
from mrcnn.keypoint_layout import layout_of
from mrcnn.matterport.inspection import log
from mrcnn.structures.anchors import image_anchors
from mrcnn.structures.patches import Patches, Placed, in_form

Result = dict[str, Any]  # This is what `MaskRCNN.detect` returns for one image.
Value = TypeVar("Value")


class Wrapped(Protocol):
    """The parts of a MaskRCNN that its Model uses."""

    mode: str
    anchors: np.ndarray

    @property
    def detect(self) -> Callable[..., list[Result]]: ...
    @property
    def mold_inputs(self) -> Callable[..., Sequence[np.ndarray]]: ...
    @property
    def unmold_detections(self) -> Callable[..., Sequence[np.ndarray]]: ...
    def overrides(self, method: str) -> bool: ...
    def check_can_detect(self, method: str) -> None: ...
    def as_model(self) -> Model: ...
    def rebuilt(self, config: Config) -> "Wrapped": ...
    def export(self, path: Any, *, masks: str | None, input_type: str | None) -> None: ...


class _Shared(Generic[Value]):
    """An attribute of the Model that is the MaskRCNN's attribute `name`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, model: "MaskRCNNModel", _: type | None = None) -> Value:
        return cast(Value, self) if model is None else getattr(model.wrapped, self.name)

    def __set__(self, model: "MaskRCNNModel", value: Value) -> None:
        setattr(model.wrapped, self.name, value)


class _MaskStack(NamedTuple):
    """The masks [H, W, N] that `unmold_detections` returned, which `detect` hands on unchanged."""

    stack: np.ndarray

    @property
    def size(self) -> tuple[int, int]:
        return self.stack.shape[0], self.stack.shape[1]

    def placed(self) -> Iterable[Placed]:
        return Patches.from_dense(self.stack).placed()


class _Beneath(threading.local):
    """The Detections that our `detect` made while this thread was in a subclass's `detect`.

    The subclass returns dicts of its own, and a dict cannot say that its image was capped.
    """

    found: list[Detections] | None = None

    @contextlib.contextmanager
    def collecting(self) -> Iterator[list[Detections]]:
        outer, self.found = self.found, []
        try:
            yield self.found
        finally:
            self.found = outer


_beneath = _Beneath()


class MaskRCNNModel(Model):
    """A Model whose state is that of the MaskRCNN `wrapped`."""

    _config = cast(Config, _Shared("config"))
    engine = cast(Engine, _Shared("engine"))
    known_names = cast("list[str] | None", _Shared("class_names"))
    checkpoint = cast("str | None", _Shared("last_good_checkpoint"))
    given_settings = cast("tuple[str, ...] | None", _Shared("given_settings"))
    counting = cast("Counting | None", _Shared("counting"))
    warned = cast("set[str]", _Shared("_warned"))
    oversize = cast(OversizeWatch, _Shared("_oversize"))
    mask_rcnn = cast(Any, property(lambda model: model.wrapped))
    concurrency = 1  # The methods of a user's subclass may not allow for several threads.
    wrapped: Wrapped
    verbose = 0
    full_masks = False  # Whether the masks of whole images come from `unmold_detections`.

    @classmethod
    def of(cls, wrapped: Wrapped, *, verbose: int = 0, full_masks: bool = False) -> "MaskRCNNModel":
        model = cls.__new__(cls)
        model.wrapped, model.in_training = wrapped, wrapped.mode == "training"
        model.verbose, model.full_masks = verbose, full_masks
        return model

    def rebuilt(self, config: Config) -> Model:
        return self.wrapped.rebuilt(config).as_model()

    def with_config(self, config: Config) -> Model:
        _ = self.engine  # The MaskRCNN makes its engine when that is first read, and the copy has to share it.
        twin = self.of(copy.copy(self.wrapped))
        twin._config = config
        return twin

    def export(self, path: Any, *, masks: str | None = "full", input_type: str | None = None) -> None:
        self.wrapped.export(path, masks=masks, input_type=input_type)

    def find(
        self, images: Iterable[np.ndarray], *, tile: int | None = None, overlap: int | None = None, paste: bool = True
    ) -> list[Detections]:
        self.wrapped.check_can_detect("detect")
        if not (self.wrapped.overrides("detect") or self.wrapped.overrides("unmold_detections")):
            return super().find(images, tile=tile, overlap=overlap, paste=paste)

        images, detect = list(images), self.wrapped.detect
        options: dict[str, object] = {k: x for k, x in (("tile", tile), ("overlap", overlap)) if x is not None}
        # A subclass that was written for matterport's code knows only full masks, but those of a tiled image are huge.
        if (tile or self.config.IMAGE_SCALE) and _accepts(detect, "masks"):
            options["masks"] = "patches"
        with _beneath.collecting() as searched:
            results = detect(images, **options)
        names, layout = self.class_names, layout_of(self.config)
        pairs = zip(images, map(_with_bool_masks, results), strict=True)
        found = [Detections(np.asanyarray(image), result, names, layout) for image, result in pairs]
        for index, each in enumerate(found):
            # The subclass may have searched each image several times, or not through our `detect` at all.
            own = [searched[index]] if len(searched) == len(found) else searched
            each.capped = any(x.capped for x in own)
            each.size_warning = next((x.size_warning for x in own if x.size_warning), None)
        return found

    def detect(
        self, images: Sequence[np.ndarray], form: str | None, tile: int | None, overlap: int | None
    ) -> list[Result]:
        """Do the work of `MaskRCNN.detect`. `form` is its argument `masks`."""
        found = super().find(images, tile=tile, overlap=overlap, paste=False)
        return self._results(found, form, tiled=bool(tile or self.config.IMAGE_SCALE))

    def detect_molded(self, images: Iterable[Molded]) -> list[Result]:
        """Do the work of `MaskRCNN.detect_molded`."""
        found: list[Detections] = []
        for batch in self._batches(images):
            pairs = zip(self._predict(batch, len(found)), batch, strict=True)
            found += [self._unmold(prediction, molded, molded.image, False) for prediction, molded in pairs]
        return self._results(found, "full", tiled=False)

    def _results(self, found: list[Detections], form: str | None, tiled: bool) -> list[Result]:
        if _beneath.found is None:
            self.warn_if_capped(found, tiled=tiled, stacklevel=4)
        else:
            _beneath.found += found
        return [_as_result(each, form) for each in found]

    def _mold(self, image: np.ndarray) -> Molded:
        pixels, meta, window = (part[0] for part in self.wrapped.mold_inputs([image]))
        return Molded(pixels, meta, window, np.shape(image))

    def _with_extra_scales(self, found: Detections, molded: Molded) -> Detections:
        if len(self.config.DETECTION_EXTRA_SCALES) and self.wrapped.overrides("mold_inputs"):
            raise TypeError("Your own mold_inputs makes one size only. Set DETECTION_EXTRA_SCALES to [].")
        return super()._with_extra_scales(found, molded)

    def _predict(self, batch: Sequence[Molded], first_number: int) -> list[Prediction]:
        for molded in batch:
            self.wrapped.anchors = image_anchors(self.engine.config, molded.image.shape)
            if self.verbose:
                log("molded_image", molded.image)
                log("image_meta", molded.meta)
        return super()._predict(batch, first_number)

    def _unmold(self, prediction: Prediction, molded: Molded, image: np.ndarray, paste: bool) -> Detections:
        found, masks = super()._unmold(prediction, molded, image, paste), prediction.masks
        if masks is None or not self.full_masks or molded.whole_size or self._tidies:
            return found
        # Only each detection's own class was computed, so a view offers that mask for every class.
        by_class = np.broadcast_to(masks[..., None], (*masks.shape, self.engine.config.NUM_CLASSES))
        place = molded.original_shape, molded.image.shape, molded.window
        boxes, class_ids, scores, stack = self.wrapped.unmold_detections(prediction.detections, by_class, *place)
        outputs = {**found.outputs, "rois": boxes, "class_ids": class_ids, "scores": scores, "masks": _MaskStack(stack)}
        return Detections(image, outputs, found.class_names, found.keypoint_layout, capped=found.capped)


def _as_result(found: Detections, form: str | None) -> Result:
    masks: object = (source := found.mask_source)
    if isinstance(source, _MaskStack):
        masks = source.stack
    elif source is not None:
        masks = in_form(form, source.size, found.boxes, source.placed())
    return {"rois": found.boxes, "class_ids": found.class_ids, "scores": found.scores, "masks": masks} | found.outputs


def _with_bool_masks(result: Result) -> Result:
    masks = result.get("masks")
    return {**result, "masks": masks > 0.5} if isinstance(masks, np.ndarray) and masks.dtype != bool else result


def _accepts(function: Callable[..., object], keyword: str) -> bool:
    parameters = inspect.signature(function).parameters
    return keyword in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
