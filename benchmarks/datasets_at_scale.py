"""Time the readers on a crowded photo and on a large index, each in a fresh process. Needs Linux and 1 GB of disk."""

import functools
import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from mrcnn import datasets
from mrcnn.config import Config
from mrcnn.loader.augmentation import Flip, ScaleJitter
from mrcnn.loader.example import load_image_gt

VERTICES = 24  # about COCO's mean


def write_coco(folder: Path, images: int, objects: int, size: tuple[int, int], radius: float) -> None:
    """Every photo is a link to one of a few files."""
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, VERTICES, endpoint=False)
    folder.mkdir()
    photo = Image.fromarray(rng.integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)).resize(size)
    for index in range(images):
        if index % 10_000:
            os.link(folder / f"{index // 10_000 * 10_000}.jpg", folder / f"{index}.jpg")
        else:
            photo.save(folder / f"{index}.jpg")
    centres = rng.uniform(radius, np.subtract(size, radius), (objects, 1, 2))
    rims = rng.uniform(0.7, 1, (objects, VERTICES, 1)) * radius * np.column_stack([np.cos(angles), np.sin(angles)])
    facts = {"category_id": 1, "iscrowd": 0, "area": 1234.56, "bbox": [12.34, 56.78, 90.12, 34.56]}
    document = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": size[0], "height": size[1]} for n in range(images)],
        "categories": [{"id": 1, "name": "blob"}],
        "annotations": [
            {"id": n, "image_id": n % images, "segmentation": [outline.ravel().tolist()], **facts}
            for n, outline in enumerate((centres + rims).round(2))
        ],
    }
    (folder / "instances.json").write_text(json.dumps(document))


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(label: str, job: Callable[[Path], object], folder: Path) -> None:
    before, started = megabytes("VmRSS"), time.perf_counter()
    job(folder)
    print(f"{label}: {time.perf_counter() - started:.2f} s, {megabytes('VmHWM') - before:.0f} MB", flush=True)


def training_example(folder: Path, augmentation: object = None) -> object:
    config = Config()
    config.NUM_CLASSES = 2
    return load_image_gt(datasets.load(folder), config, 0, augmentation=augmentation, use_mini_mask=True)


def in_a_process(function: Callable[..., object], *arguments: object) -> None:
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        in_a_process(write_coco, crowded := Path(scratch, "crowded"), 1, 450, (4000, 3000), 150)
        in_a_process(measure, "4000 x 3000 with 450 objects, ready to train at 1024", training_example, crowded)
        augmented = functools.partial(training_example, augmentation=[Flip(1), ScaleJitter()])
        in_a_process(measure, "The same, flipped and rescaled", augmented, crowded)
        for count in (25_000, 100_000):
            in_a_process(write_coco, index := Path(scratch, str(count)), count, 8 * count, (640, 480), 60)
            in_a_process(measure, f"Opening {count:,} images with {8 * count:,} objects", datasets.load, index)
