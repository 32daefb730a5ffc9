"""Devices, replicas and machines, on tf.distribute."""

from mrcnn.startup import import_tensorflow

import_tensorflow()
