import json
import shutil

import numpy as np
import pytest
from PIL import Image

from mrcnn import utils
from mrcnn.cli import main
from mrcnn.structures.anchors import best_anchor_overlaps, image_anchors
from mrcnn.training.checking import check
from mrcnn.training.checking.report import fit_anchors
from tests.datasets import exports
from tests.datasets.exports import scenes, write
from tests.support import Data, run_python, tiny_config


def run(capsys, *arguments):
    code = main(["check", *map(str, arguments)])
    return code, capsys.readouterr().out


def test_clean_data_is_counted_without_tensorflow(tmp_path):
    exports.coco(tmp_path, "train", scenes(0))
    exports.coco(tmp_path, "val", scenes(1, 2))
    script = "import sys; from mrcnn.cli import main; sys.exit(main(sys.argv[1:]) or 'tensorflow' in sys.modules)"
    report = json.loads(run_python("-c", script, "check", tmp_path, "--json"))
    names = [name for objects in (scenes(0) | scenes(1, 2)).values() for name, _ in objects]
    assert (report["images"], report["instances"], report["problems"]) == (5, len(names), [])
    assert report["classes"] == {name: names.count(name) for name in exports.CLASSES}
    assert report["splits"]["val"]["images"] == 2


def test_every_problem_comes_with_its_file(tmp_path, capsys):
    photos = scenes(0, 8) | {"empty": []}
    exports.coco(tmp_path, "train", photos)
    exports.coco(tmp_path, "val", scenes(1, 1))
    document, folder = exports.coco_document(photos), tmp_path / "train2017"
    outlines = [[5, 5, 5, 5, 5, 9], [70, 0, 90, 0, 90, 9], [50, 0, 90, 0, 90, 30]]
    for image_id, outline in enumerate(outlines):
        document["annotations"].append({"image_id": image_id, "category_id": 2, "segmentation": [outline]})
    document["annotations"][0]["iscrowd"] = 1
    write(tmp_path / "annotations/instances_train2017.json", document)
    write(folder / "фото 0-3.png", np.zeros((9, 9), np.uint8))
    (folder / "фото 0-4.png").write_bytes((folder / "фото 0-4.png").read_bytes()[:900])
    (folder / "фото 0-5.png").unlink()
    shutil.copy(folder / "фото 0-6.png", tmp_path / "val2017/фото 1-0.png")

    code, output = run(capsys, tmp_path, "--json", "--sheet", tmp_path / "sheet.png")
    report = json.loads(output)
    found = {problem["kind"]: problem["file"].rpartition(" ")[2].rpartition("/")[2] for problem in report["problems"]}
    kinds = ["zero_area", "outside", "past_border", "size_mismatch", "unreadable", "missing"]
    want = {kind: f"0-{index}.png" for index, kind in enumerate(kinds)}
    assert found == want | {"in_two_splits": "1-0.png", "no_objects": "empty.png"}
    assert (code, report["errors"], report["crowds"], len(report["problems"])) == (1, 5, 1, 8)
    assert Image.open(tmp_path / "sheet.png").size == (1920, 960)
    code, text = run(capsys, tmp_path)
    assert code == 1
    assert all(name in text for name in found.values())


def test_every_malformed_file_is_listed(tmp_path, capsys):
    exports.labelme(tmp_path, ".", scenes(0))
    write(tmp_path / "фото 0-0.json", '{"shapes": [')
    write(tmp_path / "фото 0-2.json", {"shapes": [{"label": "bolt", "points": "none"}]})
    code, output = run(capsys, tmp_path, "--json")
    files = sorted(x["file"][-8:] for x in json.loads(output)["problems"] if x["kind"] == "malformed")
    assert (code, json.loads(output)["images"], files) == (1, 1, ["0-0.json", "0-2.json"])
    code, output = run(capsys, tmp_path / "фото 0-0.json", "--json")
    assert (code, json.loads(output)["errors"]) == (1, 1)


def test_an_empty_mask_file_is_found(tmp_path):
    exports.mask_files(tmp_path, "train", scenes(0))
    write(tmp_path / "stage1_train/фото 0-1/masks/1.png", np.zeros((40, 64), np.uint8))
    write(tmp_path / "stage1_train/фото 0-2/masks/1.png", np.ones((64, 40), np.uint8))
    assert [problem.kind for problem in check(tmp_path).errors] == ["zero_area", "size_mismatch"]


def test_someones_own_dataset_is_checked_to_its_end():
    class Faulty(Data):
        def load_mask(self, image_id):
            masks, class_ids = super().load_mask(image_id)
            changes = {4: (masks[:50], class_ids), 5: (masks, class_ids + 9), 6: (masks & False, class_ids)}
            return changes.get(image_id, (masks, class_ids))

    report = check(Faulty(8, {0: "empty", 1: "unreadable", 2: "bug", 7: "nan"}), tiny_config())
    found = {problem.file.split()[1]: problem.kind for problem in report.problems}
    kinds = ["no_objects", "unreadable", "contract", None, "size_mismatch", "contract", "zero_area", "contract"]
    assert found == {str(index): kind for index, kind in enumerate(kinds) if kind}
    assert report.unusable == {"all": [1, 2, 4, 5, 7]}
    with pytest.raises(ValueError, match="prepare"):
        check(utils.Dataset())


def test_the_best_anchor_is_that_of_a_search_through_all():
    rng, config = np.random.default_rng(0), tiny_config(RPN_ANCHOR_SCALES=(8, 16, 32, 64), RPN_ANCHOR_STRIDE=2)
    corners = rng.uniform(0, 90, (200, 2))
    boxes = np.hstack([corners, corners + rng.uniform(1, 90, (200, 2))])
    want = utils.compute_overlaps(image_anchors(config, (256, 256)), boxes).max(0)
    got = best_anchor_overlaps(boxes, config.RPN_ANCHOR_SCALES, config.RPN_ANCHOR_RATIOS, config.BACKBONE_STRIDES, 2)
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_scales_are_suggested_that_match_small_objects():
    corners = np.random.default_rng(0).integers(0, 50, (40, 2))
    fit = fit_anchors(np.hstack([corners, corners + 8]), tiny_config(RPN_ANCHOR_SCALES=(32, 64, 128)))
    assert (fit.unmatched, fit.suggested_scales, fit.unmatched_with_suggested) == (40, [8, 16, 32], 0)
    assert "cannot match 40 of 40 objects. RPN_ANCHOR_SCALES=8,16,32" in str(fit)
