"""From a Dataset to training batches, in NumPy. Boxes are (y1, x1, y2, x2) in pixels."""
