import numpy as np
import pytest
from skimage import draw

from mrcnn import datasets
from mrcnn.datasets.true_masks import true_mask_share
from tests.datasets import tool_exports
from tests.datasets.exports import HEIGHT, WIDTH, contents_of, mask_of, write
from tests.datasets.tool_exports import (
    BLACK,
    LEFT,
    RIGHT,
    SAVED_AS,
    cvat_image,
    cvat_polygon,
    loaded,
    objects_of,
    written_and_read,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_it_reads_the_same_however_it_is_saved(tmp_path, monkeypatch, saved_as):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    given, read = written_and_read(tool_exports.cvat, tmp_path, saved_as)
    assert read == given


def export(folder, shapes, meta=""):
    write(folder / "images/a.png", BLACK)
    write(folder / "annotations.xml", f"<annotations><meta>{meta}</meta>{cvat_image('a.png', shapes)}</annotations>")
    return folder


def test_boxes_and_ellipses_turn_clockwise_about_their_centres(tmp_path):
    shapes = (
        '<box label="a" xtl="2" ytl="3" xbr="10" ybr="20"/>'
        '<box label="a" xtl="20" ytl="10" xbr="40" ybr="14" rotation="90.00"/>'
        '<box label="a" xtl="20" ytl="18" xbr="44" ybr="22" rotation="45"/>'
        '<ellipse label="b" cx="30.5" cy="20.5" rx="18.2" ry="6.3" rotation="30"/>'
    )
    dataset, problems = loaded(export(tmp_path, shapes))
    plain, upright, slanted, ellipse = objects_of(dataset)[1]
    np.testing.assert_array_equal([plain, upright], [mask_of(LEFT), mask_of((28, 2, 32, 22))])
    assert (slanted[26, 38], slanted[13, 38]) == (True, False)
    expected = np.zeros((HEIGHT, WIDTH), bool)
    expected[draw.ellipse(20, 30, 6.3, 18.2, rotation=np.radians(-30))] = True
    assert (ellipse != expected).sum() <= 2
    assert problems == {"boxes_only": ["3 shape(s)"]}
    assert 0 < true_mask_share(dataset) < 1


@pytest.mark.parametrize("rle", ["1, 8, 2, 1", "1,3,0,5,2,1,0"])
def test_runs_go_along_the_rows_of_their_frame_and_the_border_cuts_them(tmp_path, rle):
    shapes = "".join(f'<mask label="a" rle="{rle}" left="{x}" top="7" width="4" height="3"/>' for x in (5, WIDTH - 2))
    whole, cut = objects_of(loaded(export(tmp_path, shapes))[0])[1]
    assert whole[7:10, 5:9].tolist() == [[0, 1, 1, 1], [1, 1, 1, 1], [1, 0, 0, 1]]
    assert cut[7:10, -2:].tolist() == [[0, 1], [1, 1], [1, 0]]
    assert (whole.sum(), cut.sum()) == (9, 4)


def test_early_masks_state_a_frame_that_is_one_pixel_short(tmp_path):
    shape = '<mask label="a" rle="0, 12" left="5" top="7" width="3" height="2"/>'
    assert contents_of(datasets.load(export(tmp_path, shape))) == {"a": [("a", (5, 7, 9, 10))]}


def test_a_group_of_one_class_is_one_object_and_its_box_only_frames_it(tmp_path):
    shapes = [
        '<box label="a" xtl="2" ytl="3" xbr="50" ybr="20" group_id="1"/>',
        cvat_polygon("a", LEFT, 'group_id="1"'),
        cvat_polygon("b", LEFT, 'group_id="1"'),
        cvat_polygon("a", RIGHT, 'group_id="1"'),
        cvat_polygon("c", LEFT, 'group_id="0"'),
        cvat_polygon("c", RIGHT, 'group_id="0"'),
    ]
    dataset, problems = loaded(export(tmp_path, "".join(shapes)))
    names, masks = objects_of(dataset)
    assert names == ["a", "b", "c", "c"]
    np.testing.assert_array_equal(masks[0], mask_of(LEFT) | mask_of(RIGHT))
    assert problems == {"assumed": ["shape 1 of a.png is one object with 2 more of its group"]}


def test_shapes_without_a_mask_are_reported_and_labels_keep_their_order(tmp_path):
    shapes = (
        '<points label="a" points="1,1"/><polyline label="a" points="1,1;9,9;1,9"/><tag label="day"/>'
        '<cuboid label="a"/><skeleton label="body"><points label="nose" points="3,3"/></skeleton>'
        '<box label="a" xtl="2" ytl="3" xbr="10" ybr="20"/>'
    )
    labels = ["z</name>", "day</name><type>tag</type>", "nose</name><parent>body</parent>", "a</name>"]
    meta = f"<job><labels>{''.join(f'<label><name>{x}</label>' for x in labels)}</labels></job>"
    dataset, problems = loaded(export(tmp_path, shapes, meta))
    assert dataset.class_names == ["BG", "z", "a"]
    assert contents_of(dataset) == {"a": [("a", LEFT)]}
    assert true_mask_share(dataset) == 0
    assert problems["no_area"] == ["shape 1 of a.png", "shape 2 of a.png"]
    assert [x.split()[1] for x in problems["unsupported_shape"]] == ["tag", "cuboid", "skeleton"]


def test_a_projects_subsets_are_splits_and_may_repeat_names(tmp_path):
    images = ""
    for subset in ("Train", "Validation", "default"):
        for name in ("a.png", "more/a.png"):
            write(tmp_path / "images" / subset / name, BLACK)
            images += cvat_image(name, cvat_polygon("a", LEFT), subset)
    write(tmp_path / "annotations.xml", f"<annotations><meta><project/></meta>{images}</annotations>")
    with pytest.warns(UserWarning, match="the subset 'default' is part of train"):
        splits = datasets.load_splits(tmp_path)
    paths = {name: [info["path"] for info in each.image_info] for name, each in splits.items()}
    assert paths == {
        split: [str(tmp_path / "images" / subset / name) for subset in subsets for name in ("a.png", "more/a.png")]
        for split, subsets in {"train": ["Train", "default"], "val": ["Validation"]}.items()
    }


def test_a_tasks_subset_is_its_split(tmp_path):
    export(tmp_path, cvat_polygon("a", LEFT), "<task><subset>Validation</subset></task>")
    assert list(datasets.load_splits(tmp_path / "annotations.xml")) == ["val"]


def test_the_export_for_video_is_named(tmp_path):
    write(tmp_path / "annotations.xml", '<annotations><track id="0" label="a"><box frame="0"/></track></annotations>')
    with pytest.raises(ValueError, match=r'annotations\.xml is in the format "CVAT for video".*"CVAT for images 1\.1"'):
        datasets.load(tmp_path)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ('<box label="a" xtl="1" ytl="1" xbr="9"/>', "a number as its ybr"),
        ('<ellipse label="a" cx="1" cy="1" rx="inf" ry="2"/>', "inf as its rx"),
        ('<polygon points="1,1;9,9;1,9"/>', "a label"),
        ('<polygon label="a" points="1,1;9"/>', "pairs of finite numbers"),
        ('<mask label="a" rle="1, x" left="0" top="0" width="2" height="2"/>', "whole numbers as its rle"),
        ('<mask label="a" rle="9, -5" left="0" top="0" width="2" height="2"/>', "do not add up to the 2 x 2"),
        (f'<mask label="a" rle="{10**30}" left="0" top="0" width="2" height="2"/>', "do not add up to the 2 x 2"),
    ],
)
def test_a_faulty_shape_is_named(tmp_path, shape, cause):
    with pytest.raises(ValueError, match=rf"annotations\.xml: shape 1 of a\.png .*{cause}"):
        datasets.load(export(tmp_path, shape))
