"""The contract that every backbone meets, and what happens to one that pads or strides otherwise."""

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

from mrcnn.datasets import Shapes
from mrcnn.model import Backbone, MaskRCNN, backbone_names, compute_backbone_shapes, register_backbone
from mrcnn.network.backbones.applications import APPLICATIONS
from mrcnn.network.backbones.declaration import layers_from_stage
from mrcnn.network.backbones.torch_resnet import GroupedConv
from mrcnn.network.variables import leaf_layers
from tests.support import tiny_config

pytestmark = pytest.mark.filterwarnings("ignore:These layers were left random")

QUICK = ("tiny", "torch_resnet18", "mobilenet_v3_large")


def quick_or_slow(names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.full) for name in names]


def build(backbone, mode="inference", folder=None, **settings):
    config = tiny_config(**{"IMAGE_MAX_DIM": 128, "RPN_ANCHOR_SCALES": (8, 16, 32, 64, 128), **settings})
    config.BACKBONE = backbone
    return MaskRCNN(mode, config, folder)


@pytest.mark.parametrize("name", quick_or_slow(backbone_names()))
def test_the_contract(name):
    model = build(name)
    network = model.network
    for size in [(128, 128), (96, 160)]:
        levels = network.pyramid.model(tf.random.stateless_normal([1, *size, 3], [0, 0]), training=False)
        assert [level.shape[1:3] for level in levels] == [[-(-side // 2**n) for side in size] for n in range(2, 7)]
        assert compute_backbone_shapes(model.config, size).tolist() == [level.shape[1:3] for level in levels]
        assert sum(network.rpn.model(level)[0].shape[1] for level in levels) == len(model.get_anchors(size))
        assert all(np.isfinite(level).all() for level in levels)

    weighted = {
        layer.name for layer in leaf_layers(keras.Model(network.pyramid.image, network.pyramid.stages)) if layer.weights
    }
    three, four, five = (
        weighted & layers_from_stage(network.pyramid.image, network.pyramid.stages, n) for n in (3, 4, 5)
    )
    assert set() < five < four < three < weighted
    if "res" in name or name == "tiny":
        assert four == {layer for layer in weighted if layer.removeprefix("res").removeprefix("bn")[0] in "45"}


@pytest.mark.parametrize("name", quick_or_slow(APPLICATIONS))
def test_keras_own_file_gives_keras_own_features(name, tmp_path):
    application, image = APPLICATIONS[name], Shapes([0], 128).load_image(0)
    make = getattr(tf.keras.applications, application.constructor)
    original, rng = make(include_top=False, weights=None, input_shape=(None, None, 3)), np.random.default_rng(0)
    for weight in original.weights:
        if len(weight.shape) == 1:
            weight.assign(rng.uniform(0.5, 1, weight.shape).astype(np.float32))
    # This is the layout of the published files, which Keras 3 still reads and no longer offers to write.
    write_as_keras_2(original, tmp_path / "notop.h5")
    model = build(name)
    report = model.load_weights(tmp_path / "notop.h5")
    assert not report.skipped
    assert all(layer.startswith(("fpn", "rpn", "mrcnn")) for layer in report.left_random)

    module = {"densenet121": "densenet", "mobilenet_v3_large": "mobilenet_v3", "convnext_tiny": "convnext"}
    scaled = getattr(tf.keras.applications, module.get(name, name.removesuffix("_s"))).preprocess_input
    want = application._trunk(original)[0](scaled(image[None].astype(np.float32)))
    ours = model.keras_model.get_layer(name)
    got = ours(model.keras_model.get_layer("input_scaling")(model.mold_inputs([image])[0]))
    for a, b in zip(got, want, strict=True):
        assert np.abs(a - b).max() < 1e-4 * np.abs(b).max()


def write_as_keras_2(model, path):
    with h5py.File(path, "w") as file:
        layers = [layer for layer in model.layers if layer.weights]
        file.attrs["layer_names"] = [f"layer{index}" for index in range(len(layers))]
        for index, layer in enumerate(layers):
            group, weights = file.create_group(f"layer{index}"), layer.trainable_weights + layer.non_trainable_weights
            group.attrs["weight_names"] = [f"w{number}" for number in range(len(weights))]
            for number, weight in enumerate(weights):
                group[f"w{number}"] = weight.numpy()


def valid_padding(image, strides=(2, 2, 2, 2, 2), **_):
    """Make a backbone of box blurs, which do not move a bright spot."""
    x, stages = image, []
    for stage, stride in enumerate(strides, 1):
        even = keras.initializers.Constant(1 / 27)
        stages.append(x := keras.layers.Conv2D(3, 3, stride, kernel_initializer=even, name=f"mine{stage}")(x))
    return stages


@pytest.mark.parametrize("size", [(256, 256), (192, 320)])
def test_maps_with_valid_padding_stay_under_their_anchors(size):
    model = build(valid_padding)
    aligned = [model.keras_model.get_layer(f"fpn_c{n}aligned").output for n in (2, 3, 4, 5)]
    spot = np.zeros((1, *size, 3), np.float32)
    spot[0, 100, 140] = 1
    for stride, level in zip((4, 8, 16, 32), keras.Model(model.keras_model.inputs[0], aligned)(spot), strict=True):
        heat = level.numpy()[0, ..., 0]
        assert heat.shape == (size[0] // stride, size[1] // stride)
        centre = [(heat * index).sum() / heat.sum() * stride for index in np.indices(heat.shape)]
        assert np.abs(np.subtract(centre, (100, 140))).max() <= stride / 2


def test_a_registered_backbone_trains_by_stage_and_reopens(tmp_path):
    register_backbone("mine", Backbone(valid_padding, mean=128, std=64, imagenet=lambda: "somewhere.h5"))
    model = build("mine", "training", tmp_path, STEPS_PER_EPOCH=1)
    assert model.get_imagenet_weights() == "somewhere.h5"
    model.train(Shapes([0]), None, 0.01, 1, "4+")
    assert [model.keras_model.get_layer(f"mine{n}").trainable for n in range(1, 6)] == [False] * 3 + [True] * 2
    reopened = MaskRCNN.from_checkpoint(model.find_last(), DEVICE="cpu", IMAGE_RESIZE_MODE="none")
    assert len(reopened.detect([np.zeros((64, 96, 3))])) == 1
    with pytest.raises(ValueError, match="needs sides of 64 pixels or more, and an image is 32 x 96"):
        reopened.detect([np.zeros((32, 96, 3))])
    with pytest.raises(ValueError, match="built-in"):
        register_backbone("resnet50", Backbone(valid_padding))


@pytest.mark.parametrize(
    ("backbone", "settings", "message"),
    [
        (lambda x, **_: valid_padding(x, (2, 3, 2, 2, 1)), {}, "C2 is 21 x 21, .* for 32 x 32. .* strides"),
        (lambda x, **_: valid_padding(x, (2, 2, 2, 1, 2)), {}, "C4 is 13 x 13, .* for 8 x 8. .* twice the one before"),
        (lambda x, **_: valid_padding(x, (1, 2, 2, 2, 2)), {}, r"set BACKBONE_STRIDES = \[2, 4, 8, 16, 32\]"),
        ("tiny", {"BACKBONE_STRIDES": [4, 8, 16, 32, 128]}, "set BACKBONE_STRIDES = .4, 8, 16, 32, 64."),
        (valid_padding, {"COMPUTE_BACKBONE_SHAPE": lambda _, shape: [[31, 31]] * 5}, "Delete COMPUTE_BACKBONE_SHAPE"),
    ],
)
def test_wrong_strides_are_refused_when_building(backbone, settings, message):
    with pytest.raises(ValueError, match=message):
        build(backbone, **settings)


def test_an_adapter_must_give_four_maps():
    register_backbone("two_maps", Backbone(valid_padding, adapter=lambda image, stages: stages[:2]))
    with pytest.raises(ValueError, match="adapter must return the four maps"):
        build("two_maps")


def test_grouped_convolution_is_one_convolution_for_each_group():
    layer, x = GroupedConv(3, 2, 8), tf.random.stateless_normal([2, 7, 9, 24], [1, 2])
    got = layer(x)
    pairs = zip(tf.split(x, 8, 3), tf.split(tf.convert_to_tensor(layer.kernel), 8, 3), strict=True)
    np.testing.assert_allclose(got, tf.concat([tf.nn.conv2d(a, b, 2, "VALID") for a, b in pairs], 3), atol=1e-5)
