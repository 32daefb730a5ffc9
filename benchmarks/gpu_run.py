"""The share of a whole `mrcnn train` run in which eight GPUs would work. It needs no GPU, and gives an estimate.

The run is real, on eight logical CPU devices, except for three things. A wait stands in for each step and each
detection, which are still traced. Detections are made up. The loader's processes repeat the first examples that they
made, since feeding eight GPUs takes more cores than a small machine has. docs/multi-gpu.md gives the results.
"""

import argparse
import contextlib
import dataclasses
import io
import json
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import cv2
import numpy as np
from gpu_step import wrapped

import mrcnn
from mrcnn.startup import start_tensorflow

GPUS, SIZE, FALSE_DETECTIONS = 8, (480, 640), 12
CORES = 64  # Scoring takes as many GPUs as it would on such a machine, but has only this machine's cores to feed them.
# Every photo has its objects in these places, so a stand-in can find them: (y1, x1, y2, x2), from 0 to 1.
BOXES = np.array([(y, x, y + 0.2, x + 0.15) for y in (0.15, 0.6) for x in (0.05, 0.3, 0.55, 0.8)])


class Gpu(NamedTuple):
    """Estimated seconds on one card, for the recipe's network and one image of 512 x 384 pixels."""

    step: float
    validation_step: float
    detection: float


# Each figure is 7 µs a launch, plus the arithmetic at 35 or at 9.6 TFLOP/s, plus the optimizer's passes over memory.
CARDS = {"A100": Gpu(0.015, 0.005, 0.0065), "V100": Gpu(0.027, 0.008, 0.011)}
# The first call of a function optimises its graph. cuDNN's tuning for each new shape is not counted.
FIRST_CALL = Gpu(10.0, 2.0, 2.0)


def write_photos(folder: Path, count: int) -> None:
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 24, endpoint=False)
    near, far = np.split(BOXES * np.tile(SIZE, 2), 2, 1)
    rims = ((near + far)[:, None] + (far - near)[:, None] * np.column_stack([np.sin(angles), np.cos(angles)])) / 2
    outlines = rims[..., ::-1].round().astype(np.int32)
    folder.mkdir()
    for number in range(count):
        photo = cv2.resize(rng.integers(0, 256, (12, 16, 3), np.uint8), SIZE[::-1])
        cv2.imwrite(
            str(folder / f"{number}.jpg"), cv2.fillPoly(photo, list(outlines), rng.integers(256, size=3).tolist())
        )
    labels = [(number, outline) for number in range(count) for outline in outlines]
    document = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": SIZE[1], "height": SIZE[0]} for n in range(count)],
        "categories": [{"id": 1, "name": "blob"}],
        "annotations": [
            {"id": n, "image_id": image, "category_id": 1, "segmentation": [outline.ravel().tolist()]}
            for n, (image, outline) in enumerate(labels)
        ],
    }
    (folder / "instances.json").write_text(json.dumps(document))


class Simulation:
    """Stands in for the GPUs, and adds up the seconds in which they work after the first step."""

    def __init__(self, card: Gpu) -> None:
        self.card, self.worked, self.calls, self.started = card, Counter(), Counter(), 0.0
        self._ready_at, self._lock, self._rng, self._examples = {}, threading.Lock(), np.random.default_rng(0), {}
        self._free_gpus = {}

    def _wait(self, kind: str, function: object, gpus: int) -> None:
        now, seconds = time.perf_counter(), getattr(self.card, kind)
        ready_at = self._ready_at.setdefault(id(function), now + getattr(FIRST_CALL, kind))
        time.sleep(max(ready_at - now, 0) + seconds)
        with self._lock:
            if self.started:
                self.worked[kind] += seconds * gpus / GPUS
                self.calls[kind] += 1
            elif kind == "step":
                self.started = time.perf_counter()

    def compiled(self, original, step, function, signature):
        import tensorflow as tf

        traced, kind = original(step, function, signature), "step" if function == step._train else "validation_step"
        numbers = np.zeros(traced.structured_outputs[0].shape, np.float32)
        numbers[: len(step.log_names) + 3] = 1
        report = tf.constant(numbers)
        return lambda inputs: self._wait(kind, traced, GPUS) or [report]

    def detect(self, _, engine, images, rules):
        from mrcnn.inference.engine import Prediction

        traced, cells, predictions = engine.traced(rules), engine.config.MASK_SHAPE[0], []
        disc = np.float32(np.hypot(*np.meshgrid(*[np.linspace(-1, 1, cells)] * 2)) < 1)
        for image in images:
            with self._free_gpus.setdefault(engine, threading.Semaphore(engine.replicas.count)):
                self._wait("detection", traced, 1)
            with self._lock:
                corners = self._rng.uniform(0, 0.8, (FALSE_DETECTIONS, 2))
                boxes = np.vstack(
                    [BOXES + self._rng.normal(0, 0.005, BOXES.shape), np.hstack([corners, corners + 0.1])]
                )
                scores = np.sort(self._rng.uniform(0.05, 1, len(boxes)))[::-1]
            extent = np.tile(np.divide(image.window[2:], image.image.shape[:2]), 2)
            rows = np.float32(np.column_stack([boxes * extent, np.ones(len(boxes)), scores]))
            predictions.append(Prediction(rows, np.broadcast_to(disc, (len(rows), cells, cells)), {}, False))
        return predictions

    def example(self, original, source, sample_index, image_id=None):
        if source.role not in self._examples:
            self._examples[source.role] = original(source, sample_index, image_id)
        return dataclasses.replace(self._examples[source.role], image_id=image_id)

    @contextlib.contextmanager
    def in_place_of_gpus(self) -> Iterator[None]:
        from mrcnn.inference import loading
        from mrcnn.inference.tensorflow_engine import TensorFlowEngine
        from mrcnn.network import model
        from mrcnn.training import loop
        from mrcnn.training.step import TrainingStep

        class Repeating(loop.WorkerPool):
            def __init__(pool, *arguments: object) -> None:
                with wrapped(loop.ExampleSource, "example", self.example):  # The forked workers keep this.
                    super().__init__(*arguments)

        with (
            wrapped(TrainingStep, "_compiled", self.compiled),
            wrapped(TensorFlowEngine, "run", self.detect),
            wrapped(model, "assemble", lambda original, config, _: original(config, "gpu")),
            mock.patch.object(loop, "WorkerPool", Repeating),
            mock.patch.object(loading, "loky", SimpleNamespace(cpu_count=lambda: CORES), create=True),
        ):
            yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=int, help="the photos, of which a fifth are for validation")
    parser.add_argument("--card", choices=CARDS, default="A100")
    parser.add_argument("--verbose", action="store_true", help="show the run's own output")
    arguments = parser.parse_args()
    start_tensorflow()
    simulation = Simulation(CARDS[arguments.card])
    quiet = contextlib.nullcontext() if arguments.verbose else contextlib.redirect_stdout(io.StringIO())
    with tempfile.TemporaryDirectory() as folder, simulation.in_place_of_gpus(), quiet:
        write_photos(Path(folder, "photos"), arguments.images)
        mrcnn.train(Path(folder, "photos"), out=Path(folder, "runs"), replicas=GPUS, device="cpu")
        seconds = time.perf_counter() - simulation.started
    worked = sum(simulation.worked.values())
    calls = ", ".join(f"{count} {kind.replace('_', ' ')}s" for kind, count in simulation.calls.items())
    print(f"{GPUS} x {arguments.card}, {arguments.images} photos: {calls}.")
    print(
        f"After the first step the run took {seconds:.1f} s, and the GPUs worked {worked:.1f} s: {worked / seconds:.0%}"
    )


if __name__ == "__main__":
    main()
