"""Everything beyond the weights that a run needs in order to continue exactly."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mrcnn.loader.order import Cursor

FIRST_LOSS_SCALE = 2.0**15
STEPS_TO_DOUBLE_LOSS_SCALE = 2000
_ARRAYS = ("moments", "raw_weights", "whitening")


@dataclass
class OptimizerState:
    """An optimizer continues from this only if its `requested_rate`, `weights`, `rule` and `schedule` are the same."""

    requested_rate: float
    weights: dict[str, int]  # each trained weight's size
    rate: float  # the rate as callbacks have left it, before warm-up and decay
    rule: str  # a value of Config.OPTIMIZER
    schedule: str | None = None  # describes a Keras schedule
    first_step: int = 0  # the step of the run at which this optimizer started
    updates: int = 0  # this optimizer's steps, without the skipped ones
    loss_scale: float = FIRST_LOSS_SCALE  # used with mixed_float16 only
    steps_since_overflow: int = 0
    moments: list[dict[str, np.ndarray]] = field(default_factory=list)  # SGD's velocity, or Adam's means and squares
    # With EMA_DECAY the model holds the averaged weights, which have this checksum. The steps move the raw weights.
    average_checksum: int | None = None
    raw_weights: dict[str, np.ndarray] | None = None
    whitening: dict[str, np.ndarray] = field(default_factory=dict)  # with WHITENING, a square matrix for each kernel

    def continues(self, other: "OptimizerState") -> bool:
        return all(getattr(self, x) == getattr(other, x) for x in ("requested_rate", "weights", "rule", "schedule"))

    def to_stored(self) -> tuple[dict[str, Any], np.ndarray]:
        """Return a JSON object and one vector: the moments and any raw weights, in the order of `weights`.

        Any matrices for whitening come first in the vector, and the object lists their keys and sides.
        """
        values = {name: value for name, value in vars(self).items() if name not in _ARRAYS}
        sets = self.moments if self.raw_weights is None else [*self.moments, self.raw_weights]
        parts = [arrays[key].ravel() for arrays in sets for key in self.weights]
        if self.whitening:
            values["whitening"] = [(key, len(matrix)) for key, matrix in self.whitening.items()]
            parts[:0] = map(np.ravel, self.whitening.values())
        return values | {"weights": list(self.weights.items())}, np.concatenate([np.zeros(0, np.float32), *parts])

    @classmethod
    def from_stored(cls, values: dict[str, Any], vector: np.ndarray) -> "OptimizerState":
        state = cls(**{**values, "weights": dict(values["weights"]), "whitening": {}})
        for key, side in values.get("whitening", ()):
            state.whitening[key], vector = vector[: side * side].reshape(side, side), vector[side * side :]
        # Format 1 keeps Adam's count of updates at the end of the vector.
        if "updates" not in values and state.rule == "adam" and vector.size:
            state.updates, vector = int(vector[-1]), vector[:-1]
        ends = np.cumsum([*state.weights.values()])
        sets = vector.reshape(-1, ends[-1])
        state.moments = [dict(zip(state.weights, np.split(each, ends[:-1]), strict=True)) for each in sets]
        if state.average_checksum is not None:
            state.raw_weights = state.moments.pop()
        return state


@dataclass
class TrainingState:
    seed: int
    epoch: int  # epochs completed
    step: int  # steps since the start of the run
    cursor: Cursor  # the loader's place
    epoch_step: int = 0  # steps into an unfinished epoch
    epoch_losses: list[float] = field(default_factory=list)  # each loss's sum in this epoch, then the count
    last_logs: dict[str, float] = field(default_factory=dict)  # the mean losses of the last completed epoch
    optimizer: OptimizerState | None = None

    def to_stored(self) -> tuple[dict[str, Any], np.ndarray]:
        """Return a JSON object and the optimizer's vector. The stored key is spelt "optimiser"."""
        optimizer, vector = self.optimizer.to_stored() if self.optimizer else (None, np.zeros(0, np.float32))
        values = {name: value for name, value in vars(self).items() if name != "optimizer"}
        return values | {"optimiser": optimizer}, vector

    @classmethod
    def from_stored(cls, values: dict[str, Any], vector: np.ndarray) -> "TrainingState":
        values = dict(values)
        stored = values.pop("optimiser")
        return cls(**values, optimizer=OptimizerState.from_stored(stored, vector) if stored else None)
