import pickle

import numpy as np
import pytest
from PIL import Image

from mrcnn import Detections

BOXES = np.array([[2, 3, 20, 30], [30, 40, 50, 70], [5, 50, 15, 60]], np.int32)
NAMES = ["BG", "cat", "<b>$dog$"]


@pytest.fixture
def raw():
    masks = np.zeros((60, 80, 3), bool)
    for index, (y1, x1, y2, x2) in enumerate(BOXES):
        masks[y1:y2, x1:x2, index] = True
    found = {"rois": BOXES, "class_ids": np.array([1, 2, 1]), "scores": np.array([0.95, 0.8, 0.6]), "masks": masks}
    points = np.arange(18, dtype="f").reshape(3, 2, 3)
    return found | {"keypoints": points, "keypoint_scores": np.zeros((3, 2)), "ripeness": np.array([7, 8, 9])}


@pytest.fixture
def found(raw):
    return Detections(np.zeros((60, 80, 3), np.uint8), raw, NAMES)


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (1, [1]),
        (np.int64(-1), [2]),
        (slice(1, None), [1, 2]),
        ([2, 0], [2, 0]),
        ([True, False, True], [0, 2]),
        ([], []),
    ],
)
def test_an_index_selects_the_same_objects_in_every_output(raw, found, index, rows):
    chosen = found[index]
    assert len(chosen) == len(rows)
    assert chosen.names.tolist() == [NAMES[raw["class_ids"][row]] for row in rows]
    np.testing.assert_array_equal(chosen.masks, np.moveaxis(raw["masks"], 2, 0)[rows])
    for name, key in {"boxes": "rois", "scores": "scores", "keypoints": "keypoints", "ripeness": "ripeness"}.items():
        np.testing.assert_array_equal(getattr(chosen, name), raw[key][rows])


def test_it_selects_by_name_iterates_and_survives_pickling(raw, found):
    assert found[found.names == "cat"].ripeness.tolist() == [7, 9]
    assert [one.ripeness.tolist() for one in found] == [[7], [8], [9]]
    np.testing.assert_equal(pickle.loads(pickle.dumps(found)).to_dict(), raw)


@pytest.mark.parametrize(
    ("index", "error"),
    [(3, IndexError), ([True], IndexError), (True, TypeError), ("masks", TypeError), (0.5, TypeError)],
)
def test_an_index_that_means_nothing_is_refused(found, index, error):
    with pytest.raises(error):
        found[index]


def test_an_unknown_output_names_those_that_there_are(found):
    with pytest.raises(AttributeError, match=r"no 'ripe'.*ripeness"):
        _ = found.ripe


def test_the_picture_has_only_the_selected_objects(found, tmp_path):
    picture = np.asarray(Image.open(found[1].save(tmp_path / "new/one.png")))
    assert picture[40, 55].any()
    assert not picture[15, 10].any()
    assert not np.asarray(found[:0].plot()).any()


def test_saving_keeps_the_searched_file_and_needs_a_format(raw, found, tmp_path):
    with pytest.raises(ValueError, match="the image that was searched"):
        Detections(found.image, raw, NAMES, path=str(tmp_path / "a.png")).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match=r"End it in \.jpg"):
        found.save(tmp_path / "a.json")
    assert not list(tmp_path.iterdir())


def test_a_notebook_gets_a_picture_and_names_as_text(found):
    page = found._repr_html_()
    assert "data:image/jpeg" in page
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    assert "$dog$" not in page
    assert "no objects" in found[:0]._repr_html_()
