"""Training, checkpoints, detection, and the MaskRCNN class."""

from mrcnn.compatibility import check_installation

check_installation()
