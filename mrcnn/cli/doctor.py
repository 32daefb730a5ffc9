"""Print versions and devices, check that several replicas train as one does, and measure where the time goes."""

import argparse
import contextlib
import platform
from importlib import metadata

from mrcnn import __version__, datasets
from mrcnn.compatibility import check_installation
from mrcnn.config import Config
from mrcnn.demo import DemoConfig
from mrcnn.scripting.options import positive_int
from mrcnn.startup import start_tensorflow


class _FullSizeConfig(Config):
    """A network that gives a GPU enough work, so that the timing is not just the overhead of a step."""

    NUM_CLASSES = 4
    BACKBONE = "resnet50"
    IMAGES_PER_GPU = 1
    HEAD_INIT = "fine_tuning"
    USE_GT_ROIS = True


_ADVICE = {
    None: "none; little time is lost",
    "loader": "the loader. Give the job more cores, raise DATA_WORKERS, or store smaller images",
    "host": "the host, which launches work too slowly. Raise IMAGES_PER_GPU, or give the job more cores",
    "network": "the network between the GPUs. See `nvidia-smi topo -m` and NCCL_DEBUG=INFO, or raise IMAGES_PER_GPU",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--replicas", type=positive_int, metavar="N", help="(default: all GPUs, or 2 on the CPU)")
    parser.add_argument("--device", choices=["auto", "cpu"], help="'cpu' leaves the GPUs alone")
    parser.add_argument("--steps", type=positive_int, metavar="N", help="steps to time (default: 50 on GPUs, else 10)")
    parser.add_argument("--data", metavar="PATH", help="time the loader on this dataset, not on generated shapes")


def _print_setup() -> int:
    """Print the versions and the devices, and return the number of GPUs."""
    import keras
    import loky
    import tensorflow as tf

    build, gpus = tf.sysconfig.get_build_info(), tf.config.list_physical_devices("GPU")
    libraries = " ".join(["CUDA", build.get("cuda_version", "")]).strip()
    if "cudnn_version" in build:
        libraries += f", cuDNN {build['cudnn_version']}"
    print(f"mask-rcnn {__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(f"{loky.cpu_count()} usable cores")
    print(f"TensorFlow {tf.__version__}, Keras {keras.__version__}, NumPy {metadata.version('numpy')}")
    print(f"TensorFlow is built {f'for {libraries}' if build.get('is_cuda_build') else 'without CUDA'}.")
    for index, gpu in enumerate(gpus):
        details = tf.config.experimental.get_device_details(gpu)
        print(f"GPU {index}: {details.get('device_name')}, compute capability {details.get('compute_capability')}")
    for package in ("nvidia-cudnn-cu12", "nvidia-nccl-cu12") if gpus else ():
        with contextlib.suppress(metadata.PackageNotFoundError):
            print(package, metadata.version(package))
    if not gpus:
        print("No GPU found. If there is one, check nvidia-smi and CUDA_VISIBLE_DEVICES, and install the [gpu] extra.")
    return len(gpus)


def run(arguments: argparse.Namespace) -> int:
    check_installation()
    dataset = datasets.load(arguments.data) if arguments.data else None
    start_tensorflow(arguments.device)
    import tensorflow as tf

    from mrcnn.training import doctor

    gpus = _print_setup()
    small = DemoConfig()
    if (arguments.device or small.DEVICE) == "cpu":
        gpus = 0
    steps = arguments.steps or (50 if gpus else 10)
    replicas = max(arguments.replicas or gpus, 2)
    small.DEVICE = "auto" if gpus > 1 or (gpus and (arguments.replicas or 1) > 1) else "cpu"
    where = "the CPU" if small.DEVICE == "cpu" else "GPUs"

    # TensorFloat-32 keeps ten bits, which is too few to tell a fault from rounding.
    tensor_float = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    agreement = doctor.compare_with_one(small, replicas)
    tf.config.experimental.enable_tensor_float_32_execution(tensor_float)
    print(
        f"\n1 against {replicas} replicas on {where}: losses differ by {agreement.losses:.1e} and the update by "
        f"{agreement.update:.1e}, of {doctor.ALLOWED_ERROR:g} allowed: {'OK' if agreement.holds else 'FAILED'}"
    )
    if not agreement.holds:
        print("Do not train on several replicas here. On GPUs, try again with NCCL_P2P_DISABLE=1, or MRCNN_NCCL=off.")

    timed = _FullSizeConfig() if gpus else small
    counts = [1] if gpus and small.DEVICE == "cpu" else [replicas, 1]
    paces = {count: doctor.measure_pace(timed, count, steps, dataset) for count in counts}
    print(
        f"Training {timed.BACKBONE} at {timed.IMAGE_MAX_DIM} pixels on {arguments.data or 'generated shapes'}, "
        f"{timed.IMAGES_PER_GPU} image(s) a replica, {steps} steps:"
    )
    for count, pace in sorted(paces.items()):
        rate = pace.images_per_second
        print(f"  {count} replica(s): {rate:.3g} images/s, {rate / paces[1].images_per_second:.2f} times one")
        if pace.busy:
            print("    busy: " + ", ".join(f"GPU {index} {share:.0%}" for index, share in enumerate(pace.busy)))
        elif gpus:
            print("    busy: not known, since nvidia-smi gave no readings; the figures below count whole steps as busy")
        shares = doctor.lost_time(pace, paces[1])
        if not gpus:
            del shares["network"]  # On a CPU, this loss cannot be told from the replicas' sharing of the cores.
        print("    time lost: " + ", ".join(f"{cause} {share:.0%}" for cause, share in shares.items()))
        print(f"    likely cause: {_ADVICE[doctor.likely_cause(shares)]}")
    if not gpus:
        print("Replicas on a CPU share its cores, so expect no gain.")
    return int(not agreement.holds)
