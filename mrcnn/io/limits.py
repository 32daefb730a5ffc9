"""Sizes past which an annotation is refused, since drawing it could take minutes or all the memory."""

from PIL import Image

MOST_VERTICES = 1_000_000
FURTHEST_VERTEX = 1_000_000  # This is in pixels from the origin.
LONGEST_OUTLINE = 10_000_000  # This is the sum of |dx| + |dy| in pixels.
DEEPEST_FOLDER = 3  # Annotations are searched for this many levels below the given folder.
MOST_KEYPOINTS = 1_000  # This limit is for one object.
MOST_ALIASED_CHARACTERS = 100_000  # YAML's aliases may expand a file to three times its length, plus this.
MOST_TIFF_PAGES = 100_000
LONGEST_MASK_SIDE = 2**16  # This is in pixels, for a run-length mask that states its own width.
DEEPEST_PATH = 64  # A path in an archive may have this many folders.
MOST_ROI_SET_BYTES = 2**25  # This is the size of ImageJ's RoiSet.zip once it is unpacked.
MOST_ARCHIVED_FILES = 1_000_000
MOST_UNPACKED_BYTES = 100 * 2**30
# An archive may unpack to max(256 MiB, 100 * its size). Photos hardly compress, but raw label images compress well.
UNPACKED_BYTES_AT_ANY_RATIO, MOST_UNPACKED_RATIO = 2**28, 100


def most_pixels() -> int:
    """Return Pillow's limit on pixels, which users can raise, capped at what COCO's run lengths can count."""
    return min(int(2 * (Image.MAX_IMAGE_PIXELS or 2**31)), 2**32 - 1)
