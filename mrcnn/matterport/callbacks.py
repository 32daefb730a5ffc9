"""Keras callbacks for `MaskRCNN.train`."""

import copy
from typing import Any

import keras
import numpy as np

from mrcnn.loader.example import load_image_gt
from mrcnn.matterport.mask_rcnn import MaskRCNN
from mrcnn.network.variables import copy_weights, flat_variables
from mrcnn.structures.matching import compute_ap


class MeanAveragePrecisionCallback(keras.callbacks.Callback):
    """Every few epochs, log "val_mean_average_precision": the mean over images of `compute_ap` at IoU 0.5.

    Args:
        inference_model: the same network in inference mode. It is given the weights of `train_model`.
        dataset: the images to score. An image without objects has no AP, and crowds do not count.
        calculate_map_at_every_X_epoch: also spelled `calculate_at_every_X_epoch`.
        dataset_limit: score only this many images, the same ones each time.
    """

    def __init__(
        self,
        train_model: MaskRCNN,
        inference_model: MaskRCNN,
        dataset: Any,
        calculate_map_at_every_X_epoch: int = 5,
        dataset_limit: int | None = None,
        verbose: int = 1,
        *,
        calculate_at_every_X_epoch: int | None = None,
    ) -> None:
        super().__init__()
        self.train_model, self.inference_model, self.dataset = train_model, inference_model, dataset
        self.interval = calculate_at_every_X_epoch or calculate_map_at_every_X_epoch
        self.image_ids = np.random.default_rng(0).permutation(dataset.image_ids)[:dataset_limit]
        self.verbose = verbose
        if (train_model.mode, inference_model.mode) != ("training", "inference"):
            raise ValueError(
                f"Expected a training model and then an inference model, received the modes {train_model.mode!r} and "
                f"{inference_model.mode!r}. Build the second with mode='inference'."
            )
        if not isinstance(self.interval, int | np.integer) or self.interval < 1:
            raise ValueError(f"Expected 1 or more epochs between calculations, received {self.interval!r}.")
        if not inference_model.config.USE_MASKS:
            raise ValueError("This callback scores masks, and USE_MASKS is False. Call mrcnn.model.evaluate instead.")
        # These are refused now, rather than after hours of training.
        if inference_model.config.IMAGE_RESIZE_MODE == "crop":
            raise ValueError("The inference model has IMAGE_RESIZE_MODE 'crop', which cannot detect. Use 'pad64'.")
        shapes = [{key: v.shape for key, v in flat_variables(x.inner_model).items()} for x in self._models()]
        if differing := [key for key in shapes[0] | shapes[1] if shapes[0].get(key) != shapes[1].get(key)]:
            raise ValueError(
                f"The two models differ in {len(differing)} weights, such as {differing[0]}. "
                "Derive the inference config from the training one."
            )

    def _models(self) -> tuple[MaskRCNN, MaskRCNN]:
        return self.train_model, self.inference_model

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        if (epoch + 1) % self.interval:
            return
        copy_weights(self.train_model.inner_model, self.inference_model.inner_model)
        scores = [score for score in map(self._score, self.image_ids) if score is not None]
        mean = float(np.mean(scores)) if scores else float("nan")
        if logs is not None:
            logs["val_mean_average_precision"] = mean
        if self.verbose:
            print(f"  mAP at IoU 0.5 after epoch {epoch + 1}, on {len(scores)} images: {mean:.4f}")

    def _score(self, image_id: int) -> float | None:
        config = self.inference_model.config
        if config.IMAGE_SCALE:  # Otherwise detection would scale the image a second time.
            config = copy.copy(config)
            config.IMAGE_SCALE = 1
        image, _, class_ids, boxes, masks = load_image_gt(self.dataset, config, image_id)
        if not (real := class_ids > 0).any():
            return None
        # An early epoch's model fills every slot, and `find` does not warn of that.
        found = self.inference_model.as_model().find([image])[0].to_dict()
        detected: list[Any] = [found[key] for key in ("rois", "class_ids", "scores", "masks")]
        return compute_ap(boxes[real], class_ids[real], masks[..., real], *detected)[0]
