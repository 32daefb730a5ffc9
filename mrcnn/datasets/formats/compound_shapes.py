"""Objects that tools draw as several shapes: groups of shapes, and holes.

A tool that has no shape for a hole draws it as a shape of the background class, on top of the object.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence

import numpy as np

from mrcnn.datasets.records import Annotations, Instance, Photo
from mrcnn.datasets.regions import Box, Holed, MaskPart, extent_of


def add_grouped(photo: Photo, shapes: Iterable[tuple[str | None, Instance]], result: Annotations) -> None:
    """Add (group, shape) pairs to the photo. The shapes of one group and class become one object.

    A box that is grouped with outlines is the object's bounding box, and no part of its mask.
    """
    groups = defaultdict[Hashable, list[Instance]](list)
    for group, shape in shapes:
        groups[(group, shape.label) if group and shape.parts else shape.number].append(shape)
    for members in groups.values():
        photo.instances.append(first := members[0])
        if len(members) > 1:
            parts = [part for member in members for part in member.parts]
            first.parts = [part for part in parts if not isinstance(part, Box)] or parts
            detail = f"{result.where(photo, first)} is one object with {len(members) - 1} more of its group"
            result.report("assumed", photo.name, detail)


def cut_holes(
    photo: Photo,
    shapes: Sequence[Instance],
    background: Collection[str],
    result: Annotations,
    layers: Sequence[float] | None,
) -> list[Instance]:
    """Cut the shapes whose label is in `background` out of the other `shapes`, and return those others.

    A background shape cuts the shapes on lower layers. On its own layer it cuts those that are listed before it, unless
    it surrounds them. A background shape that cuts nothing is reported.

    Args:
        layers: the layer of each shape. None stands for a file that keeps no order, in which a background shape cuts
            only the shapes that surround it.
    """
    holes = [(place, part) for place, shape in enumerate(shapes) if shape.label in background for part in shape.parts]
    places, heights = np.array([place for place, _ in holes], int), np.array(layers or [0] * len(shapes))
    extents = np.array([extent_of(part, photo.size) for _, part in holes]).reshape(-1, 4)
    used = set[int]()

    def cut(place: int, part: MaskPart) -> MaskPart:
        own = np.array(extent_of(part, photo.size))
        if layers is None:
            applies = (extents[:, :2] > own[:2]).all(1) & (extents[:, 2:] < own[2:]).all(1)
        else:
            surrounds = (extents[:, :2] <= own[:2]).all(1) & (extents[:, 2:] >= own[2:]).all(1)
            is_later = (heights[places] == heights[place]) & (places > place) & ~surrounds
            overlaps = (extents[:, :2] < own[2:]).all(1) & (extents[:, 2:] > own[:2]).all(1)
            applies = overlaps & (is_later | (heights[places] > heights[place]))
        used.update(places[applies].tolist())
        return Holed(part, [holes[index][1] for index in np.flatnonzero(applies)]) if applies.any() else part

    for place, shape in enumerate(shapes):
        if holes and shape.label not in background:
            shape.parts = [cut(place, part) for part in shape.parts]
    for place, shape in enumerate(shapes):
        if shape.label in background and place not in used:
            result.report("ignored", photo.name, f"{result.where(photo, shape)} ({shape.label})")
    return [shape for shape in shapes if shape.label not in background]
