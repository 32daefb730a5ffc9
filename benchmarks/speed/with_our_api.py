"""Time one job on the importable `mrcnn`, through matterport's API alone. It runs on Python 3.7 too.

Takes a JSON object, and prints one as its last line.
"""

import time

STARTED = time.perf_counter()

import json  # noqa: E402
import os  # noqa: E402
import resource  # noqa: E402
import sys  # noqa: E402
from pathlib import Path  # noqa: E402

import numpy as np  # noqa: E402
from PIL import Image, ImageDraw  # noqa: E402

import mrcnn.model as modellib  # noqa: E402
from mrcnn import utils  # noqa: E402
from mrcnn.config import Config  # noqa: E402


class Outlined(utils.Dataset):
    """A dataset as users write one: load_mask draws each polygon at the photo's size."""

    def __init__(self, photos):
        super().__init__()
        self.add_class("photos", 1, "object")
        for number, photo in enumerate(photos):
            self.add_image("photos", number, photo["path"], outlines=photo["outlines"], size=tuple(photo["size"]))
        self.prepare()

    def load_mask(self, image_id):
        info, masks = self.image_info[image_id], []
        for outline in info["outlines"]:
            canvas = Image.new("1", info["size"])
            ImageDraw.Draw(canvas).polygon([tuple(point) for point in outline], fill=1)
            masks.append(np.array(canvas))
        return np.stack(masks, -1), np.ones(len(masks), np.int32)


def configure(job, **settings):
    sizes = {"IMAGE_MAX_DIM": job["size"], "IMAGE_MIN_DIM": job["size"] * 800 // 1024}
    return type("Timed", (Config,), dict(NAME="speed", IMAGES_PER_GPU=1, BACKBONE="resnet50", **sizes, **settings))()


def finish(moments, **facts):
    """`moments` are the ends of the warm-up and of each timed step. Exits at once, sparing a checkpoint."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    result = dict(facts, seconds=np.diff(moments).tolist(), start_up=moments[0] - STARTED, peak=peak)
    print("\n" + json.dumps(result), flush=True)
    os._exit(0)


def loader(job):
    if job["reader"]:
        from mrcnn import datasets

    dataset = datasets.load(job["reader"]) if job["reader"] else Outlined(job["photos"])
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    batches, moments = modellib.data_generator(dataset, configure(job, NUM_CLASSES=2), shuffle=False), []
    next(batches)
    # The photos differ in size, so a step is a whole pass.
    for number in range(job["steps"] + 1):
        for _ in dataset.image_ids if number else ():
            next(batches)
        moments.append(time.perf_counter())
    finish(moments, images=dataset.num_images)


def detect(job):
    model, moments, found = modellib.MaskRCNN("inference", configure(job, NUM_CLASSES=81), job["scratch"]), [], []
    model.load_weights(job["weights"], by_name=True)
    for image in [Outlined(job["photos"]).load_image(number) for number in range(job["steps"] + 1)]:
        found.append(len(model.detect([image])[0]["scores"]))
        moments.append(time.perf_counter())
    finish(moments, detections=found)


def train(job):
    import keras

    def note_step(batch, logs):
        moments.append(time.perf_counter())
        if len(moments) > job["steps"]:
            finish(moments)

    model, moments = modellib.MaskRCNN("training", configure(job, NUM_CLASSES=2), job["scratch"]), []
    model.load_weights(job["weights"], by_name=True)
    clock, dataset = keras.callbacks.LambdaCallback(on_batch_end=note_step), Outlined(job["photos"])
    # A rate that leaves the proposals, and so the positive ROIs, as they were counted.
    model.train(dataset, dataset, 1e-12, 1, job["layers"], custom_callbacks=[clock])


if __name__ == "__main__":
    description = json.loads(Path(sys.argv[1]).read_text())
    globals()[description["kind"]](description)
