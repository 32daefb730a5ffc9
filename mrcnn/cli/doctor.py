"""Print versions and devices, check that several replicas train as one does, and measure how they scale."""

import argparse
import platform
from importlib import metadata

from mrcnn import __version__
from mrcnn.cli.demo import DemoConfig
from mrcnn.cli.options import positive_int
from mrcnn.compatibility import check_installation
from mrcnn.config import Config


class _FullSizeConfig(Config):
    """Enough work for a GPU that the figure is not just the overhead of a step."""

    NUM_CLASSES = 4
    BACKBONE = "resnet50"
    IMAGES_PER_GPU = 1
    HEAD_INIT = "fine_tuning"
    USE_GT_ROIS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--replicas", type=positive_int, metavar="N", help="(default: all GPUs, or 2 on the CPU)")
    parser.add_argument("--device", choices=["auto", "cpu"], help="'cpu' leaves the GPUs alone")
    parser.add_argument("--steps", type=positive_int, default=10, metavar="N", help="steps to time (default: 10)")


def _print_setup() -> int:
    """Returns the number of GPUs."""
    import keras
    import tensorflow as tf

    build, gpus = tf.sysconfig.get_build_info(), tf.config.list_physical_devices("GPU")
    libraries = " ".join(["CUDA", build.get("cuda_version", "")]).strip()
    if "cudnn_version" in build:
        libraries += f", cuDNN {build['cudnn_version']}"
    print(f"mask-rcnn {__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(f"TensorFlow {tf.__version__}, Keras {keras.__version__}, NumPy {metadata.version('numpy')}")
    print(f"TensorFlow is built {f'for {libraries}' if build.get('is_cuda_build') else 'without CUDA'}.")
    for index, gpu in enumerate(gpus):
        details = tf.config.experimental.get_device_details(gpu)
        print(f"GPU {index}: {details.get('device_name')}, compute capability {details.get('compute_capability')}")
    if not gpus:
        print("No GPU found. If there is one, check nvidia-smi and CUDA_VISIBLE_DEVICES, and install the [gpu] extra.")
    return len(gpus)


def run(arguments: argparse.Namespace) -> int:
    check_installation()
    import tensorflow as tf

    from mrcnn.engine import diagnosis

    gpus = _print_setup()
    small = DemoConfig()
    if (arguments.device or small.DEVICE) == "cpu":
        gpus = 0
    replicas = max(arguments.replicas or gpus, 2)
    small.DEVICE = "auto" if gpus > 1 or (gpus and (arguments.replicas or 1) > 1) else "cpu"
    where = "the CPU" if small.DEVICE == "cpu" else "GPUs"

    # TensorFloat-32 keeps ten bits, which is too few to tell a fault from rounding.
    tensor_float = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    agreement = diagnosis.compare_with_one(small, replicas)
    tf.config.experimental.enable_tensor_float_32_execution(tensor_float)
    print(
        f"\n1 against {replicas} replicas on {where}: losses differ by {agreement.losses:.1e} and the update by "
        f"{agreement.update:.1e}, of {diagnosis.ALLOWED_ERROR:g} allowed: {'OK' if agreement.holds else 'FAILED'}"
    )
    if not agreement.holds:
        print("Do not train on several replicas here. On GPUs, try again with NCCL_P2P_DISABLE=1.")

    timed = _FullSizeConfig() if gpus else small
    counts = [1] if gpus and small.DEVICE == "cpu" else [replicas, 1]
    rates = {count: diagnosis.images_per_second(timed, count, arguments.steps) for count in counts}
    print(f"Training {timed.BACKBONE} at {timed.IMAGE_MAX_DIM} pixels, {timed.IMAGES_PER_GPU} image(s) a replica:")
    for count, rate in sorted(rates.items()):
        print(f"  {count} replica(s): {rate:.3g} images/s, {rate / rates[1]:.2f} times one")
    if not gpus:
        print("Replicas on a CPU share its cores, so expect no gain.")
    return int(not agreement.holds)
