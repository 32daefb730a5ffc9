import keras
import numpy as np
import pytest
import tensorflow as tf

from mrcnn.inference.evaluate import evaluate
from mrcnn.loader.example import ExampleSource
from mrcnn.model import DivergenceError, MaskRCNN
from mrcnn.network.backbones.resnet import tiny_graph
from mrcnn.network.variables import flat_variables
from mrcnn.training.feed import step_once
from tests.support import TRAINED, Data, tiny_config, training_step, weights_in, weights_of

MARK = 999.0


class Trap(keras.layers.Layer):
    """Passes its features on, but makes their gradient infinite if the image holds a marked pixel."""

    def call(self, inputs):
        @tf.custom_gradient
        def passed(x):
            return tf.identity(x), lambda dx: dx * tf.where(tf.reduce_max(inputs[1]) > MARK / 2, np.inf, 1.0)

        return passed(inputs[0])

    def compute_output_shape(self, input_shape):
        return input_shape[0]


def trapped_backbone(image, stage5, train_bn):
    stages = tiny_graph(image, train_bn)
    return [*stages[:4], Trap()([stages[4], image])]


@pytest.fixture(scope="module")
def stepping():
    config = tiny_config(GPU_COUNT=2, BACKBONE=staticmethod(trapped_backbone), TRAIN_BN=None, EMA_DECAY=0.9)
    model = MaskRCNN("training", config, None)
    model.set_trainable("(res|bn)5_conv2|mrcnn_mask")
    return model, training_step(model), ExampleSource(Data(), config, 0)


@pytest.mark.parametrize("replica", [0, 1])
@pytest.mark.parametrize(("pixel", "losses_finite"), [(np.nan, False), (MARK, True)])
def test_a_fault_on_one_replica_changes_nothing_on_any(stepping, replica, pixel, losses_finite):
    model, step, source = stepping

    def everything():
        variables = [*flat_variables(model.inner_model).values(), *step.optimizer.variables]
        return [copy.numpy() for variable in variables for copy in variable.values]

    batch = [source.example(0), source.example(1)]
    for example in batch:
        example.image = example.image.astype(np.float32)
    assert step_once(step, [batch], 0.01, 0.9).applied
    before = everything()
    batch[replica].image[20:40, 20:40] = pixel
    result = step_once(step, [batch], 0.01, 0.9)
    assert (result.applied, np.isfinite(result.losses).all()) == (False, losses_finite)
    np.testing.assert_equal(everything(), before)


def forgiving_backbone(image, stage5, train_bn):
    """Makes 0 of NaN on every processor, as oneDNN's fused convolution and ReLU does on some."""
    cleaned = keras.layers.Lambda(lambda x: tf.where(tf.math.is_nan(x), 0.0, x), output_shape=image.shape[1:])(image)
    return tiny_graph(cleaned, train_bn)


def test_an_image_with_nan_is_skipped_though_the_backbone_hides_it():
    config = tiny_config(BACKBONE=staticmethod(forgiving_backbone))
    model = MaskRCNN("training", config, None)
    model.set_trainable("mrcnn_mask")
    step, example = training_step(model), ExampleSource(Data(), config, 0).example(0)
    example.image = example.image.astype(np.float32)
    assert step_once(step, [[example]], 0.01, 0.9).applied
    example.image[30, 30, 0] = np.nan
    assert not step_once(step, [[example]], 0.01, 0.9).applied
    assert np.isnan(step_once(step, [[example]]).losses).all()


def test_skipped_steps_are_logged_and_a_run_of_them_stops_training(tmp_path, caplog):
    data = Data(4, {2: "nan"})
    model = MaskRCNN("training", tiny_config(STEPS_PER_EPOCH=8, MAX_SKIPPED_STEPS=3), tmp_path)
    spoil = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: data.faults.update(dict.fromkeys(range(4), "nan")))
    with pytest.raises(DivergenceError, match=r"3 steps in a row.*learning rate.*mask_rcnn_tiny_0001\.h5"):
        model.train(data, None, 0.01, 3, "heads", custom_callbacks=[spoil])
    for message in caplog.messages[:2]:
        assert "the loss is not finite (loss nan, rpn_class_loss nan" in message
        assert message.endswith("on image 2 (shapes 2).")
    assert np.isfinite(model.keras_model.history.history["loss"]).all()
    np.testing.assert_equal(weights_of(model), weights_in(model.find_last()))


def test_a_validation_image_with_nan_is_named_and_left_out_of_the_loss(tmp_path, caplog):
    model = MaskRCNN("training", tiny_config(STEPS_PER_EPOCH=1, VALIDATION_STEPS=4, IMAGES_PER_GPU=1), tmp_path)
    seen = []
    watch = keras.callbacks.LambdaCallback(on_test_batch_end=lambda _, logs: seen.append(logs["loss"]))
    model.train(Data(), Data(4, {2: "nan"}), 0.01, 1, "heads", custom_callbacks=[watch])
    assert np.isnan(seen).sum() == 1
    assert model.keras_model.history.history["val_loss"] == [pytest.approx(np.nanmean(seen))]
    assert any("Validation" in message and "image 2 (shapes 2)" in message for message in caplog.messages)


def test_an_image_with_nan_is_named_and_the_rest_are_scored():
    model, data = MaskRCNN.from_checkpoint(TRAINED, DEVICE="cpu"), Data(3, {2: "nan"})
    with pytest.warns(UserWarning, match=r"count as missed: image 2: .*NaN"):
        result = evaluate(model, data)
    assert (result.images, list(result.unscored)) == (3, ["2"])
