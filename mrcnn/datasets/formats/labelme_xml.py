"""The XML of MIT's LabelMe, one file for each photo, which CVAT exports as "LabelMe 3.0"."""

import itertools
import re
from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

from mrcnn.datasets.file_search import IMAGE_SUFFIXES, child, files_under, fold
from mrcnn.datasets.formats.base import AnnotationFile, FilePerPhoto, Priority, results_for_folders
from mrcnn.datasets.formats.compound_shapes import add_grouped, cut_holes
from mrcnn.datasets.formats.cvat import HOLE_LABELS
from mrcnn.datasets.formats.voc import is_labelme
from mrcnn.datasets.records import Instance, Photo, SplitAnnotations, as_text, coordinates, stated_size
from mrcnn.datasets.regions import Box, MaskFile, MaskPart, Outline

_ROTATION = re.compile(r'(?:^|(?<!\\),) ?rotation="?([^,"]*)')
_SUFFIXES = sorted(IMAGE_SUFFIXES)


class LabelMeXml(FilePerPhoto):
    name, title, priority = "labelme_xml", "LabelMe XML", Priority.COMMON
    suffixes = (".xml",)

    def read_layout(self) -> SplitAnnotations:
        """Read MIT's Annotations/ and its subfolders, before the Images/ and Masks/ there pass for label images."""
        folder, files = child(self.root, "Annotations"), defaultdict[str, list[Path]](list)
        for file in files_under(folder, ".xml") if folder and child(self.root, "Images") else ():
            files["/".join(file.parts[len(self.root.parts) : -1])].append(file)
        if not files or not self._is_readable(AnnotationFile(next(iter(files.values()))[0])):
            return []
        for result, own in results_for_folders(self, files):
            self.result = result
            for file in own:
                self.read(AnnotationFile(file))
        return self.finish()

    def _is_readable(self, document: AnnotationFile) -> bool:
        try:
            return self.recognises(document)
        except ValueError:  # The error is reported when the file is read.
            return b"<pt>" in document.start

    def recognises(self, document: AnnotationFile) -> bool:
        return document.xml.tag == "annotation" and is_labelme(document.xml)

    def read_photo(self, document: AnnotationFile) -> None:
        root, file = document.xml, document.file
        if not self.recognises(document):
            raise ValueError("it is not LabelMe's XML, as the files around it are")
        folders, photo, shapes = _path_in(root, "folder"), self._photo(root, file), []
        # CVAT writes a group as parts of its first shape. In MIT's tool, a part such as a wheel is an object itself.
        parts_are_groups = _text(root, "source/sourceAnnotation") == "Datumaro"
        for number, entry in enumerate(root.iterfind("object"), 1):
            mask = _path_in(entry, "segm/mask")
            mask_file = _find(file, folders, "Masks", mask) if mask else None
            if mask_file:
                self.result.mask_files.add(str(mask_file))
            if _text(entry, "deleted") == "1":
                continue
            if mask and not mask_file:
                raise ValueError(f"{file}: the mask {mask[-1]} of object {number} is missing. Copy it into Masks/.")
            if not (name := as_text(_text(entry, "name"))):
                raise ValueError(f"object {number} should have a <name>")
            try:
                shape = Instance(number, name, [MaskFile(mask_file)] if mask_file else _outline(entry))
            except ValueError as error:
                raise ValueError(f"object {number} {error}") from None
            shapes.append((_text(entry, "parts/ispartof") or _text(entry, "id") if parts_are_groups else None, shape))
        if parts_are_groups:  # CVAT's export has lost the layers.
            cut_holes(photo, [shape for _, shape in shapes], HOLE_LABELS, self.result, None)
            shapes = [(group, shape) for group, shape in shapes if shape.label not in HOLE_LABELS]
        add_grouped(photo, shapes, self.result)
        self.result.photos.append(photo)

    def _photo(self, root: Element, file: Path) -> Photo:
        folders, name = _path_in(root, "folder"), (_path_in(root, "filename") or [file.stem])[-1]
        # If the photo and its XML were renamed together, the XML still holds the old name.
        renamed = fold(file.stem) not in (fold(name), fold(Path(name).stem))
        path = child(file.parent, *(file.stem + suffix for suffix in _SUFFIXES if renamed), name)
        path = path or _find(file, folders, "Images", [name])
        name = "/".join([*folders, path.name if path else name])
        size = stated_size(_text(root, "imagesize/nrows"), _text(root, "imagesize/ncols"), name)
        return Photo(name, [], size, path if path != file else None)

    def finish(self) -> SplitAnnotations:
        for _, result in self.found:
            result.report_boxes()
        return self.found


def _text(element: Element, path: str) -> str:
    """Return an element's text, without the line breaks that MIT's tool puts around values."""
    return (element.findtext(path) or "").strip()


def _path_in(element: Element, path: str) -> list[str]:
    return [name for name in re.split(r"[/\\]", _text(element, path)) if name]


def _find(file: Path, folders: list[str], top: str, names: list[str]) -> Path | None:
    """Find a file in `top`, which lies beside the XML's `folders` in CVAT, and beside Annotations/ at MIT."""
    for base, between in itertools.product(itertools.islice(file.parents, len(folders) + 2), (folders, [])):
        found: Path | None = base
        for name in (top, *between, *names):
            found = found and child(found, name)
        if found and found.is_file():
            return found
    return None


def _outline(entry: Element) -> list[MaskPart]:
    if (polygon := entry.find("polygon")) is None:
        raise ValueError("should have a <polygon>, or a <segm> with a <mask>")
    outline = Outline([point.findtext(axis) or "" for point in polygon.iterfind("pt") for axis in "xy"])
    if _text(entry, "type") != "bounding_box":
        return [outline] if len(outline.points) >= 6 else []
    rotation = _ROTATION.search(_text(entry, "attributes"))
    return [Box.between(*outline.bounds, *coordinates({"rotation": rotation[1] if rotation else 0}))]
