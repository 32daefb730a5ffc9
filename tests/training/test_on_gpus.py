"""What `mrcnn.train` does differently on GPUs. The CPU stands in for them, and runs the GPU's forms of the ops."""

import importlib
import json
import os
import signal

import keras
import pytest
import tensorflow as tf

import mrcnn
from mrcnn.datasets import Shapes
from mrcnn.network import model as network_model
from mrcnn.training import recipe
from mrcnn.training.loop import TrainingLoop
from mrcnn.training.run_record import read_record
from mrcnn.training.starting_weights import open_starting_weights
from mrcnn.training.step import TrainingStep
from tests.support import TRAINED_BY_RECIPE, Data, update_error, weights_in

SMALL = {"weights": TRAINED_BY_RECIPE, "size": 64, "layers": "mrcnn_.*", "DATA_WORKERS": 0, "TRAIN_ROIS_PER_IMAGE": 16}


def chosen(images=16, on_gpus=False, machines=1, size=64, least_images=0, defaults=recipe.DEFAULTS, **settings):
    data = recipe.RunData(Shapes(range(images), 64), *[Shapes(range(900, 902), 64)] * 2)
    asked = {"GPU_COUNT": 1, "DEVICE": "cpu"} | settings
    weights = open_starting_weights(str(TRAINED_BY_RECIPE), asked, defaults)
    request = recipe.Request(asked, size, 12, least_images=least_images, machines=machines, on_gpus=on_gpus)
    return recipe.choose(data, weights, request, recipe.Recipe(defaults=defaults))[0]


@pytest.mark.parametrize(
    ("options", "each"),
    [
        ({}, 8),
        ({"GPU_COUNT": 2}, 4),
        ({"GPU_COUNT": 3}, 2),
        ({"GPU_COUNT": 2, "machines": 8}, 1),
        ({"size": 640}, 4),
        ({"size": 1344}, 1),
        ({"GRADIENT_ACCUMULATION_STEPS": 4}, 2),
        ({"IMAGES_PER_GPU": 3}, 3),
        ({"OPTIMIZER": "adam"}, 1),
        ({"on_gpus": False}, 1),
    ],
)
def test_gpus_share_eight_images_as_far_as_they_have_room(options, each):
    assert each == chosen(2, **{"on_gpus": True} | options).IMAGES_PER_GPU


def test_the_settings_follow_the_batch_and_not_how_it_is_divided(capsys):
    one, eight, divided, many = (chosen(IMAGES_PER_GPU=a, GPU_COUNT=b) for a, b in [(1, 1), (8, 1), (1, 8), (4, 8)])
    assert "A step takes 32 image(s), 4 on each device" in capsys.readouterr().out
    names = "WHITENING", "LEARNING_RATE", "LEARNING_MOMENTUM", "EMA_DECAY", "STEPS_PER_EPOCH"
    assert [getattr(one, name) for name in names] == [False, 0.0015 / 4, 0.9, 0.999, 16]
    assert [getattr(eight, name) for name in names] == [True, 0.0015 / 2, 0.66, 0.992, 2]
    assert [getattr(divided, name) for name in names] == [getattr(eight, name) for name in names]
    assert [getattr(many, name) for name in names] == [True, 0.0015 / 2, 0.66, 0.9685, 1]


def test_a_length_that_is_left_to_the_recipe_shows_more_images_in_fewer_steps():
    batches = 1, 2, 8, 32
    steps = [chosen(4, least_images=150, IMAGES_PER_GPU=batch).STEPS_PER_EPOCH for batch in batches]
    assert steps == [150, 87, 41, 29]


@pytest.fixture
def gpu_forms(monkeypatch):
    assemble = network_model.assemble
    monkeypatch.setattr(network_model, "assemble", lambda config, _: assemble(config, "gpu"))


def train(out, **options):
    return mrcnn.train(Data(4), Shapes(range(50, 52), 64), out=out, **SMALL | {"epochs": 4} | options)


def scored_epochs(run):
    rows = json.loads((run.folder / "history.json").read_text())["epochs"]
    assert all(row["loss"] > 0 for row in rows)
    return [row["epoch"] for row in rows if "val_mask_AP" in row], len(rows)


def signalling_at_the_fourth_step(record):
    return lambda loop, result: record(loop, result) or (result.position == 3 and os.kill(os.getpid(), signal.SIGTERM))


@pytest.mark.full
def test_short_epochs_go_without_a_checkpoint_and_scores_and_end_in_the_same_weights(gpu_forms, tmp_path, monkeypatch):
    every = train(tmp_path / "every", callbacks=[keras.callbacks.Callback()])
    assert scored_epochs(every) == ([1, 2, 3, 4], 4)
    monkeypatch.setattr("mrcnn.training.loop._FIRST_PAUSE_SECONDS", 1000)
    hurried = train(tmp_path / "hurried")
    assert (scored_epochs(hurried), hurried.best_epoch) == (([4], 4), 4)

    # A signal between two such epochs still saves the run.
    count_epoch = TrainingLoop._count_epoch
    with monkeypatch.context() as patch:
        patch.setattr(TrainingLoop, "_count_epoch", lambda *x: count_epoch(*x) or os.kill(os.getpid(), signal.SIGTERM))
        with pytest.raises(SystemExit):
            train(tmp_path / "stopped")
    resumed = train(tmp_path / "stopped", resume=True)
    assert scored_epochs(resumed) == ([1, 4], 4)

    # A signal in an epoch's last step leaves that epoch's pause for the resumed run.
    with monkeypatch.context() as patch:
        patch.setattr(TrainingLoop, "_record", signalling_at_the_fourth_step(TrainingLoop._record))
        with pytest.raises(SystemExit):
            train(tmp_path / "cut")
    cut = train(tmp_path / "cut", resume=True)
    first, wanted = (json.loads((run.folder / "history.json").read_text())["epochs"][0] for run in (cut, every))
    assert first == pytest.approx(wanted)
    for run in (hurried, resumed, cut):
        assert update_error(weights_in(TRAINED_BY_RECIPE), weights_in(run.last), weights_in(every.last)) < 1e-5


def test_idle_gpus_are_named_once_and_full_memory_names_the_flag(tmp_path, monkeypatch, capsys):
    def full(*_):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")

    monkeypatch.setattr(importlib.import_module("mrcnn.training.train"), "gpus_for", lambda _: 2)
    monkeypatch.setattr(TrainingStep, "training", full)
    with pytest.raises(tf.errors.ResourceExhaustedError, match=r"8 image\(s\) of up to 64 .* IMAGES_PER_GPU=4\."):
        train(tmp_path / "one", WHITENING=False)
    assert capsys.readouterr().out.count("Using 1 of 2 GPUs. --replicas all") == 1
    with pytest.raises(tf.errors.ResourceExhaustedError, match=r"4 image\(s\)"):
        train(tmp_path / "all", replicas="all", device="cpu", WHITENING=False)
    output = capsys.readouterr().out
    assert "on CPU:0, CPU:1." in output
    assert "--replicas all" not in output
    assert [read_record(next((tmp_path / x).glob("train2*"))).batch_size for x in ("one", "all")] == [8, 8]
