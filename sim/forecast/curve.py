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
        self._future_uses = round(uses / trace.steps * self._future_steps)
        self.uses = recorded.uses + self._future_uses
        self._tails: dict[int, MissCurve] = {}

    def misses(self, cache_rows: int, side: Side = 0) -> int:
        of_cache = self._of_cache(cache_rows)
        misses = self._future_misses(of_cache, side)
        if side:
            spread = self.uncertainty(cache_rows).spread(self._forecast.doublings)
            misses *= widening(side, spread, self._future_misses(of_cache, 0), misses)
        return self._recorded.misses(cache_rows) + min(round(misses), self._future_uses)

    def uncertainty(self, cache_rows: int) -> Uncertainty:
        return self._of_cache(cache_rows).uncertainties("unique_misses")[0]

    def _of_cache(self, cache_rows: int) -> CacheForecast:
        def counted_from(name: str, step: int) -> float | None:
            if name != "unique_misses" or self._served:
                return None
            if step not in self._tails:
                [self._tails[step]] = miss_curves(self._thin, step, by_table=False)
            return self._tails[step].misses(cache_rows)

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
