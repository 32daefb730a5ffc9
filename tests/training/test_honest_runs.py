"""A run ends well when it is stopped early, knows its own data, and keeps what the user wrote."""

import json
import shutil

import keras
import numpy as np
import pytest
from PIL import Image

import mrcnn
from mrcnn import datasets
from mrcnn.cli import main
from mrcnn.datasets import Shapes
from tests.support import TRAINED, weights_in

QUICK = {"weights": TRAINED, "size": 64, "layers": "mrcnn_mask", "device": "cpu", "DATA_WORKERS": 0}
# At this rate the AP never changes.
QUICK |= {"STEPS_PER_EPOCH": 1, "LEARNING_RATE": 1e-12, "TRAIN_ROIS_PER_IMAGE": 16}


class Photos(datasets.Dataset):
    """Shapes whose file names are numbered from `start`, whatever their seeds."""

    def __init__(self, seeds, start=0):
        super().__init__()
        shapes = Shapes(seeds, 64)
        self.class_info, self.load_image, self.load_mask = shapes.class_info, shapes.load_image, shapes.load_mask
        for number in shapes.image_ids:
            self.add_image("shapes", f"photo{start + number}", None)
        self.prepare()


def written(folder, first=0):
    splits = {"train": Photos(range(first, first + 6)), "val": Photos(range(first + 6, first + 9), 6)}
    return datasets.write(splits, folder, "labelme").folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return written(tmp_path_factory.mktemp("data") / "shapes")


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    (out := tmp_path_factory.mktemp("out")).joinpath("metrics.json").write_text("my own")
    with pytest.warns(UserWarning, match="keeps its own metrics.json"):
        return mrcnn.train(data, out=out, epochs=9, patience=2, flips="vertical", **QUICK)


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run.folder, tmp_path / "out" / run.folder.name)


def as_the_last_release_left_it(folder):
    """That release wrote no manifest, no samples, no provenance and no plot of the counts."""
    import h5py

    for file in [*folder.parent.rglob(".written-by-mrcnn-*"), *folder.parent.rglob("counts.png")]:
        file.unlink()
    record = json.loads((folder / "run.json").read_text())
    new = ("unlabelled", "flips", "recipe", "patience", "samples")
    record["schedule"] = record["recipe"]["schedule"]
    (folder / "run.json").write_text(json.dumps({k: v for k, v in record.items() if k not in new} | {"format": 1}))
    for checkpoint in folder.glob("*.h5"):
        with h5py.File(checkpoint, "r+") as file:
            del file.attrs["mrcnn_provenance"]


def test_patience_ends_a_run_with_all_its_results_and_two_checkpoints(run, data):
    assert sorted(file.name for file in run.folder.glob("*.h5")) == ["best.h5", "mask_rcnn_train_0003.h5"]
    assert json.loads((run.folder / "metrics.json").read_text())["last"]["epoch"] == 3
    assert (run.folder.parent / "metrics.json").read_text() == "my own"
    assert (run.folder.parent / "report.html").read_bytes() == (run.folder / "report.html").read_bytes()
    assert "patience: 2\n" in (run.folder / "config.yaml").read_text()
    assert mrcnn.train(data, out=run.folder.parent, resume=True).last == run.last


def test_a_callback_that_stops_the_run_leaves_its_results(copy, data, capsys):
    stop = keras.callbacks.EarlyStopping("val_mask_AP", mode="max", min_delta=1, restore_best_weights=True)
    own = keras.callbacks.LambdaCallback(on_train_end=lambda logs: own.model.save_weights(copy.parent / "own.h5"))
    ended = mrcnn.train(data, out=copy.parent, resume=True, patience=50, callbacks=[stop, own], device="cpu")
    bias = own.model.get_layer("mrcnn_mask").get_weights()[1]
    np.testing.assert_array_equal(weights_in(copy.parent / "own.h5")["mrcnn_mask/bias"], bias)
    assert (ended.last.name, ended.metrics.images, ended.best.exists()) == ("mask_rcnn_train_0005.h5", 3, True)
    assert "Flip(horizontal=0, vertical=0.5)" in capsys.readouterr().out


def test_evaluate_leaves_out_trained_images_under_any_name(run, data, tmp_path):
    best = shutil.copy(run.best, tmp_path)
    folder = datasets.write({"val": Photos([2, 3, 50, 51, 52])}, tmp_path / "mixed", "labelme").folder
    model = mrcnn.load(best, DEVICE="cpu")
    result = mrcnn.evaluate(model, folder)
    assert result.images == 3
    assert "trained on 2 of the 5 images (photo0.png, photo1.png), which were left out" in str(result)
    assert mrcnn.evaluate(model, folder, include_trained=True).images == 5
    assert "trained on 6 of the 6" in str(mrcnn.evaluate(model, data, split="train"))
    only_seen = datasets.write({"val": Shapes([2, 3], 64)}, tmp_path / "seen", "labelme").folder
    with pytest.raises(ValueError, match=r"none is left to score.*--include-trained"):
        mrcnn.evaluate(model, only_seen)


def test_an_earlier_releases_checkpoint_is_known_by_its_runs_record(copy, tmp_path):
    as_the_last_release_left_it(copy)
    folder = datasets.write({"val": Shapes([0, 60], 64)}, tmp_path / "mixed", "labelme").folder
    assert mrcnn.evaluate(copy / "best.h5", folder, DEVICE="cpu").images == 1


def test_resuming_refuses_other_pictures_under_the_same_names(copy, tmp_path):
    with pytest.raises(
        ValueError, match=r"9 of the 9 images that were compared are other pictures.*leave --resume out"
    ):
        mrcnn.train(written(tmp_path / "other", 100), out=copy.parent, resume=True, epochs=12)


def test_a_finished_run_refuses_corrected_labels_and_takes_moved_data(copy, data, tmp_path):
    moved = shutil.copytree(data, tmp_path / "moved")
    for photo in moved.rglob("photo1.png"):
        Image.fromarray(np.array(Image.open(photo))).save(photo, compress_level=0)
    assert mrcnn.train(moved, out=copy.parent, resume=True).folder == copy
    labels = json.loads((file := next(moved.rglob("photo7.json"))).read_text())
    file.write_text(json.dumps(labels | {"shapes": labels["shapes"][1:]}))
    with pytest.raises(ValueError, match=r"1 of the 9 images that were compared have other labels now \(photo7"):
        mrcnn.train(moved, out=copy.parent, resume=True)


def test_an_annotated_table_is_not_replaced_by_resuming_or_by_evaluate(copy, data, capsys):
    with open(copy / "errors.csv", "a") as file:
        file.write("checked up to here\n")
    before = {file.name: file.read_bytes() for file in copy.iterdir() if file.is_file()}
    with pytest.raises(FileExistsError, match=r"errors\.csv has been changed"):
        mrcnn.train(data, out=copy.parent, resume=True, epochs=12)
    assert main(["evaluate", str(copy / "best.h5"), str(data), "--out", str(copy)]) == 1
    assert "metrics.json is a result of mrcnn train" in capsys.readouterr().err
    assert {file.name: file.read_bytes() for file in copy.iterdir() if file.is_file()} == before


def test_an_earlier_releases_run_resumes_and_replaces_its_own_files(copy, data, recwarn):
    for name in ("metrics.json", "curves.png"):
        shutil.copy(copy / name, copy.parent)
    as_the_last_release_left_it(copy)
    mrcnn.train(data, out=copy.parent, resume=True, epochs=10, device="cpu")
    assert [json.loads((x / "metrics.json").read_text())["last"]["epoch"] for x in (copy, copy.parent)] == [10, 10]
    assert not [each for each in recwarn if "keeps its own" in str(each.message)]


def test_each_evaluation_without_a_folder_gets_its_own(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split in ("val", "train"):
        assert main(["evaluate", str(TRAINED), str(data), "--split", split, "--device", "cpu"]) == 0
    folders = (TRAINED.stem, f"{TRAINED.stem}-2", ".")
    counts = [json.loads((tmp_path / "runs/evaluate" / x / "metrics.json").read_text())["images"] for x in folders]
    assert counts == [3, 6, 6]
