"""Small files and settings in place of the photos, the pretrained weights and the long runs that the manual names."""

import functools
import json
import os
import shutil
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from mrcnn.config import Config
from mrcnn.datasets import Dataset, ShapeCorners, Shapes
from mrcnn.weights.h5 import read_h5, write_h5
from tests.clips import write_clip
from tests.support import TRAINED, TinyConfig

SIZE = 64
# A local path wins over a name that would be downloaded.
CHECKPOINTS = ("best.h5", "coco", "timm/resnet18.a1_in1k", "torchvision/keypointrcnn_resnet50_fpn")


def given_names() -> dict[str, object]:
    """All that a page may use without defining it."""
    from mrcnn.model import MaskRCNN

    training, validation = Shapes(range(4), SIZE), Shapes(range(4, 6), SIZE)
    data = {"training": training, "validation": validation, "image": validation.load_image(0)}
    return {"Config": Config, "MaskRCNN": MaskRCNN, **data}


def write_coco(folder: Path, shapes: Dataset) -> None:
    folder.mkdir(parents=True)
    layout, images, annotations = shapes.keypoint_layout, [], []
    for index in shapes.image_ids.tolist():
        Image.fromarray(shapes.load_image(index)).save(folder / f"{index}.png")
        images.append({"id": index, "file_name": f"{index}.png", "height": SIZE, "width": SIZE})
        masks, class_ids = shapes.load_mask(index)
        for row, class_id in enumerate(class_ids.tolist()):
            counts = rle.encode(np.asfortranarray(masks[..., row], np.uint8))["counts"].decode()
            annotations.append({"id": len(annotations), "image_id": index, "category_id": class_id})
            annotations[-1]["segmentation"] = {"size": [SIZE, SIZE], "counts": counts}
            if layout:
                annotations[-1]["keypoints"] = shapes.load_keypoints(index)[row].ravel().tolist()
    points = {"keypoints": layout.names} if layout else {}
    categories = [{"id": index, "name": name, **points} for index, name in enumerate(shapes.class_names) if index]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(document))


def write_without_config(path: Path, classes: int) -> None:
    """The trained weights of the first `classes` classes, with the background."""
    stored = read_h5(TRAINED)
    for layer in stored.layers_by_class():
        group = stored.groups[layer]
        group.update({key: x[..., : x.shape[-1] // TinyConfig.NUM_CLASSES * classes] for key, x in group.items()})
    stored.config = stored.class_names = None
    write_h5(path, stored)


def write_files(folder: Path) -> None:
    from tests.datasets.test_caffe import records, write_lmdb

    for name, kind in {"my_photos": Shapes, "my_poses": ShapeCorners}.items():
        write_coco(folder / name / "train", kind(range(4), SIZE))
        write_coco(folder / name / "val", kind(range(4, 6), SIZE))
    (folder / "new_photos").mkdir()
    for name in ("photo.jpg", "new_photos/1.jpg", "new_photos/2.jpg"):
        Image.fromarray(Shapes([9], SIZE).load_image(0)).save(folder / name)
    write_clip(folder / "clip.mp4", [Shapes([9], SIZE).load_image(0)] * 6)
    for name in CHECKPOINTS:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(TRAINED, folder / name)
    write_without_config(folder / "mask_rcnn_shapes_0030.h5", classes=4)
    write_without_config(folder / "mask_rcnn_balloon.h5", classes=2)
    write_lmdb(folder / "train_lmdb", records())


def keep_mlflow_in(folder: Path) -> None:
    os.environ.update(
        MLFLOW_TRACKING_URI=folder.as_uri(), MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_DISABLE_TELEMETRY="true"
    )


def shrink_training() -> None:
    """Make Config's defaults a tiny network's, and every training one epoch of one step on at most two CPU replicas."""
    os.environ["MRCNN_DEVICE"] = "cpu"
    from mrcnn.matterport.mask_rcnn import MaskRCNN
    from mrcnn.network.distribute.devices import claim_cpus
    from mrcnn.training import train as fine_tuning
    from mrcnn.training import trainer

    claim_cpus(8)
    for name, value in vars(TinyConfig).items():
        if name.isupper() and name not in ("NAME", "NUM_CLASSES", "RPN_ANCHOR_SCALES"):
            setattr(Config, name, value)
    Config.KEYPOINT_HEAD_WIDTH, Config.KEYPOINT_HEAD_DEPTH = 16, 1
    train, build_model, train_model = fine_tuning.train, MaskRCNN.__init__, MaskRCNN.train
    build_network, fit = trainer.network_for_training, trainer.Trainer.fit

    def with_tiny_backbone(config):
        if config.BACKBONE == "torch_resnet18":  # The stand-in for its ImageNet weights is a tiny model's.
            config.BACKBONE = "tiny"
        return config

    @functools.wraps(build_model)
    def tiny_model(self, mode, config, *arguments, **options):
        build_model(self, mode, with_tiny_backbone(config), *arguments, **options)

    def one_step_an_epoch(self, *arguments, **options):
        self.config.STEPS_PER_EPOCH = self.config.VALIDATION_STEPS = 1
        return fit(self, *arguments, **options)

    @functools.wraps(train)
    def short_run(*arguments, **options):
        replicas = options.get("replicas") or 1
        small = {"size": SIZE, "epochs": 1, "replicas": replicas if replicas == "all" else min(replicas, 2)}
        return train(*arguments, **options | small)

    @functools.wraps(train_model)
    def short_training(self, train_dataset, val_dataset, learning_rate, epochs, *arguments, **options):
        epochs = min(epochs, self.epoch + 1)
        return train_model(self, train_dataset, val_dataset, learning_rate, epochs, *arguments, **options)

    fine_tuning.train, MaskRCNN.__init__, MaskRCNN.train = short_run, tiny_model, short_training
    trainer.network_for_training = lambda config: build_network(with_tiny_backbone(config))
    trainer.Trainer.fit = one_step_an_epoch
