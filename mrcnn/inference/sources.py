"""An image, a folder, a video, a live source or a dataset, as a series of frames that are read one at a time."""

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Callable, Generator, Iterable, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from mrcnn import datasets
from mrcnn.arguments import FilePath
from mrcnn.datasets.annotated import AnnotatedDataset
from mrcnn.datasets.file_search import IMAGE_SUFFIXES, MASK_FOLDERS, files_under, fold
from mrcnn.io.animations import AnimationReader, is_animation
from mrcnn.io.archives import is_archive, unpacked
from mrcnn.io.calibration import Calibration, read_calibration
from mrcnn.io.images import Plane, planes_of
from mrcnn.io.live import LiveReader
from mrcnn.io.live_feeds import camera_feed, feed_for
from mrcnn.io.video import VIDEO_SUFFIXES, VideoReader, has_video_suffix

# Some of these formats cannot be read. They are listed so that such files are reported, not passed over.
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
    """One image of a source, before it is read.

    Attributes:
        name: a relative path with forward slashes, which is unique in the source.
        path: the image's file, or None if the image has no file of its own.
        load: returns the pixels, or raises OSError.
        plane: where the pixels lie in an image file.
        number: the position in a video or a stack, from 0.
        time: the time in a video or a stack, in seconds.
    """

    name: str
    path: Path | None
    load: Callable[[], np.ndarray]
    plane: Plane | None = None
    number: int | None = None
    time: float | None = None


class Skipped(NamedTuple):
    """The name, number and time of a Frame that could not be used."""

    name: str
    number: int | None = None
    time: float | None = None


@dataclass
class Source:
    """The images that `mrcnn detect` and `Model.stream` search.

    Attributes:
        count: the number of frames, if it is known. A video's count is what its header says.
        files: the path that the user gave, and then every file that is read. A live source has none.
        video: the reader, if the source is a single video or animation.
        faults: a message for each file that is already known to be unreadable.
        numbered: whether any frame has a number.
        skipped: the files that `faults` are about.
        live: the reader, if the source is a camera or a network stream. It is open until `close`.
    """

    frames: Callable[[], Generator[Frame, None, None]]
    count: int | None
    files: list[Path]
    video: Clip | None = None
    faults: list[str] = field(default_factory=list)
    numbered: bool = False
    skipped: list[Skipped] = field(default_factory=list)
    live: LiveReader | None = None

    @property
    def name(self) -> str:
        """What messages call the source."""
        return self.live.name if self.live else str(self.files[0])

    @property
    def stem(self) -> str:
        """What the names of the results' folder and video begin with."""
        return self.live.stem if self.live else self.files[0].stem or "images"

    @property
    def rate(self) -> float | None:
        """The frames a second of a single video or a live source. Other sources have None."""
        reader = self.video or self.live
        return reader.rate if reader else None

    def close(self) -> None:
        if self.live:
            self.live.close()


def open_source(given: FilePath | int, split: str | None = None, stack: str | None = None) -> Source:
    """`split` chooses among a dataset's images. `stack` says what a TIFF's pages are, where the file does not."""
    if isinstance(given, int):
        feed = camera_feed(given)
    elif named := feed_for(given):
        feed = named
    else:
        return _from_path(Path(given), split, stack)
    if split:
        raise ValueError(f"--split chooses among a dataset's images, and {feed.name} is a live source. Leave it out.")
    live = LiveReader(feed)
    return Source(lambda: named_frames(live.timed_frames(), live.stem), None, [], numbered=True, live=live)


def _from_path(path: Path, split: str | None, stack: str | None) -> Source:
    path, suffix = Path(os.path.abspath(path.expanduser())), path.suffix.lower()
    if not path.exists():
        raise FileNotFoundError(f"There is no {path}. Pass an image, a video, a folder or an annotation file.")
    if path.is_dir():
        return _from_dataset(path, split, stack) if split else _from_folder(path, stack)
    if not path.is_file():
        raise ValueError(f"{path} is a device or a pipe. Save its content to a file first.")
    if is_archive(path) and not split:
        with contextlib.suppress(FileNotFoundError):  # The archive has no labels.
            return _from_dataset(path, None, stack)
        return _from_folder(unpacked(path), stack)
    if suffix in _ANNOTATION_SUFFIXES or is_archive(path):
        return _from_dataset(path, split, stack)
    if split:
        raise ValueError(f"--split chooses among a dataset's images, and {path.name} is one file. Leave it out.")
    if video := _clip_in(path):
        return Source(lambda: named_frames(video.timed_frames(), path.stem), video.count, [path], video, numbered=True)
    return _listed(_file_frames(path, path.parent, stack), path, path.parent)


def _calibration_of(plane: Plane) -> Calibration:
    """Return the file's calibration, or an empty one if its header cannot be read. Its `load` then says why."""
    with contextlib.suppress(OSError):
        if os.path.isfile(plane.path):
            return read_calibration(plane.path, plane.stack)
    return Calibration()


def check_ordered(source: Source) -> None:
    """Refuse to track anything but a video, a live source, or the planes of one TIFF along one axis."""
    if source.rate:
        return
    first = next(source.frames(), None)
    layout = _calibration_of(first.plane).layout if first and first.plane else None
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
    """Return a reader for a video or an animation, and None for another file. A damaged video raises OSError."""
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


def named_frames(timed: Iterable[tuple[int, float, np.ndarray]], prefix: str) -> Generator[Frame, None, None]:
    """Make a Frame of each (number, seconds, pixels) of a video or a live source."""
    for number, time, pixels in timed:
        name = f"{prefix}_{number:06d}.jpg"
        yield Frame(name, None, functools.partial(np.asarray, pixels), None, number, time)


def _failing_frame(name: str, file: Path, fault: str) -> Frame:
    """Return a Frame that fails to load, so that a damaged video is reported as an unreadable image is."""

    def load() -> np.ndarray:
        raise OSError(fault)

    return Frame(name, file, load)


def _frames_of(entries: Iterable[Frame | Clip], root: Path) -> Generator[Frame, None, None]:
    for entry in entries:
        if isinstance(entry, Frame):
            yield entry
            continue
        # Frames have the video's whole name, since a.mp4 may lie beside a.mov or a_000001.jpg.
        name = entry.path.relative_to(root).as_posix()
        try:
            yield from named_frames(entry.timed_frames(), name)
            fault = entry.shortfall()
        except OSError as error:
            fault = str(error)
        if fault:
            yield _failing_frame(name, entry.path, fault)


def _file_frames(file: Path, root: Path, stack: str | None) -> list[Frame]:
    planes = planes_of(file, stack)
    times = _calibration_of(planes[0]).times if len(planes) > 1 else {}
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
    # Planes have the stack's whole name, since a.tif may lie beside a.tiff or a_000001.tif.
    return Frame(f"{name}_{plane.page:06d}.tif", None, load, plane, plane.page, time)


def _listed(entries: Sequence[Frame | Clip], path: Path, root: Path) -> Source:
    """Videos are decoded only when their turn comes. Their frames' names are relative to `root`."""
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
    """Load a dataset for its images alone. The options are arbitrary, and only prevent questions about labels."""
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
    """Take every picture and video under `folder`. A dataset there adds its photos, and loses its label images."""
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
    """Return the folder that the images' names are relative to."""
    return Path(os.path.commonpath([file.parent for file in photos] + ([path] if path.is_dir() else [])))


def _from_photos(
    path: Path, photos: dict[Path, Any], stack: str | None, pages: Set[tuple[Path, int | None]] | None = None
) -> Source:
    """`photos` has each file's record in a dataset, or None. If `pages` are given, only those planes are taken."""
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
