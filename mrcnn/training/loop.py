"""The training loop: epochs, validation losses, callbacks, checkpoints, and what happens on a fault."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.datasets.dataset import DatasetError, describe_image
from mrcnn.io.signals import deferred_stop, stop_for
from mrcnn.loader.contract import UnreadableImageError
from mrcnn.loader.example import ExampleSource
from mrcnn.loader.loader import Loader, MachineShare
from mrcnn.loader.workers import LoaderError, WorkerPool, worker_count
from mrcnn.network.compat import tell_direction
from mrcnn.network.distribute.cluster import reporting_lost_machines
from mrcnn.network.distribute.watchdog import ClusterError
from mrcnn.network.model import NetworkModel
from mrcnn.network.variables import flat_variables
from mrcnn.training import runs
from mrcnn.training.agreement import check_machines_agree, training_facts
from mrcnn.training.feed import Control, Feed, StepResult
from mrcnn.training.folder import RunFolder
from mrcnn.training.keras_optimizers import (
    acts_between_steps,
    describe_schedule,
    follows_batches,
    momentum_of,
    options_of,
    rate_of,
    schedule_of,
)
from mrcnn.training.progress import Progress, format_losses
from mrcnn.training.state import OptimizerState, TrainingState
from mrcnn.training.step import TrainingStep
from mrcnn.training.tensorboard_log import TensorBoardLog
from mrcnn.training.whitening import MEASURED_EXAMPLES, Matrices, measure_whitening

_logger = logging.getLogger("mrcnn")
_STOPPING = "Saving a checkpoint after the steps under way. Ctrl-C again stops without one."
# The flags say whether a callback has asked to stop, whether a signal has come, and which signal.
_STOP_FLAGS = 3
# The first pause after an epoch is expected to take this long.
_FIRST_PAUSE_SECONDS = 3


class DivergenceError(FloatingPointError):
    """Too many steps in a row had a loss or a gradient that was not finite."""


class TrainingLoop:
    """One call's training of the trainable layers of `model`. It advances `state`, which is whole whenever `fit` ends.

    Args:
        keras_model: `model`, or a ParallelModel around it. It has the optimizer, and callbacks get it.

    Attributes:
        observers: functions that get each finished step. Unlike a Keras callback, they do not hold up the next step.
        pause_share: the largest share of the time for the pauses after epochs, which hold the validation and the
            checkpoint. To keep within it, any epoch but the last may go without a pause. Its callbacks then see
            neither the averaged weights nor validation losses.
    """

    def __init__(
        self, model: NetworkModel, keras_model: keras.Model, config: Config, state: TrainingState, folder: RunFolder
    ) -> None:
        self.model, self.keras_model, self.replicas = model, keras_model, model.replicas
        self.config, self.state, self.folder = config, state, folder
        self.observers: list[Callable[[StepResult], None]] = []
        self.pause_share = 1.0
        self._is_moving = False
        self._options = options_of(keras_model.optimizer, config)
        self._steps_per_epoch = math.ceil(config.STEPS_PER_EPOCH)
        self._skipped_in_a_row = 0
        self._stop_flags = np.zeros(_STOP_FLAGS)  # They are summed over the machines.

    def fit(
        self,
        training: ExampleSource,
        validation: ExampleSource | None,
        epochs: int,
        callbacks: Sequence[keras.callbacks.Callback] = (),
    ) -> keras.callbacks.History:
        """Train until `epochs` are complete, counting those that `state` has completed."""
        config, replicas = self.config, self.replicas
        with contextlib.ExitStack() as stack:
            stack.enter_context(reporting_lost_machines(replicas, config))
            stack.enter_context(_explaining_full_memory(config))
            with replicas.watching(config.CLUSTER_TIMEOUT):
                self._prepare(stack, training, validation, epochs, callbacks)
                self._signal = stack.enter_context(deferred_stop(_STOPPING))
                self.keras_model.stop_training = False
                self._callbacks.on_train_begin()
                logs: dict[str, float] = {}
                self._plan_pause(_FIRST_PAUSE_SECONDS)
                with self._settling():
                    while not self._should_stop() and self.state.epoch < epochs:
                        with self._saving_on_bad_data():
                            logs = self._epoch(epochs)
            self._callbacks.on_train_end(logs)
        return self.keras_model.history

    def _prepare(
        self,
        stack: contextlib.ExitStack,
        training: ExampleSource,
        validation: ExampleSource | None,
        epochs: int,
        callbacks: Sequence[keras.callbacks.Callback],
    ) -> None:
        config, replicas, state = self.config, self.replicas, self.state
        if replicas.machines > 1:
            facts = training_facts(self.model, training, state, self._options, epochs)
            check_machines_agree(replicas, facts | {"whether there is a validation set": validation is not None})
        pool = WorkerPool([training, *filter(None, [validation])], worker_count(config, config.BATCH_SIZE), config)
        stack.callback(pool.close)
        share = MachineShare(replicas.machine, replicas.machines, replicas.sum_over_machines)
        # A GPU tunes its convolutions for each new shape, so there even small batches share a few. A run that began
        # so keeps its order on a CPU.
        size, canvases = config.BATCH_SIZE, self.model.network.target == "gpu" or isinstance(state.cursor, list) or None
        self._loader = Loader(training, pool, size, state.cursor, share, canvases=canvases)
        self._validation = Loader(validation, pool, size, 0, share, canvases=canvases) if validation else None
        # A validation set that cannot work should fail now, not after the first epoch.
        validation_batch = self._validation.next_batch() if self._validation else None
        self.folder.claim(runs.run_name(config), replicas)
        self._build_step(epochs, pool, training)
        # All machines must queue equally many steps ahead, or a request to stop would end them at different steps.
        self._lock_step = bool(replicas.sum_over_machines([any(map(acts_between_steps, callbacks))])[0])
        # Without loader processes, a callback's change to the dataset reaches the very next batch.
        prefetch = not self._lock_step or pool.count > 0 or replicas.machines > 1
        self.feed = stack.enter_context(contextlib.closing(Feed(self.step, 0 if self._lock_step else 1, prefetch)))
        if validation_batch and config.VALIDATION_STEPS:
            self.feed.trace_validation_early(validation_batch)
        devices = ", ".join(device.split("device:")[-1] for device in replicas.devices)
        self._say(f"Starting at epoch {state.epoch} on {devices}. Checkpoints: {self.folder.checkpoint_path}")
        self._set_callbacks(callbacks, epochs)
        if replicas.is_chief:
            stack.enter_context(self._logging_steps())

    @contextlib.contextmanager
    def _logging_steps(self) -> Iterator[None]:
        """Give TensorBoard each step's losses and rate. Keras's own callback logs only the epochs."""

        def observe(result: StepResult) -> None:
            numbers = self._logs(result.report.losses, "step_") | {"step_learning_rate": result.report.rate}
            log.add_numbers(self.state.step, numbers)

        with contextlib.closing(TensorBoardLog(os.path.join(self.folder.path, "steps"))) as log:
            self.observers.append(observe)
            try:
                yield
            finally:
                self.observers.remove(observe)

    def _build_step(self, epochs: int, pool: WorkerPool, training: ExampleSource) -> None:
        """Build the step. It continues the run's optimizer if that has the same rule, rate and layers."""
        state, optimizer = self.state, self.keras_model.optimizer
        sizes = {key: variable.shape.num_elements() for key, variable in flat_variables(self.model, True).items()}
        rate, schedule = rate_of(optimizer), describe_schedule(optimizer)
        fresh = OptimizerState(rate, sizes, rate, self._options.rule, schedule, first_step=state.step)
        # The chief decides, since the other machines' rates may differ and do not count.
        continues = self.replicas.from_chief([state.optimizer is not None and fresh.continues(state.optimizer)])[0]
        if state.optimizer is None or not continues:
            if state.optimizer is not None:
                self._say("The layers, the learning rate or the optimizer are new, so the optimizer starts afresh.")
            state.optimizer = fresh
        self._optimizer = state.optimizer
        self._set_rate(self._optimizer.rate)
        if not (self.config.WHITENING and self._optimizer.whitening):
            self._optimizer.whitening = self._measure_whitening(pool, training, sizes) if self.config.WHITENING else {}
        end = state.step - state.epoch_step + (epochs - state.epoch) * self._steps_per_epoch
        message_size, steps = _STOP_FLAGS + self._loader.status_size, range(self._optimizer.first_step, end)
        options, network, whitening = self._options, self.model.network, self._optimizer.whitening
        self.step = TrainingStep(
            self.model, network, self.replicas, self.config, options, message_size, steps, whitening
        )
        self.step.restore(state.step, self._optimizer)

    def _measure_whitening(self, pool: WorkerPool, source: ExampleSource, trained: Collection[str]) -> Matrices:
        loader = Loader(source, pool, 1, canvases=False)
        examples = [loader.next_batch().examples[0] for _ in range(MEASURED_EXAMPLES)]
        # The machines' results may differ by rounding, and their weights must not.
        return {
            key: self.replicas.from_chief(matrix.ravel()).reshape(matrix.shape).astype(np.float32)
            for key, matrix in measure_whitening(self.model, examples, trained).items()
        }

    def _set_rate(self, rate: float) -> None:
        if schedule_of(self.keras_model.optimizer) is None:
            self.keras_model.optimizer.learning_rate.assign(rate)

    def _set_callbacks(self, custom: Sequence[keras.callbacks.Callback], epochs: int) -> None:
        for callback in custom:
            tell_direction(callback)
        own = []
        if self.replicas.is_chief:
            os.makedirs(self.folder.path, exist_ok=True)
            self.folder.remove_partial_files()
            own.append(keras.callbacks.TensorBoard(self.folder.path, write_graph=False))
        # History comes last, so that it holds the keys that the user's callbacks add.
        history = self.keras_model.history = keras.callbacks.History()
        options = {"model": self.keras_model, "epochs": epochs, "steps": self._steps_per_epoch, "verbose": 1}
        self._batch_callbacks = keras.callbacks.CallbackList(list(filter(follows_batches, custom)))
        self._callbacks = keras.callbacks.CallbackList([*custom, *own, history], **options)

    # An epoch

    def _epoch(self, epochs: int) -> dict[str, float]:
        state, epoch = self.state, self.state.epoch
        rate = rate_of(self.keras_model.optimizer)
        self._callbacks.on_epoch_begin(epoch)
        if state.epoch_step:  # A callback has set this epoch's rate before the run was stopped.
            self._set_rate(rate)
        self._train_steps(f"Epoch {epoch + 1}/{epochs}")
        if state.epoch_step < self._steps_per_epoch or self._validation:
            self._raise_if_signalled()
        logs, started = self._mean_losses(), time.monotonic()
        # An epoch whose steps are all saved was cut off in its pause.
        must_pause = epoch + 1 == epochs or self._stop_flags.any() or not self.folder.has_unsaved_steps
        is_due = bool(must_pause or started >= self._next_pause)
        if not self.replicas.from_chief([is_due])[0]:
            self._count_epoch(logs)
            self._callbacks.on_epoch_end(epoch, logs)
            return logs
        self._settle()
        if self._validation:
            validated = self._validate(self._validation)
            logs.update(validated)
            self._say(f"  validation: {format_losses(validated)}")
        for loader in filter(None, (self._loader, self._validation)):
            if loader.unreadable:
                self._say(f"  unreadable {loader.source.role} images, skipped: {sorted(loader.unreadable)}")
            if count := len(loader.without_objects):
                self._say(f"  {loader.source.role} images without objects, left out so far: {count}")

        self._count_epoch(logs)
        # The checkpoint is written before the user's callbacks run, since they often load it.
        self._save()
        self._callbacks.on_epoch_end(epoch, logs)
        if self.replicas.from_chief([rate_of(self.keras_model.optimizer) != self._optimizer.rate])[0]:
            self._save()
        self._plan_pause(time.monotonic() - started)
        return logs

    def _plan_pause(self, seconds: float) -> None:
        """Work out from when a pause of `seconds` keeps within `pause_share`."""
        self._next_pause = time.monotonic() + seconds * (1 / self.pause_share - 1)

    def _count_epoch(self, logs: dict[str, float]) -> None:
        state = self.state
        state.epoch, state.epoch_step, state.epoch_losses, state.last_logs = state.epoch + 1, 0, [], dict(logs)
        self.folder.epoch = state.epoch
        self.replicas.note(f"the end of epoch {state.epoch}")

    def _train_steps(self, title: str) -> None:
        state, machines = self.state, self.replicas.machines
        first = state.step - state.epoch_step
        progress = Progress(title, self._steps_per_epoch, state.epoch_step, self.replicas.is_chief)
        self._read_rate()

        def begin(index: int) -> Control:
            self._batch_callbacks.on_train_batch_begin(index)
            if self._lock_step:
                self._read_rate()
            return self._control(f"step {first + index + 1}")

        def finish(result: StepResult) -> bool:
            self._check_step(result)
            for observe in self.observers:
                observe(result)
            progress.update(self._mean_losses(), len(result.image_ids) * machines, result.timing.waited)
            self._batch_callbacks.on_train_batch_end(result.position, self._logs(result.report.losses))
            return bool(self._read_stop_flags(result).any())

        if not self._is_moving:
            self.step.optimizer.hide_average(self._optimizer)
            self._is_moving = True
        with contextlib.closing(progress):
            indices = range(state.epoch_step, self._steps_per_epoch)
            self.feed.run(self._loader, indices, begin, finish, record=self._record)

    def _settle(self) -> None:
        """After steps, bring `state` up to date. With EMA_DECAY, also put the averaged weights into the model."""
        if not self._is_moving:
            return
        self._is_moving = False
        self.step.store(self._optimizer)
        self.step.optimizer.show_average(self._optimizer)
        self._optimizer.rate = rate_of(self.keras_model.optimizer)
        if self._optimizer.schedule:  # Callbacks then see the schedule's present rate.
            self.keras_model.optimizer.iterations.assign(self.state.step - self._optimizer.first_step)

    @contextlib.contextmanager
    def _settling(self) -> Iterator[None]:
        try:
            yield
        except ClusterError:
            self._is_moving = False  # The devices are stuck in an all-reduce.
            raise
        finally:
            self._settle()

    def _record(self, result: StepResult) -> None:
        state, losses = self.state, result.report.losses
        state.step, state.epoch_step, state.cursor = state.step + 1, state.epoch_step + 1, result.cursor
        self.folder.has_unsaved_steps = True
        if np.isfinite(losses).all():
            state.epoch_losses = np.add(state.epoch_losses or 0.0, [*losses.tolist(), 1]).tolist()

    def _check_step(self, result: StepResult) -> None:
        report, step = result.report, self.state.step
        if report.applied:
            self._skipped_in_a_row = 0
            return
        culprit = "gradient" if np.isfinite(report.losses).all() else "loss"
        if culprit == "gradient" and report.loss_scale > 1:  # This is routine while the scale settles.
            _logger.info("Step %d overflowed float16 at a loss scale of %g, and was skipped.", step, report.loss_scale)
            return
        losses = ", ".join(f"{name} {value:.4g}" for name, value in self._logs(report.losses).items())
        images = _describe(self._loader, result.image_ids)
        _logger.warning("Step %d skipped: the %s is not finite (%s) on %s.", step, culprit, losses, images)
        self._skipped_in_a_row += 1
        if self._skipped_in_a_row >= self.config.MAX_SKIPPED_STEPS:
            raise DivergenceError(
                f"{self._skipped_in_a_row} steps in a row had a loss or gradient that was not finite. The likely "
                f"causes are a learning rate that is too high ({report.rate:g}), NaN or unscaled 16-bit pixels, "
                "training from scratch with TRAIN_BN = False, and float16's range (try PRECISION = 'mixed_bfloat16'). "
                f"The last good checkpoint: {self.folder.last_good_checkpoint or 'none has been written'}"
            )

    def _validate(self, loader: Loader) -> dict[str, float]:
        """Every epoch sees the same examples, so that validation losses can be compared."""
        loader.seek(0)
        self._callbacks.on_test_begin()
        losses = []

        def begin(index: int) -> Control:
            self._batch_callbacks.on_test_batch_begin(index)
            return self._control(f"validation batch {index + 1} after step {self.state.step}")

        def finish(result: StepResult) -> bool:
            losses.append(result.report.losses)
            if not np.isfinite(losses[-1]).all():
                images = _describe(loader, result.image_ids)
                _logger.warning("Validation leaves out a batch whose loss is not finite: %s.", images)
            self._batch_callbacks.on_test_batch_end(result.position, self._logs(losses[-1]))
            return self._read_stop_flags(result)[1] > 0

        self.feed.run(loader, range(math.ceil(self.config.VALIDATION_STEPS)), begin, finish)
        self._raise_if_signalled()
        mean = np.mean([each for each in losses if np.isfinite(each).all()] or losses, 0)
        self._callbacks.on_test_end(self._logs(mean))
        return self._logs(mean, "val_")

    def _logs(self, values: np.ndarray, prefix: str = "") -> dict[str, float]:
        return {prefix + name: value for name, value in zip(self.step.log_names, values.tolist(), strict=True)}

    def _mean_losses(self) -> dict[str, float]:
        *sums, count = self.state.epoch_losses or [math.nan] * (len(self.step.log_names) + 1)
        return self._logs(np.divide(sums, count))

    def _read_rate(self) -> None:
        self._rate_and_momentum = rate_of(self.keras_model.optimizer), momentum_of(self.keras_model.optimizer)

    def _control(self, activity: str) -> Control:
        return Control(activity, *self._rate_and_momentum, self._own_stop_flags())

    # Stopping and saving

    def _own_stop_flags(self) -> list[float]:
        return [bool(self.keras_model.stop_training), self._signal.number > 0, self._signal.number]

    def _read_stop_flags(self, result: StepResult) -> np.ndarray:
        """Read the flags that came back with a step's gradient. A single machine reads its own, which are newer."""
        alone = self.replicas.machines == 1
        self._stop_flags = np.array(self._own_stop_flags(), float) if alone else result.report.message[:_STOP_FLAGS]
        return self._stop_flags

    def _should_stop(self) -> bool:
        """Tell whether a callback on any machine has asked to stop. If any machine got a signal, raise."""
        self._stop_flags = self.replicas.sum_over_machines(self._own_stop_flags())
        self._raise_if_signalled()
        return bool(self._stop_flags[0])

    def _raise_if_signalled(self) -> None:
        _, signalled, numbers = self._stop_flags
        if signalled:
            if self.folder.has_unsaved_steps:
                self._save()
            self._say(f"Stopped at step {self.state.step}. Last checkpoint: {self.folder.last_good_checkpoint}")
            raise stop_for(self._signal.number or round(numbers / signalled))

    @contextlib.contextmanager
    def _saving_on_bad_data(self) -> Iterator[None]:
        """Save the steps so far if the data fails. A cluster cannot, as its other machines do not know of the fault."""
        try:
            yield
        except (DatasetError, LoaderError, UnreadableImageError):
            if self.folder.has_unsaved_steps and self.replicas.machines == 1:
                self._save()
                self._say(f"Saved step {self.state.step} as {self.folder.last_good_checkpoint}")
            raise

    def _save(self) -> None:
        self._settle()
        self._optimizer.rate = rate_of(self.keras_model.optimizer)
        self.folder.save(self.model, self.state, self.config.KEEP_CHECKPOINTS)
        # The other machines wait for the file, since their callbacks may read it.
        self.replicas.sum_over_machines([0])

    def _say(self, text: str) -> None:
        if self.replicas.is_chief:
            print(text, flush=True)


@contextlib.contextmanager
def _explaining_full_memory(config: Config) -> Iterator[None]:
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        images, side = config.IMAGES_PER_GPU, config.TRAIN_CROP_DIM or config.IMAGE_MAX_DIM
        fewer = f"Take fewer at a time with --set IMAGES_PER_GPU={images // 2}. " if images > 1 else ""
        message = (
            f"The device ran out of memory for {images} image(s) of up to {side} pixels. {fewer}Less memory is also "
            "needed with a smaller --size, --set PRECISION=mixed_float16 or --layers heads. nvidia-smi shows whether "
            f"another program holds a GPU's memory.\nTensorFlow said: {error.message}"
        )
        raise tf.errors.ResourceExhaustedError(None, None, message) from error


def _describe(loader: Loader, image_ids: Sequence[int]) -> str:
    return ", ".join(describe_image(loader.source.dataset, image_id) for image_id in image_ids)
