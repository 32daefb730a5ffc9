"""`mrcnn doctor`'s timing of real training steps, and where the time goes."""

import contextlib
import copy
import io
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.datasets import Dataset, Shapes
from mrcnn.loader.example import ExampleSource
from mrcnn.training.feed import Timing
from mrcnn.training.folder import RunFolder
from mrcnn.training.state import TrainingState
from mrcnn.training.trainer import Trainer, network_for_training

# Below this share of the time, a cause is not worth acting on.
_NOTABLE = 0.1
_WARM_UP_STEPS = 3
_QUERY = ("--query-gpu=index,uuid,utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100")


class GpuUsage:
    """The share of the time in which each GPU runs a kernel, as nvidia-smi reports it.

    `names` are as in CUDA_VISIBLE_DEVICES: each is a number, or the start of a UUID.
    """

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._readings: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def read(self, lines: Iterable[str]) -> None:
        for line in lines:
            # A line that does not parse is an error message, or the "[N/A]" of a GPU that is split by MIG.
            with contextlib.suppress(ValueError):
                index, uuid, percent = map(str.strip, line.split(","))
                for name in self.names:
                    if name == index or (name.startswith("GPU-") and uuid.startswith(name)):
                        self._readings[name].append((time.monotonic(), float(percent) / 100))

    def busy_between(self, start: float, end: float) -> list[float] | None:
        """Return each GPU's mean share between two times of time.monotonic, or None if one has no reading there."""
        shares = [[share for moment, share in self._readings[name] if start <= moment <= end] for name in self.names]
        return [fmean(each) for each in shares] if shares and all(shares) else None


def gpus_in_use(count: int) -> list[str]:
    """Return CUDA's names for the first `count` GPUs that TensorFlow uses."""
    listed = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    numbers = [int(gpu.name.rpartition(":")[2]) for gpu in tf.config.get_visible_devices("GPU")[:count]]
    return [listed[number] if listed else str(number) for number in numbers]


@contextlib.contextmanager
def sampling_gpus(names: list[str]) -> Iterator[GpuUsage]:
    """Take readings for the length of the block. Without nvidia-smi there are none."""
    usage, program = GpuUsage(names), shutil.which("nvidia-smi")
    if not names or not program:
        yield usage
        return
    with subprocess.Popen([program, *_QUERY], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        reader = threading.Thread(target=usage.read, args=(process.stdout,), daemon=True)
        reader.start()
        try:
            yield usage
        finally:
            process.kill()
            reader.join()


class Pace(NamedTuple):
    """The speed of training after its warm-up. Times are in seconds a step, and `seconds` includes the other two."""

    images: int  # in a step
    seconds: float
    stepping: float  # in the compiled step, its sums over replicas included
    waiting: float  # idle for want of images
    busy: list[float] | None  # for each GPU, the share of the time in which it ran a kernel; None if it is not known

    @property
    def images_per_second(self) -> float:
        return self.images / self.seconds


def with_batch(config: Config, replicas: int, images: int) -> Config:
    """Return a seeded copy of `config` for `images` on each of `replicas`."""
    config = copy.copy(config)
    config.GPU_COUNT, config.IMAGES_PER_GPU, config.SEED, config.TRAIN_ON_EMPTY_IMAGES = replicas, images, 0, True
    return config


def measure_pace(config: Config, replicas: int, steps: int, dataset: Dataset | None = None) -> Pace:
    """Time `steps` steps of real training, loader included, on `dataset` or on generated shapes. Nothing is kept."""
    config = with_batch(config, replicas, config.IMAGES_PER_GPU)
    dataset = Shapes(range(4 * config.BATCH_SIZE), config.IMAGE_MAX_DIM) if dataset is None else dataset
    config.NUM_CLASSES, config.STEPS_PER_EPOCH = dataset.num_classes, _WARM_UP_STEPS + steps
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer = Trainer(network_for_training(config), config, RunFolder(folder, "doctor"))
        trainer.compile(1e-5, config.LEARNING_MOMENTUM)
        loop = trainer.loop(TrainingState(seed=0, epoch=0, step=0, cursor=0))
        timings: list[Timing] = []
        loop.observers.append(lambda step: timings.append(step.timing))
        with sampling_gpus(gpus_in_use(sum("GPU" in device for device in loop.replicas.devices))) as usage:
            loop.fit(ExampleSource(dataset, config, 0, batch_size=config.BATCH_SIZE), None, 1)
    timed = timings[_WARM_UP_STEPS:]
    start, end = timings[_WARM_UP_STEPS - 1].finished, timed[-1].finished
    stepping, waiting = (sum(getattr(x, name) for x in timed) / steps for name in ("stepping", "waited"))
    return Pace(config.BATCH_SIZE, (end - start) / steps, stepping, waiting, usage.busy_between(start, end))


def lost_time(pace: Pace, alone: Pace) -> dict[str, float]:
    """Return the shares of `pace`'s time that go to the "loader", the "host" and the "network" between replicas.

    `alone` is the pace of one replica with the same images per replica. Any busy time beyond that of `alone` is put
    down to the network, since NCCL keeps a GPU busy while it waits. The host's share is the gaps between steps, and a
    GPU's idle time within them.
    """
    idle = 1 - float(np.mean(pace.busy)) if pace.busy else 1 - pace.stepping / pace.seconds
    loader = pace.waiting / pace.seconds
    idle_alone = 1 - alone.busy[0] if alone.busy else 1 - alone.stepping / alone.seconds
    network = (1 - idle) - (1 - idle_alone) * alone.seconds / pace.seconds
    return {"loader": loader, "host": max(idle - loader, 0), "network": max(network, 0)}


def likely_cause(shares: dict[str, float]) -> str | None:
    """Name the largest of `lost_time`'s shares, or return None if all are small."""
    cause = max(shares, key=shares.__getitem__)
    return cause if shares[cause] >= _NOTABLE else None
