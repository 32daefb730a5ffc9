"""Mask R-CNN for current TensorFlow, with matterport's API and checkpoints."""

__version__ = "3.0.0"
