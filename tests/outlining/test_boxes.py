"""Learning from boxes and scoring by them. The outlines are put into the cache, so SAM neither runs nor is fetched."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mrcnn
from mrcnn import datasets
from mrcnn.cli import main
from mrcnn.datasets.dataset import DatasetError
from mrcnn.datasets.splits.origins import unchanged_predictions
from mrcnn.datasets.splits.stored import subset
from mrcnn.datasets.true_masks import has_true_mask, true_mask_share
from mrcnn.evaluation.scoring import score
from mrcnn.loader.augmentation import Flip, Zoom
from mrcnn.loader.batches import collate
from mrcnn.loader.example import Example, ExampleSource
from mrcnn.loader.loader import Loader
from mrcnn.loader.workers import WorkerPool
from mrcnn.outlining import outliner
from mrcnn.outlining.cache import OutlineCache
from mrcnn.outlining.datasets import for_training
from mrcnn.structures.patches import Patches
from mrcnn.training.recipe.keypoints import for_keypoints
from mrcnn.training.renumbering import with_class_order
from tests.outlining.discs import BOXES, SIDE, Discs, annotation, disc, iou, photo, write_coco
from tests.support import ROOT, tiny_config

pytestmark = pytest.mark.filterwarnings("ignore:.*only a box", "ignore:Most of SAM")
SETTINGS = {"IMAGE_MIN_DIM": SIDE, "IMAGE_MAX_DIM": SIDE, "USE_MINI_MASK": False, "IMAGE_RESIZE_MODE": "fit"}
DISCS = [disc(box) for box in BOXES]


class Machine:
    """One of several threads that sum as a cluster's machines do."""

    def __init__(self, machine=0, values=None, barrier=None):
        self.values, self.barrier = values or [0], barrier or threading.Barrier(1)
        self.machine, self.machines = machine, len(self.values)

    def sum_over_machines(self, values):
        self.values[self.machine] = values
        self.barrier.wait()
        total = np.sum(self.values, 0)
        self.barrier.wait()
        return total


@pytest.fixture(autouse=True)
def no_sam(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("MRCNN_SAM_WEIGHTS", str(tmp_path / "absent"))
    # An earlier test may have left SAM in this process.
    monkeypatch.setattr(outliner, "_load", outliner._load.__wrapped__)


def remember(masks=DISCS, qualities=(1, 1), boxes=BOXES, image=None):
    cache = OutlineCache()
    file = cache.file_for(photo() if image is None else image, boxes)
    cache.write(file, outliner.Outlines(Patches.from_dense(np.dstack(masks)), np.array(qualities, np.float32)))
    return file


def source_of(dataset, augmentation=None, **settings):
    config = tiny_config(**SETTINGS | settings)
    return ExampleSource(for_training(dataset, dataset, config, Machine())[0], config, 0, augmentation=augmentation)


def test_the_outline_is_the_mask_and_the_labelled_box_stays_the_box():
    loose = BOXES + np.array([-1, -1, 1, 1])
    remember(boxes=loose, qualities=(1, 0))
    example = source_of(Discs(boxes=loose)).example(0)
    assert (example.gt_boxes.tolist(), example.labels["has_mask"].tolist()) == (loose.tolist(), [True, False])
    np.testing.assert_array_equal(example.gt_masks[0], DISCS[0])
    mini = source_of(Discs(boxes=loose), USE_MINI_MASK=True, MINI_MASK_SHAPE=(50, 50)).example(0).gt_masks[0]
    np.testing.assert_array_equal(mini, DISCS[0][9:59, 7:57])


def turned(image, masks):
    return np.rot90(image), np.rot90(masks)


class WithCentres(Discs):
    def load_keypoints(self, image_id):
        return np.array([[[32, 34, 2]], [[86, 90, 2]]])


def test_keypoints_with_only_boxes_get_no_mask_head():
    assert for_keypoints(subset(WithCentres(2), [1]), True) == {"NUM_KEYPOINTS": 1, "USE_MASKS": False}


def test_outlines_and_keypoints_follow_the_pixels_through_augmentation():
    remember()
    source = source_of(WithCentres(), [Zoom(0.7, 2.5), Flip(0.5, 0.5), turned], NUM_KEYPOINTS=1)
    examples = [each for each in map(source.example, range(20)) if isinstance(each, Example)]
    assert len(examples) > 10
    for example in examples:
        assert iou(example.gt_masks.any(0), example.image[..., 0] > 120) > 0.9
        for mask, box, ((x, y, visible),) in zip(example.gt_masks, example.gt_boxes, example.gt_keypoints, strict=True):
            assert mask[int(y), int(x)] or not visible
            # A crop that holds only a corner of a box must not keep all of that corner as the object.
            assert mask.any() or min(box[2:] - box[:2]) <= 2


def test_only_the_boxes_of_mixed_data_are_outlined_and_a_turned_one_holds_its_outline(tmp_path):
    diamond = annotation([20, 18, 48, 46], attributes={"rotation": 45})
    labels = [annotation(BOXES[1], outlined=True), annotation([0, 100, 20, 120], iscrowd=1), diamond]
    data = datasets.load(write_coco(tmp_path / "data", labels))
    given = data.load_mask(0)[0]
    assert (has_true_mask(data, 0, 3).tolist(), true_mask_share(data)) == ([True, False, False], 0.5)
    remember(DISCS[:1], [1], data.load_boxes(0)[0][2:])
    example = source_of(data).example(0)
    assert example.labels["has_mask"].tolist() == [True, False, True]
    np.testing.assert_array_equal(example.gt_masks[0], given[..., 0])
    np.testing.assert_array_equal(example.gt_masks[2], DISCS[0] & given[..., 2])


def test_data_that_is_mostly_masks_trains_without_sam(tmp_path):
    data = datasets.load(write_coco(tmp_path / "data", [annotation(BOXES[0], outlined=True), annotation(BOXES[1])]))
    with pytest.warns(UserWarning, match="Without SAM.*MRCNN_SAM_WEIGHTS"):
        assert source_of(data).example(0).labels["has_mask"].tolist() == [True, False]
    for format in ("yolo", "labels"):
        assert "1 box(es) became rectangular masks" in str(datasets.write(data, tmp_path / format, format))


def test_views_of_a_dataset_know_that_it_has_only_boxes():
    view = with_class_order(subset(Discs(3), [2, 0]), ["BG", "other", "disc"])
    assert (true_mask_share(view), true_mask_share(datasets.Shapes(range(2), 64))) == (0, 1)


def test_a_16_bit_image_is_outlined_as_the_run_scales_it():
    class Deep(Discs):
        def load_image(self, image_id):
            return super().load_image(image_id).astype(np.uint16) * 257

    remember()
    assert source_of(Deep(), INTENSITY_SCALING="bit_depth").example(0).labels["has_mask"].all()


@pytest.mark.parametrize("change", ["pixels", "boxes", "damage"])
def test_other_pixels_other_boxes_or_a_damaged_entry_need_sam_and_the_error_names_both_fixes(change):
    file = remember(image=photo(change == "pixels" and 1), boxes=BOXES + (change == "boxes"))
    if change == "damage":
        file.write_bytes(file.read_bytes()[:-3])
    with pytest.raises(OSError, match=r"USE_MASKS=False.*MRCNN_SAM_WEIGHTS"):
        source_of(Discs())


def test_a_cache_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    with pytest.warns(UserWarning, match="next run makes them again"):
        file = remember()
    assert OutlineCache().read(file, (SIDE, SIDE)) is None


def test_boxes_that_change_after_outlining_are_refused():
    remember()
    source = source_of(Discs())
    source.dataset.boxes = BOXES + 1
    with pytest.raises(DatasetError, match="not those that were outlined"):
        source.example(0)


def test_each_machine_gets_all_outlines_though_the_shares_differ_in_length():
    for seed in range(4):
        remember(image=photo(seed))
    values, barrier, config = [0] * 3, threading.Barrier(3, timeout=60), tiny_config(**SETTINGS)

    def outlined(machine):
        data = for_training(Discs(4), Discs(), config, Machine(machine, values, barrier))[0]
        return all(ExampleSource(data, config, 0).example(n).labels["has_mask"].all() for n in range(4))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(outlined, range(3))) == [True] * 3


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_get_the_outlines(method):
    remember()
    source = source_of(Discs(), DATA_START_METHOD=method)
    with contextlib.closing(WorkerPool([source], 1, source.config)) as pool:
        np.testing.assert_array_equal(Loader(source, pool, 1).next_batch().examples[0].gt_masks, DISCS)


@pytest.mark.parametrize("head", ["mask", "fine_mask"])
def test_a_doubtful_outline_trains_the_boxes_and_not_the_masks(head):
    import tensorflow as tf

    from mrcnn.training.trainer import network_for_training

    terms, network = [], None
    for qualities in ((1, 1), (1, 0), (0, 0)):
        remember(qualities=qualities)
        source = source_of(Discs(), MASK_HEAD=head, USE_GT_ROIS=True)
        network = network or network_for_training(source.config).network
        batch = {**collate([source.example(0)]), "anchors": network.pyramid.anchors((SIDE, SIDE))}
        losses = network.losses(tf.nest.map_structure(tf.constant, batch), False)
        terms.append([float(losses[name].terms) for name in ("mrcnn_mask_loss", "mrcnn_bbox_loss")])
    masks, boxes = np.transpose(terms)
    assert masks[0] > masks[1] > masks[2] == 0
    assert boxes[0] == boxes[1] == boxes[2] > 0


def detector(*results):
    """Each of `results` is an image's (box, mask, score) triples."""
    remaining = iter(results)

    def detect(image):
        boxes, masks, scores = zip(*next(remaining), strict=True)
        return {"rois": np.array(boxes), "class_ids": [1] * len(boxes), "scores": scores, "masks": np.dstack(masks)}

    return detect


def test_mixed_labels_are_matched_by_what_each_has_and_mask_ap_counts_only_true_masks(tmp_path):
    first, second = annotation(BOXES[0], outlined=True), annotation(BOXES[1])
    data = datasets.load(write_coco(tmp_path / "data", [first, second], [second]))
    # The second object's mask shares little with its rectangle, and its box has an IoU of 0.75.
    speck, short = disc([85, 81, 95, 91]), BOXES[1] - [0, 0, 10, 0]
    right = [(short, speck, 0.9), (BOXES[0], data.load_mask(0)[0][..., 0], 0.6)]
    result = score(detector(right, [(BOXES[1], speck, 0.9), (BOXES[0], DISCS[0], 0.8)]), data)
    assert (result.mask["AP"], result.recall, result.precision) == (pytest.approx(1), 1, 0.75)
    assert "2 of the 3 objects have only a box" in str(result)


@pytest.mark.parametrize("format", ["labelme", "coco-polygons", "via"])
def test_an_export_has_model_labelled_outlines_and_doubtful_ones_stay_boxes(tmp_path, capsys, format):
    data = write_coco(tmp_path / "data", list(map(annotation, BOXES)), [annotation(BOXES[0], outlined=True)])
    remember(qualities=(1, 0))
    assert main(["dataset", str(data), str(tmp_path / "out"), "--format", format, "--outline"]) == 0
    assert "1 box(es) became SAM's outlines, and 1 did not" in capsys.readouterr().out
    back = datasets.load(tmp_path / "out")
    assert iou(back.load_mask(0)[0][..., 0], DISCS[0]) > 0.95
    assert (has_true_mask(back, 0, 2).tolist(), unchanged_predictions(back, [0, 1])) == ([True, False], {0})


def test_check_needs_no_sam(tmp_path):
    assert not mrcnn.check(write_coco(tmp_path / "data", *[list(map(annotation, BOXES))] * 2)).errors


@pytest.mark.slow
def test_a_plain_detector_and_a_run_of_format_2_need_no_sam(tmp_path):
    options = {"weights": "none", "BACKBONE": "tiny", "size": 64, "device": "cpu", "DATA_WORKERS": 0, "out": tmp_path}
    data = Discs(2), Discs(first=2)
    run = mrcnn.train(*data, epochs=1, USE_MASKS=False, **options)
    record = json.loads((run.folder / "run.json").read_text())
    earlier = json.loads((ROOT / "tests/training/stored/record2/run.json").read_text())
    record["recipe"]["defaults"] = earlier["recipe"]["defaults"]
    (run.folder / "run.json").write_text(json.dumps(record | {"format": 2}))
    resumed = mrcnn.train(*data, epochs=2, USE_MASKS=True, resume=True, **options)
    assert json.loads((resumed.folder / "history.json").read_text())["epochs"][-1]["mrcnn_mask_loss"] > 0
