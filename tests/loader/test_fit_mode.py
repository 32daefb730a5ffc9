"""IMAGE_RESIZE_MODE "fit": little padding, and batches of like shape."""

import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mrcnn.loader.batches import padded_to
from mrcnn.loader.example import ExampleSource, load_image_gt
from mrcnn.loader.loader import Loader, MachineShare
from mrcnn.loader.workers import WorkerPool
from mrcnn.structures.anchors import image_anchors
from mrcnn.structures.boxes import apply_box_deltas
from mrcnn.utils import Dataset
from tests.support import tiny_config


class Oblongs(Dataset):
    """A white block on grey."""

    def __init__(self, sizes):
        super().__init__()
        self.add_class("oblongs", 1, "block")
        for index, (height, width) in enumerate(sizes):
            self.add_image("oblongs", index, None, height=height, width=width)
        self.prepare()

    def load_mask(self, image_id):
        mask = np.zeros((self.image_info[image_id]["height"], self.image_info[image_id]["width"], 1), bool)
        mask[10:-10, 20:-10] = True
        return mask, np.array([1])

    def load_image(self, image_id):
        return np.where(self.load_mask(image_id)[0], 255, 50).astype(np.uint8).repeat(3, 2)


def fitting(**settings):
    return tiny_config(**{"IMAGE_RESIZE_MODE": "fit", "IMAGE_MIN_DIM": 100, "IMAGE_MAX_DIM": 200, **settings})


@pytest.mark.parametrize(
    ("conventions", "size", "shape", "window", "padding"),
    [
        ("matterport", (150, 500), (64, 256), [2, 28, 62, 228], 0),
        ("matterport", (150, 180), (192, 192), [21, 6, 171, 186], 0),
        ("torchvision", (150, 500), (64, 224), [0, 0, 60, 200], 124),
        ("torchvision", (150, 181), (128, 128), [0, 0, 100, 120], 124),
    ],
)
def test_the_canvas_and_the_mask_on_it(conventions, size, shape, window, padding):
    image, meta, _, _, masks = load_image_gt(Oblongs([size]), fitting(CONVENTIONS=conventions), 0)
    assert (image.shape[:2], meta[7:11].tolist(), image[-1, -1, 0]) == (shape, window, padding)
    assert (masks[..., 0] != (image[..., 0] > 152)).sum() <= 0.04 * masks.sum()


@pytest.mark.parametrize("conventions", ["matterport", "torchvision"])
@pytest.mark.parametrize("anchor_stride", [1, 2])
def test_more_padding_leaves_the_anchors_on_their_object(conventions, anchor_stride):
    grid = {"RPN_ANCHOR_SCALES": (4, 8, 16, 32, 110), "RPN_ANCHOR_STRIDE": anchor_stride}
    config = fitting(CONVENTIONS=conventions, USE_MINI_MASK=False, **grid)
    example = ExampleSource(Oblongs([(100, 150)]), config, 0).example(0)
    padded = padded_to(example, (192, 256), config)
    before, after = (image_anchors(config, x.image.shape)[x.anchor_ids] for x in (example, padded))
    np.testing.assert_allclose(after[:, 2:] - after[:, :2], before[:, 2:] - before[:, :2])
    assert np.abs(after - before).max() <= (0 if conventions == "matterport" else 22)
    positive = padded.anchor_labels > 0
    aimed_at = apply_box_deltas(after[positive], padded.anchor_deltas[positive] * config.RPN_BBOX_STD_DEV)
    np.testing.assert_allclose(aimed_at, example.gt_boxes.repeat(positive.sum(), 0), atol=1e-3)
    assert padded.gt_masks.shape[1:] == padded.image.shape[:2] == tuple(padded.meta[4:6]) == (192, 256)


def test_batches_are_of_one_shape_and_a_pass_holds_every_image():
    config, data = fitting(), Oblongs([(50, 200), (200, 50)] * 23)
    source = ExampleSource(data, config, 0, batch_size=4)
    loader = Loader(source, WorkerPool([source], 0, config), 4)
    batches = [loader.next_batch() for _ in range(23)]
    ids = [example.image_id for batch in batches for example in batch.examples]
    assert sorted(ids[:46]) == sorted(ids[46:]) == list(range(46))
    # One mixed batch in each pass, and one where they meet.
    assert [batch.canvas for batch in batches].count((256, 256)) <= 3


MIXED = [(50, 200), (200, 50), (60, 60), (90, 200), (200, 120), (130, 200)] * 9


def canvas_loader(data, batch_size=8, **options):
    config = fitting(CONVENTIONS="torchvision")
    source = ExampleSource(data, config, 0, batch_size=8)
    return Loader(source, WorkerPool([source], 0, config), batch_size, **options)


def described(batch):
    return batch.canvas, sorted(example.image_id for example in batch.examples)


def test_large_batches_share_a_few_canvases_and_every_image_gets_its_turn():
    loader = canvas_loader(Oblongs(MIXED))
    batches = [loader.next_batch() for _ in range(54)]
    assert len({batch.canvas for batch in batches}) == 4
    own = sum(np.prod(example.image.shape[:2]) for batch in batches for example in batch.examples)
    assert sum(8 * np.prod(batch.canvas) for batch in batches) < 1.2 * own
    turns = Counter(example.image_id for batch in batches for example in batch.examples)
    assert len(turns) == len(MIXED)
    assert set(turns.values()) <= {7, 8, 9}


def test_canvases_resume_from_a_stored_cursor_and_a_run_without_them_keeps_its_order():
    data = Oblongs(MIXED)
    first = canvas_loader(data)
    for _ in range(9):
        first.next_batch()
    second = canvas_loader(data, cursor=json.loads(json.dumps(first.cursor)))
    assert [described(second.next_batch()) for _ in range(9)] == [described(first.next_batch()) for _ in range(9)]
    plain = canvas_loader(data, cursor=16)
    assert [x.image_id for x in plain.next_batch().examples] == [plain.source.image_id(n) for n in range(16, 24)]


def test_machines_that_swap_statuses_a_step_late_take_one_machines_batches_without_waiting():
    class Patchy(Oblongs):
        def load_mask(self, image_id):
            masks, class_ids = super().load_mask(image_id)
            return masks, class_ids * (-1 if image_id % 13 == 0 else 1)

    data, meeting, table, waits = Patchy(MIXED), threading.Barrier(2, timeout=60), {}, []

    def machine(index):
        def total(values):
            table[index] = values
            meeting.wait()
            result = sum(table.values())
            meeting.wait()
            return result

        def waiting_total(values):
            waits.append(len(batches))
            return total(values)

        batches, sent = [], []
        loader = canvas_loader(data, 4, share=MachineShare(index, 2, waiting_total))
        for _ in range(20):
            batches.append(described(loader.next_batch()))
            ticket, status = loader.status()
            sent.append((ticket, total(status)))
            if len(sent) > 2:
                loader.merge_status(*sent.pop(0))
        return batches

    with ThreadPoolExecutor(2) as threads:
        parts = list(threads.map(machine, range(2)))
    alone = canvas_loader(data)
    for (canvas, first), (other_canvas, second) in zip(*parts, strict=True):
        assert (canvas, sorted(first + second)) == described(alone.next_batch())
        assert other_canvas == canvas
    assert max(waits) <= 2
