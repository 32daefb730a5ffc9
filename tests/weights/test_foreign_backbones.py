"""Telling ConvNeXt, DINOv2 and MobileNetV3 from their look-alikes. tests/foreign has the published files."""

import json

import huggingface_hub
import numpy as np
import pytest

from mrcnn.weights.foreign.backbones import CONVNEXT, DINOV2, MOBILENET, convert_backbone
from mrcnn.weights.foreign.key_plans import ConvNeXtDesign, ViTDesign, convnext_plan, dinov2_plan
from mrcnn.weights.sources import open_weights


def zeros(plan, prefix=""):
    return {prefix + key: np.broadcast_to(np.float32(0), shape) for key, (_, shape) in plan.items()}


# The libraries' parameter counts, less ConvNeXt's head for 1,000 classes and DINOv2's mask token.
@pytest.mark.parametrize(
    ("kind", "extra", "parameters"),
    [(CONVNEXT, "head.fc.bias", 28_589_128 - 769_000 - 1536), (DINOV2, "embeddings.mask_token", 22_056_576 - 384)],
    ids=["convnext", "dinov2"],
)
def test_a_backbone_is_found_inside_a_larger_model(kind, extra, parameters):
    others = {f"body.{extra}": np.zeros(1), "neck.weight": np.zeros(1)}
    stored = convert_backbone(zeros(kind.plan, "body.") | others, "x")
    assert (stored.backbone, stored.dropped) == (kind.backbone, list(others))
    assert sum(array.size for group in stored.groups.values() for array in group.values()) == parameters


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (
            zeros(convnext_plan(ConvNeXtDesign((3, 3, 27, 3), (96, 192, 384, 768)))),
            "ConvNeXt-T.*unknown keys: stages.2",
        ),
        (zeros(dinov2_plan(ViTDesign(12, 768, 12))), r"DINOv2 ViT-S.*other shapes: .*\(768, 3, 14, 14\)"),
        (zeros(DINOV2.plan) | {"embeddings.register_tokens": np.zeros(1)}, "unknown keys: embeddings.register_tokens"),
        ({k: x for k, x in zeros(DINOV2.plan).items() if k != "layernorm.bias"}, "missing keys: layernorm.bias"),
        (zeros(DINOV2.plan) | {"encoder.layer.0.attention.q_proj.bias": np.zeros(384)}, "under two names"),
        (zeros(DINOV2.plan, "student.") | zeros(DINOV2.plan, "teacher."), "2 backbones, under 'student.', 'teacher.'"),
        (zeros(MOBILENET.plan) | {"conv_stem.weight": np.zeros((24, 3, 3, 3))}, "MobileNetV3-Large.*other shapes"),
        ({"blocks.0.attn.qkv.weight": np.zeros(1)}, "no DINOv2 with transformers'.*blocks.0.attn.qkv"),
    ],
    ids=["deeper", "wider", "registers", "incomplete", "two names", "two networks", "wider mobilenet", "other keys"],
)
def test_a_look_alike_is_refused(state, message):
    with pytest.raises(ValueError, match=message):
        convert_backbone(state, "x")


def test_a_resnet_family_is_not_ignored():
    with pytest.raises(ValueError, match="holds no ResNet"):
        convert_backbone(zeros(CONVNEXT.plan), "x", family="torch")


@pytest.mark.parametrize(
    ("name", "description", "message"),
    [
        ("facebook/dinov2-base", {"hidden_size": 768}, "hidden_size = 768.*Use .*facebook/dinov2-small"),
        ("facebook/dinov2-other", {"num_attention_heads": 12}, "num_attention_heads = 12"),
        ("timm/convnext_small.fb_in22k", {"architecture": "convnext_small"}, "is a convnext_small"),
        ("timm/same_padding", {"architecture": "tf_mobilenetv3_large_100"}, "is a tf_mobilenetv3_large_100"),
        ("timm/other", {"architecture": "convnext_tiny", "pretrained_cfg": {"mean": [0.5] * 3}}, "input mean"),
    ],
)
def test_another_hub_model_is_refused_by_its_description(tmp_path, monkeypatch, name, description, message):
    (tmp_path / "config.json").write_text(json.dumps(description))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, filename: tmp_path / filename)
    with pytest.raises(ValueError, match=message):
        open_weights(name)
