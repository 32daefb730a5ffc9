"""What scripts written for matterport's package do with a training model."""

import csv
import os
import re
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from mrcnn import model as modellib
from mrcnn import utils
from mrcnn.config import LOSS_NAMES
from tests.support import Data, tiny_config, weights_in, weights_of


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Training with the callbacks that tutorials use, all at once."""
    folder, data = tmp_path_factory.mktemp("logs"), Data(3)
    model = modellib.MaskRCNN("training", tiny_config(STEPS_PER_EPOCH=1), str(folder))
    second, scored = (modellib.MaskRCNN("inference", tiny_config(SEED=5), str(folder)) for _ in range(2))
    rates = []

    class Own(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            rates.append(float(self.model.optimizer.lr.numpy()))

        def on_epoch_end(self, epoch, logs=None):
            second.load_weights(model.find_last(), by_name=True)
            logs["own"] = [5, 3, 4, 4, 4, 4, 4][epoch]

    callbacks = [
        Own(),
        modellib.MeanAveragePrecisionCallback(model, scored, data, calculate_at_every_X_epoch=2, dataset_limit=2),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.002 if epoch == 1 else float(rate)),
        keras.callbacks.ReduceLROnPlateau("own", factor=0.5, patience=1, mode="min"),
        keras.callbacks.ModelCheckpoint(str(folder / "best.h5"), "own", save_best_only=True, mode="min"),
        keras.callbacks.ModelCheckpoint(str(folder / "masks.h5"), "val_mrcnn_mask_loss", save_best_only=True),
        keras.callbacks.EarlyStopping("val_rpn_bbox_loss", patience=99),
        keras.callbacks.CSVLogger(str(folder / "log.csv")),
        keras.callbacks.EarlyStopping("own", patience=2, mode="min"),
    ]
    model.train(
        train_dataset=data, val_dataset=data, learning_rate=0.001, epochs=7, layers="heads", custom_callbacks=callbacks
    )
    history = model.keras_model.history.history
    return SimpleNamespace(model=model, second=second, scored=scored, folder=folder, rates=rates, history=history)


def test_callbacks_stop_the_run_and_set_its_rate(run):
    assert run.history["own"] == [5, 3, 4, 4]
    assert run.rates == pytest.approx([0.001, 0.002, 0.002, 0.001])


def test_callbacks_write_their_files(run):
    np.testing.assert_equal(weights_in(run.folder / "best.h5"), weights_in(run.model.checkpoint_for(2)))
    with open(run.folder / "log.csv") as file:
        assert [float(row["val_loss"]) for row in csv.DictReader(file)] == pytest.approx(run.history["val_loss"])


def test_a_callback_finds_the_epochs_checkpoint(run):
    np.testing.assert_equal(weights_of(run.second), weights_of(run.model))


def test_the_map_callback_scores_the_trained_weights_every_second_epoch(run):
    assert len(run.history["val_mean_average_precision"]) == 2
    np.testing.assert_equal(weights_of(run.scored), weights_of(run.model))


def test_the_map_callback_averages_ap_over_the_images_with_objects(run, monkeypatch):
    data, logs = Data(3, {1: "empty"}), {}

    def first_object_only(images):
        index = next(i for i in range(3) if (data.load_image(i) == images[0]).all())
        masks, ids = (x[..., :1] for x in data.load_mask(index))
        return [{"rois": utils.extract_bboxes(masks), "class_ids": ids, "scores": np.ones(1), "masks": masks}]

    monkeypatch.setattr(run.scored, "detect", first_object_only)
    callback = modellib.MeanAveragePrecisionCallback(run.model, run.scored, data, calculate_map_at_every_X_epoch=3)
    callback.on_epoch_end(2, logs)
    recalls = [1 / len(data.load_mask(index)[1]) for index in (0, 2)]
    assert logs == {"val_mean_average_precision": pytest.approx(np.mean(recalls))}
    other = modellib.MaskRCNN("inference", tiny_config(NUM_CLASSES=2), None)
    with pytest.raises(ValueError, match="differ in"):
        modellib.MeanAveragePrecisionCallback(run.model, other, data)


def test_three_stages_each_log_their_parts_and_their_own_weight_decay(tmp_path):
    model = modellib.MaskRCNN("training", tiny_config(WEIGHT_DECAY=0.5, STEPS_PER_EPOCH=1), tmp_path)
    for epochs, layers in enumerate(["mrcnn_mask.*", "mrcnn_.*", "(res5|mrcnn).*"], 1):
        decayed = [x for key, x in weights_of(model).items() if re.fullmatch(f"{layers}/(kernel|bias)", key)]
        model.train(Data(), None, 0.001, epochs, layers)
        logged = {name: value for name, (value,) in model.keras_model.history.history.items()}
        decay = logged["loss"] - sum(logged[name] for name in LOSS_NAMES)
        assert decay == pytest.approx(0.5 * sum(np.mean(x**2) for x in decayed), rel=1e-3)
        assert model.epoch == epochs


class OwnTraining(modellib.MaskRCNN):
    def compile(self, learning_rate, momentum):
        self.keras_model.compile(optimizer=keras.optimizers.Adam(learning_rate), loss=None)

    def train(self, dataset, learning_rate, epochs):
        batches = modellib.data_generator(dataset, self.config, shuffle=True, batch_size=self.config.BATCH_SIZE)
        os.makedirs(self.log_dir)
        self.set_trainable(r"mrcnn\_mask")
        self.compile(learning_rate, self.config.LEARNING_MOMENTUM)
        return self.keras_model.fit_generator(
            batches,
            initial_epoch=self.epoch,
            epochs=epochs,
            steps_per_epoch=1,
            validation_data=modellib.DataGenerator(dataset, self.config),
            validation_steps=1,
            max_queue_size=100,
            workers=8,
            use_multiprocessing=True,
        )


def test_a_subclass_can_bring_its_own_train_and_optimiser(tmp_path):
    model = OwnTraining("training", tiny_config(), tmp_path)
    start = weights_of(model)
    assert len(model.train(Data(), 0.01, 1).history["val_loss"]) == model.epoch == 1
    change = weights_in(model.checkpoint_path.format(epoch=1))["mrcnn_mask/bias"] - start["mrcnn_mask/bias"]
    # Adam's first step is as long as the rate, whatever the gradient.
    assert np.abs(change).max() == pytest.approx(0.01, rel=1e-2)
    with pytest.raises(TypeError, match="data_generator"):
        model.keras_model.fit(iter([]))


class Channels(Data):
    def __init__(self, channels):
        super().__init__()
        self.channels = channels

    def load_image(self, image_id):
        return np.tile(super().load_image(image_id), 2)[..., : self.channels]


@pytest.mark.parametrize(("channels", "mask_side"), [(1, 14), (5, 28)])
def test_other_channel_counts_and_mask_sizes_work_from_rgb_weights_to_detection(tmp_path, channels, mask_side):
    modellib.MaskRCNN("inference", tiny_config(), None).keras_model.save_weights(tmp_path / "rgb.h5")
    config = tiny_config(IMAGE_CHANNEL_COUNT=channels, MASK_SHAPE=[mask_side] * 2, STEPS_PER_EPOCH=1)
    model, data = modellib.MaskRCNN("training", config, tmp_path), Channels(channels)
    assert model.load_weights(tmp_path / "rgb.h5").adapted == ["res1_conv1"]
    start = weights_of(model)
    model.train(data, None, 1e-4, 1, "res1_conv1|mrcnn_mask.*")
    assert (weights_of(model)["res1_conv1/kernel"] != start["res1_conv1/kernel"]).any((0, 1, 3)).all()
    detector = modellib.MaskRCNN.from_checkpoint(model.find_last())
    assert tuple(detector.keras_model.get_layer("mrcnn_mask").output.shape)[2:] == (mask_side, mask_side, 4)
    assert detector.detect([data.load_image(0)])[0]["masks"].shape == (64, 64, 7)


def test_the_map_callback_keeps_to_its_limit_and_refuses_a_model_that_cannot_detect(run, monkeypatch):
    seen, detect = [], run.scored.detect
    monkeypatch.setattr(run.scored, "detect", lambda images: seen.append(images) or detect(images))
    modellib.MeanAveragePrecisionCallback(run.model, run.scored, Data(9), 1, dataset_limit=4).on_epoch_end(0)
    assert len(seen) == 4
    monkeypatch.setattr(run.scored.config, "IMAGE_RESIZE_MODE", "crop")
    with pytest.raises(ValueError, match="pad64"):
        modellib.MeanAveragePrecisionCallback(run.model, run.scored, Data(9))


def test_crowds_masks_of_56_pixels_and_other_spellings_train_inside_a_device_scope(tmp_path):
    class Crowded(Data):
        def load_mask(self, image_id):
            masks, class_ids = super().load_mask(image_id)
            return np.dstack([masks, ~masks.any(2) & (np.arange(64) < 8)]), [*class_ids, -1]

    spellings = {"GPU_COUNT": 0, "OPTIMIZER": "ADAM", "DEVICE": "/CPU:0", "TRAIN_ROIS_PER_IMAGE": 8.0}
    config = tiny_config(MASK_POOL_SIZE=14, MASK_SHAPE=[56, 56], USE_GT_ROIS=True, **spellings)
    with tf.device("/cpu:0"):
        model = modellib.MaskRCNN("training", config, tmp_path)
    model.train(Crowded(), None, 0.001, 1, "mrcnn_mask")
    assert type(model.keras_model.optimizer).__name__ == "Adam"
    assert model.keras_model.get_layer("mrcnn_mask").output.shape[2:4] == (56, 56)
    assert 0.3 < model.keras_model.history.history["mrcnn_mask_loss"][0] < 1.5
