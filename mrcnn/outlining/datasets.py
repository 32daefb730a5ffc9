"""Outlining the objects of a dataset that have only a box."""

import collections
import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from tqdm import tqdm

from mrcnn.config import Config
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.model_outlines import ImageOutlines, with_outlines
from mrcnn.datasets.regions import CocoRuns, at_full_size
from mrcnn.datasets.true_masks import has_true_mask, images_with_boxes, true_mask_share
from mrcnn.loader.contract import UnreadableImageError, read_image, read_instances, reading_masks
from mrcnn.outlining.cache import OutlineCache
from mrcnn.outlining.outliner import SAM, Outlines, is_doubtful, outline
from mrcnn.structures.patches import Patches, run_lengths, within

if TYPE_CHECKING:
    from mrcnn.network.distribute.replicas import Replicas

_CPU_SECONDS_AN_IMAGE = 3
_SECONDS_BETWEEN_LOG_LINES = 30
_WITHOUT_MASKS = "To train a detector of boxes, which needs no outlines, pass --set USE_MASKS=False."
# Data in which this share of the objects have true masks can train without SAM.
_ENOUGH_TRUE_MASKS = 0.5


class SamUnavailableError(OSError):
    """SAM's weights could not be downloaded or read."""


def for_training(
    training: Dataset, validation: Dataset, config: Config, replicas: "Replicas"
) -> tuple[Dataset, Dataset]:
    """Return the datasets for a mask head that must learn no rectangles. All machines must call this together.

    Validation's boxes are not outlined, since no score may rest on a model's outlines. Its mask loss leaves them out.
    """
    image_ids = images_with_boxes(training)
    if not (image_ids or images_with_boxes(validation)):
        return training, validation
    remaining = _in_step(image_ids, replicas)
    try:
        outlines = outline_images(training, remaining, len(image_ids), config, _WITHOUT_MASKS)
    except SamUnavailableError as error:
        if true_mask_share(training) < _ENOUGH_TRUE_MASKS:
            raise
        warnings.warn(f"Without SAM, the objects that have only a box train no masks. {error.__cause__}", stacklevel=1)
        outlines = {}
        collections.deque(remaining, maxlen=0)  # The other machines may still be outlining.
    kept, doubtful = sum(len(x.objects) for x in outlines.values()), sum(x.doubtful for x in outlines.values())
    if kept or doubtful:
        print(
            f"{kept + doubtful} training objects have only a box. The masks are learned from SAM's outlines of {kept}, "
            f"and {doubtful} with doubtful outlines train only the boxes and classes.",
            flush=True,
        )
    if doubtful > kept and not true_mask_share(training):
        warnings.warn(
            f"Most of SAM's outlines are doubtful, so the masks may be poor. `mrcnn dataset --outline` writes the "
            f"outlines for you to look at. {_WITHOUT_MASKS}",
            stacklevel=1,
        )
    return with_outlines(training, outlines), with_outlines(validation, {})


def _in_step(image_ids: Sequence[int], replicas: "Replicas") -> Iterator[int]:
    """Yield all the images, this machine's share first. If machines share a cache, the others are in it by then.

    The machines meet after each image, so that none of them waits for longer than CLUSTER_TIMEOUT allows.
    """
    for turn in range(replicas.machines):
        for image_id in image_ids[(replicas.machine + turn) % replicas.machines :: replicas.machines]:
            yield image_id
            replicas.sum_over_machines([1])
        # A machine whose share was shorter goes on meeting the others, until none of them reports an image.
        while replicas.sum_over_machines([0])[0]:
            pass


def outline_images(
    dataset: Dataset, image_ids: Iterator[int], count: int, config: Config, advice: str
) -> dict[int, ImageOutlines]:
    """Return the outlines of `count` images by their ids, from the cache or else from SAM.

    `config` says how pixels are read and scaled. `advice` is a sentence on how to do without the outlines. An image
    that cannot be read is passed over, as whatever reads it next reports it.
    """
    cache, outlines, progress = OutlineCache(), {}, None
    with contextlib.ExitStack() as stack:
        for done, image_id in enumerate(image_ids):
            with contextlib.suppress(UnreadableImageError):
                image, objects, boxes = _read(dataset, config, image_id)
                file = cache.file_for(image, boxes.boxes)
                if len(objects):
                    if (found := cache.read(file, boxes.size)) is None:
                        if progress is None:
                            progress = stack.enter_context(_start_progress(done, count, advice))
                        cache.write(file, found := _outline(image, boxes.boxes, config.DEVICE, advice))
                    outlines[image_id] = _trusted(found, objects, boxes)
            if progress is not None:
                progress.update()
    return outlines


def _read(dataset: Dataset, config: Config, image_id: int) -> tuple[np.ndarray, np.ndarray, Patches]:
    """Return the image, the indices of the objects that need an outline, and their boxes as masks."""
    image = read_image(dataset, config, image_id)
    masks, class_ids = read_instances(dataset, config, image_id, image.shape)
    objects = np.flatnonzero((class_ids > 0) & ~has_true_mask(dataset, image_id, len(class_ids)))
    with reading_masks(dataset, image_id):
        boxes = at_full_size(masks.select(objects))
    visible = np.flatnonzero(boxes.boxes.any(1))
    return image, objects[visible], boxes.select(visible)


def _start_progress(done: int, count: int, advice: str) -> tqdm:
    minutes = (count - done) * _CPU_SECONDS_AN_IMAGE / 60
    duration = f"{minutes / 60:.0f} hours" if minutes > 120 else f"{max(minutes, 1):.0f} minute(s)"
    print(
        f"Outlining the boxes of {count - done} image(s) with {SAM}, which can take about {duration} on a CPU. "
        f"The outlines are kept for the next time. {advice}",
        flush=True,
    )
    interval = 0.2 if sys.stdout.isatty() or "ipykernel" in sys.modules else _SECONDS_BETWEEN_LOG_LINES
    return tqdm(desc="Outlining", total=count, initial=done, unit=" images", file=sys.stdout, mininterval=interval)


def _outline(image: np.ndarray, boxes: np.ndarray, device: str, advice: str) -> Outlines:
    try:
        return outline(image, boxes, exact=True, device=device)
    except OSError as error:
        message = f"Some objects have only a box, and outlining them needs SAM. {advice} {error}"
        raise SamUnavailableError(message) from error


def _trusted(found: Outlines, objects: np.ndarray, boxes: Patches) -> ImageOutlines:
    """Cut each outline to its box, which may be a turned one, and keep those that are not doubtful."""
    pairs = zip(boxes.boxes.tolist(), boxes.pieces, found.masks.placed(), strict=True)
    masks = Patches.trimmed(boxes.size, ((*box[:2], within(box, *own) & inside) for box, inside, own in pairs))
    # An object need not reach the sides of the upright box around its turned one, so it is not judged by them.
    is_upright = np.array([[inside.all()] for inside in boxes.pieces])
    doubtful = is_doubtful(Outlines(masks, found.qualities), np.where(is_upright, boxes.boxes, masks.boxes))
    kept = np.flatnonzero(~doubtful & masks.boxes.any(1))
    masks, labelled = masks.select(kept), boxes.boxes[kept]
    spans = (masks.boxes[:, 2:] - masks.boxes[:, :2]) / (labelled[:, 2:] - labelled[:, :2])
    runs = [CocoRuns(run_lengths(masks.size, *placed)["counts"].encode()) for placed in masks.placed()]
    return ImageOutlines(objects[kept], labelled, runs, spans.min(1), len(objects) - len(kept))
