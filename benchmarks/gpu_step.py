"""What a training step asks of the host and of a GPU, for a release and for this checkout. It needs no GPU.

Each figure comes from `MaskRCNN.train` in a process of its own, with TensorFlow's calls counted from outside, so both
versions are measured by the same code. docs/performance.md describes the method. It exits with 1 if a target is missed.
"""

import argparse
import contextlib
import functools
import importlib
import io
import json
import operator
import os
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]
# The host's work does not depend on the network, so a narrow one stands in wherever steps really run at 1024 pixels.
NARROW = {
    **dict.fromkeys(("TOP_DOWN_PYRAMID_SIZE", "RPN_HEAD_WIDTH", "MASK_HEAD_WIDTH", "FPN_CLASSIF_FC_LAYERS_SIZE"), 8),
    "BACKBONE": "tiny",
    "PRE_NMS_LIMIT": 500,
}
WARM_UP, COUNTED = 3, 6  # steps
# key: (title, whether the target is a share of the release's figure, comparison, target)
ROWS = {
    "calls": ("Compiled calls", False, operator.le, 1),
    "blocking": ("Blocking reads and uploads on the main thread, one replica", False, operator.le, 0),
    "main_ms": ("Main-thread CPU outside the graphs, 8 replicas (ms)", True, operator.le, 0.1),
    "python_ms": ("The same for all Python threads together (ms)", True, None, None),
    "launches": ("Kernel launches, ResNet-101", True, operator.le, 0.443),
    "round_trips": ("Round trips to the host in a chain", False, operator.le, 3),
    "recipe_launches": ("Kernel launches in the recipe's step, one image on each of 2 GPUs", False, operator.le, 1200),
    "batch_launches": ("The same on 8 GPUs, where steps are whitened", False, operator.le, 1200),
    "recipe_trips": ("Round trips in that step", False, operator.le, 1),
    "detect_trips": ("Round trips in the recipe's detection", False, operator.le, 5),
    "early": ("Gradient bytes whose sum can start before the backward pass ends (%)", False, operator.ge, 80),
    "pixels": ('"fit" mode on 16 COCO images: pixels over the images\' own', False, operator.le, 1.2),
    "shapes": ('"fit" mode on 16 COCO images: shapes', False, operator.le, 4),
    "first_step": ("Time to the first step on 4 replicas (s)", True, operator.le, 0.6),
}


class _EnoughError(Exception):
    pass


def train(steps: int, after_step: Callable[[], None], queued: int = 3, layers: str = "all", **settings: object) -> None:
    """Build a model and take `steps` steps of an epoch that has `queued` more. Nothing is saved."""
    from mrcnn.config import Config
    from mrcnn.datasets import Shapes
    from mrcnn.model import MaskRCNN

    defaults = {"NUM_CLASSES": 4, "DEVICE": "cpu", "SEED": 0, "DATA_WORKERS": 2, "HEAD_INIT": "fine_tuning"}
    config = type("Settings", (Config,), defaults | {"STEPS_PER_EPOCH": steps + queued} | settings)()
    # A callback would change how the steps are queued, so the progress bar tells when one has ended.
    (name,) = (name for name in sys.modules if name.startswith("mrcnn.") and name.endswith(".progress"))
    progress, left = importlib.import_module(name).Progress, iter(range(steps - 1, -1, -1))
    update = progress.update

    def counting(*arguments: object) -> None:
        update(*arguments)
        after_step()
        if not next(left):
            raise _EnoughError

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(progress, "update", counting):
        model = MaskRCNN("training", config, folder)
        with contextlib.suppress(_EnoughError):
            model.train(Shapes(range(32), config.IMAGE_MAX_DIM), None, 1e-6, 1, layers)


@contextlib.contextmanager
def wrapped(owner: object, name: str, wrapper: Callable[..., object]) -> Iterator[None]:
    """Have calls of `owner.name` go to `wrapper(original, ...)`."""
    original = getattr(owner, name)
    with mock.patch.object(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs)):
        yield


def host_work(replicas: int) -> dict[str, float]:
    """For each step: the compiled calls, the main thread's reads and uploads, and CPU time outside the graphs."""
    import tensorflow as tf
    from tensorflow.python.eager import execute
    from tensorflow.python.framework import constant_op, ops

    totals, marks = Counter(), []

    def on_main_thread() -> bool:
        return threading.current_thread() is threading.main_thread()

    def executing(original: Callable[..., object], op: str | bytes, /, *args: object, **kwargs: object) -> object:
        started = time.thread_time()
        result = original(op, *args, **kwargs)
        if "__inference" in str(op):
            spent = 1000 * (time.thread_time() - started)
            totals.update(calls=1, python_ms=-spent, main_ms=-spent * on_main_thread())
        return result

    def reading(original: Callable[..., object], tensor: tf.Tensor) -> object:
        totals["blocking"] += on_main_thread()
        return original(tensor)

    def uploading(original: Callable[..., object], value: object, *args: object, **kwargs: object) -> object:
        totals["blocking"] += on_main_thread() and not tf.is_tensor(value)
        return original(value, *args, **kwargs)

    def mark() -> None:
        clocks = (time.pthread_getcpuclockid(thread.ident) for thread in threading.enumerate())
        marks.append(Counter(totals))
        marks[-1].update(main_ms=1000 * time.thread_time(), python_ms=1000 * sum(map(time.clock_gettime, clocks)))

    with (
        wrapped(execute, "execute", executing),
        wrapped(ops._EagerTensorBase, "_numpy", reading),
        wrapped(constant_op, "convert_to_eager_tensor", uploading),
    ):
        train(WARM_UP + COUNTED, mark, queued=2, layers="mrcnn_.*", GPU_COUNT=replicas, **NARROW)
    keys = ("calls", "blocking") if replicas == 1 else ("main_ms", "python_ms")
    return {key: (marks[-1][key] - marks[WARM_UP - 1][key]) / COUNTED for key in keys}


@contextlib.contextmanager
def pretending_gpus(count: int) -> Iterator[list[object]]:
    """Have models trace their functions for `count` GPUs. The functions are listed as they are called, and not run."""
    import tensorflow as tf
    from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

    called, gpus = [], [SimpleNamespace(name=f"/physical_device:GPU:{index}") for index in range(count)]

    importlib.import_module("mrcnn.model")
    (devices,) = (name for name in sys.modules if name.startswith("mrcnn.") and name.endswith("distribute.devices"))

    def listing(original: Callable[..., object], kind: str | None = None) -> object:
        return gpus if kind == "GPU" else original(kind)

    def placing(original: Callable[..., object], value: object, *args: object, **kwargs: object) -> object:
        # A model on one device asks a new tensor where the default device is.
        return SimpleNamespace(device="/device:GPU:0") if isinstance(value, float) else original(value, *args, **kwargs)

    def noting(original: Callable[..., object], function: ConcreteFunction, *args: object, **kwargs: object) -> object:
        if not tf.executing_eagerly():
            return original(function, *args, **kwargs)
        called.append(function)
        return tf.nest.map_structure(
            lambda x: None if x is None else tf.ones(x.shape, x.dtype), function.structured_outputs
        )

    with (
        wrapped(tf.config, "get_visible_devices", listing),
        wrapped(tf.config, "list_logical_devices", listing),
        wrapped(tf, "identity", placing),
        mock.patch(f"{devices}.claim_gpus", lambda count: count),
        wrapped(ConcreteFunction, "_call_flat", noting),
    ):
        yield called


def gpu_work() -> dict[str, float]:
    """Count the functions that one step of matterport's network calls on two GPUs."""
    import gpu_graph

    with pretending_gpus(2) as called:
        train(1, lambda: None, queued=0, GPU_COUNT=2, DEVICE="auto", NUM_CLASSES=4, DATA_WORKERS=0)
    cost = functools.reduce(operator.add, map(gpu_graph.analyse, called))
    print(cost, file=sys.stderr)
    return {
        "launches": cost.launches.total(),
        "round_trips": cost.round_trips,
        "early": round(100 * cost.early_share, 1),
    }


def recipe_work(gpus: int) -> dict[str, float]:
    """Count the first step of `mrcnn.train` on `gpus`, and then the detection that scores its epoch."""
    import gpu_graph

    import mrcnn
    from mrcnn.datasets import Shapes

    once = {"size": 384, "epochs": 1, "STEPS_PER_EPOCH": 1, "VALIDATION_STEPS": 0, "DATA_WORKERS": 0}
    with pretending_gpus(gpus) as called, tempfile.TemporaryDirectory() as out, contextlib.suppress(Exception):
        # The run ends in an error, as the stand-ins' results cannot be scored.
        mrcnn.train(Shapes(range(8), 384), Shapes([8], 384), out=out, replicas=gpus, IMAGES_PER_GPU=1, **once)
    step = next(x for x in called if isinstance(x.structured_outputs, list) and len(x.structured_outputs) == gpus)
    detection = next(x for x in called if "detections" in str(x.structured_outputs))
    step, detection = map(gpu_graph.analyse, (step, detection))
    print(step, detection, sep="\n", file=sys.stderr)
    if not detection.launches:
        raise RuntimeError("The detection was traced for the CPU, so its round trips say nothing.")
    if gpus == 2:
        return {"recipe_launches": step.launches.total()}
    return {
        "batch_launches": step.launches.total(),
        "recipe_trips": step.round_trips,
        "detect_trips": detection.round_trips,
    }


def first_step() -> dict[str, float]:
    """From building a ResNet-101 to the end of its first step, on images so small that the arithmetic is little."""
    import mrcnn.model  # noqa: F401

    small = {"IMAGE_MIN_DIM": 128, "IMAGE_MAX_DIM": 128, "IMAGES_PER_GPU": 1, "TRAIN_ROIS_PER_IMAGE": 16}
    moments = [time.perf_counter()]
    train(1, lambda: moments.append(time.perf_counter()), GPU_COUNT=4, **small)
    return {"first_step": moments[1] - moments[0]}


def fit_mode(coco: str) -> dict[str, float]:
    from fit_canvases import padding_and_shapes

    return dict(zip(("pixels", "shapes"), padding_and_shapes(coco), strict=True))


PARTS = {
    "calls": lambda _: host_work(1),
    "cpu": lambda _: host_work(8),
    "graph": lambda _: gpu_work(),
    "recipe": lambda _: recipe_work(2),
    "batch": lambda _: recipe_work(8),
    "fit": fit_mode,
    "start": lambda _: first_step(),
}


def measure(tree: Path, parts: list[str], coco: Path, verbose: bool) -> dict[str, float]:
    figures = {}
    for part in parts:
        environment = {**os.environ, "PYTHONPATH": str(tree), "TF_CPP_MIN_LOG_LEVEL": "3"}
        command = [sys.executable, __file__, str(coco), "--inside", part]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode or verbose:
            print(done.stderr, file=sys.stderr)
        done.check_returncode()
        figures |= json.loads(done.stdout.splitlines()[-1])
    return figures


def print_table(old: dict[str, float], new: dict[str, float]) -> bool:
    """Returns whether every target is met."""
    print("| Each step, 1024 pixels | Release | This checkout | Required |\n|---|---|---|---|")
    all_met = True
    for key, (title, relative, compare, target) in ROWS.items():
        if key in new:
            figure = new[key] / old[key] if relative else new[key]
            met = compare is None or compare(figure, target)
            share = f" ({figure:.3f} of it)" if relative else ""
            print(f"| {title} | {old[key]:.4g} | {new[key]:.4g}{share} | {'' if target is None else target}", end="")
            print(" |" if met else ", MISSED |")
            all_met &= met
    return all_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path, help='a COCO folder, whose images\' sizes the "fit" rows use')
    parser.add_argument("--release", default="72957f5", metavar="COMMIT")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--verbose", action="store_true", help="also list the launches and round trips by op")
    parser.add_argument("--inside", choices=PARTS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        print("\n" + json.dumps(PARTS[arguments.inside](arguments.coco)))
        return 0
    archive = subprocess.run(["git", "archive", arguments.release, "mrcnn"], cwd=ROOT, capture_output=True, check=True)
    with tempfile.TemporaryDirectory() as release, tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(release, filter="data")
        options = arguments.parts, arguments.coco.resolve(), arguments.verbose
        return int(not print_table(measure(Path(release), *options), measure(ROOT, *options)))


if __name__ == "__main__":
    sys.exit(main())
