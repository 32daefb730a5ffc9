"""Segment cell nuclei from the 2018 Data Science Bowl, and write the competition's run-length CSV.

    python nucleus.py train --dataset DATA --subset train --weights imagenet
    python nucleus.py detect --dataset DATA --subset stage1_test --weights last

DATA holds stage1_train/<id>/images/<id>.png, a PNG for each nucleus in stage1_train/<id>/masks/, and test folders
of the same form without masks.
"""

from __future__ import annotations

import csv
import io
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
from PIL import Image
from tqdm.auto import tqdm

from mrcnn import utils
from mrcnn.config import Config
from mrcnn.drawing.overlay import draw_instances
from mrcnn.io.files import atomic_path
from mrcnn.io.images import read_header, read_image
from mrcnn.loader.augmentation import Flip
from mrcnn.scripting import samples

if TYPE_CHECKING:
    from mrcnn.model import MaskRCNN

ROOT_DIR = os.getcwd()
COCO_WEIGHTS_PATH = os.path.join(ROOT_DIR, "mask_rcnn_coco.h5")
DEFAULT_LOGS_DIR = os.path.join(ROOT_DIR, "logs")
RESULTS_DIR = os.path.join(ROOT_DIR, "results", "nucleus")

STAGES = [samples.Stage("heads", until_epoch=20), samples.Stage("all", until_epoch=40)]
# The ids in stage1_train to hold out. While this is empty, every 27th is held out: 25 of the competition's 670.
VAL_IMAGE_IDS: list[str] = []


class NucleusConfig(Config):
    NAME = "nucleus"
    NUM_CLASSES = 2  # This includes the background.
    BACKBONE = "resnet50"
    MEAN_PIXEL = np.array([43.53, 39.56, 48.22])
    IMAGES_PER_GPU = 6
    STEPS_PER_EPOCH = 105
    VALIDATION_STEPS = 4

    # Nuclei are small: enlarge each image, and train on a random window of it.
    IMAGE_MIN_SCALE = 2.0
    IMAGE_RESIZE_MODE = "crop"
    IMAGE_MIN_DIM = IMAGE_MAX_DIM = 512
    RPN_ANCHOR_SCALES = (8, 16, 32, 64, 128)

    # They also come in hundreds.
    MAX_GT_INSTANCES = 200
    RPN_TRAIN_ANCHORS_PER_IMAGE = 64
    RPN_NMS_THRESHOLD = 0.9
    POST_NMS_ROIS_TRAINING = 1000
    POST_NMS_ROIS_INFERENCE = 2000
    TRAIN_ROIS_PER_IMAGE = 128
    DETECTION_MAX_INSTANCES = 400
    DETECTION_MIN_CONFIDENCE = 0


class NucleusInferenceConfig(NucleusConfig):
    GPU_COUNT = IMAGES_PER_GPU = 1
    IMAGE_RESIZE_MODE = "pad64"
    RPN_NMS_THRESHOLD = 0.7


class NucleusDataset(utils.Dataset):
    def load_nucleus(self, dataset_dir: str | os.PathLike[str], subset: str) -> None:
        """Add the images of a folder in `dataset_dir`, or the "train" or "val" part of stage1_train, in order of id."""
        folder = Path(dataset_dir, "stage1_train" if subset in ("train", "val") else subset)
        names = sorted(path.parent.name for path in folder.glob("*/images"))
        if not names:
            raise FileNotFoundError(f"Expected <id>/images/ in {folder}, found none. Check --dataset and --subset.")
        if subset in ("train", "val"):
            held_out = set(VAL_IMAGE_IDS or names[::27])
            if missing := sorted(held_out.difference(names)):
                raise FileNotFoundError(f"VAL_IMAGE_IDS lists {missing}, not found in {folder}. Correct the list.")
            names = [name for name in names if (name in held_out) == (subset == "val")]
        self.add_class("nucleus", 1, "nucleus")
        for name in names:
            self.add_image("nucleus", name, str(folder / name / "images" / f"{name}.png"))

    def load_mask(self, image_id: int) -> tuple[np.ndarray, np.ndarray]:
        """Return masks bool [H, W, N] and class ids int32 [N]."""
        picture = self.image_info[image_id]
        if picture["source"] != "nucleus":
            return super().load_mask(image_id)
        folder, size = Path(picture["path"]).parents[1] / "masks", read_header(picture["path"])[:2]
        if not folder.is_dir():
            raise ValueError(f"{folder} is missing, as in the test sets. Train with --subset train.")
        files = sorted(folder.glob("[!.]*.png"))
        masks = np.empty((len(files), *size), bool)
        for mask, file in zip(masks, files, strict=True):
            pixels = read_image(file, on_white=False)
            if pixels.shape[:2] != size:
                raise ValueError(f"{file} is {pixels.shape[:2]}, and its image {size}. Save it at the image's size.")
            mask[:] = pixels[..., 0] | pixels[..., 1] | pixels[..., 2]
        return masks.transpose(1, 2, 0), np.full(len(files), self.map_source_class_id("nucleus.1"), np.int32)

    def image_reference(self, image_id: int) -> str:
        return self.image_info[image_id]["id"]


def augment(image: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give a square crop any of its eight orientations, and at times another exposure or a blur."""
    image, masks = Flip(horizontal=0.5, vertical=0.5)(image, masks)
    if image.shape[0] == image.shape[1] and np.random.random() < 0.5:
        image, masks = image.swapaxes(0, 1), masks.swapaxes(0, 1)
    pixels = np.array(image, np.float32, order="C")
    if np.random.random() < 0.2:
        pixels *= np.random.uniform(0.8, 1.5)
    if np.random.random() < 0.2:
        pixels[:] = cv2.GaussianBlur(pixels, (0, 0), np.random.uniform(0.1, 5)).reshape(pixels.shape)
    return (pixels.clip(0, 255).round().astype(np.uint8) if image.dtype == np.uint8 else pixels), masks


def _load(dataset_dir: str, subset: str) -> NucleusDataset:
    dataset = NucleusDataset()
    dataset.load_nucleus(dataset_dir, subset)
    dataset.prepare()
    return dataset


def train(model: MaskRCNN, dataset_dir: str, subset: str, epochs: int | None = None, layers: str | None = None) -> None:
    """Follow STAGES on `subset`, and validate on "val"."""
    training, validation = _load(dataset_dir, subset), _load(dataset_dir, "val")
    samples.train_in_stages(model, training, validation, STAGES, epochs, layers, augment)


def rle_encode(mask: np.ndarray) -> str:
    """Return "start length start length ..." for a mask [H, W]. Pixels count from 1, down each column in turn."""
    if np.ndim(mask) != 2:
        raise ValueError(
            f"Expected one mask [H, W], received the shape {np.shape(mask)}. For several, use mask_to_rle."
        )
    inside = np.pad(np.ravel(mask, order="F") != 0, 1)
    starts, ends = np.flatnonzero(inside[1:] != inside[:-1]).reshape(-1, 2).T
    return " ".join(f"{start + 1} {end - start}" for start, end in zip(starts, ends, strict=True))


def rle_decode(rle: str, shape: tuple[int, ...]) -> np.ndarray:
    """Return the mask, bool [H, W], that `rle_encode` wrote as `rle`."""
    words, flat = rle.split(), np.zeros(shape[0] * shape[1], bool)
    if len(words) % 2 or not all(word.isdecimal() for word in words):
        raise ValueError(f"Expected pairs of whole numbers, received {rle[:60]!r}. Pass the EncodedPixels field alone.")
    for start, length in zip(map(int, words[::2]), map(int, words[1::2]), strict=True):
        if start < 1 or start - 1 + length > flat.size:
            raise ValueError(f"The run '{start} {length}' lies outside pixels 1 to {flat.size}. Check the shape.")
        flat[start - 1 : start - 1 + length] = True
    return flat.reshape(shape[:2], order="F")


def mask_to_rle(image_id: str, mask: np.ndarray, scores: np.ndarray) -> str:
    """Return an image's CSV lines: one for each instance of `mask` [H, W, N], or one without runs if there is none.

    The competition allows no overlaps, so a shared pixel goes to the instance with the best score.
    """
    if mask.ndim != 3 or mask.shape[2] != len(scores):
        raise ValueError(f"Expected masks [H, W, {len(scores)}], one for each score, received {mask.shape}.")
    free, runs = np.ones(mask.shape[:2], bool), []
    for index in np.argsort(-np.asarray(scores, float), kind="stable"):
        own = np.logical_and(mask[..., index], free)
        free &= ~own
        if own.any():
            runs.append(rle_encode(own))
    # A spreadsheet would run such a name as a formula.
    name = f"'{image_id}" if str(image_id).startswith(tuple("=+-@\t\r")) else image_id
    lines = io.StringIO()
    csv.writer(lines, lineterminator="\n").writerows([name, each] for each in runs or [""])
    return lines.getvalue().removesuffix("\n")


def detect(model: MaskRCNN, dataset_dir: str, subset: str, out: str | None = None) -> Path:
    """Write submit.csv and each image with its outlines to submit_<time>/ in `out` or RESULTS_DIR. Returns its path."""
    dataset, folder = _load(dataset_dir, subset), samples.stamped_path(out or RESULTS_DIR, "submit_")
    lines = ["ImageId,EncodedPixels"]
    results = samples.detect_each(model, map(dataset.load_image, dataset.image_ids))
    for picture, (image, found) in zip(tqdm(dataset.image_info, unit="image"), results, strict=True):
        lines.append(mask_to_rle(picture["id"], found["masks"], found["scores"]))
        instances = found["rois"], found["masks"], found["class_ids"], dataset.class_names
        drawn = draw_instances(image, *instances, show_mask=False, show_bbox=False, captions=[""] * len(found["rois"]))
        with atomic_path(folder / f"{picture['id']}.png") as scratch:
            Image.fromarray(drawn).save(scratch)
    with atomic_path(folder / "submit.csv") as scratch:
        scratch.write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(f"Wrote {folder / 'submit.csv'}")
    return folder


def main() -> None:
    parser = samples.make_parser(__doc__, ["train", "detect"], DEFAULT_LOGS_DIR)
    parser.add_argument("--dataset", required=True, type=samples.folder, metavar="DATA", help="stage1_train's parent")
    parser.add_argument("--subset", help="train, val or a folder in DATA (default for training: train)")
    parser.add_argument("--out", type=os.path.expanduser, metavar="DIR", help="for detect (default: results/nucleus)")
    args = parser.parse_args()

    if args.command == "train":
        model = samples.build_model(args, NucleusConfig(), COCO_WEIGHTS_PATH)
        train(model, args.dataset, args.subset or "train", args.epochs, args.layers)
    else:
        if not args.subset:
            parser.error("detect needs --subset, such as val or stage1_test")
        model = samples.build_model(args, NucleusInferenceConfig(), COCO_WEIGHTS_PATH)
        detect(model, args.dataset, args.subset, args.out)


if __name__ == "__main__":
    sys.exit(samples.run(main))
