"""Mask R-CNN's forward pass, which trains, detects and is exported."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.loader.outlines import HAS_MASK
from mrcnn.network.fast import fusion
from mrcnn.network.fast.folding import fold_batch_norms
from mrcnn.network.heads.box import BoxStage
from mrcnn.network.ops.detections import revised
from mrcnn.network.ops.losses import Loss
from mrcnn.network.ops.tensors import unpack_slots
from mrcnn.network.parts import Part, RoiHead
from mrcnn.network.pyramid import Pyramid
from mrcnn.network.rpn import RPN
from mrcnn.network.structures import Features, Rois, Truth

# A head's outputs cannot have these names, since results have keys and attributes of their own under them.
_TAKEN_NAMES = (
    *("rois", "boxes", "class_ids", "scores", "names", "class_names", "keypoint_layout"),
    *("image", "path", "page", "capped", "outputs", "plot", "save", "to_dict", "measure", "label_image"),
    *("stack", "patches", "mask_source", "track_ids", "size_warning", "image_name", "frame_time"),
)


@dataclass(eq=False)
class RCNN:
    """Backbone and neck, then region proposals, then the box stage, and then any heads on the boxes.

    Attributes:
        config: the settings that all parts read.
        heads: the mask head first, if there is one.
        target: "cpu", "gpu" or "portable". It chooses among forms of the same arithmetic.
    """

    config: Config
    pyramid: Pyramid
    rpn: RPN
    box_stage: BoxStage
    heads: Sequence[RoiHead]
    target: str

    def losses(self, batch: Mapping[str, tf.Tensor], training: bool) -> dict[str, Loss]:
        """Return the losses of one replica's `batch`: the result of the loader's `collate`, plus "anchors" [A, 4]."""
        with self.fused_layers(training):
            images = tf.cast(batch["images"], tf.float32) - np.asarray(self.config.MEAN_PIXEL, np.float32)
            features = self.features(images, batch["metas"], batch["anchors"], training)
            truth = Truth(
                batch["gt_class_ids"], features.coordinates.normalise(batch["gt_boxes"], features.size), batch
            )

            proposals, losses = self.rpn.losses(features, truth)
            positives, box_losses = self.box_stage.losses(features, proposals, truth)
            losses |= box_losses
            for head in self.heads:
                is_mask_head = self.config.USE_MASKS and head is self.heads[0]
                losses |= head.losses(features, _with_masks(positives, truth) if is_mask_head else positives, truth)

        if set(losses) != set(self.loss_names) or not all(isinstance(loss, Loss) for loss in losses.values()):
            found = {name: type(loss).__name__ for name, loss in losses.items()}
            raise ValueError(f"Expected a Loss, as from Loss.over, for each of {self.loss_names}, received {found}.")
        return {name: losses[name] for name in self.loss_names}

    def predict(
        self, images: tf.Tensor, metas: tf.Tensor, anchors: tf.Tensor, frames: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """Find the objects in `images` [batch, H, W, C], from which the mean is subtracted. See Features for the rest.

        Returns "detections" [batch, DETECTION_MAX_INSTANCES, (y1, x1, y2, x2, class id, score)], normalised, and the
        heads' outputs as [batch, DETECTION_MAX_INSTANCES, ...]. A slot whose class id is 0 is empty.
        """
        with self.fused_layers(training=False, detecting=True):
            features = self.features(images, metas, anchors, False, frames)

            proposals = self.rpn.predict(features)
            return self.with_heads(features, self.box_stage.predict(features, proposals))

    def features(
        self, images: tf.Tensor, metas: tf.Tensor, anchors: tf.Tensor, training: bool, frames: tf.Tensor | None = None
    ) -> Features:
        """Run the backbone and the neck. Call this within `fused_layers`."""
        return self.pyramid(images, metas, anchors, training, self.target == "gpu", frames)

    def with_heads(self, features: Features, detections: tf.Tensor) -> dict[str, tf.Tensor]:
        """Add the heads' outputs to the box stage's `detections` [batch, slots, 6]. Call this within `fused_layers`."""
        outputs = {"detections": detections}
        for head in self.heads:
            boxes, class_ids = outputs["detections"][..., :4], tf.cast(outputs["detections"][..., 4], tf.int64)
            found = Rois.from_slots(boxes, class_ids, tf.zeros_like(class_ids), features.fixed_shapes)
            for name, values in head.predict(features, found).items():
                if name in (*outputs, *_TAKEN_NAMES):
                    raise ValueError(f"{type(head).__name__}'s output {name!r} is taken. Give it another name.")
                outputs[name] = unpack_slots(values, class_ids > 0, features.fixed_shapes)
            outputs = revised(outputs, self.config)
        return outputs

    @property
    def all_parts(self) -> list[Part]:
        return [self.pyramid.neck, self.rpn, self.box_stage, *self.heads]

    @property
    def loss_names(self) -> list[str]:
        return [name for part in self.all_parts for name in part.loss_names]

    @property
    def labels(self) -> dict[str, tf.TensorSpec]:
        """The heads' own ground truth, which the Dataset has to give."""
        return {name: spec for head in self.heads for name, spec in head.labels.items()}

    def fused_layers(self, training: bool, detecting: bool = False) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the layers take `target`'s quicker forms.

        This reads the weights, so call it under the gradient tape.
        """
        side = int(self.config.IMAGE_SHAPE[0] or 1024)
        pairs = [pair for pair in self.pyramid.foldable() if not pair.norm.uses_batch(training)]
        plain = fusion.Fusion(self.target, side, {}, detecting=detecting)
        if detecting and self.target == "cpu" and self.config.PRECISION == "float32":
            norms = frozenset(id(pair.norm) for pair in pairs)
            return fusion.using(plain._replace(cpu_detection=fusion.CpuDetection(norms, [])))
        pairs += [x for part in self.all_parts for x in part.foldable(self.target) if not x.norm.uses_batch(training)]
        with fusion.using(plain):
            folded = fold_batch_norms(pairs, self.target)
        return fusion.using(plain._replace(folded=folded))


def _with_masks(rois: Rois, truth: Truth) -> Rois:
    """Leave out the ROIs of objects that have only a box, and no outline that can be trusted."""
    return rois.where(truth.of(rois, HAS_MASK)) if f"gt_{HAS_MASK}" in truth.batch else rois
