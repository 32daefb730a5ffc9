"""Which signals are held back, and which stay the program's. Nothing here loads TensorFlow."""

import os
import re
import signal
import subprocess

import pytest

from tests.support import ROOT, run_python

OWN_HANDLERS = """
import faulthandler, signal
from mrcnn.io.signals import deferred_stop
signal.signal(signal.SIGUSR1, lambda *_: print("own handler"))
faulthandler.register(signal.SIGUSR2)
with deferred_stop("stopping") as stop:
    signal.raise_signal(signal.SIGUSR1)
    signal.raise_signal(signal.SIGUSR2)
signal.raise_signal(signal.SIGUSR2)
print("noted", stop.number)
"""
LOADER = """
import os, signal, sys
from mrcnn.loader.example import ExampleSource
from mrcnn.loader.workers import WorkerPool
from mrcnn.io.signals import deferred_stop
from tests.support import Data, tiny_config
config = tiny_config(DATA_START_METHOD=sys.argv[1])
source = ExampleSource(Data(), config, 0)
with deferred_stop("stopping") as stop:
    pool = WorkerPool([source], 1, config)
    # While the worker starts, and once it has.
    for draw in range(2):
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            os.killpg(0, number)
        pool.submit(source, draw).result()
    pool.close()
print("noted", stop.number)
"""


def test_handlers_that_the_program_installed_keep_their_signals():
    output = run_python("-c", OWN_HANDLERS)
    assert ("own handler" in output, output.count("most recent call first"), "noted 0" in output) == (True, 2, True)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_processes_outlive_a_warning_to_the_whole_group(method):
    output = run_python("-c", LOADER, method, start_new_session=True)
    assert int(output.split()[-1]) in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
    assert "Warning" not in output


@pytest.mark.parametrize(("ending", "requeued"), [("exit 0", False), ("exit 1", False), ("kill -USR1 $$", True)])
def test_the_manuals_slurm_script_requeues_only_after_the_warning(tmp_path, ending, requeued):
    script = re.search(r"```sh\n(#!/bin/bash.*?)```", (ROOT / "docs/schedulers.md").read_text(), re.DOTALL)[1]
    for name, body in {"srun": ending, "scontrol": 'echo "scontrol $*"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "4"}
    done = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("scontrol requeue 7\n" * requeued, int(ending == "exit 1"))
