"""The description of a backbone, and the stage to which each of its layers belongs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mrcnn.config import default_mean_pixel
from mrcnn.network.layers.convolution import Rescaling
from mrcnn.network.variables import leaf_layers


@dataclass(frozen=True)
class Backbone:
    """A backbone for `register_backbone`.

    Attributes:
        features: takes the symbolic image and `train_bn=`, and returns C2 to C5, or C1 to C5. A layer belongs to the
            first stage that depends on it. That decides which layers "3+", "4+" and "5+" train.
        mean, std: the network is given (pixel - mean) / std, for RGB from 0 to 255. By default, pixel - MEAN_PIXEL.
        imagenet: what `load_weights` takes for its pretrained weights, or a function that returns their path.
        exact: whether the maps are exactly the image's size divided by 4, 8, 16 and 32, and need not be measured.
        adapter: takes the scaled image and the four stages, and returns the C2 to C5 that the neck is given. The
            stages may then have any strides. Name its layers "fpn_...", so that they train with the heads.
    """

    features: Callable[..., Sequence[Any]]
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] = 1.0
    imagenet: str | Callable[[], str] | None = None
    exact: bool = False
    adapter: Callable[[tf.Tensor, Sequence[tf.Tensor]], Sequence[tf.Tensor]] | None = None

    def scale_input(self, image: Any) -> Any:
        """Convert `image`, which is pixel - MEAN_PIXEL, to (pixel - mean) / std.

        The conversion assumes the default MEAN_PIXEL. With another MEAN_PIXEL, the input is centred on that instead.
        """
        if self.mean is None and np.all(np.equal(self.std, 1)):
            return image
        channels, std = image.shape[-1], np.asarray(self.std, float)
        # Values for RGB do not fit another number of channels.
        std = std if std.size in (1, channels) else np.asarray(std.mean())
        known = self.mean is not None and np.size(self.mean) in (1, channels)
        offset = (default_mean_pixel(channels) - np.asarray(self.mean)) / std if known else np.zeros(())
        return Rescaling((1 / std).tolist(), offset.tolist(), name="input_scaling")(image)


def layers_from_stage(image: Any, stages: Sequence[Any], first: int) -> set[str]:
    """Return the names of the layers in stage C`first` and the later ones. `stages` are the tensors C2 to C5."""
    earlier, whole = (keras.Model(image, list(part)) for part in (stages[: first - 2], stages))
    names = {layer.name for layer in leaf_layers(whole)} - {layer.name for layer in leaf_layers(earlier)}
    for nested in earlier.layers:
        # A nested model that returns all the stages is split into stages in the same way.
        if isinstance(nested, keras.Model) and len(getattr(nested, "outputs", None) or ()) >= 4:
            names |= layers_from_stage(nested.inputs, nested.outputs[-4:], first)
    return names
