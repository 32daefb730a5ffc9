import numpy as np
import pytest

from mrcnn.config import SETTING_NAMES, Config, check_settings, validate
from tests import settings_page
from tests.support import run_python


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
        ("EXTRA_HEADS", "colour", "a list"),
        ("USE_MINI_MASK", "False", "True or False"),
        ("BBOX_STD_DEV", [0.1, 0.2], "four numbers"),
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


def test_the_settings_page_is_current():
    page = settings_page.PAGE.read_text(encoding="utf-8")
    assert page == settings_page.current_page(), "Rewrite docs/settings.md with: python -m tests.settings_page"
    assert [name for name in SETTING_NAMES if f"`{name}`" not in page] == []


def test_checking_changes_nothing_and_building_reads_the_usual_spellings():
    config = config_with(OPTIMIZER="ADAM", DEVICE="/gpu:0", POOL_SIZE=7.0)
    check_settings(config)
    assert vars(config) == {}
    validate(config)
    assert repr([config.OPTIMIZER, config.DEVICE, config.POOL_SIZE]) == "['adam', 'auto', 7]"


def test_a_refused_config_is_left_as_it_was():
    config = config_with(OPTIMIZER="ADAM", MASK_SHAPE=[30, 30])
    with pytest.raises(ValueError, match="MASK_SHAPE"):
        validate(config)
    assert vars(config) == {}


@pytest.mark.parametrize(
    "part", ["", None, print, {"width": 3}, {"name": 3}, *({"name": "x", "y": y} for y in (print, {1}, np.nan, {1: 2}))]
)
def test_a_part_is_a_name_or_a_dict_that_json_can_hold(part):
    for settings in ({"BOX_STAGE": part}, {"EXTRA_HEADS": ["colour", part]}):
        with pytest.raises(ValueError, match=f"{next(iter(settings))}.*JSON"):
            validate(config_with(**settings))


def test_only_other_parts_allow_other_losses():
    validate(config_with(EXTRA_HEADS=[{"name": "colour", "of": ("red", None)}], LOSS_WEIGHTS={"colour_loss": 2}))
    with pytest.raises(ValueError, match="LOSS_WEIGHTS"):
        validate(config_with(EXTRA_HEADS=[], NECK={"name": "fpn"}, LOSS_WEIGHTS={"colour_loss": 2}))


def test_data_modules_and_the_command_start_without_tensorflow():
    modules = "mrcnn.utils, mrcnn.visualize, mrcnn.cli, mrcnn.loader.loader"
    assert run_python("-c", f"import sys, {modules}; print('tensorflow' in sys.modules)").split()[-1] == "False"
