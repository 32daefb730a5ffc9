"""The forward pass against Keras's full graph, which does all of matterport's work."""

import numpy as np
import pytest
import tensorflow as tf

from mrcnn.loader.batches import collate
from mrcnn.loader.example import ExampleSource
from mrcnn.model import MaskRCNN, data_generator
from mrcnn.network.variables import flat_variables
from tests.support import Data, tiny_config


@pytest.mark.parametrize(
    "settings", [{}, {"USE_MINI_MASK": False, "RPN_ANCHOR_STRIDE": 2}, {"USE_RPN_ROIS": False}, {"USE_GT_ROIS": True}]
)
def test_training_losses_and_gradients_equal_the_keras_models(settings):
    # With room for every proposal, nothing is left to chance.
    roomy = {"POST_NMS_ROIS_TRAINING": 150, "TRAIN_ROIS_PER_IMAGE": 6000, "ROI_POSITIVE_RATIO": 0.0066}
    config = tiny_config(**roomy, **settings, POOL_SIZE=2, MASK_POOL_SIZE=1, MASK_SHAPE=[2, 2], RPN_NMS_THRESHOLD=0.5)
    model, rois = MaskRCNN("training", config, None), 0 if config.USE_RPN_ROIS else 150
    source = ExampleSource(Data(), config, config.SEED, shuffle=False, random_rois=rois)
    batch = {**collate([source.example(0), source.example(1)]), "anchors": model.get_anchors((64, 64))}
    dense = next(data_generator(Data(), config, shuffle=False, batch_size=2, random_rois=rois))[0]
    variables = flat_variables(model.keras_model, trainable=True)

    with tf.GradientTape(persistent=True) as tape:
        short = model.network.losses(tf.nest.map_structure(tf.constant, batch), True)
        short = [loss.mean() for loss in short.values()]
        full = model.keras_model([tf.constant(x) for x in dense], training=True)[-5:]
    assert min(short) > 0
    np.testing.assert_allclose(short, full, rtol=1e-4)
    got, want = (tape.gradient(losses, variables, unconnected_gradients="zero") for losses in (short, full))
    for key in variables:
        assert np.linalg.norm(tf.convert_to_tensor(got[key]) - want[key]) <= 1e-3 * np.linalg.norm(want[key]), key


def test_detect_equals_the_keras_models_outputs():
    model, images = MaskRCNN("inference", tiny_config(IMAGES_PER_GPU=2), None), [Data().load_image(i) for i in (0, 1)]
    molded, metas, windows = model.mold_inputs(images)
    outputs = model.keras_model.predict([molded, metas, np.stack([model.get_anchors((64, 64))] * 2)], verbose=0)
    for index, found in enumerate(model.detect(images)):
        want = model.unmold_detections(outputs[0][index], outputs[3][index], (64, 64), (64, 64), windows[index])
        assert len(want[0]) > 1
        assert want[3].any()
        for name, array in zip(("rois", "class_ids", "scores", "masks"), want, strict=True):
            np.testing.assert_allclose(found[name].astype(float), array.astype(float), atol=1e-5)


def test_building_leaves_the_users_random_state_and_precision_alone():
    np.random.seed(5)
    MaskRCNN("inference", tiny_config(PRECISION="mixed_bfloat16"), None)
    assert np.random.random() == np.random.RandomState(5).random_sample()
    assert tf.keras.mixed_precision.global_policy().name == "float32"


@pytest.mark.parametrize(
    ("backbone", "message"), [("resnet18", "torch_resnet18"), (lambda image, **_: [image], "five stages")]
)
def test_a_wrong_backbone_is_explained(backbone, message):
    config = tiny_config()
    config.BACKBONE = backbone
    with pytest.raises(ValueError, match=message):
        MaskRCNN("inference", config, None)
