"""One cache after its trace ends: the model's flows, held against what was counted."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from sim.forecast.epochs import Epochs
from sim.forecast.flows import Flow, Hierarchy, flows
from sim.forecast.footprint import Arrivals, Footprint, Side, at_ages
from sim.forecast.trace_forecast import TraceForecast, Window
from sim.forecast.uncertainty import Uncertainty
from ssdcache.arrays import Array

Rates = dict[str, float]  # by metric, for a step
LEVELS = ("resident_rows", "l2_resident_rows", "dirty_rows")
# Of the model, where no whole second epoch checks it: in a rate, and in a tier's size.
_RATE_ERROR, _SIZE_ERROR = 0.08, 0.03


class CacheForecast(NamedTuple):
    of_trace: TraceForecast
    caches: Hierarchy
    counted_from: Callable[[str, int], float | None]
    """A metric's sum from a step to the trace's end; None if it was not counted."""
    first_step: int = 0

    @property
    def window(self) -> Window:
        return self.of_trace.window(self.of_trace.trace.steps, self.first_step)

    def rates(self, side: Side, bounds: Array) -> dict[str, Array]:
        """By metric, for each stretch of steps: the mean, or else the level at its end."""
        return self._rates(self.of_trace.footprint, side, bounds)

    def uncertainties(self, *names: str) -> list[Uncertainty]:
        """Of those metrics."""
        of_trace = self.of_trace
        steps, footprint = of_trace.trace.steps, of_trace.footprint
        if of_trace.epochs and of_trace.only_repeats:
            return [self._of_epochs(name, of_trace.epochs) for name in names]
        first = max(self.first_step, of_trace.epochs.first_end if of_trace.epochs else 0)
        marks = np.maximum([steps // 2, 3 * steps // 4, steps], first)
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

    def _of_epochs(self, name: str, epochs: Epochs) -> Uncertainty:
        """Nothing is extended, so there is nothing to test."""
        window = self.window
        weight = (self.counted_from(name, window.start) or 0) + 1
        noise = 2 / math.sqrt(weight) if epochs.reshuffled else 0
        error = math.hypot(noise, 1 / epochs.steps, 0 if window.has_it_all else _RATE_ERROR)
        return Uncertainty(weight=weight, epoch_error=weight * error)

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
        fresh, again = (
            at_ages(footprint.ages, footprint.by_table(0), each).mean(axis=1)
            for each in (ages, np.array([age]))
        )
        # Counters may show misses where the model has none.
        rates: Array = np.where(footprint.repeats, again, fresh) + 1e-12 * self.of_trace.table_uses
        return rates

    def _rates(self, footprint: Footprint, side: Side, bounds: Array) -> dict[str, Array]:
        """Every term falls as an LRU cache grows, so that a larger one never misses more."""
        steps, widths = footprint.recorded_steps, np.diff(bounds)
        start, _ = window = self.of_trace.window(steps, self.first_step)
        times = np.array([start, steps, *bounds], float)
        caches = self.caches if window.has_it_all else self._at_end(footprint, side)
        modelled = flows(footprint, side, caches, times)
        so_far = np.array([flow.so_far[2:] for flow in modelled.values()])
        rates = dict(zip(modelled, np.diff(so_far) / widths, strict=True))
        counted = self._counted(start, steps, modelled)
        if window.has_it_all:
            # The model only tells how far the ends of a sample's range lie from the counters.
            apart = side and self.of_trace.trace.sample
            best = flows(footprint, 0, caches, times) if apart else modelled
            for name, rate in _again(counted).items():
                rates[name] += rate - np.diff(best[name].so_far[2:]) / widths
        elif counted:
            excess = {
                name: rate - (modelled[name].so_far[1] - modelled[name].so_far[0]) / (steps - start)
                for name, rate in counted.items()
            }
            tiers = {"unique_misses": caches.served}
            tiers |= dict.fromkeys(("rows_read", "memtable_hits"), caches.stored)
            trust = {
                name: _trust(footprint.arrivals(side, tables), modelled[name], excess[name], window)
                for name, tables in tiers.items()
                if name in counted
            }
            for name, least in self._least(footprint, side, start, counted).items():
                mended = rates[name] + trust.get(modelled[name].follows, 0) * excess[name]
                rates[name] = np.maximum(mended, least)
        return {
            name: flow.so_far[3:] if name in LEVELS else np.maximum(rates[name], 0)
            for name, flow in modelled.items()
        }

    def _at_end(self, footprint: Footprint, side: Side) -> Hierarchy:
        """Whether sets or an L2 just hold an epoch is a near thing, which the model cannot tell."""
        caches, factor = self.caches, 1 - side * _SIZE_ERROR
        if not (side and self.of_trace.only_repeats):
            return caches
        if caches.set_rows > 1:
            caches = caches._replace(cache_rows=round(caches.cache_rows * factor))
        if caches.l2_rows < footprint.arrivals(0, caches.stored).rows_at_ages[-1]:
            caches = caches._replace(l2_rows=round(caches.l2_rows * factor))
        return caches

    def _least(self, footprint: Footprint, side: Side, start: int, counted: Rates) -> Rates:
        """A tier that has lost rows and fetched them again goes on doing so."""
        steps, epochs = footprint.recorded_steps, self.of_trace.epochs
        # The rows of steps that a warm start skipped are not cold, but may be fetched once.
        skipped = self.first_step and float(
            footprint.arrivals(0, None).rows(np.array(self.first_step))
        )
        least = _again(counted, skipped / (steps - start))
        if epochs and side > 0 and (start := max(epochs.first_end, self.first_step)) < steps:
            # At worst it does so as often as in what there is of the second epoch.
            later = _again(self._counted(start, steps, counted), skipped / (steps - start))
            return {name: max(rate, later.get(name, 0)) for name, rate in least.items()}
        return least

    def _counted(self, start: int, stop: int, names: Iterable[str]) -> Rates:
        to_the_end, counted = stop == self.of_trace.trace.steps, {}
        steps = (self.of_trace.full_steps if to_the_end else stop) - start
        for name in names if steps > 0 else ():
            if name not in LEVELS and (amount := self.counted_from(name, start)) is not None:
                after = 0 if to_the_end else self.counted_from(name, stop) or 0
                counted[name] = (amount - after) / steps
        return counted


def _again(counted: Rates, skipped: float = 0) -> Rates:
    """Without what is due to the first uses of rows."""
    return {name: rate - counted["cold_misses"] - skipped for name, rate in counted.items()}


def _trust(arrivals: Arrivals, flow: Flow, excess: float, window: Window) -> float:
    """How much of the counters' `excess` over the model holds: all, for a tier that settled early.

    The rate stays between those of two other ages, which meet the tier's own at `longest_age`.
    """
    if (age := flow.settles_at) >= (longest_age := window.longest_age):
        return 0
    own, least, most = arrivals.rate(np.array([age, longest_age, 2 * age - longest_age])).tolist()
    allowed = max(min(excess, most - own if 2 * age > longest_age else math.inf), least - own)
    return allowed / excess if excess else 1
