"""Reading and writing label images, one for each photo, in masks/ or a similar folder beside images/.

An optional objects.csv gives the class of each value. The writer gives integer TIFF files and that table.
"""

import csv
import io
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from mrcnn.datasets.file_search import (
    IMAGE_SUFFIXES,
    MASK_FOLDERS,
    by_split,
    child,
    files_under,
    fold,
    holds_only_results,
    split_named,
)
from mrcnn.datasets.formats.base import Format, Priority
from mrcnn.datasets.formats.label_pictures import (
    BRUSH_EXPORT,
    as_labels,
    connected_areas,
    names_by_value,
    objects_in,
    read_labels,
)
from mrcnn.datasets.formats.pairing import pair_up
from mrcnn.datasets.mask_pixels import drawn_on_white
from mrcnn.datasets.problems import some
from mrcnn.datasets.records import Annotations, Instance, Listing, Photo, SplitAnnotations, argument, as_text
from mrcnn.datasets.regions import Runs
from mrcnn.datasets.writers.objects import LabelledImage
from mrcnn.datasets.writers.writer import BOXES_AS_MASKS, Writer
from mrcnn.io.images import read_planes
from mrcnn.io.markup import csv_text
from mrcnn.io.stacks import Stack, describe_stack
from mrcnn.io.text import read_text

_TABLE_FILE = "objects.csv"
_COLUMNS = ("image", "id", "class_id", "class", "score")
_Row = tuple[str, int, int, str, float | None]

_ARGUMENT = argument("label_values")

_RULE = "A pixel has one value: that of the more confident object or, without scores, of the smaller"
_COVERED = f"object(s) lost pixels to others that overlap them. {_RULE}"
_HIDDEN = "object(s) are wholly covered by others, and are in no label image"


@dataclass
class _ObjectTable:
    file: Path
    classes: dict[int, str]
    objects: dict[tuple[str, int], str]  # the class name by (folded image name, pixel value)


def _write_table(path: Path, rows: Sequence[_Row], classes: Sequence[str]) -> None:
    """Write objects.csv. Each class that has no object gets a line without an image and an id."""
    used = {class_id for _, _, class_id, _, _ in rows}
    unused = [("", None, class_id, name, None) for class_id, name in enumerate(classes, 1) if class_id not in used]
    with open(path, "w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(_COLUMNS)
        table.writerows([csv_text(x) if isinstance(x, str) else x for x in row] for row in (*rows, *unused))


def _table_in(*folders: Path) -> _ObjectTable | None:
    """Read the first objects.csv in these folders. A file of that name with other columns is ignored."""
    for file in filter(None, (child(folder, _TABLE_FILE) for folder in folders)):
        text = read_text(file)
        # A spreadsheet may have saved it with another delimiter.
        delimiter = max(",;\t", key=text.partition("\n")[0].count)
        rows = csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter, restval="")
        if set(_COLUMNS[:4]) <= set(rows.fieldnames or ()):
            return _read_table(file, rows)
    return None


def _read_table(file: Path, rows: "csv.DictReader[str]") -> _ObjectTable:
    objects, ids = dict[tuple[str, int], str](), dict[str, int]()
    for row in (row for row in rows if any(row.values())):
        name, value, class_id = as_text(_unquoted(row["class"])), row["id"].strip(), row["class_id"].strip()
        if not name or not (value.isdecimal() or not value + row["image"].strip()):
            raise ValueError(f"{file}: line {rows.line_num} should have a whole number as its id, and a class.")
        if value and objects.setdefault((fold(_unquoted(row["image"])), int(value)), name) != name:
            raise ValueError(f"{file}: line {rows.line_num} gives an object a second class. Delete one of the lines.")
        if class_id.isdecimal():
            ids.setdefault(name, int(class_id))
    # Classes are identified by name. The class_id column only gives their order.
    return _ObjectTable(file, dict(enumerate(sorted(ids, key=ids.__getitem__), 1)), objects)


def _unquoted(cell: str) -> str:
    return cell[1:] if cell[1:] and csv_text(cell[1:]) == cell else cell


class LabelImages(Format):
    name, title, priority = "labels", "images beside their label images", Priority.COMMON
    options_used: ClassVar[tuple[str, ...]] = ("label_values",)
    listing = Listing.FILE_EACH

    def read_layout(self) -> SplitAnnotations:
        if (photo_folder := child(self.source, "images")) is None or holds_only_results(photo_folder):
            return []
        for folder in filter(None, (child(self.source, name) for name in MASK_FOLDERS)):
            if masks := files_under(folder, *IMAGE_SUFFIXES):
                return self.read_folders(photo_folder, folder, masks)
            if files_under(folder, ".txt"):  # Text files mean that this is YOLO's layout.
                break
        return []

    def read_folders(self, photo_folder: Path, mask_folder: Path, mask_files: Sequence[Path]) -> SplitAnnotations:
        """Read a folder of photos and a folder of label images. Either may have a subfolder for each split."""
        every_photo = files_under(photo_folder, *IMAGE_SUFFIXES)
        # Label Studio's pictures of brush regions do not name their photos. Its JSON may lie beside them.
        if all(BRUSH_EXPORT.search(file.name) for file in mask_files) and not pair_up(every_photo, mask_files):
            return []
        photos, masks = by_split(every_photo, photo_folder), by_split(mask_files, mask_folder)
        if list(photos) == [None]:
            photos = dict.fromkeys(masks, every_photo)
        elif list(masks) == [None] and None not in photos:
            pairs, split_of = pair_up(every_photo, mask_files), {x: name for name in photos for x in photos[name]}
            masks = defaultdict(list)
            for file in mask_files:
                masks[split_of[pairs[file]] if file in pairs else next(iter(photos), None)].append(file)
        found: SplitAnnotations = [(split, self.read_pairs(photos.get(split, []), own)) for split, own in masks.items()]
        for split in photos.keys() - masks.keys() if found else ():
            found[0][1].report("unlisted", photos[split][0].parent, f"all of {photos[split][0].parent.name}/")
        return found

    def read_pairs(self, photos: Sequence[Path], masks: Sequence[Path]) -> Annotations:
        """Read each mask with its photo. Each connected area is labelled with its pixel value, until `name_classes`."""
        result, source = self.annotations(), self.source
        result.mask_files = set(map(str, masks))
        if self.options.label_values != "objects":
            above = [source.parent] if split_named(source.name) else []
            result.classes = names_by_value(source, masks[0].parent, *above)
        # With several named classes, white may be one of them.
        if on_white := len(result.classes) < 2 and drawn_on_white(masks):
            result.report("assumed", source, "white is the background of the masks, since it runs round their borders")
        pairs = pair_up(photos, masks, self.options.masks, by_numbers=self.priority == Priority.GUESS)
        taken: dict[Path, Path] = {}
        for file, image in itertools.islice(pairs.items(), 1):
            if not pair_up([image], [file], self.options.masks):
                result.report("assumed", file, f"names pair by their numbers alone, as {file.name} with {image.name}")
        for file in masks:
            if (photo := pairs.get(file)) is None:
                result.report("missing", file, f"the image of {file.name}")
                continue
            if taken.setdefault(photo, file) != file:
                raise ValueError(
                    f"{taken[photo]} and {file} are both masks of {photo.name}. Choose with {argument('masks')}."
                )
            try:
                with result.collecting_errors(file):
                    result.photos += self._read_planes(photo, file, on_white)
            except OSError as error:
                result.report("unreadable", file, str(error))
        return result

    def _read_planes(self, photo: Path, file: Path, on_white: bool) -> list[Photo]:
        """Return one Photo for each plane of the mask `file`.

        If the mask is a stack, the photo's pages are images too.
        """
        stack = describe_stack(file, "images")
        planes = stack and describe_stack(photo, self.options.stack or "images")
        # Three pages or columns may be a colour picture.
        if stack is None or stack.images == 1 or (3 in stack.shape and (planes is None or planes.images == 1)):
            return [_labelled(photo, read_labels(file, on_white))]
        if planes is None or planes.images != stack.images:
            raise ValueError(
                f"{file}: it has {stack.images} planes, and {photo.name} has {planes.images if planes else 1}. Give a "
                f'mask for each plane or, if the pages are channels, one mask and {argument("stack")} as "channels".'
            )
        pages = _pages_of_photo(stack, planes)
        return [
            _labelled(photo, as_labels(values, file), page)
            for page, values in zip(pages, read_planes(file), strict=True)
        ]

    def name_classes(self, files: list[Annotations]) -> None:
        folders = [self.source, *([self.source.parent] if split_named(self.source.name) else [])]
        tables = [_table_in(each.source, *folders) for each in files if self.options.label_values != "classes"]
        if tables and all(tables):
            for file, table in zip(files, filter(None, tables), strict=True):
                _name_by_table(file, table)
        else:
            _interpret(files, self.options.label_values)


def _pages_of_photo(masks: Stack, photo: Stack) -> list[int]:
    """Return the photo's page for each plane of the masks. The two files may order Z and T differently."""
    ours, theirs = ({axis: side for axis, side in each.planes if side > 1} for each in (masks, photo))
    pages = np.arange(photo.images)
    if ours.keys() != {"Z", "T"} or theirs.keys() != {"Z", "T"}:
        return pages.tolist()
    if ours != theirs:
        raise ValueError(f"its planes are {ours}, and those of its image {theirs}")
    return (pages if list(ours) == list(theirs) else pages.reshape(list(theirs.values())).T.ravel()).tolist()


def _labelled(path: Path, labels: np.ndarray, page: int | None = None) -> Photo:
    areas = objects_in(connected_areas(labels))
    instances = [Instance(n, int(labels.flat[runs.known[0]]), [runs]) for n, runs in areas.items()]
    size = labels.shape[0], labels.shape[1]
    return Photo(path.name, instances, size, path, page=page, stack=None if page is None else "images")


def _interpret(files: Sequence[Annotations], meaning: str | None) -> None:
    """Decide whether the pixel values are objects or classes, for all splits alike, and label the instances so.

    `meaning` is one of LABEL_VALUES, or None to decide from the files.
    """
    photos, first = [photo for file in files for photo in file.photos], files[0]
    values = {instance.label for photo in photos for instance in photo.instances}
    classes = next((file.classes for file in files if file.classes), {}) if meaning != "objects" else {}
    for file in files:
        file.classes = classes
    if meaning == "classes" or classes or (meaning is None and len(values) == 1):
        for photo in photos:
            for instance in photo.instances:
                instance.label = _class_of(instance.label, classes, len(values), photo)
        named = f" ({some([f'{value} is {name}' for value, name in classes.items()], 3)})" if classes else ""
        assumed = f"a label image's values are classes{named}, and each connected area is one object"
    else:
        scattered = [x for x in photos if len(x.instances) > 2 * len({instance.label for instance in x.instances})]
        if meaning is None and len(scattered) > len(photos) / 2:
            raise ValueError(
                f"In most label images of {first.source}, such as that of {scattered[0].name}, one value covers many "
                f'separate areas. Set {_ARGUMENT} to "classes" if a value is a class, or "objects" if it is one object.'
            )
        for photo in photos:
            photo.instances = _joined_by_value(photo.instances)
        assumed = "each value of a label image is one object"
    if meaning is None:
        first.report("assumed", first.source, f"{assumed}; see {_ARGUMENT}")


def _name_by_table(file: Annotations, table: _ObjectTable) -> None:
    """Make each pixel value one object, of the class that the table gives it.

    A value that the table lacks was painted later. It gets the table's class if there is only one.
    """
    file.classes, names, unlisted = table.classes, {*table.classes.values(), *table.objects.values()}, []
    for photo in file.photos:
        photo.instances = _joined_by_value(photo.instances)
        for instance in photo.instances:
            instance.label = table.objects.get((fold(photo.name), instance.number))
            if instance.label is None and names:
                unlisted.append(f"{instance.number} of {photo.name}")
                instance.label = min(names)
    if unlisted and len(names) > 1:
        raise ValueError(f"{table.file} gives no class for the value(s) {some(unlisted)}. Add a line for each.")


def _joined_by_value(areas: Sequence[Instance]) -> list[Instance]:
    run_bounds = defaultdict(list)
    for area in areas:
        run_bounds[area.label].append(area.parts[0].run_bounds(0, 0))
    return [Instance(value, None, [Runs(np.sort(np.concatenate(own)))]) for value, own in sorted(run_bounds.items())]


def _class_of(value: int, classes: dict[int, str], distinct: int, photo: Photo) -> str | None:
    if not classes:
        return str(value) if distinct > 1 else None
    if len(classes) == distinct == 1:
        return next(iter(classes.values()))
    if value not in classes:
        raise ValueError(
            f"The label image of {photo.path} holds the value {value}, but the list of classes ends at {max(classes)}. "
            f'Add the class, or set {_ARGUMENT} to "objects" if each value is one object.'
        )
    return classes[value]


class LabelImageWriter(Writer):
    any_pixels = True

    def start(self) -> None:
        self._rows: list[_Row] = []

    def add(self, image: LabelledImage) -> None:
        import tifffile  # late, as few datasets need it

        highest = max((each.number for each in image.objects), default=0)
        labels = np.zeros(image.size, np.uint16 if highest < 2**16 else np.uint32)
        values = set[int]()
        # Among equal scores the earlier wins, as detections are listed by their unrounded scores.
        for each in sorted(image.objects, key=lambda x: (0, -x.score) if x.score is not None else (-1, x.area)):
            self.notes[BOXES_AS_MASKS] += each.only_box
            top, left, pixels = each.mask
            window = labels[top : top + pixels.shape[0], left : left + pixels.shape[1]]
            free = pixels & (window == 0)
            window[free] = each.number
            if free.any():
                values.add(each.number)
            self.notes[_COVERED if free.any() else _HIDDEN] += not np.array_equal(free, pixels)
        path = self.folder / "masks" / image.split / f"{image.stem}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, labels, photometric="minisblack", compression="zlib")
        # A hidden object gets no line, since an object that is later painted with its value would get its class.
        shown = (each for each in image.objects if each.number in values)
        self._rows += [(image.name, x.number, x.class_id, self.class_of(x), x.score) for x in shown]

    def finish(self) -> str:
        _write_table(self.folder / _TABLE_FILE, self._rows, self.classes)
        return (
            "Open a file of masks/ as labels over its image, in napari or Fiji, and save it in place. "
            f"{_TABLE_FILE} has the class of each value."
        )
