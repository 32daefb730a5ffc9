"""Pictures, plots and tables of instances, proposals and weights. Needs no TensorFlow."""
