"""`record FOLDER` stores what a run's checkpoint detects; `compare FOLDER ...` checks that it does so here too."""

import sys
from pathlib import Path

import numpy as np

from mrcnn.datasets import Shapes
from mrcnn.model import MaskRCNN


def detections(folder):
    (checkpoint,) = Path(folder).rglob("mask_rcnn_*.h5")
    model = MaskRCNN.from_checkpoint(checkpoint, DEVICE="cpu")
    shapes = Shapes(range(4), model.config.IMAGE_MAX_DIM)
    results = model.detect([shapes.load_image(index) for index in shapes.image_ids])
    return {f"{key}{index}": array for index, found in enumerate(results) for key, array in found.items()}


def record(folder):
    np.savez_compressed(Path(folder, "detections.npz"), **detections(folder))


def compare(folder):
    got, want = detections(folder), dict(np.load(Path(folder, "detections.npz")))
    assert {key: x.shape for key, x in got.items()} == {key: x.shape for key, x in want.items()}
    count = sum(len(x) for key, x in want.items() if key.startswith("scores"))
    assert count >= 4, "too few detections to compare"
    for key in want:
        if key.startswith("masks"):
            # A probability within rounding of 0.5 can fall either way.
            assert (got[key] ^ want[key]).sum((0, 1)).max(initial=0) <= 1, key
        else:
            np.testing.assert_allclose(got[key], want[key], atol=1e-4, rtol=0, err_msg=key)
    print(f"{Path(folder).name}: the same {count} detections")


if __name__ == "__main__":
    action, first, *others = sys.argv[1:]
    for folder in (first, *others):
        {"record": record, "compare": compare}[action](folder)
