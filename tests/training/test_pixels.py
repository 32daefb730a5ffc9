"""The channels and the intensity scaling that `mrcnn.train` takes from the data."""

import cv2
import numpy as np
import pytest
import tifffile

import mrcnn
from mrcnn import datasets
from mrcnn.config import RGB_MEAN
from mrcnn.loader.contract import conform_image
from mrcnn.loader.example import ExampleSource
from mrcnn.training import recipe
from mrcnn.weights.h5 import read_h5
from tests.support import TRAINED, Data, tiny_config

WHOLE = {"percentiles": [0.1, 99.9]}
PER_CHANNEL = {"percentiles": [0.1, 99.9], "per_channel": True}


class Changed(Data):
    def __init__(self, change, count=4):
        super().__init__(count)
        self.change, self.reads = change, 0

    def load_image(self, image_id):
        self.reads += 1
        return self.change(super().load_image(image_id))


def deep(image):
    return image.astype(np.uint16) * 9 + 100


def stains(count):
    return lambda image: deep(np.dstack([image, image // 2])[..., :count])


def unmeasured(scaling):
    """The setting without what the recipe measured, which tests of its own check."""
    return {k: v for k, v in scaling.items() if k != "keep_blank"} if isinstance(scaling, dict) else scaling


def choice(dataset):
    chosen = recipe.for_pixels(dataset, {})
    return chosen["IMAGE_CHANNEL_COUNT"], unmeasured(chosen["INTENSITY_SCALING"])


def with_alpha(image):
    return np.dstack([image, np.full(image.shape[:2], 255, np.uint8)])


@pytest.mark.parametrize(
    ("change", "channels", "scaling"),
    [
        (np.asarray, 3, "bit_depth"),
        (lambda image: image[..., 0], 3, "bit_depth"),
        (with_alpha, 3, "bit_depth"),
        (lambda image: image.astype(float), 3, "bit_depth"),
        (lambda image: np.dstack([image, image[..., 0]]), 4, "bit_depth"),
        (deep, 3, WHOLE),
        (lambda image: image.astype(np.uint16), 3, WHOLE),
        (lambda image: image / 255, 3, WHOLE),
        (stains(2), 2, PER_CHANNEL),
        (stains(5), 5, PER_CHANNEL),
    ],
    ids=["RGB", "grey", "RGBA", "floats to 255", "four", "deep", "dim", "floats to 1", "two", "five"],
)
def test_the_choice_follows_the_data(change, channels, scaling):
    assert choice(Changed(change)) == (channels, scaling)


def test_the_sample_is_bounded_and_passes_over_bad_images():
    recipe.for_pixels(data := Changed(deep, 1000), {})
    assert 16 <= data.reads <= 2 * 32  # once for the choice, and once to measure what it needs
    assert recipe.for_pixels(Data(3, {0: "unreadable", 1: "nan"}), {})["INTENSITY_SCALING"] == "bit_depth"


def noise(mean, deviation, blur=0.1, channels=3):
    values = np.random.default_rng(1).normal(mean, deviation, (64, 64, channels))
    return cv2.GaussianBlur(values, (0, 0), blur).clip(0).astype(np.uint16)


def as_the_model_sees(image, data):
    return conform_image(image, tiny_config(**recipe.for_pixels(data, {})), "the image")


@pytest.mark.parametrize(
    "frame",
    [noise(150, 15), noise(900, 60, blur=3), noise(0, 4), noise(150, 6) + np.arange(64, dtype=np.uint16)[:, None]],
    ids=["white", "smooth", "clipped", "vignetted"],
)
def test_a_frame_of_noise_keeps_its_low_contrast_even_if_most_training_frames_are_blank(frame):
    mostly_blank = Changed(deep, 5)
    mostly_blank.faults = dict.fromkeys(range(3), "empty")
    mostly_blank.load_image = lambda image_id: frame if image_id < 3 else deep(Data().load_image(image_id))
    for data in (Changed(deep), mostly_blank):
        assert np.ptp(as_the_model_sees(frame, data)) < 40


@pytest.mark.parametrize(
    "exposed",
    [lambda x: x // 2 + noise(100, 2), lambda x: x * np.uint16(250), lambda x: x / 255, np.asarray],
    ids=["dim", "bright", "floats", "8 bits"],
)
def test_objects_fill_the_scale_at_any_exposure_and_depth(exposed):
    image, data = Data().load_image(7), Changed(deep)
    got, want = as_the_model_sees(exposed(image), data), as_the_model_sees(deep(image), data)
    assert np.ptp(got) == 255
    assert np.abs(got.astype(int) - want).mean() < 12


def test_an_absent_stain_stays_dark_beside_one_that_is_there():
    image = stains(2)(Data().load_image(7))
    image[..., 1] = noise(150, 10)[..., 0]
    seen = as_the_model_sees(image, Changed(stains(2)))
    assert np.ptp(seen[..., 0]) == 255
    assert np.ptp(seen[..., 1]) < 40


@pytest.mark.parametrize("spot", [3000, 0], ids=["bright", "dark"])
def test_one_small_object_is_seen_and_the_noise_around_it_is_not(spot):
    frame = np.tile(noise(1500, 10), (4, 4, 1))
    frame[100:106, 100:106] = spot
    seen = as_the_model_sees(frame, Changed(deep if spot else lambda image: deep(255 - image)))
    assert seen[:90].std() < 5
    assert abs(seen[102, 102].mean() - seen[:90].mean()) > 100


def test_a_hot_pixel_does_not_make_8_bit_floats_deep():
    def with_hot_pixel(image):
        image = image.astype(np.float32)
        image[5, 5] = 1e6
        return image

    assert choice(Changed(with_hot_pixel)) == (3, "bit_depth")


@pytest.mark.filterwarnings("ignore:.*INTENSITY_SCALING")
def test_an_example_says_whether_its_image_was_used_on_another_scale():
    changes = [np.asarray, np.float32, deep, lambda image: image / 255]
    examples = [ExampleSource(Changed(change), tiny_config(), 0).example(0) for change in changes]
    assert [each.is_unscaled for each in examples] == [False, False, True, True]


def test_8_bit_examples_are_what_they_are_without_the_setting():
    configs = tiny_config(**recipe.for_pixels(Data(), {})), tiny_config()
    got, want = (ExampleSource(Data(), config, 0).example(5).image for config in configs)
    assert (got.dtype, got.tobytes()) == (want.dtype, want.tobytes())


@pytest.mark.parametrize(
    ("change", "asked", "inherited", "scaling"),
    [
        (deep, {"INTENSITY_SCALING": None}, {}, None),
        (deep, {"INTENSITY_SCALING": "type"}, {"INTENSITY_SCALING": "percentiles"}, "type"),
        (deep, {"MEAN_PIXEL": 200}, {}, None),
        (np.asarray, {"MEAN_PIXEL": 40}, {}, "bit_depth"),
        (deep, {}, {"MEAN_PIXEL": np.full(3, 900)}, None),
        (deep, {}, {"INTENSITY_SCALING": [0, 4095]}, [0, 4095]),
        (np.asarray, {}, {"INTENSITY_SCALING": [0, 4095]}, "bit_depth"),
        (np.asarray, {}, {"INTENSITY_SCALING": PER_CHANNEL}, PER_CHANNEL),
        (deep, {}, {"INTENSITY_SCALING": "bit_depth"}, WHOLE),
    ],
)
def test_the_user_and_the_starting_weights_have_their_say(change, asked, inherited, scaling):
    assert unmeasured(recipe.for_pixels(Changed(change), asked, inherited)["INTENSITY_SCALING"]) == scaling


def test_weights_for_other_channels_adapt_from_rgb_alone():
    chosen = recipe.for_pixels(Changed(stains(5)), {}, {"IMAGE_CHANNEL_COUNT": 3, "MEAN_PIXEL": RGB_MEAN})
    assert chosen["MEAN_PIXEL"].shape == (5,)
    assert recipe.for_pixels(Data(), {}, {"IMAGE_CHANNEL_COUNT": 1})["IMAGE_CHANNEL_COUNT"] == 1
    with pytest.raises(ValueError, match="have 3 channels, and the starting weights were trained on 5"):
        recipe.for_pixels(Data(), {}, {"IMAGE_CHANNEL_COUNT": 5})


def write_stacks(folder, pages, **tiff):
    """Pairs of a stack and its label image. Each page has noise of its own."""
    labels = np.zeros((64, 64), np.uint8)
    labels[5:25, 5:25], labels[35:60, 30:50] = 1, 2
    for number in range(2):
        stack = np.random.default_rng(number).integers(100, 200, (pages, 64, 64), np.uint16) + (labels > 0) * np.uint16(
            900
        )
        tifffile.imwrite(folder / f"{number}.tif", stack, photometric="minisblack", **tiff)
        tifffile.imwrite(folder / f"{number}_masks.tif", labels)
    return folder


def test_guessed_pages_stop_the_run_unless_they_are_three_or_as_many_as_asked(tmp_path):
    def channels(asked, **options):
        splits = datasets.load_splits(tmp_path, warn=False, label_values="objects", **options)
        return recipe.for_pixels(datasets.choose_split(splits, None), asked)["IMAGE_CHANNEL_COUNT"]

    write_stacks(tmp_path, 3)
    assert channels({}) == 3
    write_stacks(tmp_path, 5)
    assert channels({"IMAGE_CHANNEL_COUNT": 5}) == channels({}, stack="channels") == 5
    with pytest.raises(ValueError, match=r"\.tif has 5 pages.*--stack channels"):
        mrcnn.train(tmp_path, out=tmp_path / "out", weights=TRAINED, label_values="objects", device="cpu")


@pytest.mark.parametrize("count", [2, 3, 4])
def test_the_channels_that_a_file_declares_are_kept_and_scaled_one_by_one(tmp_path, count):
    write_stacks(tmp_path, count, imagej=True, metadata={"axes": "CYX"})
    dataset = datasets.choose_split(datasets.load_splits(tmp_path, warn=False, label_values="objects"), None)
    assert choice(dataset) == (count, PER_CHANNEL)


@pytest.mark.full
def test_five_deep_channels_train_from_rgb_weights_and_detect_draw_and_export(tmp_path, capsys):
    import tensorflow as tf

    data, options = Changed(stains(5)), {"size": 64, "epochs": 1, "layers": "mrcnn_mask", "device": "cpu"}
    run = mrcnn.train(data, out=tmp_path, weights=TRAINED, TRAIN_ROIS_PER_IMAGE=16, DATA_WORKERS=0, **options)
    assert "in 5 channels, and each channel is scaled between its percentiles 0.1 and 99.9" in capsys.readouterr().out
    stored = read_h5(run.best).config["INTENSITY_SCALING"]
    assert (unmeasured(stored), len(stored["keep_blank"])) == (PER_CHANNEL, 5)
    model, image = mrcnn.load(run.best, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0), data.load_image(0)
    tifffile.imwrite(path := tmp_path / "a.tif", np.moveaxis(image, 2, 0), imagej=True, metadata={"axes": "CYX"})
    found = model(path)
    assert len(found)
    assert np.asarray(found[:0].plot()).max() == 255
    model.export(tmp_path / "model")
    np.testing.assert_allclose(tf.saved_model.load(str(tmp_path / "model"))(image)["scores"], found.scores, atol=2e-3)
