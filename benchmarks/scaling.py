"""How training scales: with replicas at one batch size, and the loader with its workers. Takes the balloon photos."""

import argparse
import time

from mrcnn import datasets
from mrcnn.config import Config
from mrcnn.loader.batches import collate
from mrcnn.loader.example import ExampleSource
from mrcnn.loader.loader import Loader
from mrcnn.loader.workers import WorkerPool

BATCH, SLEEP = 8, 0.005  # images, and the seconds that stand in for a step


class FullSize(Config):
    NUM_CLASSES = 4
    BACKBONE = "resnet50"
    DEVICE = "cpu"
    HEAD_INIT = "fine_tuning"
    USE_GT_ROIS = True


def loader_rate(dataset, workers):
    """Images a second, and the main process's CPU seconds for each."""
    source = ExampleSource(dataset, FullSize(), 0)
    pool = WorkerPool([source], workers, source.config)
    loader, batches = Loader(source, pool, BATCH), 3 * dataset.num_images // BATCH
    loader.next_batch()
    started, busy = time.perf_counter(), time.process_time()
    for _ in range(batches):
        collate(loader.next_batch().examples)
        time.sleep(SLEEP)
    rates = BATCH * batches / (time.perf_counter() - started), (time.process_time() - busy) / (BATCH * batches)
    pool.close()
    return rates


def replica_rates(size, steps):
    from mrcnn.training.doctor_pace import measure_pace

    config, rates = FullSize(), {}
    config.IMAGE_MIN_DIM = config.IMAGE_MAX_DIM = size
    for replicas in (2, 1):
        config.IMAGES_PER_GPU = 2 // replicas
        rates[replicas] = measure_pace(config, replicas, steps).images_per_second
    return rates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--workers", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    for count in arguments.workers:
        rate, cost = loader_rate(datasets.load(arguments.data), count)
        print(f"{count} worker(s): {rate:.1f} images/s, and {1000 * cost:.1f} ms an image in the main process")
    if arguments.steps:
        rates = replica_rates(arguments.size, arguments.steps)
        print(f"Two images a step: {rates[1]:.3f} images/s on one replica, {rates[2]:.3f} on two")
