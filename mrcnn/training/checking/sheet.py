"""A contact sheet of a dataset's labels, to see whether they lie on their objects."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mrcnn.config import Config
from mrcnn.datasets.annotated import has_keypoints
from mrcnn.drawing import sheets
from mrcnn.drawing.images import viewable
from mrcnn.drawing.overlay import draw_instances
from mrcnn.io.outputs.folder import output_file
from mrcnn.loader import contract
from mrcnn.structures.keypoints import move_points
from mrcnn.training.checking.checker import as_splits
from mrcnn.training.checking.report import Report

_MOST_TILES = 24


def draw_sheet(data: Any, path: str | os.PathLike[str], report: Report | None = None) -> None:
    """Draw up to 24 images of `data`: first those with errors in `report`, and then an even sample of all."""
    splits = as_splits(data)
    unusable, flagged = (report.unusable, {problem.file for problem in report.errors}) if report else ({}, set())
    images = [(split, int(i)) for split, each in splits.items() for i in each.image_ids]
    images = [(split, image_id) for split, image_id in images if image_id not in unusable.get(split, ())]
    if not images:
        raise ValueError(f"No image can be loaded with its masks, so {os.fspath(path)} was not drawn.")
    paths = {(split, i): str(splits[split].image_info[i].get("path")) for split, i in images}
    spread = [images[index] for index in np.linspace(0, len(images) - 1, _MOST_TILES).astype(int)]
    chosen = list(dict.fromkeys([image for image in images if paths[image] in flagged] + spread))[:_MOST_TILES]
    sheet = sheets.contact_sheet([_tile(splits[split], split, image_id) for split, image_id in chosen])
    with output_file(path, "check") as scratch:
        sheet.save(scratch, None if scratch.suffix else "PNG")


def _tile(dataset: Any, split: str, image_id: int) -> Image.Image:
    config = Config()
    config.NUM_CLASSES = dataset.num_classes
    image = viewable(dataset.load_image(image_id))
    masks, class_ids = contract.read_instances(dataset, config, image_id, image.shape)
    scale = sheets.TILE / max(image.shape[:2])
    rows, columns = (((np.arange(max(int(n * scale), 1)) + 0.5) / scale).astype(int).clip(0, n - 1) for n in masks.size)
    small, picture = masks.take(rows, columns), np.asarray(Image.fromarray(image).resize((len(columns), len(rows))))
    names = [dataset.class_names[abs(x)] + " (crowd)" * bool(x < 0) for x in class_ids]
    style: dict[str, Any] = {"captions": names} | sheets.uncluttered(len(names))
    if has_keypoints(dataset):
        points = contract.read_points(dataset, image_id, len(class_ids), None)
        skeleton = getattr(getattr(dataset, "keypoint_layout", None), "skeleton", None) if points.size else None
        style |= {"keypoints": move_points(points, scale, (scale - 1) / 2), "skeleton": skeleton}
    drawn = draw_instances(picture, small.boxes, small.dense(), abs(class_ids), dataset.class_names, **style)
    info = dataset.image_info[image_id]
    return sheets.tile(drawn, f"{split}: {Path(str(info.get('path') or info['id'])).name}")
