"""Holes that are drawn as background shapes, the shapes of LabelMe's relatives, and round trips through the tools."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest

from mrcnn import datasets
from mrcnn.datasets.regions import Holed, Runs, extent_of
from tests.datasets.exports import HEIGHT, WIDTH, corners, flat, mask_of, write
from tests.datasets.reading import PHOTO, assert_objects, details, read

PLATE, HOLE, SECOND_HOLE, PIN, ALL = (
    (4, 4, 44, 36),
    (10, 10, 24, 24),
    (20, 18, 30, 30),
    (12, 12, 16, 16),
    (0, 0, 64, 40),
)
DRILLED = mask_of(PLATE) & ~mask_of(HOLE) & ~mask_of(SECOND_HOLE)


def test_subtraction_and_extents_agree_with_whole_masks():
    rng = np.random.default_rng(3)
    for density in (0.02, 0.3, 0.9):
        whole, *holes = rng.random((3, 9, 11)) < [[[density]], [[0.3]], [[0.3]]]
        run_bounds = Holed(Runs.of(whole), [Runs.of(hole) for hole in holes]).run_bounds(9, 11)
        np.testing.assert_array_equal(run_bounds, Runs.of(whole & ~holes[0] & ~holes[1]).known)
        ys, xs = np.nonzero(whole)
        for part in (Runs.of(whole), Runs(Runs.of(whole.T).known, by_column=True)):
            assert extent_of(part, (9, 11)) == (xs.min(), ys.min(), xs.max() + 1, ys.max() + 1)


def cvat(root, *shapes):
    def element(label, layer, box):
        return f'<polygon label="{label}" z_order="{layer}" points="{";".join(f"{x},{y}" for x, y in corners(box))}"/>'

    labels = "".join(f"<label><name>{name}</name></label>" for name in ("background", "plate", "pin"))
    image = f'<image name="a.png" width="{WIDTH}" height="{HEIGHT}">{"".join(element(*x) for x in shapes)}</image>'
    write(root / "images/a.png", PHOTO)
    write(root / "a.xml", f"<annotations><meta><task><labels>{labels}</labels></task></meta>{image}</annotations>")
    return read(root)


def test_cvats_background_cuts_only_the_layers_below_it(tmp_path):
    holes = [("background", 2, HOLE), ("background", 2, SECOND_HOLE)]
    dataset = cvat(tmp_path, ("pin", 3, PIN), *holes, ("plate", 1, PLATE), ("background", -1, ALL))
    assert_objects(dataset, [("pin", mask_of(PIN)), ("plate", DRILLED)])
    assert dataset.class_names[1:] == ["plate", "pin"]
    assert details(dataset, "ignored") == ["shape 5 of a.png (background)"]


def test_a_background_around_an_object_of_its_own_layer_does_not_erase_it(tmp_path):
    dataset = cvat(tmp_path, ("plate", 0, PLATE), ("background", 0, HOLE), ("background", 0, ALL))
    assert_objects(dataset, [("plate", mask_of(PLATE) & ~mask_of(HOLE))])


def labelme(root, *shapes):
    write(root / "a.png", PHOTO)
    keys = ("label", "shape_type", "points", "group_id")
    write(root / "a.json", {"imagePath": "a.png", "shapes": [dict(zip(keys, x, strict=False)) for x in shapes]})
    return read(root)


def test_labelmes_background_cuts_the_shapes_before_it(tmp_path):
    shapes = [("plate", PLATE), ("_background_", HOLE), ("_background_", SECOND_HOLE), ("pin", PIN)]
    dataset = labelme(tmp_path, *((label, "polygon", corners(box)) for label, box in shapes))
    assert_objects(dataset, [("plate", DRILLED), ("pin", mask_of(PIN))])
    assert not dataset.problems


def test_x_anylabelings_shapes(tmp_path):
    frame = [[30, 2], [46, 18], [38, 26], [22, 10]]  # turned by 45 degrees
    dataset = labelme(
        tmp_path,
        ("sign", "quadrilateral", corners(HOLE)),
        ("crate", "cuboid", corners(PIN) + corners(HOLE)),
        ("egg", "ellipse", frame),
        ("pin", "rectangle", corners(PLATE), 7),
        ("pin", "polygon", corners(PIN), 7),
    )
    ys, xs = np.mgrid[:HEIGHT, :WIDTH] + 0.5 - [[[14]], [[34]]]
    egg = ((xs + ys) / 16) ** 2 + ((ys - xs) / 8) ** 2 < 1
    assert_objects(dataset, [("sign", mask_of(HOLE)), ("egg", egg), ("pin", mask_of(PIN))])
    assert details(dataset, "unsupported_shape") == ["the cuboid 'crate' of a.png"]


def test_isats_groups_layers_and_crowds(tmp_path):
    far, crowd = (50, 2, 60, 9), (50, 20, 60, 30)
    shapes = [("__background__", 0, 2, HOLE), ("plate", 1, 1, PLATE), ("plate", 1, 4, far), ("pin", 2, 5, PIN)]
    shapes += [("__background__", 0, 3, SECOND_HOLE), ("pin", 3, 6, crowd)]
    objects = [
        {"category": name, "group": group, "layer": float(layer), "segmentation": corners(box), "iscrowd": box == crowd}
        for name, group, layer, box in shapes
    ]
    write(tmp_path / "renamed.png", PHOTO)
    info = {"description": "ISAT", "folder": "D:/old", "name": "old.png", "width": WIDTH, "height": HEIGHT}
    write(tmp_path / "renamed.json", {"info": info, "objects": objects})
    dataset = read(tmp_path)
    assert_objects(dataset, [("plate", DRILLED | mask_of(far)), ("pin", mask_of(PIN)), ("pin", mask_of(crowd))])
    assert dataset.load_mask(0)[1].tolist() == [2, 1, -1]


@pytest.mark.parametrize(
    ("name", "extra", "is_hole"),
    [
        ("__background__", {}, True),
        ("background", {"attributes": {"occluded": False}}, True),
        ("background", {}, False),
    ],
)
def test_holes_in_the_coco_files_of_isat_and_cvat(tmp_path, name, extra, is_hole):
    shapes = [(1, [HOLE, SECOND_HOLE]), (2, [PLATE]), (2, [PIN])]
    document = {
        "images": [{"id": 1, "file_name": "a.png", "height": HEIGHT, "width": WIDTH}],
        "categories": [{"id": 1, "name": name}, {"id": 2, "name": "part"}],
        "annotations": [
            {"image_id": 1, "category_id": c, "segmentation": list(map(flat, boxes)), **extra} for c, boxes in shapes
        ],
    }
    write(tmp_path / "a.png", PHOTO)
    dataset = read(write(tmp_path / "a.json", document))
    assert dataset.class_names[1:] == [name, "part"][is_hole:]
    if is_hole:
        assert_objects(dataset, [("part", DRILLED), ("part", mask_of(PIN))])


def drilled_plates(root, name="plate"):
    for split in ("train", "val"):
        write(root / f"{split}/images/{split}.png", PHOTO)
        write(root / f"{split}/masks/{split}.png", DRILLED.astype(np.uint8))
    write(root / "classes.txt", f"bg\n{name}\n")
    return datasets.load_splits(root, warn=False)


def test_a_cvat_project_has_only_shapes_that_its_importer_reads(tmp_path):
    datasets.write(drilled_plates(tmp_path / "in"), tmp_path / "out", "cvat")
    shapes = ElementTree.parse(tmp_path / "out/annotations.xml").iterfind("image/*")
    assert [shape.tag for shape in shapes] == ["polygon", "polygon"]
    mask = read(tmp_path / "out").load_mask(1)[0][..., 0]
    assert (mask != DRILLED).sum() < 0.03 * DRILLED.sum()
    assert not mask[12:22, 12:22].any()


@pytest.mark.parametrize(
    ("format", "name"), [("cvat", "background"), ("labelme", "__ignore__"), ("coco-polygons", "__background__")]
)
def test_a_class_that_is_named_like_a_hole_survives(tmp_path, format, name):
    dataset = drilled_plates(tmp_path / "in")["train"]
    dataset.class_names[1] = name
    assert "no object" in str(datasets.write(dataset, tmp_path / "out", format))
    back = read(tmp_path / "out")
    assert [back.class_names[each] for each in back.load_mask(0)[1]] == [f"{name} class"]


def test_label_studios_export_replaces_the_tasks_of_all_splits(tmp_path):
    written = datasets.write(drilled_plates(tmp_path / "in"), tmp_path / "out", "label-studio")
    assert "export JSON" in written.advice
    tasks = [task for file in sorted(written.folder.glob("tasks_*.json")) for task in json.loads(file.read_text())]
    for task in tasks:
        task["annotations"][0]["result"][0]["value"]["brushlabels"] = ["corrected"]
    write(written.folder / "project-4-at-2031-05-06-07-08-9a8b7c6d.json", tasks)
    splits = datasets.load_splits(written.folder, warn=False)
    assert list(splits) == ["train", "val"]
    for dataset in splits.values():
        assert_objects(dataset, [("corrected", DRILLED)])
