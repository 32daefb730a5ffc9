"""Label Studio's tasks, with the labelling configuration that they need."""

import urllib.parse
from collections import defaultdict
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from mrcnn.datasets.formats.label_studio import MODEL_VERSION
from mrcnn.datasets.writers.objects import LabelledImage, LabelledObject
from mrcnn.datasets.writers.uncertainty import doubt
from mrcnn.datasets.writers.writer import Writer, class_colour, json_list, json_text, write_text

_CONTROLS = {"polygon": "PolygonLabels", "brush": "BrushLabels", "rectangle": "RectangleLabels"}
_PAINTED = "object(s) have holes or several pieces, which a polygon cannot hold. They are brush regions"
_LENGTH_BITS = (3, 4, 8, 16)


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
            return "brush", {"format": "rle", "rle": _brush_code(each)}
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


def _brush_code(each: LabelledObject) -> list[int]:
    """The bytes that `formats.label_studio` describes, with every packet one repeated value."""
    (height, width), (top, left, pixels) = each.image_size, each.mask
    rows, columns = np.nonzero(np.diff(pixels, axis=1, prepend=False, append=False))
    lengths = 4 * np.diff((rows + top) * width + columns + left, prepend=0, append=height * width)
    fields = [f"{4 * height * width:032b}{8 - 1:05b}", *(f"{bits - 1:04b}" for bits in _LENGTH_BITS)]
    longest = 2 ** _LENGTH_BITS[-1]
    for place, length in enumerate(lengths.tolist()):
        for done in range(0, length, longest):
            stored = min(length - done, longest) - 1
            choice = next(n for n, bits in enumerate(_LENGTH_BITS) if stored < 2**bits)
            fields.append(f"1{choice:02b}{stored:0{_LENGTH_BITS[choice]}b}{255 * (place % 2):08b}")
    return np.packbits(np.frombuffer("".join(fields).encode(), np.uint8) == ord("1")).tolist()
