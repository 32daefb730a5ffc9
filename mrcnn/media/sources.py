"""An image, a folder, a video or a dataset, as a series of frames that are read one at a time."""

import functools
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mrcnn import datasets
from mrcnn.datasets.photos import IMAGE_SUFFIXES, files_under
from mrcnn.datasets.problems import some
from mrcnn.media.video import VIDEO_SUFFIXES, VideoReader

_ANNOTATION_SUFFIXES = (".json", ".csv", ".xml", ".yaml", ".yml", ".mdb")


class Frame(NamedTuple):
    name: str  # a relative path with forward slashes, unique in its source
    path: Path | None  # None where the pixels have no file of their own
    load: Callable[[], np.ndarray]  # may raise OSError


@dataclass
class Source:
    frames: Callable[[], Iterator[Frame]]
    count: int | None  # for a video, what its header says
    files: list[Path]  # all that is read
    video: VideoReader | None = None
    faults: list[str] = field(default_factory=list)  # files that are known not to load


def open_source(path: Path, split: str | None = None) -> Source:
    """`split` chooses among a dataset's images."""
    path, suffix = Path(os.path.abspath(path.expanduser())), path.suffix.lower()
    if not path.exists():
        raise FileNotFoundError(f"There is no {path}. Pass an image, a video, a folder or an annotation file.")
    if path.is_dir():
        return _from_folder(path, split)
    if not path.is_file():
        raise ValueError(f"{path} is a device or a pipe. Save its content to a file first.")
    if suffix in _ANNOTATION_SUFFIXES:
        return _from_dataset(path, _splits(path), split)
    if split:
        raise ValueError(f"--split chooses among a dataset's images, and {path.name} is one file. Leave it out.")
    if suffix in VIDEO_SUFFIXES:
        video = VideoReader(path)
        return Source(functools.partial(_video_frames, video), video.count, [path], video)
    return _listed([_file_frame(path, path.parent)], path)


def _video_frames(video: VideoReader) -> Iterator[Frame]:
    for number, pixels in enumerate(video):
        yield Frame(f"{video.path.stem}_{number:06d}.jpg", None, functools.partial(np.asarray, pixels))


def _file_frame(file: Path, root: Path) -> Frame:
    def load() -> np.ndarray:
        if file.exists() and not file.is_file():
            raise OSError(f"{file} is a device or a pipe, not an image.")
        return datasets.read_image(file)

    return Frame(file.relative_to(root).as_posix(), file, load)


def _listed(frames: Sequence[Frame], path: Path) -> Source:
    return Source(frames.__iter__, len(frames), [path, *(frame.path for frame in frames if frame.path)])


def _splits(path: Path) -> dict[str, Any]:
    """The labels do not matter here, so nothing about them is ambiguous."""
    return datasets.load_splits(path, class_attribute="", label_values="objects", warn=False, strict=False)


def _from_folder(folder: Path, split: str | None) -> Source:
    """A dataset is recognised so that its label images are not taken for photos."""
    if videos := files_under(folder, *VIDEO_SUFFIXES):
        names = some([video.name for video in videos])
        warnings.warn(f"The videos in {folder} are left out. Pass each by itself: {names}", stacklevel=2)
    try:
        splits = _splits(folder)
    except (FileNotFoundError, ValueError) as error:
        if split:
            raise
        if isinstance(error, ValueError):
            warnings.warn(f"Taking every image in {folder}, as its annotations cannot be read: {error}", stacklevel=2)
    else:
        return _from_dataset(folder, splits, split)
    if not (files := files_under(folder, *IMAGE_SUFFIXES)):
        raise FileNotFoundError(f"Found no images in {folder}. Expected {', '.join(sorted(IMAGE_SUFFIXES))}.")
    return _listed([_file_frame(file, folder) for file in files], folder)


def _from_dataset(path: Path, splits: dict[str, Any], split: str | None) -> Source:
    dataset: Any = datasets.choose_split(splits, split)
    problems = getattr(dataset, "problems", [])
    if isinstance(dataset, datasets.CaffeDataset):
        frames = [
            Frame(
                f"{number:08d}_{re.sub(r'[^A-Za-z0-9_-]', '_', info['id'])[:100]}.png",
                None,
                functools.partial(dataset.load_image, number),
            )
            for number, info in enumerate(dataset.image_info)
        ]
        return _listed(frames, path)
    photos = {Path(os.path.abspath(info["path"])): info["photo"] for info in dataset.image_info}
    # Whoever passes a folder wants its unlabelled photos too.
    for unlisted in (Path(x.file) for x in problems if x.kind == "unlisted" and path.is_dir() and not split):
        for file in files_under(unlisted, *IMAGE_SUFFIXES) if unlisted.is_dir() else [unlisted]:
            photos.setdefault(file, None)
    root = Path(os.path.commonpath([file.parent for file in photos] + [path] * path.is_dir()))
    frames = [
        Frame(f"{file.relative_to(root).as_posix()}.png", None, photo.embedded)
        if photo and photo.embedded
        else _file_frame(file, root)
        for file, photo in photos.items()
    ]
    source = _listed(frames, path)
    source.files += [*photos, *(Path(problem.source) for problem in problems)]
    source.faults = [
        f"{x.source} lists {x.detail}, which is missing." if x.kind == "missing" else x.detail
        for x in problems
        if x.kind in ("missing", "unreadable", "malformed")
    ]
    return source
