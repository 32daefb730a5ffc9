"""Finding the photo that a label image or a file of labels belongs to, by the names and the folders of the files."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mrcnn.datasets.file_search import IMAGE_SUFFIXES, files_under, fold
from mrcnn.datasets.records import Annotations, Instance, Photo
from mrcnn.datasets.regions import Outline, Rings

_MASK_WORDS = "(?:cp_)?masks?|label(?:s|ed|led)?|lbl|(?:man_)?seg|segmentations?|gt|instances?|annotations?|truth"
_PHOTO_WORDS = "images?|imgs?|raw|input|orig|original"
_MASK_ENDING = re.compile(r"[-_. ](masks?|labels?|seg|gt|instances?)$")
_MASK_WORD, _ANY_WORD = (
    re.compile(f"(?<![a-z])({x})(?![a-z])") for x in (_MASK_WORDS, f"{_MASK_WORDS}|{_PHOTO_WORDS}")
)
_CAMEL_WORD = re.compile("(?<=[a-z])(Masks?|Labels?|Images?|Img|Seg|GT)(?![a-z])")

_WORD = "(?:roi[-_ ]?sets?|rois?|annotations?|detections?|objects|outlines|selections?)"
LAST_WORD, _FIRST_WORD = (re.compile(x, re.IGNORECASE) for x in (f"[-_. ]*{_WORD}$", f"^{_WORD}[-_. ]*"))
# This matches the end of x_nuclei, and of "x.tif - Series 1", which is how QuPath names an image.
_TAIL = re.compile(r"( - .*|[-_. ]+[^\W\d_]+)$")

Plane = tuple[int, int]


def _spaced(name: str) -> str:
    """Return `name` in lower case, with spaces around a word such as the Label of plateLabel."""
    return fold(_CAMEL_WORD.sub(r" \1 ", name))


def mask_word_in(name: str) -> str | None:
    """Return the last word such as "masks" or "gt" in a name, or None."""
    return [None, *_MASK_WORD.findall(_spaced(name))][-1]


def is_photo_word(name: str) -> bool:
    return bool(re.fullmatch(_PHOTO_WORDS, fold(name)))


def stem_of(file: Path) -> str:
    """Return the folded name without its suffixes, of which a.jpg.png has two."""
    stem, _, inner = fold(file.stem).rpartition(".")
    return stem if f".{inner}" in (*IMAGE_SUFFIXES, ".ome") and stem else fold(file.stem)


def core_of(stem: str) -> str:
    """Return what the names of a photo and its mask have in common, such as "0" for 0_img and 0_masks."""
    return " ".join(re.findall(r"[^-_. ]+", _ANY_WORD.sub(" ", stem)))


def _numbers_in(file: Path) -> str:
    return " ".join(number.lstrip("0") or "0" for number in re.findall(r"\d+", file.stem)) or str(file)


def pair_up(
    photos: Sequence[Path], masks: Sequence[Path], ending: str | None = None, by_numbers: bool = False
) -> dict[Path, Path]:
    """Map each mask to its photo, if it has one. The closest matches of names are tried first.

    Args:
        ending: the end of the masks' names that the photos' names lack, if that is no usual word.
        by_numbers: also pair t001 with man_seg001, where nothing else pairs.
    """
    rules: list[tuple[Callable[[Path], str], Callable[[Path], str]]] = [
        (lambda photo: fold(photo.name), lambda mask: fold(mask.stem)),
        (lambda photo: fold(photo.stem), lambda mask: fold(mask.stem)),
        (lambda photo: fold(photo.stem), lambda mask: _MASK_ENDING.sub("", fold(mask.stem))),
        (lambda photo: core_of(stem_of(photo)), lambda mask: core_of(stem_of(mask).removesuffix(fold(ending or "")))),
    ]
    rules.append((lambda photo: core_of(_spaced(photo.stem)), lambda mask: core_of(_spaced(mask.stem))))
    pairs: dict[Path, Path] = {}
    for place, rule in enumerate(rules):
        taken = set(pairs.values()) if place > 2 else set()  # A looser match must not give a photo a second mask.
        pairs |= _pair_by(*rule, [x for x in photos if x not in taken], [x for x in masks if x not in pairs])
    return pairs or (_pair_by(_numbers_in, _numbers_in, photos, masks) if by_numbers else {})


def _pair_by(
    photo_key: Callable[[Path], str], mask_key: Callable[[Path], str], photos: Sequence[Path], masks: Sequence[Path]
) -> dict[Path, Path]:
    by_key, by_folder = defaultdict[str, list[Path]](list), defaultdict[tuple[str, str], list[Path]](list)
    for photo in photos if masks else ():
        by_key[key := photo_key(photo)].append(photo)
        by_folder[key, fold(photo.parent.name)].append(photo)
    pairs = {}
    for mask in masks:
        # Each video or well may have its own folder, with the same names in it.
        if candidates := by_folder.get((key := mask_key(mask), fold(mask.parent.name))) or by_key.get(key):
            if len(candidates) > 1:
                raise ValueError(f"{candidates[0]} and {candidates[1]} would share one label image. Rename one.")
            pairs[mask] = candidates[0]
    return pairs


@dataclass
class NamedLabels:
    """The objects in a file or a folder that does not state their image. Only its `name` tells."""

    path: Path
    name: str
    instances: list[Instance]
    image: Path | None = None

    @property
    def is_nameless(self) -> bool:
        """Whether the name is only a generic word, as in RoiSet.zip, and so says nothing about the image."""
        return not LAST_WORD.sub("", self.name)


@dataclass
class TalliedAnnotations(Annotations):
    """Annotations whose report of a missing image also says which labels were read for it.

    `tallies` maps each image's name to that text, such as "3 ROI(s) in a.zip".
    """

    tallies: dict[str, str] = field(default_factory=dict)

    def report(self, kind: str, file: object, detail: str | None = None) -> None:
        if kind == "missing" and detail is None and str(file) in self.tallies:
            detail = f"{file} (the image for {self.tallies[str(file)]})"
            if self.problems and self.problems[-1].detail == detail:  # another plane of the same stack
                return
        super().report(kind, file, detail)


class NearbyImages:
    """Finds the image of a label file, in the nearest folder at or above that file which has any images under it."""

    def __init__(self, root: Path, result: Annotations) -> None:
        self._root, self._result = root, result
        self._under = defaultdict[str, list[Path]](list)
        # The key is (a folder above the image, the name of the image's own folder or "", a form of the image's name).
        self._by_name = defaultdict[tuple[str, str, str], list[Path]](list)
        for image in files_under(root, *IMAGE_SUFFIXES):
            stem, own_folder = stem_of(image), fold(image.parent.name)
            names = {fold(image.name), fold(image.stem), stem} | (set() if mask_word_in(stem) else {_core(stem)})
            for folder in self._upwards(image):
                self._under[folder].append(image)
                for key in {(folder, own, name) for own in (own_folder, "") for name in names}:
                    self._by_name[key].append(image)

    def _upwards(self, path: Path) -> list[str]:
        folders = path.parts[len(self._root.parts) : -1]
        return ["/".join(folders[:count]) for count in range(len(folders), -1, -1)]

    def _nearest(self, path: Path) -> str:
        return next((folder for folder in self._upwards(path) if folder in self._under), "")

    def lie_in(self, folder: Path) -> bool:
        return self._upwards(folder / "any")[0] in self._under

    def called(self, name: str, path: Path) -> Path | None:
        """Return the image near the label file `path` that `name` stands for, or None."""
        folder, name = self._nearest(path), fold(name)
        bare = LAST_WORD.sub("", name)
        for form in filter(None, (name, bare, _FIRST_WORD.sub("", name), _core(bare))):
            for own_folder in (fold(path.parent.name), ""):
                if images := self._by_name.get((folder, own_folder, form)):
                    if len(images) > 1:
                        raise self._ambiguous(path, images)
                    return images[0]
        return None

    def _ambiguous(self, path: Path, images: Sequence[Path]) -> ValueError:
        names = ", ".join(os.path.relpath(image, self._root) for image in images[:3]) + " and more" * bool(images[3:])
        return ValueError(
            f"{path} could belong to several images: {names}. Put it beside its own, and name it after that, "
            f"as in {images[0].name}{path.suffix}."
        )

    def pair(self, sets: Sequence[NamedLabels]) -> list[NamedLabels]:
        """Give each set of labels its image, if there is one.

        Return the sets, without duplicates and ambiguous ones.
        """
        kept = list[NamedLabels]()
        for labels in sets:
            with self._result.collecting_errors(labels.path):
                labels.image = labels.image or self.called(labels.name, labels.path)
                if not labels.image and labels.is_nameless and not self.lie_in(folder := labels.path.parent):
                    labels.image = self.called(folder.name, labels.path)
                kept.append(labels)
        taken, first = {labels.image for labels in kept}, dict[Path, NamedLabels]()
        # Pictures such as x_masks.tif are no candidates.
        free = {
            folder: [x for x in self._under.get(folder, ()) if not mask_word_in(x.stem)]
            for folder in {self._nearest(labels.path) for labels in kept if not labels.image}
        }
        for labels in kept:
            with self._result.collecting_errors(labels.path):
                labels.image = labels.image or self._guess(labels, free[self._nearest(labels.path)], taken)
                other = first.setdefault(labels.image or labels.path, labels)
                if other is not labels and _extents(other) != _extents(labels):
                    raise ValueError(
                        f"{other.path} and {labels.path} are both labels of {(labels.image or labels.path).name}, and "
                        "differ. Save them as one file, or keep only the one that you mean."
                    )
        return list(first.values())

    def _guess(self, labels: NamedLabels, near: Sequence[Path], taken: set[Path | None]) -> Path | None:
        if labels.is_nameless and near:
            if len(near) > 1:
                raise self._ambiguous(labels.path, near)
            return near[0]
        image = self.called(_TAIL.sub("", LAST_WORD.sub("", labels.name)), labels.path)
        if image := image or (near[0] if len(near) == 1 and near[0] not in taken else None):
            self._result.report("assumed", labels.path, f"{labels.path.name} belongs to {image.name}")
        return image

    def photos(self, labels: NamedLabels, planes: Sequence[Plane | None]) -> list[Photo]:
        """Return one Photo for each plane that the instances are on.

        Sanitizing looks further for an image not found here.
        """
        name = labels.image.relative_to(self._root).as_posix() if labels.image else LAST_WORD.sub("", labels.name)
        by_plane = defaultdict[Plane | None, list[Instance]](list)
        for plane, instance in zip(planes, labels.instances, strict=True):
            by_plane[plane].append(instance)
        # Labels on a later page show that the first is an image too, and not a channel.
        stack = "images" if any(plane and any(plane) for plane in by_plane) else None
        return [
            Photo(name or labels.name, by_plane[plane], path=labels.image, plane=plane, stack=stack)
            for plane in sorted(by_plane or [(0, 0)], key=lambda plane: (plane or (-1, -1))[::-1])
        ]


def _core(stem: str) -> str:
    """Return "/x" for both x_img and x_rois. The slash keeps this `core_of` from matching a whole name."""
    return f"/{core}" if (core := core_of(stem)) else ""


def bounds_of(instance: Instance) -> list[tuple[float, float, float, float]]:
    outlines = (x for part in instance.parts for x in (part.outlines if isinstance(part, Rings) else [part]))
    return [outline.bounds for outline in outlines if isinstance(outline, Outline)]


def _extents(labels: NamedLabels) -> list[str]:
    return sorted(repr((instance.label, bounds_of(instance))) for instance in labels.instances)
