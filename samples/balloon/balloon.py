"""Learn one class from photos outlined in the VGG Image Annotator, then turn everything else in a picture grey.

    python balloon.py train --dataset DATA --weights coco
    python balloon.py splash --weights last --image photo.jpg
    python balloon.py splash --weights last --video clip.mp4

DATA holds train/ and val/, each with photos and one VIA JSON file.
"""

from __future__ import annotations

import itertools
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
from PIL import Image
from tqdm.auto import tqdm

from mrcnn import datasets, utils
from mrcnn.config import Config
from mrcnn.datasets.regions import rasterise
from mrcnn.drawing.images import to_rgb8
from mrcnn.io.files import atomic_path
from mrcnn.io.images import read_image
from mrcnn.scripting import samples

if TYPE_CHECKING:
    from mrcnn.model import MaskRCNN

ROOT_DIR = os.getcwd()
COCO_WEIGHTS_PATH = os.path.join(ROOT_DIR, "mask_rcnn_coco.h5")
DEFAULT_LOGS_DIR = os.path.join(ROOT_DIR, "logs")

STAGES = [samples.Stage("heads", until_epoch=30)]
LUMINANCE = np.array([0.2125, 0.7154, 0.0721], np.float32)


class BalloonConfig(Config):
    NAME = "balloon"
    NUM_CLASSES = 2  # This includes the background.
    IMAGES_PER_GPU = 2
    STEPS_PER_EPOCH = 100
    DETECTION_MIN_CONFIDENCE = 0.9


class BalloonDataset(utils.Dataset):
    """Every region is a balloon. For several classes, `datasets.load` gives a Dataset with them."""

    def load_balloon(self, dataset_dir: str | os.PathLike[str], subset: str) -> None:
        """Add the photos of `dataset_dir`/`subset` that have regions. `subset` is usually "train" or "val"."""
        folder = Path(dataset_dir, subset)
        if not folder.is_dir():
            raise FileNotFoundError(f"There is no {subset}/ in {dataset_dir}. Pass the parent of train/ and val/.")
        self.add_class("balloon", 1, "balloon")
        for info in datasets.load(folder, class_attribute="").image_info:
            outlines = [part.vertices() for instance in info["photo"].instances for part in instance.parts]
            polygons = [{"all_points_x": xy[:, 0].tolist(), "all_points_y": xy[:, 1].tolist()} for xy in outlines]
            if polygons:
                size = {"height": info["height"], "width": info["width"]}
                self.add_image("balloon", info["id"], info["path"], polygons=polygons, **size)

    def load_mask(self, image_id: int) -> tuple[np.ndarray, np.ndarray]:
        """Return masks bool [H, W, N] and class ids int32 [N]."""
        photo = self.image_info[image_id]
        if photo["source"] != "balloon":
            return super().load_mask(image_id)
        outlines = [np.column_stack([each["all_points_x"], each["all_points_y"]]) for each in photo["polygons"]]
        class_ids = np.full(len(outlines), self.map_source_class_id("balloon.1"), np.int32)
        return rasterise(outlines, photo["height"], photo["width"]), class_ids

    def image_reference(self, image_id: int) -> str:
        return self.image_info[image_id]["path"]


def train(model: MaskRCNN, dataset_dir: str, epochs: int | None = None, layers: str | None = None) -> None:
    """Follow STAGES on `dataset_dir`/train, and validate on `dataset_dir`/val."""
    training, validation = BalloonDataset(), BalloonDataset()
    for dataset, subset in ((training, "train"), (validation, "val")):
        dataset.load_balloon(dataset_dir, subset)
        dataset.prepare()
    samples.train_in_stages(model, training, validation, STAGES, epochs, layers)


def color_splash(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return uint8 RGB [H, W, 3]: `image`, in colour inside the instances of `mask` [H, W, N] and grey elsewhere."""
    colour = to_rgb8(image)
    grey = np.rint(colour @ LUMINANCE).astype(np.uint8)[..., None].repeat(3, axis=2)
    if not mask.size:
        return grey
    if mask.ndim != 3 or mask.shape[:2] != colour.shape[:2]:
        raise ValueError(f"Expected masks [H, W, N] for an image of {colour.shape[:2]}, received {mask.shape}.")
    return np.where(mask.any(axis=2, keepdims=True), colour, grey)


def detect_and_color_splash(
    model: MaskRCNN, image_path: str | None = None, video_path: str | None = None, out: str = "."
) -> Path:
    """Write splash_<time>.png for an image, or splash_<time>.avi for a video, in the folder `out`. Returns its path."""
    if image_path:
        image = read_image(image_path)
        masks = model.detect([image])[0]["masks"]
        print(f"Found {masks.shape[2]} object(s).")
        target = samples.stamped_path(out, "splash_", ".png")
        with atomic_path(target) as scratch:
            Image.fromarray(color_splash(image, masks)).save(scratch)
    elif video_path:
        target = samples.stamped_path(out, "splash_", ".avi")
        _splash_video(model, os.fspath(video_path), target)
    else:
        raise ValueError("Expected image_path or video_path, received neither.")
    print(f"Wrote {target}")
    return target


def _frames(video: cv2.VideoCapture) -> Iterator[np.ndarray]:
    while (frame := video.read()[1]) is not None:
        yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)


def _splash_video(model: MaskRCNN, source: str, target: Path) -> None:
    video, writer = cv2.VideoCapture(source), cv2.VideoWriter()
    rate, announced = video.get(cv2.CAP_PROP_FPS), max(int(video.get(cv2.CAP_PROP_FRAME_COUNT)), 0)
    frames, written = _frames(video), 0
    if (first := next(frames, None)) is None:
        raise OSError(f"Cannot read a frame of the video {source}. Check the path, or convert it to MP4 or AVI.")
    with atomic_path(target) as scratch:
        try:
            codec, size = cv2.VideoWriter.fourcc("M", "J", "P", "G"), first.shape[1::-1]
            if not writer.open(str(scratch), codec, rate if rate > 0 else 25, size):
                raise OSError(f"Cannot write the video {target}. Choose a folder that you can write to with --out.")
            results = samples.detect_each(model, itertools.chain([first], frames))
            for frame, found in tqdm(results, total=announced or None, unit="frame"):
                writer.write(cv2.cvtColor(color_splash(frame, found["masks"]), cv2.COLOR_RGB2BGR))
                written += 1
        finally:
            writer.release()
            video.release()
    if written < announced:
        warnings.warn(f"{source} gave {written} of its {announced} frames. Check that it is whole.", stacklevel=3)


def main() -> None:
    parser = samples.make_parser(__doc__, ["train", "splash"], DEFAULT_LOGS_DIR)
    parser.add_argument("--dataset", type=samples.folder, metavar="DATA", help="the parent of train/ and val/")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--image", type=os.path.expanduser, help="the file or URL of a picture to splash")
    source.add_argument("--video", type=os.path.expanduser, help="the file or URL of a video to splash")
    parser.add_argument("--out", type=os.path.expanduser, default=".", metavar="DIR", help="where the splash goes")
    args, config = parser.parse_args(), BalloonConfig()

    if args.command == "train":
        if not args.dataset:
            parser.error("train needs --dataset")
        train(samples.build_model(args, config, COCO_WEIGHTS_PATH), args.dataset, args.epochs, args.layers)
    else:
        if not (args.image or args.video):
            parser.error("splash needs --image or --video")
        config.GPU_COUNT = config.IMAGES_PER_GPU = 1
        detect_and_color_splash(samples.build_model(args, config, COCO_WEIGHTS_PATH), args.image, args.video, args.out)


if __name__ == "__main__":
    sys.exit(samples.run(main))
