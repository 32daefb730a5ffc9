"""Counts and areas, against numbers that were worked out by hand."""

import json

import pytest

from mrcnn.evaluation.plots import found_against_true
from tests.evaluation.rectangles import Rectangles, slot

CAT, DOG = 1, 2


@pytest.fixture
def result():
    three_cats = [(slot(n), CAT) for n in range(3)], [(slot(0, 15), CAT, 0.9), (slot(1), CAT, 0.3)]
    one_of_each = (
        [(slot(0), CAT), (slot(1), DOG)],
        [(slot(0), CAT, 0.8), (slot(5, 4), CAT, 0.7), (slot(1, 12), DOG, 0.6)],
    )
    return Rectangles([three_cats, one_of_each, ([], [])]).evaluated()


def test_counts_and_areas_by_class(result):
    written = json.loads(json.dumps(result.to_dict()))
    counts = {"images": 3, "true": 4, "found": 3, "mean_error": (2 + 1) / 3, "bias": (-2 + 1) / 3}
    areas = {"area_bias": (300 + 400) / 800 - 1, "true_area": 400, "found_area": 300}
    assert written["counts"]["cat"] == pytest.approx(counts | areas)
    assert [written["counts"]["dog"][name] for name in ("mean_error", "area_bias")] == pytest.approx([0, -0.4])
    assert [written["total_count"][name] for name in ("true", "found", "found_area")] == [5, 4, 270]
    assert ["cat", "4", "3", "1.000", "-0.333", "400", "300", "-0.125"] in map(str.split, str(result).splitlines())


def test_the_plot_has_each_images_counts(result):
    cats, dogs = found_against_true(result).axes[0].collections
    assert (cats.get_offsets().tolist(), dogs.get_offsets().tolist()) == ([[1, 2], [3, 1]], [[1, 1]])


def test_objects_that_come_out_in_pieces_show_in_the_median_area():
    y, x = slot(0)[:2]
    quarters = [((y + i, x + j, y + i + 10, x + j + 10), CAT, 0.9) for i in (0, 10) for j in (0, 10)]
    count = Rectangles([([(slot(0), CAT)], quarters)]).evaluated().counts["cat"]
    assert (count["true_area"], count["found_area"], count["area_bias"], count["bias"]) == (400, 100, None, 3)


@pytest.mark.filterwarnings("ignore:.*cannot be scored")
def test_crowds_and_unreadable_images_have_no_true_count():
    class LastLost(Rectangles):
        def load_image(self, image_id):
            if image_id == 2:
                raise OSError("truncated")
            return super().load_image(image_id)

    crowd = [(slot(0), -CAT), (slot(1), DOG)], [(slot(0, 8), CAT, 0.9), (slot(1), DOG, 0.9)]
    result = LastLost([crowd, ([(slot(0), CAT)], []), ([(slot(0), DOG)], [])]).evaluated()
    rows = [[x[name] for name in ("images", "true", "found")] for x in (*result.counts.values(), result.total_count)]
    assert rows == [[1, 1, 0], [2, 1, 1], [1, 1, 0]]
    assert "The counts leave out 2 image(s)" in str(result)
