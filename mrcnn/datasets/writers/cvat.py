"""CVAT's own XML, "CVAT for images 1.1"."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from mrcnn.datasets.formats.cvat import BACKGROUND
from mrcnn.datasets.writers.objects import LabelledImage, LabelledObject, numbers
from mrcnn.datasets.writers.writer import GROUPED, Writer, class_colour, json_list, json_text, write_text

_PAINTED = "object(s) have holes, which a polygon cannot hold. They are masks, to correct with the brush"
EXPORT_ADVICE = 'When you are done, export "CVAT for images 1.1" with the images, since other formats lose shapes.'


class CvatWriter(Writer):
    reserved_names = BACKGROUND

    def start(self) -> None:
        self._images: list[str] = []
        self._splits: dict[str, None] = {}

    def add(self, image: LabelledImage) -> None:
        self._splits[image.split] = None
        subset = {"subset": image.split} if image.split else {}
        height, width = map(str, image.size)
        element = Element(
            "image", {"id": str(len(self._images)), "name": image.name} | subset, width=width, height=height
        )
        for each in image.objects:
            # Data with splits goes into a project, and CVAT's importer for projects passes over masks.
            shapes = self._shapes(each, holds_masks=not image.split)
            common = {"label": self.class_of(each), "source": "manual" if each.score is None else "auto"}
            common |= {"occluded": "0", "z_order": "0"} | ({"group_id": str(each.number)} if shapes[1:] else {})
            for tag, attributes in shapes:
                SubElement(element, tag, common | attributes)
        self._images.append(_xml(element))

    def _shapes(self, each: LabelledObject, holds_masks: bool) -> list[tuple[str, dict[str, str]]]:
        if each.only_box:
            return [("box", dict(zip(("xtl", "ytl", "xbr", "ybr"), map(str, each.box), strict=True)))]
        if each.has_holes and holds_masks:
            self.notes[_PAINTED] += 1
            top, left, pixels = each.mask
            # Along the rows of its own box, from a run outside the object.
            switches = np.flatnonzero(np.diff(pixels.ravel(), prepend=False))
            runs = ", ".join(map(str, np.diff(switches, prepend=0, append=pixels.size)))
            frame = {"left": left, "top": top, "width": pixels.shape[1], "height": pixels.shape[0]}
            return [("mask", {"rle": runs} | {name: str(value) for name, value in frame.items()})]
        outlines = self.outlines(each)
        self.notes[GROUPED] += len(outlines) > 1
        return [("polygon", {"points": ";".join("{},{}".format(*numbers(x)) for x in own)}) for own in outlines]

    def finish(self) -> str:
        labels = [{"name": name, "color": class_colour(n), "type": "any"} for n, name in enumerate(self.classes)]
        meta, is_project = Element("meta"), "" not in self._splits
        owner = SubElement(meta, "project" if is_project else "task")
        facts = {"subsets": "\n".join(self._splits)} if is_project else {"size": str(len(self._images))}
        for tag, text in (facts if is_project else facts | {"mode": "annotation"}).items():
            SubElement(owner, tag).text = text
        listed = SubElement(owner, "labels")
        for label in labels:
            element = SubElement(listed, "label")
            for tag, text in (label | {"attributes": ""}).items():
                SubElement(element, tag).text = text
        head = '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n  <version>1.1</version>\n'
        write_text(self.folder / "annotations.xml", f"{head}{_xml(meta)}{''.join(self._images)}</annotations>\n")
        write_text(self.folder / "labels.json", json_list(json_text(x | {"attributes": []}) for x in labels) + "\n")
        if is_project:
            return (
                'Zip annotations.xml and images/. In a CVAT project, choose Import dataset and "CVAT 1.1". '
                + EXPORT_ADVICE
            )
        return (
            "Make a CVAT task of the files in images/, with the text of labels.json as its raw labels. "
            f'Then choose Upload annotations, "CVAT 1.1" and annotations.xml. {EXPORT_ADVICE}'
        )


def _xml(element: Element) -> str:
    ElementTree.indent(element, level=1)
    return f"  {ElementTree.tostring(element, 'unicode')}\n"
