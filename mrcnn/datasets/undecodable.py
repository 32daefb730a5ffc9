"""Photos of kinds that cannot be decoded, such as an iPhone's HEIC files, which would otherwise be called missing."""

import os
from pathlib import Path

from mrcnn.datasets.pairing import core_of, stem_of
from mrcnn.datasets.photos import files_under
from mrcnn.datasets.records import Annotations

_RAW_SUFFIXES = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2")
KINDS_BY_SUFFIX = {
    **dict.fromkeys((".heic", ".heif", ".hif"), "a HEIC photo"),
    **dict.fromkeys(_RAW_SUFFIXES, "a camera's raw file"),
    **{".jxl": "a JPEG XL picture", ".dcm": "a DICOM image"},
}


def is_undecodable(name: str | Path) -> bool:
    return os.path.splitext(name)[1].lower() in KINDS_BY_SUFFIX


def refusal(file: Path) -> str:
    kind = KINDS_BY_SUFFIX[file.suffix.lower()]
    return f"{file} is {kind}, which is not read. Save a JPEG or PNG copy of the same name beside it."


def explain_missing(annotations: Annotations) -> None:
    """Where a photo is reported as missing and lies there as an undecodable file, report that file instead."""
    missing = [place for place, problem in enumerate(annotations.problems) if problem.kind == "missing"]
    files = files_under(annotations.image_folder, *KINDS_BY_SUFFIX) if missing else []
    by_name = {name: file for file in files for name in _names_of(file)}
    for place in missing if files else ():
        problem = annotations.problems[place]
        names = _names_of(Path(problem.file.replace("\\", "/")))
        if file := next((by_name[name] for name in names if name in by_name), None):
            annotations.problems[place] = problem._replace(kind="unreadable", file=str(file), detail=refusal(file))


def _names_of(file: Path) -> list[str]:
    """What the names of a photo and its labels share: "b" for b.HEIC, b.txt, b_mask.png and b.HEIC.png."""
    stem = stem_of(file)
    stem = os.path.splitext(stem)[0] if is_undecodable(stem) else stem
    return [stem, core_of(stem) or stem]
