"""The report's pictures: which images get one, sharp tiles around their small errors, and their objects' outlines."""

import base64
import io
import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image
from pycocotools import mask as rle

from mrcnn.datasets.regions import CocoRuns, Regions
from mrcnn.drawing.images import viewable
from mrcnn.evaluation.analysis import Analysis, corners
from mrcnn.evaluation.errors import Verdict
from mrcnn.evaluation.ground_truth import Record
from mrcnn.evaluation.matching import MatchedImage

MOST_PICTURES, MOST_PICTURE_BYTES = 200, 24_000_000
MOST_TILE_BYTES, MOST_TILE_BYTES_OF_A_PICTURE = 12_000_000, 1_000_000
MOST_SHAPES = 3000  # A picture outlines up to this many labels, and as many detections. The others get their boxes.
SIDE = 1024  # A picture's long side has this many pixels at most.
# A close-up shows a square that is CONTEXT times as long as the object, and at least LEAST_CLOSE_UP pixels.
CONTEXT, LEAST_CLOSE_UP = 2.2, 48
_SHARP_CLOSE_UP = 256  # Tiles give a close-up at least this many pixels a side, if the photo has them.
_VIEWER_ASPECT = 1.4  # The viewer shows this much more than the square, in width or in height.
_TILE = 128  # pixels a side
# An outline is traced on a grid with this many cells along the object, and at most this many to a pixel.
_CELLS, _MOST_CELLS_TO_A_PIXEL = 96, 4
_PICTURE_QUALITY, _TILE_QUALITY = 75, 90  # Tiles are seen much enlarged, which shows up JPEG's flaws.


class Tile(NamedTuple):
    """A JPEG's data URL, and the rectangle of the photo that it covers, in pixels."""

    address: str
    x: int
    y: int
    width: int
    height: int


class Picture(NamedTuple):
    """What the page draws of one image.

    Attributes:
        tiles: the whole photo, and then sharper parts of it.
        outlines: an SVG path for each label and detection, by the `id` of its record.
    """

    tiles: list[Tile]
    outlines: dict[int, str]


def pictures_of(analysis: Analysis, load_image: Callable[[int], np.ndarray]) -> dict[int, Picture]:
    """Return the pictures of the most telling images by their ids. One photo is loaded at a time."""
    images = {matched.image["id"]: matched for matched in analysis.images if "fault" not in matched.image}
    chosen = [number for number in by_interest(analysis) if number in images][:MOST_PICTURES]
    errors = defaultdict[int, list[Verdict]](list)
    for each in analysis.by_urgency:
        errors[each.matched.image["id"]].append(each)
    pictures, room, room_for_tiles = {}, MOST_PICTURE_BYTES, MOST_TILE_BYTES
    for done, number in enumerate(chosen):
        try:
            photo = Image.fromarray(viewable(load_image(images[number].image["dataset_id"])))
        except OSError:  # The file has gone since it was scored. The page then draws the errors' boxes alone.
            continue
        whole = Tile(_jpeg_address(photo, SIDE, _PICTURE_QUALITY), 0, 0, *photo.size)
        outlines = _outlines(images[number], analysis.with_masks)
        if (room := room - len(json.dumps([whole, *outlines.values()]))) < 0:
            break
        share = min(room_for_tiles // (len(chosen) - done), MOST_TILE_BYTES_OF_A_PICTURE)
        tiles = _sharp_tiles(photo, (each.subject for each in errors[number]), share)
        room_for_tiles -= sum(len(tile.address) for tile in tiles)
        pictures[number] = Picture([whole, *tiles], outlines)
    return pictures


def by_interest(analysis: Analysis) -> list[int]:
    """Order the ids of the images that have an error at any threshold, since only the first ones get a picture.

    Three rankings take turns: by the likeliest label error, by the most errors, and by the most of one class and kind.
    """
    doubtful = [each.matched.image["id"] for each in analysis.errors if each.label_error]
    overall, groups = Counter[int](), defaultdict[tuple[int, str], Counter[int]](Counter)
    for each in analysis.errors:
        overall[each.matched.image["id"]] += 1
        groups[each.subject["category_id"], each.kind][each.matched.image["id"]] += 1
    typical = _in_turn(*(_worst_first(group) for group in sorted(groups.values(), key=lambda group: -group.total())))
    ranked = _in_turn(list(dict.fromkeys(doubtful)), _worst_first(overall), typical)
    # Last come the images that have errors only at another threshold.
    return _in_turn([*ranked, *(each.matched.image["id"] for each in analysis.by_urgency)])


def _worst_first(counts: Counter[int]) -> list[int]:
    return [image for image, _ in counts.most_common()]


def _in_turn(*rankings: Sequence[int]) -> list[int]:
    mixed = itertools.chain.from_iterable(itertools.zip_longest(*rankings))
    return list(dict.fromkeys(image for image in mixed if image is not None))


def _jpeg_address(photo: Image.Image, side: int, quality: int) -> str:
    """Return a JPEG data URL of the photo, shrunk to at most `side` pixels a side."""
    picture, encoded = photo.copy(), io.BytesIO()
    picture.thumbnail((side, side))
    picture.save(encoded, "JPEG", quality=quality)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _sharp_tiles(photo: Image.Image, records: Iterable[Record], most_bytes: int) -> list[Tile]:
    """Cut out the tiles for the close-up of each record in turn, while they fit. The coarsest are returned first."""
    tiles, size = dict[tuple[int, int, int], Tile](), 0
    for record in records:
        added = {}
        for step, x, y in _squares_around(record, *photo.size):
            if (step, x, y) not in tiles:
                part = photo.crop((x, y, min(x + step * _TILE, photo.width), min(y + step * _TILE, photo.height)))
                address = _jpeg_address(part, math.ceil(max(part.size) / step), _TILE_QUALITY)
                added[step, x, y] = Tile(address, x, y, *part.size)
        if (size := size + sum(len(tile.address) for tile in added.values())) > most_bytes:
            break
        tiles |= added
    return [tiles[square] for square in sorted(tiles, reverse=True)]


def _squares_around(record: Record, width: int, height: int) -> Iterator[tuple[int, int, int]]:
    """Yield (photo pixels to a tile's pixel, x, y) for the tiles of a close-up, unless the picture is as sharp.

    The tiles lie on a grid, so neighbouring objects share them.
    """
    x1, y1, x2, y2 = corners(record)
    side = max(CONTEXT * max(x2 - x1, y2 - y1), LEAST_CLOSE_UP)
    step = 2 ** max(math.floor(math.log2(side / _SHARP_CLOSE_UP)), 0)

    def starts(middle: float, length: int) -> range:
        reach, span = side * _VIEWER_ASPECT, step * _TILE
        start = max(min(middle - reach / 2, length - reach), 0)
        return range(int(start // span) * span, min(math.ceil(start + reach), length), span)

    if step < max(width, height) / SIDE:
        yield from itertools.product([step], starts((x1 + x2) / 2, width), starts((y1 + y2) / 2, height))


def _outlines(matched: MatchedImage, with_masks: bool) -> dict[int, str]:
    records = [*matched.labels[:MOST_SHAPES], *matched.found[:MOST_SHAPES]] if with_masks else []
    return {id(each): _traced(each, (matched.image["height"], matched.image["width"])) for each in records}


def _traced(record: Record, size: tuple[int, int]) -> str:
    """Return an SVG path around the record's mask, in the image's pixels. It is empty if the mask is."""
    left, top, width, height = rle.toBbox(record["segmentation"])
    if not (width and height):
        return ""
    scale = min(max(SIDE / max(size), _CELLS / max(width, height)), _MOST_CELLS_TO_A_PIXEL)
    counts = np.maximum(np.ceil(np.array([width, height]) * scale), 3)
    cell = (width, height) / counts
    columns, rows = (
        (start + (np.arange(count) + 0.5) * length).astype(int)
        for start, count, length in zip((left, top), counts, cell, strict=True)
    )
    mask = Regions(size, [[CocoRuns(record["segmentation"]["counts"].encode())]]).take(rows, columns).dense()
    rings = cv2.findContours(np.ascontiguousarray(mask[..., 0], np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    polygons = (((cv2.approxPolyDP(ring, 0.8, True)[:, 0] + 0.5) * cell + (left, top)).round(1) for ring in rings)
    return "".join(_path(points) for points in polygons if len(points) > 2)


def _path(points: np.ndarray) -> str:
    """Return a closed path through `points` [N, (x, y)]. Steps between points take fewer digits than the points."""
    steps = np.diff(points, axis=0).round(1).ravel().tolist()
    return f"M{points[0, 0]} {points[0, 1]}l{' '.join(f'{x:g}' for x in steps)}z"
