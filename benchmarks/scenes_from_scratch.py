"""Train the reference's small model from scratch by its recipe, and compare its AP with matterport's.

python benchmarks/scenes_from_scratch.py ../shared/reference
"""

import argparse
import importlib
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from mrcnn import utils
from mrcnn.model import MaskRCNN

ALLOWED_GAP = 0.03


def score(scenes: Any, checkpoint: str) -> np.ndarray:
    """The means of compute_ap and compute_ap_range over the 100 test scenes."""
    model = MaskRCNN("inference", scenes.SmallConfig(), None)
    model.load_weights(checkpoint)
    scores = []
    for seed in range(20000, 20100):
        image, masks, class_ids = scenes.draw_scene(seed)
        found = model.detect([image])[0]
        both = (
            utils.extract_bboxes(masks),
            class_ids,
            masks,
            *map(found.get, ("rois", "class_ids", "scores", "masks")),
        )
        scores.append([utils.compute_ap(*both)[0], utils.compute_ap_range(*both, verbose=0)])
    return np.mean(scores, 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path, help="the folder with scenes.py and mask_rcnn_scenes.h5")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    sys.path.insert(0, str(arguments.reference))
    scenes = importlib.import_module("scenes")

    recipe = {"IMAGES_PER_GPU": 4, "TRAIN_ROIS_PER_IMAGE": 16, "TRAIN_BN": None, "STEPS_PER_EPOCH": 700}
    config = scenes.configure(scenes.SmallConfig, SEED=arguments.seed, **recipe)
    with tempfile.TemporaryDirectory() as folder:
        model = MaskRCNN("training", config, folder)
        started = time.perf_counter()
        model.train(scenes.Scenes(range(10000, 14000)), None, 0.01, 1, "all")
        seconds = time.perf_counter() - started
        ours = score(scenes, model.find_last())
    theirs = score(scenes, str(arguments.reference / "mask_rcnn_scenes.h5"))
    print(f"trained here in {seconds:.0f} s: AP50 {ours[0]:.3f}, AP {ours[1]:.3f}")
    print(f"matterport's checkpoint: AP50 {theirs[0]:.3f}, AP {theirs[1]:.3f}")
    return int((theirs - ours > ALLOWED_GAP).any())


if __name__ == "__main__":
    sys.exit(main())
