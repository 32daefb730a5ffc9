"""Batches in matterport's dense form, for the training `keras_model` and for inspection."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mrcnn.config import Config
from mrcnn.loader.batches import padded_to, stack_padded
from mrcnn.loader.contract import check_dataset
from mrcnn.loader.example import ExampleSource, seed_for, with_deprecated_flip
from mrcnn.loader.loader import Batch, Loader
from mrcnn.loader.targets import build_detection_targets, label_all_anchors
from mrcnn.loader.workers import WorkerPool
from mrcnn.structures.anchors import image_anchors
from mrcnn.structures.image_meta import mold_image

DenseBatch = tuple[list[np.ndarray], list[np.ndarray]]


def _dense_batch(batch: Batch, config: Config, detection_targets: bool) -> DenseBatch:
    examples = [padded_to(example, batch.canvas, config) for example in batch.examples]
    anchor_count, most = len(image_anchors(config, examples[0].image.shape)), config.MAX_GT_INSTANCES
    inputs = [
        mold_image([each.image for each in examples], config),
        np.stack([each.meta for each in examples]),
        np.stack([label_all_anchors(each.anchor_ids, each.anchor_labels, anchor_count) for each in examples])[
            ..., None
        ],
        np.stack([each.anchor_deltas for each in examples]),
        stack_padded([each.gt_class_ids for each in examples], most, np.int32),
        stack_padded([each.gt_boxes for each in examples], most, np.int32),
        stack_padded([each.gt_masks for each in examples], most, bool).transpose(0, 2, 3, 1),
    ]
    if points := [each.gt_keypoints for each in examples if each.gt_keypoints is not None]:
        inputs.append(stack_padded(points, most, np.float32))
    if not len(examples[0].rois):
        return inputs, []
    inputs.append(np.stack([each.rois for each in examples]))
    if not detection_targets:
        return inputs, []
    targets = [
        build_detection_targets(each.rois, each.gt_class_ids, each.gt_boxes, each.gt_masks.transpose(1, 2, 0), config)
        for each in examples
    ]
    rois, class_ids, deltas, masks = (np.stack(parts) for parts in zip(*targets, strict=True))
    return [*inputs, rois], [class_ids[..., None], deltas, masks]


def _loader(dataset: Any, config: Config, batch_size: int, **options: Any) -> Loader:
    check_dataset(dataset, config, "training")
    source = ExampleSource(dataset, config, seed_for(config), batch_size=batch_size, **options)
    # DataGenerator finds a batch by the number of its first draw, which only the source's own order allows.
    return Loader(source, WorkerPool([source], 0, config), batch_size, canvases=False)


class _EndlessBatches(Iterator[DenseBatch]):
    """An iterator of batches. Unlike a generator, it can show `keras_model.fit` its dataset and its options."""

    def __init__(self, dataset: Any, options: dict[str, Any], loader: Loader, detection_targets: bool) -> None:
        self.dataset, self.options, self._loader, self._detection_targets = dataset, options, loader, detection_targets

    def __next__(self) -> DenseBatch:
        return _dense_batch(self._loader.next_batch(), self._loader.source.config, self._detection_targets)


def data_generator(
    dataset: Any,
    config: Config,
    shuffle: bool = True,
    augment: bool = False,
    augmentation: Any = None,
    random_rois: int = 0,
    batch_size: int = 1,
    detection_targets: bool = False,
    no_augmentation_sources: Sequence[str] | None = None,
) -> Iterator[DenseBatch]:
    """Yield (inputs, outputs) for ever, each array with a batch axis and its boxes in pixels.

    inputs: molded images, metas, anchor labels [A, 1], anchor deltas [RPN_TRAIN_ANCHORS_PER_IMAGE, 4], and class
    ids [G], boxes [G, 4] and masks [height, width, G] padded to G = MAX_GT_INSTANCES, then any keypoints
    [G, K, 3]. `random_rois` adds that many ROIs [random_rois, 4]. With `detection_targets` too, the sampled ROIs
    follow, and outputs, otherwise empty, holds what `build_detection_targets` gives: class ids [T, 1], deltas, masks.
    """
    augmentation = with_deprecated_flip(augment, augmentation)
    options = {"shuffle": shuffle, "augmentation": augmentation, "no_augmentation_sources": no_augmentation_sources}
    loader = _loader(dataset, config, batch_size, random_rois=random_rois, **options)
    return _EndlessBatches(dataset, options, loader, detection_targets)


class DataGenerator:
    """`data_generator`'s batches of BATCH_SIZE by index, as the TensorFlow 2 forks offer them."""

    def __init__(
        self,
        dataset: Any,
        config: Config,
        shuffle: bool = True,
        augmentation: Any = None,
        random_rois: int = 0,
        detection_targets: bool = False,
    ) -> None:
        self.dataset, self.config, self.detection_targets = dataset, config, detection_targets
        self.batch_size = config.BATCH_SIZE
        self.options = {"shuffle": shuffle, "augmentation": augmentation}
        self._loader = _loader(dataset, config, self.batch_size, random_rois=random_rois, **self.options)
        self._first_index = 0

    def __len__(self) -> int:
        return math.ceil(len(self.dataset.image_ids) / self.batch_size)

    def __getitem__(self, index: int) -> DenseBatch:
        """The batch that starts at image `index * BATCH_SIZE` of this pass; past the end, the next pass begins."""
        self._loader.seek(self._first_index + (index if index >= 0 else index % len(self)) * self.batch_size)
        return _dense_batch(self._loader.next_batch(), self.config, self.detection_targets)

    def __iter__(self) -> Iterator[DenseBatch]:
        return (self[index] for index in range(len(self)))

    def on_epoch_end(self) -> None:
        """Move on to a new order and new augmentation."""
        self._first_index += len(self.dataset.image_ids)
