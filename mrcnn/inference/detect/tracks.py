"""The tables of tracks that `mrcnn detect --track` writes."""

import contextlib
import math
import struct
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import IO

from mrcnn.datasets.file_search import TRACK_COUNTS_FILE, TRACKS_FILE
from mrcnn.inference.detect.tables import rounded_time
from mrcnn.inference.sources import Source
from mrcnn.inference.streaming import SearchOptions
from mrcnn.inference.tracking.tracker import Track
from mrcnn.io.outputs.folder import OutputFolder
from mrcnn.io.tables import write_table

_COLUMNS = "track_id class_id class first_frame last_frame first_time last_time frames mean_score"
# A record has those columns, apart from the class's name. A time that is not known is NaN.
_RECORD = struct.Struct("qqqqddqd")


class TrackTables:
    """Keeps each track that has ended in the file `records`, so that a run of any length needs no more memory.

    Tracks end in any order. Each record lies at the place that its id gives, so the file is sorted.

    Attributes:
        tracker: the tracker whose tracks these are, or None if the options ask for no tracking.
    """

    def __init__(self, out: OutputFolder, options: SearchOptions, source: Source, records: IO[bytes]) -> None:
        self._out, self._records, self._counts = out, records, Counter[int]()
        self.tracker = options.tracker_for(source, self._add)

    def write(self, class_names: Sequence[str]) -> dict[str, int]:
        """Write both tables, and return the number of objects of each class, by its name."""
        for track in self.tracker.tracks if self.tracker else ():
            self._add(track)
        write_table(self._out, TRACKS_FILE, _COLUMNS.split(), self._rows(class_names))
        totals = [(class_id, name, self._counts[class_id]) for class_id, name in enumerate(class_names) if class_id]
        write_table(self._out, TRACK_COUNTS_FILE, ("class_id", "class", "count"), totals)
        by_name = dict.fromkeys(class_names[1:], 0)
        for _, name, count in totals:
            by_name[name] += count
        return by_name

    def _add(self, track: Track) -> None:
        first, last = track.first, track.last
        times = (math.nan if x.time is None else rounded_time(x.time) for x in (first, last))
        values = track.id, track.class_id, first.frame, last.frame, *times, track.frames, round(track.mean_score, 5)
        self._records.seek((track.id - 1) * _RECORD.size)
        self._records.write(_RECORD.pack(*values))
        self._counts[track.class_id] += 1

    def _rows(self, class_names: Sequence[str]) -> Iterator[list[object]]:
        self._records.seek(0)
        while record := self._records.read(_RECORD.size):
            track_id, class_id, *others = _RECORD.unpack(record)
            yield [track_id, class_id, class_names[class_id], *others]


@contextlib.contextmanager
def track_tables(out: OutputFolder, options: SearchOptions, source: Source) -> Iterator[TrackTables]:
    with tempfile.TemporaryFile(dir=out.path) as records:
        yield TrackTables(out, options, source, records)
