"""LRU's misses at any size, over a whole job."""

from functools import cached_property

import numpy as np

from sim.forecast.cache_forecast import CacheForecast
from sim.forecast.flows import Hierarchy
from sim.forecast.footprint import Side
from sim.forecast.trace_forecast import TraceForecast
from sim.forecast.uncertainty import Uncertainty, bounded, widening
from sim.traces.miss_curve import MissCurve, miss_curves
from sim.traces.sampling import thinned
from sim.traces.trace import Trace

ANY_SIZE = 2**62


class JobCurve:
    """Of all the tables, or of one with a cache to itself, which has no range."""

    def __init__(
        self,
        forecast: TraceForecast,
        recorded: MissCurve,
        scored_from: int,
        table: int | None = None,
    ) -> None:
        """`recorded` is of the trace's steps from `scored_from` on, which may be none."""
        trace = forecast.trace
        self.largest_step = recorded.largest_step
        self._forecast = forecast
        self._recorded = recorded
        self._served = None if table is None else (table,)
        self._bounds = np.array([max(trace.steps, scored_from), forecast.job_steps])
        self._future_steps = int(np.diff(self._bounds)[0])
        uses = trace.unique_indices() if table is None else int(forecast.table_uses[table])
        self._future_uses = round(uses / forecast.full_steps * self._future_steps)
        self.uses = recorded.uses + self._future_uses
        self._tails: dict[int, MissCurve] = {}
        self._future: dict[int, int] = {}  # misses, by size

    def misses(self, cache_rows: int) -> int:
        if cache_rows not in self._future:
            future = self._future_misses(self._of_cache(cache_rows), 0)
            self._future[cache_rows] = min(round(future), self._most(cache_rows))
        return self._recorded.misses(cache_rows) + self._future[cache_rows]

    def range(self, cache_rows: int, sampling_error: float) -> tuple[int, int]:
        of_cache, recorded = self._of_cache(cache_rows), self._recorded.misses(cache_rows)
        best, most = self._future_misses(of_cache, 0), self._most(cache_rows)
        spread = self.uncertainty(cache_rows).spread(self._forecast.doublings)

        def end(side: Side) -> int:
            future = self._future_misses(of_cache, side)
            future = min(future * widening(side, spread, best, future), most)
            return round((recorded + future) * (1 + sampling_error) ** side)

        slack, total = round(self._forecast.unforeseen_rows.sum()), self.misses(cache_rows)
        if self._holds_all(cache_rows):
            return bounded(total, end(-1), end(1), min(slack, most), recorded + most)
        return bounded(total, end(-1), end(1), slack, self.uses)

    def widening(self, side: Side) -> float:
        """Of the rows that are still to come."""
        of_cache = self._of_cache(ANY_SIZE)
        best, end = (self._future_misses(of_cache, each) for each in (0, side))
        return widening(
            side, self.uncertainty(ANY_SIZE).spread(self._forecast.doublings), best, end
        )

    def _holds_all(self, cache_rows: int) -> bool:
        return cache_rows >= self._forecast.footprint.arrivals(0, self._served).most_rows

    def _most(self, cache_rows: int) -> int:
        """Of the misses to come."""
        if not self._holds_all(cache_rows):
            return self._future_uses
        tables = self._forecast.trace.tables
        served = [tables[at] for at in self._served or range(len(tables))]
        return min(sum(table.height - table.distinct_rows for table in served), self._future_uses)

    def uncertainty(self, cache_rows: int) -> Uncertainty:
        return self._of_cache(cache_rows).uncertainties("unique_misses")[0]

    def _of_cache(self, cache_rows: int) -> CacheForecast:
        def counted_from(name: str, step: int) -> float | None:
            if name not in ("unique_misses", "cold_misses") or self._served:
                return None
            if step not in self._tails:
                [self._tails[step]] = miss_curves(self._thin, step, by_table=False)
            return self._tails[step].misses(cache_rows if name == "unique_misses" else ANY_SIZE)

        return CacheForecast(
            self._forecast, Hierarchy(cache_rows, served=self._served), counted_from
        )

    def _future_misses(self, of_cache: CacheForecast, side: Side) -> float:
        return float(of_cache.rates(side, self._bounds)["unique_misses"][0]) * self._future_steps

    @cached_property
    def _thin(self) -> Trace:
        return thinned(self._forecast.trace)


Curve = MissCurve | JobCurve


def job_curve(
    forecast: TraceForecast | None, recorded: MissCurve, scored_from: int, table: int | None = None
) -> Curve:
    if forecast and forecast.forecasts:
        return JobCurve(forecast, recorded, scored_from, table)
    return recorded
