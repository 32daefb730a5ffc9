"""matterport's import path for ParallelModel."""

from mrcnn.matterport.parallel_model import ParallelModel

__all__ = ["ParallelModel"]
