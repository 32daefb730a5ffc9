"""Batches in a fixed order, made ahead of the step that needs them."""

import warnings
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from mrcnn.pipeline.batches import check_same_size, padded_to
from mrcnn.pipeline.contract import DatasetError, UnreadableImageError
from mrcnn.pipeline.example import Example, ExampleSource, NoObjects
from mrcnn.pipeline.workers import Outcome, WorkerPool

_USABLE, _OUT_OF_VIEW, _UNLABELLED, _UNREADABLE = range(4)
MOST_UNUSABLE_IN_A_ROW = 2000


@dataclass(frozen=True)
class Share:
    """This machine's place among those that share each batch, and a sum of one vector over all of them."""

    machine: int = 0
    machines: int = 1
    sum_over_machines: Callable[[np.ndarray], np.ndarray] = lambda values: values


ONE_MACHINE = Share()


def _kind(outcome: Outcome) -> int:
    if isinstance(outcome, NoObjects):
        return _UNLABELLED if outcome.unlabelled else _OUT_OF_VIEW
    return _USABLE if isinstance(outcome, Example) else _UNREADABLE


class Loader:
    """A batch is the next usable draws of `source`, however many workers and machines make them.

    `cursor`, the number of the next draw, is all the state that resuming needs.
    """

    def __init__(
        self, source: ExampleSource, pool: WorkerPool, batch_size: int, cursor: int = 0, share: Share = ONE_MACHINE
    ) -> None:
        """`batch_size` is this machine's part of the batch."""
        self.source, self.pool, self.batch_size, self.share = source, pool, batch_size, share
        self.unreadable: set[int] = set()
        self._unlabelled: set[int] = set()
        self._unusable_in_a_row = 0
        self._pending: dict[int, Future[Outcome]] = {}
        self.seek(cursor)

    def seek(self, cursor: int) -> None:
        """Continue from draw `cursor`, and start on it now."""
        for future in self._pending.values():
            future.cancel()
        self._pending, self.cursor = {}, cursor
        self._work_ahead()

    def _is_mine(self, draw: int) -> bool:
        return draw % self.share.machines == self.share.machine

    def _work_ahead(self) -> None:
        ahead = 2 * self.batch_size + self.pool.count if self.pool.count else 0
        for draw in range(self.cursor, self.cursor + ahead * self.share.machines):
            if self._is_mine(draw) and draw not in self._pending:
                self._pending[draw] = self.pool.submit(self.source, draw)

    def _take(self, draw: int) -> Outcome:
        return (self._pending.pop(draw, None) or self.pool.submit(self.source, draw)).result()

    def next_batch(self) -> list[Example]:
        """This machine's examples of the next batch."""
        machines = self.share.machines
        usable: list[int] = []
        made: dict[int, Outcome] = {}
        while missing := self.batch_size * machines - len(usable):
            draws = range(self.cursor, self.cursor + missing)
            made.update({draw: self._take(draw) for draw in draws if self._is_mine(draw)})
            kinds = self.share.sum_over_machines(np.array([_kind(made[d]) if d in made else 0 for d in draws]))
            for draw, kind in zip(draws, kinds, strict=True):
                if kind == _USABLE:
                    usable.append(draw)
                    self._unusable_in_a_row = 0
                else:
                    self._skip(draw, kind, made.pop(draw, None))
            self.cursor += missing
            self._work_ahead()
        examples = [self._example(draw, made) for draw in self._own_part(usable)]
        if self.source.config.IMAGE_RESIZE_MODE == "fit":
            return self._of_one_size(examples)
        check_same_size(examples)
        return examples

    def _of_one_size(self, examples: list[Example]) -> list[Example]:
        """That of the whole batch, or the losses would depend on how it is shared out."""
        sizes = np.zeros((self.share.machines, 2))
        sizes[self.share.machine] = np.max([example.image.shape[:2] for example in examples], 0)
        height, width = self.share.sum_over_machines(sizes.ravel()).reshape(-1, 2).max(0).astype(int).tolist()
        return [padded_to(example, (height, width), self.source.config) for example in examples]

    def _own_part(self, usable: list[int]) -> list[int]:
        """Each machine keeps the draws that it made, and where skips left it short takes over another's."""
        machines, size = self.share.machines, self.batch_size
        made_by = [[draw for draw in usable if draw % machines == machine] for machine in range(machines)]
        spare = iter([draw for draws in made_by for draw in draws[size:]])
        parts = [draws[:size] + [next(spare) for _ in range(size - len(draws))] for draws in made_by]
        return parts[self.share.machine]

    def _example(self, draw: int, made: dict[int, Outcome]) -> Example:
        outcome = made[draw] if draw in made else self._take(draw)
        if not isinstance(outcome, Example):
            raise DatasetError(
                f"Image {self.source.image_id(draw)} of the {self.source.role} set loads on another machine, but here "
                f"gives: {outcome}. Give every machine the same data."
            )
        return outcome

    def _skip(self, draw: int, kind: int, outcome: Outcome | None) -> None:
        source, limit = self.source, self.source.config.MAX_UNREADABLE_IMAGES
        image_id = source.image_id(draw)
        if kind == _UNLABELLED:
            self._unlabelled.add(image_id)
        elif kind == _UNREADABLE and image_id not in self.unreadable:
            self.unreadable.add(image_id)
            cause = str(outcome or f"Another machine cannot read image {image_id}.")
            if len(self.unreadable) > limit or len(self.unreadable) == len(source.image_ids):
                raise UnreadableImageError(
                    f"{len(self.unreadable)} of the {len(source.image_ids)} images of the {source.role} set are "
                    f"unreadable (ids {sorted(self.unreadable)}), and MAX_UNREADABLE_IMAGES is {limit}. "
                    f"Mend or remove them. The last: {cause}"
                )
            warnings.warn(
                f"Skipping unreadable {source.role} image {len(self.unreadable)} of at most {limit}. {cause}",
                stacklevel=2,
            )
        self._unusable_in_a_row += 1
        all_unusable = len(self._unlabelled | self.unreadable) == len(source.image_ids)
        # Crops are random, so a small set gets more than one pass to show an object.
        patience = min(20 * len(source.image_ids) + 100, MOST_UNUSABLE_IN_A_ROW)
        if (all_unusable and self._unusable_in_a_row >= len(source.image_ids)) or self._unusable_in_a_row >= patience:
            raise DatasetError(
                f"The {source.role} set gave no object in {self._unusable_in_a_row} images in a row. Check that "
                "load_mask returns masks with class ids from 1, and that objects survive resizing and cropping. "
                "To train on images without objects, set TRAIN_ON_EMPTY_IMAGES = True."
            )
