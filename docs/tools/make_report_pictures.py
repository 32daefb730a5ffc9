"""Make the pictures of docs/mistakes.md. It needs Playwright, and Chromium or Chrome on PATH.

python docs/tools/make_report_pictures.py

The report is of crops of scikit-image's `coins`, whose labels are made by thresholding and then spoiled: some are
removed, and some are moved. A plain threshold on brightness stands in for a model, so nothing is trained.
"""

import io
import itertools
import sys
import tempfile
from pathlib import Path
from string import ascii_lowercase

import numpy as np
from make_pictures import CROP, MIDDLE, PICTURES, threshold_labels
from PIL import Image
from skimage import data, filters, measure

from mrcnn import datasets
from mrcnn.evaluation.scoring import score
from mrcnn.io.outputs.folder import OutputFolder
from mrcnn.structures.patches import Patches

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.browser import browser_page


def write_spoiled(folder: Path) -> None:
    photo, rng = data.coins(), np.random.default_rng(0)
    whole = threshold_labels(photo)
    for number, (top, left) in enumerate(itertools.product((MIDDLE - CROP, MIDDLE + 10), range(0, 257, 36))):
        window = np.s_[top : top + CROP, left : left + CROP]
        labels = whole[window].copy()
        coin = labels == rng.choice(np.flatnonzero(np.bincount(labels.ravel())[1:] > 1000) + 1)
        labels[coin] = 0
        if number % 4 == 1:
            labels[np.roll(coin, 22, 0) & (labels == 0)] = 255
        for kind, pixels in {"images": photo[window], "masks": labels}.items():
            (folder / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / kind / f"coins_{ascii_lowercase[number]}.png")


def bright_regions(image: np.ndarray) -> dict[str, object]:
    """Detect each bright region as a coin. The rounder it is, the higher it scores."""
    grey = image[..., 0]
    regions = [x for x in measure.regionprops(measure.label(grey > filters.threshold_otsu(grey))) if x.area > 150]
    boxes = np.array([x.bbox for x in regions])
    return {
        "rois": boxes,
        "class_ids": np.ones(len(regions), int),
        "scores": np.array([x.axis_minor_length / x.axis_major_length for x in regions]),
        "masks": Patches(grey.shape, boxes, [x.image_convex for x in regions]),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_spoiled(spoiled := Path(scratch, "coin"))
        out = OutputFolder(Path(scratch, "out"), "evaluate")
        with out.claimed():
            score(bright_regions, datasets.load(spoiled, label_values="objects"), out=out, title="A stand-in")
        with browser_page(viewport={"width": 1360, "height": 900}) as page:
            page.goto((out.path / "report.html").as_uri())
            picture = Image.open(io.BytesIO(page.screenshot(full_page=True))).convert("RGB")
            tables, filters, card = (
                page.locator(x).first.bounding_box() for x in (".tables", "#filters", "#worst .card")
            )
    parts = {"report_scores": (0, tables["y"]), "report_errors": (filters["y"] - 10, card["y"] + card["height"] + 8)}
    for name, (top, bottom) in parts.items():
        part = picture.crop((0, top, picture.width, bottom))
        part.thumbnail((1100, 1100))
        part.save(PICTURES / f"{name}.jpg", quality=78, optimize=True)
