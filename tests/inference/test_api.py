"""`mrcnn.load`, `evaluate` and `check`, as a user calls them."""

import dataclasses
import json

import numpy as np
import pytest
from PIL import Image

import mrcnn
from mrcnn.cli import main
from mrcnn.model import MaskRCNN, evaluate
from mrcnn.weights.h5 import read_h5, write_h5
from tests.support import TRAINED, Data

DATA = Data(6)


@pytest.fixture(scope="module")
def model():
    return mrcnn.load(TRAINED, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0.6)


@pytest.fixture(scope="module")
def scores():
    return mrcnn.evaluate(TRAINED, DATA, DEVICE="cpu")


def test_a_path_an_array_and_a_pil_image_give_what_detect_does(model, tmp_path):
    image, exif = DATA.load_image(0), Image.Exif()
    exif[274] = 6  # viewers turn it clockwise
    Image.fromarray(np.rot90(image)).save(tmp_path / "a.png", exif=exif)
    want = model.mask_rcnn.detect([image])[0]
    assert len(want["scores"]) > 0
    with Image.open(tmp_path / "a.png") as opened:
        results = [model(image), model(tmp_path / "a.png"), *model([str(tmp_path / "a.png"), opened])]
    for found in results:
        np.testing.assert_equal(found.to_dict(), want)
        assert found.names.tolist() == [DATA.class_names[class_id] for class_id in want["class_ids"]]
    assert model([]) == []


def test_bad_arguments_are_named(model):
    with pytest.raises(TypeError, match="received NoneType"):
        model(None)
    with pytest.raises(OSError, match=r"nowhere\.jpg"):
        model("nowhere.jpg")
    with pytest.raises(ValueError, match=r"list\(stack\)"):
        model(np.zeros((2, 64, 64, 3)))
    for call in (mrcnn.load, mrcnn.train, mrcnn.check):
        with pytest.raises(TypeError, match="Did you mean DETECTION_MIN_CONFIDENCE"):
            call("anything", min_confidence=0.5)


def test_a_model_scores_as_its_checkpoint_does_and_stays_as_it_is(model, scores):
    before = model(DATA.load_image(0)).to_dict()
    assert scores.mask["AP50"] > 0.3
    assert (scores.min_score, (own := mrcnn.evaluate(model, DATA)).min_score, own.mask) == (0.3, 0.6, scores.mask)
    for each in (model, model.mask_rcnn):
        assert evaluate(each, DATA, min_score=0.3).to_dict() == scores.to_dict()
    np.testing.assert_equal(model(DATA.load_image(0)).to_dict(), before)
    assert not [note for note in scores.notes if "in place of" in note]


def test_a_training_model_is_scored_with_the_weights_that_it_has_now(scores):
    training = MaskRCNN.from_checkpoint(TRAINED, "training", DEVICE="cpu")
    assert evaluate(training, DATA).to_dict() == scores.to_dict()
    training.keras_model.get_layer("mrcnn_class_logits").weights[1].assign([99, 0, 0, 0])
    assert evaluate(training, DATA).mask["AP"] == 0


def test_settings_that_move_the_scores_are_noted(scores):
    few = mrcnn.load(TRAINED, DEVICE="cpu", DETECTION_MAX_INSTANCES=1)
    result = mrcnn.evaluate(few, DATA, DETECTION_MIN_CONFIDENCE=0.5)
    assert result.mask["AP"] < scores.mask["AP"]
    for shown in (str(result), result._repr_html_(), result.to_dict()["notes"][0]):
        assert "DETECTION_MAX_INSTANCES = 1 in place of 7, DETECTION_MIN_CONFIDENCE = 0.5 in place of 0.05" in shown


def test_reports_show_users_names_as_text(scores, tmp_path):
    data = Data(3, {0: "unreadable"})
    data.class_names = ["BG", "<i>a", "<i>b", "<i>c"]
    report, renamed = mrcnn.check(data, size=64), dataclasses.replace(scores, class_names=data.class_names, errors=[])
    assert (report.total.images, len(report.errors)) == (3, 1)
    assert "truncated file" in report._repr_html_()
    for shown in (report, renamed, mrcnn.Run(tmp_path / "<i>", tmp_path / "<i>.h5", renamed, 1, renamed)):
        assert "&lt;i&gt;" in shown._repr_html_()
        assert "<i>" not in shown._repr_html_()


def test_the_commands_take_class_names_and_a_users_code(model, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path / "unused")  # restores sys.path afterwards
    stored = read_h5(TRAINED)
    stored.class_names, stored.backbone, stored.config["BACKBONE"] = None, "from_a_file", "from_a_file"
    write_h5(tmp_path / "own.h5", stored)
    Image.fromarray(DATA.load_image(0)).save(tmp_path / "a.png")
    (tmp_path / "names.txt").write_bytes("\ufeffone, two\r\nb\r\nç\r\n".encode())
    (tmp_path / "own-parts.py").write_text(
        "from mrcnn.model import Backbone, register_backbone\n"
        "from mrcnn.network.backbones.resnet import tiny_graph\n"
        "register_backbone('from_a_file', Backbone(tiny_graph, exact=True))\n"
    )
    monkeypatch.chdir(tmp_path)
    command = ["detect", "own.h5", "a.png", "--out", "out", "--min-score", "0.6", "--class-names", "names.txt"]
    for words, message in {
        "": "from_a_file",
        "--import gone.py": "no such .py",
        "--import gone": "no such mod",
    }.items():
        assert main([*command, *words.split()]) == 1
        assert message in capsys.readouterr().err
    assert main([*command, "--import", "own-parts.py"]) == 0
    document = json.loads(next((tmp_path / "out").glob("*.json")).read_bytes())
    assert [each["name"] for each in document["categories"]] == ["one, two", "b", "ç"]
    assert len(document["annotations"]) == len(model(DATA.load_image(0)))
