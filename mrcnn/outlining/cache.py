"""SAM's outlines of labelled boxes, kept in the user's cache with one file for each image."""

import hashlib
import warnings
import zlib
from pathlib import Path

import msgspec
import numpy as np
import platformdirs

from mrcnn.datasets.regions import CocoRuns, Regions, at_full_size
from mrcnn.io.files import atomic_path
from mrcnn.outlining.outliner import SAM, VERSION, Outlines
from mrcnn.structures.patches import run_lengths


class _Entry(msgspec.Struct):
    masks: list[str]  # COCO's compressed run lengths
    qualities: list[float]


class OutlineCache:
    """A damaged file counts as absent, and a folder that cannot be written costs only a warning."""

    def __init__(self) -> None:
        self._folder = platformdirs.user_cache_path("mask-rcnn") / "outlines"
        self._has_warned = False

    def file_for(self, image: np.ndarray, boxes: np.ndarray) -> Path:
        """Return the file for the outlines of `boxes` [N, 4] in `image`, named by a digest of both."""
        digest = hashlib.sha256(repr((SAM, VERSION, image.shape, image.dtype.str, boxes.tolist())).encode())
        digest.update(np.ascontiguousarray(image).data)
        name = digest.hexdigest()[:32]
        return self._folder / name[:2] / name[2:]

    def read(self, file: Path, size: tuple[int, int]) -> Outlines | None:
        try:
            # zlib's checksum shows whether the file is as it was written.
            entry = msgspec.json.decode(zlib.decompress(file.read_bytes()), type=_Entry)
        except (OSError, zlib.error, msgspec.DecodeError):
            return None
        masks = at_full_size(Regions(size, [[CocoRuns(counts.encode())] for counts in entry.masks]))
        return Outlines(masks, np.array(entry.qualities, np.float32))

    def write(self, file: Path, outlines: Outlines) -> None:
        masks = [run_lengths(outlines.masks.size, *placed)["counts"] for placed in outlines.masks.placed()]
        entry = _Entry(masks, np.nan_to_num(outlines.qualities).tolist())
        try:
            with atomic_path(file) as scratch:
                scratch.write_bytes(zlib.compress(msgspec.json.encode(entry)))
        except OSError as error:
            if not self._has_warned:
                warnings.warn(
                    f"The outlines cannot be kept in {self._folder}, so the next run makes them again: {error}. "
                    "Make room there, or set XDG_CACHE_HOME to a folder that you can write to.",
                    stacklevel=1,
                )
            self._has_warned = True
