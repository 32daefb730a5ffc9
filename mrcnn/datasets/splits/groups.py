"""The groups of images that must stay on one side of a split: copies of a photo, a stack's planes and a video's frames.

Each group has a *split hash* from 0 to 1, and is held out if that is less than 1 / ONE_IN. The hash depends only on
names, so it stays the same when other images are added.
"""

import hashlib
import itertools
import math
import os
import stat
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.splits.names import ImageName, file_of, name_of, parse_name
from mrcnn.datasets.splits.shots import NumberedFrame, Series, find_shots, split_at_number
from mrcnn.datasets.splits.thumbnails import map_images

_SAMPLE_BYTES, _CHUNK_BYTES = 2**12, 2**20

ONE_IN = 5  # One group in this many is held out.

_OPENING_FRAMES = 30  # This many first frames of a shot are one group, so a short clip is never cut.
# The stretch that starts at frame n ends at (n + _STRETCH_OFFSET) * _STRETCH_GROWTH - _STRETCH_OFFSET.
_STRETCH_OFFSET, _STRETCH_GROWTH = 100, 1.2
_LARGEST_FRAME_NUMBER = 10**7  # Larger numbers are dates or times.


def copies(dataset: Dataset, names: Sequence[ImageName], among: Callable[[list[int]], bool] = bool) -> list[list[int]]:
    """Return sets of image ids that show one photo: Roboflow's augmentations, and exact duplicates. Sets may overlap.

    `among` tells whether a set of ids is of interest. The files of the other sets are not read.
    """
    augmented = {name.stem for name in names if name.is_augmented}
    families = sets_by(lambda x: names[x].stem if names[x].stem in augmented else None, range(len(names)))
    return list(filter(among, families)) + _duplicates(dataset, among)


def sets_by(key: Callable[[int], Hashable], image_ids: Iterable[int]) -> list[list[int]]:
    """Return each set of two or more ids that have the same key, other than None."""
    sets = defaultdict[Hashable, list[int]](list)
    for image_id in image_ids:
        sets[key(image_id)].append(image_id)
    return [ids for value, ids in sets.items() if value is not None and len(ids) > 1]


def _duplicates(dataset: Dataset, among: Callable[[list[int]], bool]) -> list[list[int]]:
    """Return the sets of identical images, while reading as little as possible.

    Files are compared by size, then by a sample of their bytes, and only then whole. Images without files are compared
    by their pixels.
    """
    infos = dataset.image_info
    files = ["" if getattr(info.get("photo"), "embedded", None) else file_of(info) or "" for info in infos]
    sizes = list(map(_size, files))
    pages = [getattr(info.get("photo"), "page", None) for info in infos]
    sets = sets_by(lambda x: (sizes[x], pages[x]) if sizes[x] else None, range(len(infos)))
    for is_whole in (False, True):
        sets = [part for ids in filter(among, sets) for part in _same_bytes(ids, files, is_whole)]
    # Two blank frames are equal, and yet neither is a copy of the other.
    blank = map_images(lambda _, pixels: _is_blank(pixels), dataset, [ids[0] for ids in sets])
    sets = [ids for ids, is_blank in zip(sets, blank, strict=True) if not is_blank]
    without_file = [image_id for image_id, size in enumerate(sizes) if size is None]
    if len(without_file) > 1 and among(without_file):
        digests = dict(zip(without_file, map_images(_pixel_digest, dataset, without_file), strict=True))
        sets += sets_by(digests.get, without_file)
    return list(filter(among, sets))


def _same_bytes(image_ids: list[int], files: Sequence[str], is_whole: bool) -> list[list[int]]:
    paths = {files[image_id] for image_id in image_ids}
    digests = {path: _file_digest(path, is_whole) if len(paths) > 1 else b"" for path in paths}
    return sets_by(lambda image_id: digests[files[image_id]], image_ids)


def _size(path: str) -> int | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def _file_digest(path: str, is_whole: bool) -> bytes | None:
    digest = hashlib.sha256()
    try:
        with open(path, "rb") as file:
            if not is_whole:
                file.seek(os.fstat(file.fileno()).st_size // 2)
                digest.update(file.read(_SAMPLE_BYTES))
            while is_whole and (chunk := file.read(_CHUNK_BYTES)):
                digest.update(chunk)
    except OSError:
        return None
    return digest.digest()


def _pixel_digest(_: int, pixels: np.ndarray) -> Hashable:
    return None if _is_blank(pixels) else (pixels.shape, hashlib.sha256(np.ascontiguousarray(pixels).data).digest())


def _is_blank(pixels: np.ndarray) -> bool:
    return bool((pixels[0] == pixels[0, 0]).all() and (pixels == pixels[0]).all())


class Group(NamedTuple):
    """Images that stay together.

    Attributes:
        image_ids: the images, in the order of time or depth if they are frames or planes.
        split_hash: the group is held out if this is less than 1 / ONE_IN.
        is_sequence: whether they are frames or planes, which can be cut apart if nothing else can be held out.
    """

    image_ids: list[int]
    split_hash: float
    is_sequence: bool


def find_groups(dataset: Dataset, whole_shots: bool = False) -> list[Group]:
    """Put each entry of `image_info` in one group. A long shot is cut into stretches, unless `whole_shots`."""
    infos = dataset.image_info
    names, every = list(map(name_of, infos)), range(len(infos))
    stems = _distinctive_stems(names)
    # Each image proposes a split hash for its group, as the last item of its claim. The group's least claim wins, and a
    # sequence's claim is less than any single image's.
    claims = [(1, len(stem), stem, _split_hash(stem)) for stem in stems]
    order, sequences, related = list(every), [], copies(dataset, names)
    stacks = sets_by(lambda x: _stack_of(names[x], file_of(infos[x]), infos[x].get("photo")), every)
    for ids in stacks:
        ids.sort(key=lambda image_id: names[image_id].page or 0)
        stem = stems[ids[0]] if names[ids[0]].page is None else stems[ids[0]].rpartition("_")[0]
        sequences.append((ids, stem, _split_hash(stem)))
    shared = {names[ids[0]].stem for ids in sets_by(lambda x: names[x].stem, every) if _folder_count(names, ids) > 1}
    for shot in find_shots(dataset, names, sorted(set(every).difference(*stacks))):
        first = min((names[x] for x in shot.frames[0].image_ids), key=lambda name: name.stem)
        # Many videos have a folder each, in which the frames have the same names.
        prefix = f"{_folder_name(first)}_" if first.stem in shared else ""
        sequences += _stretches(shot._replace(before=prefix + shot.before), prefix + first.stem)
        if whole_shots:
            related.append([image_id for frame in shot.frames for image_id in frame.image_ids])
    for ids, stem, split_hash in sequences:
        for place, image_id in enumerate(ids):
            claims[image_id], order[image_id] = (0, len(stem), stem, split_hash), place
        related.append(ids)
    members = (sorted(ids, key=lambda x: (order[x], x)) for ids in _components(len(infos), related))
    # Among copies the shortest name counts, as it is most likely the original's.
    best = ((ids, min(claims[image_id] for image_id in ids)) for ids in members)
    return [Group(ids, claim[-1], claim[0] == 0) for ids, claim in best]


def _components(count: int, sets: Iterable[Sequence[int]]) -> list[list[int]]:
    """Divide the ids below `count` into groups, so that each of `sets` lies in one. They come by their least id."""
    group_of = [[image_id] for image_id in range(count)]
    for first, second in (pair for ids in sets for pair in itertools.pairwise(ids)):
        smaller, larger = sorted((group_of[first], group_of[second]), key=len)
        if smaller is not larger:
            larger += smaller
            for image_id in smaller:
                group_of[image_id] = larger
    return list({id(group): group for group in group_of}.values())


def _stack_of(name: ImageName, file: str | None, photo: object) -> str | None:
    """Return the name of the file that an image is a part of, or None. A user's Dataset may cut up one file."""
    if name.page is not None:
        return f"{name.folder}/{name.stem.rpartition('_')[0]}"
    return file if photo is None else None


def _folder_count(names: Sequence[ImageName], image_ids: Sequence[int]) -> int:
    return len({names[image_id].folder for image_id in image_ids})


def _folder_name(name: ImageName) -> str:
    return parse_name(name.folder.removesuffix("/images")).stem


def _distinctive_stems(names: Sequence[ImageName]) -> list[str]:
    """Return each image's stem, with its folder's name in front where that tells more, as in case_17/scan.png."""
    counts = Counter(stem for _, stem in {(name.folder, name.stem) for name in names})
    return [f"{_folder_name(x)}_{x.stem}" if counts[x.stem] > len(counts) else x.stem for x in names]


def _stretches(shot: Series, first_stem: str) -> Iterator[tuple[list[int], str, float]]:
    """Cut a shot into its opening and further stretches. Yield the image ids, a name and the split hash of each.

    The stretches grow with the frame number, so they hold many frames whether each frame was kept or one in a hundred.
    Their bounds do not depend on which frames there are. Every fifth stretch is held out.
    """
    frames = shot.frames
    yield [x for frame in frames[:_OPENING_FRAMES] for x in frame.image_ids], first_stem, _split_hash(first_stem)
    if frames[-1].number > _LARGEST_FRAME_NUMBER:
        frames = [NumberedFrame(place, frame.image_ids) for place, frame in enumerate(frames)]
    stretches: dict[int, list[int]] = {}
    for number, image_ids in frames[_OPENING_FRAMES:]:
        stretches.setdefault(int(math.log(1 + number / _STRETCH_OFFSET, _STRETCH_GROWTH)), []).extend(image_ids)
    video = f"{shot.before}/{shot.after}"
    for index, image_ids in stretches.items():
        yield image_ids, f"{video}/{index}", _hash_in_series(index, video, f"{video}/{index}")


def _split_hash(stem: str) -> float:
    """Return the split hash of a name.

    Of each five names that count up, such as img10 to img14, exactly one is held out, so small sets get their share.
    """
    if (parts := split_at_number(stem)) is None:
        return _hashed(stem)
    before, number, after = parts
    return _hash_in_series(number, f"{before}/{number // ONE_IN}/{after}", stem)


def _hash_in_series(number: int, series: str, name: str) -> float:
    """Return a split hash that is below 1 / ONE_IN for every fifth `number`. The hash of `series` decides which."""
    return ((number + int(_hashed(series) * ONE_IN)) % ONE_IN + _hashed(name)) / ONE_IN


def _hashed(text: str) -> float:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:6], "big") / 2**48
