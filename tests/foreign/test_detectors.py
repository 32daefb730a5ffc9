"""torchvision's detectors, made in real PyTorch and most of them trained briefly, against their conversions."""

import hashlib

import numpy as np
import pytest

from mrcnn import utils
from mrcnn.cli import main
from mrcnn.datasets import ShapeCorners, Shapes
from mrcnn.model import MaskRCNN
from mrcnn.weights.foreign.tensor_files import read_tensor_file
from mrcnn.weights.published import PUBLISHED, published_name
from tests.support import tiny_config, weights_of

pytestmark = pytest.mark.full

# Enlarged, shrunk, with a coarsest map that rounds up, and at the published model's size, which uses every level.
CASES = [
    (Shapes([0], 128).load_image(0), (128, 128)),
    (Shapes([1], 128).load_image(0)[:101, :117], (150, 400)),
    (Shapes([2], 300).load_image(0)[:, :211], (160, 170)),
    (Shapes([3], 400).load_image(0)[:333], (800, 1333)),
]
# Its heads are several times as much work.
V2_CASES = [*CASES[1:3], (CASES[3][0], (320, 533))]


def example(data, image_id):
    masks, class_ids = data.load_mask(image_id)
    boxes = utils.extract_bboxes(masks)[:, [1, 0, 3, 2]].astype(np.float32)
    target = {"boxes": boxes, "labels": class_ids.astype(np.int64), "masks": masks.transpose(2, 0, 1).astype(np.uint8)}
    return data.load_image(image_id), target | {"keypoints": data.load_keypoints(image_id)}


@pytest.fixture(scope="module")
def made(in_pytorch):
    data = ShapeCorners(range(10, 55), 128)
    return in_pytorch("detectors", {"examples": [example(data, i) for i in data.image_ids], "cases": CASES})


@pytest.fixture(scope="module")
def made_v2(in_pytorch):
    arguments = {"num_classes": 4, "rpn_post_nms_top_n_test": 60, "box_detections_per_img": 15}
    return in_pytorch("second_version", {"cases": V2_CASES, "arguments": arguments})


def compare(model, wanted, cases=CASES):
    """Yield both sides' detections of each case, once the classes, boxes and scores are seen to agree."""
    for (image, sizes), want in zip(cases, wanted, strict=False):
        model.config.IMAGE_MIN_DIM, model.config.IMAGE_MAX_DIM = sizes
        got = model.detect([image])[0]
        assert len(got["scores"]) == len(want["scores"]) > 0
        # Scores that differ by rounding alone may come in either order.
        distances = np.abs(want["boxes"][:, None, [1, 0, 3, 2]] - got["rois"]).max(2)
        order = (distances + 1e4 * np.abs(want["scores"][:, None] - got["scores"])).argmin(1)
        got = {key: x[..., order] if key == "masks" else x[order] for key, x in got.items() if x is not None}
        errors = distances[np.arange(len(order)), order].max(), np.abs(got["scores"] - want["scores"]).max()
        print(f"{len(order)} detections up to {want['scores'][0]:.2f}: boxes {errors[0]:.2f}, scores {errors[1]:.1e}")
        assert got["class_ids"].tolist() == want["labels"].tolist()
        assert errors[0] <= 1
        assert errors[1] <= 1e-3
        yield got, want


def compare_with_masks(model, wanted, cases=CASES):
    for got, want in compare(model, wanted, cases):
        ours, theirs = got["masks"].transpose(2, 0, 1), np.array([want["masks"], *want["nudged_masks"]])
        ious = ((ours & theirs).sum((2, 3)) + 1e-9) / ((ours | theirs).sum((2, 3)) + 1e-9)
        print(f"mask IoU: lowest {ious[0].min():.4f}, {sum(ious[0] < 0.98)} under 0.98; nudged {ious.max(0).min():.4f}")
        assert ours.any()
        # torchvision truncates a grown box to whole pixels, so at a whole number rounding moves its mask by one.
        # Such a mask has to equal torchvision's own for a box 0.003 pixels away.
        assert ious.max(0).min() >= 0.98
        assert np.mean(ious[0] >= 0.98) >= 0.97


def test_a_converted_mask_rcnn_detects_the_same(made, tmp_path):
    assert main(["convert", str(made[0] / "mask.pth"), str(tmp_path / "a.h5"), "--classes", "a,b,c"]) == 0
    model = MaskRCNN.from_checkpoint(tmp_path / "a.h5")
    assert model.class_names == ["BG", "a", "b", "c"]
    assert made[1]["mask"][0]["scores"][0] > 0.5
    compare_with_masks(model, made[1]["mask"])


@pytest.mark.filterwarnings("error:.*epsilon")
def test_the_second_version_detects_the_same(made_v2, tmp_path):
    assert main(["convert", str(made_v2[0] / "v2.pth"), str(tmp_path / "v2.h5")]) == 0
    model = MaskRCNN.from_checkpoint(tmp_path / "v2.h5", POST_NMS_ROIS_INFERENCE=60, DETECTION_MAX_INSTANCES=15)
    compare_with_masks(model, made_v2[1]["found"], V2_CASES)


def test_coco_has_the_second_versions_address_hash_and_classes(made_v2):
    record, theirs = PUBLISHED[published_name("coco")], made_v2[1]
    assert record.url == theirs["url"]
    assert theirs["url"].endswith(f"-{record.sha256_start}.pth")
    named = ["N/A" if name.startswith("unused") else name for name in record.class_names]
    assert named[1:] == theirs["categories"][1:]


def test_the_published_file_is_known_by_its_hash(made, monkeypatch):
    path, name = made[0] / "published.pth", "torchvision/maskrcnn_resnet50_fpn"
    assert min(x.min() for key, x in read_tensor_file(path, "pickle").arrays.items() if "running_var" in key) < 2e-5
    own = {"sha256_start": hashlib.sha256(path.read_bytes()).hexdigest()[:8], "class_names": ("BG", "x", "y", "z")}
    monkeypatch.setitem(PUBLISHED, name, PUBLISHED[name]._replace(**own))
    model = MaskRCNN.from_checkpoint(path)
    assert (model.class_names[3], len(list(compare(model, made[1]["published"])))) == ("z", 2)


def test_a_converted_keypoint_rcnn_gives_the_same_points(made):
    model = MaskRCNN.from_checkpoint(made[0] / "keypoint.pth", DETECTION_MAX_INSTANCES=5)
    for got, want in compare(model, made[1]["keypoint"]):
        print(f"points: {np.abs(got['keypoints'] - want['keypoints']).max():.1e}")
        assert want["keypoints"][..., :2].std(1).max() > 1
        assert np.abs(got["keypoints"] - want["keypoints"]).max() <= 1


def test_it_is_refused_under_matterports_conventions(made):
    with pytest.raises(ValueError, match="set CONVENTIONS = 'torchvision', RPN_HEAD_WIDTH = 256"):
        MaskRCNN("inference", tiny_config(BACKBONE="torch_resnet50"), None).load_weights(made[0] / "mask.pth")


def test_it_fine_tunes_from_where_it_was(made, tmp_path):
    settings = {"IMAGE_MIN_DIM": 128, "IMAGE_MAX_DIM": 128, "IMAGES_PER_GPU": 1, "TRAIN_ROIS_PER_IMAGE": 24, "SEED": 0}
    settings |= {"STEPS_PER_EPOCH": 6, "VALIDATION_STEPS": 1, "DEVICE": "cpu", "DATA_WORKERS": 0}
    model, data = MaskRCNN.from_checkpoint(made[0] / "mask.pth", "training", tmp_path, **settings), Shapes([0], 128)
    before = weights_of(model)
    model.train(data, data, 0.001, 2, "heads")
    losses = model.keras_model.history.history
    # An untrained mask head gives ln 2.
    assert losses["mrcnn_mask_loss"][0] < 0.5
    assert losses["val_loss"][1] < losses["val_loss"][0]
    assert not np.array_equal(before["rpn_bbox_pred/kernel"], weights_of(model)["rpn_bbox_pred/kernel"])
    found = MaskRCNN.from_checkpoint(model.find_last()).detect([data.load_image(0)])[0]
    assert utils.compute_overlaps_masks(data.load_mask(0)[0], found["masks"]).max() > 0.7
