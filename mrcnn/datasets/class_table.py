"""The names of the values in label images, from a list of classes or from Roboflow's table of them."""

import csv
import io
import re
from pathlib import Path

from mrcnn.datasets.label_pictures import BACKGROUND
from mrcnn.datasets.photos import child, names_listed_in
from mrcnn.datasets.records import as_text
from mrcnn.datasets.text import read_text

_HEADER = re.compile(r"(?im)^.*pixel[ _]value.*")


def names_by_value(*folders: Path) -> dict[int, str]:
    """The class of each value above 0, from the first of `folders` that names any."""
    for file in filter(None, (child(folder, "_classes.csv") for folder in folders)):
        # Roboflow gives the same name to a table of whole images' classes.
        if header := _HEADER.search(text := read_text(file).replace("\r\n", "\n").replace("\r", "\n")):
            return _read_table(file, text, header)
    names = [name for name in names_listed_in(*folders) if name != "__ignore__"]
    return dict(enumerate(names[1:] if names and BACKGROUND.fullmatch(names[0]) else names, 1))


def _read_table(file: Path, text: str, header: re.Match[str]) -> dict[int, str]:
    names: dict[int, str] = {}
    delimiter = max(",;\t|", key=header[0].count)
    rows = csv.reader(io.StringIO(text[header.start() :]), delimiter=delimiter, skipinitialspace=True)
    try:
        columns = [as_text(name).lower().replace("_", " ") for name in next(rows)]
        if not {"pixel value", "class"} <= set(columns):
            raise csv.Error('expected the columns "Pixel Value" and "Class"')
        for cells in ([as_text(cell) for cell in row] for row in rows):
            if not any(cells) or _HEADER.match(" ".join(cells)):
                continue
            # A name that has a comma in it may not be quoted.
            last = len(columns) - 1
            row = dict(zip(columns, [*cells[:last], ", ".join(filter(None, cells[last:]))], strict=False))
            value, name = row.get("pixel value", "").removesuffix(".0"), row.get("class")
            if not (value.isdecimal() and name):
                raise csv.Error("expected a whole number and the name of a class")
            if names.setdefault(int(value), name) != name:
                raise csv.Error(f"the value {value} has a class already")
    except csv.Error as error:
        line = text.count("\n", 0, header.start()) + rows.line_num
        raise ValueError(f"{file}: line {line}: {error}. Correct or delete the line.") from None
    return {value: names[value] for value in sorted(names) if value}
