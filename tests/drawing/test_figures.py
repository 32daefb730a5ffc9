import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_rgba
from PIL import Image

from mrcnn import visualize

NOTHING = (np.zeros((0, 4)), np.zeros(0, int), np.zeros((120, 160, 0), bool))


@pytest.mark.parametrize("scale", [True, np.uint8(1), np.uint8(255)])
def test_display_instances_draws_boxes_masks_and_captions(scene, drawn, shown, scale):
    scene["masks"] = scene["masks"] * scale
    visualize.display_instances(**scene, scores=[0.9, 0.5], title="Pets", figsize=(5, 4), colors=np.eye(3)[:2])
    seen = drawn()
    assert shown == [seen.ax.figure]
    assert shown[0].get_size_inches().tolist() == [5, 4]
    assert seen.ax.get_title() == "Pets"
    assert (seen.ax.get_xlim(), seen.ax.get_ylim()) == ((-10, 170), (130, -10))
    assert seen.boxes == scene["boxes"].tolist()
    assert seen.texts == ["cat 0.900", "dog 0.500"]
    assert [*seen.polygons[0].min(axis=0), *seen.polygons[0].max(axis=0)] == [15.5, 35.5, 53.5, 63.5]
    assert seen.color_at(55, 35) == pytest.approx([177, 50, 50], abs=1)
    assert seen.color_at(10, 120) == pytest.approx([100, 100, 100], abs=1)
    assert (scene["image"] == 100).all()


def test_a_given_axes_is_used_and_not_shown(scene, drawn, shown):
    _, (left, right) = plt.subplots(1, 2)
    scene["boxes"][1] = 0
    scene["masks"][45:50, 30:35, 0] = False
    visualize.display_instances(**scene, ax=left, show_mask=False, show_bbox=False, captions=["a", "b"])
    seen = drawn(left)
    assert (seen.boxes, seen.texts, len(seen.polygons)) == ([], ["a"], 2)
    assert (left.images[0].get_array() == 100).all()
    assert (shown, len(plt.get_fignums()), right.has_data()) == ([], 1, False)


def test_no_instances_still_give_a_picture_to_save(scene, capsys, tmp_path):
    visualize.display_instances(np.full((120, 160), 0.2), [], np.zeros((0, 28, 28)), [], ["BG"], figsize=(2, 2))
    visualize.plt.savefig(tmp_path / "out.png")
    assert "No instances" in capsys.readouterr().out
    with Image.open(tmp_path / "out.png") as saved:
        assert saved.getpixel((40, 40))[:3] == pytest.approx((51, 51, 51), abs=1)


@pytest.mark.filterwarnings("error:Glyph")
def test_names_and_titles_are_never_mathtext(scene, drawn):
    bad = "$\\nonsense{$ ж \U0001d49c"  # cannot be parsed as mathtext, and needs a second font
    image, boxes, masks, ids, _ = scene.values()
    names = ["BG", bad, bad]
    for plot in (
        lambda: visualize.display_instances(image, boxes, masks, ids, names, title=bad, figsize=(3, 3)),
        lambda: visualize.draw_boxes(image, boxes, captions=[bad, bad], title=bad),
        lambda: visualize.draw_rois(image, boxes, boxes, np.ones((2, 4, 4)), ids, names),
        lambda: visualize.display_top_masks(image, masks, ids, names, limit=1),
        lambda: visualize.plot_overlaps(ids, ids, [1, 1], np.eye(2), names),
    ):
        plot()
        assert any(bad in text.get_text() for text in drawn().ax.findobj(plt.Text))


@pytest.mark.parametrize("scores", [(0.6, 0.9), (0.9, 0.6), (0.7, 0.7)])
def test_differences_caption_each_prediction_with_its_own_iou(scene, drawn, shown, scores):
    image, boxes, masks, ids, names = scene.values()
    predicted = masks * np.uint8(255)
    predicted[:43, :, 0] = 0  # a quarter of the cat
    ax = plt.subplots()[1]
    visualize.display_differences(image, boxes, ids, masks, boxes, ids, scores, predicted, names, ax=ax)
    seen = drawn()
    assert seen.texts == ["", "", f"{scores[0]:.2f} / 0.75", f"{scores[1]:.2f} / 1.00"]
    assert [r.get_edgecolor()[:3] for r in seen.rectangles] == [(0, 1, 0)] * 2 + [(1, 0, 0)] * 2
    assert not shown


def test_differences_with_padding_or_an_empty_side(scene, drawn, shown):
    image, boxes, masks, ids, names = scene.values()
    padded = boxes * [[0], [1]]
    visualize.display_differences(image, *NOTHING, padded, ids, [0.9, 0.8], masks, names)
    assert drawn().texts == ["0.80 / 0.00"]
    visualize.display_differences(image, padded, ids, masks, [], [], [], np.zeros((0, 28, 28)), names)
    assert drawn().boxes == boxes[1:].tolist()
    assert len(shown) == 2


def test_draw_rois_refines_and_fills_only_the_positive(scene, drawn, shown, capsys):
    boxes = scene["boxes"]
    visualize.draw_rois(scene["image"], boxes, boxes + 3, np.ones((2, 28, 28)), [1, 0], scene["class_names"])
    seen = drawn()
    assert seen.boxes == [[30, 10, 70, 60], [33, 13, 73, 63], [60, 90, 110, 150]]
    assert seen.rectangles[2].get_edgecolor() == to_rgba("gray")
    assert seen.ax.lines[0].get_xydata().tolist() == [[10, 30], [13, 33]]
    assert (seen.texts, seen.ax.get_title(), shown) == (["cat"], "2 ROIs", [])
    tinted = (seen.ax.images[0].get_array() != 100).any(axis=2)
    assert tinted.sum() == tinted[30:70, 10:60].sum() == 40 * 50
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["1", "1", "0.50"]


@pytest.mark.parametrize(("count", "title"), [(0, "0 ROIs"), (9, "Showing 3 random ROIs out of 9")])
def test_draw_rois_keeps_to_the_limit(scene, drawn, count, title):
    rois = np.arange(count * 4).reshape(count, 4)
    visualize.draw_rois(scene["image"], rois, rois, np.zeros((count, 4, 4)), np.zeros(count), ["BG"], limit=3)
    seen = drawn()
    assert (len(set(map(tuple, seen.boxes))), seen.ax.get_title()) == (min(count, 3), title)


def test_draw_boxes_follows_visibilities(scene, drawn, shown):
    image, boxes, masks, _, _ = scene.values()
    visualize.draw_boxes(image, boxes, boxes + 2.7, masks, ["faint", "bold"], [0, 2], ax=plt.subplots()[1])
    seen = drawn()
    assert seen.boxes == [*boxes.tolist(), [62, 92, 112, 152]]
    assert [(r.get_linestyle(), r.get_alpha()) for r in seen.rectangles[:2]] == [("dotted", 0.5), ("solid", 1)]
    assert [text.get_position() for text in seen.ax.texts] == [(10, 30), (92, 62)]
    assert seen.color_at(55, 35) == pytest.approx([114] * 3, abs=1)
    assert (len(seen.polygons), len(seen.ax.lines), len(plt.get_fignums()), shown) == (2, 1, 1, [])


def test_draw_boxes_needs_only_one_kind(scene, drawn):
    visualize.draw_boxes(scene["image"], refined_boxes=scene["boxes"])
    assert drawn().boxes == scene["boxes"].tolist()
    visualize.draw_boxes(scene["image"], [], masks=[])
    assert drawn().boxes == []
    with pytest.raises(ValueError, match="received neither"):
        visualize.draw_boxes(scene["image"])
    with pytest.raises(ValueError, match=r"visibilities: .*\[3\]"):
        visualize.draw_boxes(scene["image"], scene["boxes"], visibilities=[1, 3])


def test_display_images_fills_a_grid_and_keeps_single_channel_values(drawn, shown):
    features = np.array([[-3.5, 700.0]])
    images = [features, np.full((2, 2, 3), 0.2), np.full((2, 2, 4), 65535, np.uint16), np.ones((2, 2), bool)]
    visualize.display_images(images, ["a", 7], cols=3, cmap="gray", interpolation="nearest")
    (figure,) = shown
    assert [ax.get_title() for ax in figure.axes] == ["a", "7", "", ""]
    assert figure.axes[3].get_subplotspec().get_geometry() == (2, 3, 3, 3)
    assert figure.axes[0].images[0].get_array().tolist() == features.tolist()
    corners = [drawn(ax).color_at(0, 0) for ax in figure.axes]
    np.testing.assert_allclose(corners, [[0] * 3, [51] * 3, [255] * 3, [255] * 3], atol=1)


def test_top_masks_are_ordered_by_area_with_a_shade_per_instance(scene, shown):
    masks = np.dstack([scene["masks"], np.zeros((120, 160), bool)])
    masks[:3, :3, 2] = True
    visualize.display_top_masks(scene["image"], masks * np.uint8(255), [1, 2, 1], scene["class_names"], limit=3)
    assert [ax.get_title() for ax in shown[0].axes] == ["H x W=120x160", "dog", "cat", "-"]
    np.testing.assert_array_equal(shown[0].axes[2].images[0].get_array(), masks[:, :, 0] + 2 * masks[:, :, 2])
    visualize.display_top_masks(scene["image"], [], [], ["BG"], limit=1)
    assert [ax.get_title() for ax in shown[1].axes] == ["H x W=120x160", "-"]


def test_precision_is_plotted_against_recall(drawn, shown):
    visualize.plot_precision_recall(0.8126, [1, 0.5], [0, 0.9])
    ax = drawn().ax
    assert ax.lines[0].get_xydata().tolist() == [[0, 1], [0.9, 0.5]]
    assert ax.get_title().endswith("0.813")
    assert not shown


@pytest.mark.parametrize("overlaps", [[[0.9, 0], [0.6, 0.2]], [[0, 0, 0], [0.9, 0, 0], [0.6, 0.2, 0]]])
def test_overlaps_are_judged_without_the_padding(scene, drawn, shown, overlaps):
    visualize.plot_overlaps([1, 2, 0], [0, 1, 2], [0, 0.9, 0.8], overlaps, scene["class_names"])
    seen = drawn()
    cells = {text.get_position(): text.get_text().split() for text in seen.ax.texts}
    assert cells == {(0, 0): ["0.900", "match"], (1, 0): ["0.000"], (0, 1): ["0.600", "wrong"], (1, 1): ["0.200"]}
    assert [label.get_text() for label in seen.ax.get_yticklabels()] == ["cat (0.90)", "dog (0.80)"]
    assert [label.get_text() for label in seen.ax.get_xticklabels()] == ["cat", "dog"]
    assert not shown


def test_overlaps_with_an_empty_side_or_the_wrong_shape(scene, drawn):
    visualize.plot_overlaps([1], [], [], np.zeros((0, 1)), scene["class_names"])
    assert drawn().texts == ["No predictions"]
    with pytest.raises(ValueError, match=r"overlaps: expected shape \(1, 2\)"):
        visualize.plot_overlaps([1, 2], [1], [0.9], np.zeros((2, 1)), scene["class_names"])
