"""A run's images, and the check that they pass before the first step."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from mrcnn.config import Config
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.problems import summarise
from mrcnn.datasets.splits.stored import subset
from mrcnn.training.checking import Report, check
from mrcnn.training.renumbering import with_class_order

_CHECKED_IMAGES = 2000
# The recipe provides for these kinds of problem.
_HARMLESS = ("no_objects", "too_many")


@dataclass
class RunData:
    """The images for training, for the validation losses, and for the scores.

    `scored` keeps the validation images that cannot be loaded, so that their objects count as missed.
    """

    train: Dataset
    val: Dataset
    scored: Dataset

    def check(self, config: Config) -> Report:
        """Warn of the data's problems, and leave the images that cannot be loaded out of `train` and `val`."""
        splits = {"train": self.train, "val": self.val}
        report = check(splits, config, limit=_CHECKED_IMAGES)
        for line in summarise(problem for problem in report.problems if problem.kind not in _HARMLESS):
            warnings.warn(line, stacklevel=1)
        for split, dataset in splits.items():
            if unusable := set(report.unusable[split]):
                setattr(self, split, subset(dataset, (x for x in range(dataset.num_images) if x not in unusable)))
                print(f"Left out {len(unusable)} image(s) of {split} that cannot be loaded. See mrcnn check.")
        if report.splits["train"].instances == report.splits["train"].crowds:
            raise ValueError("The training images have no objects. See mrcnn check; a Caffe database holds no masks.")
        return report

    def renumber(self, class_names: Sequence[str]) -> None:
        """Give the classes the ids that they have in `class_names`."""
        if list(self.train.class_names) != list(class_names):
            datasets = self.train, self.val, self.scored
            self.train, self.val, self.scored = (with_class_order(each, class_names) for each in datasets)
