"""Reading Label Studio's JSON and JSON-MIN, and writing its tasks with the labelling configuration that they need.

A file is a list of tasks, whose regions are in percent of the photo's sides.
"""

import base64
import binascii
import os
import re
import urllib.parse
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from functools import cached_property
from pathlib import Path
from typing import cast
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import msgspec
import numpy as np

from mrcnn.datasets.file_search import IMAGE_SUFFIXES, files_under, fold, split_named
from mrcnn.datasets.formats.base import AnnotationFile, Format
from mrcnn.datasets.formats.label_pictures import opaque_pixels
from mrcnn.datasets.formats.label_studio_brush import decode_brush, encode_brush
from mrcnn.datasets.problems import some
from mrcnn.datasets.records import (
    Annotations,
    Instance,
    Photo,
    SplitAnnotations,
    as_text,
    converted,
    coordinates,
    stated_size,
)
from mrcnn.datasets.regions import Box, MaskPart, Outline, Runs, ellipse, rectangle, rotated
from mrcnn.datasets.writers.objects import LabelledImage, LabelledObject
from mrcnn.datasets.writers.uncertainty import doubt
from mrcnn.datasets.writers.writer import Writer, class_colour, json_list, json_text, write_text
from mrcnn.io.outputs.manifest import is_as_written

# This marks the predictions that `datasets.write` writes.
MODEL_VERSION = "mask-rcnn"
_UPLOAD = re.compile(r"upload/(?:\d+/)?[0-9a-f]{8}-([^/]+)$")

_CONTROLS = {"polygon": "PolygonLabels", "brush": "BrushLabels", "rectangle": "RectangleLabels"}
_PAINTED = "object(s) have holes or several pieces, which a polygon cannot hold. They are brush regions"


class _RegionFields(msgspec.Struct, rename="camel"):
    """The fields of every kind of region. The fields that are set tell the kind, which JSON-MIN does not state."""

    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    radius_x: float | None = None
    radius_y: float | None = None
    rotation: float | None = None
    points: list[tuple[float, float]] | None = None
    rle: list[int] | None = None
    picture: str | None = msgspec.field(default=None, name="imageDataURL")


class _Result(msgspec.Struct):
    id: str | int | None = None  # shared by the results that describe one region
    type: str = "label"
    to_name: str = ""
    item_index: int | None = None  # in a task of several photos
    original_height: float | None = None
    original_width: float | None = None
    # image_rotation only turns the editor's view: coordinates are always those of the photo as it is.
    value: dict[str, object] = {}


class _Annotation(msgspec.Struct):
    result: list[_Result] | None = None
    was_cancelled: bool | None = None
    skipped: bool | None = None
    ground_truth: bool | None = None
    created_at: str | float | None = None


class _Task(msgspec.Struct):
    data: dict[str, object]
    annotations: list[_Annotation] = []
    completions: list[_Annotation] = []  # their name before version 1


class LabelStudio(Format):
    name, title, noun = "label_studio", "Label Studio", "region"
    suffixes = (".json",)

    def recognises(self, document: AnnotationFile) -> bool:
        return isinstance(document.json, list) and any(_is_task(x) or _is_min_row(x) for x in document.json)

    def read(self, document: AnnotationFile) -> None:
        file, result, unlabelled = document.file, self.annotations(document.file), []
        tasks = _as_tasks(cast(list[object], document.json))
        if predicted := [cast(dict[str, object], task) for task in tasks if _is_own_prediction(task)]:
            detail = f"{len(predicted)} task(s) have only a model's predictions, which were read as labels"
            result.report("assumed", file, detail)
        for each in predicted:
            each["annotations"] = each["predictions"]
        for number, entry in enumerate(tasks, 1):
            with result.collecting_errors(file):
                task = converted(entry, _Task, f"task {number}")
                names = _photo_names(task.data)
                if submitted := [x for x in task.annotations + task.completions if not (x.was_cancelled or x.skipped)]:
                    result.photos += _photos(submitted, names, f"task {number}", result)
                else:
                    unlabelled.append(next((own[0] for own in names.values()), f"task {number}"))
        if not result.photos and not result.problems:
            raise ValueError(f"{file} has no submitted annotation. Submit some in Label Studio, and export it again.")
        if unlabelled:
            detail = f"{len(unlabelled)} task(s) are skipped or not yet labelled, and were left out"
            result.report("assumed", file, f"{detail} ({some(unlabelled)})")
        labelled = Counter(x.label is not None for photo in result.photos for x in photo.instances if x.parts)
        if len(labelled) == 2:
            result.report(
                "assumed", file, f"{labelled[False]} region(s) have no label, and became a class of their own"
            )
        for photo in result.photos:
            photo.path = self._original_of(photo.name)
        result.report_boxes()
        self.found.append((split_named(file.stem), result))

    def finish(self) -> SplitAnnotations:
        """Drop the task files that we wrote if an export lies beside them. It has the corrections to all splits."""
        written = [each for _, each in self.found if len(self.found) > 1 and is_as_written(each.source)]
        exports = [(split, each) for split, each in self.found if not any(each is other for other in written)]
        if not any(split is None for split, _ in exports):
            return self.found
        for each in written:
            exports[0][1].report("spare_file", each.source, f"{each.source.name}, which has no corrections")
        return exports

    @cached_property
    def _by_uploaded_name(self) -> dict[str, list[Path]]:
        files = defaultdict(list)
        for file in files_under(self.root, *IMAGE_SUFFIXES):
            files[re.sub(r"[^\w.-]", "", fold(file.name).replace(" ", "_"))].append(file)
        return files

    def _original_of(self, name: str) -> Path | None:
        """Return the local photo that was uploaded as `name`.

        Uploading turns "a b (1).jpg" into "0a1b2c3d-a_b_1.jpg".
        """
        if not (upload := _UPLOAD.search(fold(name))) or upload[0].rpartition("/")[2] in self._by_uploaded_name:
            return None
        files = self._by_uploaded_name.get(upload[1], [])
        return files[0] if len(files) == 1 else None


def _is_task(entry: object) -> bool:
    return isinstance(entry, dict) and "data" in entry and ("annotations" in entry or "completions" in entry)


def _is_own_prediction(task: object) -> bool:
    """Return whether a task is a prediction as `datasets.write` left it. Label Studio gives an id to its own tasks."""
    match task:
        case {"annotations": [], "predictions": [{"model_version": version}], **others}:
            return version == MODEL_VERSION and "id" not in others
    return False


def _is_min_row(entry: object) -> bool:
    return isinstance(entry, dict) and "annotation_id" in entry and "annotator" in entry


def _as_tasks(entries: list[object]) -> list[object]:
    """Turn the rows of JSON-MIN into tasks. Each row is one annotation, together with its task's data."""
    tasks: list[object] = []
    by_id = defaultdict[str, list[object]](list)
    for place, entry in enumerate(entries):
        if not isinstance(entry, dict) or not _is_min_row(entry):
            tasks.append(entry)
            continue
        if (key := str(entry.get("id", f"row {place}"))) not in by_id:
            tasks.append({"data": entry, "annotations": by_id[key]})
        if entry["annotation_id"] is not None:
            by_id[key].append({"result": list(_min_results(entry)), "created_at": entry.get("created_at")})
    return tasks


def _min_results(row: dict[str, object]) -> Iterator[dict[str, object]]:
    """Yield the results in a row of JSON-MIN.

    They have no ids. A region's shape is repeated under each control that describes it, so the shape serves as its id.
    """
    for control, values in row.items():
        seen = Counter[str]()
        for value in values if isinstance(values, list) else ():
            if isinstance(value, dict):
                seen[shape := repr([value.get(field) for field in _RegionFields.__struct_encode_fields__])] += 1
                size = {side: value.get(side) for side in ("original_height", "original_width")}
                yield {"id": f"{seen[shape]} {shape}", "type": control, "value": value, **size}


def _path_of(address: str) -> str:
    """Return the file path within a URL of Label Studio's own server, or of any other. Nothing is fetched."""
    if not re.match("https?://|/(data|storage-data|tasks|projects)/", address, re.IGNORECASE):
        return address  # such as s3://bucket/a#1.jpg, in which nothing is escaped
    path, _, query = address.partition("?")
    fields = dict(urllib.parse.parse_qsl(query))
    if "fileuri" in fields:
        try:
            return base64.urlsafe_b64decode(fields["fileuri"]).decode()
        except ValueError:
            return fields["fileuri"]
    local = fields.get("d") if "local-files" in path else fields.get("filepath")
    return local or urllib.parse.unquote(re.sub("^.*?://[^/]*", "", path))


def _photo_names(data: dict[str, object]) -> dict[str, list[str]]:
    """Return the paths of a task's photos by the name of their field, which each project chooses for itself."""
    names = {}
    for field, value in data.items():
        listed = value if isinstance(value, list) else [value]
        paths = [_path_of(x) for x in listed if isinstance(x, str) and x and not x.startswith("data:")]
        are_photos = field == "image" or all(os.path.splitext(x)[1].lower() in IMAGE_SUFFIXES for x in paths)
        if paths and len(paths) == len(listed) and are_photos:
            names[field] = paths
    return names


def _photos(submitted: list[_Annotation], names: dict[str, list[str]], task: str, result: Annotations) -> list[Photo]:
    if not names:
        raise ValueError(f'{task} should name an image file in its "data"')
    chosen = max(reversed(submitted), key=lambda each: (bool(each.ground_truth), str(each.created_at or "")))
    usual = "image" if "image" in names else next(iter(names))
    if len(submitted) > 1:
        which = "the ground truth" if chosen.ground_truth else "the newest"
        result.report("assumed", task, f"{names[usual][0]} has {len(submitted)} annotations, and {which} was read")
    regions = defaultdict[Hashable, list[_Result]](list)
    for place, each in enumerate(chosen.result or []):
        regions[(each.to_name, each.id) if each.id else place].append(each)
    photos: dict[str, list[Photo]] = {}
    for number, results in enumerate(regions.values(), 1):
        first, where = results[0], f"region {number} of {task}"
        value = {key: value for each in results for key, value in each.value.items()}
        shape = converted(value, _RegionFields, where)
        if shape == _RegionFields() or "sequence" in value:
            result.report("unsupported_shape", task, f"the {first.type} of {names[usual][0]}")
            continue
        field, index = first.to_name if first.to_name in names else usual, first.item_index or 0
        if (field not in (first.to_name, "image") and len(names) > 1) or not 0 <= index < len(names[field]):
            raise ValueError(f"{where} does not say which photo it is on, of those under {some(list(names))}")
        if field not in photos:
            photos[field] = [Photo(name, []) for name in names[field]]
        photo, labels = photos[field][index], _labels(results, where)
        instance = Instance(number, labels[0] if labels else None, [])
        try:
            instance.parts = _parts(shape, *_size(results, photo))
        except ValueError as error:
            raise ValueError(f"{result.where(photo, instance)} {error}") from None
        if len(labels) > 1:
            detail = f"{result.where(photo, instance)} has the labels {some(labels)}, and the first is its class"
            result.report("assumed", photo.name, detail)
        photo.instances.append(instance)
    return [photo for own in photos.values() for photo in own] or [Photo(name, []) for name in names[usual]]


def _labels(results: list[_Result], where: str) -> list[str]:
    """Return a region's labels, from "polygonlabels", "labels" and so on, or else from its "choices"."""
    for ending in ("labels", "choices"):
        lists = [value for each in results for key, value in each.value.items() if key.endswith(ending) and value]
        names = (as_text(x) for own in converted(lists, list[list[str | int]], f"the label of {where}") for x in own)
        if labels := list(dict.fromkeys(filter(None, names))):
            return labels
    return []


def _size(results: list[_Result], photo: Photo) -> tuple[int, int]:
    stated = (stated_size(each.original_height, each.original_width, "has a photo that") for each in results)
    if not (size := next(filter(None, stated), photo.size)):
        raise ValueError('should have an "original_width" and an "original_height"')
    if size != (photo.size or size):
        raise ValueError(f"was drawn at the height and width {size}, and the regions before it at {photo.size}")
    photo.size = size
    return size


def _parts(shape: _RegionFields, height: int, width: int) -> list[MaskPart]:
    across, down = width / 100, height / 100
    if shape.rle is not None:
        return [decode_brush(shape.rle, height * width)]
    if shape.picture is not None:
        try:
            mask = opaque_pixels(base64.b64decode(shape.picture.rpartition(",")[2]), height * width)
        except binascii.Error:
            raise ValueError('should have base64 text as its "imageDataURL"') from None
        if mask.shape != (height, width):
            raise ValueError(f"has a mask of height and width {mask.shape}, on a photo of {(height, width)}")
        return [Runs.of(mask)]
    if shape.points is not None:
        return [Outline([value for x, y in shape.points for value in (x * across, y * down)])]
    x, y, degrees = coordinates({"x": shape.x, "y": shape.y, "rotation": shape.rotation or 0})
    x, y = x * across, y * down
    if shape.radius_x is not None or shape.radius_y is not None:
        radius_x, radius_y = coordinates({"radiusX": shape.radius_x, "radiusY": shape.radius_y})
        return [Outline.through(ellipse(x, y, radius_x * across, radius_y * down, np.radians(degrees)))]
    if shape.height is None:  # a keypoint, whose width is that of its dot
        return []
    wide, tall = coordinates({"width": shape.width, "height": shape.height})
    # Label Studio turns a rectangle about its first corner.
    return [Box.through(rotated(rectangle(x, y, wide * across, tall * down), degrees, (x, y)))]


class LabelStudioWriter(Writer):
    def start(self) -> None:
        self._tasks = defaultdict[str, list[str]](list)
        self._controls = set() if self.boxes_alone else {"polygon"}

    def add(self, image: LabelledImage) -> None:
        path = (self.photo_folder(image.split) / image.name).relative_to(self.folder).as_posix()
        results, scores = [], [each.score for each in image.objects if each.score is not None]
        for each in image.objects:
            control, value = self._region(each)
            self._controls.add(control)
            kind = _CONTROLS[control].lower()
            result = {"id": f"object{each.number}", "type": kind, "from_name": control, "to_name": "image"}
            size = {"original_height": image.size[0], "original_width": image.size[1], "image_rotation": 0}
            score = {} if each.score is None else {"score": each.score}
            results.append({**result, **size, **score, "value": value | {kind: [self.class_of(each)]}})
        task: dict[str, object] = {"data": {"image": f"/data/local-files/?d={urllib.parse.quote(path)}"}}
        # Predictions are offered for correction, and annotations count as done.
        if image.is_predicted:
            # Label Studio can sort by it, with the least sure first.
            sureness = round(1 / (1 + doubt(scores)), 5)
            task["predictions"] = [{"model_version": MODEL_VERSION, "score": sureness, "result": results}]
        task["annotations"] = [] if image.is_predicted else [{"result": results}]
        self._tasks[image.split].append(json_text(task))

    def _region(self, each: LabelledObject) -> tuple[str, dict[str, object]]:
        percent = 100 / np.array(each.image_size[::-1])
        if each.only_box:
            first, last = np.reshape(each.box, (2, 2)) * percent
            values = np.round([*first, *(last - first), 0], 5).tolist()
            return "rectangle", dict(zip(("x", "y", "width", "height", "rotation"), values, strict=True))
        if each.has_holes or len(each.pieces) > 1:
            self.notes[_PAINTED] += 1
            return "brush", {"format": "rle", "rle": encode_brush(each.mask, each.image_size)}
        return "polygon", {
            "points": (self.outline(each, within_image=True) * percent).round(5).tolist(),
            "closed": True,
        }

    def finish(self) -> str:
        for split, tasks in self._tasks.items():
            write_text(self.folder / (f"tasks_{split}.json" if split else "tasks.json"), json_list(tasks) + "\n")
        write_text(self.folder / "label_config.xml", self._configuration())
        return (
            "Start Label Studio with LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true and "
            "LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT set to that folder. Make a project with label_config.xml as its "
            "labelling setup, add images/ as a local source storage without syncing it, and import the tasks file(s). "
            "Submit each task. Then export JSON, since other formats lose brush regions, and save it in that folder."
        )

    def _configuration(self) -> str:
        view = Element("View")
        SubElement(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
        for control in (x for x in _CONTROLS if x in (self._controls or {"rectangle"})):
            SubElement(view, "Header", value=control.capitalize())
            labels = SubElement(view, _CONTROLS[control], name=control, toName="image")
            for place, name in enumerate(self.classes):
                SubElement(labels, "Label", value=name, background=class_colour(place))
        ElementTree.indent(view)
        return ElementTree.tostring(view, "unicode") + "\n"
