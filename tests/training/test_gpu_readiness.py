"""What can be known about GPUs without one: the traced network against the kernels in the `tensorflow` wheel."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from benchmarks.gpu_graph import analyse, gpu_kernel
from mrcnn.datasets import ShapeCorners
from mrcnn.inference.counting import LIMITS, Rules
from mrcnn.inference.tensorflow_engine import TensorFlowEngine
from mrcnn.loader.batches import collate
from mrcnn.loader.example import ExampleSource
from mrcnn.model import MaskRCNN
from mrcnn.network.distribute.replicas import Replicas
from mrcnn.network.ops.tensors import roi_count_for
from mrcnn.network.variables import flat_variables
from mrcnn.training.feed import step_once
from tests.network.test_gpu_forms import open_specs
from tests.support import RECIPE, Data, tiny_config, training_step

pytestmark = pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this TensorFlow has no GPU kernels to list")

# On a GPU these raise under enable_op_determinism(), or add with atomics whatever is asked.
NOT_DETERMINISTIC = {
    *("ResizeNearestNeighborGrad", "CropAndResizeGradImage", "CropAndResizeGradBoxes", "Bincount", "DenseBincount"),
    *("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits", "SparseTensorDenseMatMul"),
    *("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3", "MaxPoolGradWithArgmax"),
    *("Dilation2DBackpropInput", "Dilation2DBackpropFilter"),
}
PRUNED = {"RPN_MIN_OBJECTNESS": 0.3, "SECOND_PASS_MIN_SCORE": 0.03}
SETUPS = [("float32", "torch_resnet18", False), ("mixed_float16",), ("mixed_bfloat16", "tiny", False)]
# The last two have the recipe's parts, and the last has one image in its batch.
SETUPS += [("mixed_float16", "tiny", False, True), ("float32", "tiny", False, True, 1)]


@functools.cache
def model_for(precision, backbone="tiny", train_bn=None, recipe=False, images=2, keypoints=True):
    config = tiny_config(PRECISION=precision, BACKBONE=backbone, TRAIN_BN=train_bn, USE_GT_ROIS=True)
    config.IMAGES_PER_GPU = images
    if keypoints:
        vars(config).update(NUM_KEYPOINTS=5, KEYPOINT_HEAD_WIDTH=8, KEYPOINT_HEAD_DEPTH=1, KEYPOINT_VISIBILITY=True)
    config.CONVENTIONS = "matterport" if backbone == "tiny" else "torchvision"
    vars(config).update(RECIPE | PRUNED | {"MASK_SHAPE": [28, 28]} if recipe else {})
    return MaskRCNN("training", config, None).inner_model


@functools.cache
def gradients(*setup, target="gpu"):
    """The forward and the backward pass under a GPU's name, for images of any size and any number of objects.

    Each gradient then goes to a sum over replicas of its own.
    """
    model = model_for(*setup)
    network, variables = model.network, list(flat_variables(model, trainable=True).values())
    network.target, source = target, ExampleSource(ShapeCorners(range(2), 64), network.config, 0)
    examples = [source.example(index) for index in range(network.config.IMAGES_PER_GPU)]
    batch = {**collate(examples), "anchors": network.pyramid.anchors((64, 64))}

    def step(batch):
        with tf.device("/device:GPU:0"):
            with tf.GradientTape() as tape:
                total = sum(loss.mean() for loss in network.losses(batch, True).values())
            return [summed(x, index) for index, x in enumerate(tape.gradient(total, variables))]

    return tf.function(step, autograph=False).get_concrete_function(open_specs(batch))


def detection(*setup, rules=None):
    engine = TensorFlowEngine(model_for(*setup))
    engine.network.target, engine.replicas = "gpu", Replicas(None, ["/device:GPU:0"])
    return engine.traced(rules)[0]


def summed(value, index):
    return tf.raw_ops.NcclAllReduce(input=value, reduction="sum", num_devices=2, shared_name=str(index))


def nested_nodes(function):
    return [node for inner in function.graph.as_graph_def().library.function for node in inner.node_def]


def all_nodes(function):
    return [*function.graph.as_graph_def().node, *nested_nodes(function)]


def cost_of(function, *specs):
    return analyse(tf.function(function, autograph=False).get_concrete_function(*specs))


def test_the_audit_notices_an_op_or_a_type_without_a_gpu_kernel():
    def last_node(function, dtype):
        return tf.function(function).get_concrete_function(tf.TensorSpec([3], dtype)).graph.as_graph_def().node[-2]

    assert gpu_kernel(last_node(tf.nn.relu, tf.float32))
    assert not gpu_kernel(last_node(tf.as_string, tf.float32))
    assert not gpu_kernel(last_node(tf.nn.relu6, tf.int16))


@pytest.mark.parametrize(("dtype", "round_trips", "launches"), [(tf.int32, 2, 5), (tf.int64, 1, 6)])
def test_the_audit_counts_waits_and_int32_arithmetic_as_round_trips(dtype, round_trips, launches):
    def pick(values):
        # Greater, Where, Gather, ArgMax, Add and Gather, of which an int32 Add runs on the host.
        return tf.gather(values, tf.argmax(tf.gather(values, tf.where(values > 0)), 0, dtype) + 1)

    cost = cost_of(tf.function(pick), tf.TensorSpec([9]))
    assert (cost.round_trips, cost.launches.total(), cost.waits) == (round_trips, launches, {"Where": 1})


@pytest.mark.parametrize(("joined", "share"), [(True, 0), (False, 0.75)])
def test_the_audit_knows_which_sums_can_start_early(joined, share):
    kernels = [tf.Variable(tf.ones([3, 3, 8, 8])) for _ in range(4)]

    def step(maps):
        with tf.GradientTape() as tape:
            loss = tf.nn.l2_loss(functools.reduce(lambda x, kernel: tf.nn.conv2d(x, kernel, 1, "SAME"), kernels, maps))
        found = tape.gradient(loss, kernels)
        return [summed(x, index) for index, x in enumerate([tf.concat(found, 0)] if joined else found)]

    cost = cost_of(step, tf.TensorSpec([1, 8, 8, 8]))
    assert (cost.summed_bytes, cost.early_share) == (4 * 9 * 64 * 4, share)


@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS)
def test_every_op_has_a_gpu_kernel(setup):
    nodes = all_nodes(gradients(*setup)) + all_nodes(detection(*setup))
    assert {"Conv2DBackpropFilter", "NonMaxSuppressionV3", "UnsortedSegmentSum"} <= {node.op for node in nodes}
    assert not {node.op for node in nodes if not gpu_kernel(node)}


@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS)
def test_training_waits_for_the_host_only_to_suppress_proposals(setup):
    cost = analyse(gradients(*setup))
    assert cost.round_trip_chain == ("NonMaxSuppressionV4",)
    assert set(cost.waits) == {"NonMaxSuppressionV4"}
    assert not cost.copies_to_host


@pytest.mark.slow
def test_detecting_masks_waits_for_the_host_only_to_suppress_and_to_count():
    cost = analyse(detection(*SETUPS[-1], False, rules=Rules(frozenset(LIMITS), 0.5, True)))
    assert cost.round_trips == 3
    assert not cost.on_the_cpu


@pytest.mark.slow
def test_the_whole_step_has_gpu_kernels_no_branch_and_nothing_that_is_not_deterministic():
    settings = {"OPTIMIZER": "muon", "EMA_DECAY": 0.9, "LR_SCHEDULE": "cosine", "PRECISION": "mixed_float16"}
    model = MaskRCNN("training", tiny_config(**settings, GPU_COUNT=2, TRAIN_BN=None, MASK_HEAD_WIDTH=24), None)
    model.network.target, source = "gpu", ExampleSource(Data(), model.config, 0)
    step = training_step(model, tf.keras.optimizers.Adam(clipnorm=1.0))
    step_once(step, [[source.example(0), source.example(1)]], 0.01)
    (nodes,) = map(all_nodes, step.traced.values())
    assert "CollectiveReduceV2" in {node.op for node in nodes}
    assert not {node.op for node in nodes if not gpu_kernel(node) or node.op in (*NOT_DETERMINISTIC, "If", "While")}


@pytest.mark.slow
def test_folding_leaves_later_stages_gradients_free_to_be_summed_early():
    assert analyse(gradients(*SETUPS[0])).early_share > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS)
def test_training_uses_no_op_that_lacks_a_deterministic_gpu_kernel(setup):
    def offending(function):
        return {x.op for x in all_nodes(function) if x.op in NOT_DETERMINISTIC or "Scatter" in x.op}

    assert not offending(gradients(*setup))
    if setup == SETUPS[1]:
        assert "ResizeNearestNeighborGrad" in offending(gradients(*setup, target="cpu"))


@pytest.mark.slow
def test_no_reduction_or_convolution_sits_in_a_branch_or_a_loop():
    """Training has no control flow at all, and detection's loops hold only one image's boxes."""
    control = {"If", "StatelessIf", "While", "StatelessWhile", "Case", "StatelessCase", "Switch"}
    detecting = detection("mixed_float16")
    assert not control & {node.op for node in all_nodes(gradients("mixed_float16"))}
    assert control & {node.op for node in all_nodes(detecting)}
    assert not [node.op for node in nested_nodes(detecting) if node.op.startswith(("Conv", "Collective", "Nccl"))]


def test_convolutions_see_a_few_batch_sizes_and_never_an_empty_one(monkeypatch):
    assert len({int(roi_count_for(tf.constant(needed))) for needed in range(513)}) == 15
    config = tiny_config(TRAIN_ON_EMPTY_IMAGES=True, DETECTION_MIN_CONFIDENCE=1, TRAIN_ROIS_PER_IMAGE=64)
    model, sizes, convolve = MaskRCNN("training", config, None), [], tf.nn.conv2d
    network, anchors = model.network, model.get_anchors((64, 64))

    def noting_roi_counts(features, *rest):
        if features.shape[1] == config.MASK_POOL_SIZE:
            sizes.append(len(features))
        return convolve(features, *rest)

    monkeypatch.setattr(tf.nn, "conv2d", noting_roi_counts)
    source = ExampleSource(Data(8, {0: "empty"}), config, 0, shuffle=False)
    for draw in range(8):
        batch = {**collate([source.example(draw)]), "anchors": anchors}
        network.losses(tf.nest.map_structure(tf.constant, batch), True)
    molded, metas, _ = model.mold_inputs([Data().load_image(0)])
    inputs = [tf.constant(x, tf.float32) for x in (molded, metas, anchors, [[0, 0, 64, 64, 64, 64, 0, 0]])]
    assert not np.any(network.predict(*inputs)["detections"])
    assert sizes[0] == sizes[-1] == 4
    assert {4} < set(sizes) <= {4, 6, 8, 12, 16, 24}
