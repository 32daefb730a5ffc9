"""The defaults of the runs that stored none: those with a run.json of format 1, and those without a run.json.

These are the values that such runs began with. Never change them, and never take one from today's defaults.
"""

from mrcnn.training.recipe.defaults import AugmentationStep, Defaults, HeadSizes, ScheduleRule

FORMAT_1_DEFAULTS = Defaults(
    weights="timm/resnet18.a1_in1k",
    backbone="torch_resnet18",
    settings={
        "NAME": "train",
        "TRAIN_ON_EMPTY_IMAGES": True,
        "USE_GT_ROIS": True,
        "HEAD_INIT": "fine_tuning",
        "OPTIMIZER": "adam",
        "TRAIN_ROIS_PER_IMAGE": 128,
        "ROI_POSITIVE_RATIO": 0.25,
        "MINI_MASK_SHAPE": [112, 112],
        "LOSS_WEIGHTS": {
            "rpn_class_loss": 2.0,
            "rpn_bbox_loss": 0.3,
            "mrcnn_class_loss": 2.0,
            "mrcnn_bbox_loss": 0.7,
            "mrcnn_mask_loss": 2.0,
        },
        "PRE_NMS_LIMIT": 3000,
        "POST_NMS_ROIS_TRAINING": 1000,
        "POST_NMS_ROIS_INFERENCE": 500,
        "DETECTION_NMS_THRESHOLD": 0.5,
    },
    subpixel_settings={
        "OPTIMIZER": "muon",
        "POST_NMS_ROIS_TRAINING": 500,
        "DETECTION_MIN_CONFIDENCE": 0.5,
        "EMA_DECAY": 0.999,
        "LR_DECAY_FACTOR": 0.5,
    },
    head_sizes=[
        HeadSizes(
            ["torch_resnet18", "torch_resnet34", "torch_convnext_tiny", "dinov2_small"],
            {
                "TOP_DOWN_PYRAMID_SIZE": 128,
                "RPN_HEAD_WIDTH": 128,
                "MASK_HEAD_WIDTH": 128,
                "FPN_CLASSIF_FC_LAYERS_SIZE": 512,
                "KEYPOINT_HEAD_WIDTH": 128,
                "KEYPOINT_HEAD_DEPTH": 4,
            },
        ),
    ],
    box_stage="two_pass_box",
    box_stage_for_several="two_pass_box",
    mask_head="fine_mask",
    learning_rates={"sgd": 0.008, "adam": 0.0004, "adamw": 0.0004, "muon": 0.0015},
    backbone_rates={"torch_convnext_tiny": 0.25, "dinov2_small": 0.05},
    augmentation=[AugmentationStep("Flip", (0.5, 0.0)), AugmentationStep("ScaleJitter", (0.5, 1.25))],
    subpixel_augmentation=[AugmentationStep("Zoom", (0.7, 1.4)), AugmentationStep("Flip", (0.5, 0.0))],
    long_run_augmentation=[AugmentationStep("Zoom", (0.7, 1.4)), AugmentationStep("Flip", (0.5, 0.0))],
    long_run_copy_paste=0,
    checks_mirroring=False,
    outlines_boxes=False,
    tunes_detection=False,
    schedule=ScheduleRule(warmup_share=0.1, max_warmup_steps=500, decay_share=0.8),
    batch=None,
)
