"""matterport's import path for the model, its layers and its data pipeline."""

# Scripts reach it through this module too, as `modellib.utils`.
from mrcnn import utils
from mrcnn.conventions import Conventions
from mrcnn.datasets.dataset import DatasetError
from mrcnn.inference.evaluate import evaluate
from mrcnn.loader.augmentation import ColourJitter, Flip, ScaleJitter, Zoom
from mrcnn.loader.contract import UnreadableImageError
from mrcnn.loader.example import load_image_gt
from mrcnn.loader.targets import build_detection_targets, build_rpn_targets, generate_random_rois
from mrcnn.loader.workers import LoaderError
from mrcnn.matterport import replacements
from mrcnn.matterport.callbacks import MeanAveragePrecisionCallback
from mrcnn.matterport.generator import DataGenerator, data_generator
from mrcnn.matterport.graph_functions import (
    DetectionTargetLayer,
    PyramidROIAlign,
    batch_pack_graph,
    build_fpn_mask_graph,
    detection_targets_graph,
    fpn_classifier_graph,
    mrcnn_bbox_loss_graph,
    mrcnn_class_loss_graph,
    mrcnn_mask_loss_graph,
    rpn_bbox_loss_graph,
    rpn_class_loss_graph,
    trim_zeros_graph,
)
from mrcnn.matterport.inspection import log
from mrcnn.matterport.mask_rcnn import MaskRCNN
from mrcnn.network.backbones import Backbone, backbone_names, register_backbone
from mrcnn.network.backbones.resnet import conv_block, identity_block, resnet_graph
from mrcnn.network.distribute.cluster import ClusterError
from mrcnn.network.distribute.devices import DeviceError
from mrcnn.network.layers.batch_norm import BatchNorm
from mrcnn.network.ops.boxes import (
    apply_box_deltas_graph,
    clip_boxes_graph,
    denorm_boxes_graph,
    norm_boxes_graph,
    overlaps_graph,
)
from mrcnn.network.ops.detections import DetectionLayer, refine_detections_graph
from mrcnn.network.ops.losses import smooth_l1_loss
from mrcnn.network.ops.proposals import ProposalLayer
from mrcnn.network.ops.tensors import log2_graph, parse_image_meta_graph
from mrcnn.network.rpn import build_rpn_model, rpn_graph
from mrcnn.structures.anchors import compute_backbone_shapes
from mrcnn.structures.image_meta import compose_image_meta, mold_image, parse_image_meta, unmold_image
from mrcnn.training.trainer import DivergenceError

__all__ = [
    "Backbone",
    "BatchNorm",
    "ClusterError",
    "ColourJitter",
    "Conventions",
    "DataGenerator",
    "DatasetError",
    "DetectionLayer",
    "DetectionTargetLayer",
    "DeviceError",
    "DivergenceError",
    "Flip",
    "LoaderError",
    "MaskRCNN",
    "MeanAveragePrecisionCallback",
    "ProposalLayer",
    "PyramidROIAlign",
    "ScaleJitter",
    "UnreadableImageError",
    "Zoom",
    "apply_box_deltas_graph",
    "backbone_names",
    "batch_pack_graph",
    "build_detection_targets",
    "build_fpn_mask_graph",
    "build_rpn_model",
    "build_rpn_targets",
    "clip_boxes_graph",
    "compose_image_meta",
    "compute_backbone_shapes",
    "conv_block",
    "data_generator",
    "denorm_boxes_graph",
    "detection_targets_graph",
    "evaluate",
    "fpn_classifier_graph",
    "generate_random_rois",
    "identity_block",
    "load_image_gt",
    "log",
    "log2_graph",
    "mold_image",
    "mrcnn_bbox_loss_graph",
    "mrcnn_class_loss_graph",
    "mrcnn_mask_loss_graph",
    "norm_boxes_graph",
    "overlaps_graph",
    "parse_image_meta",
    "parse_image_meta_graph",
    "refine_detections_graph",
    "register_backbone",
    "resnet_graph",
    "rpn_bbox_loss_graph",
    "rpn_class_loss_graph",
    "rpn_graph",
    "smooth_l1_loss",
    "trim_zeros_graph",
    "unmold_image",
    "utils",
]

replacements.watch(globals())
replacements.watch(vars(utils))
