"""RunFolder, which owns a run's name, lock, record, checkpoints and results. Importing this loads no TensorFlow."""

import contextlib
import datetime
import json
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mrcnn.evaluation.scoring import SCORE_FILES, show_latest, write_metrics
from mrcnn.io.files import PARTIAL_PREFIX, file_lock, write_json
from mrcnn.io.outputs.folder import SECONDS_TO_WAIT, OutputFolder
from mrcnn.training import runs
from mrcnn.training.results import BEST_FILE, CURVES_FILE, RESULT_FILE, Run, read_run, summary_of, write_run
from mrcnn.training.run_config import CONFIG_FILE, read_config, write_config
from mrcnn.training.run_record import RECORD_FILE, RunRecord, read_record, record_from_checkpoint, write_record
from mrcnn.training.state import TrainingState
from mrcnn.weights.h5 import copy_with_config, read_h5, read_settings, write_h5

if TYPE_CHECKING:
    from mrcnn.network.distribute.replicas import Replicas
    from mrcnn.network.model import NetworkModel

HISTORY_FILE, LOCK_FILE = "history.json", ".lock"
# A file marks a folder as taken, since scripts make the folder before training to put their own logs there.
_CLAIM_FILE = ".claimed"
_STAMP_FORMAT = "%Y%m%dT%H%M"
_SECONDS_TO_CHOOSE = 60

# One epoch in the history: its "epoch", from 1, and its losses and AP. A number that is not finite is None.
EpochLogs = dict[str, float | None]


class RunInUseError(RuntimeError):
    """Another process is writing to the run."""


class RunFolder:
    """The folder of one run in `model_dir`, and how far that run has come.

    `mrcnn.train` gets a locked folder from `open`. A MaskRCNN makes a RunFolder at once, and claims it when it trains.

    Attributes:
        path, checkpoint_path: the folder, and a pattern with the field {epoch}. Users may set both to anything.
        epoch: the number of completed epochs.
        state: what training needs to continue exactly, or None before the first step.
        last_good_checkpoint: the file that was last loaded or written.
        has_unsaved_steps: whether training has gone on since then.
        is_new: whether the run began in this process.
    """

    # The results are written through a manifest, so that no file of the user's is replaced. See `claiming_results`.
    results: OutputFolder

    def __init__(self, model_dir: str, name: str) -> None:
        self.model_dir = model_dir
        self.choose(name)

    # The name and the lock

    def choose(self, name: str, checkpoint: str | None = None) -> None:
        """Point to the run of `checkpoint` if that lies in a run folder, and otherwise to a new run."""
        continued = runs.parse_checkpoint_path(checkpoint) if checkpoint else None
        stamp, self.epoch = continued or (_new_stamp(self.model_dir, name), 0)
        self._use(name, stamp)
        self.is_new = not continued
        # The paths of a new run, until it is claimed.
        self._unclaimed = None if continued else (self.path, self.checkpoint_path)
        self.state: TrainingState | None = None
        self.last_good_checkpoint: str | None = None
        self.has_unsaved_steps = False

    def _use(self, name: str, stamp: str) -> None:
        self.name, self._stamp, self.path = name, stamp, os.path.join(self.model_dir, name + stamp)
        self.checkpoint_path = os.path.join(self.path, f"mask_rcnn_{name}_{{epoch:04d}}.h5")

    def claim(self, name: str, replicas: "Replicas | None" = None) -> None:
        """Give a new run a folder of its own, the same on every machine. Paths that the user has set stay."""
        unclaimed, self._unclaimed = self._unclaimed == (self.path, self.checkpoint_path), None
        is_chief = replicas is None or replicas.is_chief
        claimed = _claim_stamp(self.model_dir, name, self._stamp) if unclaimed and is_chief else None
        if (stamp := _stamp_from_chief(claimed, replicas)) and unclaimed:
            self._use(name, stamp)

    @classmethod
    @contextlib.contextmanager
    def open(
        cls, out: Path, name: str, record: RunRecord, resume: bool, cluster: "Replicas | None" = None
    ) -> Iterator["RunFolder"]:
        """Lock the latest run called `name` if there is one to `resume`, or else a new run with `record`.

        In a cluster the first machine does that, and tells the others its choice.
        """
        folder, stamp = cls(str(out), name), None
        with contextlib.ExitStack() as stack:
            try:
                if cluster is None or cluster.is_chief:
                    stack.enter_context(folder._owning(record, resume))
                    stamp = folder._stamp
            finally:
                stamp = _stamp_from_chief(stamp, cluster)
            if stamp is None:
                raise RuntimeError(f"The first machine could not open a run in {out}. Its own log has the cause.")
            folder._use(name, stamp)
            folder._unclaimed = None
            if cluster is not None:
                folder.is_new = bool(cluster.from_chief([folder.is_new])[0])
            yield folder

    @contextlib.contextmanager
    def _owning(self, record: RunRecord, resume: bool) -> Iterator[None]:
        out = Path(self.model_dir)
        out.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            # Without this lock, two processes that resume in an empty folder would each start a run.
            with locked(out, _SECONDS_TO_CHOOSE):
                self.choose(self.name)
                if resume and (latest := _latest_run(out, self.name)):
                    self._use(self.name, latest.name[len(self.name) :])
                    self.is_new = False
                else:
                    self.claim(self.name)
                stack.enter_context(locked(Path(self.path)))
                if self.is_new:
                    self.write_record(record)
            try:
                yield
            except Exception:
                # A new run that never trained is removed, so that a mistyped command does not hide the run before it.
                if self.is_new and not self.file(HISTORY_FILE).exists():
                    stack.close()
                    shutil.rmtree(self.path, ignore_errors=True)
                raise

    def file(self, name: str) -> Path:
        return Path(self.path, name)

    def remove_partial_files(self) -> None:
        """Delete the files that a killed run was in the middle of writing."""
        for path in Path(self.path).glob(PARTIAL_PREFIX + "*"):
            with contextlib.suppress(OSError):
                path.unlink()

    # The record

    def read_record(self) -> RunRecord:
        """Read run.json. A folder without that file gets a record from its last checkpoint."""
        if record := read_record(Path(self.path)):
            return record
        if (checkpoint := self.last_checkpoint()) is None:
            raise FileNotFoundError(
                f"{self.path} has neither a record nor a checkpoint. Leave --resume out to start anew."
            )
        # The first release kept the epochs and the layers in its history. Later ones have them in config.yaml.
        plan = self._history_file().get("plan")
        if plan is None and self.has_config():
            plan = read_config(self.file(CONFIG_FILE))
        return record_from_checkpoint(checkpoint, plan if isinstance(plan, dict) else {})

    def write_record(self, record: RunRecord) -> None:
        write_record(Path(self.path), record)

    def has_config(self) -> bool:
        return self.file(CONFIG_FILE).exists()

    def write_config(self, record: RunRecord, unrecorded: Mapping[str, object]) -> None:
        """Write the record's arguments as config.yaml, from which the user can repeat the run."""
        # The first release wrote no config.yaml, and too little is known about its runs to write one now.
        if self.last_good_checkpoint is None or self.has_config():
            with self.results.writing(CONFIG_FILE) as path:
                write_config(path, record, unrecorded)

    # Checkpoints

    def checkpoint_for(self, epoch: int) -> str:
        """Return `checkpoint_path` with the epoch filled in. Other braces in it are part of a folder's name."""
        return re.sub(r"\{epoch(:[^}]*)?\}", lambda field: field[0].format(epoch=epoch), self.checkpoint_path)

    def last_checkpoint(self) -> Path | None:
        if not os.path.isdir(self.path):
            raise FileNotFoundError(
                f"This machine does not see {self.path}. To resume, all machines need the same --out."
            )
        found = runs.checkpoints(Path(self.path), self.name)
        return found[-1][1] if found else None

    def restore(self, saved: tuple[dict[str, object], np.ndarray]) -> None:
        """Continue from the training state that `read_training_state` has read from one of the run's checkpoints."""
        self.state = TrainingState.from_stored(*saved)
        self.epoch = self.state.epoch

    def save(self, model: "NetworkModel", state: TrainingState, keep: int | None) -> None:
        """Write a checkpoint, and delete all but the last `keep` up to it. In a cluster only the chief does.

        An unfinished epoch is saved under the name that it will have when it is finished.
        """
        epoch = state.epoch + bool(state.epoch_step)
        path = self.checkpoint_for(epoch)
        if model.replicas.is_chief:
            model.write(path, state.to_stored())
            if keep:
                self.prune(epoch, keep)
        self.last_good_checkpoint, self.has_unsaved_steps = path, False

    def prune(self, epoch: int, keep: int) -> None:
        """Of the checkpoints up to `epoch`, delete all but the last `keep`."""
        found = runs.checkpoints(Path(self.checkpoint_for(epoch)).parent, self.name)
        for path in [path for number, path in found if number <= epoch][:-keep]:
            path.unlink(missing_ok=True)

    def keep_as_best(self, epoch: int) -> None:
        """Copy that epoch's checkpoint to best.h5, without its training state."""
        with self.results.writing(BEST_FILE) as path:
            write_h5(path, read_h5(self.checkpoint_for(epoch)))

    def store_settings(self, checkpoint: Path, settings: Mapping[str, object]) -> None:
        """Replace `checkpoint` by a file with these settings, and with the same weights and training state."""
        stored = read_settings(checkpoint)
        if stored and stored != (config := stored | dict(settings)):
            is_result = checkpoint.name == BEST_FILE
            with self.results.writing(BEST_FILE) if is_result else contextlib.nullcontext(checkpoint) as path:
                copy_with_config(checkpoint, path, config)
            threshold = config.get("DETECTION_MIN_CONFIDENCE")
            print(f"{checkpoint.name} now detects from a score of {threshold}.", flush=True)

    # Results

    @contextlib.contextmanager
    def claiming_results(self) -> Iterator[None]:
        """Set `results`, and refuse to go on if the run would replace a result that somebody has changed."""
        # An earlier release's copies in the folder above are recognised only while their run has no manifest.
        with OutputFolder(Path(self.model_dir), "train").claimed(SECONDS_TO_WAIT):
            pass
        with OutputFolder(Path(self.path), "train", "start a new run without --resume").claimed() as self.results:
            self.results.check([*SCORE_FILES, CURVES_FILE, RESULT_FILE, BEST_FILE, CONFIG_FILE])
            self.remove_partial_files()
            yield

    def _history_file(self) -> dict[str, list[EpochLogs] | dict[str, object]]:
        file = self.file(HISTORY_FILE)
        try:
            return json.loads(file.read_bytes()) if file.exists() else {}
        except ValueError as error:
            raise ValueError(f"{file} is damaged: {error}. Delete it, and the epochs are scored again.") from None

    def read_history(self) -> list[EpochLogs] | None:
        """Return the logs of each epoch that has been scored, or None if training has not begun."""
        epochs = self._history_file().get("epochs")
        return epochs if isinstance(epochs, list) else None

    def write_history(self, epochs: list[EpochLogs]) -> None:
        write_json(self.file(HISTORY_FILE), {"epochs": epochs})

    def has_results(self) -> bool:
        return self.file(RESULT_FILE).exists()

    def read_results(self) -> Run:
        return read_run(Path(self.path))

    def write_results(self, run: Run) -> None:
        """Store the scores beside the pictures and the report, and copy all of those to the folder above."""
        write_metrics(self.results, summary_of(run, self.epoch))
        self.store_results(run)
        show_latest(self.results, SCORE_FILES)

    def store_results(self, run: Run) -> None:
        """Write the file from which `read_results` reads."""
        with self.results.writing(RESULT_FILE) as path:
            write_run(path, run)


@contextlib.contextmanager
def locked(folder: Path, wait_seconds: float = 0) -> Iterator[None]:
    """Hold the operating system's lock on `folder`. The lock ends with this process, however that ends."""
    busy = f"Another process is training in {folder}. Wait for it or stop it. For a second run, choose another --out."
    with file_lock(folder / LOCK_FILE, RunInUseError(busy), wait_seconds) as is_locked:
        if not is_locked:
            warnings.warn("The file system has no locks. See to it that only one process resumes a run.", stacklevel=1)
        yield


def _is_taken(folder: Path) -> bool:
    return os.path.exists(folder / _CLAIM_FILE) or any(folder.glob("mask_rcnn*"))


def _new_stamp(model_dir: str, name: str) -> str:
    """Return the time now, or the minute after the latest run's. So runs sort in order even if a clock goes back."""
    moment = datetime.datetime.now()
    for folder in filter(_is_taken, reversed(runs.run_folders(Path(model_dir), name))):
        with contextlib.suppress(ValueError):  # The folder's digits are no date.
            latest = datetime.datetime.strptime(folder.name[len(name) :], _STAMP_FORMAT)
            return max(moment, latest + datetime.timedelta(minutes=1)).strftime(_STAMP_FORMAT)
    return moment.strftime(_STAMP_FORMAT)


def _claim_stamp(model_dir: str, name: str, stamp: str) -> str:
    """Make and mark the folder of `stamp`, or a later one if another run has taken that folder meanwhile."""
    while True:
        folder = Path(model_dir, name + stamp)
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            if not _is_taken(folder):
                (folder / _CLAIM_FILE).touch(exist_ok=False)
                return stamp
        # This counts on from `stamp` too, since a folder whose name differs only in case is not listed as a run.
        after = datetime.datetime.strptime(stamp, _STAMP_FORMAT) + datetime.timedelta(minutes=1)
        stamp = max(_new_stamp(model_dir, name), after.strftime(_STAMP_FORMAT))


def _stamp_from_chief(stamp: str | None, replicas: "Replicas | None") -> str | None:
    if replicas is None:
        return stamp
    day, minute = replicas.from_chief([int(part) for part in (stamp or "0T0").split("T")])
    return f"{day:08.0f}T{minute:04.0f}" if day else None


def _latest_run(out: Path, name: str) -> Path | None:
    """Find the run to resume. An earlier run is never chosen just because the latest has no checkpoint."""
    can_resume, unrecorded = None, None
    for folder in runs.run_folders(out, name):
        if (folder / RECORD_FILE).exists() or runs.checkpoints(folder, name):
            can_resume, unrecorded = folder, None
        elif (folder / HISTORY_FILE).exists():
            unrecorded = folder
    if can_resume and unrecorded:
        raise FileNotFoundError(
            f"The latest run, {unrecorded}, has neither a checkpoint nor a {RECORD_FILE}. Leave --resume out to start "
            f"anew, or delete that folder to continue {can_resume.name}."
        )
    return can_resume
