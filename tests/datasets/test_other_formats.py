import base64
import io

import numpy as np
import pytest
from PIL import Image

from mrcnn import datasets
from tests.datasets import exports
from tests.datasets.exports import HEIGHT, WIDTH, contents_of, corners, mask_of, scenes, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BLACK = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
LEFT, RIGHT = (2, 3, 10, 20), (30, 5, 50, 9)


def embedded(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def test_labelmes_groups_shapes_and_embedded_photos(tmp_path):
    shapes = [
        {"label": "a", "group_id": 0, "points": corners(LEFT)},
        {"label": "b", "group_id": 0, "shape_type": "circle", "points": [[30, 20], [33, 24]]},
        {"label": "a", "group_id": 0, "shape_type": "rectangle", "points": [RIGHT[2:], RIGHT[:2]]},
        {
            "label": "b",
            "shape_type": "mask",
            "points": [[60, 2], [67, 4]],
            "mask": embedded(np.full((3, 8), 1, np.uint8)),
        },
    ]
    document = {"shapes": shapes, "imageData": embedded(BLACK + 7), "imageHeight": HEIGHT, "imageWidth": WIDTH}
    dataset = datasets.load(write(tmp_path / "a.json", document))
    (masks, class_ids), (y, x) = dataset.load_mask(0), np.mgrid[:HEIGHT, :WIDTH] + 0.5
    want = [mask_of(LEFT) | mask_of(RIGHT), np.hypot(x - 30, y - 20) < 5, mask_of((60, 2, 64, 5))]
    np.testing.assert_array_equal(masks, np.dstack(want))
    np.testing.assert_array_equal(dataset.load_image(0), BLACK + 7)
    assert class_ids.tolist() == [1, 2, 2]


def test_a_labelme_pair_that_was_renamed_stays_together(tmp_path):
    for stem, box in (("a", LEFT), ("b", RIGHT)):
        write(tmp_path / f"{stem}.png", BLACK)
        write(tmp_path / f"{stem}.json", {"shapes": [{"label": "x", "points": corners(box)}], "imagePath": "a.png"})
    assert contents_of(datasets.load(tmp_path)) == {"a": [("x", LEFT)], "b": [("x", RIGHT)]}


def test_yolo_boxes_beside_their_photos_and_a_photo_of_the_background(tmp_path):
    for stem in "ab":
        write(tmp_path / f"{stem}.png", BLACK)
    write(tmp_path / "a.txt", "\n1 0.5 0.25 0.25 0.5\n")
    write(tmp_path / "b.txt", "")
    write(tmp_path / "classes.txt", "cat\ndog\n")
    with pytest.warns(UserWarning, match="only a box"):
        assert contents_of(datasets.load(tmp_path)) == {"a": [("dog", (24, 0, 40, 20))], "b": []}


def test_yolo_splits_listed_in_text_files(tmp_path):
    exports.yolo(tmp_path, "all", scenes(0))
    write(tmp_path / "data.yaml", "train: a.txt\nval: [b.txt]\nnames: {0: bolt, 1: écrou}")
    write(tmp_path / "a.txt", "./all/images/фото 0-0.png\n/home/someone/all/images/фото 0-1.png\n")
    write(tmp_path / "b.txt", "all\\images\\фото 0-2.png")
    assert [len(contents_of(datasets.load(tmp_path, split))) for split in ("train", "val")] == [2, 1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 .5 .5 .2 .2", "class 2"),
        ("0 30 20 8 8", "from 0 to 1"),
        ("0 .5 .5 .2 .2 1.9", "6 values"),
        ("0 0,5", "numbers"),
    ],
)
def test_a_bad_yolo_line_is_named(tmp_path, line, message):
    exports.yolo(tmp_path, "train", scenes(0))
    write(tmp_path / "train/labels/фото 0-1.txt", "\n" + line)
    with pytest.raises(ValueError, match=rf"0-1\.txt: line 2 .*{message}"):
        datasets.load(tmp_path)


def test_vocs_boxes_count_from_1_and_its_parts_are_no_objects(tmp_path):
    box = "<bndbox><xmax>10</xmax><xmin>3</xmin><ymin>4.0</ymin><ymax>20</ymax></bndbox>"
    entry = f"<object><name>person</name><part><name>head</name>{box}</part>{box}</object>"
    write(tmp_path / "a.xml", f"<annotation><filename>old name.jpg</filename>{entry}</annotation>")
    write(tmp_path / "a.png", BLACK)
    with pytest.warns(UserWarning, match="only a box"):
        assert contents_of(datasets.load(tmp_path)) == {"a": [("person", LEFT)]}
    write(tmp_path / "a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotation/>')
    with pytest.raises(ValueError, match="entities"):
        datasets.load(tmp_path)


def labelled(folder, labels, suffix="png", **options):
    write(folder / "cells/images/a.png", BLACK)
    write(folder / f"cells/masks/a.{suffix}", labels)
    return contents_of(datasets.load(folder / "cells", **options))["a"]


@pytest.mark.parametrize(
    "labels",
    [
        (mask_of(LEFT) * 256 + mask_of(RIGHT) * 512).astype(np.uint16),
        np.dstack([mask_of(LEFT), mask_of(RIGHT), BLACK[..., 0]]) * np.uint8(200),
        (mask_of(LEFT) | mask_of(RIGHT)) * np.uint8(255),
        mask_of(LEFT) | mask_of(RIGHT),
    ],
    ids=["16-bit", "colours", "two-tone", "1-bit"],
)
def test_label_images_of_every_kind_say_how_they_were_read(tmp_path, labels):
    with pytest.warns(UserWarning, match="is one object; see label_values="):
        assert labelled(tmp_path, labels) == [("cells", LEFT), ("cells", RIGHT)]


def test_label_images_that_could_be_of_classes_are_asked_about(tmp_path):
    boxes = [(x, 0, x + 2, 2) for x in range(0, 24, 4)]
    labels = sum(mask_of(box) * (1 + index % 2) for index, box in enumerate(boxes)).astype(np.uint8)
    with pytest.raises(ValueError, match=r"a\.png.*--label-values"):
        labelled(tmp_path, labels)
    assert labelled(tmp_path, labels, label_values="classes") == list(zip("121212", boxes, strict=True))
    assert datasets.load(tmp_path / "cells", label_values="objects").load_mask(0)[0].sum((0, 1)).tolist() == [12, 12]


def test_label_images_are_read_alike_in_all_splits(tmp_path):
    for split, labels in (("train", mask_of(LEFT) + 2 * mask_of(RIGHT)), ("val", 2 * mask_of(LEFT))):
        write(tmp_path / split / "images/a.png", BLACK)
        write(tmp_path / split / "masks/a.png", labels.astype(np.uint8))
    assert contents_of(datasets.load(tmp_path, "val", label_values="classes")) == {"a": [("2", LEFT)]}
    write(tmp_path / "labels.txt", "__ignore__\n_background_\nbolt\nnut\n")
    with pytest.warns(UserWarning, match="1 is bolt, 2 is nut"):
        assert contents_of(datasets.load(tmp_path, "val")) == {"a": [("nut", LEFT)]}


def test_yolos_other_split_names_and_a_strangers_yaml_above(tmp_path):
    write(tmp_path / "coco.yaml", "names: [person, bicycle]")
    for seed, split in enumerate(("Train", "Validation")):
        exports.yolo(tmp_path / "set", split, scenes(seed))
    write(tmp_path / "set/data.yaml", "Train: Train/images\nvalid: Validation/images\nnames: [bolt, écrou]")
    assert contents_of(datasets.load(tmp_path / "set", "val")) == scenes(1)
    assert contents_of(datasets.load(tmp_path / "set/Train")) == scenes(0)
    assert datasets.load((tmp_path / "set/Train").rename(tmp_path / "mine")).class_names == ["BG", "0", "1"]


def test_a_jpeg_label_image_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"a\.jpg is a JPEG"):
        labelled(tmp_path, BLACK, "jpg")
