"""Boxes and outlines that cannot be right, because a converter wrote their numbers in another convention."""

from collections.abc import Sequence

from mrcnn.datasets.records import Annotations, Instance, Photo
from mrcnn.datasets.regions import Extent, Outline, extent_of

BORDER_SLACK = 2  # pixels; clicks on the border land just past it
_ROUNDING = 1.5  # Tools differ by up to this many pixels on the edge of one box.
_LEAST_IOU = 0.5  # Below it, a perfect detection misses the box at every threshold of box AP.
_LEAST_INSIDE = 0.75  # A box must cover this share of its outline's own bounding box.
FAR_PAST = 0.1  # An outline is far past the border when it passes it by this share of the image's side.
_ENOUGH_BOXES = 3


def check_box(annotations: Annotations, photo: Photo, instance: Instance) -> None:
    """Drop and report a stated box that does not fit its outline. Scoring then uses the outline's own box and area."""
    # A model predicts its box and its mask separately, and tools that compute no box write zeros.
    if not (instance.box and any(instance.box) and photo.size) or instance.score is not None:
        return
    (x, y, across, down), (height, width) = instance.box, photo.size
    extents = [extent_of(part, photo.size) for part in instance.parts]
    own = extents[0] if len(extents) == 1 else _union(extents)
    if _is_close(stated := (x, y, x + across, y + down), own):
        return
    own, stated = _clipped(own, photo.size), _clipped(stated, photo.size)
    if _is_close(stated, own):
        return
    conventions = {
        "two corners": (x, y, across, down),
        "a centre and a size": (x - across / 2, y - down / 2, x + across / 2, y + down / 2),
    }
    for name, (x1, y1, x2, y2) in {"": (x, y, x + across, y + down), **conventions}.items():
        shares = (x1 * width, y1 * height, x2 * width, y2 * height)
        conventions[f"{name}{' in ' * bool(name)}shares of the image's sides"] = shares
    fitting = (name for name, corners in conventions.items() if _is_close(_clipped(corners, photo.size), own))
    shared = _area((*map(max, stated[:2], own[:2]), *map(min, stated[2:], own[2:])))
    if convention := next(fitting, None):
        kind, cause = "wrong_box", f"which is written as {convention}"
    elif shared < _LEAST_INSIDE * _area(own):
        is_swapped = _is_close((y, x, y + down, x + across), own) or _is_close((y, x, down, across), own)
        kind, cause = "box_elsewhere", "with x and y swapped" if is_swapped else f"and its outline spans {_text(own)}"
    elif shared < _LEAST_IOU * _area(stated):
        kind, cause = "wrong_box", f"which has {_area(stated) / _area(own):.1f} times the area of its outline's box"
    else:
        return
    annotations.report(kind, photo.path, f"{annotations.where(photo, instance)} has {_text(instance.box)}, {cause}")
    instance.box = instance.area = None


def distrust_other_boxes(annotations: Annotations) -> None:
    """Drop every stated box of a file in which most were wrong, since the others fit only by chance."""
    if wrong := sum(problem.kind in ("wrong_box", "box_elsewhere") for problem in annotations.problems):
        others = [instance for photo in annotations.photos for instance in photo.instances if instance.box]
        for instance in others if wrong > len(others) else ():
            instance.box = instance.area = None


def are_corners(boxes: Sequence[tuple[Sequence[float], Extent, tuple[float, float]]]) -> bool:
    """Return whether boxes without outlines were written as two corners, where their format has a width and a height.

    Args:
        boxes: for each box, its four numbers, its extent as the format defines it, and its image's (height, width).
    """
    far_past = 0
    for (x1, y1, x2, y2), extent, (height, width) in boxes:
        if not (x1 < x2 <= width * 1.01 and y1 < y2 <= height * 1.01):
            return False
        far_past += _reaches_far_past(extent, (height, width))
    return far_past >= min(_ENOUGH_BOXES, len(boxes)) and far_past > 1


def is_normalised(photo: Photo) -> bool:
    """Return whether all of a photo's outlines lie within its first pixel, as coordinates from 0 to 1 do."""
    outlines = [part for instance in photo.instances for part in instance.parts if isinstance(part, Outline)]
    # VOC's reader has subtracted 1 from the first corner.
    if not outlines or not all(min(each.bounds) >= -1 and max(each.bounds) <= 1.05 for each in outlines):
        return False
    has_area = any(_area(each.bounds) > 0 for each in outlines)
    return has_area and not all(value.is_integer() for each in outlines for value in each.points)


def overshoot(photo: Photo, transposed: bool = False) -> float:
    """Return the share of a side by which a photo's outlines pass its right or lower border, or 0 if they fit.

    With `transposed`, the photo's height and width are swapped first.
    """
    extents = [part.bounds for instance in photo.instances for part in instance.parts if isinstance(part, Outline)]
    if not extents or not photo.size:
        return 0
    (_, _, right, bottom), (height, width) = _union(extents), photo.size[::-1] if transposed else photo.size
    return max((right - BORDER_SLACK) / width - 1, (bottom - BORDER_SLACK) / height - 1, 0)


def report_swapped_axes(annotations: Annotations) -> None:
    """Report outlines that reach far past their image, if all the outlines would fit with x and y swapped."""
    if not any(overshoot(photo, transposed=True) for photo in annotations.photos):
        for photo in (photo for photo in annotations.photos if overshoot(photo) > FAR_PAST):
            annotations.report("swapped_axes", photo.path, photo.title)


def _reaches_far_past(extent: Extent, size: tuple[float, float]) -> bool:
    (x1, y1, x2, y2), (height, width) = extent, size
    return max(-x1, x2 - width) > FAR_PAST * width or max(-y1, y2 - height) > FAR_PAST * height


def _is_close(first: Extent, second: Extent) -> bool:
    (a, b, c, d), (e, f, g, h) = first, second
    return max(abs(a - e), abs(b - f), abs(c - g), abs(d - h)) <= _ROUNDING


def _clipped(extent: Extent, size: tuple[int, int]) -> Extent:
    return max(extent[0], 0), max(extent[1], 0), min(extent[2], size[1]), min(extent[3], size[0])


def _union(extents: Sequence[Extent]) -> Extent:
    x1, y1, x2, y2 = zip(*extents, strict=True)
    return min(x1), min(y1), max(x2), max(y2)


def _area(extent: Sequence[float]) -> float:
    return max(extent[2] - extent[0], 0) * max(extent[3] - extent[1], 0)


def _text(values: Sequence[float]) -> str:
    return f"[{', '.join(f'{value:.5g}' for value in values)}]"
