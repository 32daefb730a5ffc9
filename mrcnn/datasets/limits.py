"""Sizes past which an annotation is refused, since drawing it could take minutes or all the memory."""

from PIL import Image

MOST_VERTICES = 1_000_000
FURTHEST_VERTEX = 1_000_000  # pixels from the origin
LONGEST_OUTLINE = 10_000_000  # pixels, across and down together
DEEPEST_FOLDER = 3  # levels below the given one that are searched for annotations


def most_pixels() -> int:
    """Pillow's limit, which users can raise, up to what COCO's run lengths can count."""
    return min(int(2 * (Image.MAX_IMAGE_PIXELS or 2**31)), 2**32 - 1)
