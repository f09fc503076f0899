"""A trace, and the length of the job that begins as it does."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sim.forecast.footprint import Footprint, Side, fit_footprint
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.errors import InputError

MIN_RECORDED_STEPS = 8


@dataclass(frozen=True, eq=False)
class TraceForecast:
    trace: Trace  # no longer than the job
    job_steps: int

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
        return fit_footprint(self.trace, self.trace.steps, self.job_steps)

    @cached_property
    def backtest(self) -> Footprint:
        """Fitted to the first quarter of the trace, to be held against the rest."""
        return fit_footprint(self.trace, max(self.trace.steps // 4, 2), self.trace.steps)

    @cached_property
    def table_uses(self) -> Array:
        return self.trace.table_uses()

    def distinct_rows(self, side: Side = 0, factor: float = 1) -> Array:
        """By table, at the end of the job. `factor` multiplies those that are still to come."""
        if self.forecasts:
            rows = self.footprint.recorded_rows + factor * self.footprint.rows_to_come(
                self.job_steps, side
            )
        else:
            rows = self.trace.by_table(self.trace.uses() > 0) / self.trace.rate
        heights = [t.height if t.height_declared else np.inf for t in self.trace.tables]
        return np.rint(np.minimum(rows, heights)).astype(np.int64)


def used_rows(trace: Trace, forecast: TraceForecast | None) -> list[int]:
    """By table, in the whole job."""
    if forecast is None:
        return [table.distinct_rows for table in trace.tables]
    return list(forecast.distinct_rows().tolist())
