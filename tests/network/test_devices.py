import pytest
import tensorflow as tf

from mrcnn.model import DeviceError, MaskRCNN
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


@pytest.mark.gpu
def test_the_tests_reach_a_gpu_only_when_they_are_asked_to(request):
    gpus = tf.config.list_physical_devices("GPU")
    assert request.config.option.markexpr.startswith("gpu") or not gpus
    model = MaskRCNN("training", tiny_config(GPU_COUNT=2), None)
    kernel, kind = flat_variables(model.inner_model)["fpn_p2/kernel"], "GPU" if gpus else "CPU"
    assert [copy.device[-5:] for copy in kernel.values] == [f"{kind}:0", f"{kind}:1"]
