"""Searching a folder for annotations, and recognising their format and splits."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import mrcnn.datasets.formats  # noqa: F401  (registers them)
from mrcnn.datasets.file_search import (
    COCO_FILE,
    contents,
    exports_of_results_under,
    files_under,
    fold,
    holds_images,
    holds_predictions,
    split_named,
    subfolders,
    with_suffix,
)
from mrcnn.datasets.formats.base import FORMATS, AnnotationFile, Priority
from mrcnn.datasets.formats.yolo_description import read_description
from mrcnn.datasets.problems import some
from mrcnn.datasets.records import Annotations, Options, SplitAnnotations, argument
from mrcnn.datasets.regions import MaskPart, Outline
from mrcnn.io import archives, limits
from mrcnn.io.outputs.manifest import is_as_written

_ANNOTATION_FOLDERS = ("annotations", "annotation", "json", "jsons", "labels")
_ANNOTATION_WORDS = re.compile(rb'"(shapes|regions|images|annotations|objects|features)"\s*:|<annotations?[ >]')
# COCO's own download has files with these prefixes beside its instances.
_OTHER_COCO_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")
_BLANK = b" \t\r\n\xef\xbb\xbf\xff\xfe"  # white space and byte-order marks


def read_path(path: Path, options: Options) -> tuple[Path, SplitAnnotations]:
    """Read all the annotations in a file, a folder or an archive.

    Return the place that was read, which is `path` or the folder that it was unpacked into, and the annotations.
    """
    search = _Search(options)
    if found := search.run(path):
        return path, found
    if archives.is_archive(path):
        folder = archives.unpacked(path)
        if found := search.run(folder):
            return folder, found
        raise search.failure(path, folder)
    raise search.failure(path, path)


class _Search:
    """A search of one path. It tries the formats of one priority after another, until some give annotations."""

    def __init__(self, options: Options) -> None:
        self._options, self._priority, self._formats = options, Priority.COMMON, FORMATS
        self._opened: set[Path] = set()
        self._empty: dict[Path, None] = {}

    def run(self, path: Path) -> SplitAnnotations:
        # A user who passes `masks` means label images, whatever other annotations are there.
        for priority in sorted(
            Priority, key=lambda priority: priority != Priority.GUESS or self._options.masks is None
        ):
            self._use(priority)
            if found := self._read_top_folder(path) if path.is_dir() else self._read_named_file(path):
                if self._options.masks and priority != Priority.GUESS and found[0][1].format == "labels":
                    asked = self._options.masks
                    raise ValueError(f"No label images in {path} are called {asked!r}. Correct {argument('masks')}.")
                for file in self._empty:
                    found[0][1].report("empty_file", file, file.name)
                return found
        return []

    def _use(self, priority: Priority) -> None:
        self._priority, self._formats, self._opened = (
            priority,
            [each for each in FORMATS if each.priority == priority],
            set(),
        )

    def _read_by_later_priorities(self, folder: Path, depth: int) -> SplitAnnotations:
        search = _Search(self._options)
        for priority in (
            priority for priority in Priority if self._priority < priority < Priority.UNREAD or self._options.masks
        ):
            search._use(priority)
            if found := search._read_folder(folder, depth):
                self._opened |= search._opened.union(*(annotations.files for _, annotations in found))
                return found
        return []

    def failure(self, path: Path, searched: Path) -> Exception:
        """Return the error that explains why nothing was found at `path`, whose files lie at `searched`."""
        suffixes = sorted({suffix for each in FORMATS for suffix in each.suffixes} | {".yaml"})
        if self._empty:
            return ValueError(f"{some(list(map(str, self._empty)))}: the file is empty. Export the annotations again.")
        if not searched.is_dir() and path.suffix.lower() not in (*suffixes, ".yml"):
            return ValueError(
                f"{path} is not an annotation file or an archive. Pass the dataset's folder, or a file that ends in "
                f"{', '.join(suffixes)} or .tar."
            )
        entries = contents(searched) if searched.is_dir() else []
        held = f" It holds {some([x.name for x in entries]) or 'nothing'}." if searched.is_dir() else ""
        titles = ", ".join(sorted({each.title for each in FORMATS if each.priority != Priority.UNREAD}))
        hint = " To read an archive, pass the archive itself." if any(map(archives.is_archive, entries)) else ""
        return FileNotFoundError(f"Found no annotations in {path}.{held} Expected {titles}.{hint}")

    def _read_top_folder(self, path: Path) -> SplitAnnotations:
        found = self._read_folder(path, limits.DEEPEST_FOLDER)
        if not found and holds_predictions(path):
            found = self._read_files([path / COCO_FILE], path, self._above_annotations(path))
        for export in exports_of_results_under(path) if found else ():
            where = export.relative_to(path).as_posix()
            found[0][1].report("spare_file", export, f"those in {where}/, with any corrections made there")
        self._opened.update(*(annotations.files for _, annotations in found))
        for file in files_under(path, ".json", ".xml", ".geojson", frames=True) if found else ():
            if file not in self._opened and _ANNOTATION_WORDS.search(AnnotationFile(file).start):
                found[0][1].report("spare_file", file, str(file.relative_to(path)))
        return found

    def _read_named_file(self, file: Path) -> SplitAnnotations:
        if found := self._read_declared(file, file.parent):
            return found
        # A YAML file that only names the classes stands for its folder.
        if file.suffix.lower() in (".yaml", ".yml") and read_description(file):
            return self._read_top_folder(file.parent)
        return self._read_files([file], file, self._above_annotations(file.parent))

    def _holds_annotations(self, folder: Path) -> bool:
        name = fold(folder.name)
        return name in _ANNOTATION_FOLDERS or any(name in each.folders for each in self._formats)

    def _above_annotations(self, folder: Path) -> Path:
        return folder.parent if self._holds_annotations(folder) else folder

    def _read_declared(self, source: Path, root: Path) -> SplitAnnotations:
        return next(filter(None, (each(source, root, self._options).read_declared() for each in self._formats)), [])

    def _read_folder(self, folder: Path, depth: int) -> SplitAnnotations:
        if found := self._read_declared(folder, folder):
            return found
        below = subfolders(folder)
        for place in (folder, *filter(self._holds_annotations, below)):
            if found := self._read_files(contents(place), place, self._above_annotations(folder)):
                return found
        for each in self._formats:
            if found := each(folder, folder, self._options).read_layout():
                return found
        return self._read_subfolders(folder, below, depth)

    def _read_subfolders(self, folder: Path, below: Sequence[Path], depth: int) -> SplitAnnotations:
        by_folder = {each: self._read_folder(each, depth - 1) for each in below} if depth else {}
        found = [(split_named(each.name) or split, read) for each in by_folder for split, read in by_folder[each]]
        all_named = all(split for split, _ in found)
        if len(formats := {read.format for _, read in found}) > 1 and not all_named:
            places = some([each.name for each in by_folder if by_folder[each]])
            raise ValueError(
                f"{folder} holds datasets of {len(formats)} formats, in {places}. Pass the folders that you mean."
            )
        for each in [each for each in by_folder if found and not by_folder[each]]:
            by_folder[each] = self._read_another_format(each, depth - 1, found)
        for each in (each for each in by_folder if found and split_named(each.name)):
            if by_folder[each] and not all_named:
                found[0][1].report("assumed", each, f"{each.name}/ is the {split_named(each.name)} split, by its name")
            elif not by_folder[each] and holds_images(each):
                found[0][1].report("unlisted", each, f"all of {each.name}/, where no annotations were found")
        return found

    def _read_another_format(self, folder: Path, depth: int, found: SplitAnnotations) -> SplitAnnotations:
        """Read a folder that gave nothing, while its neighbours gave `found`, with the formats of later priorities.

        If the folder is a new split, its annotations are added to `found`. Otherwise they are reported as left out.
        """
        try:
            own = self._read_by_later_priorities(folder, depth)
        except ValueError as error:
            found[0][1].report("spare_file", folder, f"those in {folder.name}/ ({error})")
            return []
        if not (split := split_named(folder.name)) or split in dict(found):
            for _, annotations in own[:1]:
                found[0][1].report("spare_file", folder, f"those in {folder.name}/, of the format {annotations.format}")
            return []
        found += [(split, annotations) for _, annotations in own]
        return own

    def _read_files(self, files: Sequence[Path], source: Path, root: Path) -> SplitAnnotations:
        """Read the annotation files among `files`. `source` names them in messages, and the photos are under `root`."""
        readers = [each(source, root, self._options) for each in self._formats]
        self._empty |= dict.fromkeys(x for x in with_suffix(files, ".yaml", ".yml") if _is_empty(AnnotationFile(x)))
        files = [file for file in with_suffix(files, *(x for each in readers for x in each.suffixes)) if file.is_file()]
        self._opened.update(files)
        if any(fold(file.name).startswith("instances_") for file in files):
            files = [file for file in files if not fold(file.name).startswith(_OTHER_COCO_TASKS)]
        unparsed = Annotations("", source, root, "file")
        # JSON is read first, since a tool's JSON says more than its CSV of the same work.
        for document in map(AnnotationFile, sorted(files, key=lambda file: file.suffix.lower() == ".csv")):
            if _is_empty(document):
                self._empty[document.file] = None
                continue
            reader = None
            with unparsed.collecting_errors(document.file):
                reader = next((x for x in readers if document.suffix in x.suffixes and x.recognises(document)), None)
            if reader:
                reader.read(document)
        found = _one_for_each_split([each for reader in readers for each in reader.finish()])
        if unparsed.problems and not found:
            raise ValueError(unparsed.problems[0].detail)
        if found:
            found[0][1].problems += unparsed.problems
        return found


def _is_empty(document: AnnotationFile) -> bool:
    return not document.start.strip(_BLANK) and document.file.is_file() and document.file.stat().st_size < 2**16


def _one_for_each_split(read: SplitAnnotations) -> SplitAnnotations:
    candidates: dict[str | None, list[Annotations]] = defaultdict(list)
    for split, annotations in read:
        candidates[split].append(annotations)
    # A file of all the images is left out if the files of the splits that were cut from it lie beside it.
    spare = candidates.pop(None, []) if "train" in candidates and len(set(candidates) - {None}) > 1 else []
    found = [(split, _the_one(alternatives)) for split, alternatives in candidates.items()]
    for each in spare:
        found[0][1].report("spare_file", each.source, each.source.name)
    return found


def _the_one(alternatives: Sequence[Annotations]) -> Annotations:
    """Choose one of several files for a split. Tools save the same work both as a project and as exports."""
    if len(alternatives) == 1:
        return alternatives[0]
    # A file that a tool saved has the user's corrections, so it is preferred to one that `datasets.write` wrote.
    saved = [each for each in alternatives if not is_as_written(each.source)] or alternatives
    chosen = min(saved, key=lambda each: not each.is_original)
    for other in (each for each in alternatives if each is not chosen):
        if not any(other is each for each in saved):
            chosen.report("spare_file", other.source, f"{other.source.name}, which has no corrections")
        elif not _agree(chosen, other):
            raise ValueError(
                f"Expected one annotation file for a split in {chosen.source.parent}, found several that differ: "
                f"{some([each.source.name for each in alternatives])}. Pass the one that you mean, or keep only it."
            )
    return chosen


def _agree(first: Annotations, second: Annotations) -> bool:
    """Return whether each photo has as many objects in both. Within one format, classes and shapes must match too."""

    def facts(annotations: Annotations) -> Counter[tuple[str, str | bool]]:
        exact = first.format == second.format
        instances = itertools.chain.from_iterable(
            ((photo.name, instance) for instance in photo.instances if instance.parts) for photo in annotations.photos
        )
        return Counter(
            (name, exact and repr((instance.label, list(map(_shape_of, instance.parts)))))
            for name, instance in instances
        )

    return facts(first) == facts(second)


def _shape_of(part: MaskPart) -> object:
    return part.vertices().tolist() if isinstance(part, Outline) else getattr(part, "bounds", None)
