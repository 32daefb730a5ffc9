"""`mrcnn train` as a scheduler treats it: killed, warned and repeated, in processes of its own."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from tests.datasets import exports
from tests.support import ROOT, TRAINED, update_error, weights_in

pytestmark = pytest.mark.slow
FLAGS = ["--weights", TRAINED, "--size", 64, "--epochs", 2, "--layers", "mrcnn_.*", "--seed", 5]
FLAGS += ["--set", "TRAIN_ROIS_PER_IMAGE=16", "--set", "DETECTION_MAX_INSTANCES=7", "--set", "KEEP_CHECKPOINTS=None"]
RESULTS = ("metrics.json", "curves.png", "detections.png", "precision_recall.png", "confusion.png")


class Job:
    """The command in a process group of its own, with its output in a file."""

    def __init__(self, root, *arguments, env=None):
        self.log = root / f"{time.monotonic_ns()}.log"
        command = ["-m", "mrcnn", "train", root / "data", "--out", root / "out", "--device", "cpu", *arguments]
        path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)
        env = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1", **(env or {})}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, command)], env=env, stdout=log, stderr=log, start_new_session=True
            )

    @property
    def output(self):
        return self.log.read_text("utf-8", "replace")

    def wait_for(self, condition):
        """`condition` is a function, or a text to appear in the output."""
        deadline = time.monotonic() + 600
        while not (condition() if callable(condition) else condition in self.output):
            assert self.process.poll() is None, self.output
            assert time.monotonic() < deadline, self.end(signal.SIGKILL).output
            time.sleep(0.01)
        return self

    def end(self, number=None):
        """Wait for the end, after sending a signal to the whole group if one is given."""
        try:
            if number:
                os.killpg(self.process.pid, number)
            self.code = self.process.wait(600)
        finally:
            if self.process.poll() is None:
                os.killpg(self.process.pid, signal.SIGKILL)
        return self


def files_in(folder):
    """Leave out the empty lock files, whose time some versions of filelock change."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def history_in(folder):
    return json.loads((folder / "history.json").read_text())["epochs"]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """Run A, unbroken, from a command that says --resume in an empty folder."""
    root = tmp_path_factory.mktemp("runs")
    exports.labelme(root / "data", "photos", exports.scenes(0, 5))
    job = Job(root, *FLAGS, "--resume").end()
    assert job.code == 0, job.output
    (folder,) = root.glob("out/train*")
    return SimpleNamespace(root=root, folder=folder, job=job)


@pytest.fixture(scope="module")
def second(first, tmp_path_factory):
    """Run B, with A's flags and beside a copy of A, stopped in each phase. Only its first command has the flags."""
    root = shutil.copytree(first.root, tmp_path_factory.mktemp("runs") / "copy")
    story = SimpleNamespace(root=root, a=root / "out" / first.folder.name)
    story.files_of_a = files_in(story.a)
    Job(root, *FLAGS).wait_for("validation images").end(signal.SIGKILL)
    (b,) = set(root.glob("out/train*")) - {story.a}
    story.b = b
    story.starting = Job(root, "--resume").wait_for("validation images").end(signal.SIGUSR1)

    story.unscored = Job(root, "--resume").wait_for("validation images")
    story.rival = Job(root, "--resume").end()
    story.unscored.wait_for((b / "mask_rcnn_train_0001.h5").exists).end(signal.SIGKILL)
    story.history_after_kill = history_in(b)

    exports.labelme(root / "data", "photos", exports.scenes(2, 6))
    story.scoring = Job(root, "--resume").wait_for("Scoring epoch 1").end(signal.SIGUSR2)
    story.history_after_scoring, story.best_after_scoring = history_in(b), weights_in(b / "best.h5")
    story.training = Job(root, "--resume", "--set", "DATA_WORKERS=2").wait_for("Epoch 2/2").end(signal.SIGUSR1)
    story.evaluating = Job(root, "--resume").wait_for("Trained in").end(signal.SIGUSR1)
    story.last = Job(root, "--resume").end()
    assert story.last.code == 0, story.last.output
    return story


def test_resume_in_an_empty_folder_starts_the_run(first):
    assert "There is no run to resume, so one starts" in first.job.output
    assert [row["epoch"] for row in history_in(first.folder)] == [1, 2]


def test_repeating_the_command_on_a_finished_run_changes_nothing(first):
    before = files_in(first.root / "out")
    again, other = (Job(first.root, *FLAGS, "--resume", *more).end() for more in ([], ["--set", "LEARNING_RATE=1"]))
    assert (again.code, other.code, files_in(first.root / "out")) == (0, 0, before)
    assert "is finished" in again.output
    assert "warning" not in again.output
    assert again.output.partition("On 1 images")[2] == first.job.output.partition("On 1 images")[2] != ""
    assert "the new LEARNING_RATE will have no effect" in other.output


def test_a_run_killed_before_its_first_checkpoint_starts_again_and_spares_the_one_before(second):
    assert f"{second.b} has no checkpoint, so it starts again" in second.unscored.output
    assert files_in(second.a) == second.files_of_a
    assert len(list(second.root.glob("out/train*"))) == 2


def test_a_second_command_is_refused_while_the_first_has_the_run(second):
    assert second.rival.code == 1
    assert f"Another process is training in {second.b}" in second.rival.output


def test_warnings_end_every_phase_with_their_signals_status(second):
    def status(job):
        return 128 - job.code if job.code < 0 else job.code

    jobs = (second.starting, second.scoring, second.training, second.evaluating)
    assert [status(job) - 128 for job in jobs] == [signal.SIGUSR1, signal.SIGUSR2, signal.SIGUSR1, signal.SIGUSR1]
    assert not any("Traceback" in job.output for job in jobs)
    assert "Stopped at step" in second.training.output
    assert "Resuming from" in second.last.output


def test_an_epoch_that_was_saved_but_not_scored_is_scored_on_resuming(second):
    assert (second.history_after_kill, [row["epoch"] for row in second.history_after_scoring]) == ([], [1])
    saved = weights_in(second.b / "mask_rcnn_train_0001.h5")
    assert all((second.best_after_scoring[key] == value).all() for key, value in saved.items())
    for got, want in zip(history_in(second.b), history_in(second.a), strict=True):
        assert got == pytest.approx(want, rel=1e-4)


def test_after_all_that_and_with_images_added_the_run_ends_as_an_unbroken_one(second):
    assert "6 image(s) were added. This run leaves them out" in second.scoring.output
    assert "would now be on the other side" not in second.scoring.output
    assert all(stem in second.scoring.output for stem in exports.scenes(2, 6))
    got, want = (weights_in(folder / "mask_rcnn_train_0002.h5") for folder in (second.b, second.a))
    assert update_error(weights_in(second.a / "mask_rcnn_train_0001.h5"), got, want) < 1e-4


def test_each_run_keeps_its_results_and_out_has_the_latest_ones(second):
    for name in RESULTS:
        assert (second.a / name).exists()
        assert (second.root / "out" / name).read_bytes() == (second.b / name).read_bytes()
        assert (second.root / "out" / name).stat().st_mtime_ns > (second.a / name).stat().st_mtime_ns


@pytest.mark.full
def test_two_machines_resume_one_run_after_a_warning(tmp_path):
    def machines(*arguments):
        with contextlib.ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
            cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]}
        configs = [{"cluster": cluster, "task": {"type": "worker", "index": index}} for index in range(2)]
        return [Job(tmp_path, *FLAGS, *arguments, env={"TF_CONFIG": json.dumps(each)}) for each in configs]

    exports.labelme(tmp_path / "data", "photos", exports.scenes(0, 5))
    flags = ["--resume", "--epochs", 1, "--set", "DATA_WORKERS=0", "--set", "CLUSTER_TIMEOUT=300"]
    chief, other = machines(*flags)
    chief.wait_for("validation images")
    assert "Another process is training" in Job(tmp_path, "--resume").end().output
    chief.wait_for("Epoch 1/1")
    for job in (chief, other):
        job.process.send_signal(signal.SIGUSR1)
    assert {chief.end().code, other.end().code} == {128 + signal.SIGUSR1}, chief.output + other.output

    chief, other = machines(*flags)
    assert (chief.end().code, other.end().code) == (0, 0), chief.output + other.output
    (folder,) = tmp_path.glob("out/train*")
    assert json.loads((folder / "metrics.json").read_text())["epoch"] == 1
    assert all(f"Resuming from {folder}" in job.output for job in (chief, other))
    assert ("Checkpoint:" in chief.output, "Checkpoint:" in other.output) == (True, False)
