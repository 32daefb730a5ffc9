"""Matching detections to ground truth, average precision and the COCO metrics."""
