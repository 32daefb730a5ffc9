"""Crowded images, and images that cannot be scored."""

import copy
import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mrcnn import datasets
from mrcnn.evaluation import coco, matching
from mrcnn.evaluation.analysis import Analysis
from mrcnn.evaluation.collecting import collect
from mrcnn.evaluation.html_report.page import write_report
from mrcnn.evaluation.records import gather
from mrcnn.evaluation.scoring import evaluation_of, score
from tests.evaluation.rectangles import Rectangles, random_images, result_of, slot

SIGMAS = [0.15, 0.2]


def by_pycocotools(records, kind, **params):
    def index(annotations):
        found = COCO()
        numbered = [each | {"id": number} for number, each in enumerate(copy.deepcopy(annotations), 1)]
        found.dataset = {"images": records.images, "categories": [{"id": 1}, {"id": 2}], "annotations": numbered}
        found.createIndex()
        return found

    # As in COCO.loadRes, a detection's area is its box's unless masks are scored.
    boxes = [each | {"area": each["bbox"][2] * each["bbox"][3]} for each in records.detections]
    name = {"box": "bbox", "mask": "segm", "keypoint": "keypoints"}[kind]
    theirs = COCOeval(index(records.objects), index(records.detections if kind == "mask" else boxes), name)
    vars(theirs.params).update(kpt_oks_sigmas=np.array(SIGMAS), **params)
    theirs.evaluate()
    theirs.accumulate()
    return theirs


@pytest.mark.parametrize("seed", range(3))
def test_our_matching_gives_pycocotools_metrics_with_crowds_ties_and_keypoints(seed, monkeypatch):
    monkeypatch.setattr(matching, "_ROWS_AT_ONCE", 2)
    data, rng = Rectangles(random_images(seed, 25, classes=2)), np.random.default_rng(seed)
    (records,) = gather(data, [data.detect], np.arange(3))
    for each in records.objects + records.detections:
        x, y, width, height = each["bbox"]
        visible = rng.integers(0, 2, 2) * 2
        each.update(keypoints=[x, y, visible[0], x + width, y + height, visible[1]], num_keypoints=visible.sum() // 2)
        each.update({"score": round(each["score"], 1)} if "score" in each else {"iscrowd": int(rng.random() < 0.15)})
    for kind in ("box", "mask", "keypoint"):
        ours = coco.CocoScores(matching.match_images(records, kind, SIGMAS), 3, kind)
        (theirs := by_pycocotools(records, kind)).summarize()
        for area, label in enumerate(theirs.params.areaRngLbl):
            for most, cap in enumerate(theirs.params.maxDets):
                precision, _ = ours.curves("" if label == "all" else label[0], cap)
                np.testing.assert_array_equal(precision, theirs.eval["precision"][..., area, most])
        assert [-1 if x is None else x for x in ours.metrics().values()] == pytest.approx(theirs.stats.tolist())
        assert theirs.stats[1] > 0.02


def test_in_a_crowded_image_every_detection_counts():
    rng = np.random.default_rng(0)
    boxes = [np.array([y, x, y + 9, x + 9]) for y in range(2, 100, 10) for x in range(2, 130, 10)]
    found = [(box + rng.integers(-1, 2, 4), 1, rng.random()) for box in boxes + boxes[:20]]
    data = Rectangles([([(box, 1) for box in boxes], found), *random_images(0, 3, classes=2)])
    result = data.evaluated()
    for kind in ("box", "mask"):
        theirs = by_pycocotools(collect(data, data.detect).records, kind, maxDets=[100, 1000], areaRng=[[0, 1e10]])
        capped, table = np.moveaxis(theirs.eval["precision"], -1, 0)
        expected = {"AP": table.mean(), "AP50": table[0].mean(), "AP75": table[5].mean()}
        assert {name: getattr(result, kind)[name] for name in expected} == pytest.approx(expected)
        assert result.uncapped[kind] == pytest.approx(expected)
        assert getattr(result, kind)["AR100"] == pytest.approx(theirs.eval["recall"][..., 0].mean())
        assert f"{kind} AP {capped.mean():.3f}" in result.notes[0]
    assert "uncapped" not in Rectangles(random_images(0, 3, classes=2)).evaluated().to_dict()


def labelled(folder, names, boxes, size=(120, 200)):
    """A COCO file in which every photo has the same `boxes`. A photo's pixels hold its number."""
    images = [{"id": n, "file_name": name, "height": size[0], "width": size[1]} for n, name in enumerate(names)]
    outlines = [[x1, y1, x2, y1, x2, y2, x1, y2] for y1, x1, y2, x2 in boxes]
    objects = [{"image_id": n, "category_id": 1, "segmentation": [x]} for n in range(len(names)) for x in outlines]
    objects = [each | {"id": number} for number, each in enumerate(objects, 1)]
    content = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "seed"}]}
    (folder / "labels.json").write_text(json.dumps(content))
    for number, name in enumerate(names):
        Image.new("L", size[::-1], number).save(folder / name)
    return folder


def test_a_perfect_detector_of_many_objects_scores_one_without_a_stack_of_masks(tmp_path, monkeypatch):
    size, boxes = (900, 1200), [(y, x, y + 12, x + 14) for y in range(0, 900, 45) for x in range(0, 1200, 60)]
    data = datasets.load(labelled(tmp_path, ["tray.png"], boxes, size))
    monkeypatch.setattr("mrcnn.structures.patches.Patches.dense", None)
    tracemalloc.start()
    collected = collect(data, lambda _: result_of([(box, 1, 0.9) for box in boxes], size))
    result = evaluation_of(collected, 0.5, Analysis(*collected[:3], 0.5))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (result.box["AP"], result.mask["AP"], result.recall) == pytest.approx((1, 1, 1))
    assert peak < np.prod(size) * len(boxes) / 10


@pytest.mark.filterwarnings("ignore:.*(missing|cannot be scored|cannot be read)")
def test_images_that_cannot_be_scored_count_as_missed_by_name(tmp_path):
    names = ["good.png", "refused.png", "huge.png", "cut.png", "resized.png", "junk.png", "gone.png"]
    folder, boxes = labelled(tmp_path, names, [slot(0), slot(9)]), [slot(0), slot(9)]
    (folder / "gone.png").unlink()
    data = datasets.load(folder)
    (folder / "cut.png").write_bytes((folder / "cut.png").read_bytes()[:60])
    (folder / "junk.png").write_text("not a picture")
    Image.new("L", (50, 50)).save(folder / "resized.png")

    def detect(image):
        if error := {1: ValueError("too few channels"), 2: MemoryError()}.get(image[0, 0, 0]):
            raise error
        return result_of([(box, 1, 0.9) for box in boxes])

    collected = collect(data, detect)
    result = evaluation_of(collected, 0.5, analysis := Analysis(*collected[:3], 0.5))
    assert (result.images, result.recall, result.precision) == (6, 1 / 6, 1)
    assert result.mask["AP"] == pytest.approx(17 / 101)
    assert sorted(result.unscored) == sorted(names[1:-1])
    assert {(x.y1, x.x1, x.y2, x.x2) for x in result.errors} == set(boxes)
    write_report(report := tmp_path / "report.html", "model", result, analysis, data.load_image)
    for text in (str(result), json.dumps(result.to_dict()), report.read_text()):
        assert all(word in text for word in [*names[1:], "too few channels", "memory"])


def test_misses_in_an_image_that_was_not_searched_cast_no_doubt_on_its_labels():
    class OneLost(Rectangles):
        def load_image(self, image_id):
            if image_id == 1:
                raise OSError("truncated file")
            return super().load_image(image_id)

    many = [(slot(n), 1) for n in range(20)]
    with pytest.warns(UserWarning, match="count as missed: image 1.png: truncated file"):
        result = OneLost([(many, [(*each, 0.9) for each in many]), (many[:1], [])]).evaluated()
    assert (result.error_counts["missed"], result.label_errors) == (1, [])


def test_the_evaluation_fails_by_name_if_misses_cannot_be_counted_or_nothing_was_scored():
    class NoLabels(Rectangles):
        def load_mask(self, image_id):
            if image_id == 1:
                raise OSError("the share is gone")
            return super().load_mask(image_id)

    def refuse(_):
        raise ValueError("too few channels")

    with pytest.raises(OSError, match=r"labels of 1.png.*share is gone"):
        NoLabels(random_images(0, 3, classes=2)).evaluated()
    with pytest.raises(ValueError, match=r"0.png cannot be scored: too few channels"):
        score(refuse, Rectangles(random_images(0, 3, classes=2)))
