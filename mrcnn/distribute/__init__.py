"""Devices, replicas and machines, on tf.distribute."""

from mrcnn.compatibility import check_installation

check_installation()
