"""Where `mrcnn doctor` says that the time goes. A script stands in for nvidia-smi."""

import os
import sys
import time

import pytest

from mrcnn.training.doctor_pace import Pace, likely_cause, lost_time, measure_pace, sampling_gpus
from tests.support import Data, tiny_config

NVIDIA_SMI = f"""#!{sys.executable}
import time
while True:
    print("0, GPU-aaaa, 10\\n1, GPU-bbbb, 90\\n2, GPU-cccc, [N/A]\\n3, GPU-dddd, 40", flush=True)
    time.sleep(0.02)
"""


def test_each_gpu_in_use_gets_its_own_readings(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with sampling_gpus(["2"]) as split, sampling_gpus(["3", "GPU-bb"]) as usage:
        deadline = time.monotonic() + 60
        while not usage.busy_between(0, deadline) and time.monotonic() < deadline:
            time.sleep(0.05)
    assert usage.busy_between(0, deadline) == pytest.approx([0.4, 0.9])
    assert usage.busy_between(deadline, deadline + 1) is None
    assert split.busy_between(0, deadline) is None


@pytest.mark.parametrize(
    ("pace", "cause"),
    [
        (Pace(8, 0.105, 0.104, 0, [0.95] * 4), None),
        (Pace(8, 0.2, 0.1, 0.1, [0.48] * 4), "loader"),
        (Pace(8, 0.2, 0.2, 0, [0.48] * 4), "host"),
        (Pace(8, 0.2, 0.2, 0, [0.97] * 4), "network"),
    ],
)
def test_the_likely_cause(pace, cause):
    assert likely_cause(lost_time(pace, alone=Pace(2, 0.1, 0.1, 0, [0.95]))) == cause


def test_a_slow_dataset_is_put_down_to_the_loader():
    class Slow(Data):
        def load_image(self, image_id):
            time.sleep(1)
            return super().load_image(image_id)

    pace = measure_pace(tiny_config(), 1, 2, Slow())
    assert likely_cause(lost_time(pace, pace)) == "loader"
