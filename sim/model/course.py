"""The steps of a job that a run's records stand for. In a forecast, one stands for many."""

from typing import NamedTuple

import numpy as np

from sim.support.scratch import pieces, quantiles
from ssdcache.arrays import Array


class Course(NamedTuple):
    first_step: int
    length: int  # in records
    weights: Array | None = None  # None if each is one step

    def after(self, position: int) -> "Course":
        weights = None if self.weights is None else self.weights[position:]
        return Course(self.step_at(position), max(self.length - position, 0), weights)

    @property
    def steps(self) -> int:
        return self.step_at(self.length) - self.first_step

    def step_at(self, position: int) -> int:
        before = position if self.weights is None else int(self.weights[:position].sum())
        return self.first_step + before

    def position_of(self, step: int) -> int:
        if self.weights is None:
            return step - self.first_step
        return int(np.searchsorted(np.cumsum(self.weights), step - self.first_step, "right"))

    def weighted(self, values: Array, part: slice = slice(None)) -> Array:
        """`values` are those of that part of the records, along their last axis."""
        return values if self.weights is None else values * self.weights[part]

    def total(self, values: Array) -> float:
        total: float = self.weighted(values).sum().item()
        return total

    def mean(self, values: Array) -> float:
        return self.total(values) / self.steps

    def quantile(self, values: Array, share: float) -> float:
        if self.weights is None:
            return quantiles((values[part] for part in pieces(0, self.length)), [share])[0]
        order = np.argsort(values)
        below = np.cumsum(self.weights[order])
        return float(values[order[np.searchsorted(below, share * below[-1])]])
