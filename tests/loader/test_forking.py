import contextlib
import gc
import os

from mrcnn.loader.example import ExampleSource
from mrcnn.loader.workers import WorkerPool
from tests.support import Data, tiny_config


class Collecting(Data):
    def load_image(self, image_id):
        gc.collect()
        return super().load_image(image_id)


class OnlyForItsProcess:
    def __init__(self):
        self.owner, self.itself = os.getpid(), self

    def __del__(self):
        if os.getpid() != self.owner:
            os._exit(3)


def test_a_worker_leaves_its_parents_garbage_alone():
    source = ExampleSource(Collecting(), tiny_config(DATA_START_METHOD="fork"), 0)
    gc.collect()
    OnlyForItsProcess()
    with contextlib.closing(WorkerPool([source], 1, source.config)) as pool:
        assert pool.submit(source, 0, 5).result().image_id == 5
