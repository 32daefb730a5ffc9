"""Reading many images quickly, and reducing each to a thumbnail by which it can be compared with others."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import cv2
import numpy as np
from PIL import Image, ImageOps

from mrcnn.datasets.annotated import reads_files
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.splits.names import file_of

_Result = TypeVar("_Result")

SIDE = 32
_BACKGROUND_SIGMA = 3  # in the thumbnail's pixels
_MOST_THREADS, _IMAGES_AT_ONCE = 8, 256


def map_images(
    function: Callable[[int, np.ndarray], _Result],
    dataset: Dataset,
    image_ids: Sequence[int],
    load: Callable[[int], np.ndarray] | None = None,
) -> Iterator[_Result | None]:
    """Yield `function(image_id, pixels [H, W, C])` for each image, or None for one that cannot be read."""

    def apply(image_id: int) -> _Result | None:
        try:
            pixels = np.atleast_3d((load or dataset.load_image)(image_id))
        except Exception:  # Training and scoring report such an image themselves, with its cause.
            return None
        return function(image_id, pixels) if pixels.ndim == 3 and pixels.size and pixels.dtype.kind in "biuf" else None

    # A user's own `load_image` need not be safe to call from several threads.
    if not reads_files(dataset):
        yield from map(apply, image_ids)
        return
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        for start in range(0, len(image_ids), _IMAGES_AT_ONCE):
            yield from pool.map(apply, image_ids[start : start + _IMAGES_AT_ONCE])


def rough_thumbnails(dataset: Dataset, image_ids: Sequence[int]) -> Iterator[np.ndarray | None]:
    """Yield each image's `thumbnail`, for which a JPEG file is decoded at a fraction of its size."""

    def load(image_id: int) -> np.ndarray:
        info = dataset.image_info[image_id]
        path = file_of(info) or ""
        if reads_files(dataset) and path.lower().endswith((".jpg", ".jpeg")) and os.path.isfile(path):
            with Image.open(path) as picture:
                picture.draft("L", (4 * SIDE, 4 * SIDE))
                return np.asarray(ImageOps.exif_transpose(picture.convert("L")))
        return dataset.load_image(image_id)

    return map_images(lambda _, pixels: thumbnail(pixels), dataset, image_ids, load)


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Return the brightness of the first three channels of [H, W, C] as float32 [SIDE, SIDE], in their own units.

    Smooth changes of brightness are taken out, since all the images from one microscope share its uneven lighting.
    """
    pixels = pixels[..., :3]
    if pixels.dtype not in (np.uint8, np.uint16):
        pixels = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    if pixels.shape[2] == 2:
        pixels = np.pad(pixels, [(0, 0), (0, 0), (0, 1)])
    grey = pixels[..., 0] if pixels.shape[2] == 1 else cv2.cvtColor(np.ascontiguousarray(pixels), cv2.COLOR_RGB2GRAY)
    small = cv2.resize(grey.astype(np.float32), (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    small -= np.median(small)
    return small - cv2.GaussianBlur(small, (0, 0), _BACKGROUND_SIGMA, borderType=cv2.BORDER_REFLECT)
