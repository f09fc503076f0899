"""LRU's misses at any size, over a whole job."""

from functools import cached_property

import numpy as np

from sim.forecast.cache_forecast import CacheForecast
from sim.forecast.flows import Hierarchy
from sim.forecast.footprint import Side
from sim.forecast.trace_forecast import TraceForecast
from sim.forecast.uncertainty import Uncertainty, widening
from sim.traces.miss_curve import MissCurve, miss_curves
from sim.traces.sampling import thinned
from sim.traces.trace import Trace


class JobCurve:
    """Of all the tables, or of one with a cache to itself, which has no range."""

    def __init__(
        self,
        outlook: TraceForecast,
        recorded: MissCurve,
        scored_from: int,
        table: int | None = None,
    ) -> None:
        """`recorded` is of the trace's steps from `scored_from` on, which may be none."""
        trace = outlook.trace
        self.largest_step = recorded.largest_step
        self._outlook = outlook
        self._recorded = recorded
        self._served = None if table is None else (table,)
        self._bounds = np.array([max(trace.steps, scored_from), outlook.job_steps])
        self._future_steps = int(np.diff(self._bounds)[0])
        uses = trace.unique_indices() if table is None else int(outlook.table_uses[table])
        self._future_uses = round(uses / trace.steps * self._future_steps)
        self.uses = recorded.uses + self._future_uses
        self._tails: dict[int, MissCurve] = {}

    def misses(self, cache_rows: int, side: Side = 0) -> int:
        future = self._future(cache_rows)
        misses = self._future_misses(future, side)
        if side:
            spread = future.uncertainty().spread(self._outlook.doublings)
            misses *= widening(spread, self._future_misses(future, 0), misses) ** side
        return self._recorded.misses(cache_rows) + min(round(misses), self._future_uses)

    def uncertainty(self, cache_rows: int) -> Uncertainty:
        return self._future(cache_rows).uncertainty()

    def _future(self, cache_rows: int) -> CacheForecast:
        def counted_from(name: str, step: int) -> float | None:
            if name != "unique_misses" or self._served:
                return None
            if step not in self._tails:
                [self._tails[step]] = miss_curves(self._thin, step, by_table=False)
            return self._tails[step].misses(cache_rows)

        return CacheForecast(
            self._outlook, Hierarchy(cache_rows, served=self._served), counted_from
        )

    def _future_misses(self, future: CacheForecast, side: Side) -> float:
        return float(future.rates(side, self._bounds)["unique_misses"][0]) * self._future_steps

    @cached_property
    def _thin(self) -> Trace:
        return thinned(self._outlook.trace)


Curve = MissCurve | JobCurve


def job_curve(
    outlook: TraceForecast | None, recorded: MissCurve, scored_from: int, table: int | None = None
) -> Curve:
    if outlook and outlook.forecasts:
        return JobCurve(outlook, recorded, scored_from, table)
    return recorded
