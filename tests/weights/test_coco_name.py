"""The name "coco", served from this machine as a small detector with the keys of torchvision's second version."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save

import mrcnn
from mrcnn.cli import main
from mrcnn.model import MaskRCNN
from mrcnn.training.run_config import read_config
from mrcnn.weights import downloads, published
from mrcnn.weights.foreign.torchvision import convert_detector
from mrcnn.weights.sources import open_weights
from tests.support import TRAINED, Data, tiny_config, weights_in
from tests.weights.test_downloads import server  # noqa: F401
from tests.weights.test_sources import resnet

NAME = "torchvision/maskrcnn_resnet50_fpn_v2"
DOG = 18


def small_v2(depth=8, classes=91):
    """Random weights on a ResNet-18, which take everything for a dog."""
    shapes = {f"backbone.body.{key}": x.shape for key, x in resnet().items() if not key.startswith("fc.")}
    blocks = {f"backbone.fpn.inner_blocks.{n}": (depth, 64 << n, 1, 1) for n in range(4)}
    for part in ("backbone.fpn.layer_blocks", "roi_heads.box_head", "roi_heads.mask_head"):
        blocks |= {f"{part}.{n}": (depth, depth, 3, 3) for n in range(4)}
    for block, shape in blocks.items():
        shapes |= {f"{block}.0.weight": shape, f"{block}.1.num_batches_tracked": ()}
        shapes |= {f"{block}.1.{role}": (depth,) for role in ("weight", "bias", "running_mean", "running_var")}
    for layer, shape in {
        "rpn.head.conv.0.0": (depth, depth, 3, 3),
        "rpn.head.conv.1.0": (depth, depth, 3, 3),
        "rpn.head.cls_logits": (3, depth, 1, 1),
        "rpn.head.bbox_pred": (12, depth, 1, 1),
        "roi_heads.box_head.5": (16, depth * 49),
        "roi_heads.box_predictor.cls_score": (classes, 16),
        "roi_heads.box_predictor.bbox_pred": (4 * classes, 16),
        "roi_heads.mask_predictor.conv5_mask": (depth, depth, 2, 2),
        "roi_heads.mask_predictor.mask_fcn_logits": (classes, depth, 1, 1),
    }.items():
        shapes |= {f"{layer}.weight": shape, f"{layer}.bias": shape[:1]}
    rng, state = np.random.default_rng(0), {}
    for key, shape in shapes.items():
        if len(shape) > 1:
            state[key] = rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[1:])))
        else:
            state[key] = np.full(shape, key.endswith(("weight", "running_var")), np.float32)
    state["roi_heads.box_predictor.cls_score.bias"][DOG] = 6
    return state


@pytest.fixture(scope="module")
def content():
    return save(small_v2())


@pytest.fixture
def coco(server, content, monkeypatch, tmp_path):  # noqa: F811
    """The server of "coco", seen from a folder in which COCO's dataset has that name too."""
    server.body, server.length = content, len(content)
    local = {"url": downloads.IMAGENET_URL, "sha256_start": hashlib.sha256(content).hexdigest()[:8]}
    monkeypatch.setitem(published.PUBLISHED, NAME, published.PUBLISHED[NAME]._replace(**local))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.chdir(tmp_path)
    Path("coco").mkdir()
    return server


@pytest.mark.full
def test_detect_downloads_it_once_and_names_cocos_classes(coco):
    Image.fromarray(Data().load_image(0)).save("photo.png")
    assert main(["detect", "coco", "photo.png", "--out", "coco", "--device", "cpu", "--set", "IMAGE_MIN_DIM=64"]) == 0
    written = json.loads(Path("coco/detections.json").read_text())
    names = {category["id"]: category["name"] for category in written["categories"]}
    assert {names[found["category_id"]] for found in written["annotations"]} == {"dog"}
    assert [open_weights(name).config["DETECTION_MIN_CONFIDENCE"] for name in ("coco", NAME)] == [0.5, 0.05]
    assert coco.requests == 1


def test_a_file_of_that_name_wins_and_a_folder_does_not(coco):
    Path("config.yaml").write_text("weights: coco")
    assert read_config(Path("config.yaml").absolute())["weights"] == "coco"
    Path("coco").rmdir()
    Path("coco").write_bytes(TRAINED.read_bytes())
    assert read_config(Path("config.yaml").absolute())["weights"] == str(Path("coco").absolute())
    assert (open_weights("coco").class_names, coco.requests) == (Data().class_names, 0)


def test_a_failed_download_says_where_to_get_the_file_and_where_to_put_it(coco, content, tmp_path):
    coco.status, coco.body, coco.length = 503, b"", 0
    with pytest.raises(OSError, match="put it at that path") as caught:
        mrcnn.load("coco")
    path = tmp_path / "torch/hub/checkpoints/release"
    assert f"{downloads.IMAGENET_URL} to {path}:" in str(caught.value)
    path.write_bytes(content)
    assert (open_weights("coco").class_names[DOG], coco.requests) == ("dog", 1)


def test_a_model_of_other_heads_is_told_what_to_set(coco):
    with pytest.raises(ValueError, match=r"RPN_HEAD = \{.*'convolutions': 2\}, BOX_STAGE = \{.*'dense_layers': 1\}"):
        MaskRCNN("training", tiny_config(BACKBONE="torch_resnet18"), None).load_weights("coco")


@pytest.mark.parametrize(
    ("key", "array", "message"),
    [
        # As group norm leaves it.
        ("roi_heads.box_head.2.1.running_mean", None, r"lacks roi_heads\.box_head\.2\.1\.running_mean"),
        ("roi_heads.mask_head.0.1.bias", np.zeros(1), r"mask_head\.0\.1\.bias is \(1,\), not \(8,\)"),
        ("backbone.fpn.layer_blocks.1.0.bias", np.zeros(8), r"also has backbone\.fpn\.layer_blocks\.1\.0\.bias"),
        ("rpn.head.conv.0.0.weight", None, r"lacks rpn\.head\.conv\.0\.0\.weight"),
    ],
)
def test_another_design_is_refused(key, array, message):
    state = {name: x for name, x in (small_v2() | {key: array}).items() if x is not None}
    with pytest.raises(ValueError, match=message):
        convert_detector(state, "other.pth")


@pytest.mark.full
def test_it_fine_tunes_to_other_classes_and_the_result_opens(coco):
    quick = {"DATA_WORKERS": 0, "TRAIN_ROIS_PER_IMAGE": 16, "POST_NMS_ROIS_INFERENCE": 30, "DETECTION_MAX_INSTANCES": 5}
    run = mrcnn.train(Data(5), weights="coco", size=64, epochs=1, layers="heads", device="cpu", **quick)
    start = {key: x for group in open_weights("coco").groups.values() for key, x in group.items()}
    trained = weights_in(run.best)
    assert trained.keys() == start.keys()
    # Two steps of Adam move a weight by a few times the rate of 1e-4.
    for layer in ("rpn_conv1", "rpn_conv_shared", "mrcnn_box_conv1", "mrcnn_box_conv4", "mrcnn_class_conv1", "fpn_p2"):
        assert 0 < np.abs(trained[f"{layer}/kernel"] - start[f"{layer}/kernel"]).max() < 1e-3, layer
    assert mrcnn.load(run.best).class_names == Data().class_names
