"""A trained model at work. Linux only.

tiles CHECKPOINT DATA    mask AP on the images one by one, and on a mosaic of them cut into tiles
photo CHECKPOINT FORM    the memory for 100 detections in 6000 x 4000 pixels, as full, rle, crop or none
calls CHECKPOINT         the memory and the traces over 2,000 calls on 200 sizes
"""

import argparse
import contextlib
import io
import re
import time
from pathlib import Path

import cv2
import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mrcnn import datasets
from mrcnn.inference.scoring_model import scoring_model
from mrcnn.model import MaskRCNN
from mrcnn.structures.patches import Patches, run_lengths


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def mosaic_of(images, width=1900):
    """The picture, and each image's (top, left). They lie edge to edge, in rows."""
    corners, top, left, bottom = {}, 0, 0, 0
    for index in sorted(range(len(images)), key=lambda index: images[index].shape):
        rows, columns = images[index].shape[:2]
        top, left = (bottom, 0) if left + columns > width else (top, left)
        corners[index], left, bottom = (top, left), left + columns, max(bottom, top + rows)
    mosaic = np.zeros((bottom, width, 3), np.uint8)
    for index, (top, left) in corners.items():
        mosaic[top:, left:][: images[index].shape[0], : images[index].shape[1]] = images[index]
    return mosaic, [corners[index] for index in range(len(images))]


def mask_ap(truth, detections):
    """COCO's AP and AP50, without its limit of 100 detections."""

    def index(records):
        coco = COCO()
        records = [dict(x, id=n, image_id=1, category_id=1, iscrowd=0, area=1) for n, x in enumerate(records, 1)]
        coco.dataset = {"images": [{"id": 1, "height": 1, "width": 1}], "categories": [{"id": 1}]}
        coco.dataset["annotations"] = records
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        scorer = COCOeval(index(truth), index(detections), "segm")
        vars(scorer.params).update(maxDets=[len(detections)], areaRng=[[0, 2]], areaRngLbl=["all"])
        scorer.evaluate()
        scorer.accumulate()
    return f"AP {scorer.eval['precision'].mean():.3f}, AP50 {scorer.eval['precision'][0].mean():.3f}"


def tiles(checkpoint, data):
    """The model must not rescale images, as one trained in "crop" mode does not."""
    model, photos = scoring_model(checkpoint, {}).mask_rcnn, datasets.load(data)
    images = [photos.load_image(image_id) for image_id in photos.image_ids]
    mosaic, corners = mosaic_of(images)

    def records(boxes, crops, scores, corner):
        codes = (run_lengths(mosaic.shape[:2], *(box[:2] + corner), x) for box, x in zip(boxes, crops, strict=True))
        return [{"segmentation": code, "score": score} for code, score in zip(codes, scores, strict=True)]

    def detected(image, corner=(0, 0), **tiling):
        found = model.detect([image], masks="crop", **tiling)[0]
        return records(found["rois"], found["masks"], found["scores"], corner)

    labels = [Patches.from_dense(photos.load_mask(image_id)[0]) for image_id in photos.image_ids]
    truth = [x for own, at in zip(labels, corners, strict=True) for x in records(own.boxes, own.pieces, own.pieces, at)]
    print(f"{len(truth)} objects in {len(images)} images, and a mosaic of {mosaic.shape[1]} x {mosaic.shape[0]}")
    print("One by one:", mask_ap(truth, [x for each in zip(images, corners, strict=True) for x in detected(*each)]))
    for side in (256, 512):
        print(f"Tiles of {side}:", mask_ap(truth, detected(mosaic, tile=side)), flush=True)


def photo(checkpoint, form):
    """On generated shapes, with every class of every ROI allowed, so that all 100 slots fill."""
    filling = {"DETECTION_MIN_CONFIDENCE": 0, "DETECTION_CLASSES": "every", "DETECTION_MAX_INSTANCES": 100}
    filling |= {"POST_NMS_ROIS_INFERENCE": 1000, "DETECTION_NMS_THRESHOLD": 0.5}
    model, picture = MaskRCNN.from_checkpoint(checkpoint, **filling), datasets.Shapes([0], 512).load_image(0)
    for _ in range(2):
        model.detect([cv2.resize(picture, (600, 400))], masks=None)
    image, before = cv2.resize(picture, (6000, 4000)), megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    started = time.perf_counter()
    boxes = model.detect([image], masks=None if form == "none" else form)[0]["rois"]
    print(
        f"{len(boxes)} detections, whose boxes hold {(boxes[:, 2:] - boxes[:, :2]).prod(1).sum() / 1e6:.0f} megapixels:"
    )
    print(f"{time.perf_counter() - started:.1f} s, {megabytes('VmHWM') - before:.0f} MB beyond the model and the photo")


def calls(checkpoint):
    """In "pad64" mode, where the network too sees many sizes."""
    model, rng = MaskRCNN.from_checkpoint(checkpoint, IMAGE_RESIZE_MODE="pad64"), np.random.default_rng(0)
    network, traces = model.network, []
    detect, sizes = network.predict, rng.integers(64, 640, (200, 2)).tolist()
    network.predict = lambda *arguments: traces.append(1) or detect(*arguments)
    pictures = datasets.Shapes(range(10))
    for turn in pictures.image_ids:
        for size in rng.permutation(sizes).tolist():
            model.detect([cv2.resize(pictures.load_image(turn), size)])
        print(f"After {200 * (turn + 1)} calls: {megabytes('VmRSS'):.0f} MB, {len(traces)} trace(s)", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["tiles", "photo", "calls"])
    parser.add_argument("arguments", nargs="+")
    parsed = parser.parse_args()
    globals()[parsed.job](*parsed.arguments)
