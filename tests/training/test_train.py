import json
import re
from pathlib import Path
from types import SimpleNamespace

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

from mrcnn.config import LOSS_NAMES
from mrcnn.model import DatasetError, MaskRCNN
from tests.inference.test_detect import IMAGES, assert_same_detections
from tests.support import SHARED, Data, tiny_config, weights_in, weights_of


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two epochs of the heads on two replicas, with loader processes."""
    config = tiny_config(GPU_COUNT=2, DATA_WORKERS=2, WEIGHT_DECAY=0.5, PASSWORD="secret")
    model, traces, on_disk = MaskRCNN("training", config, tmp_path_factory.mktemp("logs {x}")), [], []
    network, start = model.network, weights_of(model)
    compute = network.losses
    network.losses = lambda batch, training: traces.append(training) or compute(batch, training)
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: on_disk.append(Path(model.find_last()).name))
    model.train(Data(), Data(), 0.01, 2, "heads", custom_callbacks=[watch])
    return SimpleNamespace(model=model, start=start, traces=traces, on_disk=on_disk)


def test_only_the_chosen_layers_move(run):
    moved = {key for key, value in weights_of(run.model).items() if (value != run.start[key]).any()}
    assert all(re.match("mrcnn|rpn|fpn", key) and "moving" not in key for key in moved)
    assert {"fpn_p2/kernel", "rpn_conv_shared/bias", "mrcnn_class_bn1/gamma", "mrcnn_mask/kernel"} <= moved


def test_each_step_is_traced_once_for_all_replicas(run):
    assert sorted(run.traces) == [False, True]


def test_checkpoints_have_matterports_names_and_precede_the_callbacks(run):
    assert run.on_disk == ["mask_rcnn_tiny_0001.h5", "mask_rcnn_tiny_0002.h5"]
    assert re.fullmatch(r"tiny\d{8}T\d{4}", Path(run.model.log_dir).name)
    assert sorted(path.name for path in Path(run.model.log_dir).glob("mask_rcnn*")) == run.on_disk


def test_the_total_loss_is_its_parts_and_weight_decay(run):
    history, weights = run.model.keras_model.history.history, weights_of(run.model)
    decayed = [x for key, x in weights.items() if re.fullmatch("(mrcnn|rpn|fpn).*/(kernel|bias)", key)]
    parts = sum(history[f"val_{name}"][-1] for name in LOSS_NAMES)
    assert history["val_loss"][-1] - parts == pytest.approx(0.5 * sum(np.mean(x**2) for x in decayed), rel=1e-3)


def test_tensorboard_gets_every_loss(run):
    def tags(folder):
        files = [str(path) for path in Path(run.model.log_dir, folder).glob("events*")]
        events = [tf.compat.v1.Event.FromString(record.numpy()) for record in tf.data.TFRecordDataset(files)]
        return {value.tag for event in events for value in event.summary.value}

    assert {f"epoch_{name}" for name in LOSS_NAMES} <= tags("train") & tags("validation")


def test_a_checkpoint_needs_nothing_else(run):
    path = run.model.find_last()
    restored, built = MaskRCNN.from_checkpoint(path), MaskRCNN("inference", tiny_config(), None)
    built.load_weights(path, by_name=True)
    assert restored.class_names == ["BG", "square", "circle", "triangle"]
    assert (restored.config.GPU_COUNT, restored.find_last()) == (1, path)
    np.testing.assert_equal(weights_of(restored), weights_of(run.model))
    # So early, everything is background.
    for model in (restored, built):
        model.keras_model.get_layer("mrcnn_class_logits").bias.assign([-9, 0, 0, 0])
    assert_same_detections(restored.detect(IMAGES[:2]), built.detect(IMAGES[:2]))
    with h5py.File(path) as file:
        assert file.attrs["mrcnn_format_version"] == 2
        assert "PASSWORD" not in json.loads(file.attrs["mrcnn_config"])


def test_a_function_as_backbone_must_be_passed_again(tmp_path):
    from mrcnn.network.backbones.resnet import tiny_graph

    def my_backbone(image, stage5, train_bn):
        return tiny_graph(image, train_bn)

    model = MaskRCNN("inference", tiny_config(BACKBONE=staticmethod(my_backbone)), None)
    model.keras_model.save_weights(tmp_path / "a.h5")
    with pytest.raises(ValueError, match="BACKBONE=my_backbone"):
        MaskRCNN.from_checkpoint(tmp_path / "a.h5")
    restored = MaskRCNN.from_checkpoint(tmp_path / "a.h5", BACKBONE=my_backbone, SEED=9)
    np.testing.assert_equal(weights_of(restored), weights_of(model))


def test_a_failed_load_changes_nothing(run):
    model = MaskRCNN("inference", tiny_config(NUM_CLASSES=2, SEED=5), None)
    before = weights_of(model)
    with pytest.raises(ValueError, match="exclude="):
        model.load_weights(run.model.find_last())
    np.testing.assert_equal(weights_of(model), before)


def test_epochs_count_from_the_start(run):
    with pytest.warns(UserWarning, match="counts from the start.*epochs=3"):
        run.model.train(Data(), Data(), 0.01, 1, "heads")


def test_mistakes_are_refused_before_the_first_step(tmp_path):
    model = MaskRCNN("training", tiny_config(), tmp_path)
    with pytest.raises(ValueError, match="matches no layer"):
        model.train(Data(), Data(), 0.01, 1, "head")
    with pytest.raises(DatasetError, match="validation set gave no object"):
        model.train(Data(), Data(2, {0: "empty", 1: "empty"}), 0.01, 1, "all")
    assert list(tmp_path.iterdir()) == []


def test_the_progress_line_has_losses_speed_and_data_wait(tmp_path, capsys):
    config = tiny_config(TRAIN_ON_EMPTY_IMAGES=True, KEEP_CHECKPOINTS=2, USE_RPN_ROIS=False)
    model = MaskRCNN("training", config, tmp_path)
    model.train(Data(2, {0: "empty", 1: "empty"}), None, 0.01, 3, "mrcnn_.*")
    line = r"2/2 .* images/s, data wait \d+%, loss \S+ rpn_class \S+ rpn_bbox 0.000 class \S+ bbox 0.000 mask 0.000"
    assert re.search(line, capsys.readouterr().out)
    losses = model.keras_model.history.history["mrcnn_class_loss"]
    assert 0 < losses[-1] < losses[0]
    assert sorted(path.name[-7:] for path in tmp_path.glob("*/mask_rcnn*")) == ["0002.h5", "0003.h5"]


def test_settings_changed_after_building_reach_training_or_are_reported(tmp_path):
    changes = {"USE_MINI_MASK": False, "MEAN_PIXEL": np.zeros(3), "STEPS_PER_EPOCH": 1}
    early, late = (MaskRCNN("training", tiny_config(**settings), tmp_path) for settings in (changes, {}))
    vars(late.config).update(changes, TRAIN_BN=None)
    early.train(Data(), None, 0.01, 1, "mrcnn_mask")
    with pytest.warns(UserWarning, match="TRAIN_BN was False when the model was built"):
        late.train(Data(), None, 0.01, 1, "mrcnn_mask")
    assert late.keras_model.history.history == early.keras_model.history.history
    stored = MaskRCNN.from_checkpoint(late.checkpoint_for(1)).config
    assert (stored.TRAIN_BN, stored.USE_MINI_MASK) == (False, False)


@pytest.mark.shared
@pytest.mark.parametrize("backbone", ["resnet50", "resnet101"])
def test_saved_files_have_the_layout_of_matterports(tmp_path, backbone):
    from mrcnn.config import Config

    config = type("Coco", (Config,), {"NUM_CLASSES": 81, "BACKBONE": backbone})()
    MaskRCNN("inference", config, None).keras_model.save_weights(tmp_path / "a.h5")
    layout = json.loads((SHARED / "reference" / "layouts.json").read_text())[backbone]
    with h5py.File(tmp_path / "a.h5") as file:
        groups = [file[name] for name in file.attrs["layer_names"]]
        got = {g.name[1:]: [[n.decode(), list(g[n].shape)] for n in g.attrs["weight_names"]] for g in groups}
    assert got == {layer: weights for layer, weights in layout if weights}
    assert len(weights_in(tmp_path / "a.h5")) == sum(len(weights) for _, weights in layout)
