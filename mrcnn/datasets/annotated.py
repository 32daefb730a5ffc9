"""The Dataset that every annotation format becomes."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mrcnn.datasets.dataset import Dataset, overrides
from mrcnn.datasets.problems import Problem
from mrcnn.datasets.records import Instance, Photo
from mrcnn.datasets.regions import Regions, SizeMismatchError, at_full_size
from mrcnn.io.images import read_header, read_image


class FileAnnotations(NamedTuple):
    """An image's annotations as its file gives them, with their boxes turned into the upright image."""

    instances: Sequence[Instance]  # in the order of `load_mask`
    left_out: Sequence[Instance]  # those whose outlines cover no pixel


class AnnotatedDataset(Dataset):
    """A dataset that was read from annotation files. It keeps outlines and run lengths, and draws masks on demand.

    Attributes:
        problems: what was left out or is in doubt, for all the splits that were read together.
        mask_files: the paths of the label images that were read.
        is_held_out: whether the name of the data's folder or archive says that it is a validation or a test set.
    """

    is_held_out = False
    mask_files: frozenset[str] = frozenset()

    def __init__(self, source: str, classes: Mapping[Any, str], photos: Sequence[Photo]) -> None:
        """`classes` maps the source's own class ids to names. Each instance's label is one of those names."""
        super().__init__()
        self.problems: list[Problem] = []
        # add_class would search the whole list for each class.
        self.class_info += [{"source": source, "id": key, "name": name} for key, name in classes.items()]
        ids = {name: position for position, name in enumerate(classes.values(), 1)}
        for photo in photos:
            height, width = photo.size or (0, 0)
            class_ids = [-ids[each.label] if each.crowd else ids[each.label] for each in photo.instances]
            facts = {"height": height, "width": width, "class_ids": class_ids, "photo": photo}
            self.add_image(source, photo.title, str(photo.path), **facts)
        self.prepare()

    def prepare(self, class_map: Any = None) -> None:
        super().prepare(class_map)
        # The base class cuts names at a comma, which would give "bolt, long" and "bolt, short" one name.
        self.class_names = [entry["name"] for entry in self.class_info]

    def image_reference(self, image_id: int) -> str:
        return self.image_info[image_id]["path"]

    def load_image(self, image_id: int) -> np.ndarray:
        info = self.image_info[image_id]
        photo = info["photo"]
        return photo.embedded() if photo.embedded else read_image(info["path"], page=photo.page, stack=photo.stack)

    def load_mask(self, image_id: int) -> tuple[np.ndarray, np.ndarray]:
        """Return masks bool [H, W, N] and class ids int32 [N], negative for crowds."""
        regions, class_ids = self.load_regions(image_id)
        return at_full_size(regions).dense(), class_ids

    def load_regions(self, image_id: int) -> tuple[Regions, np.ndarray]:
        """Return the masks, not yet drawn, and the class ids. Raises OSError if the image is not of its stated size."""
        info = self.image_info[image_id]
        photo = info["photo"]
        if "orientation" not in info:
            info.update(self._measure(photo))
        regions = Regions((info["height"], info["width"]), [x.parts for x in photo.instances], info["orientation"])
        return regions, np.array(info["class_ids"], np.int32)

    @property
    def has_file_masks(self) -> bool:
        """Whether the masks are those of the annotation files, which they are unless a subclass makes its own."""
        methods = ("load_mask", "load_regions")
        return all(getattr(getattr(self, x), "__func__", None) is getattr(AnnotatedDataset, x) for x in methods)

    def load_file_annotations(self, image_id: int) -> FileAnnotations | None:
        """Return the file's own boxes, areas and flags, for scoring, or None if a subclass makes its own masks."""
        if not self.has_file_masks:
            return None
        photo, regions = self.image_info[image_id]["photo"], self.load_regions(image_id)[0]
        return FileAnnotations(*([_upright(x, regions) for x in side] for side in (photo.instances, photo.left_out)))

    def load_keypoints(self, image_id: int) -> np.ndarray:
        """Return float32 [N, K, (x, y, visibility)], in the upright image."""
        instances = self.image_info[image_id]["photo"].instances
        points = np.zeros((len(instances), self.keypoint_layout.count if self.keypoint_layout else 0, 3), np.float32)
        for own, instance in zip(points, instances, strict=True):
            if instance.keypoints is not None:
                own[:] = np.where(instance.keypoints[:, 2:] > 0, instance.keypoints, 0)
        if points.any() and (regions := self.load_regions(image_id)[0]).orientation >= 5:
            (height, width), (stored_x, stored_y, visibility) = regions.size, points.transpose(2, 0, 1)
            x = width - 1 - stored_y if regions.orientation in (6, 7) else stored_y
            y = height - 1 - stored_x if regions.orientation in (7, 8) else stored_x
            return np.dstack([x, y, visibility]) * (points[..., 2:] > 0)
        return points

    @staticmethod
    def _measure(photo: Photo) -> dict[str, int]:
        """Return the entries to add to `image_info`: the orientation and, if the masks must be turned, the size.

        The orientation is 1 unless the annotations were made without the photo's EXIF rotation.
        """
        if photo.size_verified or photo.path is None:
            return {"orientation": 1}
        height, width, orientation = header_of(photo, photo.path)
        if photo.size == (height, width):
            return {"orientation": 1}
        if photo.size == (width, height) and orientation >= 5:
            return {"height": height, "width": width, "orientation": orientation}
        stated = " x ".join(map(str, reversed(photo.size or ())))
        raise SizeMismatchError(
            f"{photo.path} is {width} x {height} pixels, and was annotated at {stated}. "
            "If it was resized or rotated since, restore the original; if not, correct the size in the annotations."
        )


def _upright(instance: Instance, regions: Regions) -> Instance:
    if instance.box is None or regions.orientation < 5:
        return instance
    y, x, height, width = instance.box
    x = regions.size[1] - x - width if regions.orientation in (6, 7) else x
    y = regions.size[0] - y - height if regions.orientation in (7, 8) else y
    return dataclasses.replace(instance, box=(x, y, width, height))


def header_of(photo: Photo, path: Path) -> tuple[int, int, int]:
    """Return the height, width and EXIF orientation of the photo that is the file `path`, or is embedded in it."""
    if photo.embedded is None:
        return read_header(path, photo.stack)
    height, width = photo.embedded().shape[:2]
    return height, width, 1


def draws_on_demand(dataset: Any) -> bool:
    """Return whether `load_regions` gives this dataset's masks and sizes.

    It does for an AnnotatedDataset whose `load_mask` and `load_image` are not overridden.
    """
    methods = ("load_mask", "load_image")
    return all(getattr(getattr(dataset, x), "__func__", None) is getattr(AnnotatedDataset, x) for x in methods)


def reads_files(dataset: Dataset) -> bool:
    """Return whether each image is what its file holds, which it need not be if a subclass replaces `load_image`."""
    return getattr(dataset.load_image, "__func__", None) in (Dataset.load_image, AnnotatedDataset.load_image)


def has_keypoints(dataset: Any) -> bool:
    if getattr(getattr(dataset, "load_keypoints", None), "__func__", None) is AnnotatedDataset.load_keypoints:
        return dataset.keypoint_layout is not None
    return overrides(dataset, "load_keypoints")
