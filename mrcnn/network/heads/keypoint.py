"""The keypoint head, its losses, and reading points off its heatmaps.

A heatmap's cells tile its ROI. Points are [..., K, (x, y, visibility)] in pixels of the molded image.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from mrcnn.config import KEYPOINT_LOSS, VISIBILITY_LOSS, Config
from mrcnn.conventions import conventions_of
from mrcnn.network.layers.roi import RoiConv, RoiHeatmaps
from mrcnn.network.ops.coordinates import coordinates_for
from mrcnn.network.ops.losses import Loss
from mrcnn.network.parts import RoiHead, register_part
from mrcnn.network.structures import Features, Rois, Truth

# A point's score is the probability within this many cells of it.
_SCORE_REACH = 2.5
# A point counts as present up to this share of a side outside its object's box, since many lie on the outline.
_VISIBILITY_MARGIN = 0.1


@register_part("keypoint")
class KeypointHead(RoiHead):
    """Predicts a heatmap of side 4 * KEYPOINT_POOL_SIZE for each keypoint, and optionally its visibility."""

    loss_names: Sequence[str] = (KEYPOINT_LOSS,)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.inset, self.side = coordinates_for(conventions_of(config)).inset, 4 * config.KEYPOINT_POOL_SIZE
        self.layers = [
            RoiConv(config.KEYPOINT_HEAD_WIDTH, 3, "relu", initializer="he_normal", name=f"mrcnn_keypoint_conv{number}")
            for number in range(1, config.KEYPOINT_HEAD_DEPTH + 1)
        ]
        self.layers.append(RoiHeatmaps(config.NUM_KEYPOINTS, dtype="float32", name="mrcnn_keypoint"))
        self.evidence: RoiConv | None = None
        if config.KEYPOINT_VISIBILITY:
            self.loss_names = (*self.loss_names, VISIBILITY_LOSS)
            # The weights start at zero, so that adding this layer to a trained head does not disturb the layers before
            # it.
            self.evidence = RoiConv(
                config.NUM_KEYPOINTS, 3, initializer="zeros", dtype="float32", name="mrcnn_keypoint_visibility"
            )

    def losses(self, features: Features, rois: Rois, truth: Truth) -> dict[str, Loss]:
        # Only ROIs with a point to learn from go through the layers.
        points = truth.of(rois, "keypoints")
        useful = self.targets(rois.boxes, points, features.size)[1] if self.evidence is None else points[..., 2] > 0
        rois = rois.where(tf.reduce_any(useful, -1))
        maps = self.maps(features.crop(rois, self.config.KEYPOINT_POOL_SIZE))
        objects = truth.of(rois, "boxes"), truth.of(rois, "keypoints")
        return self.losses_of(maps, rois.boxes, rois.real, objects, features.size)

    def losses_of(
        self, maps: Sequence[tf.Tensor], rois: tf.Tensor, real: tf.Tensor, objects: Sequence[tf.Tensor], size: tf.Tensor
    ) -> dict[str, Loss]:
        """Return the losses of the heatmaps `maps` of normalised `rois` [..., 4].

        Only ROIs that are `real` [...] count. `objects` holds the box and the keypoints of each ROI's object.
        """
        boxes, points = objects
        cells, counted = self.targets(rois, points, size)
        losses = {KEYPOINT_LOSS: keypoint_loss(cells, counted & tf.expand_dims(real, -1), maps[0])}
        if self.evidence is not None:
            labelled = points[..., 2] > 0
            # This uses the object's box. ROIs fit less well than detections, and would teach the head to doubt points
            # near the edge.
            near = tf.reduce_all(tf.abs(self._places(boxes, points, size) - 0.5) <= 0.5 + _VISIBILITY_MARGIN, -1)
            there = tf.reshape(tf.cast(labelled & near, tf.float32), [-1, points.shape[-2]])
            errors = tf.nn.sigmoid_cross_entropy_with_logits(there, visibility_logits(*maps))
            # An object without any point was skipped in labelling, which says nothing about its points' visibility.
            losses[VISIBILITY_LOSS] = Loss.over(errors, tf.reshape(real & tf.reduce_any(labelled, -1), [-1]))
        return losses

    def predict(self, features: Features, rois: Rois) -> dict[str, tf.Tensor]:
        config = self.config
        maps = self.maps(features.crop(rois, config.KEYPOINT_POOL_SIZE))
        places, scores = tf.split(self.locate(maps[0], rois.boxes, features.size), [2, 1], -1)
        outputs, present = {"keypoint_scores": scores[..., 0]}, tf.ones_like(scores[..., 0])
        if self.evidence is not None:
            outputs["keypoint_visibility"] = visibility = tf.sigmoid(visibility_logits(*maps))
            present = tf.cast(visibility >= config.KEYPOINT_MIN_VISIBILITY, tf.float32)
        if config.KEYPOINT_CLASSES is not None:
            by_class = np.isin(np.arange(config.NUM_CLASSES), config.KEYPOINT_CLASSES).astype(np.float32)
            has_points = tf.gather(by_class[:, None], rois.class_ids)
            outputs, present = {name: x * has_points for name, x in outputs.items()}, present * has_points
        return {"keypoints": tf.concat([features.to_image(places, rois), present[..., None]], -1), **outputs}

    def logits(self, crops: tf.Tensor) -> tf.Tensor:
        """Return the heatmaps' logits [..., side, side, K]."""
        return self.layers[-1](self._hidden(crops))

    def maps(self, crops: tf.Tensor) -> list[tf.Tensor]:
        """Return a list of `logits` and, with KEYPOINT_VISIBILITY, each point's visibility logit in each crop cell."""
        if self.evidence is None:
            return [self.logits(crops)]
        if type(self).logits is not KeypointHead.logits:  # a subclass's hidden layers are out of reach
            return [self.logits(crops), self.evidence(crops)]
        hidden = self._hidden(crops)
        return [self.layers[-1](hidden), self.evidence(hidden)]

    def _hidden(self, crops: tf.Tensor) -> tf.Tensor:
        for layer in self.layers[:-1]:
            crops = layer(crops)
        return crops

    def _extent(self, rois: tf.Tensor, size: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the top left corner (y, x) and the size of normalised `rois`, in pixels of the molded image."""
        span = tf.cast(size, tf.float32) - self.inset
        return rois[..., :2] * span - self.inset / 2, (rois[..., 2:] - rois[..., :2]) * span + self.inset

    def _places(self, rois: tf.Tensor, points: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
        """Return each point's position [..., K, (y, x)] relative to its ROI, which runs from 0 to 1."""
        corner, sides = self._extent(tf.stop_gradient(rois), size)
        return tf.math.divide_no_nan(points[..., 1::-1] - corner[..., None, :], sides[..., None, :])

    def targets(self, rois: tf.Tensor, points: tf.Tensor, size: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return each point's heatmap cell [..., K] in `rois` [..., 4], and whether it is labelled and inside."""
        places = self._places(rois, points, size)
        counted = (points[..., 2] > 0) & tf.reduce_all((places >= 0) & (places <= 1), -1)
        cells = tf.minimum(tf.cast(tf.where(counted[..., None], places, 0.0) * self.side, tf.int64), self.side - 1)
        return cells[..., 0] * self.side + cells[..., 1], counted

    def locate(self, logits: tf.Tensor, rois: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
        """Return [N, K, (x, y, score)]: the peak of each heatmap, after bicubic enlargement to its ROI's pixels."""
        corners, sides = self._extent(rois, size)
        sides = tf.maximum(sides, 1)
        grids = tf.cast(tf.maximum(tf.math.ceil(sides), self.side if self.inset else 1), tf.int32)
        maps = tf.transpose(logits, [0, 3, 1, 2])
        peaks = tf.map_fn(lambda x: _peaks(*x), (maps, grids), fn_output_signature=tf.float32, parallel_iterations=1)
        peaks = tf.reshape(peaks, [-1, logits.shape[-1], 2])
        distances = tf.abs(tf.range(self.side, dtype=tf.float32) + 0.5 - peaks[..., None] * self.side)
        near = tf.cast(distances <= _SCORE_REACH, tf.float32)
        shares = tf.reshape(tf.nn.softmax(tf.reshape(maps, [-1, self.side**2])), tf.shape(maps))
        scores = tf.reduce_sum(shares * near[:, :, 0, :, None] * near[:, :, 1, None], [2, 3])
        y, x = tf.unstack(corners[:, None] + peaks * sides[:, None], 2, -1)
        return tf.stack([x, y, scores], -1)


def _cubic_weights(count: tf.Tensor, side: int) -> tf.Tensor:
    """Return the matrix [count, side] that enlarges `side` values to `count` bicubically, like PyTorch and OpenCV."""
    places = (tf.cast(tf.range(count), tf.float32) + 0.5) * (side / tf.cast(count, tf.float32)) - 0.5
    taps = tf.range(-2, side + 2)
    gap = tf.abs(places[:, None] - tf.cast(taps, tf.float32))
    weights = tf.where(
        gap <= 1, (1.25 * gap - 2.25) * gap**2 + 1, -0.75 * (gap - 1) * tf.square(tf.minimum(gap, 2) - 2)
    )
    return tf.matmul(weights, tf.one_hot(tf.clip_by_value(taps, 0, side - 1), side))


def _peaks(maps: tf.Tensor, grid: tf.Tensor) -> tf.Tensor:
    """Return the peaks [K, (y, x)], from 0 to 1, of maps [K, side, side] resampled to `grid` (rows, columns)."""
    down, across = (_cubic_weights(grid[axis], maps.shape[-1]) for axis in (0, 1))
    enlarged = tf.matmul(tf.matmul(down, maps), across, transpose_b=True)
    best = tf.argmax(tf.reshape(enlarged, [maps.shape[0], -1]), 1, tf.int32)
    return (tf.cast(tf.stack([best // grid[1], best % grid[1]], 1), tf.float32) + 0.5) / tf.cast(grid, tf.float32)


def visibility_logits(heatmaps: tf.Tensor, evidence: tf.Tensor) -> tf.Tensor:
    """Return logits [ROIs, K]: each point's `evidence` [..., side / 4, side / 4, K], weighted by its heatmap."""
    side, count = heatmaps.shape[-2:]
    # No gradient reaches the heatmaps, which would otherwise move their peaks to where the evidence suits them.
    shares = tf.nn.softmax(tf.reshape(tf.stop_gradient(heatmaps), [-1, side * side, count]), 1)
    shares = 16 * tf.nn.avg_pool2d(tf.reshape(shares, [-1, side, side, count]), 4, 4, "VALID")
    return tf.reduce_sum(shares * tf.reshape(evidence, [-1, side // 4, side // 4, count]), [1, 2])


def keypoint_loss(cells: tf.Tensor, counted: tf.Tensor, logits: tf.Tensor) -> Loss:
    """Return softmax cross-entropy over the cells of `logits` [..., side, side, K], for `counted` points [..., K]."""
    count, cell_count = logits.shape[-1], logits.shape[-2] * logits.shape[-3]
    rows = tf.reshape(tf.transpose(tf.reshape(logits, [-1, cell_count, count]), [0, 2, 1]), [-1, cell_count])
    errors = -tf.gather(tf.nn.log_softmax(rows), tf.reshape(cells, [-1]), batch_dims=1)
    counted = tf.reshape(counted, [-1])
    return Loss(tf.reduce_sum(tf.where(counted, errors, 0.0)), tf.reduce_sum(tf.cast(counted, tf.float32)))
