"""What an image's file name says about the photo that it shows, whichever tools have renamed the file since."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from mrcnn.datasets.file_search import IMAGE_SUFFIXES, fold

_SUFFIX = "|".join(sorted(suffix[1:] for suffix in IMAGE_SUFFIXES))
_FILE_SUFFIX = re.compile(rf"\.({_SUFFIX})$")
# Roboflow calls each copy of a.jpg "a_jpg.rf.<hash>.jpg", and repeats the ending when a copy is uploaded again.
_ROBOFLOW_ENDING = re.compile(rf"(_({_SUFFIX}))?\.rf\.[0-9a-z]+.*|_({_SUFFIX})[_-]rf[_-][0-9a-z]+.*")
# Label Studio puts eight hexadecimal digits before the name of an upload. A date looks the same, and stays.
_UPLOAD_PREFIX = re.compile(r"^((?!(19|20)\d{6})[0-9a-f]{8}(-|__)(?=.))+")
_PUNCTUATION = re.compile(r"[\W_]+")


class ImageName(NamedTuple):
    """An image's name, without what changes when a dataset is moved or converted.

    Attributes:
        folder: the folder of the image's file, or "" if it has no file.
        stem: the name in lower case, with "_" for punctuation, and without a suffix or what tools have added.
            A plane of a stack ends in its page number, as it does in an export.
        is_augmented: whether Roboflow named the file, so that others of this stem are copies of the same photo.
        page: which plane of a stack the image is, or None.
    """

    folder: str
    stem: str
    is_augmented: bool
    page: int | None


def file_of(info: Mapping[str, object]) -> str | None:
    """Return the path in an entry of `image_info`, or None. An image without a file may have the path "None"."""
    path = info.get("path")
    return str(path) if isinstance(path, str | os.PathLike) and str(path) not in ("", "None") else None


def name_of(info: Mapping[str, object]) -> ImageName:
    """Return the name of an entry of `image_info`. An image without a file of its own is named by its id."""
    if isinstance(earlier := info.get("earlier_name"), ImageName):
        return earlier
    photo, file = info.get("photo"), file_of(info)
    path = str(info["id"]) if file is None or getattr(photo, "embedded", None) else file
    return parse_name(path, getattr(photo, "page", None))


def parse_name(path: str, page: int | None = None) -> ImageName:
    folder, _, name = path.replace("\\", "/").rpartition("/")
    stem, endings = _ROBOFLOW_ENDING.subn("", _FILE_SUFFIX.sub("", fold(name)))
    stem = _PUNCTUATION.sub("_", _UPLOAD_PREFIX.sub("", stem)).strip("_")
    return ImageName(folder, stem if page is None else f"{stem}_{page:06d}", bool(endings), page)
