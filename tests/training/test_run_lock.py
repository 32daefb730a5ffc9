"""Which folder a run gets, and its lock. Nothing here loads TensorFlow."""

import contextlib
import errno
import json
import os
import signal
import subprocess

import pytest

from mrcnn.training.folder import RunFolder, RunInUseError, locked
from mrcnn.training.recipe import DEFAULTS, Recipe
from mrcnn.training.run_record import RunRecord, read_record, write_record
from tests.support import finish, start_python

RECORD = RunRecord(size=64, layers="all", epochs=2, batch_size=2, recipe=Recipe(defaults=DEFAULTS))

HOLDER = """
import os, pathlib, sys, time
from mrcnn.training.folder import locked
with locked(pathlib.Path(sys.argv[1])):
    if not os.fork():
        print(os.getpid(), flush=True)
    time.sleep(120)
"""
RESUMER = """
import pathlib, sys
from mrcnn.training.folder import RunFolder, RunInUseError
from mrcnn.training.recipe import DEFAULTS, Recipe
from mrcnn.training.run_record import RunRecord
record = RunRecord(size=64, layers="all", epochs=2, batch_size=2, recipe=Recipe(defaults=DEFAULTS))
print("ready", flush=True)
input()
try:
    with RunFolder.open(pathlib.Path(sys.argv[1]), "train", record, True):
        print("owner", flush=True)
        sys.stdin.read()
except RunInUseError:
    print("refused", flush=True)
"""


def test_a_killed_process_leaves_no_lock_even_if_a_forked_child_lives_on(tmp_path):
    with start_python("-c", HOLDER, tmp_path) as holder:
        child = int(holder.stdout.readline())
        try:
            with pytest.raises(RunInUseError, match="Another process is training"), locked(tmp_path):
                pass
            holder.kill()
            holder.wait()
            with locked(tmp_path):
                os.kill(child, 0)
        finally:
            holder.kill()
            os.kill(child, signal.SIGKILL)


def test_of_three_that_resume_at_once_in_an_empty_folder_one_starts_the_run(tmp_path):
    processes = [start_python("-c", RESUMER, tmp_path / "out", stdin=subprocess.PIPE) for _ in range(3)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 3
    for process in processes:
        print(file=process.stdin, flush=True)
    answers = sorted(process.stdout.readline() for process in processes)
    for process in processes:
        finish(process)
    assert answers == ["owner\n", "refused\n", "refused\n"]
    assert len(list(tmp_path.glob("out/train*"))) == 1


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_gives_a_warning_and_blocks_nobody(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.warns(UserWarning, match="has no locks"), locked(tmp_path), locked(tmp_path):
        pass


@pytest.mark.parametrize(("error", "runs_left"), [(ValueError, 1), (KeyboardInterrupt, 2)])
def test_a_mistyped_command_does_not_hide_the_run_before_it_but_a_stopped_one_is_a_run(tmp_path, error, runs_left):
    with RunFolder.open(tmp_path, "train", RECORD, False):
        pass
    with contextlib.suppress(error), RunFolder.open(tmp_path, "train", RECORD, False):
        raise error
    with RunFolder.open(tmp_path, "train", RECORD, True) as folder:
        assert (folder.path, folder.is_new) == (str(sorted(tmp_path.glob("train*"))[runs_left - 1]), False)
    assert len(list(tmp_path.glob("train*"))) == runs_left


def test_an_unrecorded_run_without_a_checkpoint_is_refused_and_not_skipped(tmp_path):
    for name in ("train20260101T1200/mask_rcnn_train_0001.h5", "train20260101T1300/history.json"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    with (
        pytest.raises(FileNotFoundError, match=r"T1300.*delete that folder to continue train20260101T1200"),
        RunFolder.open(tmp_path, "train", RECORD, True),
    ):
        pass


@pytest.mark.parametrize(
    ("change", "message"), [({"format": 99}, "Upgrade"), ({"epochs": "many"}, r"run.json is damaged.*epochs")]
)
def test_a_newer_or_damaged_record_is_refused(tmp_path, change, message):
    write_record(tmp_path, RECORD)
    assert read_record(tmp_path) == RECORD
    (tmp_path / "run.json").write_text(json.dumps(json.loads((tmp_path / "run.json").read_text()) | change))
    with pytest.raises(ValueError, match=message):
        read_record(tmp_path)
