"""Training, checkpoints, detection, and the MaskRCNN class."""
