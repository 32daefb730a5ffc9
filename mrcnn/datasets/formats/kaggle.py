"""Kaggle's CSV with a row for each mask, whose pixels are listed as runs: start, length, start, length."""

import csv
import io
import itertools
import re
import reprlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mrcnn.datasets.file_search import IMAGE_SUFFIXES, MASK_FOLDERS, files_under, fold, split_named
from mrcnn.datasets.formats.base import AnnotationFile, Format
from mrcnn.datasets.problems import some
from mrcnn.datasets.records import Annotations, Instance, Photo, argument, as_text, stated_size
from mrcnn.datasets.regions import Runs
from mrcnn.io import limits
from mrcnn.io.text import read_text

# These are column names as `_plain` gives them, the likeliest first.
_RUNS = ("encodedpixels", "rlemask", "maskrle", "rle")
_PERHAPS_RUNS = ("encoding", "annotation", "segmentation", "pixels", "mask")
_IMAGE_AND_CLASS = ("imageidclassid", "imagelabel")
_IMAGE = (*_IMAGE_AND_CLASS, "imageid", "filename", "imagename", "image", "img", "id")
_CLASS = ("classid", "categoryid", "celltype", "classname", "class", "category", "label", "organ", "species")
_ORDERS = {
    ("encodedpixels",): "columns",  # Data Science Bowl 2018, Airbus, Severstal, clouds, iMaterialist
    ("id", "rlemask"): "columns",  # TGS
    ("id", "encoding"): "columns",  # HuBMAP's kidneys
    ("id", "organ", "rle"): "columns",  # HuBMAP's organs
    ("img", "rlemask"): "rows",  # Carvana
    ("id", "annotation", "celltype"): "rows",  # Sartorius
}
_NO_OBJECT = ("", "-1", "nan", "na")
_MOST_TITLE_LINES = 30
_ROWS_THAT_SHOW_A_HABIT = 20
_A_RUN = re.compile(rb'[,;\t|"] *\d{1,10} \d{1,10}[ ,;\t|"\r\n]')


class _Header(NamedTuple):
    line: int  # from 0
    delimiter: str
    names: list[str]

    def find(self, *names: str) -> str | None:
        return next((name for name in names if name in self.names), None)


class Kaggle(Format):
    name, title, noun = "kaggle", "Kaggle's run-length CSV", "line"
    suffixes = (".csv",)
    options_used = ("class_attribute", "run_order")

    def recognises(self, document: AnnotationFile) -> bool:
        # A submission holds predictions, so it is read only when it is named. The sample submission is made up.
        name = _plain(document.file.stem)
        if "samplesubmission" in name or ("submission" in name and document.file != self.source):
            return False
        header = _header(document.start.decode("latin-1"))
        return bool(header and (header.find(*_RUNS) or _A_RUN.search(document.start + b"\n")))

    def read(self, document: AnnotationFile) -> None:
        file, text = document.file, read_text(document.file)
        if (header := _header(text)) is None:
            raise ValueError(f"{file} is not text in one encoding. Save it as UTF-8.")
        by_column, class_column = self._order(file, header) == "columns", self._class_column(file, header)
        result, photos = self.annotations(file), dict[str, Photo]()
        with result.collecting_errors(file):
            for line, values in _rows(text, header):
                try:
                    _add_row(photos, line, values, header, class_column, by_column)
                except ValueError as error:
                    result.report("malformed", file, f"{file}: line {line} {error}. Correct or delete the line.")
        result.photos = list(photos.values())
        result.mask_files = self._mask_pictures
        _report_whole_classes(result)
        self.found.append((split_named(file.stem), result))

    @cached_property
    def _mask_pictures(self) -> set[str]:
        """The paths of mask pictures. The TGS competition has one for each photo, under the photo's own name."""
        pictures = files_under(self.root, *IMAGE_SUFFIXES)
        masks = {x for x in {x.parent for x in pictures} - {self.root} if fold(x.name).endswith(MASK_FOLDERS)}
        return {str(picture) for picture in pictures if picture.parent in masks}

    def _order(self, file: Path, header: _Header) -> str:
        known = (order for names, order in _ORDERS.items() if set(names) <= set(header.names))
        if order := self.options.run_order or next(known, None):
            return order
        raise ValueError(
            f'{file} does not say which way its runs go. Set {argument("run_order")} to "columns" if they go down '
            'the image, or to "rows" if they go across it. `mrcnn check --sheet` shows whether the masks then fit.'
        )

    def _class_column(self, file: Path, header: _Header) -> str | None:
        if (asked := self.options.class_attribute) is None:
            return header.find(*_CLASS, *_IMAGE_AND_CLASS)
        if asked and not header.find(_plain(asked)):
            raise ValueError(
                f"{file} has no column {asked!r}. Give {argument('class_attribute')} one of {some(header.names, 12)}, "
                'or "" for a single class.'
            )
        return _plain(asked) or None


def _plain(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def _header(text: str) -> _Header | None:
    """Find the header. A spreadsheet may have added lines above it, and changed the delimiter."""
    for number, line in enumerate(itertools.islice(io.StringIO(text[: 2**16], newline=""), _MOST_TITLE_LINES)):
        delimiter = max(",;\t|", key=line.count)
        header = _Header(number, delimiter, [_plain(name) for name in line.split(delimiter)])
        if header.find(*_IMAGE) and header.find(*_RUNS, *_PERHAPS_RUNS):
            return header
    return None


def _rows(text: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    lines = itertools.islice(io.StringIO(text, newline=""), header.line + 1, None)
    rows = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    try:
        for values in rows:
            # Files that were joined repeat the header.
            if any(values := [x.strip() for x in values]) and [_plain(x[:40]) for x in values] != header.names:
                yield header.line + 1 + rows.line_num, values
    except csv.Error as error:
        raise ValueError(f"line {header.line + 1 + rows.line_num} is not valid CSV ({error})") from None


def _add_row(
    photos: dict[str, Photo],
    line: int,
    values: Sequence[str],
    header: _Header,
    class_column: str | None,
    by_column: bool,
) -> None:
    if any(values[len(header.names) :]):
        raise ValueError(f"has {len(values)} values, and the header has {len(header.names)}")
    row: dict[str | None, str] = dict(zip(header.names, values, strict=False))
    image_column = header.find(*_IMAGE)
    name = row.get(image_column, "")
    if image_column in _IMAGE_AND_CLASS:
        # A class's name may itself have an underscore, so the split is made after the image's suffix if possible.
        marked = re.fullmatch(r"(.*\.[A-Za-z]{3,4})_(.*)", name)
        name, row[image_column] = marked.groups() if marked else name.rpartition("_")[::2]
    if not name:
        raise ValueError("names no image")
    height, width = (row.get(side) or row.get(f"img{side}") for side in ("height", "width"))
    size = stated_size(height, width, "has an image that")
    photo = photos.setdefault(name, Photo(name, []))
    if size and size != (photo.size or size):
        raise ValueError(f"gives {reprlib.repr(name)} another size than an earlier line")
    photo.size = photo.size or size
    if (runs := row.get(header.find(*_RUNS, *_PERHAPS_RUNS), "")).lower() not in _NO_OBJECT:
        label = as_text(row.get(class_column, "")) if class_column else None
        if label == "":
            raise ValueError("has a mask and no class")
        photo.instances.append(Instance(line, label, [Runs(_run_bounds(runs), by_column)]))


def _run_bounds(runs: str) -> np.ndarray:
    # The numbers are parsed as floats, since huge integers would wrap around.
    numbers = np.fromstring(runs, np.float64, sep=" ") if re.fullmatch(r"[0-9 \t\r\n]+", runs) else None
    if numbers is None or len(numbers) % 2:
        raise ValueError(f"should have pairs of a start and a length, not {reprlib.repr(runs)}")
    if numbers.max() > limits.most_pixels():
        raise ValueError(f"has a run past the limit of {limits.most_pixels():,} pixels")
    pairs = numbers.astype(np.int64).reshape(-1, 2)
    pairs = pairs[pairs[:, 0].argsort(kind="stable")]
    if pairs[0, 0] == 0:
        raise ValueError("has a run that starts at 0, and Kaggle counts pixels from 1")
    run_bounds = (pairs.cumsum(1) - 1).ravel()
    if (run_bounds[1:] < run_bounds[:-1]).any():
        raise ValueError("has runs that overlap. Starts count from the first pixel, not from the last run as SIIM's do")
    return run_bounds


def _report_whole_classes(result: Annotations) -> None:
    """Report a file that seems to have one row for each class of an image, and not for each object."""
    rows = sum(len(photo.instances) for photo in result.photos)
    if _ROWS_THAT_SHOW_A_HABIT <= rows == sum(len({x.label for x in photo.instances}) for photo in result.photos):
        detail = "no image has two lines of one class, and each line is one object, even if it has separate areas"
        result.report("assumed", result.source, detail)
