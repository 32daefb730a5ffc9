"""The hidden list of the files that one command has written to a folder.

Each command has a manifest of its own, `.written-by-mrcnn-<command>`, so one command never replaces another's results.
A manifest has a line of JSON for each file. The line is added before the file appears, so a run that is killed leaves
no file unlisted.

The first two releases wrote no manifests. In their folders, the files that they documented count as written by them.
"""

import contextlib
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from mrcnn.io.files import atomic_path

MANIFEST_PREFIX = ".written-by-mrcnn-"

# These commands write a whole folder that is meant to be read again. The others write results.
DATASET, EXPORT = "dataset", "export"

_SCORES = ("report.html", "errors.csv", "metrics.json", "detections.png", "precision_recall.png", "confusion.png")
_DIGESTS, _FRAMES_MARK, _MODEL_NAMES = ".written-by-mrcnn", ".saved-frames", "assets.extra/names.json"
_RUN_FOLDER = re.compile(r".*\d{8}T\d{4}")
# A table of `mrcnn detect` begins with these bytes. A file of the same name that begins otherwise is somebody's own.
_TABLE_STARTS: dict[str, bytes | tuple[bytes, ...]] = {
    "detections.json": b'{"info": {"description": "Predictions of a model, by mask-rcnn',
    "INCOMPLETE.txt": b"These results of mrcnn detect are incomplete.",
    **dict.fromkeys(("detections.csv", "detections.partial.csv"), b'"image","class_id","class","score","x1"'),
    **dict.fromkeys(("counts.csv", "counts.partial.csv"), (b'"image","total","capped"', b'"image","frame","time"')),
    "label_next.csv": b"image,doubt,objects,",
    "tracks.csv": b'"track_id","class_id","class","first_frame"',
    "track_counts.csv": b'"class_id","class","count"\r',
}


class Entry(NamedTuple):
    """A file as a command wrote it.

    Attributes:
        name: its path from the manifest's folder, with forward slashes.
        size, sha256: these are None where the content is not known, as for a table that is still growing.
        source: what it was made from, for a command that replaces only its results from the same source.
    """

    name: str
    size: int | None = None
    sha256: str | None = None
    source: str | None = None

    def may_describe(self, file: Path) -> bool:
        """Whether `file` is there and has this size. That is quick to find out, and enough for a reader."""
        with contextlib.suppress(OSError):
            return not file.is_symlink() and file.is_file() and self.size in (None, file.stat().st_size)
        return False

    def describes(self, file: Path) -> bool:
        """Whether nobody has changed `file` since it was written."""
        return self.may_describe(file) and (self.sha256 is None or self.sha256 == digest(file))


def digest(file: Path) -> str:
    sha256 = hashlib.sha256()
    with open(file, "rb") as stream:
        while block := stream.read(2**20):
            sha256.update(block)
    return sha256.hexdigest()


def entry_for(name: str, file: Path, source: str | None = None) -> Entry:
    return Entry(name, file.stat().st_size, digest(file), source)


def manifest_path(folder: str | os.PathLike[str], command: str) -> Path:
    return Path(folder, MANIFEST_PREFIX + command)


def read_manifest(path: Path) -> list[Entry]:
    """Return the entries, oldest first. A damaged line is passed over, so that its file counts as somebody else's."""
    entries = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with contextlib.suppress(ValueError, TypeError):
            if isinstance((entry := Entry(**json.loads(line))).name, str):
                entries.append(entry)
    return entries


def add_to_manifest(path: Path, entry: Entry) -> None:
    with open(path, "a") as file:
        file.write(_line(entry))


def write_manifest(path: Path, entries: Iterable[Entry]) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text("".join(map(_line, entries)))


def _line(entry: Entry) -> str:
    return json.dumps({key: value for key, value in entry._asdict().items() if value is not None}) + "\n"


def written_files(folder: Path, names: Collection[str] | None = None) -> dict[str, list[Entry]]:
    """Return the entries of each command that has written to `folder`. `names` saves listing the folder again."""
    if names is None:
        names = os.listdir(folder) if folder.is_dir() else ()
    commands = [name.removeprefix(MANIFEST_PREFIX) for name in names if name.startswith(MANIFEST_PREFIX)]
    written = {command: read_manifest(manifest_path(folder, command)) for command in commands}
    listed = {entry.name for entries in written.values() for entry in entries}
    for command, entries in _without_manifest(folder, names).items():
        if command not in written and (unlisted := [entry for entry in entries if entry.name not in listed]):
            written[command] = unlisted
    return written


def results_in(folder: Path, names: Collection[str] | None = None) -> set[str]:
    """Return the relative paths of mrcnn's pictures and tables in `folder`, which dataset readers pass over."""
    results = (entries for command, entries in written_files(folder, names).items() if command != DATASET)
    return {entry.name for entries in results for entry in entries if entry.may_describe(folder / entry.name)}


def is_written_dataset(folder: Path) -> bool:
    """Whether `datasets.write` made this folder."""
    return manifest_path(folder, DATASET).is_file() or (folder / _DIGESTS).is_file()


def is_as_written(file: Path) -> bool:
    """Whether `file` is an annotation file of a written dataset, at its top or in a subfolder, and is unchanged."""
    return any(
        entry.describes(file)
        for folder in filter(is_written_dataset, file.parents[:2])
        for entry in written_files(folder).get(DATASET, ())
        if entry.name == file.relative_to(folder).as_posix()
    )


def untouched_in_early_export(folder: Path) -> set[str]:
    """Return the stems of the photos whose labels are still as an earlier release exported them to `folder`."""
    entries = written_files(folder).get(DATASET, ()) if (folder / _DIGESTS).is_file() else ()
    # A photo is not read, as no tool changes it. The only pictures that hold labels are in masks/.
    labels = (x for x in entries if x.name.startswith("masks/") or x.name.endswith((".json", ".xml", ".txt")))
    changed = {Path(x.name).stem for x in labels if not x.describes(folder / x.name)}
    stems = Counter(Path(x.name).stem for x in entries)
    listed = {x.name for x in entries}
    added = (name for pattern in ("*.json", "*.xml") for name in _matching(folder, pattern) if name not in listed)
    # A file that has no photo's name may hold the labels of any photo.
    if any(stems[stem] < 2 for stem in changed) or (entries and any(added)):
        return set()
    return stems.keys() - changed


def _without_manifest(folder: Path, names: Collection[str]) -> dict[str, list[Entry]]:
    """Return the files that a release without manifests has left in `folder`, by the command that wrote them."""
    found: dict[str, list[str]] = {}
    if "history.json" in names and _RUN_FOLDER.fullmatch(folder.name):
        found["train"] = [*_SCORES, "curves.png", "best.h5", "config.yaml", "evaluations.json"]
    elif "config.yaml" in names and "run.json" in names:  # The run was killed before its first epoch ended.
        found["train"] = ["config.yaml"]
    elif "curves.png" in names and any(_has_no_manifest(file.parent) for file in folder.glob("*/history.json")):
        found["train"] = [*_SCORES, "curves.png"]
    elif "report.html" in names and b"<title>Where is it wrong?</title>" in _start(folder / "report.html"):
        found["evaluate"] = list(_SCORES)
    if "saved_model.pb" in names and (folder / _MODEL_NAMES).is_file():
        found[EXPORT] = ["saved_model.pb", "fingerprint.pb", _MODEL_NAMES, *_matching(folder, "variables/variables.*")]
    tables = [
        name for name, start in _TABLE_STARTS.items() if name in names and _start(folder / name).startswith(start)
    ]
    if {"detections.json", "INCOMPLETE.txt"} & set(tables) and manifest_path(folder, "detect").name not in names:
        has_frames = _FRAMES_MARK in names and (folder / "frames" / _FRAMES_MARK).exists()
        frames = [name for name in _matching(folder, "frames/**/*") if re.search(r"\.(jpg|png|tif)$", name)]
        found["detect"] = tables + _matching(folder, "drawn/**/*_detected.*") + (frames if has_frames else [])
    entries = {command: [Entry(x) for x in own if (folder / x).is_file()] for command, own in found.items()}
    if _DIGESTS in names:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            digests = json.loads((folder / _DIGESTS).read_bytes())
            entries[DATASET] = [Entry(_DIGESTS), *(Entry(name, sha256=sha256) for name, sha256 in digests.items())]
    return entries


def _has_no_manifest(run_folder: Path) -> bool:
    return bool(_RUN_FOLDER.fullmatch(run_folder.name)) and not manifest_path(run_folder, "train").exists()


def _matching(folder: Path, pattern: str) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.glob(pattern)]


def _start(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        if path.is_file():
            with open(path, "rb") as file:
                return file.read(1024)
    return b""
