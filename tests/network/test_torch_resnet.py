import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file

from mrcnn.model import MaskRCNN
from tests.support import Data, tiny_config


def pytorch_stages(state, image):
    """C2 to C5 [H, W, C] by PyTorch's conventions, in NumPy and from the file's own keys."""

    def windows(x, size, stride, fill):
        padded = np.pad(x, [(size // 2,) * 2] * 2 + [(0, 0)], constant_values=fill)
        return sliding_window_view(padded, (size, size), (0, 1))[::stride, ::stride]

    def conv_bn(x, conv, bn, stride=1):
        kernel = state[f"{conv}.weight"]
        x = np.tensordot(windows(x, kernel.shape[-1], stride, 0), kernel, ((2, 3, 4), (1, 2, 3)))
        x = (x - state[f"{bn}.running_mean"]) / np.sqrt(state[f"{bn}.running_var"] + 1e-5)
        return x * state[f"{bn}.weight"] + state[f"{bn}.bias"]

    x = conv_bn((image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], "conv1", "bn1", 2)
    x, stages = windows(x.clip(0), 3, 2, -np.inf).max((3, 4)), {}
    convs = 3 if "layer1.0.conv3.weight" in state else 2
    for block in sorted(key.removesuffix(".conv1.weight") for key in state if key.endswith(".conv1.weight")):
        stride, y = 2 if block.endswith(".0") and block != "layer1.0" else 1, x
        for n in range(1, convs + 1):
            y = conv_bn(y.clip(0), f"{block}.conv{n}", f"{block}.bn{n}", stride if n == convs - 1 else 1)
        if f"{block}.downsample.0.weight" in state:
            x = conv_bn(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).clip(0)
        stages[int(block[5]) + 1] = block[7:], x
    return {f"res{stage}_{block}_out": x for stage, (block, x) in stages.items()}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:These layers were left random")
@pytest.mark.parametrize("depth", [18, 50])
def test_timms_weights_give_pytorchs_features(depth):
    name, image = f"timm/resnet{depth}.a1_in1k", Data().load_image(0)
    model = MaskRCNN("inference", tiny_config(BACKBONE=f"torch_resnet{depth}"), None)
    report = model.load_weights(name)
    assert all(layer.startswith(("fpn", "rpn", "mrcnn")) for layer in report.left_random)
    want = pytorch_stages(load_file(hf_hub_download(name, "model.safetensors")), image)
    got = model.run_graph([image], [(layer, model.keras_model.get_layer(layer).output) for layer in want])
    assert len(want) == 4
    for layer, features in want.items():
        assert np.abs(got[layer][0] - features).max() < 1e-4 * np.abs(features).max(), layer
