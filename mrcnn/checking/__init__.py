"""Finding what is wrong with a dataset before training does."""

from mrcnn.checking.checker import check
from mrcnn.checking.report import Report
from mrcnn.checking.sheet import draw_sheet

__all__ = ["Report", "check", "draw_sheet"]
