import tracemalloc

import cv2
import numpy as np
import pytest

from mrcnn.drawing.images import to_rgb8, viewable
from mrcnn.io.pixels.levels import looks_like_alpha
from mrcnn.io.pixels.scaling import scale_intensity
from mrcnn.io.pixels.settings import as_scaling
from mrcnn.loader.contract import conform_image
from mrcnn.scripting.settings import parse_settings
from mrcnn.weights.stored_config import pixel_defaults
from tests.support import tiny_config

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16, 1)


def scaled(values, setting, dtype=None):
    """One row of grey values, or an image."""
    pixels = np.asarray(values, dtype)
    pixels = pixels if pixels.ndim == 3 else pixels.reshape(1, -1, 1)
    result = scale_intensity(pixels, as_scaling(setting, pixels.shape[2]))
    assert result.dtype == np.uint8
    return result if np.ndim(values) == 3 else result.ravel().tolist()


@pytest.mark.parametrize(
    ("values", "dtype", "setting", "want"),
    [
        ([0, 100, 120, 200, 900], np.uint16, [100, 200], [0, 0, 51, 255, 255]),
        ([10, 20, 60], np.uint8, (10, 60), [0, 51, 255]),
        ([-1000, -600, 1000], np.int16, [-1000, 1000], [0, 51, 255]),
        ([0, 13107, 65535], np.uint16, "type", [0, 51, 255]),
        ([-32768, -19661, 32767], np.int16, "type", [0, 51, 255]),
        ([-0.5, 0.2, 7], np.float16, "type", [0, 51, 255]),
        ([3, 4], np.uint8, "type", [3, 4]),
        ([0, 819], np.uint16, "bit_depth", [0, 51]),
        ([0, 1, 200], np.int64, "bit_depth", [0, 1, 200]),
        ([-3, 51, 262], np.float32, "bit_depth", [0, 51, 255]),
        ([-1000, -600, 1000], np.int16, "bit_depth", [0, 51, 255]),
        ([2**30, 2**30 + 1, 2**30 + 5], np.uint32, "bit_depth", [0, 51, 255]),
        ([np.nan, 0.2, np.inf, -np.inf], np.float32, "bit_depth", [0, 51, 255, 0]),
        ([np.nan, 10, 12, 20, np.inf], np.float64, "percentiles", [0, 0, 51, 255, 255]),
        ([-9000, 100, 120, 200, 9000], np.int16, {"percentiles": [25, 75]}, [0, 0, 51, 255, 255]),
        ([700, 700], np.uint16, "percentiles", [0, 0]),
    ],
)
def test_values_land_where_arithmetic_puts_them(values, dtype, setting, want):
    assert scaled(values, setting, dtype) == want


@pytest.mark.parametrize("brightest", [3, 20, 50, 255])
def test_bit_depth_restores_the_8_bit_image_from_each_copy_however_dark(brightest):
    image = np.minimum(RAMP, brightest)
    for copy in (image, np.rint(image * (4095 / 255)).astype(np.uint16), image.astype(np.uint16) * 257, image / 255):
        np.testing.assert_array_equal(scaled(copy, "bit_depth"), image)


SCENE = cv2.resize(np.random.default_rng(0).integers(0, 256, (6, 6, 3), np.uint8), (60, 60), interpolation=0)


@pytest.mark.parametrize("factor", [4, 16, 64, 256])
def test_bit_depth_restores_copies_that_were_shifted(factor):
    np.testing.assert_array_equal(scaled(SCENE * np.uint16(factor), "bit_depth"), SCENE)


@pytest.mark.parametrize(
    "faulty", [np.s_[0, 0], np.s_[20:22, 30:32], np.s_[:, 7], np.s_[::9, ::9]], ids=["one", "four", "column", "many"]
)
@pytest.mark.parametrize(
    ("frame", "value"),
    [(SCENE * np.uint16(15) + 7, 65535), (SCENE / 255, 900), (SCENE / 255, np.nan), (SCENE * np.int16(15), -32768)],
    ids=["hot", "hot float", "NaN", "dead"],
)
def test_faulty_pixels_do_not_change_the_depth(frame, value, faulty):
    damaged, want = frame.copy(), scaled(frame, "bit_depth")
    damaged[faulty], want[faulty] = value, 255 if value > 0 else 0
    np.testing.assert_array_equal(scaled(damaged, "bit_depth"), want)


def test_a_hot_pixel_does_not_darken_the_only_object_on_a_flat_background():
    frame = np.full((200, 200, 1), 100, np.uint16)
    frame[50:54, 50:54], frame[9, 9] = 700, 65535
    assert scaled(frame, "percentiles")[51, 51] == 255


@pytest.mark.parametrize("blur", [0.1, 3])
def test_percentiles_of_an_earlier_checkpoint_keep_noise_faint_and_change_nothing_else(blur):
    setting = pixel_defaults({"INTENSITY_SCALING": "percentiles"})["INTENSITY_SCALING"]
    frame = cv2.GaussianBlur(np.random.default_rng(0).normal(800, 50, (200, 200, 3)), (0, 0), blur).astype(np.uint16)
    assert np.ptp(scaled(frame, setting)) < 30
    frame[50:54, 50:54] += 400
    for image in (frame, SCENE, SCENE // 9 + np.uint16(3000)):
        np.testing.assert_array_equal(scaled(image, setting), scaled(image, "percentiles"))


@pytest.mark.parametrize(
    ("stored", "is_for_8_bits"),
    [
        ({}, True),
        ({"MEAN_PIXEL": [43.5, 39.6, 48.2]}, True),
        ({"MEAN_PIXEL": [210, 170, 200]}, True),
        ({"MEAN_PIXEL": [180, 180, 180]}, False),
        ({"MEAN_PIXEL": [900, 800, 700]}, False),
        ({"MEAN_PIXEL": [0.48, 0.45, 0.4]}, False),
        ({"TRAINED_UNSCALED": True}, False),
        ({"IMAGE_CHANNEL_COUNT": 4}, False),
        ({"INTENSITY_SCALING": [0, 4095]}, False),
    ],
)
def test_only_a_model_that_learned_from_8_bits_gets_bit_depth(stored, is_for_8_bits):
    assert pixel_defaults(stored) == ({"INTENSITY_SCALING": "bit_depth"} if is_for_8_bits else {})


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("dtype", "white"), [(np.uint8, 255), (np.uint16, 65535), (np.float32, 1)])
def test_a_cut_out_array_is_on_white_for_the_model_and_in_drawings(channels, dtype, white):
    alpha = np.zeros((60, 60, 1))
    alpha[10:40, 10:40] = white
    image = np.dstack([SCENE[..., :channels] * (white / 255), alpha]).astype(dtype)
    want = np.broadcast_to(np.where(alpha, SCENE[..., :channels], 255), SCENE.shape)
    for got in (conform_image(image, tiny_config(INTENSITY_SCALING="bit_depth"), "it"), viewable(image)):
        np.testing.assert_allclose(got, want, atol=1)
    config = tiny_config(IMAGE_CHANNEL_COUNT=channels + 1, MEAN_PIXEL=0, TRAINED_UNSCALED=True)
    np.testing.assert_array_equal(conform_image(image, config, "it"), image)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_scaling_and_drawing_take_a_few_bytes_a_pixel(dtype):
    image = cv2.resize(SCENE * np.uint16(257), (2500, 2000), interpolation=0).astype(dtype)
    grey = tiny_config(IMAGE_CHANNEL_COUNT=1, MEAN_PIXEL=100, INTENSITY_SCALING="bit_depth")
    tracemalloc.start()
    try:
        viewable(image), conform_image(image, grey, "it")
        assert tracemalloc.get_traced_memory()[1] < 12 * 2500 * 2000
    finally:
        tracemalloc.stop()


def test_percentiles_are_numpys_and_scaling_again_changes_nothing():
    image = np.random.default_rng(0).gamma(2, 300, (90, 70, 3)).astype(np.uint16)
    black, white = np.percentile(image, [0.1, 99.9], method="nearest").astype(float)
    once = scaled(image, "percentiles")
    assert np.abs(once - np.clip((image - black) / (white - black) * 255, 0, 255)).max() < 0.501
    np.testing.assert_array_equal(scaled(once, "percentiles"), once)


def test_a_few_bright_pixels_on_a_flat_background_survive_in_a_large_image():
    image = np.full((2100, 2100, 1), 100, np.uint16)
    image[2099, 1], image[1, 1] = 600, 200
    result = scaled(image, "percentiles")
    assert (result[2099, 1, 0], result[1, 1, 0], np.count_nonzero(result)) == (255, 51, 2)


def test_channels_share_a_range_or_have_their_own():
    image = np.uint16([[[0, 0], [200, 1000]]])
    assert scaled(image, "percentiles")[0, 1].tolist() == [51, 255]
    assert scaled(image, {"percentiles": [0, 100], "per_channel": True})[0, 1].tolist() == [255, 255]
    assert scaled(image, [[0, 200], [0, 5000]])[0, 1].tolist() == [255, 51]


@pytest.mark.parametrize(
    "value",
    [
        *("percentile", 4095, [5, 5], [9, 1], [0, np.nan], [0, np.inf], [[0, 1], [0, 2]], [[0, 1], [2]], ["0", "1"]),
        *({}, {"percentiles": [1, 101]}, {"percentiles": 1}, {"percentiles": [1, 99], "per_channel": "no"}),
        *({"percentiles": [1, 99], "keep_blank": x} for x in ("yes", [], [{"below": 1}], [[1, 2, 3]])),
    ],
    ids=str,
)
def test_a_wrong_setting_is_named(value):
    with pytest.raises(ValueError, match=r"INTENSITY_SCALING is .* Set it to"):
        as_scaling(value, 3)


@pytest.mark.parametrize(
    ("text", "want"),
    [("type", "type"), ("none", None), ("0,4095", (0, 4095)), ("{'percentiles': [1, 99]}", {"percentiles": [1, 99]})],
)
def test_the_command_line_takes_each_form(text, want):
    assert parse_settings([f"INTENSITY_SCALING={text}"], tiny_config()) == {"INTENSITY_SCALING": want}


def test_alpha_is_told_from_a_stain():
    cut_out, stain = np.zeros((2, 16, 16), np.uint8)
    cut_out[4:12, 4:12], cut_out[3, 4:12], stain[4:12] = 255, 90, RAMP[8:, :, 0]
    assert [looks_like_alpha(x) for x in (cut_out, cut_out / 255, np.full((4, 4), 128), stain)] == [True] * 3 + [False]


def test_a_dim_16_bit_image_is_drawn_bright_and_photos_as_they_are():
    np.testing.assert_array_equal(viewable(RAMP.astype(np.uint16) + 5000), RAMP.repeat(3, 2))
    for photo in (RAMP // 8, np.dstack([RAMP] * 3 + [RAMP * 0 + 255]), RAMP / 400):
        np.testing.assert_array_equal(viewable(photo), to_rgb8(photo))


@pytest.mark.parametrize("channels", [2, 4, 5])
def test_every_channel_is_drawn_in_a_colour_of_its_own(channels):
    image = np.full((4, channels, channels), 100, np.uint16)
    for channel in range(channels):
        image[:, channel, channel] += 10 * 4**channel
    colours = viewable(image)[0]
    assert colours.max(1).tolist() == [255] * channels
    assert len(np.unique(colours, axis=0)) == channels
