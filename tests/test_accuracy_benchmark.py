import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle

from benchmarks import accuracy_scores, accuracy_sets

SIDE = 500  # so that a boundary is 14 pixels wide


def square(top, left, side):
    mask = np.zeros((SIDE, SIDE), bool)
    mask[top : top + side, left : left + side] = True
    return mask


def scores(folder, truth, found):
    """Both are lists of (class name, mask). The detections number their classes the other way round."""
    Image.new("RGB", (SIDE, SIDE)).save(path := folder / "a.png")
    for name, objects, classes in (("truth", truth, ["nut", "bolt"]), ("found", found, ["bolt", "nut"])):
        accuracy_sets.write_coco(folder / name, [accuracy_sets.Photo("a.png", path, objects.copy)], classes)
    said = json.loads((folder / "found/annotations.json").read_bytes())
    said["annotations"] = [each | {"score": 0.9} for each in said["annotations"]]
    (folder / "detections.json").write_text(json.dumps(said))
    return accuracy_scores.score(folder / "truth/annotations.json", folder / "detections.json")


def test_a_boundary_is_a_frame_along_the_images_border_too():
    frame = rle.decode(accuracy_scores.boundary(rle.encode(np.asfortranarray(square(0, 0, 100)))))
    assert np.array_equal(frame, square(0, 0, 100) & ~square(14, 14, 72))


def test_a_shift_costs_a_large_object_more_boundary_ap_than_mask_ap(tmp_path):
    # The masks' IoU is 392 / 408. The frames have 21,616 pixels each, and share 15,440: an IoU of 0.556.
    result = scores(tmp_path, [("nut", square(20, 20, 400))], [("nut", square(20, 28, 400))])
    by_size = {"small": None, "medium": None, "large": 1}
    assert result == pytest.approx({"AP": 1, "AP50": 1, "boundary AP": 0.2, "box AP": 1, "TP/(TP+FP+FN)": 1} | by_size)


def test_a_missed_object_a_false_one_and_a_wrong_class_all_count_against_the_matches(tmp_path):
    a, b, c, d, e = (square(0, 60 * place, 50) for place in range(5))
    truth, found = [("nut", a), ("nut", b), ("nut", c), ("bolt", d)], [("nut", a), ("nut", b), ("nut", d), ("nut", e)]
    assert scores(tmp_path, truth, found)["TP/(TP+FP+FN)"] == pytest.approx(2 / (2 + 2 + 2))


def test_more_than_a_hundred_detections_count_and_classes_are_matched_by_name(tmp_path):
    bolts = [("bolt", square(20 * row, 20 * column, 10)) for row in range(12) for column in range(12)]
    assert scores(tmp_path, bolts, bolts)["AP"] == pytest.approx(1)


def test_detecting_nothing_scores_nothing(tmp_path):
    assert scores(tmp_path, [("nut", square(0, 0, 50))], [])["AP"] == 0


@pytest.mark.parametrize("count", [20, 97])
def test_no_photo_that_is_reported_on_is_trained_or_chosen_on(count):
    photos = [accuracy_sets.Photo(f"{number}.png", None, list) for number in range(count)]
    for division in (accuracy_sets.in_three(photos, 10, 4, 6), accuracy_sets.with_own_split(photos[4:], photos[:4])):
        (train, choose), (last_train, report) = (map(set, division[part]) for part in accuracy_sets.PARTS)
        assert all([train, choose, report])
        assert not train & choose
        assert not report & (train | choose | last_train)
