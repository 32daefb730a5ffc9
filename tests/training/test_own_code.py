"""`mrcnn.train` with a user's own Dataset, backbone, parts and tracker."""

import runpy

import keras
import numpy as np
import pytest
import yaml

import mrcnn
from mrcnn.datasets import Dataset, ShapeCorners
from mrcnn.model import MaskRCNN
from mrcnn.network.backbones.resnet import tiny_graph
from tests.support import ROOT, TRAINED, Data, tiny_config

SMALL = {"size": 64, "device": "cpu", "DATA_WORKERS": 0, "TRAIN_ROIS_PER_IMAGE": 16}


class Corners(Dataset):
    """It has keypoints, and does not describe them."""

    def __init__(self):
        super().__init__()
        self.shapes = ShapeCorners(range(5), 64)
        for class_id, name in enumerate(self.shapes.class_names[1:], 1):
            self.add_class("own", class_id, name)
        for image_id in range(5):
            self.add_image("own", image_id, None)
        self.prepare()

    def load_image(self, image_id):
        return self.shapes.load_image(image_id)

    def load_mask(self, image_id):
        return self.shapes.load_mask(image_id)

    def load_keypoints(self, image_id):
        return self.shapes.load_keypoints(image_id)


def backbone(image, stage5, train_bn):
    return tiny_graph(image, train_bn=train_bn)


@pytest.mark.full
def test_an_own_backbone_trains_from_scratch_on_own_keypoints(tmp_path):
    widths = ("TOP_DOWN_PYRAMID_SIZE", "RPN_HEAD_WIDTH", "MASK_HEAD_WIDTH", "FPN_CLASSIF_FC_LAYERS_SIZE")
    narrow = dict.fromkeys((*widths, "KEYPOINT_HEAD_WIDTH"), 8) | {"KEYPOINT_HEAD_DEPTH": 1}
    data = Corners()
    run = mrcnn.train(data, out=tmp_path, epochs=1, BACKBONE=backbone, **SMALL, **narrow)
    assert run.metrics.kinds == ("box", "mask", "keypoint")
    stored = yaml.safe_load((run.folder / "config.yaml").read_text())
    assert (stored["weights"], stored["layers"], stored["from_python"]) == ("none", "all", ["BACKBONE", "data"])
    found = mrcnn.load(run.best, BACKBONE=backbone, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0)(data.load_image(0))
    assert found.keypoints.shape == (len(found), *data.load_keypoints(0).shape[1:])


@pytest.mark.full
def test_own_parts_are_fine_tuned_on_other_classes_and_give_their_outputs(tmp_path):
    colour, _ = (runpy.run_path(ROOT / f"samples/extending/{name}.py") for name in ("attribute_head", "cascade"))
    start = MaskRCNN("inference", tiny_config(NUM_CLASSES=2, BOX_STAGE="cascade"), None)
    start.keras_model.save_weights(tmp_path / "start.h5")
    data = colour["ColouredShapes"](range(5), 64)
    run = mrcnn.train(data, weights=tmp_path / "start.h5", out=tmp_path, epochs=1, **SMALL, **colour["SETTINGS"])
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["EXTRA_HEADS"] == colour["SETTINGS"]["EXTRA_HEADS"]
    model = mrcnn.load(run.best, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0, DETECTION_CLASSES="every")
    found = model(data.load_image(0))
    assert (model.config.BOX_STAGE, len(model.class_names)) == ("cascade", 4)
    assert found.colours.shape == (len(found),) != (0,)


@pytest.mark.slow
def test_mlflow_follows_a_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    mlflow = pytest.importorskip("mlflow")

    follow = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: mlflow.log_metrics(logs, step=epoch + 1))
    with mlflow.start_run() as tracked:
        run = mrcnn.train(Data(4), Data(3), weights=TRAINED, epochs=2, out=tmp_path, callbacks=[follow], **SMALL)
        mlflow.log_params(yaml.safe_load((run.folder / "config.yaml").read_bytes()))
        mlflow.log_artifact(run.best)

    client, run_id = mlflow.MlflowClient(), tracked.info.run_id
    history = client.get_metric_history(run_id, "val_mask_AP")
    assert [each.step for each in history] == [1, 2]
    assert history[-1].value == pytest.approx(run.metrics.mask["AP"])
    assert np.isfinite(client.get_run(run_id).data.metrics["loss"])
    assert client.get_run(run_id).data.params["size"] == "64"
    assert [each.path for each in client.list_artifacts(run_id)] == ["best.h5"]
