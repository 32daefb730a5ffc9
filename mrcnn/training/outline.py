"""`mrcnn.outline`: the outlines that `train` would learn from, written for a labelling tool."""

from mrcnn.arguments import FilePath
from mrcnn.config import Config
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.model_outlines import with_outlines
from mrcnn.datasets.true_masks import images_with_boxes
from mrcnn.datasets.writers.export import Data, Written, write_splits
from mrcnn.outlining.datasets import outline_images
from mrcnn.training import recipe

_AS_THEY_ARE = "To write the boxes as they are, leave --outline out, or call datasets.write."


def outline(data: Data, out: FilePath, format: str, **options: str | None) -> Written:
    """Write a dataset as `datasets.write` does, with SAM's outlines for the objects that have only a box.

    An object whose outline is doubtful stays a box. An image that gets an outline is marked as model-labelled, and is
    never scored until someone has corrected it.
    """
    return write_splits(data, out, format, options, _outlined)


def _outlined(dataset: Dataset) -> Dataset:
    image_ids, config = images_with_boxes(dataset), Config()
    if image_ids:
        vars(config).update(recipe.for_pixels(dataset, {}), NUM_CLASSES=dataset.num_classes)
    return with_outlines(dataset, outline_images(dataset, iter(image_ids), len(image_ids), config, _AS_THEY_ARE))
