"""What is written comes back the same, and is what each tool expects."""

import csv
import json
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
import yaml
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from scipy import ndimage
from skimage import draw

from mrcnn import datasets
from mrcnn.datasets.file_search import PREDICTIONS_DESCRIPTION
from mrcnn.datasets.true_masks import true_mask_share
from mrcnn.datasets.writers import WRITTEN_FORMATS
from mrcnn.datasets.writers.uncertainty import doubt

pytestmark = pytest.mark.usefixtures("without_warnings")
every_format = pytest.mark.parametrize("format", WRITTEN_FORMATS)
POLYGON_FORMATS = [name for name in WRITTEN_FORMATS if name != "labels"]
SIZE = (120, 160)


def disk(y, x, radius):
    mask = np.zeros(SIZE, bool)
    mask[draw.disk((y, x), radius, shape=SIZE)] = True
    return mask


def noise(shape=(*SIZE, 3), dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, shape, dtype)


class Given(datasets.Dataset):
    """Each image is a list of (class id, mask)."""

    def __init__(self, images, classes=("cell", "dust"), pixels=None):
        super().__init__()
        for number, name in enumerate(classes, 1):
            self.add_class("given", number, name)
        for number, objects in enumerate(images):
            self.add_image("given", number, None, objects=objects)
        self.pixels = noise() if pixels is None else pixels
        self.prepare()

    def load_image(self, image_id):
        return self.pixels

    def load_mask(self, image_id):
        objects = self.image_info[image_id]["objects"]
        masks = np.dstack([mask for _, mask in objects]) if objects else np.zeros((*SIZE, 0), bool)
        return masks, np.array([class_id for class_id, _ in objects], np.int32)


def objects(dataset, image_id=0):
    masks, class_ids = dataset.load_mask(image_id)
    return [(dataset.class_names[abs(class_id)], masks[..., n]) for n, class_id in enumerate(class_ids)]


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


def detections(folder, images):
    """A detections.json from {name: [(score, mask)]}."""
    folder.mkdir(parents=True)
    document = {"info": {"description": PREDICTIONS_DESCRIPTION}, "categories": [{"id": 1, "name": "cell"}]}
    document |= {"images": [], "annotations": []}
    for key, (name, found) in enumerate(images.items()):
        Image.fromarray(noise()).save(photo := folder.parent / name)
        entry = {"id": key, "file_name": name, "height": SIZE[0], "width": SIZE[1], "source_path": str(photo)}
        document["images"].append(entry)
        for score, mask in found:
            runs = {"size": SIZE, "counts": rle.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()}
            entry = {"id": len(document["annotations"]) + 1, "image_id": key, "category_id": 1}
            document["annotations"].append(entry | {"score": score, "segmentation": runs})
    (folder / "detections.json").write_text(json.dumps(document))
    return folder / "detections.json"


def via_file(folder, shapes, names=("a.png",)):
    regions = [{"shape_attributes": shape, "region_attributes": {"kind": "cell"}} for shape in shapes]
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(seed=seed)).save(folder / name)
    (folder / "via.json").write_text(json.dumps({x: {"filename": x, "regions": regions} for x in names}))
    return folder


TRIANGLE = {"name": "polygon", "all_points_x": [10, 50.25, 90, 40], "all_points_y": [10, 10.5, 10, 80]}
RING, TWO_PIECES, CORNER = disk(40, 40, 30) & ~disk(40, 40, 20), disk(20, 100, 12) | disk(60, 130, 15), disk(119, 0, 25)
AWKWARD = [(1, RING), (2, TWO_PIECES), (1, CORNER), (2, disk(40, 40, 8)), (1, disk(100, 100, 1))]


@every_format
def test_holes_pieces_borders_empty_images_and_splits_come_back(tmp_path, format):
    written = datasets.write({"train": Given([AWKWARD, []]), "valid": Given([AWKWARD[:1]])}, tmp_path / "out", format)
    splits = datasets.load_splits(tmp_path / "out")
    assert {name: each.num_images for name, each in splits.items()} == {"train": 2, "val": 1}
    assert all("its group" in problem.detail for problem in splits["train"].problems)
    read = objects(splits["train"])
    assert [name for name, _ in read] == ["cell", "dust", "cell", "dust", "cell"]
    assert min(iou(mask, true) for (_, mask), (_, true) in zip(read, AWKWARD, strict=True)) >= 0.95
    assert objects(splits["train"], 1) == []
    assert np.array_equal(splits["val"].load_image(0), noise())
    assert "3 image(s) and 6 object(s)" in str(written)
    assert ("have holes" in str(written)) == (format != "labels")


@pytest.mark.parametrize("format", POLYGON_FORMATS)
def test_ragged_and_thin_masks_come_back(tmp_path, format):
    rng = np.random.default_rng(0)
    masks = [ndimage.gaussian_filter(rng.normal(size=SIZE), blur) > 0 for blur in (2, 4, 9)]
    masks += [np.ones(SIZE, bool), np.eye(*SIZE, dtype=bool)]
    for y, x in rng.integers(0, 100, (6, 2)):
        masks.append(line := np.zeros(SIZE, bool))
        line[draw.line(y, 3, x, 70)] = True
    datasets.write(Given([[(1, mask) for mask in masks]]), tmp_path / "out", format)
    read = objects(datasets.load(tmp_path / "out"))
    assert min(iou(mask, true) for (_, mask), true in zip(read, masks, strict=True)) >= 0.9


def test_outlines_have_few_vertices_and_pycocotools_reads_them(tmp_path):
    square, speckled = np.zeros(SIZE, bool), disk(60, 80, 50)
    square[10:110, 20:150] = True
    speckled[60, 80], speckled[0, 0] = False, True
    datasets.write(Given([[(1, square), (2, speckled), (1, RING)]]), tmp_path / "out", "coco-polygons")
    coco = COCO(tmp_path / "out/annotations/instances_default.json")
    for entry, true, most in zip(coco.anns.values(), (square, speckled, RING), (4, 32, 64), strict=True):
        (outline,) = entry["segmentation"]
        assert len(outline) <= 2 * most
        assert iou(coco.annToMask(entry) > 0, true) >= 0.97
        assert entry["area"] == true.sum()
    assert coco.anns[1]["bbox"] == [20, 10, 130, 100]


@pytest.mark.parametrize("format", POLYGON_FORMATS)
def test_polygons_keep_their_vertices_and_circles_get_few(tmp_path, format):
    source = via_file(tmp_path / "in", [TRIANGLE, {"name": "circle", "cx": 100, "cy": 70, "r": 40}])
    datasets.write(source, tmp_path / "out", format)
    polygon, circle = (x.parts[0].vertices() for x in datasets.load(tmp_path / "out").image_info[0]["photo"].instances)
    assert np.allclose(polygon.T, [TRIANGLE["all_points_x"], TRIANGLE["all_points_y"]], atol=1e-3)
    assert len(circle) <= 32


def test_a_polygon_past_the_border_is_cut_there_for_yolo(tmp_path):
    past = {"name": "polygon", "all_points_x": [-90, 100, 100], "all_points_y": [-50, 20, 100]}
    datasets.write(source := via_file(tmp_path / "in", [past]), tmp_path / "out", "yolo")
    values = np.loadtxt(tmp_path / "out/labels/a.txt")
    assert 0 <= values.min() <= values.max() <= 1
    assert iou(*(objects(datasets.load(folder))[0][1] for folder in (source, tmp_path / "out"))) >= 0.95


@every_format
def test_awkward_class_names_stay_text(tmp_path, format):
    names = ["=cmd()", "<b>&\"'", "no", "1.10", "細胞: #1", "a\x01b", "two\nlines", "no"]
    data = Given([[(n, disk(60, 18 * n, 8)) for n in range(1, 9)]], names)
    written = datasets.write(data, tmp_path / "out", format)
    read = [name for name, _ in objects(datasets.load(tmp_path / "out"))]
    assert read == [*names[:5], "a_b", "two lines", "no (8)"]
    assert "3 class name(s)" in str(written)
    if format == "labels":
        assert "'=cmd()" in (tmp_path / "out/objects.csv").read_text()
    if format == "yolo":
        assert list(yaml.safe_load((tmp_path / "out/data.yaml").read_bytes())["names"].values()) == read
    if format == "label-studio":
        labels = ElementTree.parse(tmp_path / "out/label_config.xml").iterfind("PolygonLabels/Label")
        assert [label.get("value") for label in labels] == read


@every_format
def test_namesakes_and_awkward_file_names_keep_their_own_photos(tmp_path, format):
    names = ["x/a.png", "y/a.png", "y/a.bmp", "x_a.png", "z/A.png", "b #1 50%.png", "=é+&.png", "c.png", "c.png.png"]
    written = datasets.write(via_file(tmp_path / "in", [TRIANGLE], names), tmp_path / "out", format)
    read = datasets.load(tmp_path / "out")
    assert sorted(info["path"] for info in read.image_info) == sorted(map(str, written.files))
    assert len({file.stem.lower() for file in written.files}) == len(names)
    assert all(len(objects(read, n)) == 1 for n in read.image_ids)
    assert "y_a_2.png,y/a.bmp" in (tmp_path / "out/renamed.csv").read_text().splitlines()
    for seed, file in enumerate(written.files):
        assert np.array_equal(np.asarray(Image.open(file)), noise(seed=seed))


@pytest.mark.parametrize("labelled_upright", [True, False])
def test_a_turned_photo_is_saved_upright_with_its_outline_on_the_object(tmp_path, labelled_upright):
    stored, exif = np.zeros((*SIZE, 3), np.uint8), Image.Exif()
    stored[10:40, 20:90], exif[274] = 255, 6
    (source := tmp_path / "in").mkdir()
    Image.fromarray(stored).save(source / "a.jpg", exif=exif)
    corners, size = ([[80, 20], [110, 90]], SIZE[::-1]) if labelled_upright else ([[20, 10], [90, 40]], SIZE)
    shapes = [{"label": "cell", "shape_type": "rectangle", "points": corners}]
    document = {"shapes": shapes, "imagePath": "a.jpg", "imageHeight": size[0], "imageWidth": size[1]}
    (source / "a.json").write_text(json.dumps(document))
    (file,) = datasets.write(source, tmp_path / "out", "via").files
    assert 274 not in Image.open(file).getexif()
    assert iou(np.asarray(Image.open(file).convert("L")) > 127, objects(datasets.load(tmp_path / "out"))[0][1]) == 1


@every_format
@pytest.mark.parametrize("channels", [1, 2, 3, 5])
def test_deep_pixels_are_kept_or_shown_in_eight_bits(tmp_path, format, channels):
    pixels = noise((*SIZE, channels), np.uint16) // 64
    written = datasets.write(Given([AWKWARD[2:3]], pixels=pixels), tmp_path / "out", format)
    image = datasets.load(tmp_path / "out").load_image(0)
    if format in ("labels", "coco-polygons"):
        assert np.array_equal(image, pixels.repeat(3, 2) if channels == 1 else pixels)
    else:
        assert (image.dtype, image.max()) == (np.uint8, 255)
        assert np.corrcoef(image[..., 0].ravel(), pixels[..., 0].ravel())[0, 1] > 0.99
        assert "8-bit" in str(written)


def test_each_plane_of_a_stack_becomes_an_image(tmp_path):
    planes, masks = noise((2, *SIZE), np.uint16), np.uint8([RING, CORNER])
    for kind, values in {"images": planes, "masks": masks}.items():
        (tmp_path / "in" / kind).mkdir(parents=True)
        tifffile.imwrite(tmp_path / "in" / kind / "a.tif", values, imagej=True, metadata={"axes": "ZYX"})
    written = datasets.write(tmp_path / "in", tmp_path / "out", "labels")
    assert np.array_equal([tifffile.imread(file) for file in written.files], planes)
    assert np.array_equal([tifffile.imread(tmp_path / "out/masks" / file.name) for file in written.files], masks)


@every_format
def test_crowds_and_keypoints_are_kept_or_named(tmp_path, format):
    crowds = datasets.write(Given([[(-1, RING), (2, CORNER)]]), tmp_path / "crowd", format)
    points = datasets.write(corners := datasets.ShapeCorners([2], 96), tmp_path / "points", format)
    masks, class_ids = datasets.load(tmp_path / "crowd").load_mask(0)
    if format == "coco-polygons":
        assert class_ids.tolist() == [-1, 2]
        assert np.array_equal(masks[..., 0], RING)
        assert corners.load_keypoints(0).any()
        assert np.array_equal(datasets.load(tmp_path / "points").load_keypoints(0), corners.load_keypoints(0))
    else:
        assert len(class_ids) == 1
        assert "1 crowd region(s) were left out" in str(crowds)
        assert "keypoints, which were left out" in str(points)


@pytest.mark.parametrize("format", POLYGON_FORMATS)
def test_boxes_stay_boxes(tmp_path, format):
    (source := tmp_path / "in").mkdir()
    Image.fromarray(noise()).save(source / "a.png")
    (source / "a.txt").write_text("0 0.5 0.25 0.25 0.1\n")
    datasets.write(source, tmp_path / "out", format)
    read = datasets.load(tmp_path / "out")
    assert read.load_boxes(0)[0].tolist() == [[24, 60, 36, 100]]
    assert true_mask_share(read) == 0


def test_boxes_with_keypoints_are_a_yolo_pose_dataset(tmp_path):
    (source := tmp_path / "in").mkdir()
    Image.fromarray(noise()).save(source / "a.png")
    (source / "a.txt").write_text(line := "0 0.5 0.25 0.25 0.1 0.5 0.25 2 0 0 0\n")
    (source / "data.yaml").write_text("names: [bird]\nkpt_shape: [2, 3]\nflip_idx: [1, 0]")
    datasets.write(source, tmp_path / "out", "yolo")
    assert (tmp_path / "out/labels/a.txt").read_text() == line
    assert yaml.safe_load((tmp_path / "out/data.yaml").read_text())["flip_idx"] == [1, 0]


def test_a_label_is_the_objects_place_and_the_more_confident_wins(tmp_path):
    sure, unsure = disk(60, 60, 30), disk(60, 85, 20)
    found = [(0.9, sure), (0.8, np.zeros(SIZE, bool)), (0.7, unsure), (0.6, disk(60, 60, 5)), (0.5, CORNER)]
    source = detections(tmp_path / "results", {"a.png": [(0.9, RING)], "b.png": found})
    written = datasets.write(source, tmp_path / "out", "labels")
    values = tifffile.imread(tmp_path / "out/masks/b.tif")
    assert values.dtype == np.uint16
    assert np.array_equal(values, np.select([sure, unsure, CORNER], [1, 3, 5]))
    assert "1 object(s) lost pixels" in str(written)
    assert "1 object(s) are wholly covered" in str(written)


def test_without_scores_a_small_object_stays_on_top(tmp_path):
    datasets.write(Given([[(1, disk(60, 60, 30)), (2, disk(60, 60, 5))]]), tmp_path / "out", "labels")
    assert np.array_equal(tifffile.imread(tmp_path / "out/masks/0.tif") == 2, disk(60, 60, 5))


def test_a_newly_painted_value_needs_a_class_only_if_there_are_several(tmp_path):
    for name, data in {"one": Given([AWKWARD[:1]], ["cell"]), "two": Given([AWKWARD[:2]])}.items():
        datasets.write(data, tmp_path / name, "labels")
        file = tmp_path / name / "masks/0.tif"
        tifffile.imwrite(file, np.where(CORNER, 9, tifffile.imread(file)))
    assert [name for name, _ in objects(datasets.load(tmp_path / "one"))] == ["cell", "cell"]
    with pytest.raises(ValueError, match=r"no class for the value\(s\) 9 of 0.png"):
        datasets.load(tmp_path / "two")
    table = tmp_path / "two/objects.csv"
    table.write_text((table.read_text() + "0.png,9,,dust\n").replace(",", ";"), encoding="utf-8-sig")
    assert [name for name, _ in objects(datasets.load(tmp_path / "two"))] == ["cell", "dust", "dust"]


@pytest.mark.parametrize(
    "written", [[(1, RING), (2, CORNER), (2, RING)], [(2, RING)], []], ids=["hidden", "unused class", "no objects"]
)
def test_the_next_free_value_gets_no_class_by_accident(tmp_path, written):
    datasets.write(Given([written]), tmp_path / "out", "labels")
    assert datasets.load(tmp_path / "out").class_names == ["BG", "cell", "dust"]
    values = tifffile.imread(file := tmp_path / "out/masks/0.tif")
    tifffile.imwrite(file, np.where(TWO_PIECES, values.max() + 1, values))
    with pytest.raises(ValueError, match="gives no class for the value"):
        datasets.load(tmp_path / "out")


def test_objects_painted_where_nothing_was_found_get_the_only_class(tmp_path):
    datasets.write(Given([[]], ["cell"]), tmp_path / "out", "labels")
    tifffile.imwrite(tmp_path / "out/masks/0.tif", np.uint16(RING + 2 * CORNER))
    assert [name for name, _ in objects(datasets.load(tmp_path / "out"))] == ["cell", "cell"]


def test_doubt_counts_expected_mistakes():
    assert doubt([1.0]) == 0
    assert doubt([0.6, 0.9, 0.2]) == pytest.approx(0.4 + 0.1 + 0.2)
    assert doubt([0.6, *[0.999] * 50]) > doubt([0.7])
    assert doubt([0.99]) < doubt([]) < doubt([0.6, 0.6])


@every_format
def test_detections_are_ranked_and_read_back(tmp_path, format):
    images = {"sure.png": [(0.99, RING)], "=none.png": [], "unsure.png": [(0.6, RING), (0.55, CORNER)]}
    source = detections(tmp_path / "results", images)
    written = datasets.write(source, out := source.parent / format, format)
    assert [each.image for each in datasets.least_sure(source)] == ["unsure.png", "=none.png", "sure.png"]
    with open(out / "label_next.csv") as file:
        assert [(row["image"], row["doubt"]) for row in csv.DictReader(file)] == [
            ("unsure.png", "0.85"),
            ("'=none.png", "0.5"),
            ("sure.png", "0.01"),
        ]
    assert "unsure.png: doubt 0.85, 2 object(s), lowest score 0.55" in str(written)
    read = datasets.load(out)
    assert sorted(len(objects(read, n)) for n in read.image_ids) == [0, 1, 2]


def test_label_studio_gets_detections_as_predictions_even_if_there_are_none(tmp_path):
    datasets.write(detections(tmp_path / "results", {"a b.png": []}), tmp_path / "out", "label-studio")
    (task,) = json.loads((file := tmp_path / "out/tasks.json").read_text())
    assert task["data"] == {"image": "/data/local-files/?d=images/a%20b.png"}
    assert (task["annotations"], task["predictions"][0]["result"]) == ([], [])
    assert "predictions" in datasets.load(file).problems[0].detail
    # Exported again from Label Studio, before anybody looked at it.
    file.write_text(json.dumps([task | {"id": 1}]))
    with pytest.raises(ValueError, match="no submitted annotation"):
        datasets.load(file)


def test_labels_that_are_merged_with_detections_stay_labels(tmp_path):
    data = [via_file(tmp_path / "in", [TRIANGLE]), detections(tmp_path / "results", {"b.png": [(0.9, RING)]})]
    written = datasets.write(data, tmp_path / "out", "label-studio")
    tasks = json.loads((tmp_path / "out/tasks_train.json").read_text())
    assert [(len(task["annotations"]), "predictions" in task) for task in tasks] == [(1, False), (0, True)]
    assert [each.image for each in written.least_sure] == ["b.png"]
    assert datasets.least_sure(data) == written.least_sure
    assert datasets.load(tmp_path / "out").num_images == 2


def test_the_loss_of_a_difficult_mark_is_named(tmp_path):
    (source := tmp_path / "in").mkdir()
    Image.fromarray(noise()).save(source / "a.jpg")
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    entries = "".join(f"<object><name>cat</name><difficult>{flag}</difficult>{box}</object>" for flag in (0, 1))
    (source / "a.xml").write_text(f"<annotation><filename>a.jpg</filename>{entries}</annotation>")
    assert "1 object(s) lost VOC's mark of difficult" in str(datasets.write(source, tmp_path / "out", "yolo"))


def test_labels_without_scores_cannot_be_ranked():
    with pytest.raises(ValueError, match="no scores"):
        datasets.least_sure(Given([AWKWARD]))
