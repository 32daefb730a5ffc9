"""INTENSITY_SCALING on each way from an image to the network."""

import functools
import warnings

import cv2
import h5py
import numpy as np
import pytest
import tensorflow as tf

import mrcnn
from mrcnn.inference.export.intensity import scale_in_graph
from mrcnn.io.pixels.scaling import scale_intensity
from mrcnn.io.pixels.settings import as_scaling
from mrcnn.loader.example import ExampleSource
from mrcnn.model import MaskRCNN, load_image_gt
from tests.support import TRAINED, Data, tiny_config

# A camera with an offset, for which this range gives the 8-bit pixels back.
RANGE = [1000, 1000 + 255 * 8]
PHOTO = cv2.resize(Data().load_image(1), (150, 100))
SETTINGS = [
    "bit_depth",
    "type",
    "percentiles",
    {"percentiles": [5, 80], "per_channel": True},
    {"percentiles": [0.1, 99.9], "keep_blank": True},
    {"percentiles": [1, 99], "per_channel": True, "keep_blank": [{"below": 90, "above": 9000, "edges": 7}] * 2},
    RANGE,
    [[0, 9], [-5, 300]],
]


def from_camera(image):
    return image.astype(np.uint16) * 8 + 1000


class CameraData(Data):
    def load_image(self, image_id):
        return from_camera(super().load_image(image_id))


@pytest.fixture(scope="module")
def plain():
    return mrcnn.load(TRAINED, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0.3, INTENSITY_SCALING=None).mask_rcnn


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    model = MaskRCNN.from_checkpoint(TRAINED, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0.3, INTENSITY_SCALING=RANGE)
    model.keras_model.save_weights(path := tmp_path_factory.mktemp("scaled") / "model.h5")
    return path


@pytest.fixture(scope="module")
def model(checkpoint):
    return mrcnn.load(checkpoint, DEVICE="cpu")


def assert_same(got, want):
    assert len(want["scores"])
    for key in want:
        np.testing.assert_array_equal(got[key], want[key])


def test_the_checkpoint_has_the_setting_in_a_format_that_older_code_refuses(checkpoint, model, plain):
    with h5py.File(checkpoint) as file:
        assert file.attrs["mrcnn_format_version"] == 2
    assert (model.config.INTENSITY_SCALING, plain.config.INTENSITY_SCALING) == (RANGE, None)
    with pytest.warns(UserWarning, match=r"trained with INTENSITY_SCALING = \[1000, 3040\], and this model has none"):
        plain.load_weights(checkpoint)


@pytest.mark.parametrize("tile", [None, 64])
def test_detection_sees_the_8_bit_image_without_a_warning(model, plain, tile):
    want = plain.detect([PHOTO], tile=tile)[0]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*INTENSITY_SCALING")
        assert_same(model(from_camera(PHOTO), tile=tile).to_dict(), want)
    np.testing.assert_array_equal(model.mask_rcnn.mold_inputs([from_camera(PHOTO)])[0], plain.mold_inputs([PHOTO])[0])
    with pytest.warns(UserWarning, match="16-bit.*Set INTENSITY_SCALING"):
        plain.detect([from_camera(PHOTO)], tile=tile)


def test_tiles_share_the_percentiles_of_their_whole_image(plain, monkeypatch):
    image = PHOTO.copy()
    image[:, 75:] //= 2
    image[0, 0], image[0, 1] = 0, 255
    want = plain.detect([image], tile=64)[0]
    monkeypatch.setattr(plain.config, "INTENSITY_SCALING", {"percentiles": [0, 100]})
    assert_same(plain.detect([from_camera(image)], tile=64)[0], want)


def test_training_sees_the_8_bit_image_and_its_ground_truth_is_not_scaled_twice(model, plain):
    config = tiny_config(INTENSITY_SCALING=RANGE)
    got, want = ExampleSource(CameraData(), config, 0).example(3), ExampleSource(Data(), tiny_config(), 0).example(3)
    np.testing.assert_array_equal(got.image, want.image)
    image = load_image_gt(CameraData(), config, 1)[0]
    for tile in (None, 64):
        assert_same(model.mask_rcnn.detect([image], tile=tile)[0], plain.detect([Data().load_image(1)], tile=tile)[0])


def test_evaluation_scales_too(checkpoint):
    want = mrcnn.evaluate(TRAINED, Data(3), DEVICE="cpu").mask
    assert want["AP"] > 0.1
    assert mrcnn.evaluate(checkpoint, CameraData(3), DEVICE="cpu").mask == want


def test_missing_pixels_are_black_and_an_image_of_nothing_else_is_refused(model, plain):
    image, want = from_camera(PHOTO).astype(np.float32), PHOTO.copy()
    image[:5], want[:5] = np.nan, 0
    assert_same(model(image).to_dict(), plain.detect([want])[0])
    with pytest.raises(ValueError, match="only NaN"):
        model(image * np.nan)


def test_a_fourth_channel_is_dropped_in_silence_only_if_it_is_alpha(plain):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*fourth")
        plain.mold_inputs([np.dstack([PHOTO, np.full(PHOTO.shape[:2], 255, np.uint8)])])
    with pytest.warns(UserWarning, match="the fourth is dropped"):
        plain.mold_inputs([np.dstack([PHOTO, PHOTO[..., 0]])])


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"INTENSITY_SCALING": "auto"}, "is 'auto'"), ({"INTENSITY_SCALING": "type", "MEAN_PIXEL": 900}, "from 0 to 255")],
)
def test_settings_that_cannot_work_are_refused_when_the_model_is_built(settings, message):
    with pytest.raises(ValueError, match=message):
        MaskRCNN("inference", tiny_config(**settings), None)


def awkward_images():
    noise = np.random.default_rng(0).gamma(2, 300, (700, 30, 2))
    holes, sparse = noise.astype(np.float32) / 5000, np.full((40, 90, 2), 7, np.float32)
    holes[::3], holes[1, 1], sparse[3, 3] = np.nan, (np.inf, -np.inf), 90
    deep = [noise.astype(np.uint16), (noise * 9).clip(0, 65535).astype(np.uint16), (noise - 900).astype(np.int16)]
    scene = PHOTO[..., :2].astype(np.uint16)
    hot, few = scene * 15, np.random.default_rng(1).normal(500, 9, (200, 200, 2)).astype(np.uint16)
    mottle, hot[3, 3], few[50:54, 50:54] = cv2.GaussianBlur(few * 9, (0, 0), 3), 65535, 2000
    deep += [hot, few, mottle, scene // 30 * 257, scene * 64]
    return [*deep, (noise % 200).astype(np.uint8), holes, sparse, np.full((1, 1, 2), 300, np.float32)]


def assert_scales_as_numpy_does(scale, scaling):
    for image in awkward_images():
        errors = np.abs(np.asarray(scale(image), int) - scale_intensity(image, scaling))
        # A value that is halfway between two grey levels may round to either.
        assert errors.max() <= 1
        assert errors.mean() < 0.001


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_the_graph_scales_as_numpy_does(setting):
    scaling = as_scaling(setting, 2)
    assert_scales_as_numpy_does(lambda image: scale_in_graph(tf.constant(image), scaling), scaling)


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_onnx_scales_as_numpy_does(setting):
    import onnxruntime
    import tf2onnx

    scaling = as_scaling(setting, 2)

    @functools.cache
    def session(dtype):
        spec = [tf.TensorSpec([None, None, 2], dtype, "image")]
        graph, _ = tf2onnx.convert.from_function(tf.function(lambda x: scale_in_graph(x, scaling)), spec, opset=17)
        return onnxruntime.InferenceSession(graph.SerializeToString())

    assert_scales_as_numpy_does(lambda image: session(image.dtype).run(None, {"image": image})[0], scaling)


def assert_same_objects(got, want):
    assert np.asarray(got["class_ids"]).tolist() == want["class_ids"].tolist() != []
    np.testing.assert_allclose(got["boxes"], want["rois"], atol=1)
    np.testing.assert_allclose(got["scores"], want["scores"], atol=2e-3)


def test_a_saved_model_takes_16_bits_and_floats(model, plain, tmp_path):
    model.export(tmp_path / "model")
    loaded, want, image = tf.saved_model.load(str(tmp_path / "model")), plain.detect([PHOTO])[0], from_camera(PHOTO)
    for dtype in (np.uint16, np.int16, np.float32, np.float64):
        assert_same_objects(loaded(image.astype(dtype)), want)
    assert_same_objects(loaded.signatures["serving_default"](image=tf.constant(image, tf.float32)), want)
    assert_same_objects(loaded.signatures["uint16"](image=tf.constant(image)), want)
    with pytest.raises(ValueError, match="no INTENSITY_SCALING, so its export takes uint8"):
        plain.export(tmp_path / "other", input_type="uint16")


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "image"),
    [
        (["--set", "INTENSITY_SCALING=1000,3040"], from_camera(PHOTO).astype(np.float32)),
        (["--set", "INTENSITY_SCALING=bit_depth"], PHOTO),
        (["--set", "INTENSITY_SCALING=bit_depth", "--input-type", "uint16"], PHOTO.astype(np.uint16) * 257),
    ],
    ids=["range", "8 bits", "16 bits"],
)
def test_an_onnx_file_takes_the_type_that_suits_its_scaling(plain, tmp_path, flags, image):
    import onnxruntime

    from mrcnn.cli import main

    assert main(["export", str(TRAINED), str(tmp_path / "model.onnx"), "--min-score", "0.3", *flags]) == 0
    names = ["boxes", "class_ids", "scores"]
    values = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(names, {"image": image})
    assert_same_objects(dict(zip(names, values, strict=True)), plain.detect([PHOTO])[0])
