"""Scoring by what the annotation files state: COCO's boxes and areas, and VOC's difficult objects."""

import json

import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mrcnn import datasets
from mrcnn.datasets.dataset import Subset
from mrcnn.evaluation.scoring import score
from mrcnn.training.renumbering import with_class_order
from tests.evaluation.rectangles import SIZE, result_of, slot
from tests.support import SHARED

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_equal_to_pycocotools(dataset, file):
    """With detections near the file's boxes, whose scores often tie."""
    truth, rng, results, found = COCO(file), np.random.default_rng(0), [], []
    by_name = {image["file_name"]: image for image in truth.imgs.values()}
    for info in dataset.image_info:
        image, own, masks = by_name[info["id"]], [], []
        size = image["height"], image["width"]
        for entry in truth.imgToAnns[image["id"]] * 2:
            x, y, width, height = entry["bbox"]
            box = np.array([y, x, y + height, x + width]) + rng.normal(0, 0.08, 4) * [height, width, height, width]
            own.append((box, dataset.map_source_class_id(f"coco.{entry['category_id']}"), round(rng.random(), 1)))
            masks.append(np.roll(truth.annToMask(entry), rng.integers(-2, 3), 1))
            found.append({"image_id": image["id"], "category_id": entry["category_id"], "score": own[-1][2]})
            found[-1] |= {"bbox": [box[1], box[0], box[3] - box[1], box[2] - box[0]]}
            found[-1] |= {"segmentation": rle.encode(np.asfortranarray(masks[-1]))}
        results.append(result_of(own, size, False) | {"masks": np.dstack(masks) if masks else np.zeros(0)})
    remaining = iter(results)
    ours = score(lambda _: next(remaining), dataset)
    for metrics, kind, other in ((ours.box, "bbox", "segmentation"), (ours.mask, "segm", "bbox")):
        theirs = COCOeval(truth, truth.loadRes([{k: v for k, v in x.items() if k != other} for x in found]), kind)
        theirs.evaluate()
        theirs.accumulate()
        theirs.summarize()
        assert 0.1 < theirs.stats[0] < 0.9
        assert [-1 if x is None else x for x in metrics.values()] == pytest.approx(theirs.stats, abs=1e-9)


def write_coco(folder, images, annotations):
    numbered = [{"id": number, "iscrowd": 0, "category_id": 3} | x for number, x in enumerate(annotations, 1)]
    categories = [{"id": 3, "name": "cat"}, {"id": 7, "name": "dog"}]
    document = {"info": {}, "images": images, "annotations": numbered, "categories": categories}
    (file := folder / "instances.json").write_text(json.dumps(document))
    return file


@pytest.fixture
def loose_file(tmp_path):
    """Its boxes and areas are not its triangles', its ids are out of order, and some outlines cover nothing."""
    rng, images, annotations = np.random.default_rng(1), [], []
    for key in (9, 2, 5, 1):
        Image.new("RGB", SIZE[::-1]).save(tmp_path / f"{10 - key}.png")
        images.append({"id": key, "file_name": f"{10 - key}.png", "height": SIZE[0], "width": SIZE[1]})
        for number in range(8):
            x, y, width, height = (rng.random(4) * [120, 50, 50, 50] + [5, 5, 15, 15]).round(2).tolist()
            outline = [x, y, x + width, y, x, y + height] if number else [x, y, x, y, x, y]
            entry = {"image_id": key, "category_id": int(rng.choice([3, 7])), "iscrowd": int(number == 7)}
            entry |= {"segmentation": [outline], "bbox": [x - 3, y - 2, width + 6, height + 4], "area": width * height}
            annotations.append(entry)
    return write_coco(tmp_path, images, annotations)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: Subset(x, range(4))])
@pytest.mark.parametrize("order", [["BG", "cat", "dog"], ["BG", "dog", "cat"]])
def test_the_figures_are_pycocotoolss_on_the_same_file(loose_file, wrap, order):
    assert_equal_to_pycocotools(with_class_order(wrap(datasets.load(loose_file)), order), loose_file)


@pytest.mark.shared
def test_the_figures_are_pycocotoolss_on_cocos_own_file():
    folder = SHARED / "data/coco_small"
    assert_equal_to_pycocotools(datasets.load(folder, "val"), next(folder.rglob("instances_val2017.json")))


def test_a_subclasss_own_masks_give_the_boxes(loose_file):
    dataset = datasets.load(loose_file)
    own = result_of([(slot(number), 1, 1.0) for number in range(7)])
    dataset.load_mask = lambda _: (own["masks"].dense(), own["class_ids"])
    assert score(lambda _: own, dataset).box["AP"] == pytest.approx(1)


@pytest.mark.parametrize("stated", [{"bbox": [0, 0, 0, 0], "area": 0}, {"bbox": [], "area": None}, {"bbox": "none"}])
def test_placeholders_give_way_to_the_mask(tmp_path, stated):
    Image.new("RGB", SIZE[::-1]).save(tmp_path / "a.png")
    entry = {"image_id": 1, "segmentation": [[10, 10, 60, 10, 60, 50, 10, 50]], **stated}
    dataset = datasets.load(write_coco(tmp_path, [{"id": 1, "file_name": "a.png"}], [entry]))
    result = score(lambda _: result_of([((10, 10, 50, 60), 1, 1.0)]), dataset)
    assert result.box["APm"] == pytest.approx(1)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_a_box_that_was_drawn_without_the_exif_rotation_is_turned_with_its_photo(tmp_path, orientation):
    photo, exif = Image.new("L", SIZE[::-1]), Image.Exif()
    photo.paste(255, (10, 20, 70, 50))
    exif[0x0112] = orientation
    photo.save(tmp_path / "a.png", exif=exif)
    image = {"id": 1, "file_name": "a.png", "height": SIZE[0], "width": SIZE[1]}
    entry = {"image_id": 1, "segmentation": [[15, 23, 66, 23, 66, 48]], "bbox": [10, 20, 60, 30]}
    upright = ImageOps.exif_transpose(Image.open(tmp_path / "a.png"))
    dataset = datasets.load(write_coco(tmp_path, [image], [entry]))
    (missed,) = score(lambda pixels: result_of([], pixels.shape), dataset).errors
    assert (missed.x1, missed.y1, missed.x2, missed.y2) == upright.getbbox()


@pytest.mark.parametrize(
    ("others", "wrong"),
    [([], 0), ([(slot(1), 1, 0.9), (slot(1), 1, 0.8)], 0), ([(slot(1, 5), 1, 0.9)], 1)],
    ids=["missed", "found twice", "a part is found"],
)
def test_a_difficult_object_is_neither_a_miss_nor_a_false_detection(tmp_path, others, wrong):
    objects = "".join(
        f"<object><name>cat</name><difficult>{flag}</difficult><bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
        for flag, (y1, x1, y2, x2) in enumerate([slot(0), slot(1)])
    )
    Image.new("RGB", SIZE[::-1]).save(tmp_path / "a.jpg")
    (tmp_path / "a.xml").write_text(f"<annotation><filename>a.jpg</filename>{objects}</annotation>")
    dataset = datasets.load(tmp_path)
    result = score(lambda _: result_of([(slot(0), 1, 0.6), *others]), dataset)
    assert (result.recall, result.classes["cat"]["instances"], len(result.errors)) == (1, 1, wrong)
    assert [result.precision, result.box["AP"]] == pytest.approx([1 / (1 + wrong)] * 2)
    assert dataset.load_mask(0)[1].tolist() == [1, 1]  # training still sees both


def test_labels_that_are_boxes_alone_are_matched_by_boxes(tmp_path):
    Image.new("RGB", SIZE[::-1]).save(tmp_path / "a.png")
    entry = {"image_id": 1, "segmentation": [], "bbox": [0, 0, 20, 20]}
    dataset = datasets.load(write_coco(tmp_path, [{"id": 1, "file_name": "a.png"}], [entry]))
    diagonal = np.pad(np.eye(20, dtype=bool), [(0, SIZE[0] - 20), (0, SIZE[1] - 20)])[..., None]
    result = score(lambda _: result_of([(slot(0), 1, 0.9)]) | {"masks": diagonal}, dataset)
    assert (result.errors, result.precision, result.recall, result.best_f1.f1) == ([], 1, 1, 1)
    assert (result.kinds, result.mask["AP"]) == (("box",), None)
    assert "boxes alone" in str(result)
