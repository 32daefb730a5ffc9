"""Training from boxes, with SAM itself."""

import json

import pytest

import mrcnn
from mrcnn.loader.example import ExampleSource
from mrcnn.network.distribute.replicas import local_replicas
from mrcnn.outlining import datasets
from mrcnn.weights.sam import read_sam
from tests.outlining.discs import BOXES, SIDE, Discs, disc, iou
from tests.support import tiny_config

pytestmark = pytest.mark.slow


def test_discs_that_have_only_boxes_train_on_round_masks_and_are_scored_by_boxes(tmp_path, monkeypatch, capsys):
    read_sam()  # The hub's client finds its own cache before the variable below would move that.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    options = {"weights": "none", "BACKBONE": "tiny", "size": 64, "device": "cpu", "DATA_WORKERS": 1, "replicas": 2}
    run = mrcnn.train(Discs(2), Discs(first=2), out=tmp_path, epochs=1, **options)
    assert "SAM's outlines of 4" in capsys.readouterr().out
    (epoch,) = json.loads((run.folder / "history.json").read_text())["epochs"]
    assert epoch["mrcnn_mask_loss"] > 0 == epoch["val_mrcnn_mask_loss"]
    assert (run.metrics.kinds, "val_mask_AP" in epoch) == (("box",), False)

    monkeypatch.delattr(datasets, "outline")  # All has to come from the cache now.
    config = tiny_config(IMAGE_MIN_DIM=SIDE, IMAGE_MAX_DIM=SIDE, USE_MINI_MASK=False)
    outlined = datasets.for_training(Discs(2), Discs(), config, local_replicas(1, "cpu"))[0]
    for mask, box in zip(ExampleSource(outlined, config, 0).example(0).gt_masks, BOXES, strict=True):
        assert iou(mask, disc(box)) > 0.93  # The box itself has pi / 4.
