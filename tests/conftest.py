import os
import re
import signal

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "Agg")
for name in ("MRCNN_DEVICE", "TF_CONFIG", "SLURM_STEP_NUM_TASKS"):
    os.environ.pop(name, None)
# A job in the background inherits an ignored Ctrl-C, which tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

WHERE = pytest.StashKey[str]()


def asks_for_gpus(config):
    """Tell whether the run is `pytest -m gpu`, or a part of it such as `-m "gpu and not slow"`."""
    return re.fullmatch(r"gpu( and (?!.*\bor\b).*)?", config.option.markexpr.strip()) is not None


def pytest_configure(config):
    if not asks_for_gpus(config):
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        return
    from tests.support import use_real_gpus

    config.stash[WHERE] = use_real_gpus()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Keep the GPUs to one process."""
    return 0 if asks_for_gpus(config) else None


def pytest_terminal_summary(terminalreporter, config):
    if WHERE in config.stash:
        terminalreporter.write_line(config.stash[WHERE], bold=True)


def pytest_collection_finish():
    """Split the CPU before any test starts TensorFlow, if a collected test has imported it."""
    import sys

    if "tensorflow" in sys.modules:
        from mrcnn.network.distribute.devices import claim_cpus

        claim_cpus(8)


def forbid_skipping():
    report = yield
    if report.skipped and os.environ.get("MRCNN_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"Skipped, which MRCNN_NO_SKIPS forbids: {report.longrepr}"
    return report


pytest_runtest_makereport = pytest_make_collect_report = pytest.hookimpl(wrapper=True)(forbid_skipping)
