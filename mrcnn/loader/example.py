"""Making one training example from one image: reading, resizing, augmenting, and sampling its anchors."""

import contextlib
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mrcnn.config import Config
from mrcnn.datasets.model_outlines import is_outlined
from mrcnn.io.pixels.levels import bit_depth_range
from mrcnn.io.pixels.scaling import marked_as_scaled
from mrcnn.io.pixels.settings import scaling_of
from mrcnn.keypoint_layout import layout_of
from mrcnn.loader import augmentation as augmenting
from mrcnn.loader.contract import (
    UnreadableImageError,
    active_classes,
    read_image,
    read_instances,
    read_labels,
    read_points,
    reading_masks,
)
from mrcnn.loader.outlines import HAS_MASK, append_outlines, merge_outlines, usable_masks
from mrcnn.loader.pasting import DONORS, Scene, with_pasted
from mrcnn.loader.placement import resizer_for, shape_groups
from mrcnn.loader.targets import generate_random_rois, sample_anchors
from mrcnn.loader.views import random_view
from mrcnn.structures.anchors import image_anchors
from mrcnn.structures.image_meta import compose_image_meta
from mrcnn.structures.patches import Patches


@dataclass
class Example:
    """One image ready for training, with G objects and K = RPN_TRAIN_ANCHORS_PER_IMAGE slots from `sample_anchors`."""

    image_id: int
    image: np.ndarray  # [H, W, C], resized, the mean not yet subtracted
    meta: np.ndarray
    gt_class_ids: np.ndarray  # [G]
    gt_boxes: np.ndarray  # [G, 4]
    gt_masks: np.ndarray  # bool [G, height, width]
    anchor_ids: np.ndarray  # [K]
    anchor_labels: np.ndarray  # [K]
    anchor_deltas: np.ndarray  # [K, 4]
    rois: np.ndarray  # [random_rois, 4]
    seed: np.ndarray  # int32 [2], for the network's own sampling
    gt_keypoints: np.ndarray | None = None  # [G, NUM_KEYPOINTS, 3]
    labels: dict[str, np.ndarray] = field(default_factory=dict)  # the labels of custom heads, each [G, ...]
    is_unscaled: bool = False  # whether the image was used on another scale than 0 to 255


@dataclass
class NoObjects:
    """An image that gives no example: it is unlabelled, or cropping or resizing left none of its objects."""

    unlabelled: bool


def _read(dataset: Any, config: Config, image_id: int) -> tuple[np.ndarray, Any, np.ndarray]:
    image = read_image(dataset, config, image_id)
    return image, *read_instances(dataset, config, image_id, image.shape)


def _prepare(
    dataset: Any,
    config: Config,
    image_id: int,
    raw: Sequence[Any],
    augmentation: Any,
    crops: bool = True,
) -> tuple[Scene, np.ndarray, np.ndarray | None, np.ndarray]:
    """Resize and augment an image and its masks.

    Return those, the image's meta, the keypoints or None, and the indices of the instances that are still visible.
    """
    original, masks, class_ids = raw
    resizer, layout, steps = resizer_for(config), layout_of(config, dataset), augmenting.plain_steps(augmentation)
    zooms = config.IMAGE_RESIZE_MODE == "fit" and steps and type(steps[0]) is augmenting.Zoom
    points = read_points(dataset, image_id, len(class_ids), layout.count) if layout else None
    with reading_masks(dataset, image_id):
        masks, points = append_outlines(dataset, image_id, masks, points)
        if zooms or (crops and config.TRAIN_CROP_DIM):
            view = random_view(resizer, original, masks, class_ids, steps.pop(0).draw() if zooms else 1)
            (image, window, scale, _), masks, augmentation = view, masks.take(*view.mask_sources()), steps
            points = None if points is None else view.place_points(points, resizer.inset)
        else:
            image, window, scale, _, _ = resized = resizer.resize(original)
            masks = masks.take(*resizer.mask_sources(original.shape, resized))
            points = None if points is None else resizer.place_points(points, original.shape, resized)
    # Without resizing this is still the dataset's own array, which an augmentation may write into.
    image = image.copy() if augmentation is not None and image is original else image
    if layout and points is not None:
        image, masks, points = augmenting.augment_with_points(augmentation, image, masks, points, layout)
    elif augmentation is not None:
        image, masks = augmenting.augment_patches(augmentation, image, masks)
    masks = merge_outlines(dataset, image_id, masks)
    visible = np.flatnonzero(masks.boxes.any(1))
    has_mask = usable_masks(dataset, image_id, len(class_ids))
    scene = Scene(image, masks.select(visible), class_ids[visible], has_mask[visible])
    active = active_classes(dataset, config, image_id)
    meta = compose_image_meta(image_id, original.shape, image.shape, window, scale, active)
    return scene, meta, None if points is None else points[visible], visible


def _stacked(masks: Patches, config: Config, use_mini_mask: bool) -> np.ndarray:
    return masks.minimized(config.MINI_MASK_SHAPE) if use_mini_mask else masks.dense()


def with_deprecated_flip(augment: bool, augmentation: Any) -> Any:
    """Fold matterport's `augment` flag, a random mirror, into `augmentation`."""
    if not augment:
        return augmentation
    warnings.warn("augment=True is deprecated: pass augmentation=mrcnn.model.Flip().", FutureWarning, stacklevel=3)
    return [augmenting.Flip()] + ([] if augmentation is None else [augmentation])


def load_image_gt(
    dataset: Any,
    config: Config,
    image_id: int,
    augment: bool = False,
    augmentation: Any = None,
    use_mini_mask: bool = False,
    *,
    with_keypoints: bool = False,
) -> tuple[Any, ...]:
    """Load an image and its N visible objects, resized and augmented as for training.

    Returns image [H, W, C], meta, class ids int32 [N], boxes int32 [N, 4] in pixels, and masks bool [H, W, N],
    or [*MINI_MASK_SHAPE, N] with `use_mini_mask`. `with_keypoints` adds those, [N, NUM_KEYPOINTS, 3].
    TRAIN_CROP_DIM applies only with an augmentation. With IMAGE_SCALE, `detect` would scale the image once more.
    INTENSITY_SCALING has been applied to the image, and `detect` does not apply it again.
    """
    augmentation = with_deprecated_flip(augment, augmentation) or None
    if with_keypoints and not config.NUM_KEYPOINTS:
        raise ValueError("with_keypoints=True needs a config that has them. Set NUM_KEYPOINTS.")
    raw = _read(dataset, config, image_id)
    scene, meta, points, _ = _prepare(dataset, config, image_id, raw, augmentation, crops=augmentation is not None)
    image, masks = marked_as_scaled(scene.image, scaling_of(config)), _stacked(scene.masks, config, use_mini_mask)
    truth = image, meta, scene.class_ids, scene.masks.boxes, masks
    return (*truth, points) if with_keypoints else truth


@contextlib.contextmanager
def _seeded(entropy: Sequence[int]) -> Iterator[None]:
    """Seed the global generators, which users' datasets and augmentations draw from too."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    words = np.random.SeedSequence(entropy).generate_state(6)
    random.seed(words[:2].tobytes())
    np.random.seed(words[2:])
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class ExampleSource:
    """An endless, numbered series of samples from a dataset, in which each pass holds every image once.

    A sample depends only on `seed` and its index, so any process can make any sample.
    """

    def __init__(
        self,
        dataset: Any,
        config: Config,
        seed: int,
        *,
        role: str = "training",
        shuffle: bool = True,
        augmentation: Any = None,
        no_augmentation_sources: Sequence[str] | None = None,
        random_rois: int = 0,
        batch_size: int = 1,
        labels: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """`batch_size` counts all machines. In "fit" mode, each batch holds images of similar aspect ratio.

        `labels` maps the name of each custom head's labels to a blank value with the shape and dtype of one object's
        row.
        """
        self.labels = labels or {}
        self.dataset, self.config, self.role = dataset, config, role
        self.image_ids = np.array(dataset.image_ids)
        self.shuffle, self.random_rois = shuffle, random_rois
        self.augmentation = augmentation or None
        self.no_augmentation_sources = no_augmentation_sources or ()
        self.entropy = [seed, role != "training"]
        self._pass, self._order = -1, self.image_ids
        self._batch_size = batch_size if config.IMAGE_RESIZE_MODE == "fit" else 1
        self._groups = shape_groups(dataset, self.image_ids) if self._batch_size > 1 else None

    def image_id(self, sample_index: int) -> int:
        number, position = divmod(sample_index, len(self.image_ids))
        if self.shuffle and number != self._pass:
            self._pass = number
            self._order = self.image_ids[self._shuffled(number)]
        return int(self._order[position])

    def _shuffled(self, number: int) -> np.ndarray:
        """Return the order of the pass with this number, as indices into `image_ids`."""
        rng, size = np.random.default_rng([*self.entropy, 1, number]), self._batch_size
        order = rng.permutation(len(self.image_ids))
        if self._groups is None:
            return order
        # The first images of a pass complete the previous pass's last batch, and its last images begin the next pass's
        # first batch. Only the whole batches between them are grouped by shape.
        start = min(-number * len(order) % size, len(order))
        end = start + (len(order) - start) // size * size
        batches = order[start:end][np.argsort(self._groups[order[start:end]], kind="stable")].reshape(-1, size)
        return np.concatenate([order[:start], rng.permutation(batches).ravel(), order[end:]])

    def example(self, sample_index: int, image_id: int | None = None) -> Example | NoObjects:
        """Make the sample with this index. A caller that keeps another order passes the `image_id` to use."""
        with _seeded([*self.entropy, 2, sample_index]):
            return self._make(self.image_id(sample_index) if image_id is None else image_id)

    def _make(self, image_id: int) -> Example | NoObjects:
        config, dataset = self.config, self.dataset
        raw = _read(dataset, config, image_id)
        if not (raw[2] > 0).any() and not config.TRAIN_ON_EMPTY_IMAGES:
            return NoObjects(unlabelled=True)
        augmentation = self._augmentation_for(image_id)
        scene, meta, points, visible = _prepare(dataset, config, image_id, raw, augmentation)
        # Keypoints and a custom head's labels may say where an object is, so objects that have those are not moved.
        if augmentation is not None and points is None and not self.labels:
            scene = self._with_pasted(scene)
        image, class_ids, boxes = scene.image, scene.class_ids, scene.masks.boxes
        masks = _stacked(scene.masks, config, config.USE_MINI_MASK)
        if not (class_ids > 0).any() and not config.TRAIN_ON_EMPTY_IMAGES:
            return NoObjects(unlabelled=False)
        anchor_targets = sample_anchors(image_anchors(config, image.shape), class_ids, boxes, config)
        rois = np.zeros((0, 4), np.int32)
        if self.random_rois:
            rois = generate_random_rois(image.shape, self.random_rois, class_ids, boxes)
        kept = np.sort(np.random.permutation(len(class_ids))[: config.MAX_GT_INSTANCES])
        image = np.ascontiguousarray(image, np.uint8 if image.dtype == np.uint8 else np.float32)
        truth = class_ids[kept], boxes[kept], masks.transpose(2, 0, 1)[kept]
        seed, points = np.random.randint(0, 2**31, 2, np.int32), None if points is None else points[kept]
        labels = {x: read_labels(dataset, image_id, len(raw[2]), x, y)[visible[kept]] for x, y in self.labels.items()}
        labels |= {HAS_MASK: scene.has_mask[kept]} if is_outlined(dataset, image_id) else {}
        return Example(image_id, image, meta, *truth, *anchor_targets, rois, seed, points, labels, _is_unscaled(raw[0]))

    def _augmentation_for(self, image_id: int) -> object:
        is_plain = self.dataset.image_info[image_id]["source"] in self.no_augmentation_sources
        return None if is_plain else self.augmentation

    def _with_pasted(self, scene: Scene) -> Scene:
        """Return `scene`, with the probability COPY_PASTE after objects of other images have been pasted into it."""
        if not (self.config.COPY_PASTE and np.random.random() < self.config.COPY_PASTE):
            return scene
        for donor in np.random.choice(self.image_ids, DONORS).tolist():
            if scene.has_room and (augmentation := self._augmentation_for(donor)) is not None:
                with contextlib.suppress(UnreadableImageError):  # It is reported when its own turn comes.
                    raw = _read(self.dataset, self.config, donor)
                    scene = with_pasted(scene, _prepare(self.dataset, self.config, donor, raw, augmentation)[0])
        return scene


def _is_unscaled(image: np.ndarray) -> bool:
    return image.dtype != np.uint8 and bool(image.any()) and bit_depth_range(image) != (0, 255)


def seed_for(config: Config) -> int:
    """Return Config.SEED, or a draw from NumPy's global generator, so that np.random.seed() fixes the data too."""
    return int(np.random.randint(2**31) if config.SEED is None else config.SEED)
