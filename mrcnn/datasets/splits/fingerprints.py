"""Recognising the images that trained a model, from a short string for each that its checkpoint stores.

A fingerprint holds a digest of the pixels, which finds exact copies, and a sketch, which finds copies that were
compressed, resized or saved at another depth. The sketch is a fixed random projection of the image's thumbnail, so the
distance between two sketches estimates the difference between the thumbnails. A name alone never identifies an image.

Checkpoints keep fingerprints for good. A change to how they are computed needs a new `_VERSION`.
"""

import base64
import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterable

import cv2
import numpy as np

from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.splits.names import file_of, name_of
from mrcnn.datasets.splits.thumbnails import SIDE, map_images, thumbnail
from mrcnn.structures.neighbours import nearest

_VERSION = "1:"
_SKETCH_LENGTH = 24
_RECORD = np.dtype(
    [
        ("digest", "<u8"),
        ("name", "<u4"),
        ("size", "<u2", 2),
        ("flags", "u1"),
        ("contrast", "<f4"),  # the thumbnail's root mean square
        ("sketch", "<f2", _SKETCH_LENGTH),  # of the thumbnail divided by its contrast, so its length is about 1
    ]
)
_LOSSY, _DEEP, _AUGMENTED = 1, 2, 4
_LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".webp", ".avif")

# These are distances between sketches. Those of unrelated images are about 1.4 apart.
_FURTHEST_COPY, _FURTHEST_RESCALED, _FURTHEST_NAMESAKE = 0.25, 0.12, 0.6
# JPEG changes a thumbnail by about max(_JPEG_ERROR / s, _LEAST_JPEG_ERROR) grey levels, where each of the thumbnail's
# pixels averages s x s pixels of the image.
_JPEG_ERROR, _LEAST_JPEG_ERROR = 8.0, 0.4
_CANDIDATES = 8


def fingerprints(dataset: Dataset) -> list[str]:
    """Return a string of 94 characters for each entry of `image_info`, or "" for an image that cannot be read.

    Each image is read once. Compare fingerprints with `seen_images`, as two copies of an image can have different ones.
    """
    records = map_images(functools.partial(_record, dataset), dataset, range(len(dataset.image_info)))
    return ["" if each is None else _VERSION + base64.b64encode(each.tobytes()).decode() for each in records]


def seen_images(dataset: Dataset, stored_fingerprints: Iterable[str]) -> list[int]:
    """Return the ids of the images that are among those with these fingerprints, or are copies of them.

    A copy may have another name, file format, size or depth. Roboflow's augmentations of one photo count as copies.
    """
    stored = _decoded(stored_fingerprints)
    if not len(stored):
        return []
    read = map_images(functools.partial(_record, dataset), dataset, range(len(dataset.image_info)))
    records = {image_id: each for image_id, each in enumerate(read) if each is not None}
    if not records:
        return []
    own = np.concatenate(list(records.values()))
    seen = np.isin(own["digest"], stored["digest"])
    seen[~seen] = _has_altered_copy(own[~seen], stored)
    found = {image_id for image_id, is_seen in zip(records, seen, strict=True) if is_seen}
    return sorted(found | _seen_namesakes(dataset, records, stored, found))


def _record(dataset: Dataset, image_id: int, pixels: np.ndarray) -> np.ndarray:
    """Return an image's fingerprint as an array of one `_RECORD`."""
    info, small = dataset.image_info[image_id], thumbnail(pixels)
    name, record = name_of(info), np.zeros(1, _RECORD)
    is_lossy = (file_of(info) or "").lower().endswith(_LOSSY_SUFFIXES)
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels).data)
    record["digest"] = np.frombuffer(digest.digest(), "<u8")[0]
    record["name"] = np.frombuffer(hashlib.sha256(name.stem.encode(errors="replace")).digest(), "<u4")[0]
    record["size"] = np.minimum(pixels.shape[:2], 2**16 - 1)
    record["flags"] = _LOSSY * is_lossy + _DEEP * (pixels.dtype != np.uint8) + _AUGMENTED * name.is_augmented
    record["contrast"], record["sketch"] = small.std(dtype=float), _sketch(small)
    return record


@functools.cache
def _projection() -> np.ndarray:
    """Return signs [_SKETCH_LENGTH, SIDE * SIDE]. A hash makes them, as NumPy's random numbers may change."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"mrcnn").digest(_SKETCH_LENGTH * SIDE**2 // 8), np.uint8))
    return (2.0 * bits - 1).reshape(_SKETCH_LENGTH, -1) / np.sqrt(_SKETCH_LENGTH)


def _sketch(small: np.ndarray) -> np.ndarray:
    values = small.ravel().astype(float)
    return _projection() @ values / (np.linalg.norm(values) or 1)


def _decoded(texts: Iterable[str]) -> np.ndarray:
    """Return the distinct records. Fingerprints of another version cannot be compared, and are passed over."""
    records = (base64.b64decode(text[len(_VERSION) :]) for text in dict.fromkeys(texts) if text.startswith(_VERSION))
    return np.frombuffer(b"".join(each for each in records if len(each) == _RECORD.itemsize), _RECORD)


def _has_altered_copy(own: np.ndarray, stored: np.ndarray) -> np.ndarray:
    """Return bool [len(own)]: whether a stored image differs from each by no more than converting it would explain."""
    distances, places = nearest(stored["sketch"], own["sketch"], _CANDIDATES)
    return np.any(distances < _tolerance(own[:, None], stored[places]), axis=1)


def _tolerance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the greatest distance between the sketches of two records at which they count as one picture.

    Images from a fixed camera differ only in a few small objects, so the tolerance is no wider than the conversion
    needs. Two lossless files of one size and depth have no tolerance: their digests would have been equal.
    """
    contrast = np.minimum(first["contrast"], second["contrast"])
    cell = np.sqrt(np.minimum(first["size"].prod(-1, float), second["size"].prod(-1, float))) / SIDE
    compression = np.maximum(_JPEG_ERROR / cell, _LEAST_JPEG_ERROR) / np.maximum(contrast, 1e-6)
    is_resized = (first["size"] != second["size"]).any(-1)
    is_lossy = (first["flags"] | second["flags"]) & _LOSSY > 0
    tolerance = np.where(is_lossy | is_resized, compression * (1 + is_resized), 0)
    tolerance = np.maximum(tolerance, _FURTHEST_RESCALED * ((first["flags"] ^ second["flags"]) & _DEEP > 0))
    # All blank images have one sketch, whatever their colour.
    return np.minimum(tolerance, _FURTHEST_COPY) * (contrast > 0)


def _seen_namesakes(dataset: Dataset, records: dict[int, np.ndarray], stored: np.ndarray, seen: set[int]) -> set[int]:
    """Find the copies that differ too much for their pixels alone to tell, with the help of their names.

    These are Roboflow's augmentations, and 8-bit views of deeper images, in which the brightest pixels are clipped.
    """
    places, families = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
    for place, name in enumerate(stored["name"].tolist()):
        places[name].append(place)
    augmented, rescaled = set[int](), set[int]()
    for image_id, (record,) in records.items():
        namesakes = stored[places.get(name := int(record["name"]), [])]
        if ((namesakes["flags"] | record["flags"]) & _AUGMENTED).any():
            families[name].append(image_id)
        views = namesakes["sketch"][(namesakes["flags"] ^ record["flags"]) & _DEEP > 0]
        if _nearest(record["sketch"][None], views) < _FURTHEST_NAMESAKE:
            rescaled.add(image_id)

    def resembles(image_id: int, pixels: np.ndarray) -> bool:
        namesakes = stored["sketch"][places[int(records[image_id]["name"][0])]]
        return (
            _nearest(np.array([_sketch(view) for view in _turned(thumbnail(pixels))]), namesakes) < _FURTHEST_NAMESAKE
        )

    doubtful = [image_id for family in families.values() if seen.isdisjoint(family) for image_id in family]
    alike = seen | {x for x, found in zip(doubtful, map_images(resembles, dataset, doubtful), strict=True) if found}
    confirmed = [family for family in families.values() if not alike.isdisjoint(family)]
    # If the pixels confirm a third of the shared names, the data has one origin, and the other names count too.
    augmented.update(*(families.values() if 3 * len(confirmed) >= len(families) else confirmed))
    return augmented | rescaled


def _turned(small: np.ndarray) -> Iterable[np.ndarray]:
    """Yield a thumbnail in each mirroring and quarter turn, and tilted by up to 15 degrees."""
    for angle in range(-15, 16, 5):
        matrix = cv2.getRotationMatrix2D(((SIDE - 1) / 2, (SIDE - 1) / 2), angle, 1)
        tilted = cv2.warpAffine(small, matrix, (SIDE, SIDE))
        yield from (np.rot90(side, turns) for side in (tilted, tilted.T) for turns in range(4))


def _nearest(first: np.ndarray, second: np.ndarray) -> float:
    """Return the least distance between the sketches [N, L] and [M, L]. The sketches of blank images are ignored."""
    first, second = (each[each.any(axis=1)].astype(float) for each in (first, second))
    return float(np.linalg.norm(first[:, None] - second, axis=2).min(initial=np.inf))
