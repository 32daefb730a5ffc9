"""Matching by name: what loads, what is reported and what is refused."""

import ast

import numpy as np
import pytest

from mrcnn.weights.matching import LoadReport, match_weights
from mrcnn.weights.stored import StoredWeights

pytestmark = pytest.mark.filterwarnings("error")

RPN = ["rpn_conv_shared", "rpn_class_raw"]
CLASS_LAYERS = ["mrcnn_class_logits", "mrcnn_bbox_fc", "mrcnn_mask"]


def model(classes=3, channels=3, stem="conv1", width=5):
    return {
        stem: {f"{stem}/kernel": (3, 3, channels, 4), f"{stem}/bias": (4,)},
        "rpn_model": {f"{layer}/kernel": (1, 1, 4, 4) for layer in RPN},
        "mrcnn_class_logits": {"mrcnn_class_logits/kernel": (width, classes), "mrcnn_class_logits/bias": (classes,)},
        "mrcnn_bbox_fc": {"mrcnn_bbox_fc/kernel": (width, 4 * classes)},
        "mrcnn_mask": {"mrcnn_mask/kernel": (1, 1, 3, classes)},
    }


def saved(shapes, backbone=None):
    rng = np.random.default_rng(0)
    groups = {g: {key: rng.normal(size=s).astype(np.float32) for key, s in ws.items()} for g, ws in shapes.items()}
    return StoredWeights("old.h5", groups, backbone=backbone)


def test_names_decide_and_order_does_not():
    stored = saved({group: dict(reversed(ws.items())) for group, ws in reversed(model().items())})
    arrays, report = match_weights(stored, model(), None, None)
    np.testing.assert_equal(arrays, {key: array for ws in stored.groups.values() for key, array in ws.items()})
    assert report == LoadReport(loaded=["conv1", *RPN, *CLASS_LAYERS], source="old.h5")


def test_report_accounts_for_every_layer():
    stored = saved({**model(), "old": {"old/bias": (1,)}, "older": {"older/bias": (1,)}})
    arrays, report = match_weights(stored, {**model(), "new": {"new/bias": (1,)}}, ["rpn_model", "older"], None)
    assert {key.split("/")[0] for key in arrays} == {"conv1", *CLASS_LAYERS}
    assert str(report).splitlines() == [
        "Loaded 4 of 7 layers from old.h5",
        "  excluded (3): rpn_conv_shared, rpn_class_raw, older",
        "  skipped, not in the model (1): old",
        "  left random (3): rpn_conv_shared, rpn_class_raw, new",
    ]


def test_long_lists_are_abbreviated():
    text = str(LoadReport(left_random=[f"l{i}" for i in range(100)]))
    assert text.endswith("left random (100): l0, l1, l2, l3, ... 95 more ..., l99")


def test_exclude_as_one_name_inside_a_group():
    report = match_weights(saved(model()), model(), "rpn_class_raw", None)[1]
    assert report.excluded == report.left_random == ["rpn_class_raw"]


def test_misspelt_exclude_warns():
    with pytest.warns(UserWarning, match='"mrcnn_bbox_cf".*nearest name is "mrcnn_bbox_fc"'):
        match_weights(saved(model()), model(), ["mrcnn_bbox_cf"], None)


def test_the_tutorials_exclude_line_is_quiet():
    report = match_weights(saved(model(81)), model(2), [*CLASS_LAYERS, "mrcnn_bbox"], None)[1]
    assert report.left_random == CLASS_LAYERS


@pytest.mark.parametrize("exclude", [[], ["conv1"], ["mrcnn_class_logits", "mrcnn_mask"]])
def test_class_count_mismatch_gives_a_line_that_works(exclude):
    with pytest.raises(ValueError, match=r"81 classes.*NUM_CLASSES = 2 ") as caught:
        match_weights(saved(model(81)), model(2), exclude, None)
    pasted = ast.literal_eval(str(caught.value).split("exclude=")[1])
    report = match_weights(saved(model(81)), model(2), pasted, None)[1]
    assert set(report.left_random) == {*exclude, *CLASS_LAYERS}


def test_other_shape_mismatch_is_not_blamed_on_classes():
    with pytest.raises(ValueError, match=r"mrcnn_bbox_fc/kernel: \(6, 12\) in the model, \(5, 12\) in") as caught:
        match_weights(saved(model()), model(width=6), None, None)
    assert "NUM_CLASSES" not in str(caught.value)


def test_nothing_matches():
    with pytest.raises(ValueError, match=r"Nothing would be loaded from old\.h5.*\[other\].*conv1"):
        match_weights(saved({"other": {"other/bias": (1,)}}), model(), None, None)
    with pytest.raises(ValueError, match="shorten exclude"):
        match_weights(saved(model()), model(), list(model()), None)


def test_partial_layer_in_either_direction():
    partial = model()
    del partial["conv1"]["conv1/bias"]
    for in_file, in_model in [(partial, model()), (model(), partial)]:
        with pytest.raises(ValueError, match=r"Layer conv1 .*whole or not at all"):
            match_weights(saved(in_file), in_model, None, None)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_non_finite_values(value):
    stored = saved(model())
    stored.groups["conv1"]["conv1/bias"][2] = value
    with pytest.raises(ValueError, match="NaN or infinity in conv1/bias"):
        match_weights(stored, model(), None, None)
    assert match_weights(stored, model(), "conv1", None)[1].left_random == ["conv1"]


STEMS = {"torch_resnet18": "res1_stem", "torch_resnet34": "res1_stem", "resnet50": "conv1", None: "mine"}


@pytest.mark.parametrize(
    ("needed", "actual"),
    [
        ("torch_resnet18", "torch_resnet34"),
        ("torch_resnet18", "resnet50"),
        ("torch_resnet18", None),
        ("resnet50", "torch_resnet18"),
    ],
)
def test_another_backbone_is_refused_unless_excluded(needed, actual):
    stored, wanted = saved(model(stem=STEMS[needed]), needed), model(stem=STEMS[actual])
    with pytest.raises(ValueError, match=f'Set BACKBONE = "{needed}"'):
        match_weights(stored, wanted, None, actual)
    assert match_weights(stored, wanted, STEMS[needed], actual)[1].loaded == [*RPN, *CLASS_LAYERS]


@pytest.mark.parametrize(
    ("needed", "stem", "actual", "left"),
    [
        ("resnet50", "conv1", "resnet101", []),
        ("resnet50", "mine", None, ["mine"]),
        ("torch_resnet18", "res1_stem", None, []),
    ],
)
def test_backbones_that_may_differ(needed, stem, actual, left):
    stored = saved(model(stem=STEMS[needed]), needed)
    assert match_weights(stored, model(stem=stem), None, actual)[1].left_random == left


@pytest.mark.parametrize("channels", [1, 2, 4, 8])
def test_adapted_stem_answers_a_grey_patch_as_before(channels):
    stored = saved(model())
    rgb = stored.groups["conv1"]["conv1/kernel"].copy()
    arrays, report = match_weights(stored, model(channels=channels), None, None)
    kernel, patch = arrays["conv1/kernel"], np.arange(9.0).reshape(3, 3)
    assert (kernel.shape, kernel.dtype, report.adapted) == ((3, 3, channels, 4), np.float32, ["conv1"])
    np.testing.assert_allclose(np.einsum("hw,hwco->o", patch, kernel), np.einsum("hw,hwco->o", patch, rgb), atol=1e-4)
    assert np.abs(kernel).sum((0, 1, 3)).all()
    if channels > 3:
        np.testing.assert_allclose(kernel[:, :, :3] * channels / 3, rgb, rtol=1e-5)
    np.testing.assert_array_equal(stored.groups["conv1"]["conv1/kernel"], rgb)


def test_only_an_rgb_first_convolution_is_adapted():
    with pytest.raises(ValueError, match="conv1/kernel"):
        match_weights(saved(model(channels=4)), model(), None, None)
    with pytest.raises(ValueError, match="mrcnn_mask/kernel"):
        match_weights(saved(model()), {**model(), "mrcnn_mask": {"mrcnn_mask/kernel": (1, 1, 4, 3)}}, None, None)


@pytest.mark.parametrize(
    ("in_file", "in_model", "expected"),
    [
        (["block", "block_1"], ["block", "block_1"], {"block": 0, "block_1": 1}),
        (["block_1", "block_2"], ["block_2", "block_1"], {"block_1": 0, "block_2": 1}),
        (["block_2", "block_1_1"], ["block", "block_1"], {"block": 0, "block_1": 1}),
        (["a_1", "b_1"], ["b", "a"], {"a": 0, "b": 1}),
        (["a", "block_1"], ["a", "block"], {"a": 0}),
        (["inner/a", "inner/b"], ["a", "b"], {"a": 0, "b": 1}),
        (["a/conv2d", "b/conv2d_1"], ["a", "b"], {"a": 0, "b": 1}),
        (["conv2d_7"], ["trunk"], {"trunk": 0}),
    ],
)
def test_layer_names_inside_a_nested_model(in_file, in_model, expected):
    stored = StoredWeights("", {"trunk": {f"{name}/bias": np.float32([i]) for i, name in enumerate(in_file)}})
    arrays, _ = match_weights(stored, {"trunk": {f"{name}/bias": (1,) for name in in_model}}, None, None)
    assert {key.removesuffix("/bias"): array[0] for key, array in arrays.items()} == expected


def test_flat_and_nested_models_share_weights():
    flat = {"a": {"a/bias": (1,)}, "b": {"b/bias": (2,)}}
    nested = {"trunk": {"a/bias": (1,), "b/bias": (2,)}}
    for in_file, in_model in [(flat, nested), (nested, flat)]:
        assert match_weights(saved(in_file), in_model, None, None)[1].loaded == ["a", "b"]


def test_a_name_used_twice_is_never_guessed():
    twice = {"left": {"a/bias": (1,)}, "right": {"a/bias": (1,)}}
    with pytest.raises(ValueError, match="in each of left, right"):
        match_weights(saved(twice), {"a": {"a/bias": (1,)}}, None, None)
    with pytest.raises(ValueError, match="in both left and right"):
        match_weights(saved(twice), twice, None, None)
    stored = saved(twice)
    arrays, _ = match_weights(stored, {"a": {"a/bias": (1,)}}, "left", None)
    assert arrays["a/bias"] == stored.groups["right"]["a/bias"]
