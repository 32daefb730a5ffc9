"""Reading image files, and the planes of TIFF stacks, as upright RGB arrays at the depth they were saved with."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL import Image, ImageOps, UnidentifiedImageError

from mrcnn.io import stacks
from mrcnn.io.image_files import TIFF_SIGNATURES, StackError, explaining, opened
from mrcnn.io.pixels.levels import without_alpha
from mrcnn.io.stacks import describe_stack
from mrcnn.io.tiff_pages import can_decode, open_tiff

_PNG_DEPTH_OFFSET = 24


def read_image(
    path: str | os.PathLike[str], *, page: int | None = None, stack: str | None = None, on_white: bool = True
) -> np.ndarray:
    """Return the picture in a file, or at an http(s) URL, as RGB [H, W, 3].

    Grey, 1-bit, palette and CMYK pictures become RGB. The dtype is uint8 unless the file holds more: 16-bit,
    32-bit and float values come back unscaled. A TIFF of two or more channels keeps them all.

    EXIF orientation is applied, so the array is what a browser, and an annotation tool that runs in one, shows.

    Args:
        page: which of a TIFF stack's Z or T planes to read, from 0.
        stack: what a TIFF's pages are, "channels" or "images", where the file does not say. Without it they are
            taken for channels, with a warning. "channels" also overrides a file's only Z or T axis.
        on_white: whether transparent parts are white, as a photo's should be. Otherwise alpha is dropped, and they
            have the colours that the file stores, as a mask's should.

    Raises:
        OSError: the file is missing, is not an image, is damaged or cut off, or is a stack and has no such page.
    """
    stacks.check_stack_value(stack)
    with opened(path) as file:
        pixels, layout = _read(file, page, stack, on_white)
    if layout and layout.guessed:
        warnings.warn(
            f"{os.fsdecode(path)} does not say what its pages are, and they were read as {layout.channels} channels. "
            f'Set {stacks.STACK_ARGUMENT} to "channels" or "images".',
            stacklevel=2,
        )
    return pixels


def decode_image(data: bytes, name: str) -> np.ndarray:
    """Decode the bytes of a photo's file as `read_image` would. Messages call the photo "the image <name>"."""
    with explaining(name), io.BytesIO(data) as file:
        return _read(file, None, None, on_white=True)[0]


def pixels_of(picture: Image.Image) -> np.ndarray:
    """Convert a PIL image to upright RGB pixels [H, W, 3], as `read_image` would convert its file."""
    return _as_rgb(_decode_with_pillow(ImageOps.exif_transpose(picture) or picture), on_white=True, declared=True)


def read_planes(path: str | os.PathLike[str]) -> Iterator[np.ndarray]:
    """Yield each page of a TIFF stack, as `read_image` gives it with `stack="images"`. Alpha is dropped."""
    with opened(path) as file:
        if parsed := stacks.parse_stack(file, "images"):
            for page in range(parsed.layout.images):
                yield _read_plane(file, parsed, page, on_white=False)


def _read_plane(file: BinaryIO, parsed: stacks.ParsedStack, page: int | None, on_white: bool) -> np.ndarray:
    pixels = _upright(stacks.read_plane(file, parsed, page), parsed.orientation)
    return _as_rgb(pixels, on_white) if parsed.layout.channels == 1 or parsed.layout.colour else _native(pixels)


def _read(
    file: BinaryIO, page: int | None, stack: str | None, on_white: bool
) -> tuple[np.ndarray, stacks.Stack | None]:
    is_tiff = file.read(4) in TIFF_SIGNATURES
    if is_tiff and (parsed := stacks.parse_stack(file, stack)):
        return _read_plane(file, parsed, page, on_white), parsed.layout
    if page:
        raise StackError(f"is one picture, and has no page {page}")
    file.seek(0)
    # A TIFF's mark for alpha is not trusted, since tifffile puts it on the fourth of any four channels.
    return _as_rgb(_decode(file.read()), on_white, declared=not is_tiff), None


def read_palette_indices(path: str | os.PathLike[str]) -> np.ndarray | None:
    """Return the upright uint8 [H, W] indices of a palette picture, or None for any other kind."""
    with opened(path) as file:
        picture = _identify(file)
        return _upright(np.asarray(picture), _orientation(picture)) if picture and picture.mode == "P" else None


def _as_rgb(pixels: np.ndarray, on_white: bool, declared: bool = False) -> np.ndarray:
    """Convert grey or RGB `pixels`, which may have alpha, to RGB. `without_alpha` explains `declared`."""
    pixels = np.atleast_3d(pixels)
    if pixels.shape[2] in (2, 4):
        pixels = without_alpha(pixels, declared=declared) if on_white else pixels[..., :-1]
    return _native(pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels)


def _native(pixels: np.ndarray) -> np.ndarray:
    return np.require(pixels, pixels.dtype.newbyteorder("="), ["C", "W"])


def read_header(path: str | os.PathLike[str], stack: str | None = None) -> tuple[int, int, int]:
    """Return the height and width in pixels that `read_image` will give, and the EXIF orientation (1 to 8)."""
    with opened(path) as file:
        if file.read(4) in TIFF_SIGNATURES:
            if parsed := stacks.parse_stack(file, stack):
                (height, width), orientation = parsed.layout.size, parsed.orientation
            else:
                with open_tiff(file) as tiff:
                    first, orientation = tiff.series[0].keyframe, stacks.orientation_of_tiff(tiff)
                    height, width = first.imagelength, first.imagewidth
            return (width, height, 1) if orientation >= 5 else (height, width, 1)
        if picture := _identify(file):
            orientation = _orientation(picture)
            height, width = picture.size if orientation >= 5 else picture.size[::-1]
            return height, width, orientation
    height, width = read_image(path).shape[:2]
    return height, width, 1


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
    if data[:4] in TIFF_SIGNATURES:
        return _decode_tiff(data, picture)
    if picture is None:
        return _decode_with_opencv(data)
    orientation = _orientation(picture)
    # Pillow keeps only 8 bits a channel of colour pictures, and these formats can hold 16.
    if picture.format in ("PPM", "JPEG2000") or (picture.format == "PNG" and data[_PNG_DEPTH_OFFSET] == 16):
        picture.verify()
        return _upright(_decode_with_opencv(data), orientation)
    if picture.format == "JPEG" and picture.mode == "RGB":
        # simplejpeg gives the same pixels as Pillow, and sooner. A JPEG with any flaw is left to Pillow.
        with suppress(ValueError):
            return _upright(simplejpeg.decode_jpeg(data, strict=True), orientation)
    return _upright(_decode_with_pillow(picture), orientation)


def _decode_with_pillow(picture: Image.Image) -> np.ndarray:
    if picture.mode == "F" or picture.mode.startswith("I"):
        return np.asarray(picture)
    # A PNG or a GIF may name one colour, or some of a palette's, as transparent.
    if "transparency" in picture.info or picture.mode in ("P", "PA", "RGBa"):
        picture = picture.convert("RGBA")
    elif picture.mode not in ("RGB", "RGBA", "L", "LA"):
        picture = picture.convert("RGB")
    return np.asarray(picture)


def _decode_with_opencv(data: bytes) -> np.ndarray:
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("it is not a whole picture in a known format")
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    return pixels[..., [2, 1, 0, 3]] if channels == 4 else pixels[..., ::-1] if channels == 3 else pixels


def _decode_tiff(data: bytes, picture: Image.Image | None) -> np.ndarray:
    """Pillow and OpenCV turn a TIFF upright themselves; tifffile does not."""
    # The buffer is closed, or tifffile's reference cycles would hold its bytes until the next garbage collection.
    with io.BytesIO(data) as file, open_tiff(file) as tiff:
        page = tiff.series[0].keyframe
        if picture is not None and np.max(page.bitspersample) <= 8:
            return _decode_with_pillow(picture)
        if not can_decode(page):
            return _decode_with_opencv(data)
        pixels = page.asarray()
        pixels = np.moveaxis(pixels, 0, 2) if page.axes[0] == "S" else pixels
        return _upright(pixels, stacks.orientation_of_tiff(tiff))


def _orientation(picture: Image.Image) -> int:
    """Return the EXIF orientation. `picture.getexif()` would decode a whole PNG, and obey XMP, unlike browsers."""
    exif = Image.Exif()
    try:
        exif.load(picture.info.get("exif", b""))
        value = exif.get(stacks.ORIENTATION_TAG, 1)
    except Exception:  # Viewers show a photo with broken EXIF as it is stored.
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


class Plane(NamedTuple):
    """An image that is yet to be read.

    Attributes:
        page: its place among the file's planes, from 0, or None if the file has only one.
        stack: "channels" or "images", if the user said what the pages are.
        guessed_channels: the number of pages, if nothing says what they are, and otherwise None.
    """

    path: str | os.PathLike[str]
    page: int | None = None
    stack: str | None = None
    guessed_channels: int | None = None

    def read(self) -> np.ndarray:
        return read_image(self.path, page=self.page, stack=self.stack)

    def check_guess(self, model_channels: int) -> None:
        """Raise a ValueError if pages of unknown meaning would be read as more or fewer channels than the model's."""
        if self.guessed_channels not in (None, model_channels):
            raise ValueError(
                f"{os.fspath(self.path)} has {self.guessed_channels} pages and does not say what they are, and the "
                f"model takes {model_channels} channel(s). If they are Z or T planes, pass --stack images; in Python, "
                'stack="images".'
            )


def planes_of(path: str | os.PathLike[str], stack: str | None) -> list[Plane]:
    """List a file's images from its header. An unreadable file gives one plane, whose `read` reports the cause."""
    try:
        # Opening a pipe would wait for ever.
        found = describe_stack(path, stack) if os.path.isfile(path) else None
    except OSError:
        found = None
    if found is None:
        return [Plane(path)]
    pages = range(found.images) if found.images > 1 else [None]
    return [Plane(path, page, stack, found.channels if found.guessed else None) for page in pages]
