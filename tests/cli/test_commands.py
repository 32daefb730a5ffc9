import json
import os
import signal

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle

from mrcnn.cli import main
from mrcnn.weights.h5 import read_h5
from tests.datasets import exports
from tests.support import ROOT, TRAINED, Data, run_python, tiny_config, update_error, weights_in


def results_in(folder):
    assert np.asarray(Image.open(folder / "detections.png")).std() > 10
    return json.loads((folder / "metrics.json").read_text())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Six photos, one of them without objects and one cut off, and no validation split."""
    folder = tmp_path_factory.mktemp("data")
    exports.labelme(folder, "photos", exports.scenes(0, 5) | {"empty": []})
    (folder / "photos/фото 0-1.png").write_bytes((folder / "photos/фото 0-1.png").read_bytes()[:900])
    return folder


def train(data, out, *arguments):
    from mrcnn.model import MaskRCNN

    if not (start := data / "start.h5").exists():
        MaskRCNN("inference", tiny_config(), None).keras_model.save_weights(start)
    options = ["--size", 64, "--layers", "mrcnn_.*", "--set", "TRAIN_ROIS_PER_IMAGE=16", "--set", "DATA_WORKERS=0"]
    options += ["--set", "KEEP_CHECKPOINTS=None"]
    options = [] if "--resume" in arguments else ["--weights", start, *options, "--set", "SEED=5"]
    return main(["train", *map(str, [data, "--out", out, *options, *arguments])])


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    assert train(data, out, "--epochs", 3) == 0
    return out


def history_in(out):
    return json.loads(next(out.glob("*/history.json")).read_text())["epochs"]


def test_train_takes_classes_from_the_data_and_the_network_from_the_weights(trained):
    stored = read_h5(max(trained.glob("*/mask_rcnn*")))
    assert (stored.class_names, stored.backbone) == (["BG", "bolt", "écrou"], "tiny")
    assert [stored.config[name] for name in ("STEPS_PER_EPOCH", "TRAIN_ROIS_PER_IMAGE", "SEED")] == [4, 16, 5]
    assert {"AP", "AP50", "AP75"} <= results_in(trained)["mask"].keys()


def test_train_tracks_ap_and_draws_its_curves(trained):
    assert [row["epoch"] for row in history_in(trained)] == [1, 2, 3]
    assert history_in(trained)[-1]["val_box_AP50"] == results_in(trained)["last"]["box"]["AP50"]
    assert np.asarray(Image.open(trained / "curves.png")).std() > 10


@pytest.mark.slow
def test_a_runs_config_repeats_it_and_a_flag_overrides_it(data, trained, tmp_path, monkeypatch):
    (first,) = trained.glob("train*")
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--config", str(first / "config.yaml"), "--set", "KEEP_CHECKPOINTS=1"]) == 0
    (last,) = tmp_path.glob("runs/train/*/mask_rcnn*")
    start = weights_in(first / "mask_rcnn_train_0001.h5")
    assert update_error(start, weights_in(last), weights_in(first / last.name)) < 1e-4
    want = (first / "config.yaml").read_text().replace("KEEP_CHECKPOINTS: null", "KEEP_CHECKPOINTS: 1")
    assert (last.parent / "config.yaml").read_text() == want


@pytest.mark.full
def test_an_interrupted_run_resumes_to_the_same_weights_and_keeps_its_best(data, trained, tmp_path, monkeypatch):
    from mrcnn.training import validation as scoring

    values, evaluate = iter([0.2, 0.7, 0.4]), scoring.score_ap

    def scripted(*arguments, **options):
        result = evaluate(*arguments, **options)
        result.mask["AP"] = next(values)
        if result.mask["AP"] == 0.7:
            signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(scoring, "score_ap", scripted)
    assert train(data, tmp_path, "--epochs", 3) == 130
    assert train(data, tmp_path, "--resume") == 0
    (run,), (unbroken,) = tmp_path.glob("train*"), trained.glob("train*")
    got, want = (weights_in(folder / "mask_rcnn_train_0003.h5") for folder in (run, unbroken))
    assert update_error(weights_in(run / "mask_rcnn_train_0001.h5"), got, want) < 1e-4
    assert [row["val_mask_AP"] for row in history_in(tmp_path)] == [0.2, 0.7, 0.4]
    np.testing.assert_equal(weights_in(run / "best.h5"), weights_in(run / "mask_rcnn_train_0002.h5"))


@pytest.mark.full
def test_training_and_its_commands_import_nothing_of_matterports(data, tmp_path):
    script = f"""
import sys
from mrcnn.cli import main
from mrcnn.training import doctor
assert main(["check", {str(data)!r}, "--size", "64"]) in (0, 1)
quick = ["--device", "cpu", "--out", {str(tmp_path)!r}]
start = ["--weights", {str(TRAINED)!r}, "--size", "64", "--layers", "mrcnn_mask", "--set", "DATA_WORKERS=0"]
assert main(["train", {str(data)!r}, *quick, *start, "--epochs", "1"]) == 0
assert main(["demo", *quick[:2], "--out", {str(tmp_path / "demo")!r}, "--steps", "1"]) == 0
import mrcnn.cli.doctor
print("imported:", [name for name in sys.modules if name.startswith("mrcnn.matterport")])
"""
    assert "imported: []" in run_python("-c", script)


def test_evaluate_matches_classes_by_name_and_agrees_with_its_python_call(tmp_path, capsys):
    from mrcnn.model import evaluate

    shapes, checkpoint = Data(6), next((ROOT / "tests/weights/stored/format1").rglob("*.h5"))
    document = {
        "images": [],
        "annotations": [],
        "categories": [{"id": 9 - x["id"], "name": x["name"]} for x in shapes.class_info[1:]],
    }
    for image_id in range(6):
        exports.write(tmp_path / f"test/{image_id}.png", shapes.load_image(image_id))
        document["images"].append({"id": image_id, "file_name": f"{image_id}.png"})
        masks, class_ids = shapes.load_mask(image_id)
        for code, class_id in zip(rle.encode(np.asfortranarray(masks, np.uint8)), class_ids.tolist(), strict=True):
            code["counts"] = code["counts"].decode()
            document["annotations"].append({"image_id": image_id, "category_id": 9 - class_id, "segmentation": code})
    exports.write(tmp_path / "test/_annotations.coco.json", document)
    assert main(["evaluate", *map(str, [checkpoint, tmp_path, "--out", tmp_path / "out", "--device", "cpu"])]) == 0
    want, got = evaluate(checkpoint, shapes, DEVICE="cpu"), results_in(tmp_path / "out")
    assert want.mask["AP50"] > 0.3
    assert (got["mask"], got["classes"]) == (pytest.approx(want.mask), want.classes)
    assert f"{want.mask['AP']:.3f}" in capsys.readouterr().out
    assert {"confusion.png", "precision_recall.png", "report.html", "errors.csv"} < set(os.listdir(tmp_path / "out"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere", "--weights", "a.h5"], "nowhere"),
        (["{data}", "--weights", "missing.h5"], "missing.h5"),
        (["{data}", "--set", "LEARNINGRATE=1"], "Did you mean LEARNING_RATE"),
    ],
)
def test_bad_input_gives_one_message_and_no_traceback(data, tmp_path, capsys, arguments, message):
    assert main(["train", "--out", str(tmp_path), *(part.format(data=data) for part in arguments)]) == 1
    error = capsys.readouterr().err
    assert message in error
    assert "Traceback" not in error
    assert not list(tmp_path.glob("train*"))


def test_a_size_that_the_pyramid_cannot_take_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["train", "data", "--weights", "a.h5", "--size", "500"])
    assert "multiple of 64" in capsys.readouterr().err


@pytest.mark.full
def test_the_demo_learns_on_two_replicas(tmp_path):
    run_python("-m", "mrcnn", "demo", "--replicas", 2, "--out", tmp_path)
    assert results_in(tmp_path)["mask"]["AP50"] >= 0.85
    assert len(list(tmp_path.glob("demo*/mask_rcnn_demo_*.h5"))) == 1


@pytest.mark.slow
def test_train_on_two_datasets_of_other_formats_and_resume(tmp_path):
    for seed, split in enumerate(("train", "val"), 1):
        exports.yolo(tmp_path / "second", split, exports.scenes(seed, 2))
    first = tmp_path / "first"
    exports.labelme(first, ".", exports.scenes(0, 5))
    options = ["--out", tmp_path / "out", "--weights", TRAINED, "--size", 64, "--layers", "mrcnn_.*"]
    for more in (["--epochs", 1], ["--epochs", 2, "--resume"]):
        assert main(["train", *map(str, [first, tmp_path / "second", *options, *more])]) == 0
    split = json.loads(next(tmp_path.glob("out/*/run.json")).read_text())["split"]
    seeds = {side: sorted(name.rpartition(" ")[2][0] for name in names) for side, names in split.items()}
    assert seeds == {"train": list("000011"), "val": list("022")}
    assert [row["epoch"] for row in history_in(tmp_path / "out")] == [1, 2]
