"""One cache after its trace ends: the model's flows, held against what was counted."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sim.forecast.flows import Flow, Hierarchy, flows
from sim.forecast.footprint import Footprint, Side, at_ages
from sim.forecast.trace_forecast import TraceForecast
from sim.forecast.uncertainty import Uncertainty
from ssdcache.arrays import Array

LEVELS = ("resident_rows", "l2_resident_rows", "dirty_rows")


class CacheForecast(NamedTuple):
    of_trace: TraceForecast
    caches: Hierarchy
    counted_from: Callable[[str, int], float | None]
    """A metric's sum from a step to the trace's end; None if it was not counted."""
    first_step: int = 0

    def rates(self, side: Side, bounds: Array) -> dict[str, Array]:
        """By metric, for each stretch of steps: the mean, or else the level at its end."""
        return self._rates(self.of_trace.footprint, side, bounds)

    def uncertainties(self, *names: str) -> list[Uncertainty]:
        """Of those metrics."""
        of_trace = self.of_trace
        steps, footprint = of_trace.trace.steps, of_trace.footprint
        marks = np.maximum([steps // 2, 3 * steps // 4, steps], self.first_step)
        backtest = self._rates(of_trace.backtest, 0, marks[::2])
        modelled = flows(footprint, 0, self.caches, marks)

        def uncertainty(name: str) -> Uncertainty:
            third, fourth = np.diff(modelled[name].so_far)
            settles_at = min(modelled[name].settles_at, of_trace.job_steps)
            half, quarter = (self.counted_from(name, mark) or 0 for mark in marks[:2])
            weight = half + 1
            return Uncertainty(
                backtest_misses=backtest[name][0] * (steps - marks[0]),
                counted=half,
                third_quarter=half - quarter,
                third_expected=third,
                fourth_expected=fourth,
                weight=weight,
                drifting=weight * footprint.drift,
                extrapolation=weight * np.log2(max(2 * settles_at / steps, 1)),
            )

        return list(map(uncertainty, names))

    def misses_by_table(self) -> Array:
        """In proportion, as they are once L1 has settled or the job ends."""
        return self._by_table("unique_misses")

    def writes_by_table(self) -> Array:
        arriving = self._by_table("rows_written")
        writes: Array = arriving * np.isin(np.arange(len(arriving)), self.caches.trained)
        return writes

    def _by_table(self, name: str) -> Array:
        footprint, end = self.of_trace.footprint, self.of_trace.job_steps
        age = flows(footprint, 0, self.caches, np.array([end], float))[name].settles_at
        start = self.of_trace.trace.steps
        ages = np.minimum(np.linspace(start, end, 33), age)
        rates: Array = at_ages(footprint.ages, footprint.arrivals(0), ages).mean(axis=1)
        return rates

    def _rates(self, footprint: Footprint, side: Side, bounds: Array) -> dict[str, Array]:
        steps = footprint.recorded_steps
        start = min(max(steps // 4, self.first_step, 1), steps)

        def corrected(name: str, flow: Flow) -> Array:
            """Once a tier has settled, its exact counters say more than the model does."""
            rates: Array = np.diff(flow.so_far[2:]) / np.diff(bounds)
            trust = min(2 * (1 - flow.settles_at / steps), 1)
            if trust <= 0 or start == steps or (counted := self.counted_from(name, start)) is None:
                return rates.clip(0)
            if steps < self.of_trace.trace.steps:
                counted -= self.counted_from(name, steps) or 0
            excess = (counted - flow.so_far[1] + flow.so_far[0]) / (steps - start)
            mended: Array = (rates + trust * excess).clip(0)
            return mended

        modelled = flows(footprint, side, self.caches, np.array([start, steps, *bounds], float))
        return {
            name: flow.so_far[3:] if name in LEVELS else corrected(name, flow)
            for name, flow in modelled.items()
        }
