"""Checking from its header that an upload is one image that the model may be given, and then decoding it.

An upload is read from memory, because tifffile, given a real file, opens the other files that an OME-TIFF names.
"""

import contextlib
import io
import math
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tifffile
from fastapi import HTTPException
from PIL import Image, UnidentifiedImageError

from mrcnn.config import Config
from mrcnn.io import stacks
from mrcnn.io.image_files import TIFF_SIGNATURES, explaining
from mrcnn.io.images import decode_image
from mrcnn.io.limits import most_pixels
from mrcnn.io.tiff_pages import open_tiff
from mrcnn.loader.placement import resizer_for, tile_side
from mrcnn.serving.limits import Limits
from mrcnn.structures.resizing import resizing_scale
from mrcnn.structures.tiles import tile_boxes

# Only these formats reach a decoder, because some of Pillow's decoders, such as that for EPS, run programs.
FORMATS = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "TIFF": b"|".join(map(re.escape, TIFF_SIGNATURES)),
    "WebP": rb"RIFF....WEBP",
    "AVIF": rb"....ftypavi[fs]",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM....\0\0\0\0",
}
SIGNATURE_BYTES = 16
_SNIFFED_BYTES = 1024
_HEIC = rb"....ftyp(....){0,8}he[iv][cxms]"  # Any of the brands that the file lists may be HEIC's.
_JSON_OR_ONE_LINE = rb"\s*[{\[]|[^\0-\x1f]+\s*\Z"
_NAME = "in this request"
_DEFLATE = (8, 32946)
# These are Deflate, none, LZW, JPEG, PackBits and CCITT's. tifffile would unpack others, such as LZMA, to any size.
_TIFF_COMPRESSIONS = (*_DEFLATE, 1, 5, 7, 32773, 2, 3, 4)


class _Header(NamedTuple):
    """What a header says of the image before it is turned upright. No limit depends on which side is which."""

    width: int
    height: int
    channels: int = 3


def format_of(start: bytes) -> str | None:
    return next((name for name, signature in FORMATS.items() if re.match(signature, start, re.DOTALL)), None)


def check_image(upload: io.BytesIO, config: Config, limits: Limits) -> None:
    """Raise an HTTPException that gives the reason, if the model may not be given this file."""
    data = upload.getvalue()
    if (name := format_of(data)) is None:
        raise HTTPException(415, _unknown_format(data[:_SNIFFED_BYTES]))
    with _refusing(limits), explaining(_NAME), io.BytesIO(data) as file:
        if name == "TIFF":
            _check_tiff(file, config, limits)
            # Pillow may be the decoder, and the page that it takes need not be the one that tifffile takes.
            with contextlib.suppress(UnidentifiedImageError):
                _check_size(_Header(*Image.open(file).size), config, limits)
            return
        try:
            picture = Image.open(file)
        except UnidentifiedImageError:
            raise ValueError(f"it begins as {name} does, but its header is unreadable") from None
        _check_size(_Header(*picture.size), config, limits)
        # A phone's JPEG may carry a second picture, such as a depth map.
        if name != "JPEG" and getattr(picture, "is_animated", False):
            raise HTTPException(422, f"The {name} is an animation. Send one frame in each request.")


def _unknown_format(start: bytes) -> str:
    """Return the refusal for an upload that begins with `start`, and is in none of the formats."""
    if re.match(_HEIC, start, re.DOTALL):
        return (
            "The upload is a HEIC photo, which is not read. Export it as JPEG or PNG. "
            "An iPhone takes JPEGs with Settings > Camera > Formats > Most Compatible."
        )
    cause = f"The upload is none of {', '.join(FORMATS)}."
    if re.match(_JSON_OR_ONE_LINE, start):
        return f"{cause} Send the image itself, not a URL, a path or JSON."
    return f"{cause} If it is a picture, save it as JPEG or PNG."


def decode(upload: io.BytesIO, limits: Limits) -> np.ndarray:
    """Return the upright pixels [H, W, C] of a file that has passed `check_image`, as `mrcnn detect` reads them."""
    with _refusing(limits):
        return decode_image(upload.getvalue(), _NAME)


@contextlib.contextmanager
def _refusing(limits: Limits) -> Iterator[None]:
    """Turn a decoder's error into a refusal, with the message that `explaining` gives it."""
    try:
        yield
    except OSError as error:
        if isinstance(error.__cause__, HTTPException):
            raise HTTPException(error.__cause__.status_code, error.__cause__.detail) from None
        if isinstance(error.__cause__, Image.DecompressionBombError):
            raise _too_many_pixels(f"has over {most_pixels() // 10**6} megapixels", limits) from None
        raise HTTPException(422, str(error)) from None


def _too_many_pixels(fact: str, limits: Limits) -> HTTPException:
    limit = f"{limits.max_megapixels:g} megapixels (--max-megapixels)"
    return HTTPException(413, f"The image {fact}, and the limit is {limit}. Shrink it, or cut it up.")


def _check_size(header: _Header, config: Config, limits: Limits) -> None:
    width, height, channels = header
    size = f"is {width} x {height} pixels"
    if width * height * max(channels / 3, 1) > limits.max_megapixels * 1e6:
        raise _too_many_pixels(size + f" in {channels} channels" * (channels > 3), limits)
    if max(width, height) > limits.max_aspect_ratio * min(width, height):
        limit = f"{limits.max_aspect_ratio:g} times the other (--max-aspect-ratio)"
        raise HTTPException(413, f"The image {size}, and one side may be at most {limit}. Cut it up.")
    if side := tile_side(config):
        if (tiles := len(tile_boxes((height, width), side))) > limits.max_tiles:
            limit = f"{limits.max_tiles} (--max-tiles)"
            raise HTTPException(413, f"The image {size}, or {tiles} tiles, and the limit is {limit}. Cut it up.")
    elif (mode := config.IMAGE_RESIZE_MODE) in ("pad64", "none"):
        scale = resizing_scale((height, width), *resizer_for(config).limits((height, width)), mode)
        if (canvas := width * height * scale**2 / 1e6) > limits.max_canvas_megapixels:
            fact = f"{size}, which this model sees as {canvas:.1f} megapixels"
            limit = f"{limits.max_canvas_megapixels:g} (--max-canvas-megapixels)"
            raise HTTPException(413, f"The image {fact}, and the limit is {limit}. Cut it up.")


def _check_tiff(file: io.BytesIO, config: Config, limits: Limits) -> None:
    with open_tiff(file) as tiff:
        if not tiff.series:
            raise ValueError("it begins as TIFF does, but has no pages")
        stacks.check_last_page(tiff)
        layout, first = stacks.stack_in(tiff, None), tiff.series[0].keyframe
        if layout and (layout.images > 1 or (layout.guessed and layout.channels != config.IMAGE_CHANNEL_COUNT)):
            planes = layout.images * (layout.channels if layout.guessed else 1)
            raise HTTPException(422, f"The TIFF is a stack of {planes} planes. Send one in each request.")
        height, width = layout.size if layout else (first.imagelength, first.imagewidth)
        _check_size(_Header(width, height, layout.channels if layout else 3), config, limits)
        if max(height, first.tilelength) * max(width, first.tilewidth) > limits.max_megapixels * 1e6:
            raise _too_many_pixels(f"is stored in tiles of {first.tilewidth} x {first.tilelength} pixels", limits)
        if first.compression not in _TIFF_COMPRESSIONS:
            name = getattr(first.compression, "name", first.compression)
            raise HTTPException(415, f"The TIFF's compression is {name}. Save it with none, LZW or Deflate.")
        if first.compression in _DEFLATE:
            _check_inflation(
                file, [page for series in tiff.series[: layout.series if layout else 1] for page in series]
            )


def _check_inflation(file: io.BytesIO, pages: list[tifffile.TiffPage | tifffile.TiffFrame | None]) -> None:
    """Refuse strips that inflate too far. tifffile inflates a strip whole, whatever size the header states."""
    for page in filter(None, pages):
        spare = math.prod(page.chunks) * math.prod(page.chunked) * np.dtype(page.dtype).itemsize
        for offset, length in zip(page.dataoffsets, page.databytecounts, strict=False):
            file.seek(offset)
            spare -= len(zlib.decompressobj().decompress(file.read(length), spare + 1))
            if spare < 0:
                raise ValueError("it holds more pixels than its header says")
