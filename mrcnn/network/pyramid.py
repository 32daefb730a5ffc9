"""The backbone and the neck: from images to the feature maps that all other parts read."""

import keras
import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.conventions import conventions_of
from mrcnn.network.backbones import backbone_of, build_backbone
from mrcnn.network.backbones.alignment import align_stages
from mrcnn.network.fast.folding import Foldable
from mrcnn.network.fpn import FPN
from mrcnn.network.layers.convolution import Conv2D
from mrcnn.network.ops.coordinates import coordinates_for
from mrcnn.network.ops.roi_align import pooler_for
from mrcnn.network.structures import Features
from mrcnn.network.variables import leaf_layers
from mrcnn.structures.anchors import normalised_anchors


class Pyramid:
    """The backbone and the neck.

    `model` is a Keras model from the symbolic `image`, through the backbone's `stages`, to the `levels` P2 to P6.
    """

    def __init__(self, config: Config, neck: FPN) -> None:
        self.config, self.neck, conventions = config, neck, conventions_of(config)
        self.coordinates, self.pooler = coordinates_for(conventions), pooler_for(conventions)
        self.image = keras.Input((None, None, int(config.IMAGE_SHAPE[2])), name="input_image")
        self.stages, maps = build_backbone(self.image, config)
        aligned, self._smallest_side = align_stages(self.image, maps, config, backbone_of(config).exact)
        self.levels = list(neck.levels(aligned))
        if [level.shape[-1] for level in self.levels] != [config.TOP_DOWN_PYRAMID_SIZE] * 5:
            raise ValueError(
                f"Expected {type(neck).__name__}.levels to give P2 to P6 with TOP_DOWN_PYRAMID_SIZE = "
                f"{config.TOP_DOWN_PYRAMID_SIZE} channels each, received {[tuple(x.shape) for x in self.levels]}."
            )
        self.model = keras.Model(self.image, self.levels, name="pyramid")

    def __call__(
        self,
        images: tf.Tensor,
        metas: tf.Tensor,
        anchors: tf.Tensor,
        training: bool,
        fixed_shapes: bool = False,
        frames: tf.Tensor | None = None,
    ) -> Features:
        maps, size = self.model(images, training=training), tf.shape(images)[1:3]
        rules = self.coordinates, self.pooler
        return Features(images, maps, size, metas, anchors, training, fixed_shapes, *rules, frames)

    def foldable(self) -> list[Foldable]:
        return [pair for layer in leaf_layers(self.model) if isinstance(layer, Conv2D) and (pair := layer.foldable())]

    def anchors(self, size: tuple[int, int]) -> np.ndarray:
        """Return normalised anchors [A, 4] for molded images of `size` (height, width)."""
        if min(size) < self._smallest_side:
            raise ValueError(
                f"The backbone needs sides of {self._smallest_side} pixels or more, and an image is {size[0]} x "
                f"{size[1]} after resizing. Raise IMAGE_MIN_DIM, or use IMAGE_RESIZE_MODE = 'square'."
            )
        return normalised_anchors(self.config, size)
