"""The annotation formats. Each module imported below defines a `Format`, which registers itself in `base.FORMATS`.

A format's writer, if it has one, is in the same module. The other modules here are helpers. Those that need a slow or
optional library, `imagej_shapes` and `leveldb`, are imported only when they are used.
"""

from mrcnn.datasets.formats import (  # noqa: F401
    caffe,
    coco,
    cvat,
    imagej,
    isat,
    kaggle,
    label_images,
    label_studio,
    labelme,
    labelme_xml,
    mask_files,
    paired_images,
    qupath,
    supervisely,
    unread,
    via,
    voc,
    yolo,
)
