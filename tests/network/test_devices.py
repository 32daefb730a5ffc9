import pytest
import tensorflow as tf

from mrcnn.model import DeviceError, MaskRCNN
from mrcnn.network.distribute import devices
from mrcnn.network.variables import flat_variables
from mrcnn.parallel_model import ParallelModel
from tests.support import run_python, tiny_config


def test_too_few_gpus_is_an_error_that_lists_the_devices():
    with pytest.raises(DeviceError, match=r"GPU_COUNT is 64.*Devices found: CPU:0.*MRCNN_DEVICE=cpu"):
        MaskRCNN("training", tiny_config(DEVICE="auto", GPU_COUNT=64), None)


def test_replicas_are_mirrored_on_devices_of_their_own():
    model = MaskRCNN("training", tiny_config(GPU_COUNT=3), None)
    assert isinstance(model.keras_model, ParallelModel)
    assert isinstance(model.keras_model.replicas.strategy, tf.distribute.MirroredStrategy)
    kernel = flat_variables(model.inner_model)["fpn_p2/kernel"]
    assert [copy.device[-5:] for copy in kernel.values] == ["CPU:0", "CPU:1", "CPU:2"]


def test_the_environment_variable_gives_cpu_replicas_even_after_tensorflow_has_started():
    script = """
import tensorflow as tf
tf.ones(1) + 1
from mrcnn.config import Config
from mrcnn.network.distribute.replicas import local_replicas
from mrcnn.network.replica_sums import sum_over_replicas
replicas = local_replicas(2, Config().DEVICE)
print("sums", *map(float, tf.function(lambda: replicas.run(sum_over_replicas, [tf.ones([]), tf.ones([]) * 2]))()))
"""
    assert "sums 3.0 3.0" in run_python("-c", script, env={"MRCNN_DEVICE": "cpu"})


def test_only_the_gpus_in_use_are_claimed_and_their_memory_grows(monkeypatch):
    """These tests use a stand-in for TensorFlow's device list, since the tests run without GPUs."""
    gpus = [tf.config.PhysicalDevice(f"/physical_device:GPU:{index}", "GPU") for index in range(4)]
    visible, growing = list(gpus), []
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda: gpus)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: list(visible))
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda kept, kind: visible.__setitem__(slice(None), kept))
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda gpu: None)
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", lambda gpu, on: growing.append((gpu, on)))
    assert devices.device_kind(2, "auto") == "GPU"
    assert (visible, growing) == (gpus[:2], [(gpus[0], True), (gpus[1], True)])
    with pytest.raises(DeviceError, match="build the one with the most first"):
        devices.device_kind(4, "auto")
