"""Sizes, shapes and intensities of masks, as scikit-image defines them. Each is measured inside its own box."""

import cv2
import numpy as np

from mrcnn.compatibility import needing
from mrcnn.io.calibration import PixelSize
from mrcnn.structures.patches import Patches

_LENGTHS = ("perimeter", "major_axis_length", "minor_axis_length")
_CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
# The perimeter is that of Benkrid and Crookes. Each pixel of the outline gets a code from the outline's pixels around
# it, and the code says how much of the outline's length lies in that pixel.
_CODE_KERNEL = np.array([[10, 2, 10], [2, 1, 2], [10, 2, 10]], np.float32)
_LENGTH_BY_CODE = np.zeros(50)
_LENGTH_BY_CODE[[5, 7, 15, 17, 25, 27]] = 1
_LENGTH_BY_CODE[[21, 33]] = 2**0.5
_LENGTH_BY_CODE[[13, 23]] = (1 + 2**0.5) / 2


def label_image(masks: Patches) -> np.ndarray:
    """Return a label image [H, W], in which mask i has the value i + 1. Where masks overlap, the earlier one wins."""
    labels = np.zeros(masks.size, np.uint16 if len(masks.pieces) < 2**16 else np.uint32)
    for number, (top, left, piece) in reversed(list(enumerate(masks.placed(), 1))):
        labels[top : top + len(piece), left : left + piece.shape[1]][piece] = number
    return labels


def measure(masks: Patches, image: np.ndarray, pixel_size: PixelSize | None = None) -> dict[str, np.ndarray]:
    """Return a column [N] for each measurement. An empty mask has NaN for all but its area and `touches_border`.

    `image` is [H, W] or [H, W, C]. Its values are not scaled, and NaN and infinity are left out of the means.
    """
    pixels = np.atleast_3d(image)
    intensities = [f"mean_intensity_{number}" for number in range(1, pixels.shape[2] + 1)]
    real = [f"{name}_{pixel_size.unit}" for name in ("centroid_x", "centroid_y", *_LENGTHS)] if pixel_size else []
    names = ["centroid_x", "centroid_y", *_LENGTHS, "eccentricity", *real, *intensities]
    areas = np.array([np.count_nonzero(piece) for piece in masks.pieces], np.int64)
    table = np.full((len(areas), len(names)), np.nan)
    for row, area, (top, left, piece) in zip(table, areas, masks.placed(), strict=True):
        if area:
            crop = pixels[top : top + len(piece), left : left + piece.shape[1]]
            means = [_finite_mean(channel[piece]) for channel in np.moveaxis(crop, 2, 0)]
            row[:] = [*_shape(top, left, piece, pixel_size), *means]

    at_edge = (masks.boxes[:, :2] == 0).any(1) | (masks.boxes[:, 2:] == masks.size).any(1)
    measured = dict(zip(names, table.T, strict=True))
    columns = {"area": areas, **{name: measured.pop(name) for name in names[:6]}}
    columns["touches_border"] = at_edge & (areas > 0)
    if pixel_size:
        columns[f"area_{pixel_size.unit}2"] = areas * float(pixel_size.x * pixel_size.y)
    return columns | measured


def _finite_mean(values: np.ndarray) -> float:
    values = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    return float(values.mean(dtype=np.float64)) if values.size else np.nan


def _shape(top: int, left: int, piece: np.ndarray, pixel_size: PixelSize | None) -> list[float]:
    """Return the centroid's x and y, the perimeter, the major and minor axes, and the eccentricity.

    With a pixel size, the first five values follow again in its unit.
    """
    # OpenCV does this, since scikit-image's regionprops takes several times as long for a large mask.
    mask = np.ascontiguousarray(piece, np.uint8)
    moments, perimeter = cv2.moments(mask, binaryImage=True), _perimeter(mask)
    x, y = left + moments["m10"] / moments["m00"], top + moments["m01"] / moments["m00"]
    covariance = np.array([[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]]) / moments["m00"]
    major, minor, eccentricity = _ellipse(covariance)
    in_pixels = [x, y, perimeter, major, minor]
    if pixel_size is None:
        return [*in_pixels, eccentricity]
    spacing = np.array([pixel_size.x, pixel_size.y], float)
    major, minor, eccentricity = _ellipse(covariance * np.outer(spacing, spacing))
    perimeter *= pixel_size.x if pixel_size.x == pixel_size.y else _stretch(piece, spacing)
    return [*in_pixels, eccentricity, x * pixel_size.x, y * pixel_size.y, perimeter, major, minor]


def _ellipse(covariance: np.ndarray) -> tuple[float, float, float]:
    """Return the major axis, the minor axis and the eccentricity of the ellipse with this covariance [2, 2]."""
    minor, major = 4 * np.sqrt(np.linalg.eigvalsh(covariance).clip(0))
    return major, minor, np.sqrt(1 - (minor / major) ** 2) if major else 0.0


def _perimeter(mask: np.ndarray) -> float:
    outline = mask - cv2.erode(mask, _CROSS, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))
    codes = np.asarray(cv2.filter2D(outline, -1, _CODE_KERNEL, borderType=cv2.BORDER_CONSTANT), np.uint8)
    return float(_LENGTH_BY_CODE[codes[outline > 0]].sum())


def _stretch(piece: np.ndarray, spacing: np.ndarray) -> float:
    """Return the factor by which the outline gets longer when (x, y) are multiplied by `spacing`."""
    with needing("scikit-image", "Measuring with pixels that are not square"):
        from skimage.measure import approximate_polygon, find_contours

    # The outline is simplified first, since each step of its pixel staircase would count as horizontal or vertical.
    outlines = (approximate_polygon(each, 0.9) for each in find_contours(np.pad(piece, 1).astype(float), 0.5))
    edges = np.concatenate([np.diff(each[:, ::-1], axis=0) for each in outlines])
    length = np.hypot(*edges.T).sum()
    return float(np.hypot(*(edges * spacing).T).sum() / length if length else spacing.mean())
