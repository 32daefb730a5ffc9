"""TIFF stacks in `mrcnn detect`, and in the model that `mrcnn.load` gives."""

import json

import numpy as np
import pytest
import tifffile

import mrcnn
from mrcnn import datasets
from mrcnn.cli import detect as command
from mrcnn.cli import main
from tests.support import TRAINED, Data

PHOTOS = np.stack([Data().load_image(index) for index in range(4)])
# [T, C, H, W] in 16 bits.
DEEP = np.moveaxis(PHOTOS, 3, 1).astype(np.uint16) * 257


@pytest.fixture(scope="module")
def model():
    return mrcnn.load(TRAINED, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0.3, INTENSITY_SCALING="bit_depth")


@pytest.fixture
def detect(model, monkeypatch, tmp_path):
    """The command, spared the building of its model."""
    monkeypatch.setattr(command, "_open_model", lambda *_: model)
    return lambda source, *more: main(["detect", *map(str, [TRAINED, source, "--out", tmp_path / "out", *more])])


def scores_by_name(folder):
    written = json.loads((folder / "detections.json").read_text())
    return {
        image["file_name"]: [each["score"] for each in written["annotations"] if each["image_id"] == image["id"]]
        for image in written["images"]
    }


def scores_of(model, photos):
    scores = [pytest.approx(found.scores.tolist(), abs=1e-5) for found in model(list(photos))]
    assert any(each.expected for each in scores)
    return scores


def test_each_plane_is_an_image_and_is_saved_at_its_depth(model, detect, tmp_path):
    (folder := tmp_path / "in").mkdir()
    tifffile.imwrite(folder / "cells.tif", DEEP[:3], imagej=True, metadata={"axes": "TCYX"})
    tifffile.imwrite(folder / "cells_000001.tif", PHOTOS[3])
    assert detect(folder, "--save-frames") == 0
    names = [*(f"cells.tif_00000{page}.tif" for page in range(3)), "cells_000001.tif"]
    assert scores_by_name(tmp_path / "out") == dict(zip(names, scores_of(model, PHOTOS), strict=True))
    assert len(list((tmp_path / "out/drawn").iterdir())) == 4
    np.testing.assert_array_equal(datasets.read_image(tmp_path / "out/frames" / names[2]), np.moveaxis(DEEP[2], 0, 2))

    found = model(folder / "cells.tif")
    assert [each.page for each in found] == [0, 1, 2]
    assert [each.scores.tolist() for each in found] == scores_of(model, PHOTOS[:3])
    assert [each[:1].page for each in model(sorted(folder.iterdir()))] == [0, 1, 2, None]


def test_pages_of_unknown_meaning_need_the_flag(model, detect, tmp_path, capsys):
    tifffile.imwrite(path := tmp_path / "a.tif", DEEP[:, 0], photometric="minisblack")
    assert detect(path) != 0
    assert "--stack images" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r'a\.tif has 4 pages .* takes 3 channel.*stack="images"'):
        model(path)
    want = scores_of(model, PHOTOS[..., 0])
    assert detect(path, "--stack", "images") == 0
    assert list(scores_by_name(tmp_path / "out").values()) == want
    assert [each.scores.tolist() for each in model(path, stack="images")] == want
    with pytest.raises(ValueError, match="stack: expected"):
        model(path, stack="z")


def test_as_many_pages_as_the_model_has_channels_are_read_so_with_a_warning(model, tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", DEEP[1], photometric="minisblack")
    with pytest.warns(UserWarning, match="does not say what its pages are"):
        assert [model(path).scores.tolist()] == scores_of(model, PHOTOS[1:2])


def test_two_channels_are_not_taken_for_grey_and_alpha(model, tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", DEEP[0, :2], imagej=True, metadata={"axes": "CYX"})
    with pytest.raises(ValueError, match=r"IMAGE_CHANNEL_COUNT = 3 .*\(64, 64, 2\)"):
        model(path)
