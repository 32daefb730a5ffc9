"""Make the pictures of docs/labelling.md from real exports.

python docs/tools/make_labelling_pictures.py CHECKPOINT

The checkpoint is the one that make_pictures.py trains on scikit-image's coins.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image
from skimage import data

import mrcnn
from mrcnn import datasets
from mrcnn.datasets.regions import Outline

PICTURES = Path(__file__).parents[1] / "pictures"
COLOURS = ("#ffb000", "#00c8ff")


def draw_export(axes: Axes, folder: Path, one_colour: bool = False) -> None:
    """Draw polygons with their vertices, and any other object as pixels."""
    dataset = datasets.load(folder)
    masks, _ = dataset.load_mask(0)
    axes.imshow(dataset.load_image(0), extent=(0, masks.shape[1], masks.shape[0], 0))
    for place, instance in enumerate(dataset.image_info[0]["photo"].instances):
        colour = COLOURS[0 if one_colour else place % 2]
        if isinstance(instance.parts[0], Outline):
            for vertices in (part.vertices() for part in instance.parts):
                axes.plot(*np.vstack([vertices, vertices[:1]]).T, "o-", color=colour, linewidth=1, markersize=3)
        else:
            ys, xs = np.nonzero(masks[..., place])
            axes.plot(xs + 0.5, ys + 0.5, "s", color=colour, markersize=1.3)
    axes.set_axis_off()


def coins(checkpoint: str, folder: Path) -> None:
    # The crop comes from the half that the model was not trained on, and is doubled in size as in training.
    Image.fromarray(data.coins()[154:]).resize((768, 298), Image.Resampling.LANCZOS).save(folder / "coins.png")
    model = mrcnn.load(checkpoint, IMAGE_MIN_DIM=768, IMAGE_MAX_DIM=768, DETECTION_MIN_CONFIDENCE=0.9)
    mrcnn.detect(model, folder / "coins.png", out=folder / "results", format="labelme")
    figure = Figure((9.6, 3.725))
    draw_export(figure.add_axes((0, 0, 1, 1)), folder / "results" / "labelme", one_colour=True)
    figure.savefig(PICTURES / "labelling_outlines.jpg", dpi=100, pil_kwargs={"quality": 85})


class RingAndPieces(datasets.Dataset):
    def load_image(self, image_id: int) -> np.ndarray:
        return (40 + 70 * self.load_mask(image_id)[0].any(2, keepdims=True).repeat(3, 2)).astype(np.uint8)

    def load_mask(self, image_id: int) -> tuple[np.ndarray, np.ndarray]:
        y, x = np.mgrid[:120, :200]
        radius, bar = np.hypot(y - 60, x - 58), np.hypot((y - 60) / 48, (x - 155) / 28) < 1
        return np.dstack([(radius < 46) & (radius > 22), bar & (abs(y - 60) > 9)]), np.array([1, 1])


def holes_and_pieces(folder: Path) -> None:
    shapes, figure = RingAndPieces(), Figure((9.6, 1.8), layout="constrained")
    shapes.add_class("shapes", 1, "shape")
    shapes.add_image("shapes", 0, None)
    shapes.prepare()
    titles = {"labelme": "coco-polygons, labelme", "yolo": "yolo, via", "cvat": "cvat", "label-studio": "label-studio"}
    for axes, (format, title) in zip(figure.subplots(1, 4), titles.items(), strict=True):
        draw_export(axes, datasets.write(shapes, folder / format, format).folder)
        axes.set_title(title, fontsize=10)
    figure.savefig(PICTURES / "labelling_holes.png", dpi=100)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        holes_and_pieces(Path(scratch))
        coins(sys.argv[1], Path(scratch))
