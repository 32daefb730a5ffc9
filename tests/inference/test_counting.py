"""The counts of `mrcnn.load`'s models, on pictures whose objects are known."""

import gc
import json
import shutil
import warnings
import weakref

import cv2
import numpy as np
import pytest
import tensorflow as tf

import mrcnn
from mrcnn.inference.limit import InstanceLimitWarning
from mrcnn.inference.loading import counting_for
from mrcnn.inference.oversize import LargeImageWarning
from mrcnn.inference.repeats import repeats
from mrcnn.model import MaskRCNN
from mrcnn.network.ops.detections import repeats as repeats_in_graph
from mrcnn.structures.borders import Borders
from mrcnn.weights.h5 import read_h5
from mrcnn.weights.stored import Provenance
from tests.support import TRAINED, TRAINED_BY_RECIPE, Data, tiny_config

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
COLOUR = (230, 200, 90)
# The checkpoint has 7 slots and 30 proposals. These settings keep images at their own size.
UNSCALED = {"DEVICE": "cpu", "IMAGE_MIN_DIM": 64, "IMAGE_MAX_DIM": 512, "DETECTION_MIN_CONFIDENCE": 0.5}


def blank(height, width):
    return np.full((height, width, 3), 40, np.uint8)


def discs(rows, columns, step=32):
    """A grid of discs, and their centres (y, x)."""
    centres = step // 2 + step * np.argwhere(np.ones((rows, columns)))
    image = blank(rows * step, columns * step)
    for y, x in centres.tolist():
        cv2.circle(image, (x, y), 9, COLOUR, -1)
    return image, centres


def each_is_found_once(masks, centres):
    return len(masks) == len(centres) and (masks[:, centres[:, 0], centres[:, 1]].sum(0) == 1).all()


def between_square_and_circle():
    y, x = np.mgrid[:64, :64]
    for radius in range(7, 14):
        for power in np.linspace(2.5, 4.5, 6):
            inside = (abs(y - 30) / radius) ** power + (abs(x - 33) / radius) ** power <= 1
            yield np.where(inside[..., None], np.uint8(COLOUR), blank(64, 64))


def cut_disc(turns, inset):
    """512 pixels a side, with a disc whose centre lies `inset` pixels from one border. Its radius is 90."""
    return np.ascontiguousarray(np.rot90(cv2.circle(blank(512, 512), (inset, 240), 90, COLOUR, -1), turns))


@pytest.fixture(scope="module")
def unscaled():
    return mrcnn.load(TRAINED_BY_RECIPE, **UNSCALED)


@pytest.fixture(scope="module")
def model():
    return mrcnn.load(TRAINED_BY_RECIPE, DEVICE="cpu")


@pytest.fixture(scope="module")
def plain():
    return MaskRCNN.from_checkpoint(TRAINED_BY_RECIPE, DEVICE="cpu")


def test_crowds_of_any_size_are_counted_whole_by_two_traces(unscaled):
    scenes = [discs(2, 2), discs(2, 4), discs(6, 8), discs(12, 14)]
    found = unscaled([image for image, _ in scenes])
    for each, (_, centres) in zip(found, scenes, strict=True):
        assert each_is_found_once(each.masks, centres)
        assert not each.capped
        assert (np.diff(each.scores) <= 0).all()
    assert len(unscaled.engine._traced) == 2
    image, centres = scenes[-1]
    assert each_is_found_once(unscaled(image, tile=256).masks, centres)


def test_making_room_finds_the_objects_that_high_limits_find(unscaled):
    image = discs(10, 12)[0]
    roomy = MaskRCNN.from_checkpoint(
        TRAINED_BY_RECIPE, **UNSCALED, DETECTION_MAX_INSTANCES=200, POST_NMS_ROIS_INFERENCE=1920, PRE_NMS_LIMIT=10**5
    )
    want, got = roomy.detect([image])[0], unscaled(image)
    # High limits also admit unlikely proposals, so another proposal may give an object's box.
    distances = np.abs(got.boxes[:, None] - want["rois"]).max(2)
    assert distances.shape == (120, 120)
    assert distances.min(0).max() <= 1


def test_proposals_get_room_while_the_slots_that_the_user_set_hold():
    model = mrcnn.load(TRAINED_BY_RECIPE, **UNSCALED, DETECTION_MAX_INSTANCES=60)
    image, centres = discs(6, 8)
    assert each_is_found_once(model(image).masks, centres)
    with pytest.warns(InstanceLimitWarning, match=r"DETECTION_MAX_INSTANCES \(60\)"):
        found = model(discs(8, 10)[0])
    assert (len(found), found.capped) == (60, True)


def test_proposals_that_the_user_set_hold_and_are_reported():
    model = mrcnn.load(TRAINED_BY_RECIPE, **UNSCALED, POST_NMS_ROIS_INFERENCE=30)
    with pytest.warns(InstanceLimitWarning, match=r"reached POST_NMS_ROIS_INFERENCE \(30\)"):
        few, many = model([discs(2, 2)[0], discs(6, 8)[0]])
    assert (few.capped, many.capped) == (False, True)
    assert 7 < len(many) <= 30


def test_a_limit_that_was_given_to_train_holds(tmp_path, monkeypatch):
    def free(path):
        return set(mrcnn.load(path, DEVICE="cpu").counting.unset)

    record = {"format": 1, "size": 64, "layers": "all", "epochs": 1, "batch_size": 1}
    record["settings"] = {"DETECTION_MAX_INSTANCES": 7, "PRE_NMS_LIMIT": 5, "MEAN_PIXEL": [1, 2, 3]}
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert free(shutil.copy(TRAINED_BY_RECIPE, tmp_path)) == {"PRE_NMS_LIMIT", "POST_NMS_ROIS_INFERENCE"}
    stored = read_h5(TRAINED_BY_RECIPE)
    stored.provenance = Provenance(given_settings=("PRE_NMS_LIMIT",))
    monkeypatch.setattr("mrcnn.inference.loading.open_weights", lambda _: stored)
    assert free(TRAINED_BY_RECIPE) == {"DETECTION_MAX_INSTANCES", "POST_NMS_ROIS_INFERENCE"}


def test_a_plain_model_is_scored_within_the_limits_of_the_users_own_config(plain, tmp_path):
    assert set(counting_for(MaskRCNN("inference", tiny_config(), tmp_path).as_model()).unset) == {"PRE_NMS_LIMIT"}
    scoring = counting_for(plain.as_model()).for_scoring(["PRE_NMS_LIMIT"]).rules(plain.config)
    assert (scoring.free, scoring.tidy) == ({"DETECTION_MAX_INSTANCES", "POST_NMS_ROIS_INFERENCE"}, False)


def test_scoring_makes_room_for_sure_detections_only():
    rules = {**UNSCALED, "DETECTION_MIN_CONFIDENCE": 0.05, "DETECTION_CLASSES": "every"}
    scorer, before = mrcnn.load(TRAINED_BY_RECIPE, **rules), MaskRCNN.from_checkpoint(TRAINED_BY_RECIPE, **rules)
    images = [Data().load_image(number) for number in range(6)]
    with pytest.warns(InstanceLimitWarning):
        wanted = before.detect(images)
    for got, want in zip(scorer(images), wanted, strict=True):
        np.testing.assert_equal(got.to_dict(), want)
    image, centres = discs(6, 8)
    found = scorer(image)
    assert each_is_found_once(found[found.scores > 0.5].masks, centres)


def test_ordinary_images_keep_their_results(model, plain):
    images = [Data().load_image(number) for number in range(6)]
    for got, want in zip(model(images), plain.detect(images), strict=True):
        np.testing.assert_array_equal(got.scores, want["scores"])
        np.testing.assert_array_equal(got.masks[:, 2:-2, 2:-2], want["masks"].transpose(2, 0, 1)[:, 2:-2, 2:-2])
    assert len(model.engine._traced) == 1


def test_an_object_between_two_classes_is_returned_once(model, plain):
    images = list(between_square_and_circle())
    before = plain.detect(images)
    assert max(len(each["scores"]) for each in before) == 2
    for found, best in zip(model(images), before, strict=True):
        assert found.class_ids.tolist() == best["class_ids"][:1].tolist()
    twice = next(image for image, each in zip(images, before, strict=True) if len(each["scores"]) == 2)
    assert len(model(np.hstack([blank(64, 8), twice, blank(64, 8)]), tile=64)) == 1


@pytest.mark.parametrize(("find", "as_array"), [(repeats, np.float32), (repeats_in_graph, tf.constant)])
def test_nested_and_crossing_objects_of_other_classes_stay(find, as_array):
    y, x = np.mgrid[:28, :28]
    disc, rising = np.hypot(y - 13.5, x - 13.5) < 14, abs(y + x - 27) < 6
    rows = [
        ((0.1, 0.1, 0.5, 0.5), 1, disc, False),  # a cell
        ((0.15, 0.15, 0.45, 0.45), 2, disc, False),  # its large nucleus
        ((0.1, 0.11, 0.5, 0.51), 3, disc, True),  # the cell again
        ((0.6, 0.6, 0.9, 0.9), 1, rising, False),  # two rods that cross in one box
        ((0.6, 0.6, 0.9, 0.9), 2, rising[::-1], False),
        ((0, 0, 0, 0), 0, disc, False),
    ]
    # The repeat lies in another chunk than the detection that it repeats.
    rows[2:2] = [((0.95, n / 200, 1, (n + 1) / 200), 1, disc, False) for n in range(150)]
    detections = as_array([[*box, class_id, 0.9] for box, class_id, *_ in rows])
    masks, wanted = as_array(np.float32([row[2] for row in rows])), [row[3] for row in rows]
    assert np.asarray(find(detections, masks)).tolist() == wanted
    assert np.flatnonzero(find(detections)).tolist() == [152, 154]


def test_an_export_finds_the_same_repeats_among_random_blobs():
    rng = np.random.default_rng(3)
    corners = rng.uniform(0, 0.3, (150, 2))
    rows = [corners, corners + rng.uniform(0.2, 0.4, (150, 2)), rng.integers(1, 4, (150, 1)), np.ones((150, 1))]
    masks = np.float32([cv2.resize(rng.uniform(0.3, 1, (3, 3)), (28, 28)) for _ in corners])
    found = repeats(detections := np.float32(np.hstack(rows)), masks)
    assert 10 < found.sum() < 140
    np.testing.assert_array_equal(found, repeats_in_graph(tf.constant(detections), tf.constant(masks)))


@pytest.mark.parametrize("checkpoint", [TRAINED, TRAINED_BY_RECIPE])
def test_objects_near_the_border_do_not_touch_it(checkpoint):
    found = mrcnn.load(checkpoint, DEVICE="cpu")([cut_disc(turns, 90 + 24) for turns in range(4)])
    assert [each[:1].measure()["touches_border"].tolist() for each in found] == [[False]] * 4


def test_cut_objects_touch_the_border_and_keep_their_inside(model, plain):
    images = [cut_disc(turns, inset) for turns in range(4) for inset in (45, 70)]
    before = [each["masks"][..., 0] for each in plain.detect(images)]
    assert not all(mask.sum() > mask[1:-1, 1:-1].sum() for mask in before)
    for found, mask in zip(model(images), before, strict=True):
        assert found.measure()["touches_border"][0]
        assert found.boxes[0].min() == 0 or found.boxes[0].max() == 512
        np.testing.assert_array_equal(found.masks[0, 4:-4, 4:-4], mask[4:-4, 4:-4])


def test_a_seam_is_no_border():
    borders = Borders((100, 100), 8, np.array([True, False, False, True]))
    boxes = np.array([[2, 2, 40, 40], [60, 60, 98, 98], [9, 50, 30, 91]])
    assert borders.boxes(boxes).tolist() == [[0, 2, 40, 40], [60, 60, 98, 100], [9, 50, 30, 91]]
    masks = borders.masks(boxes, [(y1, x1, np.ones((y2 - y1, x2 - x1), bool)) for y1, x1, y2, x2 in boxes])
    assert [(y, x, *piece.shape) for y, x, piece in masks] == [(0, 2, 40, 38), (60, 60, 38, 40), (9, 50, 21, 41)]


def test_only_an_image_whose_objects_vanish_is_remarked_on():
    model = mrcnn.load(TRAINED_BY_RECIPE, DEVICE="cpu")
    model([cv2.resize(Data().load_image(number), (900, 900)) for number in range(3)] + [blank(1800, 2400)])
    mosaic = np.vstack([np.hstack([Data(100).load_image(10 * y + x) for x in range(10)]) for y in range(7)])
    with pytest.warns(LargeImageWarning, match="640 x 448 .* --tile 64, .* tile=64"):
        model(mosaic)
    model(mosaic)


@pytest.mark.full
@pytest.mark.parametrize("name", ["saved", "model.onnx"])
def test_an_export_agrees(name, tmp_path):
    if name.endswith(".onnx"):
        pytest.importorskip("tf2onnx")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = mrcnn.load(TRAINED_BY_RECIPE, **UNSCALED | {"IMAGE_MAX_DIM": 320, "DETECTION_MIN_CONFIDENCE": 0.3})
        model.export(tmp_path / name)
    keys = ["boxes", "class_ids", "masks"]
    if name == "saved":
        saved = tf.saved_model.load(str(tmp_path / name))
    else:
        session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / name)
    large = cv2.resize(discs(10, 10)[0][10:, 10:], (1240, 1240))
    for image in [blank(64, 64), large, *list(between_square_and_circle())[::2]]:
        got = saved(image) if name == "saved" else dict(zip(keys, session.run(keys, {"image": image}), strict=True))
        want = model(image)
        order, own = (np.lexsort((np.asarray(boxes)[:, :2] // 64).T) for boxes in (got["boxes"], want.boxes))
        assert np.asarray(got["class_ids"])[order].tolist() == want.class_ids[own].tolist()
        assert np.abs(np.asarray(got["boxes"])[order] - want.boxes[own]).max(initial=0) <= 1
        masks = np.asarray(got["masks"])[order]
        assert (masks != want.masks[own]).sum() <= want.masks.sum() / 1000
        assert (masks[:, 0].any(1) == want.masks[own, 0].any(1)).all()


def test_a_dropped_model_frees_its_graphs():
    model = mrcnn.load(TRAINED_BY_RECIPE, **UNSCALED)
    model(discs(4, 4)[0])
    graphs = [weakref.ref(traced.graph) for (traced,) in model.engine._traced.values()]
    del model
    gc.collect()
    assert [graph() for graph in graphs] == [None, None]


def test_random_weights_are_remarked_on_until_any_are_set(tmp_path):
    config, image = tiny_config(DETECTION_MIN_CONFIDENCE=0.99), blank(64, 64)
    model = MaskRCNN("inference", config, tmp_path)
    with pytest.warns(UserWarning, match="No weights have been loaded") as caught:
        model.detect([image])
    assert caught[0].filename == __file__
    model.detect([image])
    other = MaskRCNN("inference", config, tmp_path)
    other.keras_model.set_weights([values / 2 for values in model.keras_model.get_weights()])
    assert not other.inner_model.is_untrained()
