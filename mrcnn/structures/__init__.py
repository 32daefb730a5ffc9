"""Boxes, anchors, masks, resizing and image metadata, in NumPy and OpenCV."""
