"""Read image files as upright RGB arrays, at the depth they were saved with."""

from __future__ import annotations

import io
import os
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import cv2
import numpy as np
import simplejpeg
from PIL import Image, UnidentifiedImageError

_ORIENTATION_TAG = 274
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_DEPTH_OFFSET = 24
_URL_TIMEOUT_SECONDS = 60


def read_image(path: str | os.PathLike[str]) -> np.ndarray:
    """Return the picture in a file, or at an http(s) URL, as RGB [H, W, 3].

    Grey, 1-bit, palette and CMYK pictures become RGB, and alpha is dropped. The dtype is uint8 unless the file
    holds more: 16-bit, 32-bit and float values come back unscaled. A TIFF of five or more channels keeps them all.

    EXIF orientation is applied, so the array is what a browser, and an annotation tool that runs in one, shows.

    Raises:
        OSError: the file is missing, is not an image, or is damaged or cut off.
    """
    with _opened(path) as file:
        return _as_rgb(_decode(file.read()))


def decode_image(data: bytes, name: str) -> np.ndarray:
    """`read_image` for a file's bytes. `name` follows "the image" in messages."""
    with _explaining(name):
        return _as_rgb(_decode(data))


def read_palette_indices(path: str | os.PathLike[str]) -> np.ndarray | None:
    """Return the upright uint8 [H, W] indices of a palette picture, or None for any other kind."""
    with _opened(path) as file:
        picture = _identify(file)
        return _upright(np.asarray(picture), _orientation(picture)) if picture and picture.mode == "P" else None


def _as_rgb(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.shape[2] <= 2:
        pixels = np.repeat(pixels[..., :1], 3, axis=2)
    elif pixels.shape[2] == 4:
        pixels = pixels[..., :3]
    return np.require(pixels, pixels.dtype.newbyteorder("="), ["C", "W"])


def read_header(path: str | os.PathLike[str]) -> tuple[int, int, int]:
    """Return the height and width in pixels that `read_image` will give, and the EXIF orientation (1 to 8)."""
    with _opened(path) as file:
        # A TIFF's shape depends on its pages, and on which library ends up reading it.
        if file.read(4) not in _TIFF_SIGNATURES and (picture := _identify(file)):
            orientation = _orientation(picture)
            height, width = picture.size if orientation >= 5 else picture.size[::-1]
            return height, width, orientation
    height, width = read_image(path).shape[:2]
    return height, width, 1


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file, and turn whatever goes wrong while it is read into an OSError that names it."""
    name = os.fsdecode(path)
    try:
        if name.startswith(("http://", "https://")):
            with urllib.request.urlopen(name, timeout=_URL_TIMEOUT_SECONDS) as response:
                file: BinaryIO = io.BytesIO(response.read())
        else:
            file = open(name, "rb")  # noqa: SIM115
    except OSError as error:
        where = "" if os.path.isabs(name) or "://" in name else f", which is relative to {os.getcwd()}"
        kind = type(error) if type(error).__module__ == "builtins" else OSError
        raise kind(f"Cannot open the image {name}: {error.strerror or error}. Check the path{where}.") from error
    with _explaining(name), file:
        yield file


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Image.DecompressionBombError as error:
        raise OSError(
            f"The image {name} is too large: {error} Cut it into tiles, or raise PIL.Image.MAX_IMAGE_PIXELS."
        ) from error
    except Exception as error:  # decoders report damage with a dozen exception types
        raise OSError(
            f"Cannot read the image {name}: {str(error).rstrip('.')}. "
            "If it is damaged or cut off, copy it again; otherwise save it as PNG or JPEG."
        ) from error


def _identify(file: BinaryIO) -> Image.Image | None:
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        return None


def _decode(data: bytes) -> np.ndarray:
    """Return upright pixels, [H, W] or [H, W, C], colours in RGB order."""
    if not data:
        raise ValueError("the file is empty")
    picture = _identify(io.BytesIO(data))
    if data[:4] in _TIFF_SIGNATURES:
        return _decode_tiff(data, picture)
    if picture is None:
        return _decode_with_opencv(data)
    orientation = _orientation(picture)
    # Pillow keeps only 8 bits a channel of colour pictures, and these formats can hold 16.
    if picture.format in ("PPM", "JPEG2000") or (picture.format == "PNG" and data[_PNG_DEPTH_OFFSET] == 16):
        picture.verify()
        return _upright(_decode_with_opencv(data), orientation)
    if picture.format == "JPEG" and picture.mode == "RGB":
        # Pillow's pixels without its three copies of them. Any flaw in the file leaves it to Pillow to judge.
        with suppress(ValueError):
            return _upright(simplejpeg.decode_jpeg(data, strict=True), orientation)
    return _upright(_decode_with_pillow(picture), orientation)


def _decode_with_pillow(picture: Image.Image) -> np.ndarray:
    if picture.mode == "P":
        # By way of RGBA, or Pillow warns about a palette with transparency.
        picture = picture.convert("RGBA")
    elif picture.mode not in ("RGB", "RGBA", "L", "LA", "F") and not picture.mode.startswith("I"):
        picture = picture.convert("RGB")
    return np.asarray(picture)


def _decode_with_opencv(data: bytes) -> np.ndarray:
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("it is not a whole picture in a known format")
    return pixels[..., 2::-1] if pixels.ndim == 3 and pixels.shape[2] >= 3 else pixels


def _decode_tiff(data: bytes, picture: Image.Image | None) -> np.ndarray:
    """Pillow and OpenCV turn a TIFF upright themselves; tifffile does not."""
    import tifffile  # comes with scikit-image; imported late, as few datasets need it

    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        series, page = tiff.series[0], tiff.series[0].keyframe
        one_page = series.size == page.size
        if picture is not None and one_page and page.samplesperpixel <= 4 and np.max(page.bitspersample) <= 8:
            return _decode_with_pillow(picture)
        if page.compression not in tifffile.TIFF.DECOMPRESSORS or page.predictor not in tifffile.TIFF.UNPREDICTORS:
            if not one_page:
                raise ValueError("this compressed stack of pages needs `pip install imagecodecs`")
            return _decode_with_opencv(data)
        pixels = series.asarray()
        if pixels.ndim > 3:
            raise ValueError(f"expected one picture, received a stack of shape {pixels.shape}")
        # Pages are taken for channels, except where an [H, W, C] array was saved as H narrow pages.
        if pixels.ndim == 3 and (series.axes[0] == "S" if one_page else len(pixels) < pixels.shape[2]):
            pixels = np.moveaxis(pixels, 0, 2)
        return _upright(pixels, page.tags.valueof(_ORIENTATION_TAG, 1))


def _orientation(picture: Image.Image) -> int:
    """Not `picture.getexif()`: that decodes a whole PNG, and obeys XMP, which browsers ignore."""
    exif = Image.Exif()
    try:
        exif.load(picture.info.get("exif", b""))
        value = exif.get(_ORIENTATION_TAG, 1)
    except Exception:  # viewers show a photo with broken EXIF as it is stored
        return 1
    return int(value) if value in range(1, 9) else 1


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels
