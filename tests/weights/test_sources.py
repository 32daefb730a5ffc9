"""Local files, hub names and the timm name map."""

import json
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mrcnn.weights.foreign.resnet import convert_torch_resnet
from mrcnn.weights.h5 import write_h5
from mrcnn.weights.sources import open_weights
from mrcnn.weights.stored import StoredWeights


def resnet(depths=(2, 2, 2, 2), bottleneck=False, widen=1, groups=1):
    """A state dict with torchvision's keys and shapes, full of zeros."""
    state = {}

    def add(convolution, norm, outputs, inputs, size):
        state[f"{convolution}.weight"] = np.zeros((outputs, inputs, size, size), np.float32)
        for role in ("weight", "bias", "running_mean", "running_var"):
            state[f"{norm}.{role}"] = np.zeros(outputs, np.float32)
        state[f"{norm}.num_batches_tracked"] = np.array(0)

    add("conv1", "bn1", 64, 3, 7)
    inputs = 64
    for layer, (planes, depth) in enumerate(zip((64, 128, 256, 512), depths, strict=True), 1):
        outputs, inner = (planes * 4, planes * widen) if bottleneck else (planes, planes)
        for block in range(depth):
            at = f"layer{layer}.{block}"
            add(f"{at}.conv1", f"{at}.bn1", inner, inputs, 1 if bottleneck else 3)
            add(f"{at}.conv2", f"{at}.bn2", inner, inner // groups, 3)
            if bottleneck:
                add(f"{at}.conv3", f"{at}.bn3", outputs, inner, 1)
            if block == 0 and (layer > 1 or bottleneck):
                add(f"{at}.downsample.0", f"{at}.downsample.1", outputs, inputs, 1)
            inputs = outputs
    return {**state, "fc.weight": np.zeros((1000, inputs), np.float32), "fc.bias": np.zeros(1000, np.float32)}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Stand in for the hub's client with the files in a folder, and list what is asked of it."""
    asked = []

    def download(name, filename):
        asked.append((name, filename))
        if not (tmp_path / filename).exists():
            raise ConnectionError("no route")
        return str(tmp_path / filename)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    return asked


# torchvision's published parameter counts, which include the classifier.
@pytest.mark.parametrize(
    ("backbone", "depths", "features", "parameters"),
    [
        ("torch_resnet18", (2, 2, 2, 2), 512, 11_689_512),
        ("torch_resnet34", (3, 4, 6, 3), 512, 21_797_672),
        ("torch_resnet50", (3, 4, 6, 3), 2048, 25_557_032),
        ("torch_resnet101", (3, 4, 23, 3), 2048, 44_549_160),
    ],
)
def test_every_parameter_is_kept(backbone, depths, features, parameters):
    stored = convert_torch_resnet(resnet(depths, features == 2048), "x")
    kept = sum(array.size for group in stored.groups.values() for key, array in group.items() if "moving" not in key)
    assert (stored.backbone, kept) == (backbone, parameters - 1000 * (features + 1))


def test_local_safetensors_is_told_by_content_and_renamed(tmp_path):
    state = resnet()
    state["conv1.weight"][5, 2, 0, 6] = 1
    state["layer3.1.conv2.weight"][7, 9, 1, 2] = 2
    state["layer2.0.downsample.0.weight"][100, 3, 0, 0] = 3
    state["layer2.0.downsample.1.running_var"][4] = 4
    state["layer4.0.bn1.weight"][8] = 5
    state["layer1.1.bn2.bias"][1] = 6
    state["bn1.running_mean"] = np.float16([7] + [0] * 63)
    save_file(state, tmp_path / "misnamed.h5")
    stored = open_weights(tmp_path / "misnamed.h5")
    arrays = {(group, key): array for group, weights in stored.groups.items() for key, array in weights.items()}
    assert all(array.dtype == np.float32 and key.startswith(f"{group}/") for (group, key), array in arrays.items())
    assert {key: (np.argwhere(a).tolist(), a.max()) for (_, key), a in arrays.items() if a.any()} == {
        "res1_stem/kernel": ([[0, 6, 2, 5]], 1),
        "res4_1_conv2/kernel": ([[1, 2, 9, 7]], 2),
        "res3_0_shortcut/kernel": ([[0, 0, 3, 100]], 3),
        "bn3_0_shortcut/moving_variance": ([[4]], 4),
        "bn5_0_conv1/gamma": ([[8]], 5),
        "bn2_1_conv2/beta": ([[1]], 6),
        "bn1_stem/moving_mean": ([[0]], 7),
    }
    write_h5(tmp_path / "plain.h5", StoredWeights("", stored.groups))
    assert open_weights(tmp_path / "plain.h5").backbone == "torch_resnet18"


@pytest.mark.parametrize("variant", [{"widen": 2}, {"widen": 4, "groups": 64}], ids=["wide", "resnext_64x4d"])
def test_look_alikes_by_shape(variant):
    with pytest.raises(ValueError, match=r"not a supported ResNet.*other shapes: layer1\.0\.conv"):
        convert_torch_resnet(resnet((3, 4, 6, 3), True, **variant), "x")


def test_look_alikes_by_key():
    deep_stem = {
        name.replace("conv1.", "conv1.0.") if name == "conv1.weight" else name: a for name, a in resnet().items()
    }
    with pytest.raises(ValueError, match=r"unknown keys: conv1\.0\.weight; missing keys: conv1\.weight"):
        convert_torch_resnet(deep_stem, "x")
    with pytest.raises(ValueError, match=r"unknown keys: layer1\.0\.se\.fc1\.weight"):
        convert_torch_resnet({**resnet(), "layer1.0.se.fc1.weight": np.zeros(1)}, "x")


def test_cut_off_safetensors(tmp_path):
    path = tmp_path / "a.safetensors"
    save_file({"conv1.weight": np.zeros(100)}, path)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ValueError, match=r"a\.safetensors is damaged or cut off"):
        open_weights(path)


@pytest.mark.parametrize(
    "path", ["logs/x.h5", "logs/mask_rcnn_0001", "x.h5", "timm/x.h5", "timm/model.safetensors", ""]
)
def test_a_mistyped_path_stays_local(hub, path):
    with pytest.raises(FileNotFoundError, match="no weights file"):
        open_weights(path)
    assert not hub


def test_a_local_file_wins_over_a_hub_name(hub):
    write_h5("timm/resnet18.a1_in1k", StoredWeights("", {"a": {"a/bias": np.ones(1)}}))
    assert list(open_weights("timm/resnet18.a1_in1k").groups) == ["a"]
    assert not hub


@pytest.mark.parametrize("letter", ["h", "/", ":", "."])
def test_indexing_find_last(letter):
    with pytest.raises(FileNotFoundError, match=r"find_last\(\)\[1\]"):
        open_weights(letter)


def test_other_mistaken_sources(hub):
    with pytest.raises(TypeError, match="got None"):
        open_weights(None)
    with pytest.raises(FileNotFoundError, match="whole name"):
        open_weights("resnet18.a1_in1k")
    with pytest.raises(OSError, match=r"timm/resnet18\.typo.*Check the name.*no route"):
        open_weights("timm/resnet18.typo")


@pytest.mark.parametrize(
    ("description", "words"),
    [
        ({"architecture": "resnetaa50"}, "is a resnetaa50"),
        ({"architecture": "resnet50", "pretrained_cfg": {"std": [0.5] * 3}}, "input std"),
    ],
)
def test_an_unsupported_hub_model_is_refused_before_its_weights_download(hub, description, words):
    Path("config.json").write_text(json.dumps(description))
    with pytest.raises(ValueError, match=words):
        open_weights("timm/other")
    assert hub == [("timm/other", "config.json")]


@pytest.mark.slow
@pytest.mark.parametrize("depth", [18, 50])
def test_the_hubs_resnets(depth):
    name = f"timm/resnet{depth}.a1_in1k"
    stored = open_weights(name)
    original = load_file(huggingface_hub.hf_hub_download(name, "model.safetensors"))
    assert (stored.source, stored.backbone) == (name, f"torch_resnet{depth}")
    # Five arrays for each convolution with its batch norm; the file also has a counter each, and the classifier's two.
    assert sum(map(len, stored.groups.values())) == (len(original) - 2) // 6 * 5
    kernel = stored.groups["res5_1_conv2"]["res5_1_conv2/kernel"]
    np.testing.assert_array_equal(kernel, np.einsum("oihw->hwio", original["layer4.1.conv2.weight"]))
