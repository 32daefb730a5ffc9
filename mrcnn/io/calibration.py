"""What an image file says about its pixels' size, its planes' times and its channels."""

import math
import os
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, BinaryIO, NamedTuple
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from mrcnn.io.image_files import TIFF_SIGNATURES, once_for_each_file, opened
from mrcnn.io.stacks import Stack, orientation_of_tiff, stack_in
from mrcnn.io.tiff_pages import can_decode, open_tiff

if TYPE_CHECKING:
    import tifffile

_MICROMETRES = {"pm": 1e-6, "nm": 1e-3, "um": 1.0, "mm": 1e3, "cm": 1e4, "m": 1e6, "km": 1e9, "in": 25400.0}
_MICROMETRES["angstrom"] = 1e-4
_SPELLINGS = {"micron": "um", "micrometer": "um", "micrometre": "um", "inch": "in", "meter": "m", "metre": "m"}
_SPELLINGS |= dict.fromkeys(("\u00e5", r"\u00c5"), "angstrom")
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "msec": 1e-3, "s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60}
_SECONDS |= {"h": 3600, "hr": 3600, "hour": 3600, "d": 86400, "day": 86400}
# These are values of the tag ResolutionUnit. Inches are left out, since dots per inch only give a size for printing.
_TIFF_UNITS = {3: "cm", 4: "mm", 5: "um"}
# Dots per centimetre count as a calibration only if they are finer than any scanner's (12,800 dpi).
_FINEST_SCAN_UM = 1.95
# ImageJ takes a photo's or a scan's dots per inch for a calibration, and saves them as one.
_NOMINAL_DPI: tuple[int, ...] = (72, 75, 96, 100, 120, 144, 150, 180, 192, 200, 240, 300, 350, 360, 400, 600, 720, 800)
_NOMINAL_DPI += (1200, 1440, 1600, 2400, 3200, 4800, 6400, 9600)
_NUMBER = r"(\d*\.?\d+(?:e[-+]?\d+)?)"


class PixelSize(NamedTuple):
    """A pixel's width and height in `unit`."""

    x: float
    y: float
    unit: str = "um"


@dataclass(frozen=True)
class Calibration:
    """The calibration of one file. Pages are numbered as `read_image` numbers them.

    Attributes:
        pixel_sizes: the size in micrometres for each series of the file, or None where the file gives none.
        times: the seconds at which each page was taken, where that is known.
        grey: whether the file has one channel, which `read_image` repeats three times.
        under_lut: the file's path, if ImageJ's lookup table makes `read_image` give colours in place of its values.
    """

    pixel_sizes: tuple[PixelSize | None, ...] = (None,)
    times: dict[int, float] = field(default_factory=dict)
    grey: bool = False
    layout: Stack | None = None
    under_lut: str | os.PathLike[str] | None = None

    def own_channels(self, pixels: np.ndarray) -> np.ndarray:
        """Turn the result of `read_image` back into the channels and the values [H, W, C] that the file has."""
        if self.under_lut:
            with opened(self.under_lut) as file, open_tiff(file) as tiff:
                return np.atleast_3d(tiff.series[0].keyframe.asarray())
        return np.atleast_3d(pixels)[..., : 1 if self.grey else None]

    def pixel_size(self, page: int | None) -> PixelSize | None:
        return self.pixel_sizes[(page or 0) * len(self.pixel_sizes) // self.layout.images if self.layout else 0]


def _unit(text: object) -> str:
    # ImageJ escapes the micro sign, and Unicode has two.
    name = re.sub(r"\\u00b5|[\u00b5\u03bc]", "u", str(text).strip().lower())
    name = name.removesuffix("s") if len(name) > 3 else name
    return _SPELLINGS.get(name, name)


def as_pixel_size(given: "str | float | tuple[float, float] | PixelSize") -> PixelSize:
    """Parse a number or (width, height) in micrometres, or text such as "0.65", "2 mm" or "0.2x0.25um"."""
    size = None
    if isinstance(given, str):
        if match := re.fullmatch(rf"{_NUMBER}(?:\s*x\s*{_NUMBER})?\s*(\D*)", given.strip()):
            size = PixelSize(float(match[1]), float(match[2] or match[1]), _unit(match[3] or "um"))
    elif np.ndim(given) == 0:
        size = PixelSize(given, given)  # type: ignore[arg-type]
    elif isinstance(given, tuple | list) and len(given) in (2, 3):
        size = PixelSize(given[0], given[1], _unit(given[-1]) if len(given) == 3 else "um")
    if size is None or size.unit not in _MICROMETRES or not all(0 < side < math.inf for side in size[:2]):
        raise ValueError(
            f"Expected a pixel size above 0, such as 0.65um, or a width and a height, such as 0.2x0.25mm, received "
            f"{given!r}. The units are {', '.join(_MICROMETRES)}."
        )
    return size


def read_calibration(path: str | os.PathLike[str], stack: str | None = None) -> Calibration:
    """Read sizes and times from the header of an OME-TIFF or an ImageJ TIFF, or from a microscope's resolution."""
    with opened(path) as file:
        if file.read(4) not in TIFF_SIGNATURES:
            try:
                mode = Image.open(file).mode
            except Image.UnidentifiedImageError:  # Only OpenCV may be able to read the file.
                return Calibration()
            return Calibration(grey=mode != "P" and Image.getmodebase(mode) == "L")
        return _calibration_of_tiff(file, stack)


@once_for_each_file
def _calibration_of_tiff(file: BinaryIO, stack: str | None) -> Calibration:
    with open_tiff(file) as tiff:
        layout, page = stack_in(tiff, stack), tiff.series[0].keyframe
        described = _ome_pixels(tiff)[: layout.series if layout else 1]
        sizes = [_ome_size(each) for each in described] or [_resolution(tiff)]
        if orientation_of_tiff(tiff) >= 5:
            sizes = [size and PixelSize(size.y, size.x) for size in sizes]
        grey = layout.channels == 1 if layout else page.photometric in (0, 1) and page.samplesperpixel <= 2
        # ImageJ saves an inverting table as white-is-zero, and any other as a palette.
        has_lut = tiff.is_imagej and not layout and page.photometric in (0, 3) and can_decode(page)
        times = _times(tiff, layout, described) if layout else {}
        return Calibration(tuple(sizes), times, grey, layout, getattr(file, "name", None) if has_lut else None)


def _scaled(value: object, unit: object, units: dict[str, float]) -> float | None:
    try:
        amount = float(str(value)) * units[_unit(unit)]
    except (KeyError, ValueError):
        return None
    return amount if math.isfinite(amount) else None


def _size(x: float | None, y: float | None) -> PixelSize | None:
    return PixelSize(x, y) if x and y and min(x, y) > 0 else None


def _ome_pixels(tiff: "tifffile.TiffFile") -> list[ElementTree.Element]:
    try:
        return ElementTree.fromstring(tiff.ome_metadata or "").findall("{*}Image/{*}Pixels")
    except ElementTree.ParseError:
        return []


def _ome_size(pixels: ElementTree.Element) -> PixelSize | None:
    names = ("PhysicalSizeX", "PhysicalSizeY")
    return _size(*(_scaled(pixels.get(name), pixels.get(f"{name}Unit", "um"), _MICROMETRES) for name in names))


def _resolution(tiff: "tifffile.TiffFile") -> PixelSize | None:
    tags, imagej = tiff.series[0].keyframe.tags, tiff.imagej_metadata or {}
    unit = imagej.get("unit", _TIFF_UNITS.get(tags.valueof("ResolutionUnit", 2)))
    sides = []
    for name, own_unit in (("XResolution", unit), ("YResolution", imagej.get("yunit", unit))):
        pixels, length = tags.valueof(name, (0, 0))[:2]
        if not pixels or (pixels == length and "unit" not in imagej):  # A resolution of 1 means that none is known.
            return None
        sides.append(_scaled(length / pixels, own_unit, _MICROMETRES))
    size = _size(*sides)
    if size is None or _unit(unit) not in ("in", "cm"):
        return size
    if "unit" not in imagej:
        return size if max(size.x, size.y) < _FINEST_SCAN_UM else None
    return None if any(abs(_MICROMETRES["in"] / size.x - dpi) < 0.1 for dpi in _NOMINAL_DPI) else size


def _times(tiff: "tifffile.TiffFile", layout: Stack, described: list[ElementTree.Element]) -> dict[int, float]:
    axes = [axis for axis, _ in layout.planes]
    if "T" not in axes or layout.series > 1:
        return {}
    imagej, stamps = tiff.imagej_metadata or {}, {}
    step = _scaled(imagej.get("finterval"), imagej.get("tunit", "s"), _SECONDS)
    for pixels in described:
        step = _scaled(pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s"), _SECONDS)
        for plane in reversed(pixels.findall("{*}Plane")):  # A time point has the time of its first plane.
            stamps[plane.get("TheT")] = _scaled(plane.get("DeltaT"), plane.get("DeltaTUnit", "s"), _SECONDS)
    points = np.unravel_index(np.arange(layout.images), [side for _, side in layout.planes])[axes.index("T")]
    times = (stamps.get(str(point)) for point in points.tolist())
    return {
        page: time if time is not None else point * (step or 0)
        for page, (point, time) in enumerate(zip(points.tolist(), times, strict=True))
        if time is not None or step
    }
