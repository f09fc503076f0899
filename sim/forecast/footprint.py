"""A trace's footprint: the distinct rows in a window of any length, up to that of the job."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

import numpy as np

from sim.forecast.epochs import Epochs
from sim.forecast.laws import QUANTILES, Laws
from sim.forecast.reuse import LAGS_PER_OCTAVE, Reuse, measure_epoch, measure_reuse
from sim.forecast.uncertainty import rows_error
from sim.traces.trace import Trace
from ssdcache.arrays import Array

# The end of a range with fewer misses, the best guess, and the end with more.
Side = Literal[-1, 0, 1]
ENDS: tuple[Side, Side] = (-1, 1)
_MOST_FITS = 32
# New rows come no faster after a trace than in its second half, but for chance and for drift.
_MOST_GROWTH = 2


@dataclass(frozen=True, eq=False)
class Footprint:
    recorded_steps: int
    ages: Array  # in steps, ascending from 0
    new_rows: Array
    """By side, table and age: a step's rows that so many steps before it did not use."""
    most_rows: Array  # by table: its height, or infinity if that is not declared
    repeats: Array  # by table: whether the job has used all its rows once an epoch has passed
    drift: float
    _known: dict[object, "Arrivals"] = field(default_factory=dict)
    _to_come: dict[tuple[float, Side], Array] = field(default_factory=dict)

    def by_table(self, side: Side) -> Array:
        new_rows: Array = self.new_rows[side + 1]
        return new_rows

    def arrivals(self, side: Side, tables: tuple[int, ...] | None) -> "Arrivals":
        """Of those tables, or of all."""
        if tables and len(tables) == len(self.repeats):
            tables = None
        if (side, tables) not in self._known:
            chosen = slice(None) if tables is None else list(tables)
            rates, repeats = self.by_table(side)[chosen], self.repeats[chosen]
            again = Arrivals(self.ages, rates[repeats].sum(axis=0)) if repeats.any() else None
            self._known[side, tables] = Arrivals(
                self.ages, rates.sum(axis=0), self.most_rows[chosen].sum(), again
            )
        return self._known[side, tables]

    def rows_to_come(self, steps: float, side: Side) -> Array:
        """By table: those first used after the recorded steps, and within that many."""
        if (steps, side) not in self._to_come:
            within = _summed(self.ages, self.by_table(side))
            now, then = at_ages(self.ages, within, np.array([self.recorded_steps, steps])).T
            self._to_come[steps, side] = (then - now) * ~self.repeats
        return self._to_come[steps, side]


class Arrivals:
    """The footprint of some tables together. With epochs, times are after the first one."""

    def __init__(
        self, ages: Array, rates: Array, most_rows: float = np.inf, again: "Arrivals | None" = None
    ) -> None:
        """`again` is the part of those tables that repeat."""
        self.most_rows, self.rows_at_ages = most_rows, _summed(ages, rates)
        self._ages, self._rates, self._again = ages, rates, again
        self._slopes = np.append(np.diff(rates) / np.diff(ages), 0)

    def rate(self, age: Array) -> Array:
        rates: Array = np.interp(age, self._ages, self._rates)
        return rates

    def rows(self, age: Array) -> Array:
        """The exact sum of `rate`. Were it interpolated too, a larger cache could miss more."""
        age = np.minimum(age, self._ages[-1])
        at = self._ages.searchsorted(age, "right") - 1
        steps = age - self._ages[at]
        rows: Array = self.rows_at_ages[at] + steps * (
            self._rates[at] + (steps - 1) / 2 * self._slopes[at]
        )
        return rows

    def seen(self, times: Array) -> Array:
        """The rows that the job has used by then."""
        if again := self._again:
            rows: Array = self.rows(times) - again.rows(times) + again.rows_at_ages[-1]
            return rows
        return self.rows(times)

    def missed(self, kept_for: Array, times: Array) -> Array:
        return self.seen(np.minimum(times, kept_for)) + self.expired(kept_for, times)

    def expired(self, kept_for: Array, times: Array) -> Array:
        expired: Array = self.rate(kept_for) * np.maximum(times - kept_for, 0)
        if self._again:
            expired += self._again.rate(kept_for) * np.minimum(times, kept_for)
        return expired


def fit_footprint(
    trace: Trace, recorded_steps: int, job_steps: int, epochs: Epochs | None = None
) -> Footprint:
    """From the trace's first steps, and for the tables that repeat from its first epoch."""
    repeats = np.isin(np.arange(len(trace.tables)), epochs.tables if epochs else ())
    ages, new_rows, drift = np.zeros(1), np.zeros((len(QUANTILES), len(repeats), 1)), 0.0
    if not (epochs and only_repeats(trace, epochs)):
        ages, new_rows, drift = _extended(trace, recorded_steps, job_steps, repeats)
    if epochs:
        own_ages, own = _of_epochs(trace, epochs)
        both = np.union1d(ages, own_ages)
        fresh = at_ages(ages, new_rows, both) if len(ages) > 1 else 0
        ages, new_rows = both, np.where(repeats[:, None], at_ages(own_ages, own, both), fresh)
    most_rows = np.array([t.height if t.height_declared else np.inf for t in trace.tables], float)
    return Footprint(recorded_steps, ages, new_rows / trace.rate, most_rows, repeats, drift)


def only_repeats(trace: Trace, epochs: Epochs) -> bool:
    return {at for at, table in enumerate(trace.tables) if table.lookups} <= set(epochs.tables)


def _extended(
    trace: Trace, recorded_steps: int, job_steps: int, skipped: Array
) -> tuple[Array, Array, float]:
    """Ages, new rows and drift. Up to half the recorded steps they are measured, not fitted."""
    reuse = measure_reuse(trace.miniature, recorded_steps)
    known = int(np.searchsorted(reuse.lags, recorded_steps / 2, "right"))
    doublings = np.arange(
        1, np.log2(max(job_steps / recorded_steps, 1)) + 1, 1 / 2 / LAGS_PER_OCTAVE
    )
    beyond = recorded_steps * 2 ** (doublings - 1 + 1 / 2 / LAGS_PER_OCTAVE)
    ages = np.concatenate([reuse.lags, beyond])
    measured = reuse.new_rows()[:, :known]
    new_rows = np.zeros((len(QUANTILES), len(trace.tables), len(ages)))
    new_rows[:, :, :known] = measured
    heights = trace.rate * np.array([table.height for table in trace.tables], float)
    declared = np.array([table.height_declared for table in trace.tables])
    for tables in _fitted_together(measured[:, -1] * ~skipped):
        counts = reuse.gaps[tables].sum(axis=0), reuse.edges[tables].sum(axis=0)
        arrays = map(tuple, (reuse.lags, *counts, ages[known - 1 :]))
        shares = _shares(heights[tables].sum(), bool(declared[tables].all()), *arrays)
        new_rows[:, tables, known:] = measured[tables, -1:] * shares[:, None, 1:]
    _limit(reuse, ages, new_rows, np.where(declared, heights - reuse.edges.sum(axis=1), np.inf))
    return ages, new_rows, reuse.drift


def _of_epochs(trace: Trace, epochs: Epochs) -> tuple[Array, Array]:
    """Ages, and new rows that add up to those of the job, or to a sample's range of them."""
    ages, rates = measure_epoch(trace.miniature, epochs)
    rows = trace.by_table(trace.uses(epochs.first_start) > 0)
    rates *= (rows / _summed(ages, rates)[:, -1].clip(1e-30))[:, None]
    ends = 1 + np.array([-1, 0, 1]) * rows_error(rows.sum(), trace.rate)
    return ages, ends[:, None, None] * rates


def at_ages(ages: Array, values: Array, wanted: Array) -> Array:
    """Interpolates along the last axis, and stays level past its end."""
    places = np.interp(wanted, ages, np.arange(len(ages)))
    before = np.minimum(places.astype(np.int64), len(ages) - 2)
    between: Array = values[..., before] + (places - before) * np.diff(values)[..., before]
    return between


@lru_cache(maxsize=1024)
def _shares(
    height: float, declared: bool, lags: tuple[int, ...], *arrays: tuple[float, ...]
) -> Array:
    """A table has the same fit in every cache that a search puts it in."""
    gaps, edges, ages = map(np.array, arrays)
    return _laws_for(lags).extend(gaps, edges, height, declared, ages)


@lru_cache(maxsize=4)
def _laws_for(lags: tuple[int, ...]) -> Laws:
    """All the caches of a job have the same lags."""
    return Laws(np.array(lags))


def _summed(ages: Array, rates: Array) -> Array:
    """Over the steps before each age, with the rate falling evenly from one age to the next."""
    stretches = np.diff(ages) * (rates[..., :-1] + rates[..., 1:]) / 2 - np.diff(rates) / 2
    return np.cumsum(np.concatenate([np.zeros_like(rates[..., :1]), stretches], -1), -1)


def _fitted_together(arriving: Array) -> Iterator[Array]:
    """The tables with the most new rows are fitted apart, and the rest as one."""
    tables = np.argsort(-arriving, kind="stable")[: np.count_nonzero(arriving)]
    yield from tables[:_MOST_FITS, None]
    if len(tables) > _MOST_FITS:
        yield tables[_MOST_FITS:]


def _limit(reuse: Reuse, ages: Array, new_rows: Array, unseen: Array) -> None:
    """After the trace, no table brings more new rows than its height has left.

    One that has gone quiet stays so, except at the high end.
    """
    end = len(reuse.lags) - 1
    future, lately = new_rows[..., end:], 2 * reuse.later_rows / reuse.lags[-1]
    future[:-1] = np.minimum(future[:-1], _MOST_GROWTH * lately[:, None])
    future *= _summed(ages[end:], future) < unseen[:, None]
    future /= (_summed(ages[end:], future)[..., -1:] / unseen[:, None].clip(1e-30)).clip(1)
