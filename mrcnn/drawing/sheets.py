"""Contact sheets, which show many pictures in one image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from mrcnn.drawing.fonts import render_text

TILE = 480
_COLUMNS, _TEXT, _MOST_CAPTIONS = 4, 13, 25


def uncluttered(count: int) -> dict[str, Any]:
    """Return keywords for `draw_instances` that drop boxes and captions if `count` of them would hide the image."""
    return {"show_bbox": False, "captions": [""] * count} if count > _MOST_CAPTIONS else {}


def tile(picture: np.ndarray, caption: str = "") -> Image.Image:
    """Fit uint8 [H, W, 3] into a white square, with the end of `caption` in its corner."""
    result = ImageOps.pad(Image.fromarray(picture), (TILE, TILE), color="white")
    if caption:
        ink = Image.fromarray(np.asarray(render_text(caption, _TEXT)[:, -TILE:], np.uint8))
        result.paste(ImageOps.invert(ink), (0, 0))
    return result


def contact_sheet(tiles: Sequence[Image.Image]) -> Image.Image:
    sheet = Image.new("RGB", (TILE * min(len(tiles), _COLUMNS), TILE * -(-len(tiles) // _COLUMNS)), "white")
    for index, each in enumerate(tiles):
        sheet.paste(each, (index % _COLUMNS * TILE, index // _COLUMNS * TILE))
    return sheet
