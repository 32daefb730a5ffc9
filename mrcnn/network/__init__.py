"""The network, in TensorFlow. Boxes are normalised (y1, x1, y2, x2) unless a docstring says pixels."""

from mrcnn.compatibility import check_installation

check_installation()
