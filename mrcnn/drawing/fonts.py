"""Finding a font for each character, and rendering text to pixels."""

import functools
import itertools
import math
import os
from importlib import metadata
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont

if TYPE_CHECKING:
    from matplotlib.font_manager import FontEntry

# This font ships with matplotlib, and covers Latin, Greek, Cyrillic, Armenian, Georgian, Hebrew and Arabic.
_IN_DATA = "fonts/ttf/DejaVuSans.ttf"
# Matplotlib is slow to import, so it is asked only where a Linux distribution has moved its data out of the package.
_BUNDLED = str(metadata.distribution("matplotlib").locate_file(f"matplotlib/mpl-data/{_IN_DATA}"))
if not os.path.isfile(_BUNDLED):
    import matplotlib

    _BUNDLED = os.path.join(matplotlib.get_data_path(), _IN_DATA)


def _has_glyph(path: str, character: str) -> bool:
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(path)
    except (OSError, RuntimeError):  # matplotlib's font list outlives uninstalled fonts
        return False
    return bool(font.scalable and font.get_char_index(ord(character)))


@functools.cache
def _fallback(character: str) -> "FontEntry | None":
    """Return an installed font for a character that the bundled one lacks, such as Chinese or Thai."""
    if character.isascii() or _has_glyph(_BUNDLED, character):
        return None
    from matplotlib import font_manager

    # "Last Resort" claims every character and draws a placeholder for each.
    fonts = [
        font for font in font_manager.fontManager.ttflist if "lastresort" not in font.name.lower().replace(" ", "")
    ]
    fonts.sort(key=lambda font: (font.style != "normal", font.weight not in (400, "normal"), font.name, font.fname))
    return next((font for font in fonts if _has_glyph(font.fname, character)), None)


def fallback_families(text: str) -> list[str]:
    """Return the installed font families that `text` needs besides the bundled one."""
    return list(dict.fromkeys(font.name for font in map(_fallback, text) if font))


@functools.lru_cache(maxsize=64)
def _load(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)


def _font_path(character: str) -> str:
    font = _fallback(character)
    return font.fname if font else _BUNDLED


@functools.lru_cache(maxsize=512)
def render_text(text: str, size: int) -> np.ndarray:
    """Render `text` with a margin, as read-only uint8 [h, w] that is 255 on the letters. `size` is in pixels."""
    ascent, descent = _load(_BUNDLED, size).getmetrics()
    margin = max(1, size // 4)
    lines = text.splitlines() or [""]
    runs = []
    width = 0.0
    for row, line in enumerate(lines):
        x = float(margin)
        for path, characters in itertools.groupby(line, _font_path):
            run, font = "".join(characters), _load(path, size)
            runs.append(((x, row * (ascent + descent) + ascent), run, font))
            x += font.getlength(run)
        width = max(width, x)
    canvas = Image.new("L", (math.ceil(width) + margin, len(lines) * (ascent + descent)))
    pen = ImageDraw.Draw(canvas)
    for origin, run, font in runs:
        pen.text(origin, run, fill=255, font=font, anchor="ls")
    ink = np.array(canvas)
    ink.flags.writeable = False
    return ink
