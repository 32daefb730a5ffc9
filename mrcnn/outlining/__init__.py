"""Outlines from boxes, by SAM 2.1. `outliner` is the interface, and imports TensorFlow only when it has work."""
