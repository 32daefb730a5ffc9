"""Writing a dataset loses nobody's files, and says what is wrong with its input."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from mrcnn import cli, datasets
from mrcnn.datasets.file_search import files_under
from tests.datasets.test_writers import AWKWARD, RING, TRIANGLE, Given, detections, via_file

pytestmark = pytest.mark.usefixtures("without_warnings")


def snapshot(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_an_untouched_export_is_replaced_whole(tmp_path):
    datasets.write(Given([AWKWARD, []]), tmp_path / "out", "labelme")
    (tmp_path / "out/.DS_Store").touch()
    for name in ("out", "fresh"):
        datasets.write(Given([AWKWARD]), tmp_path / name, "yolo")
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "fresh")


@pytest.mark.parametrize("name", ["0.json", "notes/.mine"])
def test_corrections_are_never_replaced(tmp_path, name):
    datasets.write(Given([AWKWARD]), out := tmp_path / "out", "labelme")
    (out / "notes").mkdir()
    (out / name).write_text("corrected")
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match=f"{name} (has been changed|was not written).*not replaced"):
        datasets.write(Given([AWKWARD]), out, "labelme")
    assert snapshot(tmp_path) == before


def test_the_source_and_other_folders_are_left_alone(tmp_path, monkeypatch):
    source, other = via_file(tmp_path / "in", [TRIANGLE]), via_file(tmp_path / "other", [])
    datasets.write(source, export := tmp_path / "export", "via")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    before = snapshot(tmp_path)
    for data, out, message in [
        (source, source, "holds the source"),
        (source, source / "yolo", "would be read as part of it"),
        (source, other, "a.png was not written by mrcnn"),
        (source, other / "a.png", "is a file"),
        (source, ".", "current folder"),
        (datasets.load(export), export, "the data's own photo"),
    ]:
        with pytest.raises((OSError, ValueError), match=message):
            datasets.write(data, out, "yolo")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("objects", "message"), [([(7, RING)], "class id 7"), ([(1, np.ones((5, 5), bool))], r"must be \[120, 160, N\]")]
)
def test_a_failure_halfway_leaves_the_earlier_export(tmp_path, objects, message):
    datasets.write(Given([AWKWARD]), tmp_path / "out", "cvat")
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=message):
        datasets.write(Given([[], objects]), tmp_path / "out", "cvat")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (Given([[]]), {"format": "voc"}, "expected one of coco-polygons"),
        (Given([]), {}, "no images"),
        (Given([[]]), {"masks": "gt"}, "masks= is for reading a path"),
        ({"fold1": Given([[]])}, {}, "fold1"),
        ({"train": Given([[]]), "val": Given([[]], ["other"])}, {}, "different classes"),
        (7, {}, "Expected a path"),
    ],
)
def test_wrong_arguments_are_named(tmp_path, data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        datasets.write(data, tmp_path / "out", **{"format": "via"} | options)
    assert not list(tmp_path.iterdir())


def test_an_export_of_results_is_no_part_of_the_dataset_around_it(tmp_path):
    for split in ("train", "val"):
        via_file(tmp_path / split, [TRIANGLE])
    source = detections(tmp_path / "results", {"b.png": [(0.9, RING)]})
    datasets.write(source, source.parent / "labelme", "labelme")
    assert list(datasets.load_splits(tmp_path)) == ["train", "val"]
    assert len(files_under(tmp_path, ".png")) == 3
    assert "labelme/" in datasets.load(source.parent).problems[0].detail
    assert "results/labelme/, with any corrections" in datasets.load(tmp_path).problems[0].detail


@pytest.mark.parametrize(("saved_as", "file"), [("via", "via_project.json"), ("coco-polygons", "*/*default.json")])
def test_corrections_that_are_saved_beside_the_written_file_are_the_ones_read(tmp_path, saved_as, file):
    """They keep the object's extent, so the two files seem to be the same work."""
    outline = {"name": "polygon", "all_points_x": [10, 90, 90, 50, 10], "all_points_y": [10, 10, 90, 50, 90]}
    datasets.write(via_file(tmp_path / "in", [outline]), out := tmp_path / "out", "via")
    corrected = via_file(tmp_path / "corrected", [outline | {"all_points_y": [10, 10, 90, 85, 90]}])
    datasets.write(corrected, tmp_path / "saved", saved_as)
    shutil.copy(next((tmp_path / "saved").glob(file)), out / "via_project_export.json")
    read = datasets.load(out)
    assert read.load_mask(0)[0].sum() == pytest.approx(80 * 80 - 80 * 5 / 2, abs=10)
    assert "via_project.json, which has no corrections" in [each.detail for each in read.problems]


def test_two_saved_versions_that_differ_in_one_vertex_are_refused(tmp_path):
    via_file(tmp_path, [TRIANGLE])
    (tmp_path / "via.json").rename(tmp_path / "earlier.json")
    via_file(tmp_path, [TRIANGLE | {"all_points_y": [10, 40, 10, 80]}])
    with pytest.raises(ValueError, match="several that differ"):
        datasets.load(tmp_path)


def test_a_split_that_merging_makes_is_named(tmp_path):
    sources = [via_file(tmp_path / x, [TRIANGLE], [f"{x}1.png", f"{x}2.png"]) for x in "ab"]
    assert "2 merged dataset(s) had no validation split" in str(datasets.write(sources, tmp_path / "out", "via"))
    assert datasets.load_splits(tmp_path / "out")["val"].num_images == 2


def test_the_command_converts_and_reports(tmp_path, capsys):
    command = ["dataset", str(via_file(tmp_path / "in", [TRIANGLE])), str(tmp_path / "out"), "--format", "cvat"]
    assert cli.main([*command, "--class-attribute", ""]) == 0
    assert "Wrote 1 image(s) and 1 object(s) as cvat" in capsys.readouterr().out
    assert datasets.load(tmp_path / "out").class_names == ["BG", "in"]


def test_libraries_that_few_datasets_need_load_late():
    late = "{'chardet', 'roifile', 'contourpy', 'scipy.spatial', 'tifffile'}"
    script = f"import sys, mrcnn.datasets; print({late} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
