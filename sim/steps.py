"""Which of a job's steps a run's records stand for.

Most often a record is one step. In a forecast it stands for a stretch of them. In a folded run it
stands for all the steps of its kind, which only `StepIndex` and `StepTable` need to know.
"""

from typing import Any, NamedTuple

import numpy as np

from sim.support.scratch import pieces, quantiles, scratch_zeros
from ssdcache.arrays import Array

# How full each tier is would set all the steps apart, so a folded run keeps that step by step.
LEVELS = ("resident_rows", "l2_resident_rows")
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


class Folded(NamedTuple):
    order: Array  # by step: its record
    levels: Array  # by step, for each of `LEVELS`


class StepIndex(NamedTuple):
    """Maps records to the job's steps. A position counts records in the order of time."""

    first_step: int
    length: int  # in positions
    weights: Array | None = None  # by position: its steps; None for one each
    folded: Folded | None = None

    @property
    def order(self) -> Array | None:
        """By position: its record. None if that is the position."""
        return self.folded.order if self.folded else None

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

    def table(self, records: Array, stall_ms: Array, start: int) -> "StepTable":
        """Of the positions from `start` on. `stall_ms` is by position."""
        if not self.folded:
            records["stall_ms"] = stall_ms
            return StepTable(records[start:])
        rest = Folded(self.folded.order[start:], self.folded.levels[start:])
        return StepTable(records, (rest, stall_ms[start:], self.first_step + start))


class StepTable(NamedTuple):
    """A run's steps. Folded ones stay so until they are asked for, since they may be millions."""

    records: Array = np.zeros(0, [("step", np.int64)])
    folding: tuple[Folded, Array, int] | None = None  # with their stalls, and the first's number

    def by_step(self) -> Array:
        if not self.folding:
            return self.records
        folded, stall_ms, first_step = self.folding
        steps = scratch_zeros(len(stall_ms), self.records.dtype)
        for part in pieces(0, len(steps)):
            own = steps[part]
            np.take(self.records, folded.order[part], out=own)
            own["step"] = np.arange(part.start, part.stop) + first_step
            own["stall_ms"] = stall_ms[part]
            for at, name in enumerate(LEVELS):
                own[name] = folded.levels[part, at]
        return steps
