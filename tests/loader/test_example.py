import numpy as np
import pytest

from mrcnn import utils
from mrcnn.datasets.dataset import DatasetError
from mrcnn.loader.augmentation import Flip, ScaleJitter
from mrcnn.loader.contract import check_dataset
from mrcnn.loader.example import ExampleSource, load_image_gt
from mrcnn.loader.targets import build_rpn_targets, generate_random_rois
from mrcnn.matterport.generator import DataGenerator, data_generator
from mrcnn.structures.anchors import image_anchors
from tests.support import Data, tiny_config


def returning(masks=None, class_ids=None, image=None):
    dataset = Data(3)
    real_masks, real_ids = dataset.load_mask(0)
    result = masks(real_masks) if masks else real_masks, class_ids(real_ids) if class_ids else real_ids
    dataset.load_mask = lambda _: result
    if image is not None:
        dataset.load_image = lambda _: image
    return dataset


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"masks": lambda m: m[..., 0]}, r"image 0.*shape \(64, 64\) and class ids of shape.*\[height, width, N\]"),
        ({"class_ids": lambda ids: [*ids, 1]}, r"image 0.*masks of shape \(64, 64, \d\) and class ids of shape"),
        ({"class_ids": lambda ids: ids * 0 + 17}, "image 0.*class id 17.*NUM_CLASSES is 4.*map_source_class_id"),
        ({"class_ids": lambda ids: ids * 0}, "image 0.*class id 0, which is the background"),
        ({"class_ids": lambda ids: ["cat"] * len(ids)}, "image 0.*whole numbers"),
        ({"masks": lambda m: m[:40], "image": np.zeros((64, 40, 3), np.uint8)}, "image 0.*EXIF"),
        ({"image": np.zeros((3, 64, 64), np.uint8)}, "image 0.*IMAGE_CHANNEL_COUNT"),
    ],
)
def test_a_broken_contract_names_the_image(change, message):
    with pytest.raises(DatasetError, match=message):
        load_image_gt(returning(**change), tiny_config(), 0)


def test_datasets_are_refused_before_any_step():
    with pytest.raises(DatasetError, match=r"prepare\(\)"):
        check_dataset(utils.Dataset(), tiny_config(), "training")
    with pytest.raises(DatasetError, match="validation set has no images"):
        check_dataset(Data(0), tiny_config(), "validation")
    with pytest.raises(DatasetError, match=r"image \d.* has class id 3.*background too: set it to 4"):
        check_dataset(Data(), tiny_config(NUM_CLASSES=3), "training")


@pytest.mark.parametrize(
    "change",
    [
        {"masks": lambda m: m.astype(np.uint8), "class_ids": lambda ids: ids.tolist()},
        {"masks": lambda m: m * np.uint8(255), "class_ids": lambda ids: ids.astype(np.uint64)},
    ],
)
def test_masks_and_ids_may_come_in_other_types(change):
    config = tiny_config(IMAGE_MIN_DIM=128, IMAGE_MAX_DIM=128)
    for got, want in zip(*(load_image_gt(x, config, 0) for x in (returning(**change), Data())), strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_array_equal(got, want)


def test_sixteen_bit_values_are_kept_and_warned_about():
    dataset = returning(image=np.full((64, 64, 3), 40000, np.uint16))
    with pytest.warns(UserWarning, match="16-bit.*MEAN_PIXEL"):
        assert (ExampleSource(dataset, tiny_config(), 0).example(0).image == 40000).all()


@pytest.mark.parametrize("seed", range(5))
def test_rpn_targets_equal_a_brute_force_match(seed):
    config = tiny_config(RPN_TRAIN_ANCHORS_PER_IMAGE=4000)
    anchors, (_, _, class_ids, boxes, _) = image_anchors(config, (64, 64)), load_image_gt(Data(), config, seed)
    labels, _ = build_rpn_targets((64, 64), anchors, class_ids, boxes, config)
    ious = utils.compute_overlaps(anchors, boxes)
    positive = (ious.max(1) >= 0.7) | (ious == ious.max(0)).any(1)
    np.testing.assert_array_equal(labels, np.where(positive, 1, np.where(ious.max(1) < 0.3, -1, 0)))


def test_an_object_that_touches_no_anchor_makes_none_positive():
    anchors = np.array([[0.0, 0, 8, 8], [8, 8, 16, 16]])
    assert build_rpn_targets(None, anchors, [1], [[40, 40, 50, 50]], tiny_config())[0].tolist() == [-1, -1]


def test_an_empty_image_gives_a_full_set_of_negative_anchors():
    example = ExampleSource(Data(1, {0: "empty"}), tiny_config(TRAIN_ON_EMPTY_IMAGES=True), 0).example(0)
    assert example.anchor_labels.tolist() == [-1] * 32
    assert len(set(example.anchor_ids)) == 32


@pytest.mark.parametrize("augmentation", [Flip(0.5, 0.5), ScaleJitter(0.5, 2), [Flip(), ScaleJitter()]])
def test_built_in_augmentation_keeps_masks_on_their_shapes(augmentation):
    moved = 0
    for seed in range(8):
        np.random.seed(seed)
        image, _, _, _, masks = load_image_gt(Data(), tiny_config(), seed, augmentation=augmentation)
        painted, labelled = image.min(2) >= 90, masks.any(2)
        assert (painted ^ labelled).sum() <= 0.15 * labelled.sum() + 10
        moved += not np.array_equal(image, Data().load_image(seed))
    assert moved >= 4


def test_an_augmentation_that_changes_the_size_is_refused():
    with pytest.raises(ValueError, match=r"shapes that it was given.*\(32, 64, 3\)"):
        load_image_gt(Data(), tiny_config(), 0, augmentation=lambda image, masks: (image[:32], masks[:32]))


def test_a_draw_depends_on_the_seed_and_its_number_alone():
    def image(seed, draw, **options):
        source = ExampleSource(Data(1), tiny_config(), seed, augmentation=ScaleJitter(), **options)
        return source.example(draw).image.tobytes()

    np.random.seed(0)
    assert image(1, 5) == image(1, 5)
    assert len({image(1, 5), image(1, 6), image(2, 5)}) == 3
    assert image(1, 5, no_augmentation_sources=["shapes"]) == Data(1).load_image(0).tobytes()
    assert np.random.random() == np.random.RandomState(0).random_sample()


def test_random_rois_have_area_and_stay_in_the_image():
    np.random.seed(0)
    rois = generate_random_rois((40, 60), 500, np.array([1, 1]), np.array([[0, 0, 1, 1], [30, 50, 40, 60]]))
    assert rois.shape == (500, 4)
    assert (rois[:, 2:] > rois[:, :2]).all()
    assert ((rois >= 0) & (rois <= [40, 60, 40, 60])).all()


def test_the_generators_detection_targets_lead_back_to_the_objects():
    config = tiny_config()
    inputs, (class_ids, deltas, masks) = next(data_generator(Data(), config, random_rois=800, detection_targets=True))
    assert (inputs[7].shape, inputs[8].shape, masks.shape) == ((1, 800, 4), (1, 16, 4), (1, 16, 14, 14, 4))
    slots = np.flatnonzero(class_ids)
    own = class_ids[0, slots, 0]
    boxes = utils.apply_box_deltas(inputs[8][0, slots], deltas[0, slots, own] * config.BBOX_STD_DEV)
    assert len(slots) == 5
    assert (utils.compute_overlaps(boxes, inputs[5][0]).max(1) > 0.999).all()
    assert masks[0, slots, :, :, own].mean() > 0.3


def test_the_indexed_generator_covers_a_pass_in_any_order():
    batches = DataGenerator(Data(6), tiny_config(IMAGES_PER_GPU=2), True, None, 0, False)
    assert len(batches) == 3
    assert sorted(np.concatenate([batches[i][0][1][:, 0] for i in (2, 0, 1)])) == list(range(6))


def test_the_indexed_generator_takes_augmentation_and_gives_detection_targets():
    inputs, outputs = DataGenerator(Data(2), tiny_config(), False, Flip(1), 300, True)[1]
    np.testing.assert_allclose(inputs[0][0] + tiny_config().MEAN_PIXEL, Data().load_image(1)[:, ::-1], atol=1e-4)
    assert (inputs[7].shape, outputs[2].shape) == ((1, 300, 4), (1, 16, 14, 14, 4))
