"""matterport's import path for ParallelModel."""

from mrcnn.distribute.parallel_model import ParallelModel

__all__ = ["ParallelModel"]
