"""A trace, and the length of the job that begins as it does."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sim.forecast.epochs import Epochs
from sim.forecast.footprint import Footprint, Side, fit_footprint, only_repeats
from sim.forecast.uncertainty import rows_error
from sim.support.scratch import pieces
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.errors import InputError

MIN_RECORDED_STEPS = 8


class Window(NamedTuple):
    """The recorded steps whose counters tell of those to come."""

    start: int
    longest_age: float  # of a tier that keeps its rows for longer, they tell nothing

    @property
    def has_it_all(self) -> bool:
        """The rest of the job is more of the same."""
        return self.longest_age == math.inf


@dataclass(frozen=True, eq=False)
class TraceForecast:
    trace: Trace  # no longer than the job
    job_steps: int
    epochs: Epochs | None = None  # as the whole job shows them

    def __post_init__(self) -> None:
        if self.forecasts and self.trace.steps < MIN_RECORDED_STEPS:
            raise InputError(
                f"a forecast needs a trace of {MIN_RECORDED_STEPS} steps at least, and this has "
                f"{self.trace.steps}; record more, or lower --batch-size"
            )

    @property
    def forecasts(self) -> bool:
        return self.job_steps > self.trace.steps

    @property
    def doublings(self) -> float:
        return math.log2(self.job_steps / self.trace.steps)

    @cached_property
    def footprint(self) -> Footprint:
        return fit_footprint(self.trace, self.trace.steps, self.job_steps, self.epochs)

    @cached_property
    def backtest(self) -> Footprint:
        """Fitted to the first quarter of the trace, to be held against the rest."""
        steps = self.trace.steps
        return fit_footprint(self.trace, max(steps // 4, 2), steps, self.epochs)

    @cached_property
    def only_repeats(self) -> bool:
        return bool(self.epochs and only_repeats(self.trace, self.epochs))

    def window(self, steps: int, first_step: int) -> Window:
        """Among the steps from `first_step` to `steps`. Of epochs it takes whole ones if it can."""
        if not (epochs := self.epochs):
            start, longest_age = max(steps // 4, 1), float(steps)
        elif (whole := (steps + 1 - first_step - epochs.first_end) // epochs.steps) > 0:
            start = steps - round(math.ceil(whole / 2) * epochs.steps)
            start = max(start, first_step + epochs.first_end)
            longest_age = math.inf if self.only_repeats else steps
        elif steps > epochs.first_end:
            start = longest_age = round(
                max(steps - epochs.steps, epochs.first_end - epochs.steps / 2)
            )
        else:
            start, longest_age = steps, 0
        return Window(min(max(start, first_step), steps), longest_age)

    @cached_property
    def full_steps(self) -> float:
        """The trace's steps, with a last one that was cut short as the fraction that it is."""
        trace = self.trace
        last = int(trace.step_rows(slice(trace.steps - 1, trace.steps))[0])
        if any(trace.step_rows(part).min() <= last for part in pieces(0, trace.steps - 1)):
            return trace.steps
        return trace.unique_indices() / (trace.unique_indices() - last) * (trace.steps - 1)

    @cached_property
    def unforeseen_rows(self) -> Array:
        """By table: those that may come although the trace shows none coming.

        At step t one may come in t steps. The last batch of a reshuffled epoch may be dropped.
        """
        rows = np.ceil(math.log(self.job_steps / self.trace.steps)) * (self.table_uses > 0)
        if self.epochs and self.epochs.reshuffled:
            rows += np.ceil(self._recorded[0] / self.epochs.steps)
        at_full_scale: Array = rows / self.trace.rate
        return at_full_scale

    @property
    def table_uses(self) -> Array:
        return self.trace.sample.table_uses if self.trace.sample else self._recorded[1]

    @property
    def uses_to_come(self) -> Array:
        """By table."""
        uses: Array = self.table_uses * (self.job_steps - self.trace.steps) / self.full_steps
        return uses

    @cached_property
    def _recorded(self) -> tuple[Array, Array]:
        """By table: the rows that the trace keeps, and their uses."""
        uses = self.trace.uses()
        return self.trace.by_table(uses > 0), self.trace.by_table(uses)

    def distinct_rows(self, side: Side = 0, factor: float = 1) -> Array:
        """By table, at the end of the job. `factor` multiplies those that are still to come."""
        trace, kept = self.trace, self._recorded[0]
        error = side * rows_error(kept.sum(), trace.rate)
        rows = np.minimum(kept / trace.rate * (1 + error), self.table_uses)
        if self.forecasts:
            to_come = factor * self.footprint.rows_to_come(self.job_steps, side)
            to_come += (side > 0) * self.unforeseen_rows
            rows += np.minimum(to_come, self.uses_to_come)
        heights = [t.height if t.height_declared else np.inf for t in trace.tables]
        return np.rint(np.minimum(rows, heights)).astype(np.int64)


def used_rows(trace: Trace, forecast: TraceForecast | None) -> list[int]:
    """By table, in the whole job."""
    if forecast is None:
        return [table.distinct_rows for table in trace.tables]
    return list(forecast.distinct_rows().tolist())
