"""What the keypoint head learns: `corners`, `sparse`, `visibility`, or `people FILE` with COCO's JSON."""

import argparse
import logging
from pathlib import Path

import numpy as np

from mrcnn import datasets
from mrcnn.cli.demo import DemoConfig
from mrcnn.datasets.dataset import with_images
from mrcnn.drawing import sheets
from mrcnn.model import Flip, MaskRCNN
from mrcnn.scripting.printing import write_results
from mrcnn.structures.boxes import compute_overlaps, extract_bboxes
from mrcnn.training import recipe
from mrcnn.training.recipe import for_keypoint_classes
from mrcnn.training.recipe.scale import sized_config
from mrcnn.training.runs import last_checkpoint
from mrcnn.utils import Dataset

SMALL_SIDE = 32  # pixels. In `visibility`, training has no points for shapes below it.


class CornersConfig(DemoConfig):
    NAME = "corners"
    NUM_KEYPOINTS = 5
    KEYPOINT_POOL_SIZE, KEYPOINT_HEAD_WIDTH, KEYPOINT_HEAD_DEPTH = 7, 48, 3
    USE_MASKS = False
    USE_GT_ROIS = True
    OPTIMIZER, LEARNING_RATE = "adam", 0.002
    IMAGES_PER_GPU = 4
    SEED = 0


class SparseBoxes(Dataset):
    """One picture in ten has labelled points. In a third, the boxes are moved: past the border, or right outside."""

    keypoint_layout = datasets.ShapeCorners.keypoint_layout

    def __init__(self, shapes: datasets.ShapeCorners) -> None:
        super().__init__()
        self.shapes, self.class_info, self.image_info = shapes, shapes.class_info, shapes.image_info
        self.prepare()

    def _shift(self, image_id: int) -> int:
        return self.image_info[image_id]["width"] // 2 * (image_id % 3 == 0)

    def load_image(self, image_id: int) -> np.ndarray:
        image = self.shapes.load_image(image_id)
        return np.pad(image, [(0, 0), (self._shift(image_id), 0), (0, 0)])[:, : image.shape[1]]

    def load_boxes(self, image_id: int) -> tuple[np.ndarray, np.ndarray]:
        masks, class_ids = self.shapes.load_mask(image_id)
        return extract_bboxes(masks) + np.array([0, 1, 0, 1]) * self._shift(image_id), class_ids

    def load_keypoints(self, image_id: int) -> np.ndarray:
        return (self.shapes.load_keypoints(image_id) + np.array([self._shift(image_id), 0, 0])) * (image_id % 10 == 0)


class CoveredCorners(datasets.ShapeCorners):
    """A patch covers about a fifth of the points, which are then unlabelled.

    With `least_side`, a smaller shape has no labelled point at all, like COCO's small people.
    """

    def __init__(self, seeds, least_side=0):
        super().__init__(seeds)
        self.least_side = least_side

    def _patches(self, image_id):
        """(y1, x1, y2, x2) and a colour for each. Half of them lie anywhere, so that a patch alone tells nothing."""
        rng = np.random.default_rng([1, self.image_info[image_id]["id"]])
        points = super().load_keypoints(image_id).reshape(-1, 3)
        covered = points[(points[:, 2] > 0) & (rng.random(len(points)) < 0.2), 1::-1]
        centres = np.vstack([covered, rng.uniform(0, 128, covered.shape)]) + rng.uniform(-3, 3, (2 * len(covered), 2))
        halves = rng.uniform(4, 9, centres.shape)
        boxes = np.hstack([centres - halves, centres + halves]).round().clip(0).astype(int)
        return zip(boxes, rng.integers(0, 256, (len(boxes), 3)), strict=True)

    def load_image(self, image_id):
        image = super().load_image(image_id)
        for (y1, x1, y2, x2), colour in self._patches(image_id):
            image[y1:y2, x1:x2] = colour
        return image

    def load_keypoints(self, image_id):
        points, boxes = super().load_keypoints(image_id), extract_bboxes(self.load_mask(image_id)[0])
        for box, _ in self._patches(image_id):
            points[((points[..., 1::-1] >= box[:2]) & (points[..., 1::-1] < box[2:])).all(2)] = 0
        return points * (long_sides(boxes) >= self.least_side)[:, None, None]


def long_sides(boxes):
    return (boxes[:, 2:] - boxes[:, :2]).max(1)


def train(config, training, validation, steps, out, weights=None, layers="all", augmentation=Flip()):  # noqa: B008
    vars(config).update(recipe.schedule(steps), STEPS_PER_EPOCH=steps)
    skipped, counter = [], logging.Handler()
    counter.emit = lambda record: skipped.append(record) if "skipped" in record.getMessage() else None
    logging.getLogger("mrcnn").addHandler(counter)
    model = MaskRCNN("training", config, out)
    if weights:
        model.load_weights(weights)
    model.train(training, None, config.LEARNING_RATE, 1, layers, augmentation)
    write_results(model, validation, out)
    print(f"{model.training_state.step} steps, {len(skipped)} skipped")


def corners(arguments):
    pictures = datasets.ShapeCorners(range(100, 2100)), datasets.ShapeCorners(range(100))
    train(CornersConfig(), *pictures, arguments.steps or 400, arguments.out)


def sparse(arguments):
    config = CornersConfig()
    vars(config).update(DEVICE="cpu", GPU_COUNT=2, IMAGES_PER_GPU=1, IMAGE_MIN_DIM=64, IMAGE_MAX_DIM=64)
    config.RPN_ANCHOR_SCALES, config.TRAIN_ON_EMPTY_IMAGES = (12, 18, 26, 48, 64), True
    pictures = SparseBoxes(datasets.ShapeCorners(range(100, 4100), 64)), datasets.ShapeCorners(range(100), 64)
    train(config, *pictures, arguments.steps or 2000, arguments.out)


def visibility(arguments):
    """The heatmaps' score of a model without the learned visibility, and then that visibility."""
    training, unseen = CoveredCorners(range(1000, 5000), SMALL_SIDE), CoveredCorners(range(200))
    for key, threshold in (("keypoint_scores", 0.3), ("keypoint_visibility", 0.5)):
        config, out = CornersConfig(), arguments.out / key
        if key == "keypoint_visibility":
            vars(config).update(for_keypoint_classes(training, CornersConfig()), KEYPOINT_VISIBILITY=True)
        train(config, training, unseen, arguments.steps or 400, out)
        report_scores(MaskRCNN.from_checkpoint(last_checkpoint(out, "corners")), unseen, key, threshold)


def report_scores(model, data, key, threshold):
    """How well the output `key` tells labelled points from others, on the objects that are found at IoU 0.5."""
    rows = []
    for image_id in data.image_ids:
        found, (masks, class_ids) = model.detect([data.load_image(image_id)])[0], data.load_mask(image_id)
        boxes, labelled = extract_bboxes(masks), data.load_keypoints(image_id)[..., 2] > 0
        in_shape = datasets.ShapeCorners.load_keypoints(data, image_id)[..., 2] > 0
        for index, overlaps in enumerate(compute_overlaps(boxes, found["rois"])):
            if overlaps.max(initial=0) >= 0.5:
                facts = labelled[index], in_shape[index], class_ids[index], long_sides(boxes)[index]
                rows.append(np.broadcast_arrays(found[key][overlaps.argmax()], *facts))
    scores, labelled, in_shape, class_ids, sides = np.hstack(rows)
    labelled, in_shape, circle = labelled > 0, in_shape > 0, class_ids == data.class_names.index("circle")
    print(f"{key}, on {len(rows)} objects:")
    groups = {
        "squares and triangles": ~circle,
        "their own points": in_shape,
        "small ones": ~circle & (sides < SMALL_SIDE),
    }
    for name, chosen in groups.items():
        own, truth = scores[chosen], labelled[chosen]
        figures = f"AUROC {auroc(own, truth):.3f}, calibration error {calibration_error(own, truth):.3f}"
        print(f"  {name}: {len(own)} points, {figures}, Brier score {np.mean((own - truth) ** 2):.3f}")
    kinds = {"labelled": labelled, "labelled, of small shapes": labelled & (sides < SMALL_SIDE)}
    kinds |= {"covered": in_shape & ~labelled, "not of that shape": ~in_shape & ~circle, "of circles": circle}
    for name, chosen in kinds.items():
        print(f"  drawn, from {threshold}: {np.mean(scores[chosen] >= threshold):.3f} of {chosen.sum()} points {name}")


def auroc(scores, truth):
    """The chance that a true case scores above a false one. A tie counts as half."""
    return (np.sign(scores[truth][:, None] - scores[~truth]).mean() + 1) / 2


def calibration_error(scores, truth):
    """The mean gap between the score and the share of true cases, over ten equal ranges of the score."""
    return np.abs(np.bincount(np.minimum(scores * 10, 9).astype(int), scores - truth)).sum() / len(scores)


def people(arguments):
    """The first eight photos in which one to three people, all labelled, are all that there is."""
    everyone = datasets.load(arguments.file)
    labelled = [(everyone.load_keypoints(image_id)[..., 2] > 0).sum(1) for image_id in everyone.image_ids]
    chosen = [info for info, x in zip(everyone.image_info, labelled, strict=True) if 1 <= len(x) <= 3 and x.min() > 0]
    photos, config = with_images(everyone, chosen[:8]), sized_config(256)
    vars(config).update(recipe.FINE_TUNING, NUM_CLASSES=2, NUM_KEYPOINTS=17, USE_MASKS=False, SEED=0)
    vars(config).update(BACKBONE="torch_resnet18", IMAGE_RESIZE_MODE="fit", IMAGES_PER_GPU=1, LEARNING_RATE=0.0005)
    vars(config).update(TOP_DOWN_PYRAMID_SIZE=64, RPN_HEAD_WIDTH=64, FPN_CLASSIF_FC_LAYERS_SIZE=256)
    vars(config).update(KEYPOINT_HEAD_WIDTH=96, KEYPOINT_HEAD_DEPTH=4, TRAIN_ROIS_PER_IMAGE=32, ROI_POSITIVE_RATIO=0.25)
    train(config, photos, photos, arguments.steps or 600, arguments.out, "timm/resnet18.a1_in1k", "heads", None)
    draw_labelled_points(MaskRCNN.from_checkpoint(last_checkpoint(arguments.out, "train")), photos, arguments.out)


def draw_labelled_points(model, photos, out):
    """Each person's detection, with the points that it was taught: eight photos teach nothing about the others."""
    tiles = []
    for image_id in photos.image_ids:
        found = model.as_model()(photos.load_image(image_id))
        found = found[compute_overlaps(extract_bboxes(photos.load_mask(image_id)[0]), found.boxes).argmax(1)]
        found.outputs["keypoint_scores"] = photos.load_keypoints(image_id)[..., 2]
        tiles.append(sheets.tile(np.asarray(found.plot())))
    sheets.contact_sheet(tiles).save(out / "labelled_points.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["corners", "sparse", "visibility", "people"])
    parser.add_argument("file", nargs="?")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--out", type=Path, default=Path("runs/keypoints"))
    parsed = parser.parse_args()
    globals()[parsed.job](parsed)
