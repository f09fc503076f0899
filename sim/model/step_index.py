"""The steps of a job that a run's records stand for.

Most often each is one step. In a forecast one stands for a stretch of them, and in a folded run
for all those of its kind.
"""

from typing import Any, NamedTuple

import numpy as np

from sim.support.scratch import pieces, quantiles
from ssdcache.arrays import Array

_ALL = slice(0, None)


class RecordRange(NamedTuple):
    """The records that count. `values` are those of `part` of all, along their last axis."""

    start: int
    steps: int
    weights: Array | None = None  # by record; None if each is one step

    def sum(self, values: Array, part: slice = _ALL) -> Any:
        own, weights = self._within(values, part)
        return (own if weights is None else own * weights).sum(axis=-1)

    def peak(self, values: Array, part: slice = _ALL) -> Any:
        own, weights = self._within(values, part)
        return (own if weights is None else own[weights > 0]).max(initial=0)

    def mean(self, values: Array) -> float:
        return float(self.sum(values)) / self.steps

    def quantile(self, values: Array, share: float) -> float:
        own, weights = self._within(values, _ALL)
        if weights is None:
            return quantiles((own[part] for part in pieces(0, len(own))), [share])[0]
        order, place = np.argsort(own), share * (self.steps - 1)
        around = np.searchsorted(
            np.cumsum(weights[order]), [np.floor(place), np.ceil(place)], "right"
        )
        below, above = own[order[around]]
        return float(below + place % 1 * (above - below))

    def _within(self, values: Array, part: slice) -> tuple[Array, Array | None]:
        skipped = max(self.start - part.start, 0)
        return values[..., skipped:], None if self.weights is None else self.weights[part][skipped:]


class StepIndex(NamedTuple):
    """A line of positions in time."""

    first_step: int
    length: int
    weights: Array | None = None  # by position: its steps; None for one each
    order: Array | None = None  # by position: its record; None if that is the position

    def positions_from(self, position: int) -> RecordRange:
        steps = self.step_at(self.length) - self.step_at(min(position, self.length))
        return RecordRange(position, steps, self.weights)

    def records_from(self, position: int, records: int) -> RecordRange:
        window = self.positions_from(position)
        if self.order is None:
            return window
        weights = np.zeros(records, np.int64)
        for part in pieces(position, self.length):
            counts = np.bincount(self.order[part])
            weights[: len(counts)] += counts
        return RecordRange(0, window.steps, weights)

    def step_at(self, position: int) -> int:
        before = position if self.weights is None else int(self.weights[:position].sum())
        return self.first_step + before

    def position_of(self, step: int) -> int:
        if self.weights is None:
            return step - self.first_step
        return int(np.searchsorted(np.cumsum(self.weights), step - self.first_step, "right"))

    def amounts(self, by_record: Array, part: slice) -> Array:
        """For those positions, each over all its steps."""
        values: Array = by_record[part if self.order is None else self.order[part]]
        return values if self.weights is None else values * self.weights[part]
