import matplotlib.pyplot as plt
import numpy as np
import pytest

from mrcnn.drawing.fonts import render_text
from mrcnn.visualize import display_instances, draw_instances

PLAIN = {"colors": [(1, 0, 0), (0, 0, 1)], "captions": ["", ""]}


def test_pixels_are_exactly_the_boxes_fills_and_outlines(scene):
    expected = scene["image"].copy()
    for (y1, x1, y2, x2), line, fill in zip(
        scene["boxes"], [(255, 0, 0), (0, 0, 255)], [(178, 50, 50), (50, 50, 178)], strict=True
    ):
        for inset, color in [(0, line), (1, 100), (6, line), (7, fill)]:
            expected[y1 + inset : y2 - inset, x1 + inset : x2 - inset] = color
    result = draw_instances(**scene, **PLAIN)
    assert result.dtype == np.uint8
    np.testing.assert_array_equal(result, expected)
    assert (scene["image"] == 100).all()
    assert not plt.get_fignums()


def test_parts_can_be_switched_off(scene):
    def marks(**changes):
        picture = draw_instances(**scene | PLAIN | changes)
        return [bool((picture[y, 35] != 100).any()) for y in (30, 36, 50)]  # box, outline, fill

    assert marks(show_bbox=False) == [False, True, True]
    assert marks(show_mask=False) == [True, True, False]
    assert marks(masks=None) == [True, False, False]


@pytest.mark.parametrize(
    "convert",
    [lambda m: m.astype(np.int32), lambda m: m * np.uint8(255), lambda m: m * 0.7 + 0.1, np.asfortranarray],
)
@pytest.mark.parametrize("image", [np.full((120, 160), 25700, np.uint16), np.full((120, 160, 4), 100 / 255)])
def test_encodings_of_images_and_masks_agree(scene, convert, image):
    result = draw_instances(**scene | {"image": image, "masks": convert(scene["masks"])})
    np.testing.assert_array_equal(result, draw_instances(**scene))


def test_a_mask_is_drawn_beyond_its_box(scene):
    scene["masks"][110:, :10, 0] = True
    assert draw_instances(**scene, **PLAIN)[115, 5].tolist() == [178, 50, 50]


def test_a_class_keeps_its_colour_whatever_else_is_in_the_frame(scene):
    both = draw_instances(**scene)
    dog = draw_instances(scene["image"], scene["boxes"][1:], scene["masks"][:, :, 1:], [2], scene["class_names"])
    assert both[85, 120].tolist() == dog[85, 120].tolist() != both[50, 35].tolist()


@pytest.mark.parametrize("masks", [np.zeros((120, 160, 0)), np.zeros((0, 28, 28)), [], None])
def test_no_instances_give_a_plain_copy(scene, masks):
    result = draw_instances(scene["image"], [], masks, [], ["BG"], [])
    assert result is not scene["image"]
    np.testing.assert_array_equal(result, scene["image"])


@pytest.mark.parametrize("box", [(0, 0, 0, 0), (np.nan, 1, 5, 5), (500, 500, 600, 600), (-50, -50, -9, -9)])
def test_padding_and_boxes_out_of_view_leave_no_mark(scene, box):
    assert (draw_instances(scene["image"], [box], None, [1], scene["class_names"]) == 100).all()


@pytest.mark.parametrize(("size", "line", "text"), [(128, (1, 1), (9, 14)), (4000, (6, 12), (60, 130))])
def test_lines_and_text_suit_the_picture(size, line, text):
    half = size // 2
    picture = draw_instances(np.zeros((size, size), np.uint8), [[half, 9, size, half]], None, [0], ["a"])
    assert line[0] <= picture[size * 3 // 4, : half // 2].any(axis=1).sum() <= line[1]
    assert text[0] <= picture[:half, 9].any(axis=1).sum() <= text[1]


def test_a_label_in_a_corner_stays_whole(scene):
    def label_area(box):
        picture = draw_instances(scene["image"], [box], None, [1], scene["class_names"], [0.9], show_bbox=False)
        return (picture != 100).any(axis=2).sum()

    assert label_area([0, 155, 9, 160]) == label_area([50, 50, 70, 70]) > 300
    assert draw_instances(np.zeros((4, 4)), [[1, 1, 3, 3]], None, [0], ["far too long"]).shape == (4, 4, 3)


def test_default_captions_are_name_and_score(scene):
    result = draw_instances(**scene | {"class_ids": [1, -2]}, scores=[0.98765, 0])
    np.testing.assert_array_equal(result, draw_instances(**scene, captions=["cat 0.988", "dog (crowd)"]))
    assert (result != draw_instances(**scene)).any()


# The last pair is missing from DejaVu Sans and present in the STIX fonts that matplotlib also ships.
@pytest.mark.parametrize("letters", ["жф", "λξ", "אש", "بع", "\U0001d49c\U0001d4b5"])
def test_other_scripts_get_glyphs_and_not_placeholders(letters):
    first, second = (render_text(letter, 20) for letter in letters)
    assert first.any()
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("draw", [draw_instances, display_instances])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": [1, 2, 3, 4]}, r"boxes: .*received \(4,\)"),
        ({"masks": np.zeros((56, 56, 2))}, r"masks: .*\(120, 160, 2\).*\(56, 56, 2\).*expand_mask"),
        ({"class_ids": [1, 2, 1]}, r"class_ids: .*\(2\), received 3"),
        ({"scores": [0.5]}, "scores: "),
        ({"captions": ["one"]}, "captions: "),
        ({"colors": ["red"]}, "colors: "),
        ({"colors": (1, 0, 0)}, "one of these per instance"),
        ({"class_names": ["cat", "dog"]}, "class id 2.*background"),
    ],
)
def test_mismatched_arguments_are_explained_before_a_figure_opens(scene, draw, change, message):
    with pytest.raises(ValueError, match=message):
        draw(**scene | change)
    assert not plt.get_fignums()


def test_a_skeleton_joins_the_labelled_points_only():
    points = [[[10, 10, 2], [50, 10, 1], [50, 50, 0]]]
    style = {"show_bbox": False, "captions": [""], "keypoints": points, "skeleton": [(0, 1), (1, 2)]}
    ink = draw_instances(np.zeros((64, 64, 3), np.uint8), [[5, 5, 60, 60]], None, [1], ["BG", "a"], **style).any(2)
    assert ink[10, 10:51].all()
    assert not ink[15:].any()
