import csv
import json
import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from mrcnn import datasets

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*only a box")

DATA = Path(__file__).parents[3] / "shared/data"
RECT = {"name": "rect", "x": 4, "y": 2, "width": 10, "height": 5}
Y, X = np.mgrid[:40, :60] + 0.5
RECT_MASK = (X > 4) & (X < 14) & (Y > 2) & (Y < 7)


def load_via_splits(folder, **options):
    splits = datasets.load_splits(folder, **options)
    return splits["train"], splits["val"]


def region(shape=RECT, **attributes):
    return {"shape_attributes": shape, "region_attributes": attributes}


def export(*regions, filename="a.jpg", size=-1):
    return {f"{filename}{size}": {"filename": filename, "size": size, "regions": list(regions)}}


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "nuts.v2, raw"
    for split in ("train", "val"):
        (root / split).mkdir(parents=True)
        Image.new("RGB", (60, 40)).save(root / split / "a.jpg")
    return root


@pytest.fixture
def load(root):
    def load(train, val=None, encoding="utf-8", **options):
        for split, document in (("train", train), ("val", val or export())):
            text = document if isinstance(document, str) else json.dumps(document, ensure_ascii=False)
            (root / split / "via.json").write_text(text, encoding)
        return load_via_splits(root, **options)

    return load


def labels(dataset, image_id=0):
    return [dataset.class_names[class_id] for class_id in dataset.load_mask(image_id)[1]]


def test_every_shape_covers_the_right_pixels(load):
    corners = {"all_points_x": [4, 14, 14, 4], "all_points_y": [2, 2, 7, 7]}
    along, across = (X - 30 + Y - 20) / 2**0.5, (Y - 20 - X + 30) / 2**0.5
    oval = {"name": "ellipse", "cx": 30, "cy": 20, "rx": 15, "ry": 6}
    cases = [
        (RECT, RECT_MASK),
        ({**RECT, "x": "14", "width": -10.0}, RECT_MASK),
        ({"name": "polygon", **corners}, RECT_MASK),
        ({"name": "polyline", **corners}, RECT_MASK),
        ({"name": "polygon", "all_points_x": [-9, 60, 60, -9], "all_points_y": [30, 30, 99, 99]}, Y > 30),
        ({"name": "circle", "cx": 55, "cy": 3, "r": 9}, np.hypot(X - 55, Y - 3) < 9),
        (oval, np.hypot((X - 30) / 15, (Y - 20) / 6) < 1),
        ({**oval, "theta": np.pi / 4}, np.hypot(along / 15, across / 6) < 1),
    ]
    with pytest.warns(UserWarning, match="listed twice"):
        train, val = load(export(*(region(shape) for shape, _ in cases)))
    masks, class_ids = pickle.loads(pickle.dumps(train)).load_mask(0)
    assert (masks.dtype, class_ids.dtype) == (bool, np.int32)
    for index, (shape, expected) in enumerate(cases):
        assert (masks[..., index] != expected).sum() <= (4 if "theta" in shape else 0), shape
    assert train.class_names == val.class_names == ["BG", "nuts.v2, raw"]
    assert [array.shape for array in val.load_mask(0)] == [(40, 60, 0), (0,)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_versions_and_encodings_agree(load, encoding):
    one = region(kind="écrou")
    via_1 = {"a.jpg0": {"filename": "a.jpg", "regions": {"0": one}}}
    project = {"_via_settings": {}, "_via_img_metadata": export(one)}
    for document in (via_1, export(one), project, list(via_1.values())):
        train, _ = load(document, encoding=encoding)
        np.testing.assert_array_equal(train.load_mask(0)[0][..., 0], RECT_MASK)
        assert labels(train) == ["écrou"]


def test_a_code_page_is_named(load):
    with pytest.warns(UserWarning, match=r"train.via\.json is not UTF-8.*read as cp1252"):
        assert labels(load(export(region(kind="écrou à tête")), encoding="cp1252")[0]) == ["écrou à tête"]
    with pytest.warns(UserWarning, match="read as gb.*save it as UTF-8"):
        assert labels(load(export(region(kind="绝缘子")), encoding="gbk")[0]) == ["绝缘子"]


@pytest.mark.parametrize(("delimiter", "above"), [(",", ""), (";", "sep=;\r\n"), ("\t", "My export\r\n\r\n")])
def test_csv_gives_what_json_does(root, delimiter, above):
    header = "#filename file_size file_attributes region_count region_id region_shape_attributes region_attributes"
    with open(root / "train/via.csv", "w", encoding="utf-8-sig", newline="") as file:
        file.write(above)
        rows = [["a.jpg", -1, "{}", 1, 0, json.dumps(RECT), json.dumps({"kind": 'a "nut", 5 €'})], [""] * 7]
        csv.writer(file, delimiter=delimiter).writerows([header.split(), *rows])
    dataset = datasets.load(root / "train")
    np.testing.assert_array_equal(dataset.load_mask(0)[0][..., 0], RECT_MASK)
    assert labels(dataset) == ['a "nut", 5 €']


def test_class_ids_agree_across_splits(load):
    values = ["bolt, short", {"bolt, long": True, "nut": False}, " nut\n", 10, "2"]
    train, val = load(export(*(region(kind=value, note="") for value in values)), export(region(kind="nut")))
    assert train.class_names == val.class_names == ["BG", "2", "10", "bolt, long", "bolt, short", "nut"]
    assert train.load_mask(0)[1].tolist() == [4, 3, 5, 2, 1]
    assert val.load_mask(0)[1].tolist() == [5]


def test_choosing_among_attributes(load):
    assert labels(load(export(region(kind="nut", name="nut")))[0]) == ["nut"]
    document = export(region(kind="nut", state="rusty"))
    with pytest.raises(ValueError, match=r"'kind' \(nut\); 'state' \(rusty\).*class_attribute=.*--class-attribute"):
        load(document)
    with pytest.raises(ValueError, match=r"'knid'.*'kind'"):
        load(document, class_attribute="knid")
    assert labels(load(document, class_attribute="state")[0]) == ["rusty"]
    assert labels(load(document, class_attribute="")[0]) == ["nuts.v2, raw"]


def test_doubtful_classes_warn(load):
    with pytest.warns(UserWarning, match="no instance in train.*bolt"):
        load(export(region(kind="nut")), export(region(kind="bolt")))
    with pytest.warns(UserWarning, match="letter case.*Nut, nut"):
        load(export(region(kind="nut"), region(kind="Nut")))


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ('{"a.jpg": {"filename', "not valid JSON.*column"),
        ('{"a": {"regions": []}, "a": {"regions": [1]}}', "'a' appears twice"),
        ({**export(), "b": 5}, "entry 'b'"),
        (export("square"), "region 1 of a.jpg"),
        (export(region({**RECT, "x": None})), '"x" of region 1 of a.jpg.*None'),
        (export(region({**RECT, "x": "4,5"})), '"x".*4,5'),
        (export(region({"name": "circle", "cx": 1, "cy": 1})), '"r".*missing'),
        (export(region({"name": "star"})), "star"),
        (export(region({"name": "polygon", "all_points_x": [1, 2, 3], "all_points_y": [1, 2]})), "3 and 2"),
        (export(region(kind="nut"), region()), "region 2 of a.jpg has none"),
        (export(region(kind={"nut": True, "bolt": True})), "has nut and bolt"),
        ({**export(region()), **export(region(), size=5)}, "two entries.*a.jpg"),
    ],
)
def test_malformed_files_are_named(load, document, message):
    with pytest.raises(ValueError, match=message) as caught:
        load(document)
    assert str(Path("train", "via.json")) in str(caught.value)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (export(region(), region({"name": "point", "cx": 1, "cy": 1})), "point.*region 2 of a.jpg"),
        (export(region({**RECT, "x": 60}), region()), "no pixel.*region 1 of a.jpg"),
        (export(region(), region({"name": "polygon", "all_points_x": [], "all_points_y": []})), "no pixel"),
        ({**export(region()), **export(region(), filename="gone.jpg")}, "missing.*gone.jpg"),
        (export(region(), size=123456), "resized.*a.jpg"),
    ],
)
def test_what_is_left_out_or_doubtful_warns(load, document, message):
    with pytest.warns(UserWarning, match=f"via.json.*{message}"):
        train, _ = load(document)
    assert train.num_images == 1
    np.testing.assert_array_equal(train.load_mask(0)[0], RECT_MASK[..., None])


def test_photos_are_found_by_names_from_another_computer(load, root):
    (root / "train/images").mkdir()
    (root / "train/a.jpg").rename(root / "train/images/e\u0301 #1.jpg")
    train, _ = load(export(region(), filename="C:\\Users\\me\\É #1.JPG"))
    assert train.load_image(0).shape == (40, 60, 3)
    shutil.copy(root / "val/a.jpg", root / "train/é #1.jpg")
    with pytest.raises(ValueError, match="could be"):
        load_via_splits(root)
    shutil.copy(root / "val/a.jpg", root / "train/b.jpg")
    with pytest.warns(UserWarning, match=r"not listed.*b\.jpg"):
        assert load(export(region(), filename="é #1.jpg"))[0].image_info[0]["path"] == str(root / "train/é #1.jpg")


def test_exif_rotated_photo(load, root):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (60, 40)).save(root / "train/a.jpg", exif=exif)
    train, _ = load(export(region({**RECT, "y": 50})))
    assert train.load_image(0).shape[:2] == train.load_mask(0)[0].shape[:2] == (60, 40)
    with pytest.warns(UserWarning, match=r"a\.jpg was labelled without its EXIF rotation"):
        load(export(region({**RECT, "width": 50})))
    # A slight overshoot may be a slip of the mouse, so the mask stays as it is.
    with pytest.warns(UserWarning, match=r"may have been labelled without their EXIF.*a\.jpg"):
        load(export(region({**RECT, "x": 4, "width": 40})))


def test_wrong_folders_are_explained(load, root):
    with pytest.raises(FileNotFoundError, match=r"Found no annotations.*holds train, val.*Expected .*COCO.*VIA"):
        load_via_splits(root)
    with pytest.raises(FileNotFoundError, match=r"None of the images.*gone\.jpg"):
        load(export(filename="gone.jpg"), export(filename="gone.jpg"))
    (root / "train/project.json").write_text(json.dumps({"_via_img_metadata": export(region())}))
    load(export(region()))
    with pytest.raises(ValueError, match=r"several.*project\.json, via\.json"):
        load(export())


@pytest.mark.shared
def test_balloon_masks_agree_with_pycocotools():
    train, val = load_via_splits(DATA / "balloon")
    assert (train.class_names, train.num_images, val.num_images) == (["BG", "balloon"], 61, 13)
    assert [sum(len(d.load_mask(i)[1]) for i in d.image_ids) for d in (train, val)] == [255, 50]
    for image_id, entry in enumerate(json.loads((DATA / "balloon/val/via_region_data.json").read_text()).values()):
        masks, _ = val.load_mask(image_id)
        assert masks.shape[:2] == val.load_image(image_id).shape[:2]
        shapes = [item["shape_attributes"] for item in entry["regions"].values()]
        flat = [np.column_stack([s["all_points_x"], s["all_points_y"]]).ravel().tolist() for s in shapes]
        expected = coco_mask.frPyObjects(flat, *masks.shape[:2])
        overlaps = coco_mask.iou(coco_mask.encode(np.asfortranarray(masks, np.uint8)), expected, [0] * len(flat))
        assert overlaps.diagonal().min() > 0.97


@pytest.mark.shared
@pytest.mark.parametrize(
    ("name", "attribute", "counts", "first"),
    [
        ("v1_all_shapes", "", [4, 1, 2], ["things"] * 4),
        ("v2_csv_json_coco", None, [3], ["Header", "Date", "Total"]),
        ("v2_official_demo", "type", [1, 3], ["bird"]),
        ("v2_polygon_rect_checkbox", "object", [5, 5], list("zcoon")),
        ("v2_radio_and_empty_project", None, [4], ["Papers", "Papers", "PET bottles", "Plastic"]),
    ],
)
def test_real_exports(tmp_path, name, attribute, counts, first):
    (tmp_path / "things").symlink_to(DATA / "formats/via" / name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(points and lines|images are missing)")
        train = datasets.load(tmp_path / "things", class_attribute=attribute)
    assert [len(labels(train, image_id)) for image_id in train.image_ids] == counts
    assert labels(train) == first
