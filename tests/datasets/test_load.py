"""What holds for every format."""

import pickle
import shutil

import numpy as np
import pytest

from mrcnn import datasets
from tests.datasets import exports
from tests.datasets.exports import WRITERS, contents_of, scenes, write
from tests.support import SHARED

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*each connected area")


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(("seed", "encoding"), [(0, "utf-8"), (2, "utf-8-sig"), (4, "utf-16")])
def test_every_format_gives_back_what_was_labelled(tmp_path, writer, seed, encoding):
    root, photos = tmp_path / "my parts", {"train": scenes(seed), "val": scenes(seed + 1, 2)}
    for split in photos:
        writer(root, split, photos[split], encoding)
    if writer is exports.mask_files:
        photos = {k: {x: [("my parts", box) for _, box in own] for x, own in v.items()} for k, v in photos.items()}
    train, val = (datasets.load(root, split) for split in ("train", "validation"))
    assert contents_of(pickle.loads(pickle.dumps(train))) == photos["train"]
    assert contents_of(val) == photos["val"]
    assert contents_of(datasets.load(root)) == photos["train"] | photos["val"]
    assert train.class_names == val.class_names


def test_class_ids_agree_where_the_splits_number_them_differently(tmp_path):
    exports.coco(tmp_path, "train", scenes(0))
    exports.coco(tmp_path, "val", scenes(1))
    document = exports.coco_document(scenes(1))
    for entry, key in [(x, "id") for x in document["categories"]] + [
        (x, "category_id") for x in document["annotations"]
    ]:
        entry[key] = 7 - entry[key]
    write(tmp_path / "annotations/instances_val2017.json", document)
    val = datasets.load(tmp_path, "val")
    assert (val.class_names, contents_of(val)) == (["BG", "bolt", "écrou"], scenes(1))


def test_a_validation_split_is_made_the_same_wherever_and_in_whatever_order_the_data_is(tmp_path):
    photos = scenes(0, 10)
    exports.via(tmp_path / "one", "photos", photos)
    exports.coco(tmp_path / "two", "all", dict(reversed(photos.items())))
    train, val = (contents_of(datasets.load(tmp_path / "one", split)) for split in ("train", "val"))
    assert (len(train), len(val), train | val) == (8, 2, photos)
    assert contents_of(datasets.load(tmp_path / "two", "val")) == val
    with pytest.raises(ValueError, match="no split 'test'"):
        datasets.load(tmp_path / "one", "test")


def test_a_test_split_is_never_used_for_validation(tmp_path):
    exports.via(tmp_path, "train", scenes(0, 5))
    exports.via(tmp_path, "test", scenes(1))
    assert contents_of(datasets.load(tmp_path, "val")).keys() < scenes(0, 5).keys()
    assert datasets.held_out(datasets.load_splits(tmp_path)).num_images == 1
    (tmp_path / "train").rename(tmp_path / ".aside")
    assert datasets.held_out(datasets.load_splits(tmp_path)).num_images == 3


def test_photos_of_one_name_go_to_their_own_split(tmp_path):
    for seed, split in enumerate(("train", "val")):
        exports.coco(tmp_path, split, {"1": scenes(seed)[f"фото {seed}-0"]})
    for split in ("train", "val"):
        assert f"{split}2017" in datasets.load(tmp_path, split).image_info[0]["path"]


def test_a_missing_photo_is_not_replaced_by_a_namesake(tmp_path):
    for split in ("train", "val"):
        exports.coco(tmp_path, split, scenes(0))
    (tmp_path / "val2017/фото 0-1.png").unlink()
    with pytest.warns(UserWarning, match="missing.*0-1"):
        assert datasets.load_splits(tmp_path)["val"].num_images == 2


def test_cocos_download_opens_with_the_photos_of_one_split(tmp_path):
    for seed, split in enumerate(("train", "val")):
        exports.coco(tmp_path, split, scenes(seed))
    shutil.rmtree(tmp_path / "train2017")
    with pytest.warns(UserWarning, match="missing"):
        assert contents_of(datasets.load(tmp_path)) == scenes(1)


def test_annotations_that_are_not_read_are_named(tmp_path):
    exports.labelme(tmp_path, ".", scenes(0))
    exports.labelme(tmp_path, "day 2", scenes(1, 1))
    write(tmp_path / "notes.json", "{}")
    write(tmp_path / "config.yaml", "size: !!python/tuple [1, 2]")
    with pytest.warns(UserWarning, match="were left out.*day 2.фото 1-0"):
        assert contents_of(datasets.load(tmp_path)) == scenes(0)


def test_a_split_without_annotations_is_reported(tmp_path):
    exports.via(tmp_path, "train", scenes(0))
    exports.write_photos(tmp_path / "val", scenes(1))
    with pytest.warns(UserWarning, match="all of val/"):
        datasets.load(tmp_path)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_missing_photo_is_named_and_the_rest_load(tmp_path, writer):
    writer(tmp_path, "train", scenes(0))
    writer(tmp_path, "val", scenes(1))
    next(x for x in tmp_path.rglob("фото 0-1.png") if x.parent.name != "SegmentationObject").unlink()
    with pytest.warns(UserWarning, match="missing.*фото 0-1"):
        assert datasets.load(tmp_path, "train").num_images == 2


def test_deep_nesting_and_looping_links_end_at_once(tmp_path):
    exports.via(tmp_path, "train", scenes(0))
    for name in "ab":
        (tmp_path / "train" / name).symlink_to(tmp_path / "train")
    assert datasets.load(tmp_path).num_images == 3
    with pytest.raises(ValueError, match=r"deep\.json.*nested"):
        datasets.load(write(tmp_path / "deep.json", "[" * 1_000_000))


@pytest.mark.shared
@pytest.mark.usefixtures("without_warnings")
@pytest.mark.parametrize(
    ("name", "split", "images", "instances"),
    [
        ("balloon", "train", 61, 255),
        ("balloon", "val", 13, 50),
        ("coco_small", "train", 50, 470),
        ("coco_small/annotations/instances_val2017.json", None, 50, 382),
        ("coco_small/annotations/person_keypoints_val2017.json", None, 50, 127),
        ("nucleus", None, 20, 1861),
        ("caffe/caffestart", None, 8, 0),
        ("formats/via/v1_all_shapes/unit_test_annotation1.csv", None, 3, 7),
        ("formats/via/v2_csv_json_coco/via_export_csv.csv", None, 1, 3),
        ("formats/via/v2_csv_json_coco/via_export_coco.json", None, 1, 3),
        ("formats/labelme/bbox_detection", None, 1, 4),
        ("formats/labelme/coco_export", None, 3, 12),
        ("formats/labelme/embedded_imagedata", None, 1, 4),
        ("formats/labelme/instance_segmentation", None, 3, 12),
        ("formats/labelme/primitives", None, 1, 5),
        ("formats/cvat", None, 3, 10),
        ("formats/roboflow/polygons", None, 3, 5),
        ("formats/roboflow/boxes_only", None, 3, 3),
        ("formats/label_studio/polygons_trimmed", None, 3, 3),
        ("formats/yolo/coco8-seg", None, 8, 30),
        ("formats/yolo/coco8-pose", None, 8, 21),
        ("formats/voc/voc2012_original", None, 2, 3),
    ],
)
def test_real_sets_have_their_counts(name, split, images, instances):
    dataset = datasets.load(SHARED / "data" / name, split, class_attribute="")
    stacks = (dataset.load_mask(image_id)[0] for image_id in dataset.image_ids)
    assert (dataset.num_images, sum(stack.any((0, 1)).sum() for stack in stacks)) == (images, instances)


@pytest.mark.shared
@pytest.mark.usefixtures("without_warnings")
def test_labelmes_files_agree_with_its_own_coco_export():
    own, exported = (
        datasets.load(SHARED / "data/formats/labelme" / x) for x in ("instance_segmentation", "coco_export")
    )
    assert own.class_names == exported.class_names
    for image_id, info in enumerate(own.image_info):
        masks, class_ids = own.load_mask(image_id)
        want, want_ids = exported.load_mask(exported.image_from_source_map[f"coco.JPEGImages/{info['id']}"])
        assert class_ids.tolist() == want_ids.tolist()
        assert ((masks & want).sum((0, 1)) > 0.95 * (masks | want).sum((0, 1))).all()


@pytest.mark.shared
def test_polylines_of_photos_with_chinese_names(tmp_path):
    file = shutil.copy(SHARED / "data/formats/via/v2_polyline/via_export_json.json", tmp_path)
    with pytest.raises(FileNotFoundError, match="三西线129#右"):
        datasets.load(file)
    write(tmp_path / "三西线129#右.jpg", np.zeros((1800, 2100), np.uint8))
    with pytest.warns(UserWarning, match="missing|file size"):
        masks, _ = datasets.load(file, class_attribute="name").load_mask(0)
    assert masks[1200, 1400].tolist() == [True]
