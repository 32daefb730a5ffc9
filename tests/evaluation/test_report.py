import io
import json

import numpy as np
import pytest

from mrcnn import utils
from mrcnn.evaluation import plots
from mrcnn.evaluation.scoring import score

NAMES = ["BG", "_cat $1$", r"dog $\x$", "bird"]


def stack(slots):
    masks = np.zeros((10, 80, len(slots)), bool)
    for index, slot in enumerate(slots):
        masks[:, 10 * slot : 10 * slot + 8, index] = True
    return masks


class Row(utils.Dataset):
    """Two cats, two dogs and a crowd of dogs."""

    def __init__(self):
        super().__init__()
        for class_id, name in enumerate(NAMES[1:], 1):
            self.add_class("row", class_id, name)
        self.add_image("row", 0, None)
        self.prepare()

    def load_image(self, image_id):
        return np.zeros((10, 80, 3), np.uint8)

    def load_mask(self, image_id):
        return stack(range(5)), np.array([1, 1, 2, 2, -2])


def detector(*found):
    """From (slot, class id, score)."""
    slots, class_ids, sure = np.reshape(found, (-1, 3)).T
    masks = stack(slots.astype(int))
    return lambda _: {
        "rois": utils.extract_bboxes(masks),
        "class_ids": class_ids.astype(int),
        "scores": sure,
        "masks": masks,
    }


def test_every_kind_of_mistake_lands_in_its_cell():
    right, twice, wrong_class, unsure = (0, 1, 0.9), (0, 1, 0.8), (1, 2, 0.9), (2, 2, 0.3)
    on_the_crowd, on_nothing, outbid = (4, 2, 0.9), (7, 3, 0.6), [(3, 1, 0.95), (3, 2, 0.7)]
    result = score(detector(right, twice, wrong_class, unsure, on_the_crowd, on_nothing, *outbid), Row())
    assert result.confusion.tolist() == [[0, 2, 0, 1], [0, 1, 1, 0], [1, 0, 1, 0], [0, 0, 0, 0]]
    assert (result.precision, result.recall) == (2 / 6, 2 / 4)
    cat, dog, bird = json.loads(json.dumps(result.to_dict()))["classes"].values()
    # By score, cats go wrong, right, wrong, and dogs go wrong, right, right.
    assert (cat["mask_AP"], dog["box_AP50"]) == pytest.approx((0.5 * 51 / 101, 2 / 3))
    assert (cat["precision"], cat["recall"], bird["mask_AP"], bird["recall"]) == (1 / 3, 0.5, None, None)
    assert str(result).splitlines()[2].split()[2:] == ["2", *["0.252"] * 4, "0.333", "0.500"]


def test_classes_are_matched_by_name():
    perfect = detector((0, 3, 1), (1, 3, 1), (2, 1, 1), (3, 1, 1), (6, 2, 1))
    result = score(perfect, Row(), class_names=["BG", NAMES[2], "fish", NAMES[1]])
    assert (result.mask["AP"], result.classes["fish"]["precision"]) == (pytest.approx(1), 0)
    with pytest.warns(UserWarning, match="does not know.*dog"):
        assert score(detector(), Row(), class_names=["BG", NAMES[1]]).recall == 0
    with pytest.raises(ValueError, match="no name in common"):
        score(detector(), Row(), class_names=["BG", "car"])


@pytest.mark.parametrize("found", [[], [(0, 1, 0.9)]])
@pytest.mark.parametrize("plot", [plots.confusion_matrix, plots.precision_recall_curves])
def test_plots_show_names_as_they_are(found, plot):
    figure = plot(score(detector(*found), Row()))
    figure.savefig(io.BytesIO())
    texts = [x.get_text() for x in figure.findobj(lambda artist: hasattr(artist, "get_parse_math"))]
    assert all(any(text.startswith(name) for text in texts) for name in NAMES[1:3])
