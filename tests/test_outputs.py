"""No command replaces a file that it did not write, or that somebody has changed since."""

import hashlib
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mrcnn
from mrcnn import datasets
from mrcnn.cli import main
from mrcnn.io.outputs.folder import OutputFolder, output_file
from tests.datasets import exports
from tests.support import TRAINED, finish, start_python


def write(folder, command, name, text):
    with OutputFolder(folder, command).claimed() as out, out.writing(name) as path:
        path.write_text(text)


def visible(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and not file.name.startswith(".written-by"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def test_a_result_is_replaced_until_somebody_changes_it(tmp_path):
    for text in ("one", "two"):
        write(tmp_path, "evaluate", "sub/a.csv", text)
    assert visible(tmp_path) == {"sub/a.csv": b"two"}
    stamp = (file := tmp_path / "sub/a.csv").stat()
    file.write_text("TWO")
    os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    with pytest.raises(FileExistsError, match=r"a\.csv has been changed since mrcnn evaluate wrote it"):
        write(tmp_path, "evaluate", "sub/a.csv", "three")
    with OutputFolder(tmp_path, "evaluate").claimed() as out:
        out.remove("sub/a.csv")
    assert visible(tmp_path) == {"sub/a.csv": b"TWO"}


def test_one_command_keeps_anothers_results(tmp_path):
    write(tmp_path, "train", "metrics.json", "of training")
    with pytest.raises(FileExistsError, match="is a result of mrcnn train"):
        write(tmp_path, "evaluate", "metrics.json", "of a test set")
    assert visible(tmp_path) == {"metrics.json": b"of training"}


def test_a_file_that_is_saved_during_the_work_is_kept(tmp_path):
    def work():
        with output_file(tmp_path / "a.png", "check") as path:
            path.write_text("ours")
            (tmp_path / "a.png").write_text("theirs")

    with pytest.raises(FileExistsError, match="choose another name"):
        work()
    assert visible(tmp_path) == {"a.png": b"theirs"}


def test_a_reserved_name_is_filled(tmp_path):
    (tmp_path / "model.onnx").touch()
    with output_file(tmp_path / "model.onnx", "export") as path:
        path.write_text("graph")
    assert visible(tmp_path) == {"model.onnx": b"graph"}


def test_an_empty_file_outlives_a_failed_job(tmp_path):
    (tmp_path / "sky.txt").touch()
    with pytest.raises(KeyError), output_file(tmp_path / "sky.txt", "check"):
        raise KeyError
    assert visible(tmp_path) == {"sky.txt": b""}


def test_jobs_that_start_together_get_different_folders(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(lambda _: OutputFolder.new(tmp_path, "images", "detect").path, range(40)))
    assert len(set(folders)) == len(list(tmp_path.iterdir())) == 40


KILLED = """
import pathlib, signal, sys
from mrcnn.io.outputs.folder import OutputFolder
root = pathlib.Path(sys.argv[1])
results, dataset = OutputFolder(root / "results", "detect"), OutputFolder(root / "set", "dataset")
with results.claimed() as out, dataset.replacing() as new:
    (new / "photo.png").write_text("half of a dataset")
    with out.writing("done.png") as path:
        path.write_text("whole")
    with out.writing("next.png") as path:
        path.write_text("half")
        signal.raise_signal(signal.SIGKILL)
"""


def test_the_next_run_knows_a_killed_ones_files_and_clears_up_after_it(tmp_path):
    assert finish(start_python("-c", KILLED, tmp_path))[0] == -signal.SIGKILL
    assert {b"half", b"half of a dataset"} < set(visible(tmp_path).values())
    write(tmp_path / "results", "detect", "done.png", "again")
    with OutputFolder(tmp_path / "another set", "dataset").replacing() as new:
        (new / "a").write_text("a")
    assert visible(tmp_path) == {"results/done.png": b"again", "another set/a": b"a"}
    assert not list(tmp_path.rglob(".partial-*"))


@pytest.fixture
def data(tmp_path):
    exports.labelme(tmp_path, "data", exports.scenes(0))
    return tmp_path / "data"


def test_a_sheet_replaces_only_a_sheet_and_is_no_photo_of_the_dataset(data):
    before, photo = exports.contents_of(datasets.load(data)), next(data.glob("*.png"))
    for _ in range(2):
        report = mrcnn.check(data, sheet=data / "sheet.png")
    assert "sheet.png" not in str(report)
    assert exports.contents_of(datasets.load(data)) == before
    exports.write(holiday := data.parent / "holiday.png", np.ones((8, 8, 3), np.uint8))
    files = visible(data.parent)
    for target in (photo, holiday):
        assert main(["check", str(data), "--sheet", str(target)]) == 1
    assert visible(data.parent) == files


def test_convert_replaces_only_what_it_converted(tmp_path, capsys):
    for _ in range(2):
        assert main(["convert", str(TRAINED), str(tmp_path / "converted.h5")]) == 0
    (mine := tmp_path / "mine.h5").write_bytes(b"a week of training")
    assert main(["convert", str(TRAINED), str(mine)]) == 1
    assert "mine.h5 was not written by mrcnn convert" in capsys.readouterr().err
    assert mine.read_bytes() == b"a week of training"


def test_an_export_of_other_data_is_kept_and_one_of_the_same_data_is_replaced(data, tmp_path):
    exports.labelme(tmp_path, "other", exports.scenes(1))
    for format in ("via", "yolo"):
        datasets.write(data, tmp_path / "out", format)
    files = visible(tmp_path / "out")
    assert "data.yaml" in files
    with pytest.raises(FileExistsError, match="written from other data"):
        datasets.write(tmp_path / "other", tmp_path / "out", "yolo")
    assert visible(tmp_path / "out") == files


def test_an_earlier_releases_export_is_replaced_only_by_the_same_photos(data, tmp_path):
    exports.labelme(tmp_path, "other", exports.scenes(1))
    datasets.write(data, out := tmp_path / "out", "via")
    (out / ".written-by-mrcnn-dataset").unlink()
    files = visible(out)
    (out / ".written-by-mrcnn").write_text(json.dumps({k: hashlib.sha256(v).hexdigest() for k, v in files.items()}))
    with pytest.raises(FileExistsError, match="other data"):
        datasets.write(tmp_path / "other", out, "via")
    assert visible(out) == files
    datasets.write(data, out, "yolo")
    assert "data.yaml" in visible(out)


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no such names.")
def test_photos_with_spaces_and_backslashes_in_their_names_are_found(tmp_path):
    names = [" a.png", "a.png", "b\\c.png", "c.png", "d .png"]
    for shade, name in enumerate(names):
        exports.write(tmp_path / name, np.full((8, 8, 3), shade, np.uint8))
    images = [{"id": number, "file_name": name, "height": 8, "width": 8} for number, name in enumerate(names)]
    exports.write(tmp_path / "labels.json", {"images": images, "annotations": [], "categories": []})
    read = datasets.load(tmp_path)
    assert sorted(read.load_image(n)[0, 0, 0] for n in read.image_ids) == [0, 1, 2, 3, 4]


def test_the_packages_modules_are_its_attributes():
    script = "import mrcnn; print(mrcnn.datasets.load.__name__, hasattr(mrcnn, 'nothing'))"
    assert finish(start_python("-c", script, stdin=subprocess.DEVNULL)) == (0, "load False\n")
