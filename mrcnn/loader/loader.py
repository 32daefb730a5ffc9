"""Batches in a fixed order, made ahead of the step that needs them."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from mrcnn.datasets.dataset import DatasetError
from mrcnn.loader.batches import check_same_size
from mrcnn.loader.contract import UnreadableImageError
from mrcnn.loader.example import Example, ExampleSource, NoObjects
from mrcnn.loader.order import (
    LEAST_BATCH_FOR_CANVASES,
    MOST_CANVASES,
    BatchPlan,
    CanvasOrder,
    Cursor,
    Order,
    Place,
    PlainOrder,
    Size,
    canvas_for,
    coming,
    reserve,
)
from mrcnn.loader.workers import Outcome, WorkerPool

# Machines tell each other the status of each sample. That is its example's (height, width), one of the values below, or
# (0, 0) while it is not known.
_SampleStatus = tuple[int, int]
_OUT_OF_VIEW, _UNLABELLED, _UNREADABLE = (-1, 0), (-2, 0), (-3, 0)
# Statuses are shared this many steps ahead. A status is three steps old when a batch is chosen by it, and the workers
# need one step before that to make the samples.
_STEPS_OF_STATUS = 4
MOST_UNUSABLE_IN_A_ROW = 2000


@dataclass(frozen=True)
class MachineShare:
    """This machine's index among those that share each batch, and a function that sums a vector over them all."""

    machine: int = 0
    machines: int = 1
    sum_over_machines: Callable[[np.ndarray], np.ndarray] = lambda values: values


ONE_MACHINE = MachineShare()


@dataclass(frozen=True)
class Batch:
    """This machine's examples, each of its own size, and the (height, width) to which all machines pad theirs."""

    examples: list[Example]
    canvas: Size


@dataclass(frozen=True)
class StatusSpans:
    """The samples that a vector from `Loader.status` describes."""

    order: Order
    spans: Sequence[tuple[int, range]]


def _status_of(outcome: Outcome) -> _SampleStatus:
    if isinstance(outcome, Example):
        return outcome.image.shape[0], outcome.image.shape[1]
    if isinstance(outcome, NoObjects):
        return _UNLABELLED if outcome.unlabelled else _OUT_OF_VIEW
    return _UNREADABLE


def _envelope(sizes: Sequence[Size]) -> Size:
    heights, widths = zip(*sizes, strict=True)
    return max(heights), max(widths)


class Loader:
    """Makes each batch from the next usable samples of `source`, whatever the number of workers and machines.

    `cursor`, the place after the last batch returned, is all the state that resuming needs. It is a list of ints while
    batches share a few canvases, and otherwise the next sample index. It is never changed in place.

    In a cluster, all machines make the same calls in the same order. To choose a batch they must all know which samples
    are usable. They learn that from `merge_status` if it came in time, and otherwise from the blocking
    `sum_over_machines`.
    """

    def __init__(
        self,
        source: ExampleSource,
        pool: WorkerPool,
        batch_size: int,
        cursor: Cursor = 0,
        share: MachineShare = ONE_MACHINE,
        *,
        canvases: bool | None = None,
    ) -> None:
        """`batch_size` is this machine's part of the batch.

        `canvases` says whether batches in "fit" mode share a few shapes. By default only large batches do.
        """
        self.source, self.pool, self.batch_size, self.share = source, pool, batch_size, share
        self.unreadable: set[int] = set()
        self.without_objects: set[int] = set()
        self._unusable_in_a_row = 0
        self._pending: dict[Place, Future[Outcome]] = {}
        self._total = total = batch_size * share.machines
        self._fits = source.config.IMAGE_RESIZE_MODE == "fit"
        canvases = total >= LEAST_BATCH_FOR_CANVASES if canvases is None else canvases
        grouped = canvases and self._fits and source.shuffle
        self._plain_order = PlainOrder(source)
        self._new_order: Order = CanvasOrder(source, total) if grouped else self._plain_order

        self._reported = self.status_size = 0
        if share.machines > 1 and source.role == "training":
            # One extra batch makes up for skipped samples.
            self._reported = (_STEPS_OF_STATUS * source.config.GRADIENT_ACCUMULATION_STEPS + 1) * total
            self.status_size = 2 * (self._reported + (MOST_CANVASES * reserve(total) if grouped else 0))
        self._ahead = max(self._reported, 2 * total if pool.count else 0) + pool.count * share.machines
        self.seek(cursor)

    def seek(self, cursor: Cursor) -> None:
        """Continue from `cursor`, and start making its samples. A sample index above 0 keeps the source's own order."""
        self._order = self._new_order if isinstance(cursor, list) or cursor == 0 else self._plain_order
        self._positions = self._order.positions(cursor)
        self.cursor = self._order.cursor(self._positions)
        for future in self._pending.values():
            future.cancel()
        self._pending, self._started = {}, list(self._positions)
        # These statuses are the same on every machine.
        self._known: dict[Place, _SampleStatus] = {}
        self._work_ahead()

    def next_batch(self) -> Batch:
        """Return this machine's part of the next batch. The caller pads the examples, with `padded_to`."""
        plan, sizes = BatchPlan(self._order, self._positions, self._total), []
        while place := plan.place:
            if place not in self._known:
                self._ask_all_machines(self._unknown(plan.fork()))
            found = self._known.pop(place)
            if usable := found[0] > 0:
                sizes.append(found)
                self._unusable_in_a_row = 0
            else:
                self._skip(place, found)
            plan.advance(usable)
        examples = [self._example(place) for place in self._own_part(plan.taken)]
        for place in plan.taken:
            self._pending.pop(place, None)
        if self._fits:
            canvases = self._order.canvases
            canvas = canvas_for(_envelope(sizes), _envelope([canvases[group] for group, _ in plan.taken]), canvases)
        else:
            check_same_size(examples)
            canvas = _status_of(examples[0])
        self._positions, self.cursor = plan.positions, self._order.cursor(plan.positions)
        self._take_over_early()
        self._work_ahead()
        return Batch(examples, canvas)

    def status(self) -> tuple[StatusSpans, np.ndarray]:
        """Return this machine's statuses of the coming samples, as float32 [status_size], without waiting for any."""
        spans = coming(self._order, self._positions, self._total, self._reported) if self.status_size else []
        vector, start = np.zeros(self.status_size, np.float32), 0
        for group, span in spans:
            for position in self._mine(span):
                place = group, position
                future = None if place in self._known else self._pending.get(place)
                # A failure stays unknown, and is raised when its batch is due.
                if future and future.done() and not future.exception():
                    at = 2 * (start + position - span.start)
                    vector[at], vector[at + 1] = _status_of(future.result())
            start += len(span)
        return StatusSpans(self._order, spans), vector

    def merge_status(self, ticket: StatusSpans, summed: np.ndarray) -> None:
        """Record `summed`, the sum over all machines of the vectors that `status` gave with `ticket`."""
        if np.shape(summed) != (self.status_size,):
            raise ValueError(
                f"Expected the sum of the statuses, of shape ({self.status_size},), received {np.shape(summed)}."
            )
        if not self.status_size or ticket.order is not self._order:
            return
        places = ((group, position) for group, span in ticket.spans for position in span)
        for place, (height, width) in zip(places, np.reshape(summed, (-1, 2)).tolist(), strict=False):
            if height and place[1] >= self._positions[place[0]]:
                self._known[place] = int(height), int(width)

    def _mine(self, positions: range) -> range:
        return positions[(self.share.machine - positions.start) % self.share.machines :: self.share.machines]

    def _start(self, place: Place) -> "Future[Outcome]":
        if place not in self._pending:
            self._pending[place] = self.pool.submit(self.source, *self._order.sample_at(place))
        return self._pending[place]

    def _work_ahead(self) -> None:
        if not self._ahead:
            return
        for group, span in coming(self._order, self._positions, self._total, self._ahead):
            for position in self._mine(range(max(span.start, self._started[group]), span.stop)):
                self._start((group, position))
            self._started[group] = max(self._started[group], span.stop)

    def _unknown(self, plan: BatchPlan) -> Iterator[Place]:
        """Finish `plan` as if every sample of unknown status were usable, and yield the places of those samples."""
        while place := plan.place:
            if (found := self._known.get(place)) is None:
                yield place
            plan.advance(found is None or found[0] > 0)

    def _ask_all_machines(self, unknown: Iterator[Place]) -> None:
        places, share = list(unknown), self.share
        futures = [self._start(place) if place[1] % share.machines == share.machine else None for place in places]
        statuses = [_status_of(future.result()) if future else (0, 0) for future in futures]
        if share.machines > 1:
            summed = share.sum_over_machines(np.ravel(statuses)).reshape(-1, 2)
            statuses = [(int(height), int(width)) for height, width in summed.tolist()]
        self._known.update(zip(places, statuses, strict=True))

    def _own_part(self, usable: list[Place]) -> list[Place]:
        """Return this machine's places in a batch.

        Each machine keeps the samples that it made. One that is short because of skips takes over another machine's
        samples.
        """
        machines, size = self.share.machines, self.batch_size
        made_by: list[list[Place]] = [[] for _ in range(machines)]
        for place in usable:
            made_by[place[1] % machines].append(place)
        spare = iter([place for places in made_by for place in places[size:]])
        parts = [places[:size] + [next(spare) for _ in range(size - len(places))] for places in made_by]
        return parts[self.share.machine]

    def _take_over_early(self) -> None:
        """If the next batch is known, start on the samples that this machine will take over in it."""
        if self.status_size:
            plan = BatchPlan(self._order, self._positions, self._total)
            if next(self._unknown(plan), None) is None:
                for place in self._own_part(plan.taken):
                    self._start(place)

    def _example(self, place: Place) -> Example:
        outcome = self._start(place).result()
        if not isinstance(outcome, Example):
            raise DatasetError(
                f"Image {self._order.sample_at(place)[1]} of the {self.source.role} set loads on another machine, "
                f"but here gives: {outcome}. Give every machine the same data."
            )
        if outcome.is_unscaled:
            self.source.config.TRAINED_UNSCALED = True
        return outcome

    def _skip(self, place: Place, kind: _SampleStatus) -> None:
        source, limit = self.source, self.source.config.MAX_UNREADABLE_IMAGES
        image_id, future = self._order.sample_at(place)[1], self._pending.pop(place, None)
        if kind == _UNLABELLED:
            if not self.without_objects and source.role == "training":
                warnings.warn(
                    f"Training leaves out images without objects, such as image {image_id}, as matterport's code does. "
                    "To learn them as background, set TRAIN_ON_EMPTY_IMAGES = True.",
                    stacklevel=2,
                )
            self.without_objects.add(image_id)
        elif kind == _UNREADABLE and image_id not in self.unreadable:
            self.unreadable.add(image_id)
            cause = str(future.result()) if future else f"Another machine cannot read image {image_id}."
            if len(self.unreadable) > limit or len(self.unreadable) == len(source.image_ids):
                raise UnreadableImageError(
                    f"{len(self.unreadable)} of the {len(source.image_ids)} images of the {source.role} set are "
                    f"unreadable (ids {sorted(self.unreadable)}), and MAX_UNREADABLE_IMAGES is {limit}. "
                    f"Fix or remove them. The last: {cause}"
                )
            warnings.warn(
                f"Skipping unreadable {source.role} image {len(self.unreadable)} of at most {limit}. {cause}",
                stacklevel=2,
            )
        self._unusable_in_a_row += 1
        all_unusable = len(self.without_objects | self.unreadable) == len(source.image_ids)
        # Crops are random, so a small set gets more than one pass to show an object.
        patience = min(20 * len(source.image_ids) + 100, MOST_UNUSABLE_IN_A_ROW)
        if (all_unusable and self._unusable_in_a_row >= len(source.image_ids)) or self._unusable_in_a_row >= patience:
            raise DatasetError(
                f"The {source.role} set gave no object in {self._unusable_in_a_row} images in a row. Check that "
                "load_mask returns masks with class ids from 1, and that objects survive resizing and cropping. "
                "To train on images without objects, set TRAIN_ON_EMPTY_IMAGES = True."
            )
