"""The compiled detection step, and the conversion of users' images for it."""

import functools
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.inference.counting import Rules
from mrcnn.loader.contract import check_finite, conform_image
from mrcnn.loader.placement import resizer_for
from mrcnn.network.crowds import CROWDED
from mrcnn.network.distribute.replicas import Replicas
from mrcnn.network.rcnn import RCNN
from mrcnn.structures.image_meta import compose_image_meta, mold_image


class Predictor:
    """Runs RCNN.predict over the replicas. It is traced once for all sizes, and threads may share it.

    With `rules`, a crowded image is searched again by a second function, which is traced when the first one comes.
    """

    def __init__(self, network: RCNN, replicas: Replicas, rules: Rules | None = None) -> None:
        self.network, self.replicas, self.rules = network, replicas, rules
        self._anchors = functools.lru_cache(8 * replicas.count)(self._placed_anchors)
        self._lock = threading.Lock()
        self._traced: dict[bool, Any] = {}

    def _placed_anchors(self, size: tuple[int, int], device: str) -> tf.Tensor:
        with tf.device(device):
            return tf.convert_to_tensor(self.network.pyramid.anchors(size))

    def traced(self, crowded: bool = False) -> Any:
        config, batch = self.network.config, 1 if crowded else None
        shapes = [batch, None, None, config.IMAGE_CHANNEL_COUNT], [batch, config.IMAGE_META_SIZE], [None, 4], [batch, 8]
        predict = self.network.predict
        if self.rules:
            predict = functools.partial(self.rules.predict, self.network, crowded=crowded)
        with self._lock:
            if crowded not in self._traced:
                function = tf.function(lambda *args: self.replicas.run(predict, *args), autograph=False)
                specs = ([tf.TensorSpec(shape)] * self.replicas.count for shape in shapes)
                self._traced[crowded] = function.get_concrete_function(*specs)
        return self._traced[crowded]

    def __call__(
        self, images: Sequence[np.ndarray], metas: Sequence[np.ndarray], frames: Sequence[np.ndarray]
    ) -> list[dict[str, np.ndarray]]:
        """RCNN.predict's results for each of the molded `images`."""
        if not tf.executing_eagerly():
            # Web back ends wrap detect() in `with graph.as_default()`, which holds for their own thread only.
            with ThreadPoolExecutor(1) as elsewhere:
                return elsewhere.submit(self._predict, images, metas, frames).result()
        return self._predict(images, metas, frames)

    def _predict(
        self, images: Sequence[np.ndarray], metas: Sequence[np.ndarray], frames: Sequence[np.ndarray]
    ) -> list[dict[str, np.ndarray]]:
        by_size = defaultdict(list)
        for index, image in enumerate(images):
            by_size[image.shape].append(index)
        # A replica's images are of one size, which need not be the other replicas'.
        each = -(-len(images) // self.replicas.count)
        shares = [group[i : i + each] for group in by_size.values() for i in range(0, len(group), each)]
        results = self._run(shares, (images, metas, frames), crowded=False)
        alone = [[index] for index, outputs in results.items() if outputs.pop(CROWDED, False)]
        results |= self._run(alone, (images, metas, frames), crowded=True)
        return [results[index] for index in range(len(images))]

    def _run(
        self, shares: list[list[int]], inputs: Sequence[Sequence[np.ndarray]], crowded: bool
    ) -> dict[int, dict[str, np.ndarray]]:
        """Give each of `shares`, which index the images, metas and frames in `inputs`, to one replica."""
        count, images, results = self.replicas.count, inputs[0], dict[int, dict[str, np.ndarray]]()
        for turn in (shares[i : i + count] for i in range(0, len(shares), count)):
            # A replica with nothing to do repeats an image: no convolution may see an empty batch.
            filled = turn + [turn[0][:1]] * (count - len(turn))
            pixels, facts, places = (
                self.replicas.place([np.array([items[i] for i in share], np.float32) for share in filled])
                for items in inputs
            )
            anchors = map(self._anchors, (images[share[0]].shape[:2] for share in filled), self.replicas.devices)
            for share, outputs in zip(turn, self.traced(crowded)(pixels, facts, list(anchors), places), strict=False):
                arrays = {name: values.numpy() for name, values in outputs.items()}
                results |= {i: {name: x[row] for name, x in arrays.items()} for row, i in enumerate(share)}
        return results


def is_one_image(array: np.ndarray, channels: int) -> bool:
    """Whether `array` is [H, W] or [H, W, up to 4 or the model's `channels`], and so not a stack of images."""
    return array.ndim == 2 or (array.ndim == 3 and (array.shape[2] <= 4 or array.shape[2] == channels))


def mold_inputs(images: Sequence[Any], config: Config) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Molded images [N, H, W, C], metas [N, meta size] and pixel windows [N, 4]."""
    resizer, molded, metas, windows = resizer_for(config), [], [], []
    for index, image in enumerate(images):
        name = f"image {index}" if len(images) > 1 else "the image"
        image = conform_image(image, config, name)
        check_finite(image, name)
        resized, window, scale, _, _ = resizer.resize(image.astype(np.float32) if resizer.keeps_fractions else image)
        molded.append(mold_image(resized, config))
        metas.append(
            compose_image_meta(0, image.shape, resized.shape, window, scale, np.zeros(config.NUM_CLASSES, int))
        )
        windows.append(window)
    if len(sizes := {image.shape[:2] for image in molded}) != 1:
        raise ValueError(f"Expected images that resize to one size, received {sorted(sizes)}. Mold them one by one.")
    return np.stack(molded), np.stack(metas), np.stack(windows)
