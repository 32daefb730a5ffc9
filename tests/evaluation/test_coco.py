from types import SimpleNamespace

import numpy as np
import pytest

from mrcnn.evaluation.coco import coco_metrics

SMALL, MEDIUM, LARGE = (0, 0, 10, 12), (0, 20, 40, 70), (45, 0, 145, 110)


def filled(boxes, value=True):
    masks = np.zeros((150, 160, len(boxes)), np.asarray(value).dtype)
    for index, (y1, x1, y2, x2) in enumerate(boxes):
        masks[y1:y2, x1:x2, index] = value
    return masks


def result(boxes, class_ids, masks=None):
    """Detections in order of falling score."""
    masks = filled(boxes) if masks is None else masks
    return {"rois": boxes, "class_ids": class_ids, "scores": np.linspace(0.9, 0.5, len(boxes)), "masks": masks}


def score(truths, results, **options):
    dataset = SimpleNamespace(
        image_ids=np.arange(len(truths)),
        num_classes=3,
        class_names=["BG", "cat", "dog"],
        load_image=lambda image_id: np.full((150, 160, 3), image_id),
        load_mask=lambda image_id: truths[image_id],
    )
    return coco_metrics(dataset, lambda image: results[image[0, 0, 0]], **options)


@pytest.mark.parametrize("value", [True, np.uint8(1), np.uint8(255)])
def test_perfect_detections_score_one_in_silence(value, capsys):
    boxes = [SMALL, MEDIUM, LARGE]
    metrics = score([(filled(boxes, value), [1, 1, 2])], [result(boxes, [1, 1, 2], filled(boxes, value))])
    for values in (metrics["box"], metrics["mask"]):
        assert values.pop("AR1") == pytest.approx((1 / 2 + 1) / 2)
        assert list(values.values()) == pytest.approx([1] * 11)
    assert capsys.readouterr() == ("", "")


def test_boxes_and_masks_are_scored_apart():
    metrics = score([(filled([MEDIUM]), [1])], [result([MEDIUM], [1], filled([(0, 20, 40, 51)]))])
    assert metrics["box"]["AP"] == pytest.approx(1)
    # An IoU of 0.62 passes three of the ten thresholds.
    assert [metrics["mask"][name] for name in ("AP", "AP50", "AP75")] == pytest.approx([0.3, 1, 0])


def test_a_false_detection_is_sized_by_its_mask_for_mask_ap_and_its_box_for_box_ap():
    found = result([LARGE, SMALL], [1, 1], filled([(50, 50, 55, 55), SMALL]))
    metrics = score([(filled([SMALL]), [1])], [found])
    assert (metrics["box"]["APs"], metrics["mask"]["APs"]) == pytest.approx((1, 0.5))


def test_detections_on_a_crowd_are_ignored_only_for_its_class():
    found = result([(50, 50, 60, 60), SMALL], [1, 1])
    for crowd, expected in ((-1, 1), (-2, 0.5)):
        metrics = score([(filled([SMALL, LARGE]), [1, crowd])], [found])
        assert (metrics["box"]["AP"], metrics["mask"]["AP"]) == pytest.approx((expected, expected))


def test_a_detection_in_an_image_without_objects_is_false():
    truths = [(np.empty((0, 0, 0)), []), (filled([SMALL, (0, 0, 0, 0)]), [1, 1])]
    found = [result([SMALL], [1]), {**result([SMALL], [1]), "scores": [0.1]}]
    assert score(truths, found)["mask"]["AP"] == pytest.approx(0.5)


def test_no_detections_give_zero_and_no_objects_give_none():
    for values in score([(filled([SMALL]), [1])], [result([], [])]).values():
        assert [name for name, value in values.items() if value is None] == ["APm", "APl", "ARm", "ARl"]
        assert set(values.values()) == {0, None}
    assert set(score([(filled([]), [])], [result([SMALL], [1])])["mask"].values()) == {None}


def test_per_class():
    values = score([(filled([SMALL]), [2])], [result([SMALL], [2])], per_class=True)["mask"]
    assert (values["AP/cat"], values["AP/dog"]) == (None, pytest.approx(1))


@pytest.mark.parametrize(
    ("truth", "found", "message"),
    [
        ((filled([SMALL]), [1, 2]), result([], []), r"load_mask\(0\).*1 in masks, 2 in class_ids"),
        ((filled([SMALL]).swapaxes(0, 1), [1]), result([], []), r"\(150, 160\), received \(160, 150\).*EXIF"),
        ((filled([SMALL]), [1]), result([SMALL], [17]), r"detect on image 0.*1 to 2, received \[17\]"),
        ((filled([SMALL]), [1]), [result([], [])], r"received a list.*\[0\]"),
    ],
)
def test_bad_input_is_explained(truth, found, message):
    with pytest.raises(ValueError, match=message):
        score([truth], [found])


def test_an_empty_dataset_is_refused():
    with pytest.raises(ValueError, match="prepare"):
        score([], [])
