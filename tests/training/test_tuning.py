"""What a finished run chooses by measurement: the size of detection and, for the accurate preset, its slow steps."""

import re

import pytest

import mrcnn
from mrcnn.outlining import outliner
from mrcnn.training import recipe
from mrcnn.training.run_config import read_config
from mrcnn.weights.h5 import read_h5
from tests.support import TRAINED, TRAINED_BY_RECIPE, Data

pytestmark = pytest.mark.slow
# The weights learned from 64 pixels and hardly move, whereas the recipe enlarges these images to 128.
OPTIONS = {"device": "cpu", "DATA_WORKERS": 0, "LEARNING_RATE": 1e-7, "layers": "mrcnn_class_logits"}
OPTIONS |= {"STEPS_PER_EPOCH": 2, "POST_NMS_ROIS_INFERENCE": 50, "DETECTION_MAX_INSTANCES": 7}


class Others(Data):
    def load_image(self, image_id):
        return super().load_image(image_id)[::-1]

    def load_mask(self, image_id):
        masks, class_ids = super().load_mask(image_id)
        return masks[::-1], class_ids


def trials(printed):
    return {label: float(ap) for label, ap in re.findall(r"(?m)^  ((?:at|with|as) .*?): (\d\.\d+)", printed)}


@pytest.fixture
def accurate(monkeypatch):
    monkeypatch.setitem(recipe.MODELS, "accurate", str(TRAINED))
    return OPTIONS | {"model": "accurate", "epochs": 1}


@pytest.mark.full
def test_the_stored_size_is_the_one_with_the_best_ap_and_a_resumed_run_trains_at_its_own(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(recipe.scale, "_MOST_ENLARGEMENT", 3)
    training, validation, sizes = Others(4), Data(20), []
    run = mrcnn.train(training, validation, out=tmp_path, weights=TRAINED_BY_RECIPE, epochs=1, **OPTIONS)
    trained, stored = run.recipe.settings["IMAGE_MAX_DIM"], read_h5(run.best).config["IMAGE_MAX_DIM"]
    assert stored == read_h5(run.last).config["IMAGE_MAX_DIM"] < trained

    def ap(**settings):
        return mrcnn.evaluate(run.best, validation, DEVICE="cpu", **settings).mask["AP"]

    assert run.best_metrics.mask["AP"] == pytest.approx(ap())
    untuned = ap(IMAGE_MIN_DIM=trained, IMAGE_MAX_DIM=trained)
    assert trials(capsys.readouterr().out)[f"at {trained} pixels"] == pytest.approx(untuned, abs=1e-3)
    assert untuned < run.best_metrics.mask["AP"]

    def note_size(dataset, config, *arguments, **options):
        sizes.append(config.IMAGE_MAX_DIM)
        return check(dataset, config, *arguments, **options)

    check = recipe.data.check
    monkeypatch.setattr(recipe.data, "check", note_size)
    run = mrcnn.train(training, validation, out=tmp_path, resume=True, epochs=2, device="cpu")
    assert (sizes, read_h5(run.last).config["IMAGE_MAX_DIM"]) == ([trained], stored)


def test_the_accurate_preset_keeps_sam_if_it_helps_and_a_given_size_holds(tmp_path, accurate, capsys):
    run = mrcnn.train(Others(2), Data(3), out=tmp_path, size=64, **accurate)
    printed, config = capsys.readouterr().out, mrcnn.load(run.best, DEVICE="cpu").config
    assert "of 3 validation image(s)" in printed
    assert list(trials(printed)) == ["as it is", "with SAM's outlines"]
    assert (config.IMAGE_MAX_DIM, list(config.DETECTION_EXTRA_SCALES), config.OUTLINES) == (64, [], "sam")
    assert run.metrics.mask["AP"] > mrcnn.evaluate(run.last, Data(3), DEVICE="cpu", OUTLINES=None).mask["AP"]
    assert read_config(run.folder / "config.yaml")["model"] == "accurate"


def test_a_run_that_cannot_get_sam_finishes_without_it(tmp_path, accurate, monkeypatch, capsys):
    monkeypatch.setenv("MRCNN_SAM_WEIGHTS", str(tmp_path / "missing"))
    monkeypatch.setattr(outliner, "_load", outliner._load.__wrapped__)
    with pytest.warns(UserWarning, match="SAM's outlines could not be tried.*MRCNN_SAM_WEIGHTS"):
        run = mrcnn.train(Others(2), Data(3), out=tmp_path, **accurate)
    assert "of 3 validation and 2 training image(s)" in (printed := capsys.readouterr().out)
    assert "with a smaller and a larger size merged in" in trials(printed)
    assert read_h5(run.best).config["OUTLINES"] is None
