"""Outlines of drawn shapes, whose masks are known, and the parts around the network."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

from mrcnn.outlining.outliner import SAM, Outlines, _input_for, _windows, is_doubtful, outline
from mrcnn.structures.patches import Patches, within
from mrcnn.weights.sam import read_sam
from tests.support import run_python


def scene(size, places):
    """Draw a triangle or a tilted ellipse at each (y, x, radius). Returns the image and the shapes' masks."""
    image, placed = np.random.default_rng(0).integers(40, 60, (*size, 3), np.uint8), []
    for n, (y, x, r) in enumerate(places):
        piece = np.zeros((2 * r + 1, 2 * r + 1), np.uint8)
        if n % 2:
            cv2.ellipse(piece, (r, r), (r, r // 2), 40, 0, 360, 1, -1)
        else:
            cv2.fillPoly(piece, [np.array([[0, 0], [2 * r, r // 2], [r // 2, 2 * r]])], 1)
        image[y - r : y + r + 1, x - r : x + r + 1][piece > 0] = 230, 120 + n, 90
        placed.append((y - r, x - r, piece > 0))
    return image, Patches.trimmed(size, placed)


def ious(found, truth):
    shared = [
        (within(box, *placed) & piece).sum()
        for placed, box, piece in zip(found.placed(), truth.boxes.tolist(), truth.pieces, strict=True)
    ]
    return np.array([n / (a.sum() + b.sum() - n) for n, a, b in zip(shared, found.pieces, truth.pieces, strict=True)])


@pytest.mark.slow
def test_small_and_large_shapes_in_a_wide_image():
    places = [(150, 5000, 140), *((30 + 50 * (n % 6), 40 + 50 * (n // 6), 12 + n % 8) for n in range(60))]
    image, truth = scene((320, 6000), places)
    found = outline(image, truth.boxes, exact=True)
    # A filled box would score about 0.5.
    assert ious(found.masks, truth).min() > 0.85
    assert (found.masks.boxes[:, :2] >= truth.boxes[:, :2]).all()
    assert (found.masks.boxes[:, 2:] <= truth.boxes[:, 2:]).all()
    assert found.qualities.dtype == np.float32
    assert not is_doubtful(found, truth.boxes).any()


@pytest.mark.slow
def test_only_a_detectors_box_may_be_passed_and_threads_agree():
    image, truth = scene((64, 80), [(20, 20, 16), (42, 58, 18)])
    boxes = truth.boxes + np.array([2.2, 2.2, -2.2, -2.2])
    with ThreadPoolExecutor(3) as pool:
        loose, again, cut = pool.map(lambda x: outline(image.mean(2), boxes, exact=x), (False, False, True))
    assert ious(loose.masks, truth).min() > 0.85
    assert (loose.masks.boxes[:, :2] < boxes[:, :2]).all()
    np.testing.assert_array_equal(cut.masks.boxes, np.rint(boxes))
    np.testing.assert_equal(loose.masks.pieces, again.masks.pieces)


@pytest.mark.slow
def test_odd_boxes_keep_their_places():
    image, truth = scene((64, 80), [(20, 20, 16)])
    boxes = np.array([[5, 5, 5, 30], [70, 0, 90, 20], truth.boxes[0], [-9, -9, 99, 99], [63.8, 79.8, 64, 80]])
    found = outline(image, boxes, exact=True)
    assert is_doubtful(found, boxes)[:3].tolist() == [True, True, False]
    assert not found.masks.boxes[:2].any()
    assert found.masks.dense().shape == (64, 80, 5)


@pytest.mark.slow
def test_replicas_can_follow_and_outlines_work_in_their_scope():
    run_python(
        "-c",
        """
import numpy as np
from mrcnn.outlining.outliner import outline
image = np.pad(np.full((20, 20), 255), 10)
first = outline(image, [[10, 10, 30, 30]], exact=True)
import tensorflow as tf
from mrcnn.network.distribute.replicas import local_replicas
assert len(tf.config.list_logical_devices("CPU")) >= 4
with local_replicas(4, "cpu").strategy.scope():
    assert outline(image, [[10, 10, 30, 30]], exact=True).qualities == first.qualities
""",
    )


def test_no_boxes_need_no_tensorflow_and_no_weights():
    run_python(
        "-c",
        """
import os, sys, numpy as np
os.environ["MRCNN_SAM_WEIGHTS"] = "absent"
from mrcnn.outlining.outliner import is_doubtful, outline
for exact in (False, True):
    found = outline(np.zeros((5, 7)), np.zeros((0, 4)), exact=exact)
    assert found.masks.dense().shape == (5, 7, 0) and is_doubtful(found, np.zeros((0, 4))).shape == (0,)
assert "tensorflow" not in sys.modules
""",
    )


@pytest.mark.parametrize(
    ("shape", "boxes", "words"),
    [((1, 8, 8, 3), [], "one loaded image"), ((8, 8), [[0, 0, np.nan, 4]], "finite"), ((8, 8), [0, 0, 4, 4], "wrap")],
)
def test_bad_arguments_are_named(shape, boxes, words):
    with pytest.raises(ValueError, match=words):
        outline(np.zeros(shape), np.array(boxes), exact=True)


@pytest.mark.parametrize(("size", "most"), [((900, 1300), 1), ((300, 9000), 16), ((6000, 6000), 70)])
def test_few_windows_hold_every_box_once_with_enough_pixels(size, most):
    rng = np.random.default_rng(1)
    extents = np.minimum(4 + rng.pareto(1.5, (3000, 2)) * 15, size)
    corners = rng.random((3000, 2)) * (size - extents)
    boxes = np.hstack([corners, corners + extents]).clip(0, np.tile(size, 2))
    windows = list(_windows(size, boxes))
    assert len(windows) <= most
    assert sorted(np.concatenate([members for _, members in windows])) == list(range(3000))
    for window, members in windows:
        assert (boxes[members, :2] >= window[:2]).all()
        assert (boxes[members, 2:] <= window[2:]).all()
        sides, scale = extents[members].max(1), 1024 / (window[2:] - window[:2]).max()
        assert (1.4 * scale * sides >= np.minimum(sides, 32)).all()


@pytest.mark.parametrize(
    ("pixel", "rgb"),
    [([9], [9, 9, 9]), ([10, 30], [10, 30, 20]), ([1, 0, 255], [1, 0, 255]), ([3, 6, 9, 0, 90], [31, 32, 33])],
)
def test_any_channels_become_three(pixel, rgb):
    np.testing.assert_allclose(
        _input_for(np.full((20, 30, len(pixel)), pixel, np.uint8)), np.full((512, 512, 3), rgb), 1e-5
    )


def test_doubt_comes_from_a_low_estimate_or_a_mask_that_spans_little_of_its_box():
    masks = Patches.from_boxes((50, 50), [[0, 0, 20, 20], [0, 0, 20, 20], [0, 0, 20, 8], [30, 30, 50, 50]])
    boxes = np.array([[0, 0, 20, 20]] * 3 + [[30, 30, 90, 90]])
    assert is_doubtful(Outlines(masks, np.float32([0.9, 0.5, 0.9, 0.9])), boxes).tolist() == [False, True, True, False]


def test_local_weights_are_found_and_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("MRCNN_SAM_WEIGHTS", str(folder := tmp_path / SAM))
    folder.mkdir(parents=True)
    with pytest.raises(FileNotFoundError, match="MRCNN_SAM_WEIGHTS"):
        read_sam()
    (file := folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match="git lfs pull"):
        read_sam()
    save_file(video := {"memory_encoder.weight": np.zeros(1)}, file)
    with pytest.raises(ValueError, match="another model"):
        read_sam()
    save_file({**video, (key := "vision_encoder.backbone.blocks.10.proj.weight"): np.zeros((768, 384))}, file)
    assert list(read_sam()) == [key]
    monkeypatch.delenv("MRCNN_SAM_WEIGHTS")
    monkeypatch.chdir(tmp_path)
    assert list(read_sam()) == [key]


def test_a_failed_download_names_the_way_round_it(monkeypatch):
    def offline(*_):
        raise ConnectionError("no route")

    monkeypatch.delenv("MRCNN_SAM_WEIGHTS", raising=False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(OSError, match=r"set MRCNN_SAM_WEIGHTS to its path.*no route"):
        read_sam()
