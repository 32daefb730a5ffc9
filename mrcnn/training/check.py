"""`mrcnn.check`: a dataset as `train` would see it. It needs no TensorFlow."""

from collections.abc import Mapping
from typing import Any

from mrcnn import datasets
from mrcnn.arguments import FilePath, check_counts, check_setting_names
from mrcnn.datasets.dataset import check_prepared
from mrcnn.datasets.loading import PATHS, Paths
from mrcnn.io.outputs.folder import check_file
from mrcnn.training import checking, recipe
from mrcnn.training.checking.checker import as_splits, declared_keypoints


def check(
    data: datasets.Dataset | Mapping[str, datasets.Dataset] | Paths,
    *,
    size: int | None = None,
    sheet: FilePath | None = None,
    class_attribute: str | None = None,
    label_values: str | None = None,
    masks: str | None = None,
    run_order: str | None = None,
    stack: str | None = None,
    unlabelled: str | None = None,
    **settings: Any,
) -> checking.Report:
    """Load every image and its labels as training would, count them, and list every problem.

    Args:
        data: a path or paths that `datasets.load` opens, a prepared Dataset, or a dict of Datasets by their split.
        size: the images' long side in training, in pixels, by which objects are judged too small. By default,
            the scale that `train` would choose.
        sheet: a picture file, to which a contact sheet of the labels is drawn.
        class_attribute, label_values, masks, run_order, stack, unlabelled: as for `datasets.load`.
        settings: any of Config's, in capitals.

    Returns:
        A report that prints itself. Its `errors` are the problems that have to be mended before training.
    """
    check_setting_names("check", settings)
    check_counts(size=size)
    if sheet is not None:
        check_file(sheet, "check")
    if isinstance(data, PATHS):
        options: dict[str, Any] = {"class_attribute": class_attribute, "label_values": label_values}
        options |= {"masks": masks, "run_order": run_order, "stack": stack, "unlabelled": unlabelled}
        data = datasets.load_splits(data, **options, warn=False, strict=False)
    splits, config = as_splits(data), recipe.sized_config(size)
    config.NUM_CLASSES = max(len(dataset.class_info) for dataset in splits.values())
    config.NUM_KEYPOINTS = declared_keypoints(splits)
    training = splits.get("train", next(iter(splits.values())))
    check_prepared(training, "train" if "train" in splits else next(iter(splits)))
    vars(config).update(recipe.for_pixels(training, settings) | settings)
    if not recipe.is_scale_given(size, settings):
        vars(config).update(recipe.for_objects(recipe.measure(training, config)) | settings)
    report = checking.check(splits, config)
    if sheet is not None:
        checking.draw_sheet(splits, sheet, report)
    return report
