"""Make the pictures in docs/pictures with the package itself. It fetches timm's ResNet-18, and needs no GPU.

python docs/tools/make_pictures.py

The photo is scikit-image's `coins`: Greek coins from Pompeii, from the Brooklyn Museum Collection, with no known
copyright restrictions. Its labels are made by thresholding. The shapes are generated.
"""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data, filters, measure, segmentation

import mrcnn
from mrcnn import datasets
from mrcnn.drawing.overlay import draw_instances
from mrcnn.structures.boxes import extract_bboxes

PICTURES = Path(__file__).parents[1] / "pictures"
# Two rows of coins lie above this line and two below.
MIDDLE = 154
CROP = 128


def threshold_labels(photo: np.ndarray) -> np.ndarray:
    """Return uint8 [H, W] with a number for each coin, by a watershed from the darkest and the brightest pixels."""
    markers = (photo < 30) + 2 * (photo > 150)
    regions = measure.regionprops(measure.label(segmentation.watershed(filters.sobel(photo), markers) == 2))
    labels = np.zeros(photo.shape, np.uint8)
    for number, coin in enumerate((region for region in regions if region.area > 500), 1):
        labels[coin.slice][coin.image_convex] = number
    return labels


def write_coins(folder: Path) -> None:
    """Write crops of the photo's upper half for training, and crops of its lower half for validation."""
    photo = data.coins()
    layers = {"images": photo, "masks": threshold_labels(photo)}
    crops = [("train", top, left) for top in (0, 13, MIDDLE - CROP) for left in range(0, 257, 32)]
    crops += [("val", MIDDLE + 10, left) for left in (8, 144, 256)]
    for split, top, left in crops:
        for kind, pixels in layers.items():
            (folder / split / kind).mkdir(parents=True, exist_ok=True)
            crop = pixels[top : top + CROP, left : left + CROP]
            Image.fromarray(crop).save(folder / split / kind / f"{top}_{left}.png")


def save(picture: Image.Image, name: str, width: int = 768) -> None:
    picture = picture.convert("RGB")
    picture.thumbnail((width, width))
    if name.endswith(".png"):
        picture = picture.quantize(64)
    picture.save(PICTURES / name, quality=85, optimize=True)


def coins(folder: Path) -> None:
    write_coins(folder / "coin")
    mrcnn.check(folder / "coin", size=2 * CROP, label_values="objects", sheet=folder / "labels.png")
    sheet = Image.open(folder / "labels.png")
    save(sheet.crop((0, sheet.height - sheet.width // 4, sheet.width, sheet.height)), "check.jpg", 1200)
    run = mrcnn.train(folder / "coin", size=2 * CROP, label_values="objects", epochs=8, out=folder / "runs")
    save(Image.open(run.folder / "curves.png"), "curves.png", 1000)
    # The photo is doubled in size, as the crops were in training.
    photo = Image.fromarray(data.coins()).resize((768, 606), Image.Resampling.LANCZOS)
    save(mrcnn.load(run.best, IMAGE_MIN_DIM=768, IMAGE_MAX_DIM=768)(photo).plot(), "coins.jpg")


def keypoints() -> None:
    """Draw the labels of three generated pictures, side by side."""
    shapes, panels = datasets.ShapeCorners((2, 3, 4), 256), []
    for index in shapes.image_ids:
        masks, class_ids = shapes.load_mask(index)
        points = {"keypoints": shapes.load_keypoints(index), "skeleton": shapes.keypoint_layout.skeleton}
        image, boxes = shapes.load_image(index), extract_bboxes(masks)
        panels.append(draw_instances(image, boxes, None, class_ids, shapes.class_names, show_bbox=False, **points))
    save(Image.fromarray(np.hstack(panels)), "keypoints.jpg")


if __name__ == "__main__":
    PICTURES.mkdir(exist_ok=True)
    keypoints()
    with tempfile.TemporaryDirectory() as scratch:
        coins(Path(scratch))
