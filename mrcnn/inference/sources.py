"""An image, a folder, a video or a dataset, as a series of frames that are read one at a time."""

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from mrcnn import datasets
from mrcnn.datasets.annotated import AnnotatedDataset
from mrcnn.datasets.file_search import IMAGE_SUFFIXES, MASK_FOLDERS, files_under, fold
from mrcnn.io.animations import AnimationReader, is_animation
from mrcnn.io.archives import is_archive, unpacked
from mrcnn.io.calibration import Calibration, read_calibration
from mrcnn.io.images import Plane, planes_of
from mrcnn.io.video import VIDEO_SUFFIXES, VideoReader, has_video_suffix

# Some of these cannot be read, and are listed so that they are reported.
_PICTURE_SUFFIXES = (
    *IMAGE_SUFFIXES,
    ".apng",
    ".avifs",
    ".heic",
    ".heif",
    ".jp2",
    ".jxl",
    ".pbm",
    ".pgm",
    ".ppm",
    ".tga",
)
_ANNOTATION_SUFFIXES = (".json", ".csv", ".xml", ".geojson", ".roi", ".yaml", ".yml", ".mdb")

Clip = VideoReader | AnimationReader


class Frame(NamedTuple):
    name: str  # a relative path with forward slashes, unique in its source
    path: Path | None  # None where the pixels have no file of their own
    load: Callable[[], np.ndarray]  # may raise OSError
    plane: Plane | None = None  # where they lie in an image file
    number: int | None = None  # in its video or stack, from 0
    time: float | None = None  # in seconds


class Skipped(NamedTuple):
    """What names a frame that could not be used."""

    name: str
    number: int | None = None
    time: float | None = None


@dataclass
class Source:
    frames: Callable[[], Iterator[Frame]]
    count: int | None  # for videos, what their headers say
    files: list[Path]  # all that is read
    video: Clip | None = None  # set if the source is one video or animation
    faults: list[str] = field(default_factory=list)  # files that are known not to load
    numbered: bool = False  # whether any frame has a number
    skipped: list[Skipped] = field(default_factory=list)  # the files of `faults`


def open_source(path: Path, split: str | None = None, stack: str | None = None) -> Source:
    """`split` chooses among a dataset's images. `stack` says what a TIFF's pages are, where the file does not."""
    path, suffix = Path(os.path.abspath(path.expanduser())), path.suffix.lower()
    if not path.exists():
        raise FileNotFoundError(f"There is no {path}. Pass an image, a video, a folder or an annotation file.")
    if path.is_dir():
        return _from_dataset(path, split, stack) if split else _from_folder(path, stack)
    if not path.is_file():
        raise ValueError(f"{path} is a device or a pipe. Save its content to a file first.")
    if is_archive(path) and not split:
        with contextlib.suppress(FileNotFoundError):  # it has no labels
            return _from_dataset(path, None, stack)
        return _from_folder(unpacked(path), stack)
    if suffix in _ANNOTATION_SUFFIXES or is_archive(path):
        return _from_dataset(path, split, stack)
    if split:
        raise ValueError(f"--split chooses among a dataset's images, and {path.name} is one file. Leave it out.")
    if video := _clip_in(path):
        return Source(functools.partial(_clip_frames, video, path.stem), video.count, [path], video, numbered=True)
    return _listed(_file_frames(path, path.parent, stack), path, path.parent)


def calibration_of(plane: Plane) -> Calibration:
    """A file whose header cannot be read has none, and its `load` says why."""
    with contextlib.suppress(OSError):
        if os.path.isfile(plane.path):
            return read_calibration(plane.path, plane.stack)
    return Calibration()


def check_ordered(source: Source) -> None:
    """Refuse to track anything but a video, or the planes of one TIFF along one axis."""
    if source.video:
        return
    first = next(source.frames(), None)
    layout = calibration_of(first.plane).layout if first and first.plane else None
    if layout is None or layout.images < 2 or len(set(source.files[1:])) > 1:
        raise ValueError(
            f"--track follows objects through one video or one TIFF time series, and {source.files[0]} is neither. "
            "Separate photos have no order in time: join them into a stack or a video first. Pass a folder's videos "
            "one at a time. If a TIFF's pages are time points, pass --stack images."
        )
    if len(axes := [axis for axis, side in layout.planes if side > 1]) > 1:
        raise ValueError(
            f"--track needs one plane for each time point, and {source.files[0]} has planes along "
            f"{' and '.join(axes)}. Save one slice, or a projection, as a stack of its own."
        )


def _clip_in(file: Path) -> Clip | None:
    """A reader, if the file is a video or an animation. Raises OSError if it is one that cannot be opened."""
    if has_video_suffix(file):
        if not file.is_file():
            raise OSError(f"{file} is a device, a pipe or a broken link, not a video.")
        return VideoReader(file)
    if is_animation(file):
        return AnimationReader(file)
    if file.suffix.lower() not in _PICTURE_SUFFIXES:
        with contextlib.suppress(OSError):
            return VideoReader(file)
    return None


def _clip_frames(clip: Clip, prefix: str) -> Iterator[Frame]:
    for number, time, pixels in clip.timed_frames():
        name = f"{prefix}_{number:06d}.jpg"
        yield Frame(name, None, functools.partial(np.asarray, pixels), None, number, time)


def _failing_frame(name: str, file: Path, fault: str) -> Frame:
    """It stands for the frames of a video that cannot be read, so that they are reported as any unreadable image is."""

    def load() -> np.ndarray:
        raise OSError(fault)

    return Frame(name, file, load)


def _frames_of(entries: Iterable[Frame | Clip], root: Path) -> Iterator[Frame]:
    for entry in entries:
        if isinstance(entry, Frame):
            yield entry
            continue
        # Frames have the video's whole name, since a.mp4 may lie beside a.mov or a_000001.jpg.
        name = entry.path.relative_to(root).as_posix()
        try:
            yield from _clip_frames(entry, name)
            fault = entry.shortfall()
        except OSError as error:
            fault = str(error)
        if fault:
            yield _failing_frame(name, entry.path, fault)


def _file_frames(file: Path, root: Path, stack: str | None) -> list[Frame]:
    planes = planes_of(file, stack)
    times = calibration_of(planes[0]).times if len(planes) > 1 else {}
    return [_file_frame(plane, root, times.get(page)) for page, plane in enumerate(planes)]


def _file_frame(plane: Plane, root: Path, time: float | None) -> Frame:
    file = Path(plane.path)

    def load() -> np.ndarray:
        if file.exists() and not file.is_file():
            raise OSError(f"{file} is a device or a pipe, not an image.")
        try:
            return plane.read()
        except OSError as error:
            if isinstance(error.__cause__, Image.DecompressionBombError):
                raise OSError(f"{file} has too many pixels. Pass a larger --max-megapixels, and --tile.") from error
            raise

    name = file.relative_to(root).as_posix()
    if plane.page is None:
        return Frame(name, file, load, plane)
    # With the stack's whole name, since a.tif may lie beside a.tiff or a_000001.tif.
    return Frame(f"{name}_{plane.page:06d}.tif", None, load, plane, plane.page, time)


def _listed(entries: Sequence[Frame | Clip], path: Path, root: Path) -> Source:
    """Videos are decoded only when their turn comes. Their frames are named from `root`."""
    frames, clips = [x for x in entries if isinstance(x, Frame)], [x for x in entries if not isinstance(x, Frame)]
    read = (Path(x.plane.path) if isinstance(x, Frame) and x.plane else x.path for x in entries)
    counts = [len(frames), *(clip.count for clip in clips)]
    return Source(
        functools.partial(_frames_of, entries, root),
        None if None in counts else sum(filter(None, counts)),
        [path, *dict.fromkeys(filter(None, read))],
        numbered=bool(clips) or any(frame.number is not None for frame in frames),
    )


def _splits(path: Path, stack: str | None) -> dict[str, Any]:
    """The labels do not matter here, so nothing about them is ambiguous."""
    return datasets.load_splits(
        path,
        class_attribute="",
        label_values="objects",
        run_order="columns",
        unlabelled="background",
        stack=stack,
        warn=False,
        strict=False,
    )


def _from_folder(folder: Path, stack: str | None) -> Source:
    """Every picture and video under it. If it holds a dataset, also that one's other photos, not its label images."""
    files = files_under(folder, *_PICTURE_SUFFIXES, *VIDEO_SUFFIXES)
    photos: dict[Path, Any] = {x: None for x in files if x.suffix.lower() in _PICTURE_SUFFIXES or has_video_suffix(x)}
    try:
        dataset: Any = datasets.choose_split(_splits(folder, stack), None)
    except FileNotFoundError:
        pass
    except ValueError as error:
        warnings.warn(f"Taking every image in {folder}, as its annotations cannot be read: {error}", stacklevel=2)
    else:
        if isinstance(dataset, datasets.CaffeDataset):
            return _from_database(folder, dataset)
        own = {file: photo for file, photo in _photos_of(dataset).items() if not photo.source_path}
        embedded = {file.with_suffix("") for file, photo in own.items() if photo.embedded}
        photos = {file: None for file in photos if file.with_suffix("") not in embedded} | own
        if labels := [file for file in photos if file not in own and _is_label_image(file, folder, dataset)]:
            warnings.warn(f"Left out {len(labels)} label image(s), such as {labels[0]}.", stacklevel=2)
            photos = {file: photos[file] for file in sorted(photos.keys() - set(labels))}
    if not photos:
        raise FileNotFoundError(f"Found no images in {folder}. Expected {', '.join(sorted(IMAGE_SUFFIXES))} or videos.")
    return _from_photos(folder, photos, stack)


def _is_label_image(file: Path, root: Path, dataset: AnnotatedDataset) -> bool:
    names = map(fold, file.relative_to(root).parts[:-1])
    in_their_folder = any(name in MASK_FOLDERS or name.startswith("segmentation") for name in names)
    return in_their_folder or os.path.abspath(file) in dataset.mask_files


def _photos_of(dataset: Any) -> dict[Path, Any]:
    return {Path(os.path.abspath(info["path"])): info["photo"] for info in dataset.image_info}


def _from_dataset(path: Path, split: str | None, stack: str | None) -> Source:
    dataset: Any = datasets.choose_split(_splits(path, stack), split)
    if isinstance(dataset, datasets.CaffeDataset):
        return _from_database(path, dataset)
    pages = {(Path(os.path.abspath(info["path"])), info["photo"].page) for info in dataset.image_info}
    photos, lost = _photos_of(dataset), [x for x in dataset.problems if x.kind in ("missing", "unreadable")]
    source, root = _from_photos(path, photos, stack, pages), _root_of(path, photos)
    source.faults = [
        f"{x.source} lists {x.detail}, which is missing." if x.kind == "missing" else x.detail for x in lost
    ]
    files = (Path(x.file) for x in lost)
    source.skipped = [Skipped((x.relative_to(root) if x.is_relative_to(root) else x).as_posix()) for x in files]
    return source


def _from_database(path: Path, dataset: Any) -> Source:
    keys = (re.sub(r"[^A-Za-z0-9_-]", "_", info["id"])[:100] for info in dataset.image_info)
    frames = [Frame(f"{n:08d}_{key}.png", None, functools.partial(dataset.load_image, n)) for n, key in enumerate(keys)]
    return _listed(frames, path, path)


def _root_of(path: Path, photos: Iterable[Path]) -> Path:
    """The folder from which the images are named."""
    return Path(os.path.commonpath([file.parent for file in photos] + ([path] if path.is_dir() else [])))


def _from_photos(
    path: Path, photos: dict[Path, Any], stack: str | None, pages: Set[tuple[Path, int | None]] | None = None
) -> Source:
    """`photos` has each file's record in a dataset, or None. Of stacks, only `pages` are taken, if they are given."""
    root, entries = _root_of(path, photos), list[Frame | Clip]()
    for file, photo in photos.items():
        name = file.relative_to(root).as_posix()
        if photo and photo.embedded:
            entries.append(Frame(f"{name}.png", None, photo.embedded))
            continue
        try:
            clip = _clip_in(file)
        except OSError as error:
            entries.append(_failing_frame(name, file, str(error)))
            continue
        if clip:
            entries.append(clip)
            continue
        for frame in _file_frames(file, root, stack):
            if pages is None or frame.number is None or (file, frame.number) in pages:
                entries.append(frame)
    return _listed(entries, path, root)
