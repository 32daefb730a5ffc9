"""Fine-tuning a trained model on other classes. TRAINED knows square, circle and triangle, in that order."""

import copy
import json
import pickle
import runpy

import numpy as np
import pytest

import mrcnn
from mrcnn import datasets
from mrcnn.datasets.annotated import draws_on_demand
from mrcnn.datasets.dataset import known_first
from mrcnn.datasets.splits.stored import subset
from mrcnn.loader.contract import read_instances
from mrcnn.model import DatasetError, MaskRCNN
from mrcnn.network.variables import flat_variables, read_variable
from mrcnn.training.folder import RunFolder
from mrcnn.training.recipe import DEFAULTS, Recipe, RunData
from mrcnn.training.renumbering import with_class_order
from mrcnn.training.run_record import RunRecord
from mrcnn.training.train import make_trainer
from mrcnn.weights.classes import carry_over_classes
from mrcnn.weights.h5 import read_h5, write_h5
from mrcnn.weights.stored import StoredWeights, in_groups
from tests.datasets import exports
from tests.support import ROOT, TRAINED, Data, tiny_config, weights_in

KNOWN = ["BG", "square", "circle", "triangle"]
SMALL = {"DEVICE": "cpu", "DATA_WORKERS": 0, "TRAIN_ROIS_PER_IMAGE": 16}
BY_CLASS = {"mrcnn_class_logits": 1, "mrcnn_bbox_fc": 4, "mrcnn_mask": 1}


class Named(Data):
    """The shapes under other class ids. A shape that `names` lacks is not labelled."""

    def __init__(self, names, count=4):
        super().__init__(count)
        del self.class_info[1:]
        for class_id, name in enumerate(names, 1):
            self.add_class("shapes", class_id, name)
        self.prepare()

    def load_mask(self, image_id):
        masks, class_ids = super().load_mask(image_id)
        own = {name.lower(): class_id for class_id, name in enumerate(self.class_names)}
        class_ids = np.array([own.get(KNOWN[class_id], 0) for class_id in class_ids])
        return masks[..., class_ids > 0], class_ids[class_ids > 0]


def started(folder, weights, data):
    """Return the network and the training set of a run before its first step."""
    recipe, validation = Recipe(defaults=DEFAULTS), subset(Named(data.class_names[1:], 9), [8])
    record = RunRecord(weights=str(weights), size=64, layers="all", epochs=1, batch_size=1, recipe=recipe)
    splits = RunData(data, validation, validation)
    return make_trainer(
        RunFolder(str(folder), "train"), None, record, splits, {"GPU_COUNT": 1, **SMALL}
    ).model, splits.train


def weights_of(model):
    return {key: read_variable(variable) for key, variable in flat_variables(model).items()}


def labels(dataset):
    return [[dataset.class_names[x] for x in dataset.load_mask(image_id)[1]] for image_id in dataset.image_ids]


def assert_same_detections(before, after):
    """Those of the known classes, with the settings of `before`."""
    found = []
    for path in (before, after):
        settings = {name: value for name, value in read_h5(before).config.items() if name.startswith(("POST", "PRE_"))}
        settings |= {"DETECTION_MIN_CONFIDENCE": 0.2, "DETECTION_NMS_THRESHOLD": 0.3, "DETECTION_CLASSES": "every"}
        settings |= {"DETECTION_MAX_INSTANCES": 20, "DEVICE": "cpu"}
        found.append(MaskRCNN.from_checkpoint(path, **settings).detect([Data().load_image(x) for x in range(6)]))
    assert len({class_id for each in found[0] for class_id in each["class_ids"]}) > 1
    for want, got in zip(*found, strict=True):
        for key in ("class_ids", "rois", "masks"):
            np.testing.assert_array_equal(got[key], want[key])
        np.testing.assert_allclose(got["scores"], want["scores"], atol=1e-5)


@pytest.mark.parametrize(
    ("known", "data", "want"),
    [
        ("cat dog", "bird dog ant cat", "cat dog bird ant"),
        ("ant bee cat dog", "fox dog bee", "bee dog fox"),
        ("Dog CAT", "cat dog", "dog cat"),
        ("dog cat", "Cat cat dog", "dog cat Cat"),
        ("CAT dog", "Cat cat dog", "dog Cat cat"),
        ("cat dog cat", "dog cat cat", "cat dog cat"),
        ("cat dog", "nut bolt", "nut bolt"),
        ("BG cat", "cat ant BG", "BG cat ant"),
    ],
)
def test_known_classes_come_first_in_their_own_order(known, data, want):
    assert known_first(["BG", *data.split()], ["background", *known.split()]) == ["BG", *want.split()]


def test_before_the_first_step_the_known_classes_are_detected_as_they_were(tmp_path, capsys):
    data = Named(["arrow", "triangle", "Circle", "star", "square"])
    model, training = started(tmp_path, TRAINED, data)
    assert training.class_names == ["BG", "square", "Circle", "triangle", "arrow", "star"]
    assert labels(training) == labels(data)
    printed = capsys.readouterr().out
    assert "weights (3): 1 square, 2 Circle (was circle), 3 triangle\n  new (2): 4 arrow, 5 star\n" in printed
    model.save_weights(tmp_path / "start.h5")
    assert_same_detections(TRAINED, tmp_path / "start.h5")


def test_classes_that_the_data_lacks_are_dropped_and_the_others_keep_their_outputs(tmp_path, capsys):
    model, training = started(tmp_path, TRAINED, Named(["arrow", "triangle"], 8))
    assert training.class_names == ["BG", "triangle", "arrow"]
    printed = capsys.readouterr().out
    assert "1 triangle (was 3)" in printed
    assert "lacks them (2): square, circle" in printed
    before, after = weights_in(TRAINED), weights_of(model)
    for key, each in ((f"{layer}/{role}", n) for layer, n in BY_CLASS.items() for role in ("kernel", "bias")):
        np.testing.assert_array_equal(after[key][..., each : 2 * each], before[key][..., 3 * each :])


@pytest.mark.parametrize(("names", "cause"), [(None, "has no class names"), (["BG", *"abc"], "none of the classes")])
def test_without_a_name_in_common_the_outputs_start_afresh(tmp_path, capsys, names, cause):
    stored = read_h5(TRAINED)
    stored.class_names = names
    write_h5(tmp_path / "other.h5", stored)
    model, training = started(tmp_path, tmp_path / "other.h5", data := Named(["triangle", "circle", "square"]))
    assert training is data
    assert cause in capsys.readouterr().out
    before, after = weights_in(TRAINED), weights_of(model)
    assert {key.split("/")[0] for key in before if not np.array_equal(before[key], after[key])} == set(BY_CLASS)


def test_a_file_gets_names_as_the_message_says(tmp_path):
    stored = read_h5(TRAINED)
    stored.class_names = None
    write_h5(tmp_path / "bare.h5", stored)
    model = mrcnn.load(tmp_path / "bare.h5", class_names=KNOWN[1:], DEVICE="cpu")
    model.mask_rcnn.keras_model.save_weights(tmp_path / "named.h5")
    assert read_h5(tmp_path / "named.h5").class_names == KNOWN


@pytest.mark.full
def test_every_stage_of_a_cascade_keeps_its_classes(tmp_path):
    runpy.run_path(ROOT / "samples/extending/cascade.py")
    stored = read_h5(TRAINED)
    stored.config["BOX_STAGE"] = {"name": "cascade", "later_ious": [0.6]}
    first = {key: x for key, x in weights_in(TRAINED).items() if key.startswith(("mrcnn_class", "mrcnn_bbox"))}
    stored.groups |= in_groups({key.replace("mrcnn", "mrcnn_stage2"): x for key, x in first.items()})
    write_h5(tmp_path / "cascade.h5", stored)
    model, _ = started(tmp_path, tmp_path / "cascade.h5", Named(["arrow", "triangle", "circle", "square"]))
    model.save_weights(tmp_path / "start.h5")
    assert_same_detections(tmp_path / "cascade.h5", tmp_path / "start.h5")


def test_a_layer_whose_classes_are_not_on_its_last_axis_starts_afresh():
    def arrays(fill):
        return {
            "mrcnn_class_logits": {"kernel": np.full((2, 3), fill), "bias": np.arange(3.0) * fill},
            "mrcnn_table": {"embeddings": np.full((3, 6), fill)},
            "mrcnn_no_background": {"kernel": np.full((2, 2), fill)},
        }

    groups = in_groups({f"{name}/{role}": x for name, own in arrays(1.0).items() for role, x in own.items()})
    stored = StoredWeights("file", groups, class_names=["BG", "a", "b"])
    carried, restarted = carry_over_classes(stored, ["BG", "b", "a"], 3, arrays(0.0))
    assert restarted == ["mrcnn_table", "mrcnn_no_background"]
    biases = (each.groups["mrcnn_class_logits"]["mrcnn_class_logits/bias"].tolist() for each in (stored, carried))
    assert list(biases) == [[0, 1, 2], [0, 2, 1]]


def test_a_dataset_from_files_is_renumbered_in_a_copy_with_its_crowds(tmp_path):
    exports.write_photos(tmp_path, photos := exports.scenes(0))
    document = exports.coco_document(photos)
    document["annotations"][0]["iscrowd"] = 1
    data = datasets.load(exports.write(tmp_path / "labels.json", document))
    before = [data.load_mask(image_id)[1].tolist() for image_id in data.image_ids]
    result = with_class_order(data, ["BG", "écrou", "washer", "bolt"])
    assert before[0][0] == -1
    for image_id, class_ids in enumerate(before):
        assert result.load_mask(image_id)[1].tolist() == [{1: 3, -1: -3, 2: 1}[x] for x in class_ids]
        assert data.load_mask(image_id)[1].tolist() == class_ids
    assert (data.class_names, result.source_class_ids["coco"]) == (["BG", "bolt", "écrou"], [0, 1, 3])
    assert draws_on_demand(result)


def test_a_renumbered_dataset_keeps_its_points_and_its_mistakes_and_reaches_a_worker():
    data = datasets.ShapeCorners(range(3), 64)
    result = pickle.loads(pickle.dumps(with_class_order(data, ["BG", "triangle", "square", "circle"])))
    assert labels(result) == labels(data)
    np.testing.assert_array_equal(result.load_keypoints(2), data.load_keypoints(2))
    result.whole.load_mask = lambda _: (np.ones((64, 64, 2), bool), [1, 9])
    with pytest.raises(DatasetError, match="class id 9"):
        read_instances(result, tiny_config(), 0, (64, 64, 3))


@pytest.mark.full
def test_such_a_run_is_scored_and_resumed_under_the_models_ids(tmp_path):
    """The rate is too low to change anything, so a wrong id would show in the losses and the scores."""
    data = Named(["arrow", "triangle", "circle", "square"], 10)
    untouched = copy.deepcopy(vars(data))
    options = {"size": 64, "layers": "mrcnn_class_logits", "LEARNING_RATE": 1e-9, "augmentation": [], **SMALL}
    run = mrcnn.train(data, weights=TRAINED, epochs=1, out=tmp_path, **options)
    np.testing.assert_equal(vars(data), untouched)
    assert read_h5(run.best).class_names == [*KNOWN, "arrow"]
    assert run.metrics.box["AP50"] > 0.5
    assert read_h5(run.last).config["DETECTION_MIN_CONFIDENCE"] == run.metrics.best_f1.threshold
    split = json.loads((run.folder / "run.json").read_text())["split"]

    with pytest.raises(ValueError, match="has the classes"):
        mrcnn.train(Named(["star", *KNOWN[1:]], 10), out=tmp_path, resume=True, epochs=2, **options)
    reordered = Named(["circle", "square", "arrow", "triangle"], 10)
    resumed = mrcnn.train(reordered, out=tmp_path, resume=True, epochs=2, **options)
    assert (resumed.folder, read_h5(resumed.last).class_names) == (run.folder, [*KNOWN, "arrow"])
    assert json.loads((run.folder / "run.json").read_text())["split"] == split
    assert read_h5(resumed.last).config["DETECTION_MIN_CONFIDENCE"] == resumed.metrics.best_f1.threshold
    first, second = json.loads((run.folder / "history.json").read_text())["epochs"]
    assert second["val_mrcnn_class_loss"] == pytest.approx(first["val_mrcnn_class_loss"], rel=1e-3)

    model = mrcnn.load(resumed.last, DEVICE="cpu")
    got, want = mrcnn.evaluate(model, data), mrcnn.evaluate(model, Data(10))
    assert got.classes == want.classes
    assert got.box["AP50"] > 0.5
