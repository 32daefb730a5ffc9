"""Finding the images of a dataset that are copies of one photo, while reading as little as possible."""

import hashlib
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.image_names import ImageName, file_of
from mrcnn.datasets.thumbnails import map_images

_SAMPLE_BYTES, _CHUNK_BYTES = 2**12, 2**20


def copies(dataset: Dataset, names: Sequence[ImageName], among: Callable[[list[int]], bool] = bool) -> list[list[int]]:
    """Return sets of image ids that show one photo: Roboflow's augmentations, and exact duplicates. Sets may overlap.

    `among` tells whether a set of ids is of interest, which spares reading the files of the others.
    """
    augmented = {name.stem for name in names if name.is_augmented}
    families = sets_by(lambda x: names[x].stem if names[x].stem in augmented else None, range(len(names)))
    return list(filter(among, families)) + _duplicates(dataset, among)


def sets_by(key: Callable[[int], Hashable], image_ids: Iterable[int]) -> list[list[int]]:
    """Return each set of two or more ids that have the same key, other than None."""
    sets = defaultdict[Hashable, list[int]](list)
    for image_id in image_ids:
        sets[key(image_id)].append(image_id)
    return [ids for value, ids in sets.items() if value is not None and len(ids) > 1]


def _duplicates(dataset: Dataset, among: Callable[[list[int]], bool]) -> list[list[int]]:
    """Files are compared by their sizes, then by a sample, and only then whole. Images without files, by pixels."""
    infos = dataset.image_info
    files = ["" if getattr(info.get("photo"), "embedded", None) else file_of(info) or "" for info in infos]
    sizes = list(map(_size, files))
    pages = [getattr(info.get("photo"), "page", None) for info in infos]
    sets = sets_by(lambda x: (sizes[x], pages[x]) if sizes[x] else None, range(len(infos)))
    for is_whole in (False, True):
        sets = [part for ids in filter(among, sets) for part in _same_bytes(ids, files, is_whole)]
    # Two blank frames are equal, and yet neither is a copy of the other.
    blank = map_images(lambda _, pixels: _is_blank(pixels), dataset, [ids[0] for ids in sets])
    sets = [ids for ids, is_blank in zip(sets, blank, strict=True) if not is_blank]
    without_file = [image_id for image_id, size in enumerate(sizes) if size is None]
    if len(without_file) > 1 and among(without_file):
        digests = dict(zip(without_file, map_images(_pixel_digest, dataset, without_file), strict=True))
        sets += sets_by(digests.get, without_file)
    return list(filter(among, sets))


def _same_bytes(image_ids: list[int], files: Sequence[str], is_whole: bool) -> list[list[int]]:
    paths = {files[image_id] for image_id in image_ids}
    digests = {path: _file_digest(path, is_whole) if len(paths) > 1 else b"" for path in paths}
    return sets_by(lambda image_id: digests[files[image_id]], image_ids)


def _size(path: str) -> int | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def _file_digest(path: str, is_whole: bool) -> bytes | None:
    digest = hashlib.sha256()
    try:
        with open(path, "rb") as file:
            if not is_whole:
                file.seek(os.fstat(file.fileno()).st_size // 2)
                digest.update(file.read(_SAMPLE_BYTES))
            while is_whole and (chunk := file.read(_CHUNK_BYTES)):
                digest.update(chunk)
    except OSError:
        return None
    return digest.digest()


def _pixel_digest(_: int, pixels: np.ndarray) -> Hashable:
    return None if _is_blank(pixels) else (pixels.shape, hashlib.sha256(np.ascontiguousarray(pixels).data).digest())


def _is_blank(pixels: np.ndarray) -> bool:
    return bool((pixels[0] == pixels[0, 0]).all() and (pixels == pixels[0]).all())
