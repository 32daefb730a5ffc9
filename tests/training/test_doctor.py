"""`mrcnn doctor` passes on a sound installation, and each of its checks finds a fault that is planted for it."""

import re

import numpy as np
import pytest
import tensorflow as tf

from mrcnn.cli import main
from mrcnn.network.fast import fusion
from mrcnn.network.layers.batch_norm import BatchNorm
from mrcnn.network.rcnn import RCNN
from mrcnn.training import step
from tests.support import run_python


def failures_of(capsys, *checks):
    assert main(["doctor", "--device", "cpu", "--steps", "1", "--only", *checks]) == 1
    output = capsys.readouterr().out
    return re.findall(r"(?m)^(\w+): FAILED", output), output


@pytest.mark.full
def test_every_check_passes_on_the_cpu_and_says_where_it_ran():
    output = run_python("-m", "mrcnn", "doctor", "--steps", 2)
    checks = ["setup", "replicas", "step", "detections", "train", "detect", "speed"]
    assert re.findall(r"(?m)^(\w+): OK", output) == checks
    assert f"NumPy {np.__version__}" in output
    assert "warning" not in output
    assert output.count("the GPU's forms of the ops ran on the CPU") == 2
    assert "torch_resnet18 with the recipe's heads and muon" in output
    assert re.search(r"2 replica\(s\): [\d.]+ images/s.*\n +time lost: loader \d+%, host \d+%\n +likely cause", output)


@pytest.mark.full
def test_gradients_that_are_not_summed_are_found(monkeypatch, capsys):
    monkeypatch.setattr(step, "sum_over_replicas", lambda x: x)
    assert failures_of(capsys, "replicas")[0] == ["replicas"]


@pytest.mark.slow
def test_a_gpu_that_is_one_percent_off_is_found(monkeypatch, capsys):
    call = BatchNorm.call

    def inexact(self, inputs, *arguments, **options):
        return call(self, inputs, *arguments, **options) * (1.01 if fusion.target() == "gpu" else 1)

    monkeypatch.setattr(BatchNorm, "call", inexact)
    assert failures_of(capsys, "step", "detections")[0] == ["step", "detections"]


@pytest.mark.full
def test_training_that_climbs_the_gradient_is_found(monkeypatch, capsys):
    gradients = step.TrainingStep._gradients

    def reversed_gradients(self, batch):
        found, losses = gradients(self, batch)
        return {key: -tf.convert_to_tensor(x) for key, x in found.items()}, losses

    monkeypatch.setattr(step.TrainingStep, "_gradients", reversed_gradients)
    failed, output = failures_of(capsys, "train")
    assert failed == ["train"]
    assert "The loss has to fall" in output


def test_an_error_is_reported_with_its_cause_and_the_next_check_still_runs(monkeypatch, capsys):
    def without_cudnn(*_, **__):
        raise tf.errors.UnimplementedError(None, None, "DNN library is not found.")

    monkeypatch.setattr(RCNN, "fused_layers", without_cudnn)
    failed, output = failures_of(capsys, "detect", "speed")
    assert failed == ["detect", "speed"]
    assert output.count("DNN library is not found") >= 2
