"""`evaluate` counts what `detect` counts, and `compare` sets such scores side by side."""

import csv
import json
import shutil

import pytest

import mrcnn
from mrcnn import datasets
from mrcnn.cli import main
from mrcnn.datasets.splits.fingerprints import fingerprints
from mrcnn.inference.tensorflow_engine import weights_of
from mrcnn.weights.h5 import copy_with_config, read_h5
from mrcnn.weights.stored import Provenance
from tests.support import TRAINED

CLASSES = ("square", "circle", "triangle")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "shapes"
    return datasets.write({"val": datasets.Shapes(range(100, 112), 64)}, folder, "labelme").folder


def stored_with(path, **settings):
    copy_with_config(TRAINED, path, read_h5(TRAINED).config | settings)
    return path


@pytest.mark.parametrize(
    "settings",
    [
        {"DETECTION_CLASSES": "best"},
        pytest.param({"DETECTION_CLASSES": "every"}, marks=pytest.mark.slow),
        pytest.param({"DETECTION_EXTRA_SCALES": [2]}, marks=pytest.mark.slow),
        pytest.param({"IMAGE_SCALE": 1.6, "IMAGE_RESIZE_MODE": "fit"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_counts_are_those_of_detect_at_the_stored_threshold(data, tmp_path, settings):
    checkpoint = stored_with(tmp_path / "model.h5", DETECTION_MIN_CONFIDENCE=0.2, **settings)
    mrcnn.detect(checkpoint, data, tmp_path / "found", pictures=False, DEVICE="cpu")
    with open(tmp_path / "found/counts.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert main(["evaluate", str(checkpoint), str(data), "--out", str(tmp_path / "scores"), "--device", "cpu"]) == 0
    written, truth = json.loads((tmp_path / "scores/metrics.json").read_text()), datasets.load(data)
    assert written["min_score"] == 0.2
    for name in CLASSES:
        found = [int(row[name]) for row in rows]
        true = [list(truth.load_mask(x)[1]).count(truth.class_names.index(name)) for x in truth.image_ids]
        count = written["counts"][name]
        assert (count["true"], count["found"]) == (sum(true), sum(found))
        assert count["mean_error"] == pytest.approx(sum(abs(a - b) for a, b in zip(found, true, strict=True)) / 12)
    total = sum(int(row["total"]) for row in rows)
    assert total == sum(sum(row[1:]) for row in written["confusion"]["true_by_detected"]) > 0
    assert (tmp_path / "scores/counts.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"DETECTION_MAX_INSTANCES": 2}, {"DETECTION_EXTRA_SCALES": [2]}], ids=str)
def test_where_the_threshold_changes_what_is_found_the_costs_stay_and_a_note_says_so(data, tmp_path, settings):
    model = mrcnn.load(stored_with(tmp_path / "model.h5", **settings), DEVICE="cpu")
    low, high = (mrcnn.evaluate(model, data, min_score=x) for x in (0.1, 0.35))
    assert low.error_costs == high.error_costs
    assert any("cover the scores from 0.35." in note for note in high.notes)
    assert high.best_f1.threshold >= 0.35
    if "DETECTION_EXTRA_SCALES" in settings:
        assert "Above it they are estimates" in str(high)
    else:
        again = mrcnn.evaluate(model, data, min_score=high.best_f1.threshold)
        assert (again.precision, again.recall) == pytest.approx(high.best_f1[2:])


@pytest.mark.slow
def test_compare_scores_all_of_data_without_splits_that_no_model_trained_on(tmp_path):
    photos = datasets.write(datasets.Shapes(range(100, 112), 64), tmp_path / "photos", "labelme").folder
    model, every = mrcnn.load(TRAINED, DEVICE="cpu"), datasets.load(photos, split="all")
    weights_of(model.engine).provenance = Provenance(tuple(fingerprints(every)[:2]), (), 64)
    assert [each.images for each in mrcnn.compare(model, model, data=photos).evaluations.values()] == [10, 10]


@pytest.mark.slow
def test_compare_gives_each_model_its_own_threshold_and_finds_the_worse_one(data, tmp_path, capsys):
    (run := tmp_path / "runs/train20260101T1200").mkdir(parents=True)
    good = stored_with(run / "best.h5", DETECTION_MIN_CONFIDENCE=0.5)
    blind = stored_with(tmp_path / "blind.h5", DETECTION_MIN_CONFIDENCE=0.999, RPN_ANCHOR_SCALES=[2, 3])
    same = shutil.copy(good, tmp_path / "same.h5")
    assert main(["compare", str(run.parent), str(blind), str(same), "--data", str(data), "--device", "cpu"]) == 0
    printed, want = capsys.readouterr().out, mrcnn.evaluate(good, data, DEVICE="cpu")
    row = [str(run.parent), *(f"{x:.3f}" for x in (0.5, want.box["AP"], want.mask["AP"], want.precision, want.recall))]
    assert row in [line.split()[:6] for line in printed.splitlines()]
    assert [str(blind), "0.999"] in [line.split()[:2] for line in printed.splitlines()]
    assert f"In mask AP, {blind} is worse than {run.parent} by" in printed
    assert f"The difference in mask AP between {same} and {run.parent} may be noise." in printed


def test_compare_says_what_is_missing(tmp_path):
    with pytest.raises(ValueError, match="two or more models"):
        mrcnn.compare(TRAINED)
    with pytest.raises(FileNotFoundError, match=r"holds no run with a best\.h5"):
        mrcnn.compare(TRAINED, tmp_path)
    with pytest.raises(ValueError, match="Name the images to compare on with --data"):
        mrcnn.compare(TRAINED, TRAINED, DEVICE="cpu")
