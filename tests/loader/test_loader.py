import contextlib
import os
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from mrcnn.datasets.dataset import DatasetError
from mrcnn.loader.augmentation import ScaleJitter
from mrcnn.loader.contract import UnreadableImageError
from mrcnn.loader.example import ExampleSource
from mrcnn.loader.loader import Loader, MachineShare
from mrcnn.loader.workers import LoaderError, WorkerPool
from tests.support import Data, run_python, start_python, tiny_config

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@contextlib.contextmanager
def loading(dataset, workers=0, batch_size=2, options=None, **settings):
    config = tiny_config(**settings)
    source = ExampleSource(dataset, config, 1, augmentation=ScaleJitter(0.9, 1.0))
    with contextlib.closing(WorkerPool([source], workers, config)) as pool:
        yield Loader(source, pool, batch_size, **(options or {}))


def take(loader, batches):
    return [example for _ in range(batches) for example in loader.next_batch().examples]


def contents(examples):
    return [(each.image_id, each.image.tobytes(), each.anchor_ids.tobytes()) for each in examples]


@pytest.mark.parametrize(("workers", "method"), [(1, "fork"), (3, "fork"), (2, "spawn")])
def test_workers_give_the_same_examples_as_the_main_process(workers, method):
    dataset = Data(7, {2: "empty"})
    with loading(dataset) as alone, loading(dataset, workers, DATA_START_METHOD=method) as parallel:
        assert contents(take(parallel, 9)) == contents(take(alone, 9))


def test_every_image_with_objects_comes_once_a_pass_in_a_new_order():
    with loading(Data(8, {1: "empty", 6: "empty"}), 2, batch_size=3) as loader:
        passes = [[example.image_id for example in take(loader, 2)] for _ in range(3)]
    assert [sorted(ids) for ids in passes] == [[0, 2, 3, 4, 5, 7]] * 3
    assert len({tuple(ids) for ids in passes}) == 3


def test_images_without_objects_are_remarked_on_once():
    with loading(Data(6, {1: "empty", 4: "empty"})) as loader, pytest.warns(UserWarning, match="EMPTY_IMAGES") as said:
        take(loader, 6)
    assert len([each for each in said if "without objects" in str(each.message)]) == 1
    assert loader.without_objects == {1, 4}


def test_the_cursor_is_enough_to_resume():
    dataset = Data(5, {3: "empty"})
    with loading(dataset, 2) as first:
        take(first, 3)
        with loading(dataset, options={"cursor": first.cursor}) as second:
            assert contents(take(second, 4)) == contents(take(first, 4))


def test_machines_share_out_exactly_the_batch_of_one_machine_despite_skips():
    dataset, meeting, table = Data(11, {0: "empty", 4: "empty", 5: "empty"}), threading.Barrier(3, timeout=60), {}

    def machine(index):
        def total(values):
            table[index] = values
            meeting.wait()
            result = sum(table.values())
            meeting.wait()
            return result

        with loading(dataset, options={"share": MachineShare(index, 3, total)}) as loader:
            return [[example.image_id for example in loader.next_batch().examples] for _ in range(8)]

    with ThreadPoolExecutor(3) as threads:
        parts = list(threads.map(machine, range(3)))
    with loading(dataset, batch_size=6) as alone:
        for batch in zip(*parts, strict=True):
            assert [len(ids) for ids in batch] == [2, 2, 2]
            assert Counter(i for ids in batch for i in ids) == Counter(e.image_id for e in alone.next_batch().examples)


def test_workers_run_ahead_by_a_bounded_number_of_images(tmp_path):
    class Logged(Data):
        def load_image(self, image_id):
            (tmp_path / str(image_id)).touch()
            return super().load_image(image_id)

    with loading(Logged(500), 2) as loader:
        loader.next_batch()
        deadline = time.monotonic() + 60
        while len(os.listdir(tmp_path)) < 8 and time.monotonic() < deadline:
            time.sleep(0.02)
        time.sleep(0.3)
        # The batch taken, two more, and one image for each worker.
        assert len(os.listdir(tmp_path)) == 2 + 4 + 2


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("dies", r"died with exit code 7 while loading image 3 \(shapes 3\)"),
        ("stalls", r"DATA_TIMEOUT = 2 s on image 3 \(shapes 3\)"),
        ("bug", r"(?s)image 3 \(shapes 3\).*in load_mask.*KeyError: 'polygons'"),
    ],
)
def test_a_failing_worker_raises_and_names_the_image(method, fault, message):
    settings = {"DATA_TIMEOUT": 2, "DATA_START_METHOD": method}
    with loading(Data(4, {3: fault}), 2, **settings) as loader, pytest.raises(LoaderError, match=message):
        take(loader, 2)


def test_images_after_the_one_that_killed_a_worker_are_not_blamed():
    source = ExampleSource(Data(2, {0: "dies"}), tiny_config(), 1, shuffle=False)
    with contextlib.closing(WorkerPool([source], 1, tiny_config())) as pool:
        pool.submit(source, 0)
        with pytest.raises(LoaderError, match="loading image 0"):
            pool.submit(source, 1).result()


def test_unreadable_images_are_skipped_and_reported_up_to_the_limit():
    dataset = Data(6, {1: "unreadable", 4: "unreadable"})
    with loading(dataset, 2, MAX_UNREADABLE_IMAGES=2) as loader, pytest.warns(UserWarning, match="truncated") as caught:
        ids = {example.image_id for example in take(loader, 8)}
    assert (ids, loader.unreadable, len(caught)) == ({0, 2, 3, 5}, {1, 4}, 2)
    failure = pytest.raises(UnreadableImageError, match=r"ids \[1, 4\].*MAX_UNREADABLE_IMAGES is 1")
    with loading(dataset, MAX_UNREADABLE_IMAGES=1) as loader, pytest.warns(UserWarning, match="Skipping"), failure:
        take(loader, 3)


def test_a_dataset_without_objects_is_an_error_unless_asked_for():
    dataset = Data(5, dict.fromkeys(range(5), "empty"))
    with loading(dataset, 1) as loader, pytest.raises(DatasetError, match=r"no object in 5 .*TRAIN_ON_EMPTY_IMAGES"):
        loader.next_batch()
    with loading(dataset, TRAIN_ON_EMPTY_IMAGES=True) as loader:
        assert len(loader.next_batch().examples) == 2


def test_a_dataset_that_cannot_be_pickled_forks_but_does_not_spawn():
    dataset = Data()
    dataset.lock = threading.Lock()
    with loading(dataset, 1, DATA_START_METHOD="fork") as loader:
        assert len(loader.next_batch().examples) == 2
    with pytest.raises(LoaderError, match="DATA_WORKERS = 0"), loading(dataset, 1, DATA_START_METHOD="spawn"):
        pass


SCRIPT = """
import os, sys, time
from mrcnn.loader.workers import worker_count
from tests.loader.test_loader import *
class InMain(Data):
    def load_image(self, image_id):
        return super().load_image(image_id) * 0 + 9
print("script ran")
with loading(InMain(), 2, DATA_START_METHOD=sys.argv[1]) as loader:
    (example, *_) = loader.next_batch().examples
    print("pixel", example.image.max(), *(worker.process.pid for worker in loader.pool._workers))
    time.sleep(float(sys.argv[2]))
"""


def test_spawn_takes_a_class_from_an_unguarded_script_without_running_it_again(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    output = run_python(tmp_path / "script.py", "spawn", 0)
    assert output.count("script ran") == 1
    assert "pixel 9" in output


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_end_when_their_parent_is_killed(method):
    parent = start_python("-c", SCRIPT, method, 600)
    assert any(line.startswith("pixel 9") for line in parent.stdout)
    parent.kill()
    # The pipe closes only once every process that inherited it has gone.
    parent.communicate(timeout=60)


def test_the_default_worker_count_follows_the_cores_that_the_process_may_use():
    script = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); from mrcnn.config import Config;"
        "from mrcnn.loader.workers import worker_count; print(worker_count(Config(), 16))"
    )
    assert run_python("-c", script).split() == ["1"]
