"""Sizes past which an annotation is refused, since drawing it could take minutes or all the memory."""

from PIL import Image

MOST_VERTICES = 1_000_000
FURTHEST_VERTEX = 1_000_000  # pixels from the origin
LONGEST_OUTLINE = 10_000_000  # pixels, across and down together
DEEPEST_FOLDER = 3  # levels below the given one that are searched for annotations
MOST_KEYPOINTS = 1_000  # of one object
MOST_ALIASED_CHARACTERS = 100_000  # in YAML, beyond three times the file's own
MOST_TIFF_PAGES = 100_000
LONGEST_MASK_SIDE = 2**16  # pixels, of a mask that is given by runs within its own frame
DEEPEST_PATH = 64  # folders, in an archive
MOST_ROI_SET_BYTES = 2**25  # unpacked
MOST_ARCHIVED_FILES = 1_000_000
MOST_UNPACKED_BYTES = 100 * 2**30
# Photos hardly shrink, and raw label images shrink the most. Past this size, an archive may grow only so many times.
UNPACKED_BYTES_AT_ANY_RATIO, MOST_UNPACKED_RATIO = 2**28, 100


def most_pixels() -> int:
    """Pillow's limit, which users can raise, up to what COCO's run lengths can count."""
    return min(int(2 * (Image.MAX_IMAGE_PIXELS or 2**31)), 2**32 - 1)
