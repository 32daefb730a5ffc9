"""The compiled detection step, and the conversion of users' images for it."""

import functools
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.conventions import conventions_of
from mrcnn.distribute.replicas import Replicas
from mrcnn.geometry.image_meta import compose_image_meta, mold_image
from mrcnn.network.assembly import Network
from mrcnn.pipeline.contract import conform_image
from mrcnn.pipeline.placement import resize_for


class Predictor:
    """Runs Network.detect over the replicas. It is traced once for all sizes, and threads may share it."""

    def __init__(self, network: Network, replicas: Replicas) -> None:
        self.network, self.replicas = network, replicas
        self._anchors = functools.lru_cache(8)(self._placed_anchors)
        self._lock = threading.Lock()
        self._traced: Any = None

    def _placed_anchors(self, size: tuple[int, int]) -> list[tf.Tensor]:
        return self.replicas.place([self.network.anchors(size)] * self.replicas.count)

    def traced(self) -> Any:
        config = self.network.config
        shapes = [None, None, None, config.IMAGE_CHANNEL_COUNT], [None, config.IMAGE_META_SIZE], [None, 4]
        with self._lock:
            if self._traced is None:
                function = tf.function(lambda *args: self.replicas.run(self.network.detect, *args), autograph=False)
                specs = ([tf.TensorSpec(shape)] * self.replicas.count for shape in shapes)
                self._traced = function.get_concrete_function(*specs)
        return self._traced

    def __call__(self, images: Sequence[np.ndarray], metas: Sequence[np.ndarray]) -> list[dict[str, np.ndarray]]:
        """Network.detect's results for each of the molded `images`, which are of one size."""
        if not tf.executing_eagerly():
            # Web back ends wrap detect() in `with graph.as_default()`, which holds for their own thread only.
            with ThreadPoolExecutor(1) as elsewhere:
                return elsewhere.submit(self._predict, images, metas).result()
        return self._predict(images, metas)

    def _predict(self, images: Sequence[np.ndarray], metas: Sequence[np.ndarray]) -> list[dict[str, np.ndarray]]:
        # A replica with nothing to do repeats the first image: no convolution may see an empty batch.
        shares = np.array_split(np.arange(max(len(images), self.replicas.count)), self.replicas.count)
        anchors = self._anchors(images[0].shape[:2])
        arguments = (
            self.replicas.place([np.array([items[i % len(items)] for i in share], np.float32) for share in shares])
            for items in (images, metas)
        )
        by_replica = self.traced()(*arguments, anchors)
        joined = {name: np.concatenate([each[name] for each in by_replica]) for name in by_replica[0]}
        return [{name: values[index] for name, values in joined.items()} for index in range(len(images))]


def is_one_image(array: np.ndarray) -> bool:
    """Whether `array` is [H, W] or [H, W, up to 4 channels], and so not a stack of images."""
    return array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)


def mold_inputs(images: Sequence[Any], config: Config) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Molded images [N, H, W, C], metas [N, meta size] and pixel windows [N, 4]."""
    molded, metas, windows = [], [], []
    for index, image in enumerate(images):
        image = conform_image(image, config, f"image {index}")
        if image.dtype.kind == "f" and not np.isfinite(image).all():
            raise ValueError(f"Image {index} has NaN or infinite pixels. Replace them, as np.nan_to_num does.")
        unrounded = conventions_of(config).pytorch_resizing
        resized, window, scale, _, _ = resize_for(config, image.astype(np.float32) if unrounded else image)
        molded.append(mold_image(resized, config))
        metas.append(
            compose_image_meta(0, image.shape, resized.shape, window, scale, np.zeros(config.NUM_CLASSES, int))
        )
        windows.append(window)
    if len(sizes := {image.shape[:2] for image in molded}) != 1:
        raise ValueError(f"Expected images that resize to one size, received {sorted(sizes)}. Mold them one by one.")
    return np.stack(molded), np.stack(metas), np.stack(windows)
