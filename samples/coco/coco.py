"""Train on MS COCO, and score boxes and masks with pycocotools.

    python coco.py train --dataset DATA --year 2017 --model imagenet
    python coco.py evaluate --dataset DATA --year 2017 --model last

DATA holds annotations/instances_<subset><year>.json and the images in <subset><year>/. --download fills it.
"""

from __future__ import annotations

import argparse
import http.client
import json
import os
import shutil
import sys
import tempfile
import urllib.request
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tqdm.auto import tqdm

from mrcnn import utils
from mrcnn.config import Config
from mrcnn.evaluation.coco import METRIC_NAMES, Metrics, Record
from mrcnn.io.files import PARTIAL_PREFIX, atomic_path
from mrcnn.loader.augmentation import Flip
from mrcnn.scripting import samples

if TYPE_CHECKING:
    from mrcnn.model import MaskRCNN

ROOT_DIR = os.getcwd()
COCO_MODEL_PATH = os.path.join(ROOT_DIR, "mask_rcnn_coco.h5")
DEFAULT_LOGS_DIR = os.path.join(ROOT_DIR, "logs")
DEFAULT_DATASET_YEAR = "2014"
DOWNLOAD_URL = "http://images.cocodataset.org"

STAGES = [samples.Stage("heads", 40), samples.Stage("4+", 120), samples.Stage("all", 160, rate=0.1)]
# These two annotation files divide val2014. COCO's own archives lack them, and its 2017 split is the same division.
PARTS_OF_VAL = ("minival", "valminusminival")


class CocoConfig(Config):
    NAME = "coco"
    NUM_CLASSES = 81  # This includes the background.
    IMAGES_PER_GPU = 2


class CocoDataset(utils.Dataset):
    def load_coco(
        self,
        dataset_dir: str | os.PathLike[str],
        subset: str,
        year: str | int = DEFAULT_DATASET_YEAR,
        class_ids: Sequence[int] | None = None,
        class_map: Any = None,
        return_coco: bool = False,
        auto_download: bool = False,
    ) -> COCO | None:
        """Add the images of a subset that show any of the categories `class_ids`, by default all, in order of id.

        `subset` is "train", "val" or one of PARTS_OF_VAL. `return_coco` asks for the index that `evaluate_coco` takes.
        `class_map` has no effect.
        """
        if auto_download:
            self.auto_download(dataset_dir, subset, year)
        file, photos = _locate(dataset_dir, subset, year)
        if missing := [path for path in (file, photos) if not path.exists()]:
            split = missing[0] == file and subset in PARTS_OF_VAL
            fix = "--year 2017 has the same split" if split else "--download fetches COCO"
            raise FileNotFoundError(f"{missing[0]} is missing. Check --dataset and --year; {fix}.")
        try:
            index = COCO(str(file))
        except (ValueError, KeyError, AssertionError) as error:
            raise ValueError(f"{file} is not a whole COCO annotation file ({error!r}). Fetch it again.") from error
        wanted = sorted(index.cats) if class_ids is None or not len(class_ids) else list(class_ids)
        if unknown := [category for category in wanted if category not in index.cats]:
            raise ValueError(f"{file} has no category with the id {unknown}. Choose from {sorted(index.cats)}.")
        for category in wanted:
            self.add_class("coco", category, index.cats[category]["name"])
        for number, entry in sorted(index.imgs.items()):
            if objects := [each for each in index.imgToAnns.get(number, ()) if each["category_id"] in wanted]:
                size = {"height": entry["height"], "width": entry["width"]}
                self.add_image("coco", number, str(photos / entry["file_name"]), annotations=objects, **size)
        return index if return_coco else None

    def auto_download(self, dataDir: str | os.PathLike[str], dataType: str, dataYear: str | int) -> None:
        """Fetch the annotations and the images of a subset, unless they are there."""
        file, photos = _locate(dataDir, dataType, dataYear)
        if not file.exists() and dataType not in PARTS_OF_VAL:
            _fetch(f"{DOWNLOAD_URL}/annotations/annotations_trainval{dataYear}.zip", file.parent)
        if file.exists() and not photos.exists():
            _fetch(f"{DOWNLOAD_URL}/zips/{photos.name}.zip", photos)

    def load_mask(self, image_id: int) -> tuple[np.ndarray, np.ndarray]:
        """Return masks bool [H, W, N] and class ids int32 [N], negative for crowds. Empty masks are left out."""
        photo = self.image_info[image_id]
        if photo["source"] != "coco":
            return super().load_mask(image_id)
        size, masks, class_ids = (photo["height"], photo["width"]), [], []
        for each in photo["annotations"]:
            mask, sign = self.annToMask(each, *size), -1 if each.get("iscrowd") else 1
            if mask.shape != size and sign > 0:
                raise ValueError(f"Annotation {each['id']} is {mask.shape}, and its image {size}. Encode it again.")
            if mask.any():
                # Where a crowd's mask has the wrong size, the crowd could be anywhere.
                masks.append(mask if mask.shape == size else np.ones(size, bool))
                class_ids.append(sign * self.map_source_class_id(f"coco.{each['category_id']}"))
        return np.array(masks, bool).reshape(len(masks), *size).transpose(1, 2, 0), np.array(class_ids, np.int32)

    def image_reference(self, image_id: int) -> str:
        photo = self.image_info[image_id]
        return f"http://cocodataset.org/#explore?id={photo['id']}" if photo["source"] == "coco" else ""

    def annToRLE(self, ann: Record, height: int, width: int) -> Record:
        """Return an annotation's polygons or run lengths as pycocotools's compressed run lengths."""
        shape = ann.get("segmentation") or []
        if isinstance(shape, dict):
            return rle.frPyObjects(shape, *shape["size"]) if isinstance(shape["counts"], list) else shape
        # Fewer than three points enclose nothing, and pycocotools would take two for a box.
        if polygons := [points for points in shape if len(points) >= 6]:
            return rle.merge(rle.frPyObjects(polygons, height, width))
        return rle.encode(np.zeros((height, width), np.uint8, order="F"))

    def annToMask(self, ann: Record, height: int, width: int) -> np.ndarray:
        """Return an annotation as uint8 [height, width]."""
        return rle.decode(self.annToRLE(ann, height, width))


def _locate(dataset_dir: str | os.PathLike[str], subset: str, year: str | int) -> tuple[Path, Path]:
    """Return the annotation file and the image folder of a subset."""
    images = "val" if subset in PARTS_OF_VAL else subset
    return Path(dataset_dir, "annotations", f"instances_{subset}{year}.json"), Path(dataset_dir, f"{images}{year}")


def _fetch(url: str, folder: Path) -> None:
    """Unpack an archive of one folder. Nothing appears before all of it is there, and existing files stay."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=folder.parent) as scratch:
        archive, unpacked = Path(scratch, "archive.zip"), Path(scratch, folder.name)
        try:
            with urllib.request.urlopen(url, timeout=60) as response, archive.open("wb") as file:
                size = int(response.headers.get("Content-Length", 0)) or None
                with tqdm.wrapattr(response, "read", size, desc=url) as counted:
                    shutil.copyfileobj(counted, file)
            with zipfile.ZipFile(archive) as contents:
                contents.extractall(scratch)
        except (OSError, http.client.HTTPException, zipfile.BadZipFile) as error:
            raise OSError(f"Could not download {url}: {error}. Try again, or unpack it in {folder.parent}.") from error
        if not folder.exists():
            unpacked.rename(folder)
            return
        for path in list(unpacked.iterdir()):
            if not (folder / path.name).exists():
                path.rename(folder / path.name)


def build_coco_results(
    dataset: utils.Dataset, image_ids: Sequence[int], rois: Any, class_ids: Any, scores: Any, masks: Any
) -> list[Record]:
    """Return one image's detections as COCO result records, ready for json. `image_ids` holds its COCO id."""
    records = []
    for index, (top, left, bottom, right) in enumerate([] if rois is None else np.asarray(rois, float).tolist()):
        runs = rle.encode(np.asfortranarray(masks[..., index] > 0, np.uint8))
        record = {
            "category_id": int(dataset.get_source_class_id(class_ids[index], "coco")),
            "bbox": [round(length, 1) for length in (left, top, right - left, bottom - top)],
            "score": float(scores[index]),
            "segmentation": {"size": runs["size"], "counts": runs["counts"].decode()},
        }
        records += [{"image_id": int(number), **record} for number in image_ids]
    return records


def evaluate_coco(
    model: MaskRCNN,
    dataset: utils.Dataset,
    coco: COCO,
    eval_type: str | Sequence[str] = "bbox",
    limit: int = 0,
    image_ids: Sequence[int] | None = None,
    results_path: str | None = None,
) -> dict[str, Metrics]:
    """Print COCO's twelve metrics for "bbox", "segm" or a list of both, and return them by kind and name.

    `image_ids` are the dataset's own, by default all, and a `limit` other than 0 keeps the first so many.
    `results_path` receives the detections, as JSON.
    """
    kinds = [eval_type] if isinstance(eval_type, str) else list(eval_type)
    if not set(kinds) <= {"bbox", "segm"}:
        raise ValueError(f"Expected the eval_type 'bbox' or 'segm', or a list of both, received {eval_type!r}.")
    chosen = list(dataset.image_ids if image_ids is None else image_ids)[: limit or None]
    if limit < 0 or not chosen:
        raise ValueError(f"A limit of {limit} on {dataset.num_images} images leaves none to score. Pass 0 for all.")
    if dataset.num_classes != model.config.NUM_CLASSES:
        counts = f"NUM_CLASSES is {model.config.NUM_CLASSES}, and the dataset has {dataset.num_classes}"
        warnings.warn(f"{counts}, so class ids may not agree. Load the categories trained on.", stacklevel=2)

    numbers, records = [dataset.image_info[image_id]["id"] for image_id in chosen], []
    results = samples.detect_each(model, map(dataset.load_image, chosen))
    for number, (_, found) in zip(tqdm(numbers, unit="image"), results, strict=True):
        known = found["class_ids"] < dataset.num_classes
        rois, class_ids, scores = (found[key][known] for key in ("rois", "class_ids", "scores"))
        records += build_coco_results(dataset, [number], rois, class_ids, scores, found["masks"][..., known])
    if results_path:
        with atomic_path(results_path) as scratch:
            scratch.write_text(json.dumps(records))
    return {kind: _score(coco, records, numbers, kind) for kind in kinds}


def _score(truth: COCO, records: list[Record], numbers: list[int], kind: str) -> Metrics:
    # Where a record has a box, loadRes takes the box's area for the mask's. It also fails on no records.
    other = "bbox" if kind == "segm" else "segmentation"
    copies = [{key: value for key, value in record.items() if key != other} for record in records]
    truth.dataset.setdefault("info", {})
    if kind == "segm":  # COCOeval would do this itself, and fail on a polygon that encloses nothing
        reader = CocoDataset()
        for each in truth.loadAnns(truth.getAnnIds(numbers)):
            photo = truth.imgs[each["image_id"]]
            each["segmentation"] = reader.annToRLE(each, photo["height"], photo["width"])
    scorer = COCOeval(truth, truth.loadRes(copies) if copies else COCO(), kind)
    scorer.params.imgIds = numbers
    scorer.evaluate()
    scorer.accumulate()
    print(f"\n{kind}, on {len(numbers)} images:")
    scorer.summarize()
    return {name: None if value < 0 else float(value) for name, value in zip(METRIC_NAMES, scorer.stats, strict=True)}


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"expected True or False, received {text!r}")
    return text.lower() in ("true", "1")


def main() -> None:
    parser = samples.make_parser(__doc__, ["train", "evaluate"], DEFAULT_LOGS_DIR)
    parser.add_argument("--dataset", required=True, type=os.path.expanduser, metavar="DATA", help="COCO's folder")
    parser.add_argument("--year", default=DEFAULT_DATASET_YEAR, help="2014 or 2017 (default: %(default)s)")
    parser.add_argument("--limit", type=int, default=500, metavar="N", help="images to score, or 0 (default: 500)")
    parser.add_argument("--download", type=_boolean, nargs="?", const=True, metavar="True", help="fetch missing data")
    parser.add_argument("--results", type=os.path.expanduser, metavar="FILE", help="save the detections as JSON")
    args, config = parser.parse_args(), CocoConfig()

    validation, in_2014 = CocoDataset(), args.year == "2014"
    options = {"year": args.year, "auto_download": args.download}
    index = validation.load_coco(args.dataset, "minival" if in_2014 else "val", return_coco=True, **options)
    validation.prepare()
    if args.command == "train":
        model, training = samples.build_model(args, config, COCO_MODEL_PATH), CocoDataset()
        for subset in ["train", "valminusminival"] if in_2014 else ["train"]:
            training.load_coco(args.dataset, subset, **options)
        training.prepare()
        samples.train_in_stages(model, training, validation, STAGES, args.epochs, args.layers, Flip())
    else:
        config.GPU_COUNT = config.IMAGES_PER_GPU = 1
        config.DETECTION_MIN_CONFIDENCE = 0
        model = samples.build_model(args, config, COCO_MODEL_PATH)
        evaluate_coco(model, validation, index, ["bbox", "segm"], args.limit, results_path=args.results)


if __name__ == "__main__":
    sys.exit(samples.run(main))
