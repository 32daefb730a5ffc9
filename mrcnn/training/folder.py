"""The folder of one run, and the names of its checkpoints."""

import os
import re
from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar, cast

from mrcnn.network.distribute.replicas import Replicas
from mrcnn.training import runs
from mrcnn.training.state import TrainingState

Value = TypeVar("Value")


class RunFolder:
    """A run's folder in `model_dir`, and how many epochs it has completed.

    Users may set `path` and `checkpoint_path`, which has the field {epoch}, to anything.
    """

    def __init__(self, model_dir: str, name: str) -> None:
        self.model_dir = model_dir
        self.choose(name)

    def choose(self, name: str, checkpoint: str | None = None) -> None:
        """Stand for a new run, or for the one that `checkpoint` belongs to if it lies in a run folder."""
        continued = runs.parse_checkpoint_path(checkpoint) if checkpoint else None
        stamp, self.epoch = continued or (runs.new_stamp(self.model_dir, name), 0)
        self._use(name, stamp)
        self._unclaimed = None if continued else (stamp, self.checkpoint_path)
        self.last_good_checkpoint: str | None = None

    def _use(self, name: str, stamp: str) -> None:
        self.path = os.path.join(self.model_dir, name + stamp)
        self.checkpoint_path = os.path.join(self.path, f"mask_rcnn_{name}_{{epoch:04d}}.h5")

    def claim(self, name: str, replicas: Replicas) -> None:
        """Give a new run a folder of its own, the same on every machine. Paths that the user has set stay."""
        unclaimed, self._unclaimed = self._unclaimed, None
        stamp = "0T0"
        is_new = unclaimed and (unclaimed[1], os.path.dirname(unclaimed[1])) == (self.checkpoint_path, self.path)
        if unclaimed and is_new and replicas.is_chief:
            stamp = runs.claim_stamp(self.model_dir, name, unclaimed[0])
        day, minute = replicas.from_chief([int(part) for part in stamp.split("T")])
        if is_new and day:
            self._use(name, f"{day:08.0f}T{minute:04.0f}")

    def checkpoint_for(self, epoch: int) -> str:
        """`checkpoint_path` with the epoch filled in. Other braces in it are part of a folder's name."""
        return re.sub(r"\{epoch(:[^}]*)?\}", lambda field: field[0].format(epoch=epoch), self.checkpoint_path)


class HasRunFolder(Protocol):
    run_folder: RunFolder


class OfRunFolder(Generic[Value]):
    """An attribute of a model that its `run_folder` holds, under `name`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, model: HasRunFolder | None, _: type | None = None) -> Value:
        return cast(Value, self) if model is None else getattr(model.run_folder, self.name)

    def __set__(self, model: HasRunFolder, value: Value) -> None:
        if "run_folder" not in vars(model):  # a subclass's constructor may do without ours
            model.run_folder = RunFolder("logs", "model")
        setattr(model.run_folder, self.name, value)


class Saving(NamedTuple):
    """How a Trainer stores its run. `claim` and `checkpoint_for` do what the folder's own do, or a user's variants."""

    folder: RunFolder
    claim: Callable[[], None]
    checkpoint_for: Callable[[int], str]
    write: Callable[[str, TrainingState], None]  # the model's weights and the state, to a path
