"""Weight files that are known by name: their addresses, checksums and licences."""

import os
from pathlib import Path
from typing import NamedTuple

from mrcnn.keypoint_layout import COCO_PERSON, KeypointLayout
from mrcnn.weights.downloads import digest_of, download_checked

# These are COCO's categories in the order of their ids. Ten ids have no category.
_COCO_CATEGORIES = (
    "BG, person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant, , "
    "stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, , "
    "backpack, umbrella, , , handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, "
    "baseball bat, baseball glove, skateboard, surfboard, tennis racket, bottle, , wine glass, cup, fork, "
    "knife, spoon, bowl, banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake, "
    "chair, couch, potted plant, bed, , dining table, , , toilet, , tv, laptop, mouse, remote, keyboard, "
    "cell phone, microwave, oven, toaster, sink, refrigerator, , book, clock, vase, scissors, teddy bear, "
    "hair drier, toothbrush"
)
_COCO_NAMES = tuple(name or f"unused {index}" for index, name in enumerate(_COCO_CATEGORIES.split(", ")))
_TORCHVISION_TERMS = (
    "torchvision is under the BSD 3-Clause licence, and says that its models may carry the terms of their training "
    "data: here COCO's (annotations CC BY 4.0, photos under Flickr's terms) and ImageNet's"
)
# This short name stands for the best detector that can be imported.
COCO = "coco"
# torchvision keeps detections from a score of 0.05, which suits AP and buries a picture in false ones.
COCO_MIN_SCORE = 0.5
_BEST_ON_COCO = "torchvision/maskrcnn_resnet50_fpn_v2"
_DETECTRON_TERMS = "see MODEL_ZOO.md in the publisher's repository; the network is MSRA's, trained on ImageNet"


class Published(NamedTuple):
    url: str
    licence: str
    sha256_start: str = ""  # This is as much of the checksum as the publisher gives.
    class_names: tuple[str, ...] | None = None
    epsilon: float | None = None  # This is the batch norm's epsilon, if the publisher's loader changes it.
    keypoints: KeypointLayout | None = None


def _torchvision(
    model: str, sha256_start: str, class_names: tuple[str, ...], points: KeypointLayout | None = None
) -> Published:
    url = f"https://download.pytorch.org/models/{model}_coco-{sha256_start}.pth"
    return Published(url, _TORCHVISION_TERMS, sha256_start, class_names, epsilon=0.0, keypoints=points)


PUBLISHED = {
    "torchvision/maskrcnn_resnet50_fpn": _torchvision("maskrcnn_resnet50_fpn", "bf2d0c1e", _COCO_NAMES),
    _BEST_ON_COCO: _torchvision("maskrcnn_resnet50_fpn_v2", "73cbd019", _COCO_NAMES)._replace(epsilon=None),
    "torchvision/keypointrcnn_resnet50_fpn": _torchvision(
        "keypointrcnn_resnet50_fpn", "fc266e95", _COCO_NAMES[:2], COCO_PERSON
    ),
    **{
        f"{family}/R-{depth}": Published(
            f"https://dl.fbaipublicfiles.com/{family}/ImageNetPretrained/MSRA/R-{depth}.pkl", _DETECTRON_TERMS
        )
        for family in ("detectron", "detectron2")
        for depth in (50, 101)
    },
}


def published_name(name: str) -> str | None:
    """Return the key in PUBLISHED for `name`, which may also be "coco", or may leave out "torchvision/"."""
    if name == COCO:
        return _BEST_ON_COCO
    return next((each for each in (name, f"torchvision/{name}") if each in PUBLISHED), None)


def fetch_published(name: str) -> Path:
    """Return the file's path in PyTorch's own cache. Download the file if it is absent or has a wrong checksum."""
    record = PUBLISHED[name]
    home = os.environ.get("TORCH_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torch")
    filename = record.url.rpartition("/")[2] if record.sha256_start else f"{name.replace('/', '-')}.pkl"
    path = Path(home, "hub", "checkpoints", filename).expanduser()
    if not path.is_file() or not digest_of(path, "sha256").startswith(record.sha256_start):
        print(f"Downloading {name} from {record.url}. Terms: {record.licence}.")
        download_checked(record.url, path, record.sha256_start)
    return path


def recognise_published(path: str | os.PathLike[str]) -> Published | None:
    """Return the record of the published file that has the same checksum, or None."""
    digest = digest_of(Path(path), "sha256")
    return next((x for x in PUBLISHED.values() if x.sha256_start and digest.startswith(x.sha256_start)), None)
