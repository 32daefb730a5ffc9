"""A config that comes from a file is checked before anything is built."""

import dataclasses
import json
import math
import shutil

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mrcnn.config import SETTINGS, CocoKeypointConfig, Config, validate
from mrcnn.weights.h5 import read_h5
from mrcnn.weights.stored_config import config_from_json, config_of, config_to_json
from tests.support import TRAINED

STORED = read_h5(TRAINED)


def opened(changes, **overrides):
    config = json.loads(json.dumps(STORED.config | changes))
    return config_of(dataclasses.replace(STORED, source="a.h5", config=config), overrides)


@pytest.mark.parametrize(
    "changes",
    [
        {"NUM_CLASSES": 10**9},
        {"NUM_CLASSES": "4"},
        {"NUM_CLASSES": {"function": "count"}},
        {"IMAGE_MAX_DIM": 2**20},
        {"IMAGE_MIN_SCALE": 1e6, "IMAGE_RESIZE_MODE": "pad64"},
        {"KEYPOINT_HEAD_DEPTH": 10**6},
        {"RPN_ANCHOR_RATIOS": [1] * 100_000},
        {"KEYPOINT_NAMES": ["a"] * 600_000},
        {"NECK": {"name": "x", "y": json.loads("[" * 200 + "]" * 200)}},
        {"MEAN_PIXEL": [1, math.nan, 3]},
        {"MEAN_PIXEL": [1, [2, 3]]},
        {"LEARNING_RATE": math.nan},
        {"CONVENTIONS": {"roi_samples": 10**6}},
        {"CONVENTIONS": {"padding_colour": 3}},
        # Each is believable alone.
        {"POST_NMS_ROIS_INFERENCE": 900_000, "CONVENTIONS": {"roi_samples": 8}},
        {"IMAGES_PER_GPU": 1000, "IMAGE_MAX_DIM": 8192},
        # The weights say otherwise.
        {"NUM_CLASSES": 5},
        {"IMAGE_CHANNEL_COUNT": 1, "MEAN_PIXEL": [100]},
        {"FPN_CLASSIF_FC_LAYERS_SIZE": 30_000},
        {"RPN_ANCHOR_RATIOS": [1]},
        {"MASK_SHAPE": [56, 56]},
        {"NUM_KEYPOINTS": 17},
    ],
    ids=lambda changes: "+".join(changes),
)
def test_an_absurd_setting_is_refused_by_file_and_name(changes):
    with pytest.raises(ValueError, match=rf"a\.h5.*{next(iter(changes))}") as caught:
        opened(changes)
    assert len(str(caught.value)) < 700


def test_a_setting_that_the_caller_gives_is_not_held_to_the_limits():
    assert opened({"NUM_CLASSES": "many"}, NUM_CLASSES=4).NUM_CLASSES == 4
    assert opened({"DETECTION_MAX_INSTANCES": 2 * 10**6}, DETECTION_MAX_INSTANCES=2 * 10**6)


@pytest.mark.parametrize(
    "values",
    [
        {"NUM_CLASSES": 21_000, "IMAGES_PER_GPU": 16, "DETECTION_MAX_INSTANCES": 3000, "MAX_GT_INSTANCES": 10**6},
        {"IMAGE_MAX_DIM": 8192, "IMAGE_MIN_DIM": 10**6, "POST_NMS_ROIS_INFERENCE": 50_000, "PRE_NMS_LIMIT": 10**9},
        {"IMAGE_RESIZE_MODE": "fit", "IMAGE_MAX_DIM": 10**6, "IMAGE_MIN_DIM": 819.2, "CONVENTIONS": "torchvision"},
        {"IMAGE_RESIZE_MODE": "none", "IMAGE_MAX_DIM": None, "IMAGE_MIN_DIM": None, "IMAGE_MIN_SCALE": None},
        {"STEPS_PER_EPOCH": 61 / 2, "VALIDATION_STEPS": None, "LR_DECAY_STEPS": [80.5], "SEED": 2**100},
        {"GRADIENT_CLIP_NORM": math.inf, "DATA_TIMEOUT": math.inf, "LEARNING_RATE": "1e-3", "OPTIMIZER": "ADAM"},
        {"USE_MINI_MASK": 0, "MINI_MASK_SHAPE": None, "DETECTION_MIN_CONFIDENCE": None, "POOL_SIZE": 7.0},
        {"IMAGE_CHANNEL_COUNT": 224, "MEAN_PIXEL": 30_000.0, "RPN_ANCHOR_SCALES": 2 ** np.arange(3, 8)},
        {name: value for name, value in vars(CocoKeypointConfig).items() if name.isupper()},
        {"MASK_HEAD": {"name": "dice", "function": "soft"}, "LOSS_WEIGHTS": {"dice_loss": 2}},
    ],
)
def test_large_and_loosely_written_configs_come_back(values):
    stored = json.loads(json.dumps(config_to_json(type("Mine", (Config,), values)())))
    assert config_to_json(config_from_json(stored, {}, "a.h5")) == stored


NUMBERS = st.integers(-3, 70) | st.floats() | st.sampled_from([10**power for power in (3, 5, 7, 10, 30, 400)])
WORDS = st.sampled_from(
    ["", "x", "name", "function", "fit", "pad64", "roi_samples", "padding_colour", "max_log_growth"]
)
JSON = st.recursive(
    st.none() | st.booleans() | NUMBERS | WORDS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=5,
)


@pytest.mark.parametrize("name", SETTINGS)
@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(value=JSON)
def test_any_stored_value_is_refused_by_name_or_gives_a_model_of_the_files_size(name, value):
    try:
        config = opened({name: value})
    except ValueError as error:
        message = str(error)
    else:
        validate(config)
        assert (config.NUM_CLASSES, config.POOL_SIZE, config.TOP_DOWN_PYRAMID_SIZE) == (4, 7, 16)
        assert config.IMAGE_MAX_DIM * config.IMAGES_PER_GPU < 10**7
        assert max(config.POST_NMS_ROIS_INFERENCE, config.DETECTION_MAX_INSTANCES) < 10**7
        assert "NaN" not in json.dumps(config_to_json(config))
        return
    assert "a.h5" in message
    assert name in message


@pytest.mark.parametrize(
    ("attribute", "text"),
    [
        *(("mrcnn_config", text) for text in ("[1]", '"x"', "{", "[" * 100_000, 7)),
        ("mrcnn_class_names", '"cat"'),
        ("mrcnn_backbone", "[]"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_metadata_of_another_form_is_damage(tmp_path, attribute, text):
    with h5py.File(shutil.copyfile(TRAINED, tmp_path / "a.h5"), "r+") as file:
        file.attrs[attribute] = text
    with pytest.raises(ValueError, match=r"a\.h5 is damaged"):
        read_h5(tmp_path / "a.h5")
