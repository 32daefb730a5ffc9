"""`mrcnn doctor`: the checks that tell whether this machine can train and detect, and how quickly."""

import contextlib
import io
import os
import platform
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import keras
import loky
import numpy as np
import tensorflow as tf
from PIL import Image

from mrcnn.config import Config
from mrcnn.datasets import Dataset, Shapes
from mrcnn.demo import DemoConfig
from mrcnn.inference.detect.job import detect
from mrcnn.network.distribute.devices import SPARE_CPU_DEVICES, card_of, claim_cpus, count_gpus, device_kind
from mrcnn.network.variables import flat_variables, read_variable
from mrcnn.startup import why_no_gpu
from mrcnn.training import doctor_comparisons as comparisons
from mrcnn.training import recipe
from mrcnn.training.doctor_pace import likely_cause, lost_time, measure_pace
from mrcnn.training.train import train
from mrcnn.version import __version__

_RECIPE_STEPS = 8
_IMAGES = 4
_ADVICE = {
    None: "none; little time is lost",
    "loader": "the loader. Give the job more cores, raise DATA_WORKERS, or store smaller images",
    "host": "the host, which launches work too slowly. Raise IMAGES_PER_GPU, or give the job more cores",
    "network": "the network between the GPUs. See `nvidia-smi topo -m` and NCCL_DEBUG=INFO, or raise IMAGES_PER_GPU",
}


class _FullSizeConfig(Config):
    """A network that gives a GPU enough work, so that the timing is not just the overhead of a step."""

    NUM_CLASSES = 4
    BACKBONE = "resnet50"
    IMAGES_PER_GPU = 1
    HEAD_INIT = "fine_tuning"
    USE_GT_ROIS = True


class Finding(NamedTuple):
    """The result of a check. `text` says what was measured, and why a check failed."""

    passed: bool
    text: str


def describe_machine() -> str:
    """Return the versions and the devices, as a bug report needs them."""
    build, gpus = tf.sysconfig.get_build_info(), tf.config.list_physical_devices("GPU")
    libraries = " ".join(["CUDA", build.get("cuda_version", "")]).strip()
    if "cudnn_version" in build:
        libraries += f", cuDNN {build['cudnn_version']}"
    lines = [
        f"mask-rcnn {__version__}, Python {platform.python_version()}, {platform.platform()}",
        f"{loky.cpu_count()} usable cores",
        f"TensorFlow {tf.__version__}, Keras {keras.__version__}, NumPy {np.__version__}",
        f"TensorFlow is built {f'for {libraries}' if build.get('is_cuda_build') else 'without CUDA'}.",
        *(f"GPU {index}: {card_of(gpu) or gpu.name}" for index, gpu in enumerate(gpus)),
    ]
    for package in ("nvidia-cudnn-cu12", "nvidia-nccl-cu12") if gpus else ():
        with contextlib.suppress(metadata.PackageNotFoundError):
            lines.append(f"{package} {metadata.version(package)}")
    return "\n".join(lines)


class _Watch(keras.callbacks.Callback):
    """Records each step's loss, and how many of the trainable weights the run has changed."""

    def on_train_begin(self, logs: object = None) -> None:
        self.losses: list[float] = []
        self._start = {key: read_variable(x) for key, x in flat_variables(self.model, trainable=True).items()}

    def on_train_batch_end(self, batch: int, logs: dict[str, float]) -> None:
        self.losses.append(float(logs["loss"]))

    def on_train_end(self, logs: object = None) -> None:
        variables = flat_variables(self.model)
        self.changed = sum(not np.array_equal(read_variable(variables[key]), x) for key, x in self._start.items())
        self.trainable = len(self._start)


class Doctor:
    """Runs checks by name. "setup" has to come first, since it chooses the devices of the others.

    Args:
        replicas: by default all GPUs. Where several replicas are needed and there are not two GPUs, two run on the CPU.
        device: "cpu" leaves the GPUs alone. By default it is the DEVICE setting.
        steps: how many steps "speed" times.
        dataset: the images that "speed" loads, in place of generated shapes.
    """

    def __init__(
        self,
        replicas: int | None = None,
        device: str | None = None,
        steps: int | None = None,
        dataset: Dataset | None = None,
    ) -> None:
        self._replicas, self._steps, self._dataset = replicas, steps, dataset
        self._wants_gpus = (device or Config().DEVICE) != "cpu"
        self._gpus = 0
        self._checks: dict[str, Callable[[], Finding]] = {
            "setup": self._setup,
            "replicas": self._compare_replicas,
            "step": self._compare_step,
            "detections": self._compare_detections,
            "train": self._train,
            "detect": self._detect,
            "speed": self._speed,
        }

    def run(self, name: str) -> Finding:
        """Run one check quietly. An error becomes its finding, unless MRCNN_TRACEBACK is set."""
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                return self._checks[name]()
        except Exception as error:
            if os.environ.get("MRCNN_TRACEBACK"):
                raise
            return Finding(False, f"{type(error).__name__}: {error}")

    @property
    def _device(self) -> str:
        return "auto" if self._gpus else "cpu"

    @property
    def _place(self) -> str:
        return f"{self._gpus} GPU(s)" if self._gpus else "the CPU"

    @property
    def _several(self) -> int:
        return max(self._gpus or self._replicas or 0, 2)

    @property
    def _against_cpu(self) -> str:
        if self._gpus:
            return "GPU 0 against the CPU."
        return "No GPU is in use, so the GPU's forms of the ops ran on the CPU, against the CPU's own."

    def _setup(self) -> Finding:
        claim_cpus(max(self._several, SPARE_CPU_DEVICES))
        if not self._wants_gpus:
            return Finding(True, "The CPU was asked for, so any GPUs are left alone.")
        if reason := why_no_gpu():
            return Finding(False, f"This machine has an NVIDIA GPU that TensorFlow cannot use. {reason}")
        if not count_gpus():
            return Finding(True, "No GPU was found, so the checks run on the CPU.")
        wanted = self._replicas or count_gpus()
        # If this raises, the other checks run on the CPU.
        device_kind(wanted, "auto")
        self._gpus = wanted
        return Finding(True, f"No fault is known for this TensorFlow on the {self._place} in use.")

    def _compare_replicas(self) -> Finding:
        device, place = ("auto", "GPUs") if self._gpus > 1 else ("cpu", "the CPU")
        agreement = comparisons.compare_with_one(device, self._several)
        text = f"1 against {self._several} replicas on {place}. {agreement}"
        if not agreement.holds:
            text += "\nDo not train on several replicas here. On GPUs, try NCCL_P2P_DISABLE=1, or MRCNN_NCCL=off."
        return Finding(agreement.holds, text)

    def _compare_step(self) -> Finding:
        return self._against(comparisons.compare_step_with_cpu(self._device))

    def _compare_detections(self) -> Finding:
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = comparisons.write_untrained_checkpoint(folder)
            return self._against(comparisons.compare_detections_with_cpu(checkpoint, self._device, _images(_IMAGES)))

    def _against(self, result: comparisons.Agreement | comparisons.Matches) -> Finding:
        advice = (
            "" if result.holds else "\nDo not trust a GPU's results here. Use --device cpu, and report this output."
        )
        return Finding(result.holds, f"{self._against_cpu}\n{result}{advice}")

    def _train(self) -> Finding:
        """Run `mrcnn.train` on copies of one image, whose loss a working optimizer lowers within a few steps."""
        watch, replicas = _Watch(), max(self._gpus, 1)
        with tempfile.TemporaryDirectory() as folder:
            # The weights are random to spare a download. The frozen layers are those of a run with pretrained ones.
            run = train(
                Shapes([0] * replicas),
                Shapes([1]),
                out=folder,
                weights=recipe.NO_WEIGHTS,
                layers=recipe.LAYERS,
                size=128,
                epochs=1,
                replicas=replicas,
                device=self._device,
                augmentation=[],
                callbacks=[watch],
                TRAIN_BN=False,
                IMAGES_PER_GPU=1,
                STEPS_PER_EPOCH=_RECIPE_STEPS,
            )
            settings = (run.recipe and run.recipe.settings) or {}
        first, last = watch.losses[0], watch.losses[-1]
        text = (
            f"{len(watch.losses)} steps of {settings['BACKBONE']} with the recipe's heads and {settings['OPTIMIZER']} "
            f"on {self._place}, then scoring.\nThe loss went from {first:.3g} to {last:.3g}, and {watch.changed} of "
            f"{watch.trainable} weight tensors changed."
        )
        learns = bool(np.isfinite(watch.losses).all() and last <= first and watch.changed > watch.trainable / 2)
        return Finding(learns, text if learns else f"{text}\nThe loss has to fall, and most tensors have to change.")

    def _detect(self) -> Finding:
        replicas = max(self._gpus, 1)
        images = _images(max(_IMAGES, replicas))
        with tempfile.TemporaryDirectory() as folder:
            (source := Path(folder, "images")).mkdir()
            for index, image in enumerate(images):
                Image.fromarray(image).save(source / f"{index}.png")
            checkpoint = comparisons.write_untrained_checkpoint(folder)
            model = comparisons.load_with_gpu_forms(checkpoint, self._device, replicas)
            with contextlib.redirect_stderr(io.StringIO()):  # This hides the progress bar.
                found = detect(model, source, Path(folder, "results"))
        text = f"An untrained model on {self._place} gave {found.objects} objects in {found.images} images."
        return Finding(found.images == len(images) and found.objects > 0, "\n".join([text, *found.faults]))

    def _speed(self) -> Finding:
        config, steps = _FullSizeConfig() if self._gpus else DemoConfig(), self._steps or (50 if self._gpus else 10)
        config.DEVICE = self._device
        counts = [1] if self._gpus == 1 else [self._several, 1]
        paces = {count: measure_pace(config, count, steps, self._dataset) for count in counts}
        lines = [
            f"Training {config.BACKBONE} at {config.IMAGE_MAX_DIM} pixels on "
            f"{'generated shapes' if self._dataset is None else 'your data'}, "
            f"{config.IMAGES_PER_GPU} image(s) a replica, {steps} steps:"
        ]
        for count, pace in sorted(paces.items()):
            rate = pace.images_per_second
            lines.append(f"{count} replica(s): {rate:.3g} images/s, {rate / paces[1].images_per_second:.2f} times one")
            if pace.busy:
                lines.append("  busy: " + ", ".join(f"GPU {i} {share:.0%}" for i, share in enumerate(pace.busy)))
            elif self._gpus:
                lines.append("  busy: not known, since nvidia-smi gave no readings; whole steps count as busy below")
            shares = lost_time(pace, paces[1])
            if not self._gpus:
                del shares["network"]  # On a CPU, this loss cannot be told from the replicas' sharing of the cores.
            lines.append("  time lost: " + ", ".join(f"{cause} {share:.0%}" for cause, share in shares.items()))
            lines.append(f"  likely cause: {_ADVICE[likely_cause(shares)]}")
        if not self._gpus:
            lines.append("Replicas on a CPU share its cores, so expect no gain.")
        return Finding(True, "\n".join(lines))


def _images(count: int) -> list[np.ndarray]:
    shapes = Shapes(range(count))
    return [shapes.load_image(index) for index in range(count)]
