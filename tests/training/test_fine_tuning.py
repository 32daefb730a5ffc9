"""`mrcnn.train` from Python, on a run whose first epoch is its best."""

import csv
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from mrcnn import evaluate, load, train
from mrcnn.evaluation.scoring import score
from mrcnn.evaluation.threshold import OperatingPoint
from mrcnn.model import MaskRCNN
from mrcnn.training import results
from mrcnn.training.folder import RunFolder
from mrcnn.training.validation import Validation
from mrcnn.weights.h5 import read_h5, read_training_state
from tests.support import TRAINED, Data, weights_in

SETTINGS = {"device": "cpu", "DATA_WORKERS": 0}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    ruin = keras.callbacks.LearningRateScheduler(lambda epoch: [1e-6, 0.05][epoch])
    options = {"weights": TRAINED, "size": 64, "epochs": 2, "layers": "mrcnn_.*", "TRAIN_ROIS_PER_IMAGE": 16}
    options |= {"OPTIMIZER": "adamw", "LR_SCHEDULE": "cosine", "EMA_DECAY": 0.5, "IMAGES_PER_GPU": 2}
    options |= {"KEEP_CHECKPOINTS": None}
    out = tmp_path_factory.mktemp("out")
    return train(Data(6), Data(4), out=out, augmentation=[], callbacks=[ruin], **options, **SETTINGS)


def test_the_best_weights_scores_stand_beside_the_last_epochs(run):
    want = evaluate(run.folder / "mask_rcnn_train_0001.h5", Data(4), DEVICE="cpu")
    assert (run.best_epoch, run.last.name) == (1, "mask_rcnn_train_0002.h5")
    assert run.best_metrics.mask == pytest.approx(want.mask)
    assert want.mask["AP"] > run.metrics.mask["AP"] + 0.05
    written = json.loads((run.folder / "metrics.json").read_text())
    assert (written["last"]["epoch"], written["last"]["mask"]) == (2, run.metrics.mask)
    for best in (written, written["best"]):
        assert (best["epoch"], best["checkpoint"], best["mask"]) == (1, "best.h5", run.best_metrics.mask)


def test_the_printed_figures_are_those_of_best_at_its_stored_threshold(run):
    model, printed = load(run.best, DEVICE="cpu"), run.best_metrics
    threshold = model.config.DETECTION_MIN_CONFIDENCE
    as_users_get_it = score(model, Data(4), min_score=0)
    for result in (printed, evaluate(run.best, Data(4), DEVICE="cpu")):
        assert result.min_score == threshold != 0.5
        assert (result.precision, result.recall) == (as_users_get_it.precision, as_users_get_it.recall)
        assert result.counts == as_users_get_it.counts
    assert str(printed) in str(run)
    assert f"at a score of {threshold}" in str(run)
    assert "epoch and threshold were chosen on these images" in str(run)


def f1_of_detect(model, min_score=0):
    result = score(lambda image: model.mask_rcnn.detect([image])[0], Data(4), min_score=min_score)
    return 2 * result.confusion.trace() / (result.confusion[1:].sum() + result.confusion[:, 1:].sum())


def test_the_best_checkpoint_detects_with_its_best_f1(run):
    unsure = load(run.best, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0.3)
    others = [f1_of_detect(unsure, score) for score in np.arange(0.3, 0.9, 0.05)]
    assert f1_of_detect(load(run.best, DEVICE="cpu")) >= max(others) > min(others)
    thresholds = {read_h5(each).config["DETECTION_MIN_CONFIDENCE"] for each in (run.best, run.last)}
    assert len(thresholds) == 2


def test_settings_that_were_asked_for_win_and_the_threshold_suits_them(run, monkeypatch):
    network = MaskRCNN.from_checkpoint(run.best, "training", DEVICE="cpu").inner_model
    validation, low = Validation(network, Data(4), RunFolder(str(run.folder), "train")), OperatingPoint(0.0625, 1, 1, 1)

    def chosen(**asked):
        return validation.detection_settings(run.best, asked, {})

    assert chosen(DETECTION_MIN_CONFIDENCE=0.9) == {"DETECTION_MIN_CONFIDENCE": 0.9}
    own = evaluate(run.best, Data(4), DEVICE="cpu", DETECTION_CLASSES="best").best_f1.threshold
    assert chosen(DETECTION_CLASSES="best") == {"DETECTION_MIN_CONFIDENCE": own, "DETECTION_CLASSES": "best"}
    monkeypatch.setattr("mrcnn.training.validation.best_f1_of", lambda *_: low)
    assert chosen() == {"DETECTION_MIN_CONFIDENCE": low.threshold, "DETECTION_CLASSES": "every"}
    monkeypatch.setattr("mrcnn.training.validation.best_f1_of", lambda *_: None)
    assert chosen() == {}


def test_storing_a_threshold_keeps_the_weights_and_the_training_state(run, tmp_path):
    first = run.folder / "mask_rcnn_train_0001.h5"
    copy = Path(shutil.copy(first, tmp_path))
    RunFolder(str(tmp_path), "train").store_settings(copy, {"DETECTION_MIN_CONFIDENCE": 0.123})
    assert read_h5(copy).config == read_h5(first).config | {"DETECTION_MIN_CONFIDENCE": 0.123}
    np.testing.assert_equal(weights_in(copy), weights_in(first))
    np.testing.assert_equal(read_training_state(copy)[1], read_training_state(first)[1])
    assert read_training_state(copy)[0] == read_training_state(first)[0]


def test_a_run_leaves_its_report_and_an_earlier_versions_results_still_open(run, tmp_path):
    for folder in (run.folder, run.folder.parent):
        with open(folder / "errors.csv", newline="") as file:
            assert [row["kind"] for row in csv.DictReader(file)] == [x.kind for x in run.best_metrics.errors] != []
        assert '"title":"best.h5"' in (folder / "report.html").read_text()
    stored = json.loads((run.folder / "evaluations.json").read_text())
    # The last release stored the errors under a key of their own.
    stored["metrics_analysis"] = {name: stored["metrics"].pop(name) for name in ("errors", "error_costs", "best_f1")}
    (tmp_path / "evaluations.json").write_text(json.dumps(stored))
    assert (str(read := results.read_run(tmp_path).metrics), read.errors) == (str(run.metrics), run.metrics.errors)


def test_too_few_slots_get_a_note_and_no_warning(run, recwarn):
    notes = evaluate(run.best, Data(4), DEVICE="cpu", DETECTION_MAX_INSTANCES=1).notes
    assert "DETECTION_MAX_INSTANCES = 1 is too few" in notes[-1]
    assert not [each for each in recwarn if "DETECTION_MAX_INSTANCES" in str(each.message)]


def test_tensorboard_gets_steps_ap_and_pictures(run):
    def values(folder, tag):
        files = sorted(map(str, (run.folder / folder).glob("events*")))
        events = [tf.compat.v1.Event.FromString(record.numpy()) for record in tf.data.TFRecordDataset(files)]
        return {event.step: value for event in events for value in event.summary.value if value.tag == tag}

    history = json.loads((run.folder / "history.json").read_text())["epochs"]
    losses = values("steps", "step_loss")
    assert list(losses) == [1, 2, 3, 4, 5, 6]
    assert np.mean([losses[step].simple_value for step in (4, 5, 6)]) == pytest.approx(history[1]["loss"])
    rates = values("steps", "step_learning_rate")
    assert rates[1].simple_value == pytest.approx(1e-6)
    assert 0.05 > rates[4].simple_value > rates[6].simple_value > 1e-6
    scores = [tf.make_ndarray(each.tensor) for each in values("validation", "epoch_mask_AP").values()]
    assert scores == pytest.approx([row["val_mask_AP"] for row in history])
    pictures = values("pictures", "detections/3")
    assert list(pictures) == [0, 1]
    assert np.std(tf.io.decode_image(pictures[0].image.encoded_image_string)) > 10


def test_a_finished_run_gives_the_same_result_again_and_names_images_that_are_gone(run):
    with pytest.warns(UserWarning, match=r"1 image\(s\) of validation are gone.*not comparable.*\.3$"):
        again = train(Data(6), Data(3), out=run.folder.parent, resume=True)
    np.testing.assert_equal(vars(again.best_metrics), vars(run.best_metrics))
    assert (again.best, again.last, str(again.metrics)) == (run.best, run.last, str(run.metrics))


def test_more_epochs_need_the_runs_own_augmentation_again(run):
    record = (run.folder / "run.json").read_bytes()
    with pytest.raises(ValueError, match="was given augmentation from Python"):
        train(Data(6), Data(4), out=run.folder.parent, resume=True, epochs=3)
    assert (run.folder / "run.json").read_bytes() == record


def test_a_refused_resume_leaves_the_run_as_it_was(run, tmp_path):
    folder = shutil.copytree(run.folder, tmp_path / run.folder.name)
    more = {"out": tmp_path, "resume": True, "epochs": 3, "augmentation": [], **SETTINGS}
    with pytest.raises(ValueError, match="matches no layer"):
        train(Data(6), Data(4), layers="hedas", **more)
    for checkpoint in folder.glob("mask_rcnn*"):
        checkpoint.unlink()
    with pytest.raises(FileNotFoundError, match=r"would replace its best\.h5"):
        train(Data(6), Data(4), **more)
    for name in ("run.json", "best.h5", "history.json"):
        assert (folder / name).read_bytes() == (run.folder / name).read_bytes()


def test_a_folder_without_a_record_resumes_and_its_lost_epoch_becomes_the_best(run, tmp_path):
    """The folder is as the first release left it after a kill between the first checkpoint and its scoring."""
    folder = tmp_path / run.folder.name
    folder.mkdir()
    for checkpoint in run.folder.glob("mask_rcnn*"):
        shutil.copy(checkpoint, folder)
    shutil.copy(run.last, folder / "best.h5")
    history = json.loads((run.folder / "history.json").read_text())
    plan = {"epochs": 2, "layers": "mrcnn_.*"}
    (folder / "history.json").write_text(json.dumps({"plan": plan, "epochs": history["epochs"][1:]}))

    with pytest.warns(UserWarning, match="did not store its split"):
        resumed = train(Data(6), Data(4), out=tmp_path, resume=True, **SETTINGS)
    assert (resumed.folder, resumed.best_epoch, resumed.last.name) == (folder, 1, run.last.name)
    np.testing.assert_equal(weights_in(resumed.best), weights_in(folder / "mask_rcnn_train_0001.h5"))
    assert resumed.last.read_bytes() == run.last.read_bytes()
    assert read_h5(resumed.best).config == read_h5(folder / "mask_rcnn_train_0001.h5").config
    rows = json.loads((folder / "history.json").read_text())["epochs"]
    assert [row["val_mask_AP"] for row in rows] == pytest.approx([row["val_mask_AP"] for row in history["epochs"]])
