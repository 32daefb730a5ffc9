"""The exported graph: molding, the network, and what `Unmolder` does in NumPy."""

from collections.abc import Mapping

import tensorflow as tf

from mrcnn.config import Config
from mrcnn.conventions import conventions_of
from mrcnn.inference.counting import Rules
from mrcnn.inference.export.molding import anchors_for, mold
from mrcnn.network.ops.bilinear import blending
from mrcnn.network.ops.coordinates import coordinates_for
from mrcnn.network.ops.detections import repeats
from mrcnn.network.ops.tensors import parse_image_meta_graph
from mrcnn.structures.borders import BOX_REACH, BOX_SHARE, MASK_REACH
from mrcnn.structures.image_meta import CAPPED

Tensors = Mapping[str, tf.Tensor]


def _stretching(start: tf.Tensor, end: tf.Tensor, length: tf.Tensor, cells: int) -> tf.Tensor:
    """Return weights [length, cells] that spread a mask's cells from pixel `start` to `end`, fading at both ends."""
    pixels = tf.cast(tf.range(length), tf.float32)[:, None]
    places = (pixels - start + 0.5) * (cells / tf.maximum(end - start, 1)) - 0.5
    weights = tf.nn.relu(1 - tf.abs(places - tf.range(cells, dtype=tf.float32)))
    return weights * tf.cast((pixels >= start) & (pixels < end), tf.float32)


def _exact_stretching(start: tf.Tensor, end: tf.Tensor, length: tf.Tensor, cells: int) -> tf.Tensor:
    """Return weights like `_stretching`'s, but for a `start` and an `end` between pixels, and without the fading."""
    centres = tf.cast(tf.range(length), tf.float32) + 0.5
    inside = tf.cast((centres >= start) & (centres < end), tf.float32)
    return blending((centres - start) / tf.maximum(end - start, 1e-6), cells) * inside[:, None]


def _reaches(boxes: tf.Tensor, size: tf.Tensor, window: tf.Tensor) -> tf.Tensor:
    """Return float32 [N, 4] as `Borders._reaches` does, for pixel `boxes` in an image of `size` that fills `window`."""
    boxes, size, window = (tf.cast(x, tf.float32) for x in (boxes, size, window))
    pixel = tf.reduce_max(size) / tf.reduce_max(window[2:] - window[:2])
    reach = tf.maximum(BOX_REACH * pixel, BOX_SHARE * tf.tile(boxes[:, 2:] - boxes[:, :2], [1, 2]))
    return reach * tf.cast(tf.concat([boxes[:, :2], size - boxes[:, 2:]], 1) < reach, tf.float32)


def _to_the_borders(mask: tf.Tensor, reach: tf.Tensor) -> tf.Tensor:
    """Extend one bool mask [height, width] to the borders within its `reach` [4], as `Borders.masks` does."""
    # The converter to ONNX loses the shapes of what enters a branch.
    mask, reach = tf.ensure_shape(mask, [None, None]), tf.ensure_shape(reach, [4])
    for axis in (0, 1):
        last = tf.shape(mask)[axis] - 1
        places, is_set = tf.range(last + 1), tf.reduce_any(mask, 1 - axis)
        gaps = tf.stack([tf.reduce_min(tf.where(is_set, x, last + 1)) for x in (places, last - places)])
        gaps *= tf.cast((tf.cast(gaps, tf.float32) <= MASK_REACH * reach[axis::2]) & (gaps <= last), tf.int32)
        mask = tf.gather(mask, tf.minimum(tf.maximum(places, gaps[0]), last - gaps[1]), axis=axis)
    return mask


def _paste(masks: tf.Tensor, boxes: tf.Tensor, size: tf.Tensor, exact: bool, reaches: tf.Tensor | None) -> tf.Tensor:
    """Return bool [N, height, width] from probabilities [N, h, w] and pixel boxes. N must be 1 or more."""

    def paste(own: list[tf.Tensor]) -> tf.Tensor:
        mask, box, *reach = own
        stretching = _exact_stretching if exact else _stretching
        down, across = (stretching(box[i], box[i + 2], size[i], masks.shape[i + 1]) for i in (0, 1))
        # NumPy's resizing clips to the mask's own range, so a mask that is set everywhere fills its whole box.
        threshold = 0.5 if exact else tf.where(tf.reduce_min(mask) >= 0.5, 1e-3, 0.5)
        pasted = tf.matmul(tf.matmul(down, mask), across, transpose_b=True) >= threshold
        if not reach:
            return pasted
        # Extending takes longer than pasting, so only the masks that a border cuts go through it.
        return tf.cond(tf.reduce_max(reach[0]) > 0, lambda: _to_the_borders(pasted, reach[0]), lambda: pasted)

    # The masks are pasted one at a time, because all of them in float32 would take gigabytes.
    each = [masks, boxes] if reaches is None else [masks, boxes, reaches]
    return tf.map_fn(paste, each, fn_output_signature=tf.bool, parallel_iterations=1)


def molded_inputs(image: tf.Tensor, config: Config) -> Tensors:
    """Return the network's "images", "metas", "anchors" and "frames" for a uint8 image [H, W, C]."""
    molded = mold(image, config)
    frame = tf.cast(tf.concat([molded.window, tf.shape(image)[:2], [0, 0]], 0), tf.float32)
    anchors = anchors_for(tf.shape(molded.image)[:2], config)
    return {"images": molded.image[None], "metas": molded.meta[None], "anchors": anchors, "frames": frame[None]}


def drops_repeats(config: Config, rules: Rules | None) -> bool:
    """Whether an object may be found under two classes, which the masks are needed to tell."""
    return bool(rules and rules.tidy and config.NUM_CLASSES > 2)


def unmolded(config: Config, rules: Rules | None, masks: str | None, inputs: Tensors, found: Tensors) -> Tensors:
    """Return an export's outputs from what the network `found` in its `inputs`. `masks` is "full", "small" or None."""
    coordinates, frame = coordinates_for(conventions_of(config)), tf.cast(inputs["frames"][0], tf.int32)
    canvas = tf.cast(parse_image_meta_graph(inputs["metas"])["image_shape"][0, :2], tf.int32)
    pixel_window, size = frame[:4], frame[4:6]
    found = {name: values[0] for name, values in found.items() if name != CAPPED}
    detections, small_masks = found.pop("detections"), found.pop("masks", None)
    window = coordinates.normalise(pixel_window, canvas)
    within = (detections[:, :4] - tf.tile(window[:2], [2])) / tf.tile(window[2:] - window[:2], [2])
    boxes, extents = coordinates.to_pixels(within, size)
    kept = (detections[:, 4] > 0) & (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
    if drops_repeats(config, rules):
        kept &= ~repeats(detections, small_masks)
    rows = tf.where(kept)[:, 0]
    reaches = _reaches(boxes, size, pixel_window) if rules and rules.tidy else None
    if reaches is not None:
        boxes = tf.where(reaches > 0, tf.concat([[0, 0], size], 0), boxes)
    outputs = {"boxes": boxes, "class_ids": tf.cast(detections[:, 4], tf.int32), "scores": detections[:, 5], **found}
    if small_masks is not None and masks == "small":
        outputs["masks"] = small_masks
    outputs = {name: tf.gather(values, rows) for name, values in outputs.items()}
    if small_masks is not None and masks == "full":
        # A loop that never runs leaves its result without a height and a width.
        some = tf.pad(rows, [(0, 1)])[: tf.maximum(tf.size(rows), 1)]
        frames, exact = (tf.gather(small_masks, some), tf.gather(extents, some)), conventions_of(config).exact_pasting
        reaches = None if reaches is None else tf.gather(reaches, some)
        pasted = _paste(*(frames if exact else coordinates.pasting_frames(*frames)), size, exact, reaches)
        outputs["masks"] = pasted[: tf.size(rows)]
    return outputs
