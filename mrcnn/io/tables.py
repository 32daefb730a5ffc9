"""Writing CSV files. A growing table is on the disk row by row, so a run that is killed leaves its rows."""

import contextlib
import csv
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from mrcnn.io.markup import csv_text
from mrcnn.io.outputs.folder import OutputFolder

# A column is its name and its value in each row.
Columns = Sequence[tuple[str, Sequence[object]]]


def _open(path: Path, mode: str) -> TextIO:
    return open(path, mode, encoding="utf-8", errors="backslashreplace", newline="")  # type: ignore[return-value]


def _cell(value: object) -> object:
    if isinstance(value, str):
        return csv_text(value)
    if isinstance(value, float) and math.isnan(value):
        return None
    return int(value) if isinstance(value, bool) else value


def _write(file: TextIO, rows: Iterable[Iterable[object]]) -> None:
    csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, row) for row in rows)


def distinct(names: Iterable[str]) -> list[str]:
    """Number the names that repeat, as in "total (2)". Letter case is ignored, as it is in databases."""
    taken: dict[str, str] = {}
    for name in names:
        unique, number = name, 1
        while csv_text(unique).casefold() in taken:
            number += 1
            unique = f"{name} ({number})"
        taken[csv_text(unique).casefold()] = unique
    return list(taken.values())


def partial_name(table: str) -> str:
    """Return the name that a table has while it is being written."""
    return table.replace(".csv", ".partial.csv")


def write_table(out: OutputFolder, name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with out.writing(name) as scratch, _open(scratch, "w") as file:
        _write(file, [header, *rows])


class GrowingTable:
    """A table that is written to a file with "partial" in its name. Later rows may bring new columns."""

    def __init__(self, out: OutputFolder, name: str) -> None:
        self._out, self._name, self._header = out, name, list[str]()
        self._partial = out.path / partial_name(name)

    def add(self, columns: Columns) -> None:
        by_name = dict(zip(distinct(name for name, _ in columns), (values for _, values in columns), strict=True))
        if new := [name for name in by_name if name not in self._header]:
            self._widen(new)
        blank = [None] * len(columns[0][1])
        with _open(self._partial, "a") as file:
            _write(file, zip(*(by_name.get(name, blank) for name in self._header), strict=True))

    def _widen(self, new: list[str]) -> None:
        with self._out.writing(self._partial.name) as scratch, _open(scratch, "w") as file:
            _write(file, [self._header + new])
            if self._header:
                with _open(self._partial, "r") as narrow:
                    rows = _raw_rows(narrow)
                    next(rows)
                    file.writelines(row.removesuffix("\r\n") + ',""' * len(new) + "\r\n" for row in rows)
        self._out.mark_as_growing(self._partial.name)
        self._header += new

    def finish(self) -> None:
        """Give the file its final name, unless nothing was ever added."""
        if self._header:
            self._out.copy(self._partial, self._name)
            self._out.remove(self._partial.name)


def _raw_rows(lines: Iterable[str]) -> Iterator[str]:
    """Yield each row unparsed, so that numbers stay as they were written. Text in quotes may span lines."""
    row = ""
    for line in lines:
        row += line
        if row.count('"') % 2 == 0:
            yield row
            row = ""


@contextlib.contextmanager
def growing_table(out: OutputFolder, name: str) -> Iterator[GrowingTable]:
    yield (table := GrowingTable(out, name))
    table.finish()
