"""What the network's parts hand to each other. Boxes are normalised (y1, x1, y2, x2), and ids are int64."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from mrcnn.network.ops.bilinear import FlatMaps, flatten_maps
from mrcnn.network.ops.coordinates import Coordinates, normalised_windows
from mrcnn.network.ops.roi_align import Pooler, crop_pixels
from mrcnn.network.ops.tensors import pack_slots, shape_of


@dataclass(frozen=True)
class Rois:
    """N boxes from all the images of a batch. N is never 0, so some rows are padding, which a loss must leave out.

    Attributes:
        boxes: [N, 4].
        images: [N], each box's image in the batch.
        class_ids: [N], the true class in training and the detected one in `predict`.
        instance_ids: [N], in training the index, within its image, of the object that each box covers.
        real: bool [N], False on the padding.
        fixed_shapes: whether padding is kept, which spares a GPU from waiting for the host.
    """

    boxes: tf.Tensor
    images: tf.Tensor
    class_ids: tf.Tensor
    instance_ids: tf.Tensor
    real: tf.Tensor
    fixed_shapes: bool

    @classmethod
    def from_slots(cls, boxes: tf.Tensor, class_ids: tf.Tensor, instance_ids: tf.Tensor, fixed_shapes: bool) -> "Rois":
        """Collect the `boxes` [batch, slots, 4] whose `class_ids` [batch, slots] are not the background."""
        class_ids, instance_ids = tf.reshape(class_ids, [-1]), tf.reshape(instance_ids, [-1])
        every = cls(tf.reshape(boxes, [-1, 4]), _image_of_each(boxes), class_ids, instance_ids, True, fixed_shapes)
        return every.where(class_ids > 0)

    def where(self, wanted: tf.Tensor) -> "Rois":
        """Return the real ROIs for which bool `wanted` [N] is True."""
        fields, real = (self.boxes, self.images, self.class_ids, self.instance_ids), wanted & self.real
        if not self.fixed_shapes:
            rows, real = pack_slots(real)
            fields = tuple(tf.gather(field, rows) for field in fields)
        return Rois(*fields, real, self.fixed_shapes)


def _image_of_each(boxes: tf.Tensor) -> tf.Tensor:
    batch, count, _ = shape_of(boxes)
    return tf.cast(tf.range(batch * count) // count, tf.int64)


@dataclass(frozen=True, eq=False)
class Features:
    """A batch of images, with the feature maps that the backbone and the neck made of it.

    Attributes:
        images: [batch, height, width, channels], the network's input, from which the mean is subtracted.
        maps: P2 to P6, each [batch, height / stride, width / stride, TOP_DOWN_PYRAMID_SIZE].
        size: int32 [2], the (height, width) of the network's input in pixels.
        metas: [batch, IMAGE_META_SIZE]; see `compose_image_meta`.
        anchors: [A, 4].
        training: whether weights are being trained, for layers such as dropout.
        fixed_shapes: as in Rois.
        frames: in `predict`, float32 [batch, 8]: each image's pixel window in the input, its original size, and the
            (y, x) of its top left corner in the whole image, if it is a tile.
    """

    images: tf.Tensor
    maps: Sequence[tf.Tensor]
    size: tf.Tensor
    metas: tf.Tensor
    anchors: tf.Tensor
    training: bool
    fixed_shapes: bool
    coordinates: Coordinates
    pooler: Pooler
    frames: tf.Tensor | None = None

    @functools.cached_property
    def table(self) -> FlatMaps:
        """All the maps' pixels. One table serves every part, so that their gradients are scattered into it once."""
        return flatten_maps(self.maps, tf.float32 if self.fixed_shapes else self.maps[0].dtype)

    def crop(self, rois: Rois, side: int, finest: bool = False) -> tf.Tensor:
        """Apply ROI align, on the level that suits each ROI or with `finest` on P2: float32 [N, side, side, depth]."""
        return self._crop(rois.boxes, rois.images, side, finest)

    def crop_both(self, rois: Rois, side: int) -> tf.Tensor:
        """Return the sum of `crop` with and without `finest`, in half the ops of two calls."""
        count = tf.shape(rois.boxes)[0]
        boxes, images = (tf.concat([x, x], 0) for x in (rois.boxes, rois.images))
        return tf.add_n(tf.split(self._crop(boxes, images, side, tf.range(2 * count) < count), 2))

    def crop_image(self, rois: Rois, side: int) -> tf.Tensor:
        """Return crops [N, side, side, channels] of the input `images`."""
        return crop_pixels(self.images, rois.boxes, rois.images, side)

    def clip_to_image(self, boxes: tf.Tensor, rois: Rois) -> tf.Tensor:
        """In `predict`, cut a box [N, 4] for each ROI to the part of its image that is not padding."""
        windows = tf.gather(normalised_windows(self.metas, self.coordinates), rois.images)
        return tf.maximum(tf.minimum(boxes, tf.tile(windows[:, 2:], [1, 2])), tf.tile(windows[:, :2], [1, 2]))

    def crop_slots(self, boxes: tf.Tensor, side: int) -> tf.Tensor:
        """Apply ROI align to `boxes` [batch, slots, 4], which gives [batch, slots, side, side, depth]."""
        crops = self._crop(tf.reshape(boxes, [-1, 4]), _image_of_each(boxes), side)
        return tf.reshape(crops, [*shape_of(boxes)[:2], side, side, crops.shape[-1]])

    def _crop(self, boxes: tf.Tensor, images: tf.Tensor, side: int, finest: bool | tf.Tensor = False) -> tf.Tensor:
        levels = self.table if self.fixed_shapes else self.maps
        return self.pooler.crop(boxes, images, self.metas, levels, (side, side), finest)

    def points_in(self, boxes: tf.Tensor, shares: tf.Tensor) -> tf.Tensor:
        """Convert positions within normalised `boxes` [N, 4] to pixels of the input, [N, K, (x, y)].

        `shares` [N, K, (x, y)] runs from 0 to 1 across each box.
        """
        inset = self.coordinates.inset
        near, far = tf.unstack(tf.reshape(boxes, [-1, 1, 2, 2]) * (tf.cast(self.size, tf.float32) - inset), 2, 2)
        return near[..., ::-1] - inset / 2 + shares * ((far - near)[..., ::-1] + inset)

    def to_image(self, points: tf.Tensor, rois: Rois) -> tf.Tensor:
        """In `predict`, move each ROI's points [N, K, (x, y)] from the input's pixels to those of the user's image."""
        frames = tf.reshape(tf.gather(self.frames, rois.images), [-1, 1, 4, 2])[..., ::-1]
        near, far, size, origin = tf.unstack(frames, 4, 2)
        half = self.coordinates.inset / 2
        return (points + half - near) * (size / (far - near)) - half + origin


@dataclass(frozen=True)
class Truth:
    """The labels of a batch, with G slots for each image's objects.

    Attributes:
        class_ids: int32 [batch, G], 0 on padding and negative on crowds.
        boxes: [batch, G, 4].
        batch: the whole batch, as the loader's `collate` returns it.
    """

    class_ids: tf.Tensor
    boxes: tf.Tensor
    batch: Mapping[str, tf.Tensor]

    def rows(self, rois: Rois) -> tf.Tensor:
        """Return the index [N] of each ROI's object among the batch * G slots."""
        return rois.images * tf.cast(shape_of(self.class_ids)[1], tf.int64) + rois.instance_ids

    def of(self, rois: Rois, name: str) -> tf.Tensor:
        """Return the label `name` [N, ...] of each ROI's object. `name` is one of a head's `labels`, or "boxes"."""
        known = {key[3:]: x for key, x in self.batch.items() if key.startswith("gt_") and key != "gt_masks"}
        if (values := (known | {"boxes": self.boxes}).get(name)) is None:
            raise ValueError(f"There is no label {name!r}, only {', '.join(known)}. List it in the head's `labels`.")
        return tf.gather(tf.reshape(values, [-1, *shape_of(values)[2:]]), self.rows(rois))


class Proposals(NamedTuple):
    """The RPN's boxes in training.

    Attributes:
        boxes: [batch, N, 4], padded with zeros.
        ids: [batch, N], the anchor that each came from, or else a number past the last anchor.
        with_gradient: takes some of `boxes` and their `ids`, and gives them the gradient that they have in
            matterport's graph, where the box loss reaches the RPN through its targets.
    """

    boxes: tf.Tensor
    ids: tf.Tensor
    with_gradient: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] = lambda boxes, ids: boxes
