"""Detection on several devices, and in a GPU's forms of the ops, against one CPU."""

import threading

import numpy as np
import pytest
from PIL import Image

import mrcnn
from mrcnn.inference import loading
from mrcnn.io.threads import map_in_order
from mrcnn.network.variables import flat_variables
from mrcnn.serving.answers import warm_up
from tests.support import TRAINED, TRAINED_BY_RECIPE, Data

IMAGES = [Data(40).load_image(number) for number in range(30, 40)]


def load(checkpoint=TRAINED_BY_RECIPE, target="cpu", **settings):
    model = mrcnn.load(checkpoint, DETECTION_MIN_CONFIDENCE=0.3, DEVICE="cpu", **settings)
    model.engine.network.target = target
    return model


def test_results_come_in_order_while_a_bounded_number_of_calls_overlap():
    together, read = threading.Barrier(3, timeout=60), []
    items = (read.append(number) or number for number in range(9))
    for expected, result in enumerate(map_in_order(lambda x: (x < 3 and together.wait(), x)[1], items, 3)):
        assert (result, len(read)) == (expected, min(expected + 3, 9))


def test_an_error_in_the_input_comes_after_every_result_before_it():
    results = []
    with pytest.raises(ZeroDivisionError):
        results.extend(map_in_order(str, (1 // (5 - number) for number in range(9)), 4))
    assert results == ["0", "0", "0", "0", "1"]


@pytest.mark.parametrize(
    ("images", "cores", "gpus"), [(1, 64, 1), (399, 64, 1), (1000, 64, 5), (10**5, 64, 8), (None, 64, 8), (10**5, 4, 2)]
)
def test_a_job_takes_no_more_of_eight_gpus_than_its_images_and_cores_can_feed(images, cores, gpus, monkeypatch):
    monkeypatch.setattr(loading.loky, "cpu_count", lambda: cores)
    assert (loading.gpus_to_use(images, 8), loading.gpus_to_use(images, 0)) == (gpus, 1)


def test_a_free_device_works_with_its_own_weights_while_another_is_busy():
    model = load(GPU_COUNT=2)
    flat_variables(model.engine.weights)["mrcnn_class_logits/bias"].values[1].assign([99.0, 0, 0, 0])
    assert len(model(IMAGES[0]))
    with model.engine._least_busy_device():
        assert not len(model(IMAGES[0]))


@pytest.mark.parametrize("checkpoint", [TRAINED_BY_RECIPE, TRAINED])
def test_a_gpus_forms_and_threads_give_the_same_tables_pictures_and_scores(checkpoint, tmp_path):
    (tmp_path / "in").mkdir()
    for number, image in enumerate(IMAGES):
        Image.fromarray(image).save(tmp_path / f"in/{number}.png")
    (tmp_path / "in/4a.png").write_text("no picture")
    plain, threaded = load(checkpoint), load(checkpoint, "gpu", GPU_COUNT=2)
    assert (plain.concurrency, threaded.concurrency) == (1, 8)
    for name, model in (("plain", plain), ("threaded", threaded)):
        with pytest.warns(UserWarning, match="4a.png"):
            assert mrcnn.detect(model, tmp_path / "in", tmp_path / name).objects > len(IMAGES)
    for file in [tmp_path / "plain/counts.csv", *(tmp_path / "plain").rglob("*.png")]:
        assert file.read_bytes() == (tmp_path / "threaded" / file.relative_to(tmp_path / "plain")).read_bytes()
    for got, want in zip(threaded(IMAGES), plain(IMAGES), strict=True):
        np.testing.assert_allclose(got.scores, want.scores, atol=1e-4)


def test_scores_on_two_devices_are_those_on_one():
    one, two = (mrcnn.evaluate(TRAINED_BY_RECIPE, Data(8), GPU_COUNT=count, DEVICE="cpu") for count in (1, 2))
    assert one.mask["AP"] > 0.2
    assert (two.mask, two.errors) == (one.mask, one.errors)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_only_a_gpu_is_warmed_for_the_common_shapes_of_photos(target):
    model, shapes = load(target=target, IMAGE_MIN_DIM=384, IMAGE_MAX_DIM=384), set()
    run = model.engine.run
    model.engine.run = lambda images, rules: shapes.update(x.image.shape for x in images) or run(images, rules)
    warm_up(model)
    warmed = set(shapes)
    model([np.zeros((*size, 3), np.uint8) for size in [(480, 640), (640, 480), (720, 1280), (600, 400), (500, 500)]])
    assert (shapes == warmed) == (target == "gpu")
