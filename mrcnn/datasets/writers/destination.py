"""Where a dataset may be written. An export may be its data's only copy, so other data never replaces it."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from mrcnn.datasets.file_search import COCO_FILE, IMAGE_SUFFIXES, files_under, holds_predictions
from mrcnn.io.outputs.folder import OutputFolder
from mrcnn.io.outputs.manifest import DATASET, digest, written_files


def check_destination(out: Path, sources: Sequence[Path]) -> None:
    """Raise unless data from these paths may be written to `out`."""
    for source in (path.resolve() for path in sources):
        if source.is_relative_to(out.resolve()):
            raise ValueError(f"{out} holds the source {source.name}, and would be replaced. Name a new folder.")
        if out.resolve().is_relative_to(source) and not holds_predictions(out.parent):
            raise ValueError(f"{out} is inside {source}, and would be read as part of it. Name a folder outside it.")
    _folder(out).check_whole(_source_name(out, sources))


@contextlib.contextmanager
def replacing(out: Path, sources: Sequence[Path], photos: Sequence[Path]) -> Iterator[Path]:
    """Yield a scratch folder that becomes `out` if the block ends without an error.

    `sources` are the paths that were read, and are empty for data that was loaded already. `photos` are its files.
    """
    real_out = out.resolve()
    if inside := next((file for file in photos if out.exists() and file.resolve().is_relative_to(real_out)), None):
        raise ValueError(f"{out} holds the data's own photo {inside.name}, and would be replaced. Name a new folder.")
    is_of_results = holds_predictions(out.parent)
    if not sources and is_of_results:
        sources = [out.parent / COCO_FILE]
    source = _source_name(out, sources or sorted({file.parent for file in photos})[:1])
    with _folder(out).replacing(source) as scratch:
        yield scratch
        if source and not is_of_results:
            _check_photos_are_kept(out, scratch)


def _folder(out: Path) -> OutputFolder:
    return OutputFolder(out, DATASET, "name a new folder")


def _source_name(out: Path, sources: Sequence[Path]) -> str | None:
    """Return the sources' paths relative to `out`, which stay the same when a project is moved.

    A path on another drive stays absolute.
    """
    out, paths = out.resolve(), sorted(path.resolve() for path in sources)
    return ", ".join(os.path.relpath(path, out) if path.drive == out.drive else str(path) for path in paths) or None


def _check_photos_are_kept(out: Path, new: Path) -> None:
    """Refuse to replace an export that does not name its source, unless the new export has all of its photos.

    Early releases did not record the source.
    """
    entries = (entry for entry in written_files(out).get(DATASET, ()) if entry.source is None)
    photos = [x for x in entries if Path(x.name).suffix.lower() in IMAGE_SUFFIXES and not x.name.startswith("masks/")]
    kept = set(map(digest, files_under(new, *IMAGE_SUFFIXES))) if photos else set()
    if lost := next((x.name for x in photos if x.sha256 not in kept and (out / x.name).exists()), None):
        raise FileExistsError(
            f"{out} was written from other data, and may hold the only copy of {lost}, so it is not replaced. "
            "Delete it, or name a new folder."
        )
