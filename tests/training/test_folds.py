"""Cross-validation scores every image once, with a model that has never seen it."""

import dataclasses
import json
import shutil

import keras
import msgspec
import pytest

import mrcnn
from mrcnn import datasets
from mrcnn.cli import main
from mrcnn.datasets.splits.folds import make_folds
from mrcnn.datasets.splits.stored import subset
from mrcnn.training.folder import RunFolder
from mrcnn.weights.h5 import read_h5
from tests.support import Data
from tests.training.test_honest_runs import QUICK, Photos, written


def test_folds_hold_out_each_image_once_and_keep_copies_together():
    folds = make_folds(Photos([0, 1, 2, 3, 4, 0, 5, 6, 0, 7]), 3)
    assert sorted(x for fold in folds for x in fold.val) == list(range(10))
    assert sorted(len(fold.val) for fold in folds) == [3, 3, 4]
    assert all(sorted(fold.train + fold.val) == list(range(10)) for fold in folds)
    assert any({0, 5, 8} <= set(fold.val) for fold in folds)


@pytest.mark.filterwarnings("ignore:Each image has a class")
@pytest.mark.parametrize(
    ("seeds", "folds", "message"),
    [
        (range(5), 1, "2 or more"),
        (range(5), 2.5, "whole number"),
        (range(5), 6, "5 images, which is too few for 6 folds. Pass --folds 5 or fewer"),
        ([0, 0, 1, 2, 3], 5, r"in 4 group\(s\).*--folds 4 or fewer"),
        (range(3), 2, "too few to train on. Pass --folds 3"),
        ([0, 0, 0, 0, 1], 2, "needs 3. Label more"),
    ],
)
def test_folds_that_cannot_work_are_refused_before_training(tmp_path, seeds, folds, message):
    with pytest.raises(ValueError, match=message):
        mrcnn.train(Photos(seeds), folds=folds, out=tmp_path, **QUICK)
    assert not list(tmp_path.glob("train*"))


def test_folds_need_one_dataset(tmp_path):
    with pytest.raises(ValueError, match="without validation="):
        mrcnn.train(Data(4), Data(2), folds=2, out=tmp_path, **QUICK)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return written(tmp_path_factory.mktemp("data") / "shapes")


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    """A run that failed in its second fold, and was resumed without its arguments."""
    out, begun = tmp_path_factory.mktemp("out"), []

    def fail_in_the_third_training(logs):
        begun.append(True)
        if len(begun) == 3:
            raise OSError("The disk is full.")

    callback = keras.callbacks.LambdaCallback(on_train_begin=fail_in_the_third_training)
    with pytest.raises(OSError, match="disk is full"):
        mrcnn.train(data, out=out, folds=2, epochs=1, callbacks=[callback], **QUICK)
    resumed = mrcnn.train(data, out=out, resume=True, callbacks=[callback], device="cpu", DATA_WORKERS=0)
    assert len(begun) == 4
    return resumed


@pytest.mark.slow
def test_each_image_is_counted_once_by_the_model_that_never_saw_it(run, data):
    whole, found, held_out = datasets.load(data), 0, []
    checkpoints = sorted(run.folder.glob("folds/*/train*/best.h5"))
    for checkpoint in checkpoints:
        split = json.loads(checkpoint.with_name("run.json").read_text())["split"]
        used = {name.rpartition("/")[2] for names in split.values() for name in names}
        own = [x for x in whole.image_ids if whole.image_info[x]["id"] not in used]
        assert not datasets.seen_images(subset(whole, own), read_h5(checkpoint).provenance.images)
        found += sum(map(len, mrcnn.load(checkpoint, DEVICE="cpu")([whole.load_image(x) for x in own])))
        held_out += own
    result = run.cross_validation
    assert sorted(held_out) == list(range(9))
    assert result.fold_thresholds == [read_h5(x).config["DETECTION_MIN_CONFIDENCE"] for x in checkpoints]
    true = sum(len(whole.load_mask(x)[1]) for x in whole.image_ids)
    assert (result.images, result.total_count["true"], result.total_count["found"]) == (9, true, found)
    # The weights hardly moved, so the folds together score as the run's own model does on all the images.
    want = mrcnn.evaluate(run.best, data, split="all", DEVICE="cpu")
    assert result.mask["AP"] == pytest.approx(want.mask["AP"], abs=1e-3)
    assert json.loads((run.folder / "folds/metrics.json").read_text())["counts"] == result.counts
    assert (run.folder / "folds/report.html").exists()
    assert "folds: 2\n" in (run.folder / "config.yaml").read_text()


@pytest.mark.slow
def test_a_finished_cross_validation_is_read_back(run, data, capsys):
    assert main(["train", str(data), "--out", str(run.folder.parent), "--resume", "--folds", "2"]) == 0
    printed = capsys.readouterr().out
    assert str(run.cross_validation) in printed
    assert "Fold 1" not in printed


@pytest.mark.slow
def test_a_finished_run_is_cross_validated_without_training_again(run, data, tmp_path):
    """The folds' own runs are kept here, so only their pooling is done again."""
    folder = shutil.copytree(run.folder, tmp_path / run.folder.name)
    with RunFolder.open(tmp_path, "train", None, resume=True) as opened, opened.claiming_results():
        opened.store_results(dataclasses.replace(opened.read_results(), cross_validation=None))
        opened.write_record(msgspec.structs.replace(opened.read_record(), folds=None, fold_splits=[]))
    again = mrcnn.train(data, out=tmp_path, resume=True, folds=2, device="cpu")
    assert (again.folder, again.best.read_bytes()) == (folder, run.best.read_bytes())
    assert again.cross_validation.to_dict() == run.cross_validation.to_dict()


@pytest.mark.slow
def test_compare_takes_the_runs_validation_images_that_no_model_trained_on(run, data):
    fold = next(run.folder.glob("folds/1-of-2/train*/best.h5"))
    validation = datasets.load(data, "val")
    unseen = validation.num_images - len(datasets.seen_images(validation, read_h5(fold).provenance.images))
    result = mrcnn.compare(run.folder, fold, DEVICE="cpu")
    assert [each.images for each in result.evaluations.values()] == [unseen, unseen] != [3, 3]
    assert "which were left out" in str(result)
    assert "any of these differences may be noise" in str(result)
