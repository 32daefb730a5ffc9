"""Train every backbone, or those named, from scratch on generated shapes, and score it on unseen ones."""

import argparse
import contextlib
import io
import multiprocessing
import tempfile

from mrcnn.cli.demo import DemoConfig
from mrcnn.datasets import Shapes

UNSEEN = 40


class QuickConfig(DemoConfig):
    IMAGE_MIN_DIM = IMAGE_MAX_DIM = 64
    IMAGES_PER_GPU = 4
    RPN_ANCHOR_SCALES = (12, 18, 26, 48, 64)
    RPN_HEAD_WIDTH = MASK_HEAD_WIDTH = 32
    MASK_POOL_SIZE, MASK_SHAPE = 7, (14, 14)
    USE_GT_ROIS = True
    OPTIMIZER = "adam"
    LEARNING_RATE = 0.002
    LR_WARMUP_STEPS = 10
    DATA_WORKERS = SEED = 0
    DETECTION_CLASSES, DETECTION_MIN_CONFIDENCE = "every", 0.05
    # So short a run leaves batch norm's moving averages far behind.
    TRAIN_BN = True


def learn(name: str, steps: int) -> str:
    from mrcnn.evaluation.coco import coco_metrics
    from mrcnn.model import MaskRCNN

    config = QuickConfig()
    config.BACKBONE, config.STEPS_PER_EPOCH, config.LR_DECAY_STEPS = name, steps, [steps * 4 // 5]
    if name == "inception_v3":  # it needs 75 pixels
        config.IMAGE_MIN_DIM = config.IMAGE_MAX_DIM = 128
        config.RPN_ANCHOR_SCALES = DemoConfig.RPN_ANCHOR_SCALES
    size, scores = config.IMAGE_MAX_DIM, []
    unseen = Shapes(range(UNSEEN), size)
    images = [unseen.load_image(image_id) for image_id in unseen.image_ids]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        model, detector = MaskRCNN("training", config, folder), MaskRCNN("inference", config, folder)
        for trained in (False, True):
            if trained:
                model.train(Shapes(range(UNSEEN, UNSEEN + 4 * steps), size), None, config.LEARNING_RATE, 1, "all")
                detector.load_weights(model.find_last())
            found = iter(detector.detect(images))
            scores.append(coco_metrics(unseen, lambda _, found=found: next(found))["mask"]["AP50"])
    weights = sum(weight.numpy().size for weight in model.keras_model.weights) / 1e6
    return f"| `{name}` | {weights:.1f} | {scores[0]:.2f} | {scores[1]:.2f} |"


def every_name() -> list[str]:
    from mrcnn.model import backbone_names

    return backbone_names()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--jobs", type=int, default=2, help="backbones at a time")
    arguments = parser.parse_args()
    names = arguments.names or every_name()
    print("| Backbone | Millions of weights | Mask AP50 before | After |\n|---|---|---|---|")
    # A process for each, which gives its memory back.
    with multiprocessing.get_context("spawn").Pool(arguments.jobs, maxtasksperchild=1) as pool:
        for row in [pool.apply_async(learn, (name, arguments.steps)) for name in names]:
            print(row.get(), flush=True)
