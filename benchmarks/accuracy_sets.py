"""The real datasets of the accuracy benchmark, and their division into images to train, choose and report on.

docs/accuracy.md credits each set and gives its licence.
"""

import csv
import hashlib
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from mrcnn import datasets
from mrcnn.io.files import atomic_folder, write_json

PARTS = ("choose", "report")
_TOOLS = {name: name.lower() for name in ("Adjustable spanner", "Hammer", "Pliers", "Screwdriver", "Wrench")}
_TOOLS |= dict.fromkeys(("Cutting pliers", "Needle-nose pliers"), "pliers")  # the labels mix these up


@dataclass(frozen=True)
class Photo:
    """`objects` gives a class name and a mask bool [H, W] for each."""

    name: str
    path: Path
    objects: Callable[[], list[tuple[str, np.ndarray]]]


# For each part, the photos to train on and those to score.
Division = dict[str, tuple[list[Photo], list[Photo]]]


def download(repository: str, commit: str, folders: Sequence[str], downloads: Path) -> Path:
    """These folders of a GitHub repository, at `commit`."""
    target = downloads / commit
    if not target.exists():
        print(f"Downloading {repository}", flush=True)
        with tempfile.TemporaryDirectory() as history, atomic_folder(target) as files:
            git = ["git", f"--git-dir={history}", f"--work-tree={files}"]
            for words in (
                ["init", "--quiet"],
                ["remote", "add", "origin", f"https://github.com/{repository}"],
                ["fetch", "--quiet", "--depth=1", "--filter=blob:none", "origin", commit],
                ["sparse-checkout", "set", "--no-cone", *(f"/{folder}" for folder in folders)],
                ["checkout", "--quiet", commit],
            ):
                subprocess.run([*git, *words], cwd=files, check=True)
    return target


def photos_of(dataset: datasets.Dataset, rename: Callable[[str], str] = str) -> list[Photo]:
    def photo(image_id: int) -> Photo:
        def objects() -> list[tuple[str, np.ndarray]]:
            masks, class_ids = dataset.load_mask(image_id)
            return [(rename(dataset.class_names[x]), masks[..., index]) for index, x in enumerate(class_ids)]

        path = Path(dataset.image_info[image_id]["path"])
        return Photo(path.name, path, objects)

    return [photo(image_id) for image_id in dataset.image_ids]


def shuffled(photos: Sequence[Photo]) -> list[Photo]:
    return sorted(photos, key=lambda photo: hashlib.sha256(photo.name.encode()).digest())


def with_own_split(training: Sequence[Photo], validation: list[Photo]) -> Division:
    """For a small set. Settings are chosen on a quarter of its training photos, and reported runs train on all."""
    training, held_out = shuffled(training), len(training) // 4
    return {"choose": (training[held_out:], training[:held_out]), "report": (training, validation)}


def in_three(photos: Sequence[Photo], train: int, choose: int, report: int) -> Division:
    photos = shuffled(photos)
    if len(photos) < train + choose + report:
        raise ValueError(f"Expected {train + choose + report} photos or more, found {len(photos)}.")
    return {"choose": (photos[:train], photos[train : train + choose]), "report": (photos[:train], photos[-report:])}


def balloons(data: Path, _: Path) -> Division:
    return with_own_split(*(photos_of(datasets.load(data / "balloon", split)) for split in ("train", "val")))


def nuclei(data: Path, _: Path) -> Division:
    """The source has no validation images, so a fifth are kept for reporting."""
    photos = shuffled(photos_of(datasets.load(data / "nucleus")))
    return with_own_split(photos[len(photos) // 5 :], photos[: len(photos) // 5])


def worms(_: Path, downloads: Path) -> Division:
    images, masks = "BBBC010_v1_images", "BBBC010_v1_foreground_eachworm"
    root = download("thien/worms", "86f72ee8341da9f2d81896702ccf1ffdfc0f4187", [images, masks], downloads)

    def photo(brightfield: Path) -> Photo:
        well = re.findall(r"_([A-E]\d\d)_w2_", brightfield.name)[0]
        # In 8 bits, so that every contender sees the same pixels.
        values = np.asarray(Image.open(brightfield), float)
        Image.fromarray(np.rint(values * 255 / values.max()).astype(np.uint8)).save(path := root / f"{well}.png")
        files = sorted((root / masks).glob(f"{well}_*.png"))
        return Photo(path.name, path, lambda: [("worm", np.asarray(Image.open(x).convert("L")) > 0) for x in files])

    return in_three([photo(path) for path in (root / images).glob("*_w2_*.tif")], 48, 20, 29)


def tools(_: Path, downloads: Path) -> Division:
    """From the source's validation photos, since its training photos are augmented copies."""
    folder = "Calibration&Yolo_v11/Ultralytics/tools_data1"
    wanted = [f"{folder}/valid", f"{folder}/data.yaml"]
    root = download("congtongc/Rokey", "7ca2b02bd970e2c9a3d491f8de34b2c5d6db1699", wanted, downloads)
    dataset = datasets.load_splits(root / folder, warn=False)["val"]
    usable = [
        photo
        for photo, info in zip(photos_of(dataset, _TOOLS.__getitem__), dataset.image_info, strict=True)
        # Those whose names are dates come from a fixed camera, and nearly repeat each other.
        if not photo.name.startswith(("20231102", "2023-08"))
        and all(dataset.class_names[class_id] in _TOOLS for class_id in info["class_ids"])
    ]
    return in_three(usable, 70, 40, 50)


def particles(_: Path, downloads: Path) -> Division:
    """One image from each paper, since a paper's images look alike."""
    wanted = ["images", "segmaps", "metadata.csv"]
    root = download("by256/emps", "dd8f86d714894fd08f3db80041893982ce058dd6", wanted, downloads)

    def photo(name: str) -> Photo:
        def objects() -> list[tuple[str, np.ndarray]]:
            labels = np.asarray(Image.open(root / "segmaps" / name))
            return [("particle", labels == value) for value in np.unique(labels[labels > 0])]

        return Photo(name, root / "images" / name, objects)

    csv.field_size_limit(2**30)  # a row holds its image's outlines
    with open(root / "metadata.csv", newline="") as file:
        by_paper = {row["doi"]: row["filename"] for row in csv.DictReader(file)}
    return in_three([photo(name) for name in by_paper.values()], 48, 40, 60)


SETS = {each.__name__: each for each in (balloons, nuclei, worms, tools, particles)}


def write_coco(folder: Path, photos: Sequence[Photo], classes: list[str], with_masks: bool = True) -> None:
    """Link the photos into `folder`, beside an annotations.json with boxes and run-length masks."""
    folder.mkdir(parents=True)
    images, annotations = [], []
    for number, photo in enumerate(photos, 1):
        (folder / photo.name).symlink_to(photo.path.resolve())
        height, width = datasets.read_image(photo.path).shape[:2]
        images.append({"id": number, "file_name": photo.name, "height": height, "width": width})
        for name, mask in photo.objects():
            encoded = rle.encode(np.asfortranarray(mask))
            record = {"id": len(annotations) + 1, "image_id": number, "category_id": classes.index(name) + 1}
            record |= {"bbox": rle.toBbox(encoded).tolist(), "area": int(rle.area(encoded)), "iscrowd": 0}
            if record["area"]:
                mask_fields = {"segmentation": encoded | {"counts": encoded["counts"].decode()}}
                box_fields = {"area": float(np.prod(rle.toBbox(encoded)[2:]))}
                annotations.append(record | (mask_fields if with_masks else box_fields))
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    write_json(folder / "annotations.json", {"images": images, "categories": categories, "annotations": annotations})


def prepare(name: str, part: str, data: Path, folder: Path, validation: int = 1) -> Path:
    """A folder with labelled/ or boxes/ to train on and scored/ to score on, which is made once.

    Training never sees the photos that are kept for reporting. Its val/ has `validation` of those kept for choosing.
    Those are neither trained on nor scored.
    """
    target = folder / name / f"{part}-validation{validation}"
    if not target.exists():
        division = SETS[name](data, folder / "downloads")
        (training, scored), watched = division[part], division["choose"][1][:validation]
        training, scored = ([photo for photo in photos if photo not in watched] for photos in (training, scored))
        classes = sorted({label for photo in training for label, _ in photo.objects()})
        with atomic_folder(target) as scratch:
            write_coco(scratch / "scored", scored, classes)
            for side, photos in {"train": training, "val": watched}.items():
                write_coco(scratch / "labelled" / side, photos, classes)
                write_coco(scratch / "boxes" / side, photos, classes, with_masks=False)
    return target
