"""Writing any dataset to a folder in a labelling tool's format."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mrcnn.datasets.annotated import AnnotatedDataset, draws_on_demand
from mrcnn.datasets.dataset import Dataset, with_images
from mrcnn.datasets.file_search import LABEL_NEXT_FILE, split_named
from mrcnn.datasets.formats.coco import CocoWriter
from mrcnn.datasets.formats.cvat import CvatWriter
from mrcnn.datasets.formats.label_images import LabelImageWriter
from mrcnn.datasets.formats.label_studio import LabelStudioWriter
from mrcnn.datasets.formats.labelme import LabelMeWriter
from mrcnn.datasets.formats.via import ViaWriter
from mrcnn.datasets.formats.yolo import YoloWriter
from mrcnn.datasets.loading import PATHS, Paths, as_paths, choose_split, load_splits
from mrcnn.datasets.model_outlines import outlines_of
from mrcnn.datasets.problems import Problem
from mrcnn.datasets.sources import UNSPLIT
from mrcnn.datasets.splits import origins
from mrcnn.datasets.splits.dividing import TrainValSplit, divide, keep_apart
from mrcnn.datasets.splits.names import name_of
from mrcnn.datasets.true_masks import true_mask_share
from mrcnn.datasets.writers import WRITTEN_FORMATS, destination, photos, uncertainty
from mrcnn.datasets.writers.objects import LabelledImage, LabelledObject, objects_of
from mrcnn.datasets.writers.writer import Writer

_IMAGES_SHOWN = 5

Data = Paths | Dataset | Mapping[str, Dataset]
_Entry = tuple[str, Dataset, int]  # a split's name, its dataset and an image id

_WRITERS: dict[str, type[Writer]] = {
    "coco-polygons": CocoWriter,
    "labelme": LabelMeWriter,
    "yolo": YoloWriter,
    "via": ViaWriter,
    "cvat": CvatWriter,
    "label-studio": LabelStudioWriter,
    "labels": LabelImageWriter,
}


@dataclass
class Written:
    """An export. Print it for a summary.

    Attributes:
        files: each photo's path in the export, in the order of the data.
        notes: what the format could not hold, and what was done about it.
        advice: how to open the export in its tool.
        vertex_counts: the number of vertices of each object that was written as polygons.
        least_sure: the images that a model labelled, by their names in the export, the least sure first.
    """

    folder: Path
    format: str
    files: list[Path] = field(default_factory=list, repr=False)
    objects: int = 0
    notes: list[str] = field(default_factory=list)
    advice: str = ""
    vertex_counts: list[int] = field(default_factory=list, repr=False)
    least_sure: list[uncertainty.ImageUncertainty] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        lines = [f"Wrote {len(self.files)} image(s) and {self.objects} object(s) as {self.format} to {self.folder}"]
        if counts := self.vertex_counts:
            lines.append(f"  Outlines have a median of {np.median(counts):.0f} vertices, and at most {max(counts)}.")
        lines += [f"  {note}" for note in self.notes]
        lines.append(self.advice)
        if self.least_sure:
            lines.append(f"Label these first, as the model is least sure of them. {LABEL_NEXT_FILE} ranks all.")
            lines += [f"  {image}" for image in self.least_sure[:_IMAGES_SHOWN]]
        return "\n".join(lines)


def write(data: Data, out: str | os.PathLike[str], format: str, **options: str | None) -> Written:
    """Write a dataset or a model's detections, with copies of the photos, in the format of a labelling tool.

    Args:
        data: what `load` takes, which may be a detections.json; a prepared Dataset; or several by their splits' names.
        out: a folder that is new, empty, or an unchanged export of the same data. It is written atomically.
        format: "coco-polygons", "labelme", "yolo", "via", "cvat", "label-studio" or "labels".
        options: the keywords of `load`, if `data` is a path.

    Raises:
        FileExistsError: `out` holds other files, labels that were edited, or an export of other data.
    """
    return write_splits(data, out, format, options)


def write_splits(
    data: Data,
    out: str | os.PathLike[str],
    format: str,
    options: Mapping[str, str | None],
    outlined: Callable[[Dataset], Dataset] | None = None,
) -> Written:
    """Do what `write` does. `outlined` returns a split with a model's outlines of its boxes, which replace those."""
    if format not in WRITTEN_FORMATS:
        raise ValueError(f"format: expected one of {', '.join(WRITTEN_FORMATS)}, received {format!r}.")
    out = Path(os.path.abspath(os.path.expanduser(out)))
    if sources := as_paths(data) if isinstance(data, PATHS) else []:
        destination.check_destination(out, sources)
    splits = {name: outlined(each) if outlined else each for name, each in _splits(data, options).items()}
    entries = _entries(splits)
    files = [file for _, dataset, image_id in entries if (file := photos.source_file(dataset, image_id))]
    notes: list[str] = []
    if format == "yolo":
        entries, notes = _with_validation(entries)
    first = entries[0][1]
    outlines = [outlines_of(dataset, image_id) for _, dataset, image_id in entries]
    boxes_alone = not (true_mask_share(*splits.values()) or any(each.masks for each in outlines))
    if outlined:
        kept, doubtful = sum(len(each.masks) for each in outlines), sum(each.doubtful for each in outlines)
        notes.append(f"{kept} box(es) became SAM's outlines, and {doubtful} did not, as SAM's were doubtful.")
        notes += ["Images with such outlines are model-labelled, and not scored until you correct them."] * (kept > 0)
    classes, written = photos.writable_classes(first.class_names[1:]), Written(out, format)
    with destination.replacing(out, sources, files) as scratch:
        writer = _WRITERS[format](scratch, out, classes, first.keypoint_layout, boxes_alone)
        renamed = sum(old != new for old, new in zip(first.class_names[1:], classes, strict=True))
        writer.notes["class name(s) were blank, repeated or had control characters, and were changed"] = renamed
        held_out = sum(isinstance(x, Problem) and x.kind == "held_out" for x in getattr(first, "problems", ()))
        writer.notes["merged dataset(s) had no validation split, so a fifth of their images became val"] = held_out
        predicted = [
            bool(own.masks or origins.unchanged_predictions(dataset, [image_id]))
            for own, (_, dataset, image_id) in zip(outlines, entries, strict=True)
        ]
        _add_images(writer, entries, predicted, written)
        written.advice = writer.finish()
        _record_origins(writer, entries, predicted, [file.stem for file in written.files])
        if written.least_sure:
            uncertainty.write_ranking(scratch / LABEL_NEXT_FILE, written.least_sure)
    written.notes = [f"{count} {text}." for text, count in writer.notes.items() if count] + notes
    written.vertex_counts = writer.vertex_counts
    return written


def least_sure(data: Data, **options: str | None) -> list[uncertainty.ImageUncertainty]:
    """Rank the images of a detections.json by how many mistakes the model expects on each.

    Label the first ones next.
    """
    entries = _entries(_splits(data, options))
    titles = [str(dataset.image_info[image_id]["id"]) for _, dataset, image_id in entries]
    if not (ranking := _ranked(entries, titles)):
        raise ValueError("The objects have no scores to rank by. Pass the detections.json of `mrcnn detect`.")
    return ranking


def _splits(data: Data, options: Mapping[str, str | None]) -> Mapping[str, Dataset]:
    if isinstance(data, PATHS):
        return load_splits(data, **options)  # type: ignore[arg-type]
    if given := [name for name, value in options.items() if value is not None]:
        raise TypeError(f"{given[0]}= is for reading a path, and the data is loaded already. Leave it out.")
    splits = data if isinstance(data, Mapping) else {UNSPLIT: data}
    if not all(isinstance(dataset, Dataset) for dataset in splits.values()):
        raise TypeError(f"Expected a path, a Dataset, or Datasets by their splits' names; received {data!r:.100}.")
    if unknown := [name for name in splits if name != UNSPLIT and not split_named(name)]:
        raise ValueError(f'Expected splits called "train", "val" or "test", received {unknown[0]!r}.')
    if len({tuple(dataset.class_names[1:]) for dataset in splits.values()}) > 1:
        raise ValueError("The splits have different classes. Add the same ones to each, in the same order.")
    return splits


def _entries(splits: Mapping[str, Dataset]) -> list[_Entry]:
    # Beside named splits, no tool would use images that have no split, so they join the training split.
    unnamed = "train" if len(splits) > 1 else ""
    entries = [(split_named(name) or unnamed, data, int(n)) for name, data in splits.items() for n in data.image_ids]
    if not entries:
        raise ValueError("The data has no images to write. Add some, and call prepare().")
    return entries


def _with_validation(entries: list[_Entry]) -> tuple[list[_Entry], list[str]]:
    """Give each image the split that it has in `mrcnn train`, for a format whose trainer holds out no images."""
    training, validation = ([x for x in entries if x[0] in own] for own in (("", "train"), ("val",)))
    datasets = [dataset for _, dataset, _ in training + validation]
    if not training:
        return entries, []
    if all(map(draws_on_demand, datasets)):
        pool = with_images(datasets[0], [each.image_info[image_id] for _, each, image_id in training + validation])
        sides = keep_apart(pool, len(training), keep_all=True) if validation else divide(pool, keep_all=True)
    elif validation:  # As in `mrcnn.train`, two Datasets of a user's own are taken as they are.
        return entries, []
    else:
        held = set(divide(datasets[0], keep_all=True).val)
        places = {place for place, (_, each, x) in enumerate(training) if each is datasets[0] and x in held}
        sides = TrainValSplit([place for place in range(len(training)) if place not in places], sorted(places))
    if not sides.val:
        return [(x[0] and "train", *x[1:]) if x[0] != "test" else x for x in entries], []
    found = {image_id: side for side, ids in (("train", sides.train), ("val", sides.val)) for image_id in ids}
    dealt = [(found[place], *entry[1:]) for place, entry in enumerate(training + validation) if place in found]
    notes = sides.notes if validation else [f"{len(sides.val)} image(s) were held out as val, as `mrcnn train` does."]
    return dealt + [entry for entry in entries if entry[0] == "test"], notes


def _record_origins(writer: Writer, entries: Sequence[_Entry], predicted: Sequence[bool], stems: Sequence[str]) -> None:
    """Write down the names and the model's outlines that a later split has to know."""
    infos = [dataset.image_info[image_id] for _, dataset, image_id in entries]
    namesakes = Counter(stem for _, stem in {name_of(info)[:2] for info in infos})
    has_namesakes = max(namesakes.values()) > 1
    is_divided = any(split == "val" for split, _, _ in entries)
    images = {
        stem: origins.Origin(None if is_divided else origins.earlier_name(info, stem, has_namesakes))
        for info, stem in zip(infos, stems, strict=True)
    }
    if drawn := {stem for stem, is_predicted in zip(stems, predicted, strict=True) if is_predicted}:
        # Tracing and overlaps change the outlines, so they are recorded as a reader will find them.
        back = choose_split(load_splits(writer.folder, warn=False), None)
        for image_id, info in enumerate(back.image_info):
            if (stem := Path(info["path"]).stem) in drawn and isinstance(back, AnnotatedDataset):
                images[stem].drawn = origins.drawn_objects(back, image_id)
    if known := {stem: origin for stem, origin in images.items() if origin != origins.Origin()}:
        origins.write_origins(writer.folder, writer.classes, known)


def _scores(dataset: Dataset, image_id: int) -> list[float] | None:
    """Return the scores of an image's objects, or None unless its labels are a model's unchanged predictions."""
    info = dataset.image_info[image_id]
    if not (info.get("predicted") and origins.unchanged_predictions(dataset, [image_id])):
        return None
    return [each.score for each in info["photo"].instances if each.score is not None]


def _ranked(entries: Sequence[_Entry], titles: Sequence[str]) -> list[uncertainty.ImageUncertainty]:
    scores = (_scores(dataset, image_id) for _, dataset, image_id in entries)
    return uncertainty.ranked((title, own) for title, own in zip(titles, scores, strict=True) if own is not None)


def _add_images(writer: Writer, entries: Sequence[_Entry], predicted: Sequence[bool], written: Written) -> None:
    wanted = [photos.folder_and_stem(dataset, image_id) for _, dataset, image_id in entries]
    renamed = []
    images = zip(entries, wanted, photos.distinct_stems(wanted), predicted, strict=True)
    for (split, dataset, image_id), (_, old), stem, is_predicted in images:
        photo = photos.save_photo(dataset, image_id, writer.photo_folder(split), stem, writer.any_pixels)
        if photo.note:
            writer.notes[photo.note] += 1
        if stem != old:
            renamed.append((photo.path.name, str(dataset.image_info[image_id]["id"])))
        objects, empty = objects_of(dataset, image_id, photo.size)
        writer.notes["object(s) cover no pixel, and were left out"] += empty
        objects = _held_by(writer, objects)
        writer.add(LabelledImage(photo.path.name, split, photo.size, objects, is_predicted))
        written.files.append(written.folder / photo.path.relative_to(writer.folder))
        written.objects += len(objects)
    if renamed:
        photos.write_renamed(writer.folder, renamed)
        note = f"image(s) shared a name, or had one that tools cannot open. {photos.RENAMED_FILE} has their new ones"
        writer.notes[note] = len(renamed)
    written.least_sure = _ranked(entries, [file.name for file in written.files])


def _held_by(writer: Writer, objects: list[LabelledObject]) -> list[LabelledObject]:
    kept = [each for each in objects if writer.holds_crowds or not each.crowd]
    writer.notes["crowd region(s) were left out. Only coco-polygons can mark a crowd"] += len(objects) - len(kept)
    writer.notes["object(s) lost VOC's mark of difficult, and will count in scores"] += sum(x.difficult for x in kept)
    if not (writer.holds_keypoints and writer.layout):
        fix = "Set the dataset's keypoint_layout" if writer.holds_keypoints else "coco-polygons keeps them"
        writer.notes[f"object(s) have keypoints, which were left out. {fix}"] += sum(
            each.keypoints is not None for each in kept
        )
    return kept
