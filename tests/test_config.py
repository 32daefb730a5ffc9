import numpy as np
import pytest

from mrcnn.config import SETTING_NAMES, Config, validate
from tests.support import ROOT, run_python


def config_with(**settings):
    return type("Mine", (Config,), settings)()


def test_derived_values_follow_until_set_by_hand():
    config = Config()
    config.GPU_COUNT, config.NUM_CLASSES, config.IMAGE_MAX_DIM = 3, 5, 512
    assert (config.BATCH_SIZE, config.IMAGE_META_SIZE, config.IMAGE_SHAPE.tolist()) == (6, 17, [512, 512, 3])
    config.BATCH_SIZE, config.IMAGES_PER_GPU = 1, 4
    assert config.BATCH_SIZE == 1
    config.__init__()
    assert config.BATCH_SIZE == 12


def test_a_derived_value_in_a_class_body_is_overwritten_as_in_matterport():
    class Training(Config):
        BATCH_SIZE = 8

    class Inference(Training):
        IMAGES_PER_GPU = 1

    assert (Inference().BATCH_SIZE, Inference.BATCH_SIZE) == (1, 8)


def test_the_environment_sets_only_the_default_device(monkeypatch):
    assert Config().DEVICE == "auto"
    monkeypatch.setenv("MRCNN_DEVICE", "cpu")
    assert (Config().DEVICE, config_with(DEVICE="auto").DEVICE) == ("cpu", "auto")


@pytest.mark.parametrize("channels", [1, 2, 3, 5])
def test_the_default_mean_has_one_value_a_channel(channels):
    assert np.shape(config_with(IMAGE_CHANNEL_COUNT=channels).MEAN_PIXEL) == (channels,)


@pytest.mark.parametrize(
    ("name", "value", "fix"),
    [
        ("IMAGE_MAX_DIM", 500, "multiple of 64, such as 512"),
        ("DEVICE", "gpu", "'auto', 'cpu'"),
        ("IMAGES_PER_GPU", 1.5, "whole number"),
        ("MASK_SHAPE", [30, 30], "56, 56"),
        ("MEAN_PIXEL", [1, 2], "3 channels"),
        ("LOSS_WEIGHTS", {"mask_loss": 2}, "mrcnn_mask_loss"),
        ("RPN_ANCHOR_SCALES", (8, 16, 32, 64, 128, 256), "one to five"),
        ("KEEP_CHECKPOINTS", 0, "1 or more"),
        ("DETECTION_MIN_CONFIDENCE", 70, "0 to 1"),
    ],
)
def test_a_setting_that_cannot_work_is_named_with_its_fix(name, value, fix):
    with pytest.raises(ValueError, match=f"{name}.*{fix}"):
        validate(config_with(**{name: value}))


@pytest.mark.filterwarnings("error")
def test_a_misspelt_setting_warns_and_a_users_own_does_not():
    validate(config_with(EPOCHS=3, IMAGE_DIR="x", CLASS_NAMES=["a"], VAL_IMAGES=9))
    with pytest.warns(UserWarning, match="IMAGES_PER_GPUS.*Did you mean IMAGES_PER_GPU"):
        validate(config_with(IMAGES_PER_GPUS=1))


def test_display_lists_settings_and_derived_values(capsys):
    config_with(EPOCHS=3).display()
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["BATCH_SIZE", "2"] in lines
    assert ["EPOCHS", "3"] in lines


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "settings.md").read_text()
    assert [name for name in SETTING_NAMES if f"`{name}`" not in page] == []


def test_data_modules_and_the_command_start_without_tensorflow():
    modules = "mrcnn.utils, mrcnn.visualize, mrcnn.cli, mrcnn.pipeline.loader"
    assert run_python("-c", f"import sys, {modules}; print('tensorflow' in sys.modules)").split()[-1] == "False"
