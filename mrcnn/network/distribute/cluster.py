"""Training on several machines, which are found through TF_CONFIG or Slurm."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator

import tensorflow as tf

from mrcnn.config import Config
from mrcnn.network.distribute.devices import device_kind, has_nccl
from mrcnn.network.distribute.replicas import ClusterReplicas, Replicas, local_replicas
from mrcnn.network.distribute.watchdog import RESTART_ADVICE, ClusterError

_resolvers = tf.distribute.cluster_resolver
_TF_CONFIG_EXAMPLE = '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}'
# This script kills a process after a timeout, unless the script's input is closed first.
_KILLER = """
import os, sys, threading
reader = threading.Thread(target=os.read, args=(0, 1), daemon=True)
reader.start()
reader.join(float(sys.argv[1]))
if reader.is_alive():
    print(sys.argv[3], file=sys.stderr, flush=True)
    os.kill(int(sys.argv[2]), 9)
"""
_joined: dict[int, Replicas] = {}


def _from_tf_config(text: str) -> tuple[dict[str, list[str]], str, int]:
    try:
        described = json.loads(text)
        jobs, task = described["cluster"], described["task"]
        job, index = task["type"], int(task["index"])
        if set(jobs) - {"chief", "worker"} or not 0 <= index < len(jobs[job]):
            raise ValueError("its jobs must be 'worker' and 'chief', and its task one of their entries")
    except (ValueError, KeyError, TypeError) as error:
        raise ClusterError(f"Cannot use TF_CONFIG={text}: {error!r}. Expected the form {_TF_CONFIG_EXAMPLE}") from None
    return jobs, job, index


def _from_slurm() -> tuple[dict[str, list[str]], str, int]:
    # Jobs that share a node need ports of their own.
    port = int(os.environ.get("MRCNN_PORT") or 20000 + int(os.environ.get("SLURM_JOB_ID", 0)) % 1000 * 10)
    tasks = int(os.environ["SLURM_STEP_NUM_TASKS"])
    # Slurm hands out the GPUs, so the resolver is only told enough to pass its own check.
    slurm = _resolvers.SlurmClusterResolver(port_base=port, gpus_per_node=tasks, gpus_per_task=1, auto_set_gpu=False)
    return slurm.cluster_spec().as_dict(), slurm.task_type, slurm.task_id


def find_cluster() -> tuple[dict[str, list[str]], str, int] | None:
    """Return (the addresses by job, this process's job, its index in the job), or None if there is no cluster."""
    if os.environ.get("MRCNN_CLUSTER") == "off":
        return None
    if os.environ.get("TF_CONFIG", "").strip() not in ("", "{}"):
        cluster = _from_tf_config(os.environ["TF_CONFIG"])
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        cluster = _from_slurm()
    else:
        return None
    return cluster if sum(map(len, cluster[0].values())) > 1 else None


@contextlib.contextmanager
def _exit_after(seconds: float, message: str) -> Iterator[None]:
    """Kill this process if the block takes more than `seconds`.

    A second process does the killing, because TensorFlow's wait for the other machines cannot be interrupted, and stops
    Python's threads too.
    """
    arguments = [str(seconds), str(os.getpid()), f"ClusterError: {message}"]
    with subprocess.Popen([sys.executable, "-I", "-S", "-c", _KILLER, *arguments], stdin=subprocess.PIPE):
        yield


def training_replicas(config: Config) -> Replicas:
    """Return GPU_COUNT replicas on this machine, joined with those of any other machines in the cluster."""
    cluster = find_cluster()
    if cluster is None:
        return local_replicas(config.GPU_COUNT, config.DEVICE)
    # On CPUs a cluster has one replica a machine, which then takes the machine's whole batch.
    gpus = config.GPU_COUNT if device_kind(config.GPU_COUNT, config.DEVICE) == "GPU" else 0
    if not _joined:
        _joined[gpus] = _join(*cluster, gpus, config.CLUSTER_TIMEOUT)
    if gpus not in _joined:
        raise ClusterError(
            "A process joins its cluster once. Give all its training models the same GPU_COUNT and DEVICE."
        )
    return _joined[gpus]


def _join(jobs: dict[str, list[str]], job: str, index: int, gpus: int, seconds: float) -> Replicas:
    resolver = _resolvers.SimpleClusterResolver(
        tf.train.ClusterSpec(jobs), task_type=job, task_id=index, num_accelerators={"GPU": gpus}, rpc_layer="grpc"
    )
    # Left to itself, the strategy sends gradients round a gRPC ring through host memory, even between GPUs.
    nccl, implementations = has_nccl(gpus), tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(
        implementation=implementations.NCCL if nccl else implementations.RING
    )
    absent = (
        f"Not all of {jobs} joined within CLUSTER_TIMEOUT = {seconds:g} s. Start the script on each, and check that "
        "they reach each other's ports. For tasks that are meant to be independent, set MRCNN_CLUSTER=off."
    )
    with _exit_after(seconds, absent):
        try:
            strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver, options)
        except RuntimeError as error:
            raise ClusterError(
                f"Cannot join the cluster: {error}. Build the training MaskRCNN before anything else uses TensorFlow."
            ) from error
    machine = index + (len(jobs.get("chief", ())) if job == "worker" else 0)
    replicas = ClusterReplicas(strategy, machine, sum(map(len, jobs.values())), nccl, seconds)
    replicas.sum_over_machines([0])
    return replicas


@contextlib.contextmanager
def reporting_lost_machines(replicas: Replicas, config: Config) -> Iterator[None]:
    """Turn the failure of a collective operation into a ClusterError."""
    errors = tf.errors
    lost = (errors.UnavailableError, errors.DeadlineExceededError, errors.AbortedError, errors.CancelledError)
    try:
        yield
    except errors.OpError as error:
        if replicas.machines == 1 or not (isinstance(error, lost) or "ollective" in error.message):
            raise
        raise ClusterError(
            f"Another machine died, or did not answer within CLUSTER_TIMEOUT = {config.CLUSTER_TIMEOUT:g} s. "
            f"Its own log has the cause. {RESTART_ADVICE}"
        ) from error
