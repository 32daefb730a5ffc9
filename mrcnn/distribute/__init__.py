"""Devices, replicas and machines, on tf.distribute."""
