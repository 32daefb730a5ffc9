"""Finding what is wrong with a dataset before training does."""

from mrcnn.training.checking.checker import check
from mrcnn.training.checking.report import Report
from mrcnn.training.checking.sheet import draw_sheet

__all__ = ["Report", "check", "draw_sheet"]
