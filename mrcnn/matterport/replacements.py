"""Noticing what a script has replaced in `mrcnn.model`, since the network does not look its functions up there."""

import warnings
from collections.abc import Mapping

_HOW = 'See "Extending the network" in the manual.'
# Each key is the start of a name. Its value says whether only training uses it, and what to do instead.
_FIXES = {
    "mrcnn_mask_loss_graph": (True, "Register a subclass of MaskHead with your own `loss`, and set Config.MASK_HEAD."),
    "build_fpn_mask_graph": (False, "Register a subclass of MaskHead or RoiHead, and set Config.MASK_HEAD."),
    **dict.fromkeys(
        ("rpn_class_loss_graph", "rpn_bbox_loss_graph"),
        (True, "Register a subclass of RPN with your own `losses`, and set Config.RPN_HEAD."),
    ),
    **dict.fromkeys(
        ("rpn_graph", "build_rpn_model", "ProposalLayer"),
        (False, "Register a subclass of RPN, and set Config.RPN_HEAD."),
    ),
    **dict.fromkeys(
        ("mrcnn_class_loss", "mrcnn_bbox_loss", "smooth_l1_loss", "detection_targets_graph", "DetectionTargetLayer"),
        (True, "Register a subclass of BoxStage with your own `losses`, and set Config.BOX_STAGE."),
    ),
    **dict.fromkeys(
        ("resnet_graph", "identity_block", "conv_block", "BatchNorm"),
        (False, "Set Config.BACKBONE to a function of your own."),
    ),
}
_DEFAULT_FIX = False, "Register a subclass of the part that is to change, such as BoxStage, and name it in the Config."
_LAYERS = ("PyramidROIAlign", "DetectionLayer")
_IN_TRAINING = ("load_image_gt", "data_generator", "build_rpn_targets", "resize_mask", "minimize_mask")
_IN_BOTH_MODES = ("mold_image", "resize_image", "unmold_mask")
_watched: list[tuple[Mapping[str, object], dict[str, object]]] = []


def watch(namespace: Mapping[str, object]) -> None:
    """Remember a module's names as they are now."""
    _watched.append((namespace, dict(namespace)))


def refuse_replaced_functions(mode: str) -> None:
    for name in [name for now, before in _watched for name, value in before.items() if now.get(name) is not value]:
        known = next((fix for start, fix in _FIXES.items() if name.startswith(start)), None)
        training_only, fix = known or _DEFAULT_FIX
        if (known or name.endswith("_graph") or name in _LAYERS) and (mode == "training" or not training_only):
            raise RuntimeError(
                f"mrcnn.model.{name} has been replaced, which would have no effect, because the network is built from "
                f"parts and does not call it. {fix} {_HOW}"
            )
        if name in _IN_BOTH_MODES or (name in _IN_TRAINING and mode == "training"):
            warnings.warn(
                f"{name} has been replaced in mrcnn.model or mrcnn.utils, but the model does not call it. Change the "
                "data in the Dataset or in an augmentation, or override MaskRCNN.mold_inputs or unmold_detections.",
                stacklevel=3,
            )
