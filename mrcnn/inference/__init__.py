"""Detecting with a trained model. Only `tensorflow_engine` and `export` import TensorFlow."""
