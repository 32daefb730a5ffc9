"""The boundary under Model. An engine runs the network on molded images, and does nothing else."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from mrcnn.config import Config
from mrcnn.inference.counting import Rules
from mrcnn.inference.molding import Molded
from mrcnn.structures.image_meta import CAPPED
from mrcnn.weights.stored import Provenance


class Prediction(NamedTuple):
    """The network's outputs for one molded image. Every array has a row for each slot.

    Attributes:
        detections: [slots, (y1, x1, y2, x2, class id, score)] with normalised boxes. An empty slot has class id 0.
        masks: the probabilities [slots, h, w] for each detection's own class, or None without a mask head.
        others: the outputs of further heads, such as "keypoints".
        capped: whether a limit on detections or proposals may have left objects out.
    """

    detections: np.ndarray
    masks: np.ndarray | None
    others: dict[str, np.ndarray]
    capped: bool


def prediction_of(outputs: dict[str, np.ndarray]) -> Prediction:
    """Sort the network's outputs for one image."""
    # Without rules, an image is capped if it filled every slot, even with empty boxes.
    capped = bool(outputs.pop(CAPPED, outputs["detections"][-1, 4] > 0))
    return Prediction(outputs.pop("detections"), outputs.pop("masks", None), outputs, capped)


def network_inputs(batch: Sequence[Molded]) -> dict[str, np.ndarray]:
    """Return the network's inputs that describe a `batch` of images of one size."""
    rows = zip(*((each.image, each.meta, each.frame) for each in batch), strict=True)
    return {name: np.array(x, np.float32) for name, x in zip(("images", "metas", "frames"), rows, strict=True)}


def thresholds(config: Config, rules: Rules | None) -> dict[str, np.ndarray]:
    """Return the network's inputs that are no part of an image."""
    return {
        "min_score": np.array(config.DETECTION_MIN_CONFIDENCE or 0, np.float32),
        "every_class": np.array(config.DETECTION_CLASSES != "best"),
        "room_score": np.array(rules.min_score if rules else 0, np.float32),
    }


class Engine(Protocol):
    """A network with its weights. Several threads may use one engine at the same time."""

    @property
    def config(self) -> Config:
        """The settings that the network was built with. Later changes to the Model's config do not reach them."""

    @property
    def provenance(self) -> Provenance | None:
        """How the weights were trained, if that is known."""

    @property
    def concurrency(self) -> int:
        """How many threads, each preparing and searching one image after another, keep the devices busy."""

    @property
    def is_tuned_for_each_size(self) -> bool:
        """Whether the first image of each molded size takes much longer than later ones."""

    @property
    def memory_errors(self) -> tuple[type[Exception], ...]:
        """The exceptions that mean that an image needs more memory than there is."""

    def with_threshold(self, config: Config) -> "Engine":
        """Return an engine on the same network, with the DETECTION_MIN_CONFIDENCE and DETECTION_CLASSES of `config`."""

    def run(self, images: Sequence[Molded], rules: Rules | None) -> list[Prediction]:
        """Run the network on `images`, which may differ in size. `rules` say which limits may be exceeded."""
