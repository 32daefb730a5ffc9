import json

import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as rle
from pycocotools.coco import COCO

from mrcnn import datasets
from tests.datasets import exports
from tests.datasets.exports import HEIGHT, WIDTH, contents_of, scenes, write
from tests.support import SHARED

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PHOTOS = scenes(0)


@pytest.fixture
def document(tmp_path):
    exports.write_photos(tmp_path / "images", PHOTOS)
    return exports.coco_document(PHOTOS)


@pytest.fixture
def load(tmp_path, document):
    return lambda: datasets.load(write(tmp_path / "result.json", document))


def assert_masks_are_pycocotoolss(dataset, file):
    reference = COCO(file)
    ids = {image["file_name"]: key for key, image in reference.imgs.items()}
    for image_id, info in enumerate(dataset.image_info):
        masks, class_ids = dataset.load_mask(image_id)
        entries = reference.imgToAnns[ids[info["id"]]]
        assert len(entries) == len(class_ids)
        for index, entry in enumerate(entries):
            assert np.array_equal(masks[..., index], reference.annToMask(entry))
            assert dataset.get_source_class_id(abs(class_ids[index]), "coco") == entry["category_id"]
            assert (class_ids[index] < 0) == entry["iscrowd"]


def test_random_polygons_and_both_run_length_forms_equal_pycocotoolss(tmp_path, document, load):
    rng, document["annotations"] = np.random.default_rng(0), []
    for number in range(90):
        mask = np.asfortranarray(rng.random((HEIGHT, WIDTH)) < rng.choice([0.01, 0.5, 0.999]), np.uint8)
        changes = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0))
        forms = [
            [rng.uniform(-10, 70, 2 * rng.integers(5, 12)).tolist() for _ in range(rng.integers(1, 4))],
            {"size": [HEIGHT, WIDTH], "counts": rle.encode(mask)["counts"].decode()},
            {"size": [HEIGHT, WIDTH], "counts": np.diff([0, *changes, mask.size]).tolist()},
        ]
        facts = {"id": number, "image_id": number // 30, "category_id": 5, "iscrowd": number % 2}
        document["annotations"].append({**facts, "segmentation": forms[number % 3]})
    assert_masks_are_pycocotoolss(load(), tmp_path / "result.json")


@pytest.mark.shared
@pytest.mark.usefixtures("without_warnings")
@pytest.mark.parametrize("split", ["train", "val"])
def test_cocos_own_masks_equal_pycocotoolss(split):
    root = SHARED / "data/coco_small"
    assert_masks_are_pycocotoolss(datasets.load(root, split), root / f"annotations/instances_{split}2017.json")


def test_the_quirks_of_other_tools_change_nothing(document, load):
    for image in document["images"]:
        image |= {"file_name": "D:\\Data\\" + image["file_name"].upper().replace(" ", "%20"), "height": "40"}
    document["images"][0] |= {"width": 0, "height": None}
    for entry in document["annotations"]:
        entry |= {"image_id": str(entry["image_id"]), "segmentation": [str(x) for x in entry["segmentation"][0]]}
    document["annotations"][0]["category_id"] = 9.0
    document["annotations"].append({})
    document["categories"] = [{**x, "supercategory": "parts"} for x in document["categories"] * 2]
    document["categories"] += [{"id": 0, "name": "parts", "supercategory": "none"}, {"id": 9, "name": "bolt "}]
    assert (contents_of(load()), load().class_names) == (PHOTOS, ["BG", "bolt", "écrou"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_parser_for_large_files_gives_the_same(tmp_path, document, monkeypatch, encoding):
    monkeypatch.setattr("mrcnn.io.text._LARGE_FILE", 0)
    assert contents_of(datasets.load(write(tmp_path / "result.json", document, encoding))) == PHOTOS


def test_a_class_with_the_id_0_is_a_class(document, load):
    document["categories"][0]["id"] = 0
    for entry in document["annotations"]:
        entry["category_id"] *= entry["category_id"] != 2
    assert contents_of(load()) == PHOTOS


def test_cvats_painted_masks_are_objects_and_its_boxes_can_be_turned(document, load):
    painted = rle.encode(np.asfortranarray(exports.mask_of((1, 2, 5, 9)), np.uint8))
    painted["counts"] = painted["counts"].decode()
    facts = {"image_id": 0, "category_id": 2}
    document["annotations"] = [
        {**facts, "iscrowd": 1, "segmentation": painted, "attributes": {"occluded": False}},
        {**facts, "bbox": [10, 18, 20, 4], "attributes": {"occluded": False, "rotation": 90.0}},
    ]
    with pytest.warns(UserWarning, match="read as objects|only a box"):
        dataset = load()
    assert dataset.load_mask(0)[1].tolist() == [1, 1]
    assert contents_of(dataset)["фото 0-0"] == [("bolt", (1, 2, 5, 9)), ("bolt", (18, 10, 22, 30))]


def test_a_box_alone_becomes_a_rectangle_with_a_notice(document, load):
    x1, y1, x2, y2 = PHOTOS["фото 0-0"][0][1]
    document["annotations"][0] |= {"segmentation": [], "bbox": [x1, y1, x2 - x1, y2 - y1]}
    with pytest.warns(UserWarning, match="only a box.*1 annotation"):
        assert contents_of(load()) == PHOTOS


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 77}, "no listed image.*annotation 0 for image 77"),
        ({"segmentation": [[1, 1, 9, 9]]}, "cover no pixel.*annotation 0 of фото 0-0"),
        ({"segmentation": [[70, 1, 90, 1, 90, 30]]}, "outside.*annotation 0 of фото 0-0"),
    ],
)
def test_what_is_left_out_is_named(document, load, change, message):
    document["annotations"][0] |= change
    with pytest.warns(UserWarning, match=message):
        assert contents_of(load())["фото 0-0"] == PHOTOS["фото 0-0"][1:]


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("annotations", {"category_id": 3}, "annotation 0 .*category_id"),
        ("annotations", {"segmentation": [[1, 2, 3, 4, 5]]}, "pairs"),
        ("annotations", {"segmentation": {"size": [40, 64], "counts": [5, 9999]}}, "do not add up"),
        ("annotations", {"segmentation": {"size": [64, 40], "counts": [2560]}}, r"\(64, 40\)"),
        ("annotations", {"segmentation": {"size": [40, 64], "counts": "é~"}}, "run-length code"),
        ("annotations", {"segmentation": [[0, 0, 1e12, 0, 5, 5]]}, "further out than the limit"),
        ("annotations", {"segmentation": [[0, 0, 9e5, 5] * 99]}, "longer than the limit"),
        ("annotations", {"segmentation": [[1, 1] * 1_000_001]}, "1,000,001 vertices"),
        ("images", {"height": 10**5, "width": 10**5}, "the limit is"),
        ("images", {"id": 1}, "both have the id 1"),
        ("categories", {"id": 5}, "'bolt' and 'écrou' both"),
    ],
)
def test_what_is_ambiguous_or_too_large_is_refused(document, load, part, change, message):
    document[part][0] |= change
    with pytest.raises(ValueError, match=rf"result\.json: .*{message}"):
        load()


def test_a_photo_of_another_size_is_refused_when_it_is_loaded(tmp_path, load):
    write(tmp_path / "images/фото 0-0.png", np.zeros((20, 32), np.uint8))
    with pytest.raises(OSError, match=r"0-0\.png is 32 x 20 pixels, and was annotated at 64 x 40"):
        load().load_mask(0)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_labels_made_without_exif_rotation_turn_with_their_photo(tmp_path, load, orientation):
    exif, path = Image.Exif(), tmp_path / "images/фото 0-0.png"
    exif[274] = orientation
    Image.open(path).copy().save(path, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    np.testing.assert_array_equal(load().load_mask(0)[0].any(2), upright.max(2) == 255)


def test_two_files_that_differ_are_not_chosen_between(tmp_path, document):
    write(tmp_path / "first.json", document)
    write(tmp_path / "second.json", json.loads(json.dumps(document)) | {"annotations": document["annotations"][1:]})
    with pytest.raises(ValueError, match=r"first\.json, second\.json\. Pass the one"):
        datasets.load(tmp_path)
