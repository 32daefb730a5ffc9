"""Signals, kills, full disks and lost machines, injected into real processes."""

import json
import os
import random
import re
import signal
import socket
import time

import pytest

from mrcnn.model import MaskRCNN
from mrcnn.weights.h5 import read_training_state
from tests.support import TRAINED, finish, tiny_config, training_step, update_error, weights_in, weights_of
from tests.training.scripted import complete, final_weights, start, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def error_of(tmp_path_factory):
    """How far a folder's last checkpoint is from that of a run on one machine without faults."""
    folder = tmp_path_factory.mktemp("unbroken")
    complete(folder)
    first = weights_of(MaskRCNN("training", tiny_config(), None))
    return lambda other: update_error(first, final_weights(other), final_weights(folder))


@pytest.mark.full
@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, -signal.SIGINT)])
def test_a_signal_saves_at_the_next_step(tmp_path, error_of, number, code):
    process = start(tmp_path, pause_at=4)
    wait_for(process, "paused")
    # To the whole group, loader included, as terminals and schedulers send it.
    os.killpg(process.pid, number)
    wait_for(process, "Saving")
    (tmp_path / "go").touch()
    assert finish(process)[0] == code
    assert read_training_state(max(tmp_path.glob("*/mask_rcnn*")))[0]["step"] == 5
    assert re.findall(r"stepped (\d+)", complete(tmp_path)) == ["6", "7", "8", "9"]
    assert error_of(tmp_path) < 1e-5


@pytest.mark.full
def test_a_full_disk_leaves_the_previous_checkpoint_whole(tmp_path, error_of):
    code, output = finish(start(tmp_path, file_limit=100_000, KEEP_CHECKPOINTS=1))
    assert code == 1
    assert re.search(r"Could not write the checkpoint .*0002\.h5.*free space", output)
    assert [path.name for path in tmp_path.glob("*/*.h5")] == ["mask_rcnn_tiny_0001.h5"]
    complete(tmp_path)
    assert error_of(tmp_path) < 1e-5


@pytest.mark.full
def test_twenty_kills_at_random_moments_all_resume_to_the_unbroken_run(tmp_path):
    # A checkpoint after every step, so that saving is a large share of the time.
    settings, rng = {"STEPS_PER_EPOCH": 1, "epochs": 100}, random.Random(0)
    # With several threads the order of a sum can vary, and over 100 steps its rounding can change an ROI.
    settings["env"] = {"TF_NUM_INTEROP_THREADS": "1"}
    complete(tmp_path / "unbroken", **settings)
    for kill in range(20):
        process = start(tmp_path / "killed", **settings)
        wait_for(process, "losses")
        if kill % 4:
            time.sleep(rng.uniform(0, 0.2))
        else:  # in the middle of a write, for certain
            while not any(tmp_path.glob("killed/*/.partial-*")):
                assert process.poll() is None
        os.killpg(process.pid, signal.SIGKILL)
        assert finish(process)[0] == -signal.SIGKILL
        weights_in(max(tmp_path.glob("killed/*/mask_rcnn*")))
    complete(tmp_path / "killed", **settings)
    first = weights_of(MaskRCNN("training", tiny_config(), None))
    assert update_error(first, final_weights(tmp_path / "killed"), final_weights(tmp_path / "unbroken")) < 1e-3
    assert not any(tmp_path.glob("killed/*/.partial-*"))


def free_ports():
    """Two consecutive ones."""
    while True:
        with socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", 0))
            port = first.getsockname()[1]
            if port < 65535 and second.connect_ex(("127.0.0.1", port + 1)):
                return port, port + 1


def tf_config(ports, index):
    cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})}


def slurm(ports, index):
    step = {"NUM_TASKS": "2", "NODELIST": "localhost", "TASKS_PER_NODE": "2"}
    return {f"SLURM_STEP_{key}": x for key, x in step.items()} | {
        "SLURM_PROCID": str(index),
        "MRCNN_PORT": str(ports[0]),
    }


@pytest.fixture
def cluster():
    """Starts two machines, each with half of the batch."""
    started = []

    def start_two(folders, describe=tf_config, second=None, **settings):
        ports = free_ports()
        for index, own in enumerate([{}, second or {}]):
            started.append(start(folders[index], describe(ports, index), IMAGES_PER_GPU=1, **settings | own))
        return started[-2:]

    yield start_two
    for process in started:
        process.kill()


@pytest.mark.parametrize("describe", [tf_config, slurm])
def test_two_machines_equal_one_and_only_the_chief_writes(tmp_path, cluster, error_of, describe):
    # The chief's learning rate counts, so the other's must make no difference.
    machines = cluster(
        [tmp_path / "chief", tmp_path / "other"], describe, {"LR_WARMUP_STEPS": 0}, queued=describe is slurm
    )
    for code, output in map(finish, machines):
        assert code == 0, output
    assert error_of(tmp_path / "chief") < 1e-3
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("fault", ["killed", pytest.param("stalled", marks=pytest.mark.full)])
def test_a_lost_machine_ends_the_other_and_a_restart_resumes(tmp_path, cluster, error_of, fault):
    chief, other = cluster([tmp_path] * 2, second={"pause_at": 4}, CLUSTER_TIMEOUT=20)
    wait_for(other, "paused")
    if fault == "killed":
        other.kill()
    code, output = finish(chief, seconds=150)
    # The stalled one ends too, so that it does not hold on to its node.
    assert (code, finish(other, seconds=150)[0]) == (1, -signal.SIGKILL if fault == "killed" else 1)
    assert "ClusterError: Another machine died, or did not answer within CLUSTER_TIMEOUT = 20 s" in output
    assert ("the job stalled at step 5" in output) == (fault == "stalled")
    for code, output in map(finish, cluster([tmp_path] * 2)):
        assert code == 0, output
        assert re.findall(r"stepped (\d+)", output)[0] == "4"
    assert error_of(tmp_path) < 1e-3


def test_a_signal_to_one_machine_stops_both_at_the_same_step_while_steps_are_queued(tmp_path, cluster):
    machines = cluster([tmp_path] * 2, queued=True, STEPS_PER_EPOCH=20, epochs=1000)
    wait_for(machines[1], "losses")
    time.sleep(0.1)
    machines[1].send_signal(signal.SIGUSR1)
    (code, output), (other_code, _) = map(finish, machines)
    assert code == other_code == 128 + signal.SIGUSR1, output
    step = read_training_state(max(tmp_path.glob("*/mask_rcnn*")))[0]["step"]
    assert f"Stopped at step {step}." in output


@pytest.mark.full
def test_a_machine_that_never_comes_is_reported(tmp_path):
    code, output = finish(start(tmp_path, tf_config(free_ports(), 0), CLUSTER_TIMEOUT=2), seconds=120)
    assert code == -signal.SIGKILL
    assert "joined within CLUSTER_TIMEOUT = 2 s" in output


@pytest.mark.full
def test_machines_that_do_not_see_the_same_checkpoint_are_refused(tmp_path, cluster):
    for code, output in map(finish, cluster([TRAINED.parents[1], tmp_path])):
        assert code == 1
        assert "disagree on the step to resume from: [402.0, 0.0]" in output


@pytest.mark.parametrize("rule", ["sgd", "muon"])
def test_a_step_has_no_empty_variable_whose_broadcast_would_crash_a_machine(rule):
    step = training_step(MaskRCNN("training", tiny_config(OPTIMIZER=rule), None))
    assert all(variable.shape.num_elements() for variable in step.variables)
