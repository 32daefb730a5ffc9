"""Everything needed to write your own part of the network: a head, a box stage, an RPN, a neck or a backbone."""

# ruff: noqa: E402

from mrcnn.startup import start_tensorflow

# This comes first, so that a script that starts with this module imports TensorFlow as quietly as `mrcnn.train` does.
start_tensorflow()

from mrcnn.config import Config
from mrcnn.network.backbones import Backbone, register_backbone
from mrcnn.network.fpn import FPN
from mrcnn.network.heads.box import BoxHead, BoxStage
from mrcnn.network.heads.fine_mask import FineMaskHead
from mrcnn.network.heads.keypoint import KeypointHead
from mrcnn.network.heads.mask import MaskHead
from mrcnn.network.heads.two_pass_box import TwoPassBoxStage
from mrcnn.network.layers.batch_norm import BatchNorm
from mrcnn.network.ops.boxes import BoxCoder, is_filled
from mrcnn.network.ops.boxes import clip_boxes_graph as clip_boxes
from mrcnn.network.ops.boxes import overlaps_graph as box_iou
from mrcnn.network.ops.losses import Loss, bbox_loss, cross_entropy, smooth_l1_loss
from mrcnn.network.ops.sampling import Sample, positive_slots
from mrcnn.network.parts import Part, RoiHead, register_part
from mrcnn.network.rcnn import RCNN
from mrcnn.network.rpn import RPN
from mrcnn.network.structures import Features, Proposals, Rois, Truth

__all__ = [
    "FPN",
    "RCNN",
    "RPN",
    "Backbone",
    "BatchNorm",
    "BoxCoder",
    "BoxHead",
    "BoxStage",
    "Config",
    "Features",
    "FineMaskHead",
    "KeypointHead",
    "Loss",
    "MaskHead",
    "Part",
    "Proposals",
    "RoiHead",
    "Rois",
    "Sample",
    "Truth",
    "TwoPassBoxStage",
    "bbox_loss",
    "box_iou",
    "clip_boxes",
    "cross_entropy",
    "is_filled",
    "positive_slots",
    "register_backbone",
    "register_part",
    "smooth_l1_loss",
]
