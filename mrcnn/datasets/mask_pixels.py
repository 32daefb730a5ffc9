"""The values in a picture of masks, with 0 for the background, however the file says which pixels those are.

A photo is read as a viewer shows it. A mask is not: its objects may lie in the alpha channel, and a palette or an
inverting table may show them in any colour.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from mrcnn.io.image_files import opened
from mrcnn.io.images import read_image, read_palette_indices
from mrcnn.io.stacks import describe_stack

_TIFF_DESCRIPTION, _TIFF_PHOTOMETRIC, _WHITE_IS_ZERO = 270, 262, 0
PNG_DEPTH_OFFSET = 24  # the byte of a PNG file that holds its bit depth
_INVERTING_TABLE = np.arange(255, -1, -1).repeat(3).reshape(-1, 3)
_FILES_LOOKED_AT = 5
_NEARLY_ALL = 0.9  # White must cover this share of a picture's border to be its background.
# The largest connected area holds at least this share of a background. The rest lies in the holes of objects.
_ONE_AREA = 0.7
# In a label image, more than this share of pixels equal their next neighbours, even if its objects are only 3 x 3.
_FLAT = 0.4


class MaskPixels(NamedTuple):
    values: np.ndarray  # [H, W, C]
    palette: np.ndarray | None = None  # the colours [N, 3], where the values are their indices


def read_mask(file: Path) -> MaskPixels:
    """Return the upright values of a file that holds one picture. Raises OSError if it cannot be read."""
    with opened(file) as stream, suppress(UnidentifiedImageError):
        is_deep_png = stream.read(PNG_DEPTH_OFFSET + 1)[PNG_DEPTH_OFFSET:] == b"\x10"
        picture = Image.open(stream)
        if picture.mode == "P":
            return _from_palette(picture, file)
        if picture.mode in ("RGBA", "LA") and not (picture.format == "TIFF" and describe_stack(file, "channels")):
            # Pillow keeps only 8 bits of a PNG with alpha.
            if picture.format == "PNG" and is_deep_png:
                stream.seek(0)
                pixels = cv2.imdecode(np.frombuffer(stream.read(), np.uint8), cv2.IMREAD_UNCHANGED)
                return MaskPixels(_without_alpha(np.asarray(pixels)[..., [2, 1, 0, 3]]))
            return MaskPixels(_without_alpha(np.asarray((ImageOps.exif_transpose(picture) or picture).convert("RGBA"))))
        if picture.mode in ("L", "RGB") and "transparency" in picture.info:
            return MaskPixels(_without_alpha(np.asarray(picture.convert("RGBA"))))
        tags = getattr(picture, "tag_v2", {})
        is_inverted = picture.mode in ("1", "L") and tags.get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO
        if is_inverted and not describe_stack(file, "channels"):
            # Pillow returns the values as they are displayed. ImageJ's objects are the high stored values, which
            # display as dark. For other programs, the value at the border is taken for the background.
            shown = np.asarray(picture.convert("L"))
            by_imagej = str(tags.get(_TIFF_DESCRIPTION)).startswith("ImageJ")
            values = 255 - shown if by_imagej or _border_share(shown == 0) <= _border_share(shown == 255) else shown
            return MaskPixels(values[..., None].repeat(3, 2))
    return MaskPixels(read_image(file, stack="channels", on_white=False))


def object_pixels(file: Path) -> np.ndarray:
    """Return bool [H, W] for a picture of one object: the pixels above half of the picture's maximum."""
    values, palette = read_mask(file)
    if palette is not None and not np.array_equal(palette, _INVERTING_TABLE):
        # More than two colours are the shades of a soft edge, whose indices have no order.
        shades = np.count_nonzero(np.bincount(values.ravel()))
        values = values > 0 if shades <= 2 else np.where(values > 0, palette.max(1)[values], 0)
    grey = values[..., 0]
    for channel in range(1, min(values.shape[2], 3)):
        grey = np.maximum(grey, values[..., channel])
    return grey > grey.max() / 2


def drawn_on_white(files: Sequence[Path]) -> bool:
    """Return whether these masks have a white background, judged by the borders of a sample of them."""
    verdicts = []
    for file in spread_sample(files):
        with suppress(OSError):  # It is reported when the file is read.
            if describe_stack(file, "images") is None:
                values, palette = read_mask(file)
                white = (values == 255).all(2) & (palette is None and values.dtype == np.uint8)
                verdicts += [_surrounds_all(white)] if values.any() and not white.all() else []
    return 2 * sum(verdicts) > len(verdicts)


def spread_sample(files: Sequence[Path]) -> Sequence[Path]:
    """Return a few of the files, evenly spread over the list."""
    return files[:: max(-(-len(files) // _FILES_LOOKED_AT), 1)]


def _surrounds_all(mask: np.ndarray) -> bool:
    """Return whether `mask` is a background: one large area that covers the border.

    Cells that fill a picture cover its border too, but thin lines divide them into many areas.
    """
    if _border_share(mask) < _NEARLY_ALL:
        return False
    areas = cv2.connectedComponentsWithStats(mask.astype(np.uint8), connectivity=4)[2][1:, cv2.CC_STAT_AREA]
    return bool(areas.max() > _ONE_AREA * areas.sum())


def _border_share(mask: np.ndarray) -> float:
    return float(np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]]).mean())


def _from_palette(picture: Image.Image, file: Path) -> MaskPixels:
    indices = np.asarray(read_palette_indices(file))
    table = picture.crop((0, 0, 256, 1))
    table.putdata(range(256))
    entries = np.asarray(table.convert("RGBA"))[0]
    palette, is_clear = entries[:, :3], entries[:, 3] == 0
    used = np.flatnonzero(np.bincount(indices.ravel(), minlength=256))
    if is_clear[used].any():
        blank = used[is_clear[used]]
    else:
        # Programs that shrink PNG files reorder the palette, so that black, the background, can have any index.
        black = used[~palette[used].any(1)] if palette[0].any() else used[:0]
        is_reordered = not np.array_equal(palette, _INVERTING_TABLE) and black.size
        is_around = is_reordered and _border_share(np.isin(indices, black)) > _border_share(indices == 0)
        blank = black if is_around else used[:0]
    order = np.arange(256, dtype=np.uint8)
    order[blank] = 0
    # The colour that had index 0 takes the background's index, unless it is an opaque black background itself.
    if blank.size and blank[0] and (palette[0].any() or len(used) == 2):
        order[0], palette = blank[0], palette.copy()
        palette[blank[0]] = palette[0]
    return MaskPixels(order[indices][..., None], palette)


def _without_alpha(pixels: np.ndarray) -> np.ndarray:
    """Convert RGBA [H, W, 4] to RGB that is 0 in the transparent pixels, and not 0 in the objects."""
    colours, alpha = pixels[..., :3], pixels[..., 3]
    if alpha.min() == (top := alpha.max()):
        # A layer on which nothing was painted is empty, but some programs leave the alpha of every pixel at 0.
        return colours if top or (colours != colours[0, 0]).any() else np.zeros_like(colours)
    partial = (alpha > 0) & (alpha < top)
    is_flat = (alpha == np.roll(alpha, 1, 0)) & (alpha == np.roll(alpha, 1, 1))
    has_soft_edges = partial.any() and is_flat[partial].mean() < 0.5
    visible = alpha > (top / 2 if has_soft_edges else 0)
    is_black = colours.max(2) == 0
    if visible.all():
        # A translucent overlay has its objects in its colours or, if it has only one, in its alpha.
        return colours if (colours != colours[0, 0]).any() else (alpha - alpha.min())[..., None].repeat(3, 2)
    if is_black[visible].all() and not is_black.all() and _border_share(visible) > _NEARLY_ALL:
        return colours  # The background is opaque black, and the objects were cut out of it.
    if _is_photo(colours, visible):
        return (visible * top)[..., None].repeat(3, 2)
    if (colours[visible] == colours[visible][0]).all() and (is_black[visible].all() or partial[visible].any()):
        # All visible pixels have one colour, so each level of alpha is a label.
        values = np.where(visible, top if has_soft_edges else alpha, 0).astype(alpha.dtype)
        return values[..., None].repeat(3, 2)
    colours = colours * visible[..., None]
    # Black is an object's colour, unless it is so common that it is the background and the transparency is a margin.
    if (is_painted := is_black & visible).sum() < (~visible).sum():
        colours[is_painted] = (0, 0, 1)
    return colours


def _is_photo(colours: np.ndarray, visible: np.ndarray) -> bool:
    """Return whether the visible pixels are a cut-out photo, as tools that remove a background save it.

    Labels have flat colours, and a photo does not.
    """
    inner = visible[:-1, :-1] & visible[1:, :-1] & visible[:-1, 1:]
    is_flat = ((colours[:-1, :-1] == colours[1:, :-1]) & (colours[:-1, :-1] == colours[:-1, 1:])).all(2)
    return bool(is_flat[inner].sum() < _FLAT * inner.sum())
