"""Each case takes a seed and returns {"name|rule": array}; the rule says how it is compared with the recording."""

import keras
import numpy as np

import mrcnn.model as modellib
from mrcnn import utils
from mrcnn.config import Config
from mrcnn.network.variables import named_variables
from mrcnn.weights.stored import StoredWeights
from tests.parity import scenes


def _boxes(rng, count):
    corner = rng.randint(0, 90, (count, 2))
    return np.hstack([corner, corner + rng.randint(4, 60, (count, 2))]).astype(np.int32)


def geometry(seed):
    rng = np.random.RandomState(seed)
    a, b = _boxes(rng, 60), _boxes(rng, 60)
    return {
        "compute_overlaps|close": utils.compute_overlaps(a, b[:7]),
        "non_max_suppression|equal": utils.non_max_suppression(a, rng.rand(60), 0.3),
        "box_refinement|close": utils.box_refinement(a, b),
        "apply_box_deltas|close": utils.apply_box_deltas(a, rng.normal(0, 0.3, (60, 4))),
        "norm_boxes|close": utils.norm_boxes(a, (150, 170)),
        "denorm_boxes|equal": utils.denorm_boxes(rng.rand(20, 4), (150, 170)),
        "anchors|close": utils.generate_pyramid_anchors((8, 16), [0.5, 1, 2], [[6, 4], [3, 2]], [4, 8], 1),
        "anchors_stride_2|close": utils.generate_anchors([32, 40], [0.25, 1], [5, 6], 16, 2),
        "compute_recall|close": np.array(utils.compute_recall(a, b, 0.3)[0]),
    }


def resizing(seed):
    out = {}
    image, masks, _ = scenes.draw_scene(seed, 90, 141)
    for label, settings in {
        "square_up": {"min_dim": 128, "max_dim": 192, "mode": "square"},
        "square_down": {"min_dim": 64, "max_dim": 64, "mode": "square"},
        "pad64": {"min_dim": 128, "mode": "pad64"},
        "min_scale": {"min_dim": 64, "min_scale": 1.5, "mode": "pad64"},
    }.items():
        resized, window, scale, padding, crop = utils.resize_image(image, **settings)
        out[label + ".image|pixels"] = resized
        out[label + ".layout|close"] = np.hstack([window, scale, np.ravel(padding)])
        out[label + ".masks|masks"] = utils.resize_mask(masks, scale, padding, crop)
    boxes = utils.extract_bboxes(masks)
    mini = utils.minimize_mask(boxes, masks, (56, 56))
    soft = np.random.RandomState(seed).rand(7, 7).repeat(4, 0).repeat(4, 1).astype(np.float32)
    out["extract_bboxes|equal"] = boxes
    out["minimize_mask|masks"] = mini
    out["expand_mask|masks"] = utils.expand_mask(boxes, mini, image.shape)
    out["unmold_mask|masks"] = utils.unmold_mask(soft, np.array([5, 9, 80, 130]), image.shape)[..., None]
    return out


def metrics(seed):
    rng = np.random.RandomState(seed)
    _, masks, class_ids = scenes.draw_scene(seed, 256, 256)
    found = np.concatenate([np.roll(masks, shift, 1) for shift in (2, 7, 40)], -1)
    found_ids = np.concatenate([class_ids, class_ids, class_ids[::-1]])
    truth = (utils.extract_bboxes(masks), class_ids, masks)
    guess = (utils.extract_bboxes(found), found_ids, rng.rand(len(found_ids)), found)
    ap, precisions, recalls, overlaps = utils.compute_ap(*truth, *guess, iou_threshold=0.7)
    gt_match, pred_match, _ = utils.compute_matches(*truth, *guess)
    return {
        "compute_ap|close": np.hstack([ap, precisions, recalls, overlaps.ravel()]),
        "compute_matches|close": np.hstack([gt_match, pred_match]),
        "compute_ap_range|close": np.array(utils.compute_ap_range(*truth, *guess, verbose=0)),
    }


def targets(seed):
    """With more anchor slots than anchors, nothing is sampled and the targets are fixed."""
    config = scenes.configure(scenes.SmallConfig, RPN_TRAIN_ANCHORS_PER_IMAGE=8192)
    dataset = scenes.Scenes([seed], 96, 128)
    image, meta, class_ids, boxes, masks = modellib.load_image_gt(dataset, config, 0, use_mini_mask=True)
    shapes = modellib.compute_backbone_shapes(config, config.IMAGE_SHAPE)
    anchors = utils.generate_pyramid_anchors(
        config.RPN_ANCHOR_SCALES, config.RPN_ANCHOR_RATIOS, shapes, config.BACKBONE_STRIDES, 1
    )
    match, deltas = modellib.build_rpn_targets(image.shape, anchors, class_ids, boxes, config)
    crowd_ids, crowd_boxes = np.append(class_ids, -1), np.vstack([boxes, [[0, 0, 30, 60]]])
    inputs, _ = next(modellib.data_generator(dataset, config, shuffle=False, batch_size=1))
    return {
        "image|pixels": image,
        "meta|close": meta,
        "class_ids|equal": class_ids,
        "boxes|equal": boxes,
        "mini_masks|masks": masks,
        "rpn_match|equal": match,
        "rpn_bbox|close": deltas[:256],
        "rpn_match_beside_crowd|equal": modellib.build_rpn_targets(
            image.shape, anchors, crowd_ids, crowd_boxes, config
        )[0],
        "generator_shapes|equal": np.hstack([x.shape for x in inputs]),
    }


def _apply(layer, arrays):
    inputs = [keras.layers.Input(x.shape[1:]) for x in arrays]
    return keras.models.Model(inputs, layer(inputs)).predict([x.astype(np.float32) for x in arrays], verbose=0)


def layers(seed):
    """The three parameter-free layers, on two images, with boxes that reach every pyramid level."""
    rng = np.random.RandomState(seed)
    config = scenes.configure(scenes.SmallConfig, IMAGES_PER_GPU=2, PRE_NMS_LIMIT=50, DETECTION_MIN_CONFIDENCE=0.6)
    centre, half = rng.uniform(0.3, 0.7, (2, 80, 2)), np.exp(rng.uniform(-4.5, -0.8, (2, 80, 1)))
    boxes = np.concatenate([centre - half, centre + half * rng.uniform(0.5, 1.5, (2, 80, 2))], -1)
    meta = np.stack(
        [
            modellib.compose_image_meta(0, (600, 800, 3), (768, 1024, 3), window, 1.0, [1, 1, 1, 1])
            for window in [(84, 112, 684, 912), (0, 230, 768, 800)]
        ]
    )
    pyramid = [rng.normal(0, 1, (2, 768 // s, 1024 // s, 2)) for s in (4, 8, 16, 32)]
    objectness, probs = rng.dirichlet([1, 1], (2, 80)), rng.dirichlet([0.4] * 4, (2, 80))
    return {
        "PyramidROIAlign|tensor": _apply(modellib.PyramidROIAlign([7, 7]), [boxes, meta, *pyramid]),
        "ProposalLayer|tensor": _apply(
            modellib.ProposalLayer(60, 0.3, config), [objectness, rng.normal(0, 1, (2, 80, 4)), boxes]
        ),
        "DetectionLayer|tensor": _apply(
            modellib.DetectionLayer(config), [boxes, probs, rng.normal(0, 1, (2, 80, 4, 4)), meta]
        ),
    }


def _detections(label, result):
    return {
        label + ".class_ids|equal": result["class_ids"],
        label + ".rois|pixels": result["rois"],
        label + ".scores|scores": result["scores"],
        label + ".masks|masks": result["masks"].astype(bool),
    }


def resnet50(seed):
    config = scenes.configure(
        Config,
        NAME="made_up",
        NUM_CLASSES=81,
        BACKBONE="resnet50",
        IMAGES_PER_GPU=1,
        IMAGE_MIN_DIM=512,
        IMAGE_MAX_DIM=512,
        POST_NMS_ROIS_INFERENCE=40,
        DETECTION_MIN_CONFIDENCE=0,
        DETECTION_MAX_INSTANCES=6,
    )
    model = modellib.MaskRCNN("inference", config, None)
    variables = named_variables(model.keras_model)
    layout = {group: {key: tuple(x.shape) for key, x in keys.items()} for group, keys in variables.items()}
    model.keras_model.assign(StoredWeights("made up", scenes.made_up_weights(layout, seed)), None)
    image = scenes.draw_scene(seed, 512, 512)[0]
    molded, metas, _ = model.mold_inputs([image])
    anchors = model.get_anchors(molded[0].shape)[None]
    found, probs, deltas, masks, rois, rpn_class, rpn_bbox = model.keras_model.predict(
        [molded, metas, anchors], verbose=0
    )
    layers = ["res2c_out", "res4f_out", "fpn_p2", "fpn_p6"]
    inner = model.run_graph([image], [(name, model.keras_model.get_layer(name).output) for name in layers])
    out = {
        "rpn_class|tensor": rpn_class[:, ::37],
        "rpn_bbox|tensor": rpn_bbox[:, ::37],
        "rpn_rois|tensor": rois,
        "mrcnn_class|tensor": probs,
        "mrcnn_bbox|tensor": deltas[:, :, ::9],
        "detections|tensor": found,
        "mrcnn_mask|tensor": masks[..., ::20],
    }
    out.update({name + "|tensor": inner[name][:, ::7, ::7, ::32] for name in layers})
    out.update(_detections("detect", model.detect([image])[0]))
    return out
