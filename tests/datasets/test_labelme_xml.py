import numpy as np
import pytest

from mrcnn import datasets
from mrcnn.datasets.formats.base import FORMATS, AnnotationFile
from mrcnn.datasets.records import Options
from tests.datasets import tool_exports
from tests.datasets.exports import contents_of, corners, mask_of, write
from tests.datasets.tool_exports import (
    BLACK,
    LEFT,
    RIGHT,
    SAVED_AS,
    labelme_document,
    labelme_mask,
    labelme_polygon,
    loaded,
    objects_of,
    written_and_read,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_it_reads_the_same_however_it_is_saved(tmp_path, monkeypatch, saved_as):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    given, read = written_and_read(tool_exports.labelme_xml, tmp_path, saved_as)
    assert read == given


def polygon(name, box, more=""):
    return f"<name>{name}</name>{labelme_polygon(corners(box))}{more}"


def export(place, objects, **options):
    write(place / "a.png", BLACK)
    write(place / "a.xml", labelme_document("a.png", objects, **options))
    return place


def test_boxes_turn_and_lines_and_deleted_objects_give_no_mask(tmp_path):
    box = "<type>bounding_box</type><attributes>{}</attributes>"
    objects = [
        polygon("a", (20, 10, 40, 14), box.format("colour=red, rotation=90.0")),
        polygon("b", LEFT, box.format(r"note=x\, rotation=5, my_rotation=7")),
        polygon("c", RIGHT, "<deleted>1</deleted>"),
        f"<name>a</name>{labelme_polygon([(1, 1), (9, 9)])}",
    ]
    dataset, problems = loaded(export(tmp_path, objects))
    assert contents_of(dataset) == {"a": [("b", LEFT), ("a", (28, 2, 32, 22))]}
    assert problems == {"boxes_only": ["2 object(s)"], "no_area": ["object 4 of a.png"]}


@pytest.mark.parametrize(("tool", "names"), [("Datumaro", ["a", "b"]), ("LabelMe Webtool", ["a", "a", "b"])])
def test_parts_are_groups_only_in_cvats_files(tmp_path, tool, names):
    part = "<parts><ispartof>0</ispartof></parts>"
    objects = [
        polygon("a", LEFT, "<id>0</id><parts><hasparts>1,2</hasparts><ispartof/></parts>"),
        polygon("a", RIGHT, f"<id>1</id>{part}"),
        polygon("b", RIGHT, f"<id>2</id>{part}"),
    ]
    read, masks = objects_of(loaded(export(tmp_path, objects, tool=tool))[0])
    assert read == names
    np.testing.assert_array_equal(masks[:-1].any(0), mask_of(LEFT) | mask_of(RIGHT))


def test_mits_three_folders_with_namesakes_and_line_breaks(tmp_path):
    for folder, box in {"users/me/street/day": LEFT, "room": RIGHT}.items():
        write(tmp_path / "Images" / folder / "a.png", BLACK)
        write(tmp_path / "Masks" / folder / "a_mask_0.png", labelme_mask(box))
        entry = "<name>\ncar\n</name><deleted>\n0\n</deleted><segm><mask>\na_mask_0.png\n</mask></segm>"
        write(tmp_path / "Annotations" / folder / "a.xml", labelme_document("\na.png\n", [entry], folder, "Webtool"))
    dataset = datasets.load(tmp_path)
    assert [info["path"] for info in dataset.image_info] == [
        str(tmp_path / "Images" / folder / "a.png") for folder in ("room", "users/me/street/day")
    ]
    np.testing.assert_array_equal([objects_of(dataset, x)[1][0] for x in (0, 1)], [mask_of(RIGHT), mask_of(LEFT)])
    assert contents_of(datasets.load(tmp_path / "Annotations/room/a.xml")) == {"a": [("car", RIGHT)]}


def test_cvats_masks_for_photos_in_subfolders(tmp_path):
    export(tmp_path / "default/day", ["<name>a</name><segm><mask>day/a_mask_0.png</mask></segm>"], folder="day")
    write(tmp_path / "default/Masks/day/a_mask_0.png", labelme_mask(LEFT))
    assert contents_of(datasets.load(tmp_path)) == {"a": [("a", LEFT)]}


def test_a_pair_that_was_renamed_together_stays_a_pair(tmp_path):
    write(tmp_path / "new.png", BLACK)
    write(tmp_path / "new.xml", labelme_document("old.png", [polygon("a", LEFT)]))
    assert contents_of(datasets.load(tmp_path)) == {"new": [("a", LEFT)]}


@pytest.mark.parametrize(
    ("content", "reader"),
    [
        ("", "voc"),
        ("<size/><object><polygon/></object>", "voc"),
        ("<imagesize/><object><deleted>0</deleted><bndbox/></object>", "voc"),
        ("<imagesize/>", "labelme_xml"),
        ("<source><sourceAnnotation/></source>", "labelme_xml"),
        ("<object><segm/></object>", "labelme_xml"),
        ("<object><deleted>0</deleted><polygon/></object>", "labelme_xml"),
    ],
)
def test_each_file_has_exactly_one_reader(tmp_path, content, reader):
    document = AnnotationFile(write(tmp_path / "a.xml", f"<annotation>{content}</annotation>"))
    readers = [each(tmp_path, tmp_path, Options()) for each in FORMATS if ".xml" in each.suffixes]
    assert [each.name for each in readers if each.recognises(document)] == [reader]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("<name>a</name><segm><mask>gone.png</mask></segm>", "gone.png of object 1 is missing. Copy it into Masks/"),
        ("<name>a</name>", "object 1 should have a <polygon>"),
        (polygon("", LEFT), "object 1 should have a <name>"),
        ("<name>a</name><polygon><pt><x>1</x></pt></polygon>", "object 1 should have a list of numbers"),
        (polygon("a", LEFT, "<type>bounding_box</type><attributes>rotation=nan</attributes>"), "nan as its rotation"),
    ],
)
def test_a_faulty_object_is_named(tmp_path, entry, cause):
    with pytest.raises(ValueError, match=rf"a\.xml: .*{cause}"):
        datasets.load(export(tmp_path, [entry]))
