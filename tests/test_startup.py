"""What starting TensorFlow prints, with a stand-in for it."""

import os

import pytest

from tests.support import TRAINED, finish, start_python

PREAMBLE = "WARNING: All log messages before absl::InitializeLog() is called are written to STDERR\n"
ONEDNN = "I0000 00:00:1.1 1 port.cc:153] oneDNN custom operations are on. You may see slightly different results.\n"
NO_DRIVER = (
    "E0000 00:00:1.1 1 cuda_platform.cc:57] failed call to cuInit: INTERNAL: CUDA error: UNKNOWN ERROR (303)\n"
    "=== Source Location Trace: === \nexternal/xla/xla/stream_executor/cuda/cuda_status.cc:50\n\n"
)
BAD_DRIVER = "E0000 00:00:1.1 1 cuda_platform.cc:57] failed call to cuInit: CUDA_ERROR_SYSTEM_DRIVER_MISMATCH\n"
TENSORFLOW = """
import os, types
os.write(2, {log!r}.encode())
{then}
config = types.SimpleNamespace(list_physical_devices=lambda kind: [])
"""
START = """
import os, sys
from mrcnn import startup
if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "unset":
    del os.environ["TF_CPP_MIN_LOG_LEVEL"]
startup.start_tensorflow()
print("level", os.environ["TF_CPP_MIN_LOG_LEVEL"], file=sys.stderr)
"""


def started(folder, log, then="", **env):
    (folder / "tensorflow.py").write_text(TENSORFLOW.format(log=log, then=then))
    defaults = {"TF_CPP_MIN_LOG_LEVEL": "unset", "MRCNN_VERSION_CHECK": "off"}
    return finish(start_python("-c", START, cwd=folder, env=defaults | env))[1]


def test_a_machine_without_a_gpu_hears_nothing(tmp_path):
    assert started(tmp_path, PREAMBLE + ONEDNN + NO_DRIVER) == "level 2\n"


def test_a_users_own_level_wins(tmp_path):
    assert started(tmp_path, PREAMBLE + NO_DRIVER, TF_CPP_MIN_LOG_LEVEL="0") == PREAMBLE + NO_DRIVER + "level 0\n"


def test_a_drivers_error_comes_out(tmp_path):
    assert started(tmp_path, PREAMBLE + BAD_DRIVER) == BAD_DRIVER + "level 2\n"


def test_the_last_words_of_a_crash_come_out(tmp_path):
    assert started(tmp_path, "F0000 This CPU has no AVX\n", then="os._exit(3)") == "F0000 This CPU has no AVX\n"


@pytest.mark.slow
def test_training_and_loading_are_quiet_with_the_real_tensorflow(tmp_path, monkeypatch):
    monkeypatch.delitem(os.environ, "TF_CPP_MIN_LOG_LEVEL")
    script = (
        "import sys, mrcnn; from tests.support import Data\n"
        "run = mrcnn.train(Data(2), Data(1), weights=sys.argv[1], size=64, epochs=1, DATA_WORKERS=0)\n"
        "mrcnn.load(run.best)(Data(1).load_image(0))"
    )
    code, output = finish(start_python("-c", script, TRAINED, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": "-1"}))
    assert code == 0, output
    assert not [word for word in ("cuInit", "PredictCost", "absl", ".cc:") if word in output], output
