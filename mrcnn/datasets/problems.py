"""What can be wrong with a dataset without making it unreadable, and how to say so."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_LONGEST_DETAIL = 700  # characters


class Kind(NamedTuple):
    severity: str  # An "error" spoils training or its scores, and a "warning" may do so. A "note" gives no warning.
    text: str
    counted: bool = True  # whether the message says how many cases were found
    stops: bool = False  # whether no result could be trusted, so that `load` refuses the data


KINDS = {
    "malformed": Kind("error", "annotations cannot be read"),
    "many_unlabelled": Kind("error", "many photos may be unlabelled", counted=False, stops=True),
    "unreadable": Kind("error", "images or masks cannot be read. Copy them again, or remove them"),
    "size_mismatch": Kind("error", "images are not of the size of their masks. Restore the originals, or label these"),
    "contract": Kind("error", "the dataset gives what training cannot take"),
    "zero_area": Kind("error", "objects cover no pixel and are left out. Draw them again, or delete them"),
    "outside": Kind("error", "objects lie outside their image, cover no pixel and are left out. Draw them again"),
    "sideways": Kind(
        "error",
        "images may have been labelled without their EXIF rotation, as browsers did before 2020. "
        "If `mrcnn check --sheet` shows their masks misplaced, remove the EXIF orientation tag from these files",
    ),
    "normalised": Kind(
        "error",
        "images have all their outlines within one pixel, as if these were shares of the sides from 0 to 1. "
        "The format takes pixels: multiply x by the width and y by the height",
        stops=True,
    ),
    "swapped_axes": Kind(
        "error", "images have outlines that fit them only with x and y swapped. Write x first, or turn the images back"
    ),
    "box_elsewhere": Kind(
        "error",
        "objects reach far out of their own box, so the box or the outline is wrong. "
        "The outline is used: see whether it is right with `mrcnn check --sheet`",
    ),
    "bad_keypoints": Kind("error", "objects have malformed keypoints, which cannot be used. Label them again"),
    "in_two_splits": Kind("error", "photos are in two splits, which flatters the scores. Keep each in one"),
    "nothing_to_learn": Kind("error", "there is no object at all. Check that these are the right annotations"),
    "only_crowds": Kind(
        "error",
        "every object is marked as a crowd, and crowds are neither learned nor scored. "
        'Set "iscrowd" to 0 for single objects, also where their masks are run lengths',
        counted=False,
    ),
    "whole_stack": Kind(
        "error", "images are stacks, and were left out as their labels name no plane. Label each plane, or project them"
    ),
    "unknown_axes": Kind(
        "warning",
        "TIFF files do not say what their pages are, which were taken for channels. "
        'Set stack= (--stack on the command line) to "channels" or "images"',
    ),
    "no_split": Kind(
        "warning",
        "images are of no split beside a training split, and are not trained on. Move them into train/",
        counted=False,
    ),
    "empty_file": Kind("warning", "annotation files are empty. Export them again, or delete them"),
    "wrong_box": Kind(
        "warning",
        "objects have a box that is not [x, y, width, height] of their outline in pixels. "
        "The outline's own box and area are used",
    ),
    "crowd_class": Kind(
        "warning", 'classes have only crowds, so they are not learned. Set "iscrowd" to 0 for single objects'
    ),
    "duplicate": Kind("warning", "objects are listed twice, and both were kept. Delete the copies"),
    "unused_option": Kind("warning", "an option has no effect on data of this format", counted=False),
    "unsupported_shape": Kind("warning", "labels are of a kind that gives no mask, and were left out"),
    "missing": Kind("warning", "listed images are missing and were left out. Copy them in, or remove their entries"),
    "unlisted": Kind("warning", "images in the folder are not listed and were left out. Label them, or move them away"),
    "unlabelled": Kind(
        "warning",
        "photos have no label file and were left out as unlabelled. "
        'If they hold no object, set unlabelled= (--unlabelled on the command line) to "background"',
    ),
    "orphan": Kind("warning", "annotations belong to no listed image and were left out. List it, or delete them"),
    "classless_mask": Kind(
        "warning",
        "masks match no box in the XML, and were left out as nothing names their class. "
        "Add SegmentationClass/ with its labelmap.txt or class_names.txt",
    ),
    "changed": Kind(
        "warning",
        "images differ in file size from the ones annotated. "
        "If they were resized or rotated since, their masks are misplaced: restore the originals",
    ),
    "no_outlines": Kind(
        "warning", "photos have only points or lines, and were left out so as not to be learned as empty. Draw outlines"
    ),
    "no_area": Kind("warning", "points and lines have no area and were left out. Draw outlines, or delete them"),
    "ignored": Kind("warning", "shapes mark a region to ignore, or background that is no hole, and were left out"),
    "not_an_object": Kind("warning", "regions only mark where the tool worked, and were left out"),
    "spare_file": Kind("warning", "other annotation files were left out. To read one, pass it or its folder too"),
    "boxes_only": Kind(
        "warning",
        "objects have only a box. They are scored by it, and `mrcnn train` learns their masks from SAM's outlines",
        counted=False,
    ),
    "assumed": Kind("warning", "the files leave something open, so check that this is right", counted=False),
    "unlearnable": Kind(
        "warning", "there are classes with no instance in train. Check their spelling, or add examples"
    ),
    "letter_case": Kind("warning", "classes differ only in letter case and were kept apart. If one, spell them alike"),
    "no_objects": Kind("warning", "images have no objects. They teach the background, so they should really hold none"),
    "bad_unused_keypoints": Kind(
        "warning", "objects have malformed keypoints, which matters once NUM_KEYPOINTS is set"
    ),
    "keypoints_outside": Kind(
        "warning", "objects have labelled keypoints outside the image, which count as unlabelled"
    ),
    "keypoints_astray": Kind(
        "warning", "objects have most of their keypoints far outside their box. Check for swapped x and y, or objects"
    ),
    "too_small": Kind("warning", "objects vanish at the training size. Train at a larger one"),
    "too_many": Kind("warning", "images have more objects than MAX_GT_INSTANCES, so each step sees only some"),
    "held_out": Kind(
        "note", "datasets have no validation split, so a fifth of their images were held out", counted=False
    ),
    "skipped": Kind("note", "photos are unlabelled and were left out"),
    "past_border": Kind("note", "objects reach past the border of their image, and are cut off there"),
}


class Problem(NamedTuple):
    kind: str  # a key of KINDS
    source: str  # the annotation file or folder, or the split
    file: str  # the image, or whichever file is at fault
    detail: str  # such as "region 2 of a.jpg"

    @property
    def severity(self) -> str:
        return KINDS[self.kind].severity

    def to_dict(self) -> dict[str, str]:
        return {"severity": self.severity, **self._asdict()}


def shortened(text: str) -> str:
    """Cut the middle out of a long text. A damaged file can put thousands of characters where a name should be."""
    half = _LONGEST_DETAIL // 2
    return text if len(text) <= _LONGEST_DETAIL else f"{text[:half]} ... {text[-half:]}"


def some(items: Sequence[str], limit: int = 5) -> str:
    """List the first few items for a message, as in "a, b, c and 7 more"."""
    return ", ".join(map(shortened, items[:limit])) + (f" and {len(items) - limit} more" if len(items) > limit else "")


def grouped(problems: Iterable[Problem]) -> dict[tuple[str, str], list[Problem]]:
    """Group problems by (kind, source), with the gravest kinds first."""
    groups, order = defaultdict(list), {kind: position for position, kind in enumerate(KINDS)}
    for problem in sorted(problems, key=lambda problem: order[problem.kind]):
        groups[problem.kind, problem.source].append(problem)
    return groups


def describe(cases: Sequence[Problem], limit: int = 5) -> str:
    """Return one line that describes problems of one kind and source."""
    kind, details = KINDS[cases[0].kind], some([case.detail for case in cases], limit).rstrip(".")
    return f"{cases[0].source}: {kind.text}{f'. Found {len(cases)}' if kind.counted else ''}: {details}."


def refuse(problems: Iterable[Problem]) -> None:
    """Raise ValueError if there is a problem of a kind that stops `load`."""
    for cases in grouped(problem for problem in problems if KINDS[problem.kind].stops).values():
        raise ValueError(describe(cases))


def summarise(problems: Iterable[Problem]) -> list[str]:
    """Return one line for each kind of error or warning in each source, with its first few cases."""
    return [describe(cases) for cases in grouped(problems).values() if cases[0].severity != "note"]
