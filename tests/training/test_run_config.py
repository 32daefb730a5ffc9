"""Reading and writing config.yaml."""

import numpy as np
import pytest
import yaml

import mrcnn
from mrcnn.training.recipe import DEFAULTS, Recipe
from mrcnn.training.run_config import completed, read_config, write_config
from mrcnn.training.run_record import RunRecord

RECIPE = Recipe(defaults=DEFAULTS)


def written(folder, text):
    (folder / "config.yaml").write_bytes(text.encode())
    return folder / "config.yaml"


def test_a_file_from_notepad_is_read_as_it_looks(tmp_path):
    text = (
        "\ufeffdata: photos\r\nweights: timm/x\r\nlayers: 3+\r\nNAME: no\r\nLEARNING_RATE: 1e-4\r\nTRAIN_BN: null\r\n"
    )
    want = {"data": str(tmp_path / "photos"), "weights": "timm/x", "layers": "3+"}
    assert read_config(written(tmp_path, text)) == want | {"NAME": "no", "LEARNING_RATE": 0.0001, "TRAIN_BN": None}


def test_dates_stay_text_and_leading_zeros_are_not_octal_and_none_is_null(tmp_path):
    found = read_config(written(tmp_path, "data: 2024-01-02\nepochs: 010\nKEEP_CHECKPOINTS: None"))
    assert found == {"data": str(tmp_path / "2024-01-02"), "epochs": 10, "KEEP_CHECKPOINTS": None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "Did you mean epochs"),
        ("learning_rate: 0.1", "Did you mean LEARNING_RATE"),
        ("epochs: 3\nsize: 64\nepochs: 4", 'line 3: found duplicate key "epochs"'),
        ("LOSS_WEIGHTS: {rpn_bbox_loss: 1, rpn_bbox_loss: 2}", "duplicate key"),
        ("epochs: many", "epochs is 'many'"),
        ("epochs: 0", "epochs is 0"),
        ("USE_MASKS: no", "Expected True or False"),
        ("LEARNING_RATE: true", "Expected a number"),
        ("epochs: !!int many", "not YAML that can be read"),
        ("data: !!python/object/apply:os.getcwd []", "line 1"),
        ("MASK_SHAPE: &a [28, 28]\nMINI_MASK_SHAPE: *a", "aliases"),
        ("size: [64", "line 1"),
        ("", "holds no arguments"),
        ("epochs: 3", "no data to train on"),
        ("from_python: [data, BACKBONE]", "was given data, BACKBONE from Python"),
    ],
)
def test_a_bad_file_is_refused_before_a_run_begins(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        mrcnn.train(config=written(tmp_path, text), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_argument_overrides_the_setting_that_stands_for_it(tmp_path):
    file = written(tmp_path, "epochs: 3\nsize: 64\nSEED: 5\nGPU_COUNT: 2\nOPTIMIZER: sgd\nfrom_python: [callbacks]")
    with pytest.warns(UserWarning, match="had callbacks"):
        got = completed({"epochs": 4, "seed": 0, "replicas": 1}, file)
    assert got == {"epochs": 4, "size": 64, "seed": 0, "replicas": 1, "OPTIMIZER": "sgd"}


@pytest.mark.parametrize("name", ["no", "1e3", "2024", "089", "2024-01-02", "None", "é: #x"])
def test_what_is_written_comes_back_here_and_in_pyyaml(tmp_path, name):
    settings = {"NAME": name, "LEARNING_RATE": 1e-5, "EXTRA_HEADS": [{"name": "on", "width": 3}], "TRAIN_BN": None}
    record = RunRecord(recipe=RECIPE, size=64, layers="3+", epochs=2, batch_size=6)
    record.add_settings(settings | {"MEAN_PIXEL": np.ones(3), "BACKBONE": len})
    write_config(
        tmp_path / "config.yaml", record, {"data": tmp_path / "a b", "replicas": 2, "device": None, "augmentation": []}
    )
    want = {"data": str(tmp_path / "a b"), "size": 64, "epochs": 2, "layers": "3+", "seed": 0, "replicas": 2}
    want |= {"augmentation": [], "from_python": ["BACKBONE"], "IMAGES_PER_GPU": 3, "MEAN_PIXEL": [1, 1, 1], **settings}
    np.testing.assert_equal(read_config(tmp_path / "config.yaml"), want)
    assert yaml.safe_load((tmp_path / "config.yaml").read_bytes()) == want


def test_several_datasets_and_how_to_read_them_are_kept(tmp_path):
    record = RunRecord(
        recipe=RECIPE, size=None, layers="3+", epochs=2, batch_size=1, masks="_gt", run_order="rows", stack="images"
    )
    write_config(
        tmp_path / "config.yaml",
        record,
        {"data": [tmp_path / "a", tmp_path / "b"], "replicas": 1, "device": None, "augmentation": None},
    )
    found = read_config(tmp_path / "config.yaml")
    assert found["data"] == [str(tmp_path / "a"), str(tmp_path / "b")]
    assert (found["masks"], found["run_order"], found["stack"], "from_python" in found) == (
        "_gt",
        "rows",
        "images",
        False,
    )
    assert read_config(written(tmp_path, "data: [a, b.zip]"))["data"] == [str(tmp_path / "a"), str(tmp_path / "b.zip")]
