"""Writing a dataset, or a model's detections, in the format of a labelling tool. The entry point is `export.write`."""

WRITTEN_FORMATS = ("coco-polygons", "labelme", "yolo", "via", "cvat", "label-studio", "labels")
