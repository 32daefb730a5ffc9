"""Check that this machine's GPUs work and agree with its CPU, try training and detection, and time the training."""

import argparse
import textwrap

from mrcnn import datasets
from mrcnn.compatibility import check_installation
from mrcnn.scripting.options import positive_int
from mrcnn.startup import start_tensorflow

_CHECKS = ("setup", "replicas", "step", "detections", "train", "detect", "speed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--replicas", type=positive_int, metavar="N", help="(default: all GPUs, or 2 on the CPU)")
    parser.add_argument("--device", choices=["auto", "cpu"], help="'cpu' leaves the GPUs alone")
    parser.add_argument("--only", nargs="+", choices=_CHECKS, default=_CHECKS, help="run only setup and these checks")
    parser.add_argument("--steps", type=positive_int, metavar="N", help="steps to time (default: 50 on GPUs, else 10)")
    parser.add_argument("--data", metavar="PATH", help="time the loader on this dataset, not on generated shapes")


def run(arguments: argparse.Namespace) -> int:
    check_installation()
    dataset = datasets.load(arguments.data) if arguments.data else None
    start_tensorflow()
    from mrcnn.training.doctor import Doctor, describe_machine

    print(describe_machine(), end="\n\n")
    doctor, failed = Doctor(arguments.replicas, arguments.device, arguments.steps, dataset), []
    for name in (name for name in _CHECKS if name in ("setup", *arguments.only)):
        # The name comes first, so that it is on the screen if TensorFlow aborts or hangs.
        print(f"{name}: ", end="", flush=True)
        finding = doctor.run(name)
        print("OK" if finding.passed else "FAILED", textwrap.indent(finding.text, "  "), sep="\n", flush=True)
        if not finding.passed:
            failed.append(name)
    if failed:
        print(f"\nFailed: {', '.join(failed)}. If there was an error, MRCNN_TRACEBACK=1 shows where it arose.")
    return int(bool(failed))
