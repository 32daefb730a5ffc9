"""Finding the images that are frames of a video. A *shot* is a run of frames in which each resembles the next.

Numbered photos are named as frames are, so the pixels decide whether a numbered series holds any shots.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.splits.names import ImageName
from mrcnn.datasets.splits.thumbnails import rough_thumbnails

# A date with its time of day, as in 2024_05_01_12_00_44, is one number.
_NUMBER = re.compile(r"((?:19|20)\d\d(?:_?\d\d){2}[_t]?\d\d(?:_?\d\d){2}(?!\d)|\d{1,18})", re.ASCII)
_VIDEO_WORD = re.compile(r"(frame|(^|_)(mp4|mov|avi|mkv|webm|m4v|mpe?g|wmv|mts))_?$")
_LEAST_CORRELATION = 0.75
_LARGEST_SHIFT = 4  # in a thumbnail's pixels, for a camera that moves
# The first _FIRST_PAIRS pairs of neighbours in a series are all compared. After them, one pair in _PAIRS_PER_PROBE is
# compared, and the pairs around it too if its images look alike.
_FIRST_PAIRS, _PAIRS_PER_PROBE = 64, 32
_SHORTEST_SHOT = 5  # frames, in a series whose name says that it is a video


class NumberedFrame(NamedTuple):
    number: int
    image_ids: list[int]  # There are several if Roboflow made copies of the frame.


class Series(NamedTuple):
    """Images whose names count up in one number, in the order of that number."""

    before: str
    after: str
    frames: list[NumberedFrame]

    @property
    def is_named_as_video(self) -> bool:
        """Whether the names are those of video frames, such as CVAT's frame_000012 and Roboflow's clip_mp4-0012."""
        return bool(_VIDEO_WORD.search(self.before))


def split_at_number(stem: str, place: int = 1) -> tuple[str, int, str] | None:
    """Return the text before a number of the name, the number, and the text after it. `place` counts from the end."""
    parts = _NUMBER.split(stem)
    if (index := len(parts) - 2 * place) < 0:
        return None
    return "".join(parts[:index]), int(parts[index].replace("t", "")), "".join(parts[index + 1 :])


def numbered_series(names: Sequence[ImageName], image_ids: Iterable[int], by_folder: bool = True) -> list[Series]:
    """Return the series among these images. The number that counts is the last, or else an earlier one, as in t07_ch1.

    The numbers after it may change too, as the time does in f07_280ms.
    With `by_folder`, folders that use the same numbers hold different series.
    """
    found = []
    for place in (1, 2, 3):
        numbers = defaultdict[tuple[str, str], dict[int, list[int]]](lambda: defaultdict(list))
        for image_id in image_ids:
            if parts := split_at_number(names[image_id].stem, place):
                numbers[parts[0], _NUMBER.sub("0", parts[2])][parts[1]].append(image_id)
        image_ids = [x for own in numbers.values() if len(own) == 1 for ids in own.values() for x in ids]
        for (before, after), own in numbers.items():
            folders = defaultdict[str, dict[int, list[int]]](lambda: defaultdict(list))
            is_repeated = by_folder and any(len({names[x].folder for x in ids}) > 1 for ids in own.values())
            for number in sorted(own) if len(own) > 1 else ():
                for image_id in own[number]:
                    folders[names[image_id].folder if is_repeated else ""][number].append(image_id)
            found += [
                Series(before, after, list(itertools.starmap(NumberedFrame, x.items()))) for x in folders.values()
            ]
    return found


def find_shots(dataset: Dataset, names: Sequence[ImageName], image_ids: Iterable[int]) -> Iterator[Series]:
    """Yield each shot of two or more frames among these images."""
    for series in numbered_series(names, image_ids):
        links = _links(dataset, [frame.image_ids[0] for frame in series.frames])
        starts = [0, *(place + 1 for place, is_linked in enumerate(links) if not is_linked), len(series.frames)]
        if series.is_named_as_video:
            # Frames that are far apart in time or move fast do not look alike, so only a cut to a steady shot counts.
            cuts = (start for start, end in itertools.pairwise(starts[1:]) if end - start >= _SHORTEST_SHOT)
            starts = [0, *cuts, len(series.frames)]
        for start, end in itertools.pairwise(starts):
            if end - start > 1:
                yield series._replace(frames=series.frames[start:end])


def _links(dataset: Dataset, image_ids: Sequence[int]) -> list[bool]:
    """Tell for each image but the last whether it resembles the next."""

    def compare(places: Sequence[int]) -> dict[int, bool]:
        return dict(zip(places, look_alike(dataset, [(image_ids[x], image_ids[x + 1]) for x in places]), strict=True))

    pairs = range(len(image_ids) - 1)
    links = compare([place for place in pairs if place < _FIRST_PAIRS or place % _PAIRS_PER_PROBE == 0])
    hits = [place for place in pairs[::_PAIRS_PER_PROBE] if links[place]]
    nearby = {place for hit in hits for place in pairs[max(hit - _PAIRS_PER_PROBE, 0) : hit + _PAIRS_PER_PROBE]}
    links |= compare(sorted(nearby - links.keys()))
    return [links.get(place, False) for place in pairs]


def look_alike(dataset: Dataset, pairs: Sequence[tuple[int, int]]) -> Iterator[bool]:
    """Tell for each pair of image ids whether the two could be neighbouring frames of a video."""
    runs = [(image_id, len(list(repeats))) for image_id, repeats in itertools.groupby(itertools.chain(*pairs))]
    # An image that ends one pair and starts the next is read only once.
    read = rough_thumbnails(dataset, [image_id for image_id, _ in runs])
    thumbnails = (each for (_, count), each in zip(runs, read, strict=True) for _ in range(count))
    for first, second in zip(thumbnails, thumbnails, strict=True):
        yield first is not None and second is not None and _correlation(first, second) >= _LEAST_CORRELATION


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return the highest correlation of two thumbnails over small shifts, or 0 if either is blank."""
    if not (first.any() and second.any()):
        return 0
    return float(cv2.matchTemplate(np.pad(first, _LARGEST_SHIFT), second, cv2.TM_CCORR_NORMED).max())
