"""Numbers and pictures for TensorBoard, written by its own event writer without running a TensorFlow op."""

import contextlib
import io
import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

_logger = logging.getLogger("mrcnn")


class TensorBoardLog:
    """A new event file in `folder`. The writer has a thread and an unbounded queue, so training never waits for it."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder, self._failed = os.fspath(folder), False
        with self._ending_on_error():
            self._writer = EventFileWriter(self._folder, max_queue_size=0, flush_secs=10)

    def add_numbers(self, step: int, numbers: Mapping[str, float]) -> None:
        self._add(step, [Summary.Value(tag=tag, simple_value=value) for tag, value in numbers.items()])

    def add_pictures(self, step: int, pictures: Mapping[str, Image.Image]) -> None:
        self._add(step, [Summary.Value(tag=tag, image=_encoded(each)) for tag, each in pictures.items()])

    def close(self) -> None:
        """Wait until all events are written."""
        if not self._failed:
            with self._ending_on_error():
                self._writer.close()

    def _add(self, step: int, values: Sequence[Summary.Value]) -> None:
        if not self._failed:
            with self._ending_on_error():
                self._writer.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A plot is not worth losing a run for.
            self._failed = True
            _logger.warning("TensorBoard's file in %s cannot be written, so it ends here: %s", self._folder, error)


def _encoded(picture: Image.Image) -> Summary.Image:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=90)
    return Summary.Image(height=picture.height, width=picture.width, colorspace=3, encoded_image_string=file.getvalue())
