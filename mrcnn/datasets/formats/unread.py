"""Well-known formats that are not read. Each is named, with what to export instead."""

import re
from pathlib import Path
from typing import NamedTuple

from mrcnn.datasets import sanitizing
from mrcnn.datasets.file_search import MASK_FOLDERS, child, files_under, fold, holds_images, names_in
from mrcnn.datasets.formats.base import AnnotationFile, Format, Priority
from mrcnn.datasets.formats.label_images import LabelImages
from mrcnn.datasets.formats.label_pictures import BRUSH_EXPORT
from mrcnn.datasets.records import SplitAnnotations

_COCO, _BOXES = "Convert it to COCO JSON", "Export or convert the labels as COCO JSON or Pascal VOC"
_FROM_CVAT = 'Export "COCO 1.0" from CVAT, or convert it to COCO JSON'
_FROM_QUPATH = "In QuPath, choose File > Export objects as GeoJSON for each image"
_FROM_VOTT = "In VoTT's export settings, choose Pascal VOC"
_LABEL_IMAGES = "as TIFF or PNG label images, such as x_masks.tif beside x.tif"
_CORNER = r"[,;\t] *[\d.]+"


class _Known(NamedTuple):
    title: str
    ending: str  # a pattern for the end of the file's name, in lower case
    words: tuple[str, ...]  # patterns that must all occur in the start of the file, in lower case
    instead: str


_FILES = [
    _Known("Datumaro JSON", r"\.json", ('"categories"', r'"label"\s*:\s*\{', '"labels"|"items"'), _FROM_CVAT),
    _Known("Cityscapes JSON", r"\.json", ('"imgheight"', '"objects"'), _COCO),
    _Known("Labelbox's export", r"\.(nd)?jsonl?", ('"data_row"|"labeled data"|"external id"',), _COCO),
    _Known("V7 Darwin JSON", r"\.json", (r"darwin_json|darwin\.v7labs",), "Export COCO from V7"),
    _Known("VoTT's JSON", r"\.json", (r'"asset"\s*:\s*\{', '"regions"'), _FROM_VOTT),
    _Known("a VoTT project", r"\.vott", (), _FROM_VOTT),
    _Known("SuperAnnotate JSON", r"\.json", ('"instances"', '"metadata"', '"class(id|name)"'), _COCO),
    _Known("a VIA 3 project", r"\.json", ('"project"', '"vid_list"'), f"{_COCO}, or label the images in VIA 2"),
    _Known("VIA 3's CSV", r"\.csv", ("spatial_coordinates",), f"{_COCO}, or label the images in VIA 2"),
    _Known("CreateML JSON", r"\.json", ('"image(filename)?"', '"annotations?"', r'"coordinates"\s*:\s*\{'), _BOXES),
    _Known("Label Studio's CSV", r"\.[ct]sv", ("annotation_id", "lead_time"), "In Label Studio, export JSON"),
    _Known(
        "Label Studio's picture of a brush region",
        BRUSH_EXPORT.pattern,
        (),
        "Its name does not say which photo it belongs to. In Label Studio, export JSON and save it beside the photos",
    ),
    _Known("Open Images CSV", r"\.csv", ("imageid", "labelname", "xmin"), _COCO),
    _Known("TensorFlow Object Detection CSV", r"\.csv", ("filename", "class", "xmin", "ymax"), _BOXES),
    _Known("VoTT's CSV", r"\.csv", (r"image\W+xmin\W+ymin\W+xmax\W+ymax\W+label",), _FROM_VOTT),
    _Known("RetinaNet CSV", r"\.csv", (rf"(?m)\.(jpe?g|png|bmp|tiff?)({_CORNER}){{4}}[,;\t][^,;\t\n]+$",), _BOXES),
    _Known("Aperio ImageScope XML", r"\.xml", ("<annotations", "micronsperpixel|<vertices"), f"{_COCO} or GeoJSON"),
    _Known("ASAP XML", r"\.xml", ("<asap_annotations",), f"{_COCO} or GeoJSON"),
    _Known("a TFRecord", r"\.(tf)?records?(-\d+-of-\d+)?", (), _BOXES),
    _Known("a QuPath project", r"\.qpproj", (), _FROM_QUPATH),
    _Known("QuPath's own data file", r"\.qpdata", (), _FROM_QUPATH),
    # This file is a pickle, and loading a pickle can run any code.
    _Known("Cellpose's own file", r"_seg\.npy", (), f"In Cellpose, save the masks {_LABEL_IMAGES}"),
    _Known("an ilastik project", r"\.ilp", (), f"In ilastik, export the objects or the segmentation {_LABEL_IMAGES}"),
    _Known("a NIfTI volume", r"\.nii(\.gz)?", (), f"Save its slices as images, and their labels {_LABEL_IMAGES}"),
]
_ENDINGS = [re.compile(f"({known.ending})$") for known in _FILES]
_ANY_ENDING = re.compile(f"({'|'.join(known.ending for known in _FILES)})$")


def _refusal(path: Path, title: str, instead: str) -> ValueError:
    return ValueError(f"{path} is {title}, a format that is not read. {instead}.")


class UnreadFile(Format):
    """Recognises files of formats that are not read. It has no `suffixes`, since messages offer those to the user."""

    name, title, priority = "unread", "a format that is not read", Priority.UNREAD

    def read_declared(self) -> SplitAnnotations:
        folder, names = (self.source, names_in(self.source)) if self.source.is_dir() else (self.source.parent, [])
        for name in filter(lambda name: _ANY_ENDING.search(name.lower()), names or [self.source.name]):
            start = AnnotationFile(folder / name).start.decode("latin-1").lower()
            for known, ending in zip(_FILES, _ENDINGS, strict=True):
                if ending.search(name.lower()) and all(re.search(word, start) for word in known.words):
                    raise _refusal(folder / name, known.title, known.instead)
        return []

    def read_layout(self) -> SplitAnnotations:
        """Explain a dataset in which no photo can be decoded. Other formats find labels through photos, and miss it."""
        photos = child(self.source, "images") or self.source
        files = [] if holds_images(photos) else files_under(photos, *sanitizing.UNDECODABLE_KINDS)
        if files and (child(self.source, *MASK_FOLDERS) or any(child(x.parent, f"{x.stem}.txt") for x in files)):
            raise ValueError(f"{sanitizing.refusal(files[0])} Do the same for all {len(files)} such photo(s).")
        return []


class UnreadFolder(Format):
    """Recognises Cityscapes and KITTI folders.

    It comes before the guesses, which would read their pictures as label images, with road and sky as objects.
    """

    # The title is another format's, so that messages do not list this format among those that are read.
    name, title, priority = "unread folder", LabelImages.title, Priority.TOOL

    def read_layout(self) -> SplitAnnotations:
        if child(self.source, "gtFine", "gtCoarse") or fold(self.source.name) in ("gtfine", "gtcoarse"):
            raise _refusal(self.source, "a Cityscapes dataset", _FROM_CVAT)
        if child(self.source, "image_2") and child(self.source, "label_2", "instance", "semantic"):
            raise _refusal(self.source, "a KITTI dataset", _FROM_CVAT)
        return []
