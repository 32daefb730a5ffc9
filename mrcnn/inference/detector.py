"""From users' images to `detect`'s results: batches, tiles, and the forms of masks."""

import contextlib
import dataclasses
import itertools
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mrcnn.config import Config
from mrcnn.conventions import conventions_of
from mrcnn.datasets.dataset import DatasetError
from mrcnn.inference.counting import REPEATS, Counting, held_limits
from mrcnn.inference.limit import report_capped
from mrcnn.inference.oversize import SURE, OversizeWatch
from mrcnn.inference.predictor import Predictor
from mrcnn.inference.unmolding import unmolder_for
from mrcnn.io.pixels.scaling import ScaledImage
from mrcnn.loader.contract import check_finite, conform_image, range_warning, scaled_once
from mrcnn.network.crowds import CAPPED
from mrcnn.structures.borders import Borders
from mrcnn.structures.masks import SAME_BOX_IOU, SAME_MASK_IOU
from mrcnn.structures.patches import in_form
from mrcnn.structures.tiles import merge_tiles, tile_boxes

Detections = dict[str, Any]
Item = TypeVar("Item")


class Molded(NamedTuple):
    """One image as the network takes it, and where it came from. Lengths are in pixels."""

    image: np.ndarray
    meta: np.ndarray
    window: Sequence[int]  # the part of `image` that is not padding
    original_shape: Sequence[int]
    origin: Sequence[int] = (0, 0)  # (y, x) of a tile in its whole image
    whole_size: Sequence[int] | None = None  # (height, width) of that image


@contextlib.contextmanager
def _naming(number: int, several: bool) -> Iterator[None]:
    """Images are molded one by one, so an error from there cannot say which it was."""
    try:
        yield
    except DatasetError as error:
        if several:
            error.args = (f"Image {number}: {error}",)
        raise


@dataclasses.dataclass
class Detector:
    """Gives each detection's mask in the form `masks`.

    Attributes:
        mold, unmold: as MaskRCNN's `mold_inputs` and `unmold_detections`, which subclasses override. The second is
            used for full masks.
        observe: gets each molded image before the network does.
        warned: the warnings that the model has given, and does not repeat.
        counting: None for matterport's results.
        oversize: the model's watch for images that need tiles, which only `counting` consults.
    """

    predict: Predictor
    config: Config
    mold: Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]
    unmold: Callable[..., Sequence[np.ndarray]]
    observe: Callable[[Molded], None]
    masks: str | None
    warned: set[str]
    counting: Counting | None
    oversize: OversizeWatch

    def whole(self, images: Iterable[np.ndarray]) -> list[Detections]:
        results, capped, several = list[Detections](), list[bool](), operator.length_hint(images) > 1
        for batch in _batches(enumerate(images), max(self.config.BATCH_SIZE, 1)):
            molded = []
            for number, image in batch:
                with _naming(number, several):
                    molded.append(self._molded(scaled_once(image, self.config, "the image")))
                self._warn_of_range(np.asarray(image))
            found, is_capped = self._run(molded, self.masks, first=len(results))
            for (_, image), each, own in zip(batch, molded, found, strict=True):
                self._check_size(image, each, own)
            results += found
            capped += is_capped
        return self._reported(results, capped)

    def tiled(self, images: Iterable[np.ndarray], side: int, overlap: int | None) -> list[Detections]:
        results, capped, several = [], [], operator.length_hint(images) > 1
        for number, image in enumerate(images):
            with _naming(number, several):
                found, is_capped = self._one_tiled(image, side, overlap)
            results.append(found)
            capped.append(is_capped)
        return self._reported(results, capped, tiled=True)

    def molded(self, images: Iterable[Molded], masks: str | None) -> list[Detections]:
        return self._reported(*self._run(images, masks))

    @property
    def _tidy(self) -> bool:
        return bool(self.predict.rules and self.predict.rules.tidy)

    def _reported(self, results: list[Detections], capped: list[bool], *, tiled: bool = False) -> list[Detections]:
        report_capped(capped, held_limits(self.predict.network.config, self.counting), tiled=tiled, stacklevel=4)
        return results

    def _run(self, images: Iterable[Molded], masks: str | None, first: int = 0) -> tuple[list[Detections], list[bool]]:
        """The results, and for each whether it reached a limit. Errors number the images from `first`."""
        results: list[Detections] = []
        capped: list[bool] = []
        for batch in _batches(images, max(self.config.BATCH_SIZE, 1)):
            for number, each in enumerate(batch, first + len(results)):
                check_finite(each.image, f"molded image {number}")
                self.observe(each)
            frames = [np.array([*each.window, *each.original_shape[:2], *each.origin]) for each in batch]
            outputs = self.predict([each.image for each in batch], [each.meta for each in batch], frames)
            # Without `counting`, an image is capped if it filled every slot, those with empty boxes included.
            capped += [bool(own.pop(CAPPED, own["detections"][-1, 4] > 0)) for own in outputs]
            results += [self._unmolded(own, each, masks) for own, each in zip(outputs, batch, strict=True)]
        return results, capped

    def _warn_of_range(self, pixels: np.ndarray) -> None:
        if (message := range_warning(pixels, self.config)) and message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=1)

    def _check_size(self, image: np.ndarray, molded: Molded, found: Detections) -> None:
        def search(tiles: np.ndarray) -> list[np.ndarray]:
            quiet = dataclasses.replace(self, observe=lambda _: None)
            results, _ = quiet._run(self._tiles(scaled_once(image, self.config, "the image"), tiles), None)
            return [each["rois"][each["scores"] >= SURE] for each in results]

        if self.counting and self._tidy:
            borders, sure = _borders(molded), found["rois"][found["scores"] >= SURE]
            self.oversize.check(self.config, self.counting.trained_side, borders.size, borders.pixel, sure, search)

    def _molded(self, image: np.ndarray) -> Molded:
        pixels, meta, window = (part[0] for part in self.mold([image]))
        return Molded(pixels, meta, window, np.shape(image))

    def _tiles(self, pixels: np.ndarray, tiles: np.ndarray) -> Iterator[Molded]:
        for y1, x1, y2, x2 in tiles:
            yield self._molded(pixels[y1:y2, x1:x2])._replace(origin=(y1, x1), whole_size=pixels.shape[:2])

    def _one_tiled(self, image: np.ndarray, side: int, overlap: int | None) -> tuple[Detections, bool]:
        if np.ndim(image) not in (2, 3) or not np.size(image):
            conform_image(image, self.config, "the image")  # raises
        # Before it is cut, or each tile would have percentiles of its own.
        pixels = scaled_once(image if isinstance(image, ScaledImage) else np.asarray(image), self.config, "the image")
        self._warn_of_range(pixels)
        size = pixels.shape[0], pixels.shape[1]
        tiles = tile_boxes(size, side, overlap)
        results, capped = self._run(self._tiles(pixels, tiles), "patches")
        same_object = SAME_BOX_IOU if results[0]["masks"] is None else SAME_MASK_IOU
        return merge_tiles(size, tiles, results, self.masks, same_object if self._tidy else None), any(capped)

    def _unmolded(self, outputs: dict[str, np.ndarray], molded: Molded, form: str | None) -> Detections:
        config, place = self.predict.network.config, (molded.original_shape, molded.image.shape, molded.window)
        if (dropped := outputs.pop(REPEATS, None)) is not None:
            outputs = {name: rows[~dropped] for name, rows in outputs.items()}
        detections, masks = outputs.pop("detections"), outputs.pop("masks", None)
        found = unmolder_for(conventions_of(config))(detections, *place)
        borders = _borders(molded) if self._tidy else None
        boxes = borders.boxes(found.boxes) if borders else found.boxes
        values: Sequence[Any] = boxes, found.class_ids, found.scores, None
        if masks is not None and form == "full" and not borders:
            # Only each detection's own class was computed; a view offers it as every class.
            values = self.unmold(
                detections, np.broadcast_to(masks[..., None], (*masks.shape, config.NUM_CLASSES)), *place
            )
        elif masks is not None:
            placed = found.masks(masks[found.rows])
            placed = borders.masks(found.boxes, placed) if borders else placed
            values = *values[:3], in_form(form, found.size, boxes, placed)
        result = dict(zip(("rois", "class_ids", "scores", "masks"), values, strict=True))
        return result | {name: rows[found.rows] for name, rows in outputs.items()}


def _borders(molded: Molded) -> Borders:
    size, (y1, x1, y2, x2) = (int(molded.original_shape[0]), int(molded.original_shape[1])), molded.window
    outer = np.hstack([np.equal(molded.origin, 0), np.add(molded.origin, size) == (molded.whole_size or size)])
    return Borders(size, max(size) / float(max(y2 - y1, x2 - x1)), outer)


def _batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch
