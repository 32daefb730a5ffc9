"""A model's outlines that nobody has changed are no truth to validate on."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from pycocotools import mask as coco_mask

from mrcnn import datasets
from mrcnn.datasets.file_search import PREDICTIONS_DESCRIPTION
from mrcnn.datasets.writers import WRITTEN_FORMATS
from tests.datasets.exports import write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
COUNT = 10


@pytest.fixture
def detections(tmp_path):
    """A COCO file with scores. Its objects overlap, and the last image has none."""
    shapes, images, objects = datasets.Shapes(range(COUNT), 64), [], []
    for n in range(COUNT):
        write(tmp_path / f"found/{n}.png", shapes.load_image(n))
        images.append({"id": n, "file_name": f"{n}.png", "height": 64, "width": 64})
        masks, class_ids = shapes.load_mask(n)
        masks = np.dstack([masks, np.roll(masks[..., 0], 3, 0)])
        for code, class_id in zip(coco_mask.encode(np.asfortranarray(masks, np.uint8)), [*class_ids, 1], strict=True):
            entry = {"id": len(objects), "image_id": n, "category_id": int(class_id), "score": 0.9 - len(objects) / 100}
            objects += [entry | {"segmentation": code | {"counts": code["counts"].decode()}}] * (n < COUNT - 1)
    categories = [{"id": n, "name": name} for n, name in enumerate(shapes.class_names) if n]
    return write(tmp_path / "found/scored.json", {"images": images, "annotations": objects, "categories": categories})


def stems(dataset):
    return {Path(info["path"]).stem for info in dataset.image_info}


def truth_in(folder):
    """The images that would be scored if the folder were a test set."""
    return stems(datasets.held_out({"test": datasets.load(folder)}))


def edit(file, change):
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document, indent=1, sort_keys=True))


@pytest.mark.parametrize("format", WRITTEN_FORMATS)
def test_an_export_of_detections_only_trains_and_so_does_its_conversion(tmp_path, detections, format):
    datasets.write(detections, tmp_path / "a", format)
    datasets.write(tmp_path / "a", tmp_path / "b", "via")
    for path in (detections, tmp_path / "a", tmp_path / "b"):
        assert datasets.load(path, "train").num_images == COUNT
        with pytest.raises(ValueError, match=r"a model's own outlines.*Correct some"):
            datasets.held_out(datasets.load_splits(path))


def test_yolo_is_given_no_outlines_of_a_model_to_validate_on(tmp_path, detections):
    datasets.write(detections, tmp_path / "a", "yolo")
    assert yaml.safe_load((tmp_path / "a/data.yaml").read_text())["val"] is None


def test_only_the_corrected_images_of_one_file_are_truth(tmp_path, detections):
    def correct(document):
        first = {each["image_id"]: each for each in reversed(document["annotations"])}
        first[1]["segmentation"][0][0] -= 6
        first[2]["category_id"] = first[2]["category_id"] % 3 + 1
        document["annotations"].remove(first[3])
        document["annotations"].append(first[4] | {"id": 999, "image_id": COUNT})

    datasets.write(detections, tmp_path / "a", "coco-polygons")
    edit(tmp_path / "a/annotations/instances_default.json", correct)
    datasets.write(tmp_path / "a", tmp_path / "b", "cvat")
    assert truth_in(tmp_path / "a") == truth_in(tmp_path / "b") == {"0", "1", "2", "9"}
    train, val = (stems(datasets.load(tmp_path / "a", side)) for side in ("train", "val"))
    assert (len(train | val), len(val), val <= {"0", "1", "2", "9"}) == (COUNT, 1, True)


def test_saving_again_is_no_correction(tmp_path, detections):
    def save_again(document):
        document["shapes"].reverse()
        for shape in document["shapes"]:
            shape["points"], shape["label"] = np.round(shape["points"]).tolist(), shape["label"].upper()

    datasets.write(detections, tmp_path / "a", "labelme")
    (tmp_path / "a/labels.txt").unlink()
    for file in tmp_path.glob("a/*.json"):
        edit(file, save_again)
    edit(tmp_path / "a/5.json", lambda document: document["shapes"].pop())
    assert truth_in(shutil.move(tmp_path / "a", tmp_path / "elsewhere")) == {"5"}


def test_detections_on_the_labelled_photos_do_not_leak_the_held_out_ones(tmp_path, detections):
    shutil.copytree(tmp_path / "found", tmp_path / "people")
    edit(tmp_path / "people/scored.json", lambda document: [each.pop("score") for each in document["annotations"]])
    train, val = (datasets.load([tmp_path / "people", detections], side) for side in ("train", "val"))
    assert {Path(info["path"]).parent.name for info in val.image_info} == {"people"}
    assert (stems(val), stems(train) & stems(val)) == (stems(datasets.load(tmp_path / "people", "val")), set())


def test_an_earlier_releases_export_of_detections_is_truth_only_where_it_was_saved_again(tmp_path, detections):
    datasets.write(detections, folder := tmp_path / "results/labelme", "labelme")
    for record in (*folder.glob("mrcnn_origins_*"), *folder.glob(".written-by-*")):
        record.unlink()
    digests = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in folder.iterdir()}
    (folder / ".written-by-mrcnn").write_text(json.dumps(digests))
    write(tmp_path / "results/detections.json", {"info": {"description": PREDICTIONS_DESCRIPTION}})
    edit(folder / "4.json", lambda document: document["shapes"].pop())
    assert truth_in(folder) == {"4"}
